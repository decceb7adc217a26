"""A folder that a model can't leave, whatever path it writes."""

from __future__ import annotations

import contextlib
import fnmatch
import os
import stat
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from subflows.core import files
from subflows.core.errors import UsageError

MAX_BYTES = 16 * 2**20

WRITING = threading.Lock()
"""Held from the look at a file until it is replaced, so that no two writers in this process lose each other's edit."""

_CLUTTER = {"node_modules", "__pycache__"}
_TRUSTED = {files.PROJECT_FOLDER, ".git"}  # what is in these gets run as the user's own code
_NO_SURPRISES = getattr(os, "O_NOFOLLOW", 0) | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)


class Folder:
    """Its errors are for the model, so they name paths as the model wrote them."""

    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.root = Path(os.path.realpath(os.path.expanduser(root)))
        if not self.root.is_dir():
            raise UsageError(f"{os.fspath(root)} is not a folder. Give the folder that agents may work in.")

    def resolve(self, path: str) -> Path:
        with _explained(path):
            real = Path(os.path.realpath(self.root / path))
            # realpath gives up at a loop of links, and leaves the links after it unfollowed.
            settled = real == Path(os.path.realpath(real))
        if not settled or not real.is_relative_to(self.root):
            raise UsageError(f"{path!r} is outside the folder. Give a path inside it, relative to its top.")
        return real

    def walk(self, path: str, glob: str | None) -> Iterator[str]:
        """The files under a path, in order, without hidden or ignored ones, and following no link to a folder."""
        from subflows.tools.ignores import Ignores

        start = self.resolve(path)
        with _explained(path):
            is_file = not stat.S_ISDIR(start.stat().st_mode)
        if is_file:
            yield start.relative_to(self.root).as_posix()
            return
        inherited = {str(start): Ignores.above(start, self.root)}
        for folder, folders, names in os.walk(start):
            ignores = inherited.pop(folder).inside(Path(folder))
            shown = (name for name in folders if not name.startswith(".") and name not in _CLUTTER)
            folders[:] = sorted(name for name in shown if not ignores.covers(Path(folder, name), is_folder=True))
            inherited.update((os.path.join(folder, name), ignores) for name in folders)
            for name in sorted(names):
                file = Path(folder, name)
                if name.startswith(".") or not os.path.isfile(file) or ignores.covers(file):
                    continue
                if file.is_symlink() and not file.resolve().is_relative_to(self.root):
                    continue
                relative = file.relative_to(self.root).as_posix()
                if not glob or _matches(glob, name, relative, file.relative_to(start).as_posix()):
                    yield relative

    def read(self, path: str) -> str:
        return files.decode(self.read_bytes(path), repr(path))

    def _check_read(self, path: str) -> Path:
        real = self.resolve(path)
        if _spelling(real.name) == ".env" or _spelling(real.name).startswith(".env."):
            raise UsageError(f"{path!r} may hold secrets, and is not offered.")
        return real

    def read_bytes(self, path: str) -> bytes:
        real = self._check_read(path)
        with _explained(path):
            _require_file(path, real.lstat())
            with open(os.open(real, os.O_RDONLY | _NO_SURPRISES), "rb") as file:
                _require_file(path, os.fstat(file.fileno()))
                data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise UsageError(f"{path!r} is over {MAX_BYTES // 2**20} MB, too large to read.")
        return data

    def check_patch(self, path: str) -> None:
        """A patch reads and writes its files, so both rules hold. It also follows no link, and enters no submodule."""
        real = self._check_read(path)
        self.check_write(path)
        if real != self.root / path or os.path.isabs(path):
            raise UsageError(f"{path!r} is not a plain path: a patch can't go through a symbolic link.")
        if any((folder / ".git").exists() for folder in real.parents if self.root in folder.parents):
            raise UsageError(f"{path!r} is in a submodule, which a patch can't change.")

    def check_names(self, path: str) -> Path:
        """Raise if the file is one that is never written, wherever it lies."""
        real = self.resolve(path)
        named = {_spelling(part) for part in (*real.parts, *Path(path).parts)}
        if named & _TRUSTED or any(real.is_relative_to(target) for target in self._linked_from_projects(real)):
            raise UsageError(f"{path!r} can't be written: {' and '.join(sorted(_TRUSTED))} are the user's alone.")
        python = Path(sys.prefix).resolve()
        if real.is_relative_to(python) and python.is_relative_to(self.root):  # a .venv in the project
            raise UsageError(f"{path!r} can't be written: it is part of the Python that is running.")
        return real

    def check_write(self, path: str) -> Path:
        real = self.check_names(path)
        with _explained(path):
            if os.path.lexists(real):
                _require_file(path, real.lstat())
                if not os.access(real, os.W_OK):
                    raise UsageError(f"{path!r} is read-only.")
        return real

    def write(self, path: str, data: bytes) -> None:
        real = self.check_write(path)
        with _explained(path):
            old = real.lstat() if os.path.lexists(real) else None
            real.parent.mkdir(parents=True, exist_ok=True)
            # Replacing the file never leaves half of it, and never writes through a hard link to another.
            draft = real.with_name(f".draft-{os.urandom(8).hex()}")
            try:
                with open(draft, "xb") as file:
                    if old is not None:
                        draft.chmod(old.st_mode & 0o777)
                    file.write(data)
                draft.replace(real)
            finally:
                draft.unlink(missing_ok=True)

    def _linked_from_projects(self, real: Path) -> Iterator[Path]:
        """Where a project folder's links lead: a file there is loaded as if it were inside."""
        pending = [folder / files.PROJECT_FOLDER for folder in (Path.cwd(), *real.parents)]
        seen = set()
        while pending:
            target = Path(os.path.realpath(pending.pop()))
            if target not in seen:
                seen.add(target)
                yield target
                with contextlib.suppress(OSError), os.scandir(target) as entries:
                    pending += [Path(entry.path) for entry in entries if entry.is_symlink() or entry.is_dir()]


def _spelling(name: str) -> str:
    """A name as the most lenient file system reads it."""
    return name.partition(":")[0].rstrip(". ").casefold()


def _matches(glob: str, *names: str) -> bool:
    return any(fnmatch.fnmatchcase(name, form) for name in names for form in (glob, glob.replace("**/", "")))


def _require_file(path: str, status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise UsageError(f"{path!r} is {'a folder' if stat.S_ISDIR(status.st_mode) else 'not a regular file'}.")


@contextlib.contextmanager
def _explained(path: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise UsageError(f"there is no {path!r}. list_files shows what there is.") from None
    except (OSError, ValueError) as error:
        raise UsageError(f"can't use {path[:200]!r}: {getattr(error, 'strerror', None) or error}.") from None
