"""Starting a walled process, and moving bytes to and from it."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import select
import subprocess
import sys
from pathlib import Path

import anyio
import anyio.to_thread

from subflows_sandbox.shared.environment import LOADER_VARIABLES, ZONE_VARIABLES

BOOT = (
    "import sys; role, host, *paths = sys.argv[1:]; sys.path += paths; "
    "from subflows_sandbox.child.start import main; main(role, int(host))"
)

_PACKAGES = (
    "subflows_sandbox", "RestrictedPython", "jsonschema", "jsonschema_specifications", "referencing", "rpds", "attrs",
    "typing_extensions",
)  # fmt: skip

_CHUNK = 65536
_WINDOWS = sys.platform == "win32"


def spawn(role: str) -> subprocess.Popen[bytes]:
    """Start a child that runs the module `subflows_sandbox.child.<role>`.

    Call this on a thread that outlives the child, such as the event loop's: Linux kills the child when the thread
    that started it ends. It returns as soon as the new program is loaded, in about a millisecond.
    """
    # In a Windows virtual environment `executable` is a launcher, and killing it would not be killing the child.
    python = getattr(sys, "_base_executable", sys.executable) if _WINDOWS else sys.executable
    return subprocess.Popen(
        [python, "-I", "-S", "-X", "utf8", "-c", BOOT, f"subflows_sandbox.child.{role}", str(os.getpid()), *_paths()],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=_environment(),
        cwd=os.path.abspath(os.sep),
        start_new_session=True,  # no terminal, and Ctrl-C goes to the host alone
    )


def _environment() -> dict[str, str]:
    """With no `TZ`, the C library would look at /etc/localtime again after the child has given up files."""
    inherited = {name: os.environ[name] for name in (*LOADER_VARIABLES, *ZONE_VARIABLES) if name in os.environ}
    return inherited if _WINDOWS else {"TZ": ":/etc/localtime", **inherited}


@functools.cache
def _paths() -> list[str]:
    """Where the child's packages are. The host's whole path may hold folders that agents write to."""
    folders = []
    for package in _PACKAGES:
        spec = importlib.util.find_spec(package)
        if spec is None or spec.origin is None:
            continue
        folder = Path(spec.origin).absolute().parent
        if spec.submodule_search_locations:  # the origin is the package's `__init__.py`
            folder = folder.parent
        folders.append(str(folder))
    return list(dict.fromkeys(folders))


class Pipes:
    """A child's standard input and output. Windows can't wait on a pipe, so there each wait takes a thread."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdin is not None
        assert process.stdout is not None
        self._files = (process.stdin, process.stdout)
        self._input, self._output = process.stdin.fileno(), process.stdout.fileno()
        self._threads = anyio.CapacityLimiter(2) if _WINDOWS else None
        self._poll = None if _WINDOWS else select.poll()
        if self._poll is not None:
            self._poll.register(self._output, select.POLLIN)
            os.set_blocking(self._input, False)
            os.set_blocking(self._output, False)

    async def read(self) -> bytes:
        """Some bytes, or none once the child has gone. Always lets other tasks run."""
        if self._threads is not None:
            return await anyio.to_thread.run_sync(os.read, self._output, _CHUNK, limiter=self._threads)
        while True:
            await anyio.wait_readable(self._output)
            with contextlib.suppress(BlockingIOError):
                return os.read(self._output, _CHUNK)

    def read_soon(self) -> bytes | None:
        """Block for up to a millisecond, and return the bytes that came, if any.

        When a child makes one call after another, this costs far less than a turn of the event loop.
        """
        if self._poll is None or not self._poll.poll(1):
            return None
        return os.read(self._output, _CHUNK)

    def write_nowait(self, data: bytearray) -> int:
        if self._threads is not None:
            return 0
        try:
            return os.write(self._input, data)
        except BlockingIOError:
            return 0
        except OSError:  # the child has gone, which the reader will report
            return len(data)

    async def write(self, data: bytearray) -> int:
        """Write some of `data`, or wait until `write_nowait` can."""
        if self._threads is None:
            await anyio.wait_writable(self._input)
            return 0
        chunk = bytes(data[:_CHUNK])
        try:
            return await anyio.to_thread.run_sync(os.write, self._input, chunk, limiter=self._threads)
        except OSError:
            return len(chunk)

    def close(self) -> None:
        for file in self._files:
            file.close()
