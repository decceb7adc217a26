"""The files that git will run, or take its settings from, although they lie outside its own folder."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from subflows.core.errors import UsageError

_INCLUDE = re.compile(r"include\.path|includeif\..*\.path")
_PROGRAM = re.compile(
    r"core\.(fsmonitor|editor|pager|sshcommand|askpass|gitproxy)|diff\.external|sequence\.editor|(alias|pager)\..*"
    r"|.*\.(clean|smudge|process|command|textconv|driver|cmd|helper|program)"
)
_SCRIPTS = {".sh", ".bash", ".py", ".js", ".mjs", ".cjs", ".rb", ".pl"}
_MANAGERS = {
    b".pre-commit-config.yaml": (".pre-commit-config.yaml",),
    b"lefthook": ("lefthook.yml", ".lefthook.yml", "lefthook-local.yml"),
}
"""A hook that has these words runs whatever these files say."""


def is_checkout(folder: Path) -> bool:
    return os.path.isfile(folder / ".git") or os.path.exists(folder / ".git" / "HEAD")


def git_folders(top: Path) -> list[Path]:
    """Where a checkout keeps its repository. Its `.git` may be a file that points there."""
    own = top / ".git"
    with contextlib.suppress(OSError, ValueError):
        if own.is_file():
            own = Path(os.path.realpath(top / _first_line(own).removeprefix("gitdir:").strip()))
        if (own / "commondir").is_file():
            return [own, Path(os.path.realpath(own / _first_line(own / "commondir")))]
    return [own]


def run_by_git(top: Path | None) -> dict[Path, bool]:
    """Those of a checkout and of the user, each with whether it is a folder. They need not exist."""
    folders = [] if top is None else git_folders(top)
    home = Path(os.path.expanduser("~"))
    pending = [home / ".gitconfig", Path(os.environ.get("XDG_CONFIG_HOME") or home / ".config", "git", "config")]
    pending += [Path(os.environ.get("GIT_CONFIG_GLOBAL") or "/etc/gitconfig")]
    pending += [folder / name for folder in folders for name in ("config", "config.worktree")]
    found: dict[Path, bool] = {}
    hooks = [folder / "hooks" for folder in folders]
    seen = set()
    while pending:
        file = pending.pop()
        found[file] = False
        if (real := os.path.realpath(file)) in seen:
            continue
        seen.add(real)
        for key, value in _settings_in(file):
            if _INCLUDE.fullmatch(key):  # whatever its condition, which may hold tomorrow
                pending.append(file.parent / os.path.expanduser(value))
            elif key == "core.hookspath":
                hooks.append((top or home) / os.path.expanduser(value))
            elif _PROGRAM.fullmatch(key):
                found.update(dict.fromkeys(_programs_in(value, top or home), False))
    for folder in hooks:
        found.update(_run_from(folder, top or home))
    return found


def _run_from(hooks: Path, top: Path) -> Iterator[tuple[Path, bool]]:
    guarded = hooks.parent if hooks.name == "_" else hooks  # husky's hooks run those of the folder above
    yield guarded, True
    with contextlib.suppress(OSError), os.scandir(hooks) as entries:
        for entry in entries:
            if entry.is_symlink():
                yield Path(entry.path), False
            if entry.is_file() and not entry.name.endswith(".sample"):
                with open(entry, "rb") as file:
                    script = file.read(2**14)
                for words, names in _MANAGERS.items():
                    yield from ((top / name, False) for name in names if words in script and (top / name).exists())


def _programs_in(line: str, top: Path) -> Iterator[Path]:
    with contextlib.suppress(ValueError):
        for place, word in enumerate(shlex.split(line.removeprefix("!"))):
            file = top / os.path.expanduser(word)
            is_the_program = place == 0 and "/" in word and "$" not in word
            if is_the_program or (os.path.isfile(file) and (file.suffix in _SCRIPTS or os.access(file, os.X_OK))):
                yield file


def _settings_in(file: Path) -> list[tuple[str, str]]:
    if not os.path.isfile(file):
        return []
    found = file.stat()
    return _parse(file, found.st_ino, found.st_size, found.st_ctime_ns)


@functools.lru_cache(256)
def _parse(file: Path, *version: int) -> list[tuple[str, str]]:
    """As data: git runs outside every repository, and so obeys none of it."""
    from subflows.tools.git import PRIVATE, git

    try:
        listed = git(Path(file.anchor), "config", f"--file={file}", "--list", "-z", variables=PRIVATE)
    except UsageError:  # there is no git, or it can't read the file either
        return []
    settings = (os.fsdecode(setting).partition("\n") for setting in listed.split(b"\0"))
    return [(key.lower(), value) for key, _, value in settings if value]


def _first_line(file: Path) -> str:
    with open(file, "rb") as lines:
        return os.fsdecode(lines.readline(4096)).strip()
