"""Which files `.gitignore` leaves out. It needs no git, and no checkout."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from subflows.tools.git_settings import is_checkout

_MAX_BYTES = 2**20


@dataclass(frozen=True, slots=True)
class Ignores:
    """The rules that hold in one folder: its own, and then those of the folders above it."""

    rules: tuple[tuple[Path, GitIgnoreSpec], ...] = ()

    @staticmethod
    def above(start: Path, root: Path) -> Ignores:
        """From the checkout's top, or else from `root`. A folder that is ignored itself has been asked for by name."""
        top = next(filter(is_checkout, (start, *start.parents)), root)
        ignores, folder = Ignores().plus(top, top / ".git" / "info" / "exclude"), top
        for name in start.relative_to(top).parts:
            ignores, folder = ignores.inside(folder), folder / name
            if ignores.covers(folder, is_folder=True):
                ignores = Ignores()
        return ignores

    def inside(self, folder: Path) -> Ignores:
        return self.plus(folder, folder / ".gitignore")

    def plus(self, folder: Path, file: Path) -> Ignores:
        if not file.is_file() or file.is_symlink():
            return self
        patterns: list[Any] = []
        with contextlib.suppress(OSError), file.open(encoding="utf-8-sig", errors="surrogateescape") as lines:
            for line in lines.read(_MAX_BYTES).splitlines():
                with contextlib.suppress(ValueError):  # git skips a bad pattern too
                    patterns += GitIgnoreSpec.from_lines([line]).patterns
        return Ignores(((folder, GitIgnoreSpec(patterns)), *self.rules))

    def covers(self, path: Path, *, is_folder: bool = False) -> bool:
        for folder, spec in self.rules:
            name = path.relative_to(folder).as_posix() + "/" * is_folder
            if (verdict := spec.check_file(name).include) is not None:
                return verdict
        return False
