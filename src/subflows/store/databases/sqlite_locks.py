"""SQLite's locks, held a second time in a way that survives a read of the store's files.

SQLite uses POSIX locks, so a step that copies or hashes the store drops them all, from any thread and at any moment.
`DescriptorLocks` holds locks of `file_locks` on the bytes that SQLite's WAL format assigns (sqlite.org/walformat.html),
so every program that uses SQLite respects them:

    while            lock                            keeps others from
    open             the database, shared            removing the WAL when they close
    open             the dead-man switch, shared     resetting the WAL's index when they open
    reading          first and last reader, shared   a checkpoint, and starting the WAL over
    writing          the writer, exclusive           writing, also during the checkpoint that follows a commit

To open first or close last, SQLite needs exclusive locks that ours would block. Those two moments are guarded by a
byte of our own, which only subflows respects.
"""

from __future__ import annotations

import contextlib
import errno
import os
import sqlite3
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from subflows.store.databases import file_locks
from subflows.store.databases.file_locks import LockFile, Span

# In the database file.
ALL_LOCKS = Span(0x40000000, 512)
_SHARED = Span(0x40000002, 510)
_OPENING_OR_CLOSING = Span(0x40000200)
# In the -shm file.
_INDEX_HEADER = Span(0, 96)  # changes with every commit
_WRITER = Span(120)
_FIRST_READER = Span(123)
_LAST_READER = Span(127)
_ALL_READERS = Span(123, 5)
_DEAD_MAN_SWITCH = Span(128)

_RETRY_SECONDS = 0.001


def side_file(store: Path, suffix: str) -> Path:
    return store.with_name(f"{store.name}-{suffix}")


def retry(attempt: Callable[[], bool], seconds: float) -> None:
    """Call it until it returns true, or raise `TimeoutError`."""
    deadline = time.monotonic() + seconds
    while not attempt():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(_RETRY_SECONDS)


def can_take_over(folder: Path) -> bool:
    """Try it on a scratch file. It fails where SQLite's locks are not POSIX locks, or the system has no others."""
    if not file_locks.AVAILABLE or not os.access(folder, os.W_OK):
        return False
    with (
        tempfile.NamedTemporaryFile(dir=folder, prefix=".lock-test-") as scratch,
        contextlib.closing(LockFile(Path(scratch.name))) as file,
        contextlib.closing(sqlite3.connect(scratch.name, isolation_level=None)) as db,
    ):
        db.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
        try:
            return file.try_take_over(ALL_LOCKS)
        except OSError as error:
            if error.errno in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
                return False
            raise


class Locks:
    """SQLite's own locks and no more. On Windows they are enough, since they belong to one handle."""

    def opening(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def attaching(self) -> contextlib.AbstractContextManager[None]:
        """Inside `opening`, the block makes the first lasting connection. Its WAL then stays until `closing`."""
        return contextlib.nullcontext()

    def reading(self) -> contextlib.AbstractContextManager[None]:
        """Around every read outside `opening` and `writing`."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def writing(self, db: sqlite3.Connection) -> Iterator[None]:
        """Begin a transaction, which the block must end."""
        db.execute("BEGIN IMMEDIATE")
        yield

    def closing(self) -> contextlib.AbstractContextManager[None]:
        """The block closes every connection."""
        return contextlib.nullcontext()


class DescriptorLocks(Locks):
    _index: LockFile  # the -shm file, once there is one

    def __init__(self, path: Path, seconds: float) -> None:
        self._path = path
        self._seconds = seconds
        self._database = _spares.take(path)
        self._files = [self._database]
        # All threads lock through the same open files, so the system can't tell them apart.
        self._one_writer = threading.Lock()
        self._readers = 0
        self._readers_lock = threading.Lock()

    def _lock(self, file: LockFile, span: Span, mode: file_locks.Mode) -> None:
        retry(lambda: file.try_lock(span, mode), self._seconds)

    @contextlib.contextmanager
    def opening(self) -> Iterator[None]:
        self._lock(self._database, _OPENING_OR_CLOSING, "exclusive")
        try:
            # Without an index, nobody else has the store open and could disturb our reads.
            with self.reading() if self._open_index() else contextlib.nullcontext():
                yield
        finally:
            self._database.unlock(_OPENING_OR_CLOSING)

    def _open_index(self) -> bool:
        try:
            self._index = _spares.take(side_file(self._path, "shm"))
        except FileNotFoundError:
            return False
        self._files.append(self._index)
        return True

    @contextlib.contextmanager
    def attaching(self) -> Iterator[None]:
        self._lock(self._database, _SHARED, "shared")
        yield
        if not self._open_index():  # the one from `opening` may have been removed since
            raise FileNotFoundError(errno.ENOENT, "its -shm file is missing")
        self._lock(self._index, _DEAD_MAN_SWITCH, "shared")

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        index = self._index
        try:
            with self._readers_lock:
                self._readers += 1
                self._lock(index, _FIRST_READER, "shared")
                self._lock(index, _LAST_READER, "shared")
            yield
        finally:
            with self._readers_lock:
                self._readers -= 1
                if not self._readers:
                    index.unlock(_ALL_READERS)

    @contextlib.contextmanager
    def writing(self, db: sqlite3.Connection) -> Iterator[None]:
        if not self._one_writer.acquire(timeout=self._seconds):
            raise TimeoutError
        try:
            retry(lambda: self._try_to_begin(db), self._seconds)
            yield
        finally:
            try:
                self._index.unlock(_WRITER)
            finally:
                self._one_writer.release()

    def _try_to_begin(self, db: sqlite3.Connection) -> bool:
        """SQLite must get the writer's lock before we can. What it saw then still holds if nobody has committed."""
        for _ in range(2):  # having waited for another's commit, go again at once, before the next one begins
            header = self._index.read(_INDEX_HEADER)
            try:
                db.execute("BEGIN IMMEDIATE")
            except sqlite3.DatabaseError as error:
                # It reads the first page with no lock of ours, so another's commit can make that look damaged.
                if isinstance(error, sqlite3.OperationalError) or self._index.read(_INDEX_HEADER) == header:
                    raise
                continue
            if self._index.try_take_over(_WRITER) and self._index.read(_INDEX_HEADER) == header:
                return True
            db.execute("COMMIT")  # of nothing. ROLLBACK would adopt the other's commit and keep our stale cache.
            self._index.unlock(_WRITER)
        return False

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        try:
            # If this fails the shared lock stays, so SQLite leaves the WAL for the next process to tidy up.
            with contextlib.suppress(OSError):
                self._lock(self._database, _OPENING_OR_CLOSING, "exclusive")
                self._database.unlock(_SHARED)
                for index in self._files[1:]:  # a recent SQLite takes this lock too for a sign of another process
                    index.unlock(_DEAD_MAN_SWITCH)
            yield
        finally:
            _spares.give_back(self._path, self._files)


class _Spares:
    """Unlocked files of stores that someone still has open, kept for the next session.

    That someone may be a plain `sqlite3` connection in this process, whose locks would go if we closed the files.
    """

    def __init__(self) -> None:
        self._stores: dict[LockFile, Path] = {}  # whoever pops a file owns it, so threads need no lock

    def _claim(self, file: LockFile) -> bool:
        return self._stores.pop(file, None) is not None

    def take(self, path: Path) -> LockFile:
        for file in list(self._stores):
            if file.path == path and file.is_at_its_path() and self._claim(file):
                return file
        return LockFile(path)

    def give_back(self, store: Path, files: list[LockFile]) -> None:
        for file in files:
            file.unlock_all()
            self._stores[file] = store
        for file, its_store in self._stores.copy().items():
            is_in_use = file.is_at_its_path() and os.path.exists(side_file(its_store, "shm"))
            if not is_in_use and self._claim(file):
                file.close()


_spares = _Spares()
