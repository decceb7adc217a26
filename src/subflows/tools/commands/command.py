"""A program that the host has chosen, as a tool."""

from __future__ import annotations

import functools
import os
import re
import subprocess
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import anyio
import anyio.to_thread
from typing_extensions import TypedDict

from subflows.core.errors import UsageError
from subflows.core.limits import check_number
from subflows.tools.commands.confinement import bubblewrap, jail
from subflows.tools.commands.mounts import Grants, Mounts
from subflows.tools.commands.programs import Program, end_group
from subflows.tools.files.rules import checked_globs
from subflows.tools.functions import TimedOut, ToolContext, site_if_any, tool
from subflows.tools.job_files import JobFiles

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
    network: bool = False,
    read: Iterable[str | os.PathLike[str]] = (),
    write: Iterable[str | os.PathLike[str]] = (),
    allow: Iterable[str] = (),
    confine: bool = True,
) -> Callable[..., Any]:
    """A tool that runs a program, with no shell, and gives `{"exit_code": ..., "output": ...}`.

    It is confined by bubblewrap: it writes only in its workspace, and sees no secret file, no other process, no network
    and nothing of your home folder but toolchains. One call runs at a time.
    `subflows.tool(command(...), concurrency=4, approval=False)` changes those settings.

    Args:
        name: The tool's name.
        argv: The program and its arguments.
        cwd: Where it runs: the workspace, or a folder relative to that. In a worktree, it is the copy.
        timeout: Seconds, after which it is killed with all that it has started.
        env: Its environment, beyond a few basics such as `PATH` and `HOME`. It inherits none of your keys.
        arguments: Let the caller add arguments. Each call then needs a person's approval.
        network: Let it use the host's network, with your proxy and certificate authorities.
        read: More files and folders that it may read, such as `".git"`. A relative one starts at the workspace.
        write: More that it may write.
        allow: Globs, as in a `.gitignore`, of the workspace's secret files that it may read.
        confine: With `False`, it and any code that an agent wrote for it can do whatever your account can.
    """
    if not isinstance(name, str):
        raise UsageError(f"a command's name comes first, and is a string; got {type(name).__name__}.")
    if not isinstance(cwd, str | os.PathLike | None):
        raise UsageError(f"cwd must be a folder's path; got {type(cwd).__name__}.")
    check_number("timeout", timeout)
    program, folder = Program(argv, env, network=network or not confine), os.path.expanduser(cwd or ".")
    grants = Grants(network, _paths("read", read), _paths("write", write), checked_globs(allow))
    confinement = grants if confine else None
    run = functools.partial(_run, program, folder, confinement, timeout)

    async def plain(context: ToolContext | None = None) -> Ending:
        return await run((), context)

    async def with_arguments(arguments: Sequence[str] = (), context: ToolContext | None = None) -> Ending:
        return await run(arguments, context)

    function: Any = with_arguments if arguments else plain
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Run the project's command {name}. Gives its exit_code and output."
    function.program_identity = [program.identity, folder, grants.network, grants.read, grants.write, grants.allow]
    function.is_confined = bool(confine)
    made: Callable[..., Any] = tool(function, approval=bool(arguments), concurrency=1)
    return made


def _paths(option: str, given: Iterable[str | os.PathLike[str]]) -> tuple[str, ...]:
    paths = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise UsageError(f'{option} takes a list of paths, such as ["../data"]; got {given!r:.200}.')
    return tuple(map(os.fspath, paths))  # type: ignore[arg-type]


async def _run(
    program: Program,
    folder: str,
    grants: Grants | None,
    timeout: float | None,
    added: Sequence[str],
    context: ToolContext | None,
) -> Ending:
    site = site_if_any(context)
    files = None if site is None else site.files
    if files is not None:
        files.footprint.needs_tree = True
    process = _Process(program, folder, grants, files)
    own = anyio.CapacityLimiter(1)  # a long command must not take one of the threads that all else shares
    try:
        with anyio.move_on_after(timeout) as deadline:
            await anyio.to_thread.run_sync(process.run, added, abandon_on_cancel=True, limiter=own)
    finally:
        if process.stop():
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(process.has_ended.wait, limiter=own)
    if deadline.cancelled_caught:
        raise TimedOut(f"the command timed out after {timeout:g} s. Its output ended with: {process.text[-2000:]}")
    return {"exit_code": process.exit_code, "output": process.text}


class _Process:
    """One call. A single thread prepares, starts and outlasts it, since a confined one dies with that thread."""

    def __init__(self, program: Program, folder: str, grants: Grants | None, files: JobFiles | None) -> None:
        self.exit_code, self.text = 0, ""
        self.has_ended = threading.Event()
        self._program = program
        self._secrets = program.secrets()
        self._folder = folder
        self._grants = grants
        self._workspace = files.workspace.path if files and files.workspace else None
        self._worktree = None if files is None else files.worktree
        self._store = None if files is None else files.store
        self._lock = threading.Lock()  # over the three below
        self._has_begun = self._is_stopped = False
        self._leader: int | None = None

    def stop(self) -> bool:
        """Kill it, or keep it from starting. Returns whether there is still an end to wait for."""
        with self._lock:
            self._is_stopped = True
            if self._leader is not None:
                end_group(self._leader)
            return self._has_begun and not self.has_ended.is_set()

    def run(self, added: Sequence[str]) -> None:
        with self._lock:
            if self._is_stopped:
                return
            self._has_begun = True
        try:
            folder = Path(os.path.realpath((self._workspace or Path.cwd()) / self._folder))
            if self._grants is not None and (confiner := bubblewrap()) is not None:
                self._run_confined(confiner, self._grants, folder, added)
            else:
                self._run_free(folder, added)
        except (OSError, ValueError) as error:
            raise UsageError(f"can't start {self._program.name}: {getattr(error, 'strerror', 0) or error}.") from None
        finally:
            self.has_ended.set()

    def _run_free(self, folder: Path, added: Sequence[str]) -> None:
        program, worktree = self._program, self._worktree
        argv, variables = [*program.argv(folder, worktree), *added], program.environment(worktree)
        if worktree is None:
            self._see_through(argv, cwd=folder, env=variables)
            return
        worktree.link_dependencies()
        self._see_through(argv, cwd=worktree.place_of(folder), env=variables)
        self._shorten(worktree.path)

    def _run_confined(self, confiner: str, grants: Grants, folder: Path, added: Sequence[str]) -> None:
        program, worktree = self._program, self._worktree
        mounts = Mounts(self._confined_to(folder), worktree, self._store, grants)
        argv, variables = [*program.argv(folder, None), *added], program.environment(worktree)
        mounts.plan(argv[0], folder, variables)
        for name, private in {"HOME": str(mounts.home), "TMPDIR": "/tmp"}.items():
            if not program.sets(name):
                variables[name] = private
        if worktree is not None:  # it is mounted at the original's path
            copy, original = str(worktree.top), str(worktree.workspace.checkout.top)
            variables["PYTHONPATH"] = variables["PYTHONPATH"].replace(copy, original)
        with jail(confiner, mounts, folder, variables, grants.network) as made:
            self._see_through([*made.argv, *argv], env={}, pass_fds=made.descriptors)
            if not self._is_stopped and not made.has_started_the_program:
                raise ValueError(self.text.strip().removeprefix("bwrap: ").removeprefix(f"execvp {argv[0]}: "))
        if worktree is not None:
            self._shorten(worktree.workspace.path)

    def _confined_to(self, folder: Path) -> Path:
        """The workspace. Without one, it is the current folder if the command runs in that, or else its own."""
        if self._workspace is not None:
            given = Path(os.path.normpath(self._workspace / self._folder))
            if given.is_relative_to(self._workspace) and not folder.is_relative_to(self._workspace):
                raise UsageError(f"cwd is {self._folder!r}, a link that a command could change. Name its target.")
            return self._workspace
        start = Path(os.path.realpath(Path.cwd()))
        home = Path(os.path.realpath(os.path.expanduser("~")))
        for top in (start, folder):
            if folder.is_relative_to(top) and not home.is_relative_to(top):
                return top
        raise UsageError(f"{folder} holds your whole home folder, so no command runs there. Give Session(workspace=).")

    def _see_through(self, argv: list[str], **options: Any) -> None:
        with self._lock:
            if self._is_stopped:
                return
            streams: Any = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            process = subprocess.Popen(argv, bufsize=0, start_new_session=True, **streams, **options)
            self._leader = process.pid
        assert process.stdout is not None
        output = _Output(process.stdout)
        self.exit_code = process.wait()
        with self._lock:
            end_group(process.pid)
            self._leader = None
        self.text = output.text(self._secrets.hide)

    def _shorten(self, top: Path) -> None:
        """A path that differs in each run or checkout would make every later prompt a new one."""
        self.text = re.sub(rf"{re.escape(str(top))}(?![\w-])", ".", self.text.replace(f"{top}{os.sep}", ""))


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

    def text(self, hide: Callable[[str], str]) -> str:
        """The cut drops the word that it goes through, since half of a key would not be known as one."""
        self._reader.join(_SECONDS_FOR_OUTPUT)
        if not self._left_out:
            return hide(self._kept.decode(errors="replace"))
        head = re.sub(rb"^\S{,1000}", b"", self._kept[:HEAD_BYTES][::-1])[::-1]
        tail = re.sub(rb"^\S{,1000}", b"", self._kept[HEAD_BYTES:])
        left_out = self._left_out + len(self._kept) - len(head) - len(tail)
        return hide((head + f"\n[{left_out:,} bytes left out]\n".encode() + tail).decode(errors="replace"))
