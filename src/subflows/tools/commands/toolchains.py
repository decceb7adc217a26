"""What a confined command reads outside its workspace: the system, and the programs that are installed."""

from __future__ import annotations

import contextlib
import functools
import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path

from subflows.core.secrets.files import is_secret_file
from subflows.tools.files.rules import is_environment

SYSTEM = (
    "/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/nix/store", "/gnu/store", "/snap",
    "/sys/devices/system/cpu", "/sys/fs/cgroup", "/opt/hostedtoolcache", "/home/linuxbrew/.linuxbrew",
)  # fmt: skip

# Each names the part of a tool's folder that holds code, since its credentials often lie beside that.
_TOOLCHAINS = (
    ".pyenv", ".rbenv", ".nvm", ".volta", ".asdf", ".tool-versions", ".sdkman/candidates", ".rustup", ".cargo/bin",
    ".bun/bin", ".deno/bin", ".ghcup", ".gem/ruby", "go/bin", ".local/pipx/venvs", ".local/share/pipx/venvs",
    ".local/share/uv/python", ".local/share/uv/tools", ".local/share/mise/installs", ".local/share/fnm",
    ".local/share/virtualenvs", ".cache/pypoetry/virtualenvs", ".cache/ms-playwright",
)  # fmt: skip
_CACHES = (
    ".cargo/registry", ".cargo/git", "go/pkg/mod", ".m2/repository", ".nuget/packages", ".npm/_cacache",
    ".local/share/pnpm/store", ".cache/node/corepack", ".cache/yarn", ".yarn/berry/cache",
)  # fmt: skip
_BESIDE_PROGRAMS = ("lib", "lib64", "libexec", "include", "conf")
_PYTHONS = ("python3", "python", "pypy3")


def installed(home: Path, program_folders: list[Path], *, network: bool) -> Iterator[Path]:
    """With a network, a package manager gets an empty cache that it can fill, and not one that is read-only."""
    yield from map(Path, (sys.prefix, sys.base_prefix, sys.exec_prefix, sys.base_exec_prefix))
    yield from (home / name for name in _TOOLCHAINS)
    if network:
        yield Path("/etc/resolv.conf")  # often a link into /run
        yield Path("/var/lib/ca-certificates")  # where /etc/ssl leads on SUSE
    else:
        yield from (home / name for name in _CACHES)
    for folder in program_folders:
        yield folder
        yield from beside(folder)


def beside(folder: Path) -> Iterator[Path]:
    """What the programs in a folder need to run."""
    if folder.name != "bin":
        return
    yield from (folder.parent / name for name in _BESIDE_PROGRAMS)
    if is_environment(folder.parent):
        yield folder.parent
        yield from interpreter_of(folder.parent)


def interpreter_of(environment: Path) -> Iterator[Path]:
    """The Python that it was made from. A command can make an environment, so only a Python's own folders count."""
    folders = {Path(os.path.realpath(environment / "bin" / "python")).parent}
    with contextlib.suppress(OSError, ValueError):
        settings = (line.partition("=") for line in (environment / "pyvenv.cfg").read_text().splitlines())
        folders |= {Path(value.strip()) for name, _, value in settings if name.strip() == "home"}
    for folder in folders:
        if folder.is_absolute() and folder.name == "bin" and any(os.path.exists(folder / name) for name in _PYTHONS):
            yield from (folder.parent / name for name in ("bin", *_BESIDE_PROGRAMS))


@functools.cache
def private_settings() -> list[Path]:
    """What is in /etc and not for everyone. Under root, a command would otherwise read it as its owner."""
    found, pending = [], ["/etc"]
    while pending:
        with contextlib.suppress(OSError), os.scandir(folder := pending.pop()) as entries:
            for entry in (entry for entry in entries if not entry.is_symlink()):
                if not entry.stat().st_mode & stat.S_IROTH or (entry.is_file() and is_secret_file(folder, entry.name)):
                    found.append(Path(entry))
                elif entry.is_dir():
                    pending.append(entry.path)
    return found
