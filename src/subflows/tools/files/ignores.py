"""Which files `.gitignore` leaves out. It needs no git, and no checkout."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from subflows.core.errors import UsageError
from subflows.tools.files.git_settings import is_checkout

_MAX_BYTES = 2**20
_STAR = "[^/]*"


class _Rule(NamedTuple):
    pattern: re.Pattern[str]
    ignores: bool
    is_for_paths: bool
    """Else it is for a file's or a folder's own name."""
    depth: int | None
    """How many names a path must have. pathspec's pattern also fits all that is below, which a walk judges itself."""

    def fits(self, name: str, own: str) -> bool:
        if not self.is_for_paths:
            return bool(self.pattern.search(own))
        return self.depth in (None, _depth(name)) and bool(self.pattern.search(name))


def _depth(path: str) -> int:
    return path.strip("/").count("/") + 1


def _rules_in(lines: list[str]) -> Iterator[_Rule]:
    from pathspec import GitIgnoreSpec

    for line in lines:
        glob = line.removeprefix("!").rstrip()
        depth = None if "**" in glob else _depth(glob)
        with contextlib.suppress(ValueError, re.error):  # git skips a bad pattern too
            spelled = f"{line}/*" if line.endswith("/**") else line  # which is not the folder itself
            for each in GitIgnoreSpec.from_lines([spelled]).patterns:
                if each.include is not None and each.regex is not None:
                    yield _Rule(each.regex, each.include, "/" in glob.rstrip("/"), depth)


class _IgnoreFile:
    """The last rule that fits decides. Trying each would take most of a walk, so two joined patterns come first."""

    def __init__(self, folder: Path, lines: list[str]) -> None:
        self._start = len(os.path.join(folder, ""))
        self._rules = list(_rules_in(lines))[::-1]
        for_names = [rule.pattern.pattern.replace("^(?:.+/)?", "^") for rule in self._rules if not rule.is_for_paths]
        self._may_fit_name = _joined(for_names).match
        self._may_fit_path = _joined([rule.pattern.pattern for rule in self._rules if rule.is_for_paths]).match

    def verdict(self, path: str, own: str) -> bool | None:
        name = path[self._start :].replace(os.sep, "/")
        if self._may_fit_name(own) or self._may_fit_path(name):
            return next((rule.ignores for rule in self._rules if rule.fits(name, own)), None)
        return None


def _joined(sources: list[str]) -> re.Pattern[str]:
    """Those that start with `*` share one scan of the name."""
    from_start = [each[1:] if each[0] == "^" else f".*{each}" for each in sources]
    plain = [re.sub(r"\(\?P<\w+>", "(?:", each) for each in from_start]
    starred = "|".join(each.removeprefix(_STAR) for each in plain if each.startswith(_STAR)) or "(?!)"
    return re.compile("|".join([*(each for each in plain if not each.startswith(_STAR)), f"{_STAR}(?:{starred})"]))


@dataclass(frozen=True, slots=True)
class Ignores:
    """The rules that hold in one folder: its own, and then those of the folders above it."""

    files: tuple[_IgnoreFile, ...] = ()

    @staticmethod
    def above(start: Path, root: Path) -> Ignores:
        """From the checkout's top, or else from `root`. A folder that is ignored itself has been asked for by name."""
        top = next(filter(is_checkout, (start, *start.parents)), root)
        ignores, folder = Ignores().plus(top, top / ".git" / "info" / "exclude"), top
        for name in start.relative_to(top).parts:
            ignores, folder = ignores.inside(folder), folder / name
            if ignores.covers(f"{folder}/", f"{name}/"):
                ignores = Ignores()
        return ignores

    def inside(self, folder: Path) -> Ignores:
        return self.plus(folder, folder / ".gitignore")

    def plus(self, folder: Path, file: Path) -> Ignores:
        with contextlib.suppress(OSError):
            if file.is_file() and not file.is_symlink():
                with file.open(encoding="utf-8-sig", errors="surrogateescape") as text:
                    return Ignores((_IgnoreFile(folder, text.read(_MAX_BYTES).splitlines()), *self.files))
        return self

    def covers(self, path: str, own: str) -> bool:
        """`own` is the path's last name. For a folder, both end with a slash."""
        for file in self.files:
            if (verdict := file.verdict(path, own)) is not None:
                return verdict
        return False


def tracked_in(folder: Path) -> set[str]:
    """The files that git tracks and their folders, by their paths from here. No `.gitignore` holds for those."""
    from subflows.tools.git import git, names_in

    try:
        found = set(names_in(git(folder, "ls-files", "-z")))
    except UsageError:  # there is no git, or no checkout
        return set()
    parents = found
    while parents := {name.rpartition("/")[0] for name in parents} - {""}:
        found |= parents
    return found
