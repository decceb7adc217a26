"""The store in one SQLite file."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from subflows.core.errors import StoreError
from subflows.core.scheduling.tasks import SYSTEM_CLOCK, Clock
from subflows.store.databases.sqlite_liveness import LivenessLock, create_private, is_alive
from subflows.store.databases.sqlite_locks import DescriptorLocks, Locks, can_take_over, retry, side_file
from subflows.store.format.migrations import MIGRATIONS, check_known, migrate

APPLICATION_ID = 0x53464C57  # "SFLW"
BUSY_SECONDS = 10.0

_WAL_BYTES = 16 * 2**20
# How a WAL and its index begin, in either byte order. By this they are known through a hard link.
_SIDE_FILE_MAGIC = (b"\x37\x7f\x06\x82", b"\x37\x7f\x06\x83", b"\x18\xe2\x2d\x00", b"\x00\x2d\xe2\x18")
_WORDS = {
    "serial": "INTEGER PRIMARY KEY AUTOINCREMENT",
    "integer_key": "INTEGER PRIMARY KEY",
    "bytes": "BLOB",
    "only_a_key": " WITHOUT ROWID",
    "then_id": "",  # every index ends in it
}
_PAGES_FREED_AT_ONCE = 2000
_FOREIGN = "is not a subflows store. Name another file; this one was left as it is"
_FIXES = {
    sqlite3.SQLITE_BUSY: "is locked by another program. Close that one, and resume the run",
    sqlite3.SQLITE_FULL: "can't grow: the disk is full. Free some space, and resume the run",
    sqlite3.SQLITE_IOERR: "can't be read or written. Check the disk and its free space, and resume the run",
    sqlite3.SQLITE_READONLY: "is read-only. Make it and its folder writable, or name another file",
    sqlite3.SQLITE_CANTOPEN: "can't be opened. Check its path, and that it and its folder are writable",
    sqlite3.SQLITE_CORRUPT: "is damaged. Restore a backup, try sqlite3's .recover, or name another file",
    sqlite3.SQLITE_NOTADB: _FOREIGN,
}
_GONE = "was deleted, moved or replaced while in use. Resume the run in a new session, from where the file is now"
_NO_DESCRIPTORS = "can't be opened: too many files are open. Raise the limit (ulimit -n), or lower max_concurrency"
# A flush to disk for each batch is nothing beside the model calls in it, and survives a power cut.
# Temporary data stays in memory, so that an open connection never needs another descriptor.
_SETTINGS = f"""
PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA journal_size_limit = {_WAL_BYTES}; PRAGMA temp_store = MEMORY
"""


class SQLite:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name = os.fspath(path)
        self.path = Path(os.path.realpath(os.path.expanduser(path)))
        self._locks = Locks()
        self._liveness = LivenessLock(self.path)
        self._files: dict[Path, os.stat_result] = {}  # the database and its side files, as they were opened
        self._is_gone = False
        # Connections stay open until `close`, so there is always one to wait for when no other can be opened.
        self._pool = threading.Condition()
        self._idle: list[sqlite3.Connection] = []
        self._lent = 0
        self._closed = False
        self._upgraded: sqlite3.Connection | None = None

    def open(self, clock: Clock = SYSTEM_CLOCK) -> None:
        self.clock = clock
        with self._translating():
            if self.path.is_dir():
                raise self._error("is a folder. Name a file in it, such as runs.db")
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            create_private(self.path)
            is_writable = os.access(self.path, os.W_OK)
            if is_writable and can_take_over(self.path.parent):
                self._locks = DescriptorLocks(self.path, BUSY_SECONDS)
            with self._locks.opening():
                version = self._prepare(is_writable)
                self._attach()
            if 0 < version < len(MIGRATIONS) and not is_writable:
                self._upgraded = self._upgraded_copy()
            elif version < len(MIGRATIONS):
                self._migrate()
                if version:
                    self.shrink()

    def _upgraded_copy(self) -> sqlite3.Connection:
        """A read-only store of an older format is read from a copy, in a temporary file that SQLite deletes."""
        copy = sqlite3.connect("", isolation_level=None, check_same_thread=False)
        try:
            with self._connection() as db, self._locks.reading():
                db.backup(copy)
            with _committing(copy):
                copy.execute("BEGIN")
                migrate(copy, self._version(copy), _WORDS, lambda driver: False)
        except BaseException:
            copy.close()
            raise
        return copy

    def _prepare(self, is_writable: bool) -> int:
        """Refuse a file that is no store, and put a store in WAL mode. Returns its format."""
        if isinstance(self._locks, DescriptorLocks) and self.path.stat().st_size == 0:
            # Left by a store of this name that was deleted, whose process may still be using it.
            side_file(self.path, "shm").unlink(missing_ok=True)
        with contextlib.closing(self._connect()) as db:
            db.execute("BEGIN")
            version = self._version(db)
            db.execute("COMMIT")
            if version == 0:
                self.path.chmod(0o600)  # it may have been there, empty
            if is_writable:
                retry(lambda: _try_to_turn_on_wal(db, is_new=version == 0), BUSY_SECONDS)
        return version

    def _attach(self) -> None:
        opened = self.path.stat()
        with self._locks.attaching():
            self._idle.append(self._connect())
        self._files[self.path] = opened
        for suffix in ("wal", "shm"):
            path = side_file(self.path, suffix)
            with contextlib.suppress(FileNotFoundError):  # a read-only copy need not be in WAL mode
                self._files[path] = path.stat()

    def _migrate(self) -> None:
        with self.write() as db:
            migrate(db, self._version(db), _WORDS, self.is_alive)
            db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            db.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")

    def _version(self, db: sqlite3.Connection) -> int:
        (application,) = db.execute("PRAGMA application_id").fetchone()
        (version,) = db.execute("PRAGMA user_version").fetchone()
        (tables,) = db.execute("SELECT count(*) FROM sqlite_master").fetchone()
        # SQLite takes a file of one byte for an empty database.
        if application != APPLICATION_ID and (application or version or tables or self.path.stat().st_size == 1):
            raise self._error(_FOREIGN)
        check_known(self.name, version)
        return int(version)

    def _connect(self) -> sqlite3.Connection:
        uri = f"{self.path.as_uri()}?mode=rw"
        db = sqlite3.connect(uri, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True)
        try:
            db.executescript(_SETTINGS)
            db.execute("PRAGMA schema_version").fetchall()  # opens the WAL
        except BaseException:
            db.close()
            raise
        return db

    def read(self) -> contextlib.AbstractContextManager[sqlite3.Connection]:
        if self._closed:
            return self._read_after_close()
        return self._read() if self._upgraded is None else self._read_copy(self._upgraded)

    @contextlib.contextmanager
    def _read_copy(self, copy: sqlite3.Connection) -> Iterator[sqlite3.Connection]:
        with self._translating(), self._pool:
            yield copy

    @contextlib.contextmanager
    def _read_after_close(self) -> Iterator[sqlite3.Connection]:
        """A run's record loads its jobs on first use, which may be after its session has ended."""
        if not os.path.exists(self.path):
            raise self._error(_GONE)
        with contextlib.closing(SQLite(self.path)) as reopened:
            reopened.open()
            with reopened.read() as db:
                yield db

    @contextlib.contextmanager
    def _read(self) -> Iterator[sqlite3.Connection]:
        with self._connection() as db, self._locks.reading(), _committing(db):
            db.execute("BEGIN")
            yield db

    @contextlib.contextmanager
    def write(self, run: int | None = None, *, alone: Sequence[str] = ()) -> Iterator[sqlite3.Connection]:
        if self._upgraded is not None:
            raise self._error(_FIXES[sqlite3.SQLITE_READONLY])
        with self._connection() as db:
            with self._locks.writing(db), _committing(db):
                yield db
            self._check_files(db)  # a commit to a deleted file has kept nothing

    def shrink(self) -> None:
        with self._connection() as db:
            while self._free_some_pages(db):
                time.sleep(0.02)  # noqa: TID251 - leaves the file's lock to live runs for a moment
            # A truncating checkpoint can't run under our writer's lock. The next commit cuts the WAL to its limit.
            db.execute("PRAGMA journal_size_limit = 0")
            try:
                with self._locks.writing(db), _committing(db):
                    db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            finally:
                db.execute(f"PRAGMA journal_size_limit = {_WAL_BYTES}")

    def _free_some_pages(self, db: sqlite3.Connection) -> bool:
        """False once there are no more."""
        with self._locks.writing(db):
            with _committing(db):
                (before,) = db.execute("PRAGMA freelist_count").fetchone()
                for _ in range(min(before, _PAGES_FREED_AT_ONCE)):  # `execute` runs one step, which frees one page
                    db.execute("PRAGMA incremental_vacuum(1)").close()
                (left,) = db.execute("PRAGMA freelist_count").fetchone()
            db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        return bool(0 < left < before)

    @contextlib.contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        with self._translating():
            db = self._borrow()
            try:
                if self._is_gone or not _is_at(self.path, self._files[self.path]):  # commits check the side files
                    self._check_files(db)
                yield db
            finally:
                self._put_back(db)

    def _borrow(self) -> sqlite3.Connection:
        with self._pool:
            if self._closed or not self._files:
                raise self._error("is not open. Use it inside its session's `async with` block")
            self._lent += 1
            if self._idle:
                return self._idle.pop()
        # Without descriptors or without the file, there is no new connection. One that is in use will do.
        with contextlib.suppress(sqlite3.Error, OSError):
            if not self._missing_files():
                with self._locks.reading():
                    return self._connect()
        with self._pool:
            self._pool.wait_for(lambda: self._idle)
            return self._idle.pop()

    def _put_back(self, db: sqlite3.Connection) -> None:
        with contextlib.suppress(sqlite3.Error):
            db.rollback()  # if a transaction was begun and its locks could not be had
        with self._pool:
            self._idle.append(db)
            self._lent -= 1
            self._pool.notify()
            if self._closed and not self._lent:
                self._disconnect()

    def _missing_files(self) -> list[Path]:
        return [path for path, opened in self._files.items() if not _is_at(path, opened)]

    def _check_files(self, db: sqlite3.Connection) -> None:
        if not self._is_gone and (missing := self._missing_files()):
            self._is_gone = True
            if self.path in missing:
                self._empty_wal(db)
        if self._is_gone:
            raise self._error(_GONE)

    def _empty_wal(self, db: sqlite3.Connection) -> None:
        """Put the latest commits into the file, wherever it is now, and keep them out of one that takes its name."""
        with contextlib.suppress(sqlite3.Error, OSError):
            is_blocked, _, _ = db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
            for path, opened in self._files.items():
                if path != self.path and not is_blocked and _is_at(path, opened):
                    path.unlink()

    @contextlib.contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            raise self._error(_FIXES.get(code, f"failed ({error}). It may be damaged; name another file")) from error
        except TimeoutError as error:
            raise self._error(_FIXES[sqlite3.SQLITE_BUSY]) from error
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                raise self._error(_NO_DESCRIPTORS) from error
            raise self._error(f"can't be written ({error.strerror}). Check its folder, or name another file") from error

    def _error(self, problem: str) -> StoreError:
        return StoreError(f"the store {self.name} {problem}.")

    def driver(self) -> str:
        if not self._liveness.is_held:
            with self._connection():  # refuses a store that is closed or gone
                self._liveness.take(self.clock.token(8), by_descriptor=isinstance(self._locks, DescriptorLocks))
        return self._liveness.driver

    def is_alive(self, driver: str) -> bool:
        if driver == self._liveness.driver:
            return self._liveness.is_held
        return is_alive(self.path, driver)

    def close(self) -> None:
        with self._pool:
            was_open, self._closed = not self._closed, True
            if was_open and not self._lent:  # else the last thread to finish does it
                self._disconnect()
        self._liveness.close()

    def _disconnect(self) -> None:
        if self._upgraded is not None:
            self._upgraded.close()
        with self._locks.closing():
            if self._idle:
                with contextlib.suppress(StoreError, OSError):
                    self._check_files(self._idle[0])
            while self._idle:
                self._idle.pop().close()


@contextlib.contextmanager
def _committing(db: sqlite3.Connection) -> Iterator[None]:
    try:
        yield
        db.execute("COMMIT")
    except BaseException:
        with contextlib.suppress(sqlite3.Error):
            db.rollback()
        raise


def _try_to_turn_on_wal(db: sqlite3.Connection, is_new: bool) -> bool:
    try:
        if is_new:
            db.execute("PRAGMA auto_vacuum = INCREMENTAL")
        db.execute("PRAGMA journal_mode = WAL")
    except sqlite3.OperationalError as error:  # this change of mode does not wait for a lock by itself
        if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
            raise
        return False
    return True


def _is_at(path: Path, opened: os.stat_result) -> bool:
    try:
        return os.path.samestat(os.stat(path), opened)
    except (FileNotFoundError, NotADirectoryError):
        return False


def is_part_of_a_store(path: Path) -> bool:
    """Whether writing there would harm a store: it is one, or is or would be one of its side files."""
    for name in (path, Path(os.path.realpath(path))):
        beside = re.fullmatch(r"(.+)-(wal|shm|journal|driver-\w+)", name.name, re.IGNORECASE)
        if beside and _is_store(name.with_name(beside[1])):
            return True
    return _is_store(path) or _head(path).startswith(_SIDE_FILE_MAGIC)


def _is_store(path: Path) -> bool:
    head = _head(path)
    if not head.startswith(b"SQLite format 3\0"):
        return False
    # A new store's mark is only in its WAL until the first checkpoint.
    return int.from_bytes(head[68:72]) == APPLICATION_ID or side_file(Path(os.path.realpath(path)), "wal").exists()


def _head(path: Path) -> bytes:
    if not path.is_file():  # reading a pipe or a terminal would block
        return b""
    with open(path, "rb") as file:
        return file.read(100)
