"""Temporary folders for worktrees, which a later process can tell from those that a crash left."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

PREFIX = "subflows-worktree-"


class Scratch:
    """Invariant: from when its file `locked` exists, its process holds the file `lock`, until it dies."""

    def __init__(self) -> None:
        from filelock import FileLock

        self._folder = tempfile.TemporaryDirectory(prefix=PREFIX, ignore_cleanup_errors=True)
        self.path = Path(os.path.realpath(self._folder.name))
        self._lock = FileLock(self.path / "lock", thread_local=False)
        self._lock.acquire()
        (self.path / "locked").touch()

    def close(self) -> None:
        self._lock.release()
        self._folder.cleanup()


def remove_abandoned() -> None:
    from filelock import FileLock

    for folder in Path(tempfile.gettempdir()).glob(f"{PREFIX}*"):
        with contextlib.suppress(OSError):  # it is in use, or another user's
            if not folder.is_symlink() and (folder / "locked").exists():
                with FileLock(folder / "lock", timeout=0):
                    pass
                shutil.rmtree(folder)
