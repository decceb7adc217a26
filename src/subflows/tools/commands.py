"""A program that the host has chosen, as a tool."""

from __future__ import annotations

import os
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import anyio
import anyio.to_thread
from typing_extensions import TypedDict

from subflows.core.errors import UsageError
from subflows.core.limits import check_number
from subflows.tools.functions import TimedOut, ToolContext, site_if_any, tool
from subflows.tools.programs import Program, end_group

HEAD_BYTES, TAIL_BYTES = 10_000, 30_000
"""Of a long output. A test run says most at its end."""
_SECONDS_FOR_OUTPUT = 1  # a process that has left the group may keep the pipe open


class Ending(TypedDict):
    exit_code: int
    output: str


def command(
    name: str,
    argv: Sequence[str | os.PathLike[str]],
    *,
    cwd: str | os.PathLike[str] | None = None,
    timeout: float | None = 600,
    env: Mapping[str, str] | None = None,
    arguments: bool = False,
) -> Callable[..., Any]:
    """A tool that runs a program, with no shell, and gives `{"exit_code": ..., "output": ...}`.

    It runs outside the sandbox, and so does any code that an agent wrote for it. One call runs at a time.
    `subflows.tool(command(...), concurrency=4, approval=False)` changes those settings.

    Args:
        name: The tool's name.
        argv: The program and its arguments.
        cwd: Where it runs: the workspace, or a folder relative to that. In a worktree, it is the copy.
        timeout: Seconds, after which it is killed with all that it has started.
        env: Its environment, beyond a few basics such as `PATH` and `HOME`. It inherits none of your keys.
        arguments: Let the caller add arguments. Each call then needs a person's approval.
    """
    if not isinstance(name, str):
        raise UsageError(f"a command's name comes first, and is a string; got {type(name).__name__}.")
    if not isinstance(cwd, str | os.PathLike | None):
        raise UsageError(f"cwd must be a folder's path; got {type(cwd).__name__}.")
    check_number("timeout", timeout)
    program, folder = Program(argv, env), os.path.expanduser(cwd or ".")

    async def plain(context: ToolContext | None = None) -> Ending:
        return await _run(program, folder, (), timeout, context)

    async def with_arguments(arguments: Sequence[str] = (), context: ToolContext | None = None) -> Ending:
        return await _run(program, folder, arguments, timeout, context)

    function: Any = with_arguments if arguments else plain
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Run the project's command {name}. Gives its exit_code and output."
    made: Callable[..., Any] = tool(function, approval=bool(arguments), concurrency=1)
    return made


async def _run(
    program: Program, folder: str, added: Sequence[str], timeout: float | None, context: ToolContext | None
) -> Ending:
    site = site_if_any(context)
    files = None if site is None else site.files
    worktree = None if files is None else files.worktree
    start = files.workspace.path if files and files.workspace else Path.cwd()
    home = Path(await anyio.to_thread.run_sync(os.path.realpath, start / folder))
    if files is not None:
        files.footprint.needs_tree = True

    def spawn() -> subprocess.Popen[bytes]:
        try:
            return subprocess.Popen(
                [*program.argv(home, worktree), *added],
                cwd=home if worktree is None else worktree.place_of(home),
                env=program.environment(worktree),
                bufsize=0,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            raise UsageError(f"can't start {program.name}: {getattr(error, 'strerror', None) or error}.") from None

    own = anyio.CapacityLimiter(2)  # a long command must not take one of the threads that all else shares
    process = await anyio.to_thread.run_sync(spawn, limiter=own)
    assert process.stdout is not None
    output = _Output(process.stdout)
    try:
        with anyio.move_on_after(timeout) as patience:
            await anyio.to_thread.run_sync(process.wait, abandon_on_cancel=True, limiter=own)
    finally:
        end_group(process.pid)
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(process.wait, limiter=own)
            text = program.hide_keys(await anyio.to_thread.run_sync(output.text, limiter=own))
    if worktree is not None:  # a path that differs in each run would make every later prompt a new one
        text = text.replace(f"{worktree.path}{os.sep}", "").replace(str(worktree.path), ".")
    if patience.cancelled_caught:
        raise TimedOut(f"the command timed out after {timeout:g} s. Its output ended with: {text[-2000:]}")
    return {"exit_code": process.returncode, "output": text}


class _Output:
    """Reads a pipe to its end in a thread, and keeps only its start and its end."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self._kept = bytearray()
        self._left_out = 0
        self._reader = threading.Thread(target=self._read, args=[pipe], name="subflows-command", daemon=True)
        self._reader.start()

    def _read(self, pipe: IO[bytes]) -> None:
        with pipe:
            while chunk := pipe.read(2**16):
                self._kept += chunk
                if (excess := len(self._kept) - HEAD_BYTES - TAIL_BYTES) > 0:
                    del self._kept[HEAD_BYTES : HEAD_BYTES + excess]
                    self._left_out += excess

    def text(self) -> str:
        self._reader.join(_SECONDS_FOR_OUTPUT)
        gap = f"\n[{self._left_out:,} bytes left out]\n".encode() if self._left_out else b""
        return (self._kept[:HEAD_BYTES] + gap + self._kept[HEAD_BYTES:]).decode(errors="replace")
