"""Running a program under bubblewrap, with only the files that `mounts` lists. All of it blocks."""

from __future__ import annotations

import contextlib
import functools
import os
import stat
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from subflows.core.errors import UsageError
from subflows.tools.commands.mounts import Kind, Mounts, is_placeholder
from subflows.tools.git import find_program

WAIVER = "SUBFLOWS_UNCONFINED"

# bubblewrap itself gets no environment: a `LD_LIBRARY_PATH` in the workspace would load an agent's code outside.
_APART = (
    "--unshare-ipc", "--unshare-pid", "--unshare-uts", "--unshare-cgroup-try", "--die-with-parent",
    "--cap-drop", "ALL", "--proc", "/proc", "--dev", "/dev",
)  # fmt: skip
_AS_ONESELF = ("--unshare-user-try",)
_AS_ANY_OWNER = ("--cap-add", "CAP_DAC_OVERRIDE", "--cap-add", "CAP_FOWNER")
"""For root in a folder of someone else's, whom a user namespace would not know. Read-only mounts still hold."""
_SEALED = ("--remount-ro", "/proc", "--remount-ro", "/")  # under root, /proc/sys needs no capability


def bubblewrap() -> str | None:
    """Its path, or `None` on a machine that can't confine and has waived that. Raises on one that has not."""
    program = find_program("bwrap") if sys.platform == "linux" else None
    if sys.platform != "linux":
        problem = "that needs Linux. Run in a Linux virtual machine"
    elif program is None:
        problem = "bubblewrap is not installed. Install it, as with `apt install bubblewrap` or from conda-forge"
    elif said := _refusal(program):
        problem = f"bubblewrap can't make its namespaces ({said}). {_advice()}"
    else:
        return program
    if os.environ.get(WAIVER) == "1":
        return None
    raise UsageError(
        f"this machine can't confine commands: {problem}. "
        f"Or set {WAIVER}=1 here, and code that agents write will run with your account's rights."
    )


@functools.cache
def _refusal(program: str) -> str:
    trial = [program, "--ro-bind", "/", "/", *_APART, *_AS_ONESELF, "--unshare-net", *_SEALED, program, "--version"]
    try:
        done = subprocess.run(trial, env={}, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    except OSError as error:
        return str(error.strerror)
    if not done.returncode:
        return ""
    return done.stderr.strip()[-300:] or f"exit code {done.returncode}"


def _advice() -> str:
    if os.path.exists("/.dockerenv") or os.path.exists("/run/.containerenv"):
        lifted = " ".join(f"--security-opt {name}=unconfined" for name in ("seccomp", "apparmor", "systempaths"))
        return f"Start the container with {lifted}"
    if os.path.exists("/proc/sys/kernel/apparmor_restrict_unprivileged_userns"):
        return "Give bwrap an AppArmor profile that allows `userns`, such as Ubuntu's bwrap-userns-restrict"
    return "Allow unprivileged user namespaces, with the sysctl user.max_user_namespaces"


@dataclass(frozen=True, slots=True)
class Jail:
    argv: list[str]
    """What goes before the program's own."""
    descriptors: tuple[int, int]
    """Those that bubblewrap inherits: of its options, and of the file that it reports to."""

    @property
    def has_started_the_program(self) -> bool:
        """Ask once bubblewrap has ended by itself."""
        return b'"exit-code"' in os.pread(self.descriptors[1], 4096, 0)


@contextlib.contextmanager
def jail(program: str, mounts: Mounts, folder: Path, variables: Mapping[str, str], network: bool) -> Iterator[Jail]:
    """The thread that starts it must last as long as it does, since it dies with that thread."""
    with contextlib.ExitStack() as stack:
        for path, link in mounts.put_back.items():
            stack.callback(_put_back, path, link)
        for path, is_folder in mounts.placeholders.items():
            stack.enter_context(_placeholder(path, is_folder))
        needs_nothing = any(kind is Kind.NO_FILE for kind, _ in mounts.places.values())
        nothing = stack.enter_context(tempfile.NamedTemporaryFile()).name if needs_nothing else ""
        writable = (source for kind, source in mounts.places.values() if kind is Kind.WRITE and source)
        is_a_guest = os.geteuid() == 0 and any(source.stat().st_uid for source in writable)
        identity = _AS_ANY_OWNER if is_a_guest else _AS_ONESELF
        options = [*_APART, *identity]
        if not network:
            options.append("--unshare-net")
        options += [*_mount_options(mounts, nothing), *_SEALED]
        for name, value in variables.items():
            options += ["--setenv", name, value]
        # In a file with no name, since every user can list a command line.
        given, report = (stack.enter_context(tempfile.TemporaryFile(buffering=0)) for _ in range(2))
        given.write(b"".join(os.fsencode(option) + b"\0" for option in [*options, "--chdir", str(folder)]))
        given.seek(0)
        argv = [program, "--args", str(given.fileno()), "--json-status-fd", str(report.fileno()), "--"]
        yield Jail(argv, (given.fileno(), report.fileno()))


def _mount_options(mounts: Mounts, nothing: str) -> Iterator[str]:
    places = sorted(mounts.places.items(), key=lambda item: len(item[0].parts))
    for place, (kind, source) in places:
        yield from {
            Kind.READ: ("--ro-bind-try", str(source)),
            Kind.WRITE: ("--bind", str(source)),
            Kind.LINK: ("--symlink", str(source)),
            Kind.NO_FILE: ("--ro-bind", nothing),
            Kind.NO_FOLDER: ("--tmpfs",),
            Kind.PRIVATE: ("--tmpfs",),
        }[kind]
        yield str(place)
    for place in (place for place, (kind, _) in places if kind is Kind.NO_FOLDER):
        yield from ("--remount-ro", str(place))


def _put_back(path: Path, link: str | None) -> None:
    """Make it a link with this text again, or nothing. What the command has put there is set aside."""
    if path.is_symlink() and os.readlink(path) == link:
        return
    if os.path.lexists(path):
        path.rename(path.with_name(f"{path.name}.refused-{os.urandom(4).hex()}"))
    if link is not None:
        path.symlink_to(link)


@contextlib.contextmanager
def _placeholder(path: Path, is_folder: bool) -> Iterator[None]:
    """An empty file or folder to mount on. The last command that uses it, in any process, removes it.

    Removing it sooner would take the mount from the others.
    """
    import fcntl

    while True:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileExistsError):
                if is_folder:
                    path.mkdir(stat.S_ISVTX | 0o755)
                else:
                    path.touch(stat.S_ISVTX | 0o644, exist_ok=False)
            descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except FileNotFoundError:
            continue
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        if os.path.lexists(path) and os.path.samestat(os.fstat(descriptor), path.lstat()):
            break
        os.close(descriptor)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # another command has it, or someone has put it to use
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if is_placeholder(path):
                remove = path.rmdir if is_folder else path.unlink
                remove()
        os.close(descriptor)
