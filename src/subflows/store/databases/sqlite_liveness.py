"""How a driver of a SQLite store shows that it lives: by a lock on a file of its own.

The system frees the lock the moment its process dies, so there is no lease to renew or to wait out. The file is an
empty database and the lock is that of an exclusive transaction, so SQLite can test it on every system, and also between
two sessions of one process.
"""

from __future__ import annotations

import contextlib
import os
import sqlite3
import threading
from pathlib import Path

from subflows.store.databases.file_locks import LockFile
from subflows.store.databases.sqlite_locks import ALL_LOCKS, side_file


class LivenessLock:
    def __init__(self, store: Path) -> None:
        self.driver = ""  # until it is taken
        self._store = store
        self._holder: LockFile | sqlite3.Connection | None = None
        self._lock = threading.Lock()

    @property
    def is_held(self) -> bool:
        return self._holder is not None

    @property
    def _path(self) -> Path:
        return side_file(self._store, f"driver-{self.driver}")

    def take(self, driver: str, by_descriptor: bool) -> None:
        """With `by_descriptor`, the lock survives a read of the file."""
        with self._lock, contextlib.ExitStack() as undo:
            if self._holder is not None:
                return
            self.driver = self.driver or driver
            create_private(self._path)
            holder: LockFile | sqlite3.Connection
            if by_descriptor:
                holder = LockFile(self._path)
                undo.callback(holder.close)
                if not holder.try_lock(ALL_LOCKS, "exclusive"):
                    raise TimeoutError
            else:
                holder = sqlite3.connect(self._path, isolation_level=None, check_same_thread=False)
                undo.callback(holder.close)
                holder.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
            undo.pop_all()
            self._holder = holder

    def close(self) -> None:
        with self._lock:
            if self._holder is not None:
                self._holder.close()
                self._holder = None
                with contextlib.suppress(OSError):  # else whoever next finds it unlocked removes it
                    self._path.unlink()


def is_alive(store: Path, driver: str) -> bool:
    """Whether that driver lives. The file of a dead one is removed."""
    if not driver.isalnum():  # nothing in the store may name a path
        return False
    path = side_file(store, f"driver-{driver}")
    try:
        with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", timeout=0, uri=True)) as probe:
            probe.execute("PRAGMA schema_version")
    except sqlite3.OperationalError:
        # It is locked, or we can't tell: it is another user's, or we have no descriptor left. Leave its runs alone.
        return os.path.exists(path)
    except sqlite3.DatabaseError:
        pass  # it is no database, which SQLite can only find out if it is not locked
    with contextlib.suppress(OSError):
        path.unlink()
    return False


def create_private(path: Path) -> None:
    with contextlib.suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
