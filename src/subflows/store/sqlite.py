"""The store in one SQLite file."""

from __future__ import annotations

import contextlib
import os
import secrets
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from subflows.core.errors import StoreError
from subflows.store.migrations import MIGRATIONS

APPLICATION_ID = 0x53464C57  # "SFLW"
BUSY_SECONDS = 10.0

_TYPES = {"serial": "INTEGER PRIMARY KEY AUTOINCREMENT", "bytes": "BLOB"}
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


class SQLite:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name = os.fspath(path)
        self.path = Path(os.path.realpath(os.path.expanduser(path)))
        self._idle: list[sqlite3.Connection] = []
        self._closed = False
        self._token = secrets.token_hex(8)
        self._beacon: sqlite3.Connection | None = None
        self._lock = threading.Lock()

    def open(self) -> None:
        with self._translating():
            if self.path.is_dir():
                raise self._error("is a folder. Name a file in it, such as runs.db")
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            _create_private(self.path)
            with self.read() as db:
                version = self._version(db)
            if version == len(MIGRATIONS):
                return
            if version == 0:
                self.path.chmod(0o600)  # it may have been there, empty
                self._turn_on_wal()
            with self.write() as db:
                for migration in MIGRATIONS[self._version(db) :]:
                    for statement in migration:
                        db.execute(statement.format(**_TYPES))
                db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
                db.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")

    def _version(self, db: sqlite3.Connection) -> int:
        (application,) = db.execute("PRAGMA application_id").fetchone()
        (version,) = db.execute("PRAGMA user_version").fetchone()
        (tables,) = db.execute("SELECT count(*) FROM sqlite_master").fetchone()
        # SQLite takes a file of one byte for an empty database.
        if application != APPLICATION_ID and (application or version or tables or self.path.stat().st_size == 1):
            raise self._error(_FOREIGN)
        if version > len(MIGRATIONS):
            raise self._error(
                f"has format {version}, from a newer version of subflows; this one reads up to {len(MIGRATIONS)}. "
                "Upgrade subflows"
            )
        return int(version)

    def _turn_on_wal(self) -> None:
        deadline = time.monotonic() + BUSY_SECONDS
        with contextlib.closing(self._connect()) as db:
            while True:
                try:
                    db.execute("PRAGMA auto_vacuum = INCREMENTAL")
                    db.execute("PRAGMA journal_mode = WAL")
                    return
                except sqlite3.OperationalError as error:  # this change of mode does not wait for a lock by itself
                    if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                        raise
                    time.sleep(0.01)

    def _connect(self) -> sqlite3.Connection:
        uri = f"{self.path.as_uri()}?mode=rw"
        db = sqlite3.connect(uri, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True)
        try:
            # A flush to disk for each batch is nothing beside the model calls in it, and survives a power cut.
            db.executescript("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA journal_size_limit = 16777216")
        except BaseException:
            db.close()
            raise
        return db

    def read(self) -> contextlib.AbstractContextManager[sqlite3.Connection]:
        return self._transaction("BEGIN")

    def write(
        self, run: int | None = None, *, alone: Sequence[str] = ()
    ) -> contextlib.AbstractContextManager[sqlite3.Connection]:
        return self._transaction("BEGIN IMMEDIATE")

    @contextlib.contextmanager
    def _transaction(self, begin: str) -> Iterator[sqlite3.Connection]:
        with self._translating():
            try:
                db = self._idle.pop()
            except IndexError:
                db = self._connect()
            try:
                db.execute(begin)
                yield db
                db.execute("COMMIT")
            except BaseException:
                db.close()  # and so rolled back
                raise
            if self._closed:
                db.close()
            else:
                self._idle.append(db)

    @contextlib.contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            raise self._error(_FIXES.get(code, f"failed ({error}). It may be damaged; name another file")) from error
        except OSError as error:
            raise self._error(f"can't be written ({error.strerror}). Check its folder, or name another file") from error

    def _error(self, problem: str) -> StoreError:
        return StoreError(f"the store {self.name} {problem}.")

    # A driver shows that it lives by holding a lock on a file of its own, which the system frees the moment its process
    # dies. So there is no lease to renew or to wait out. The lock is SQLite's, which is right on every system, and also
    # between two sessions of one process.

    def _beacon_of(self, driver: str) -> Path:
        return self.path.with_name(f"{self.path.name}-driver-{driver}")

    def driver(self) -> str:
        with self._lock, self._translating():
            if self._beacon is None:
                path = self._beacon_of(self._token)
                _create_private(path)
                self._beacon = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
                self._beacon.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
        return self._token

    def is_alive(self, driver: str) -> bool:
        if not driver.isalnum():  # nothing in the store may name a path
            return False
        path = self._beacon_of(driver)
        try:
            with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", timeout=0, uri=True)) as probe:
                probe.execute("PRAGMA schema_version")
        except sqlite3.Error as error:
            if error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY:
                return True
            return os.path.exists(path) and not os.access(path, os.R_OK)  # another user's: leave its runs alone
        with contextlib.suppress(OSError):
            path.unlink()
        return False

    def shrink(self) -> None:
        with self._translating(), contextlib.closing(self._connect()) as db:
            db.executescript("PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        self._closed = True
        while self._idle:
            self._idle.pop().close()
        if self._beacon is not None:
            self._beacon.close()
            self._beacon = None
            self._beacon_of(self._token).unlink(missing_ok=True)


def _create_private(path: Path) -> None:
    with contextlib.suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
