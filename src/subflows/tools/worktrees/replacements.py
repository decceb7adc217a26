"""Replacing many files, all or none. All of it blocks.

Each new file is first written in a folder of drafts, and each old one gets a second name there. Only renames follow,
and they can be taken back: at once after a failure, or by a resume after a kill.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import shutil
import stat
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from subflows.core.errors import UsageError
from subflows.tools.files.folders import WRITING, write_draft
from subflows.tools.files.footprints import digest_of
from subflows.tools.files.rules import DRAFT_PREFIX


class File(NamedTuple):
    data: bytes
    is_executable: bool

    @staticmethod
    def at(path: Path) -> File | None:
        """`None` for a folder too."""
        return File(path.read_bytes(), bool(path.stat().st_mode & stat.S_IXUSR)) if path.is_file() else None


def _digest(file: File | None) -> str:
    if file is None:
        return ""
    return digest_of(file.data) + "x" if file.is_executable else digest_of(file.data)


@dataclass(frozen=True, slots=True)
class Replacement:
    """It holds no content, so a store can keep it before the first file changes."""

    name: str
    """The same for each try of one patch, so that a later try clears an earlier one's drafts."""
    files: dict[str, list[str]]
    """By path: the digests of the old file and the new, which are empty where there is none."""
    folders: list[str]
    """Those that it makes, each after its parent."""

    @staticmethod
    def of(root: Path, name: str, old: Mapping[str, File | None], new: Mapping[str, File | None]) -> Replacement:
        files = {path: [_digest(old[path]), _digest(new[path])] for path in sorted(new) if old[path] != new[path]}
        above = {folder for path in files if new[path] for folder in Path(path).parents}
        return Replacement(name, files, sorted(each.as_posix() for each in above if not (root / each).is_dir()))

    def pack(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def unpack(text: str) -> Replacement:
        return Replacement(**json.loads(text))

    def carry_out(self, root: Path, new: Mapping[str, File | None]) -> bool:
        """Returns False, and does nothing, if a file has changed since this was worked out."""
        with WRITING:
            if any(_digest(File.at(root / path)) != old for path, (old, _) in self.files.items()):
                return False
            drafts = self._drafts(root)
            shutil.rmtree(drafts, ignore_errors=True)
            if not self.files:
                return True
            try:
                self._draft(root, drafts, new)
                self._put_in_place(root, drafts)
            except OSError as error:
                self._take_back(root)
                where = os.path.relpath(error.filename2 or error.filename or root, root)
                cause = error.strerror if DRAFT_PREFIX in where else f"{where}: {error.strerror}"
                raise UsageError(f"the patch can't be written ({cause}), and no file was changed.") from None
            self._tidy(root)
            return True

    def recover(self, root: Path) -> bool:
        """After a kill: whether it was carried out. If it was only in part, that part is taken back."""
        with WRITING:
            is_done = all(_digest(File.at(root / path)) == new for path, (_, new) in self.files.items())
            if is_done:
                self._tidy(root)
            else:
                self._take_back(root)
            return is_done

    def _drafts(self, root: Path) -> Path:
        return root / f"{DRAFT_PREFIX}{self.name}"

    def _draft(self, root: Path, drafts: Path, new: Mapping[str, File | None]) -> None:
        drafts.mkdir(mode=0o700)
        for number, (path, (old, _)) in enumerate(self.files.items()):
            if old:
                try:
                    os.link(root / path, drafts / f"{number}.old")
                except OSError:  # not every file system has hard links
                    Path(shutil.copy2(root / path, drafts / "copy")).replace(drafts / f"{number}.old")
            if (file := new[path]) is not None:
                write_draft(draft := drafts / f"{number}.new", file.data, like=root / path)
                mode = stat.S_IMODE(draft.stat().st_mode)
                if file.is_executable and not mode & stat.S_IXUSR:
                    draft.chmod(mode | (mode & 0o444) >> 2)  # for all who can read it
                elif mode & stat.S_IXUSR and not file.is_executable:
                    draft.chmod(mode & 0o666)

    def _put_in_place(self, root: Path, drafts: Path) -> None:
        """A file is deleted last unless it is in the way, so a file that is renamed always has one of its names."""
        for folder in self.folders:
            if folder in self.files:
                (root / folder).unlink()
            (root / folder).mkdir(exist_ok=True)
        deleted = [root / path for path, (_, new) in self.files.items() if not new and path not in self.folders]
        for number, (path, (_, new)) in enumerate(self.files.items()):
            if new and (root / path).is_dir():
                _clear(root / path, deleted)
            if new:
                _move(drafts / f"{number}.new", root / path)
        for file in filter(Path.is_file, deleted):
            file.unlink()

    def _take_back(self, root: Path) -> None:
        """A file that someone has changed since is left alone."""
        drafts = self._drafts(root)
        try:
            changed = [path for path, (_, new) in self.files.items() if _digest(File.at(root / path)) == new]
            for path in changed:
                if not self.files[path][0]:
                    (root / path).unlink()
            for folder in reversed(self.folders):
                with contextlib.suppress(OSError):
                    (root / folder).rmdir()
            numbers = {path: number for number, path in enumerate(self.files)}
            for path in changed:
                if (old := drafts / f"{numbers[path]}.old").exists():
                    (root / path).parent.mkdir(parents=True, exist_ok=True)
                    _move(old, root / path)
        except OSError as error:
            raise UsageError(
                f"the patch failed halfway, and can't be taken back ({error.strerror}). "
                f"The old files are in {drafts.name}. Mend the cause, and resume the run."
            ) from None
        shutil.rmtree(drafts, ignore_errors=True)

    def _tidy(self, root: Path) -> None:
        """As git does, it removes the folders that it has emptied."""
        shutil.rmtree(self._drafts(root), ignore_errors=True)
        for path in (path for path, (_, new) in self.files.items() if not new):
            with contextlib.suppress(OSError):
                for folder in Path(path).parents[:-1]:
                    (root / folder).rmdir()


def _clear(folder: Path, deleted: list[Path]) -> None:
    """Remove a folder whose files are all to be deleted."""
    for file in deleted:
        if file.is_relative_to(folder):
            file.unlink()
    for inner, _, _ in os.walk(folder, topdown=False):
        os.rmdir(inner)


def _move(source: Path, target: Path) -> None:
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        beside = target.with_name(source.parent.name)  # another file system is mounted inside the folder
        try:
            os.replace(shutil.copy2(source, beside), target)
        finally:
            beside.unlink(missing_ok=True)
