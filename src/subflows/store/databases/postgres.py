"""The store in a PostgreSQL database, in a schema of its own."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import psycopg
from psycopg.conninfo import conninfo_to_dict

from subflows.core.errors import StoreError, UsageError
from subflows.core.scheduling.tasks import SYSTEM_CLOCK, Clock
from subflows.core.secrets.values import Secrets
from subflows.store.database import RolledBack
from subflows.store.format.migrations import MIGRATIONS, check_known, migrate

T = TypeVar("T")
Connection = psycopg.Connection[Any]

OUTAGE_SECONDS = 60.0
"""How long a server that has answered before is waited for. Results that were paid for wait in memory meanwhile."""
RESTART_SECONDS = 10
"""How long the drivers from before a restart of the server count as alive, while they connect again."""

_MIGRATING = 0x53464C57  # "SFLW"
_WORDS = {
    "serial": "BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
    "integer_key": "BIGINT PRIMARY KEY",
    "bytes": "BYTEA",
    "only_a_key": "",
    "then_id": ", id",
}
_DRIVER = re.compile(r"([0-9]{1,9})-([0-9]{1,9})-([0-9]{1,15})")
_DEFAULTS = {
    "application_name": "subflows", "connect_timeout": "10", "keepalives_idle": "15", "keepalives_interval": "5",
    "keepalives_count": "3", "tcp_user_timeout": "30000",
}  # fmt: skip
# Where the operator has set none: the server must let go of the locks of a client that froze or vanished.
_SETTINGS = """
SET search_path = subflows;
SET client_min_messages = error;
SELECT set_config(name, wanted, false) FROM (VALUES
    ('idle_in_transaction_session_timeout', '15s'), ('lock_timeout', '30s')
) AS settings (name, wanted) WHERE current_setting(name) = '0';
SET tcp_keepalives_idle = 15; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3
"""
# A client that froze halfway through sending a statement is not idle, so the server would wait for it for ever.
# Only this store's writers insert receipts, so no other program's session is ended.
_END_FROZEN_WRITERS = """
SELECT bool_or(pg_terminate_backend(pid)) FROM pg_stat_activity
WHERE datname = current_database() AND usename = current_user AND state = 'active' AND wait_event = 'ClientRead'
AND state_change < now() - current_setting('idle_in_transaction_session_timeout')::interval
AND pid IN (SELECT pid FROM pg_locks WHERE relation = to_regclass('subflows.receipts') AND mode = 'RowExclusiveLock')
"""
_FIXES = {
    "25006": "is read-only. Name the primary server, not a replica",
    "42501": (
        "refuses this user. Making the store needs CREATE on the database, and upgrading it needs its owner. For "
        "another role, run: GRANT USAGE ON SCHEMA subflows TO role; GRANT ALL ON ALL TABLES IN SCHEMA subflows TO role"
    ),
    "53100": "can't grow: the disk is full. Free some space, and resume the run",
    "55P03": "is locked by another program. End that one's transaction, and resume the run",
}


class PostgreSQL:
    """Its pool is a list of idle connections. A session has three threads, so the list needs no cap and no queue."""

    def __init__(self, url: str) -> None:
        self._options: dict[str, Any] = _DEFAULTS | _parse(url) | {"client_encoding": "UTF8"}
        host, port, database = (self._options.get(name, "") for name in ("host", "port", "dbname"))
        self.name = f"postgresql://{host}{':' * bool(port)}{port}/{database}"
        self._idle: list[Connection] = []
        self._opened = self._closed = False
        self._keys = (secrets.randbelow(10**9), secrets.randbelow(10**9))
        self._token = ""
        self._commits = itertools.count(1)
        self._liveness: Connection | None = None
        self._liveness_checked = 0.0
        self._lock = threading.Lock()
        self._transactions: dict[int, Connection] = {}  # the open ones, by thread

    def open(self, clock: Clock = SYSTEM_CLOCK) -> None:
        self.clock = clock
        with self.read() as db:
            version = self._version(db)
            (now,) = db.execute("SELECT extract(epoch FROM now()) * 1000").fetchone()
        self._token = f"{self._keys[0]}-{self._keys[1]}-{int(now)}"
        if version < len(MIGRATIONS):
            with self._translating(), self._connect() as connection:
                # Taken before the transaction begins, which then sees the tables of whoever held it before.
                connection.execute("SET idle_in_transaction_session_timeout = 0; SET statement_timeout = 0")
                connection.execute(f"SET lock_timeout = 0; SELECT pg_advisory_lock({_MIGRATING})")
                with connection.transaction():
                    self._migrate(_Transaction(connection))
        self._opened = True

    def _version(self, db: _Transaction) -> int:
        if db.execute("SHOW server_encoding").fetchone() != ("UTF8",):
            raise self._error("is not in UTF-8. Make a database with `createdb --encoding UTF8 --template template0`")
        tables = db.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'subflows'").fetchall()
        if not tables:
            return 0
        if ("subflows_format",) not in tables:
            raise self._error("has other tables in its schema subflows. Name another database; this one was left as is")
        # With the schema's name, or a role that may not use it would be told that there is no such table.
        (version,) = db.execute("SELECT version FROM subflows.subflows_format").fetchone()
        check_known(self.name, version)
        return int(version)

    def _migrate(self, db: _Transaction) -> None:
        version = self._version(db)
        if version == 0:
            if not db.execute("SELECT 1 FROM pg_namespace WHERE nspname = 'subflows'").fetchall():
                db.execute("CREATE SCHEMA subflows")  # IF NOT EXISTS would need the right to create one all the same
            db.execute("CREATE TABLE subflows_format AS SELECT 0 AS version")
            db.execute("CREATE TABLE receipts (writer TEXT PRIMARY KEY, last BIGINT NOT NULL, at TIMESTAMPTZ NOT NULL)")
        if version < 2:  # a database that publishes its tables refuses to update one that has no key
            db.execute("ALTER TABLE subflows_format ADD PRIMARY KEY (version)")
        migrate(db, version, _WORDS, self.is_alive)
        if version > 0:
            _copy_grants(db)
        db.execute("UPDATE subflows_format SET version = ?", (len(MIGRATIONS),))

    def _connect(self) -> Connection:
        try:
            connection = psycopg.connect(autocommit=True, cursor_factory=psycopg.RawCursor, **self._options)
        except OSError as error:  # no descriptor is left, which passes like an outage
            raise psycopg.OperationalError(str(error)) from error
        try:
            connection.execute(_SETTINGS)
        except BaseException:
            connection.close()
            raise
        return connection

    def _persist(self, attempt: Callable[[], T]) -> T:
        """Try until the server is back. One that never answered is more likely misnamed, so that is said at once."""
        deadline, pause = time.monotonic() + OUTAGE_SECONDS, 0.0
        while True:
            try:
                return attempt()
            except psycopg.Error as error:
                if not self._opened or self._closed or time.monotonic() > deadline or not self._may_retry(error):
                    raise self._translate(error) from None
            time.sleep(pause)
            pause = min(pause + 0.05, 0.5)

    def _may_retry(self, error: psycopg.Error) -> bool:
        """After a wait for a lock has timed out, this ends the session of any writer that has frozen."""
        if isinstance(error, psycopg.errors.LockNotAvailable):
            return bool(self._one(_END_FROZEN_WRITERS))
        return _is_passing(error)

    def _begin(self, sql: str) -> tuple[Connection, psycopg.Cursor[Any]]:
        """A connection on which this has just run."""

        def attempt() -> tuple[Connection, psycopg.Cursor[Any]]:
            try:
                connection = self._idle.pop()
            except IndexError:
                connection = self._connect()
            try:
                return connection, connection.execute(sql, prepare=False)
            except BaseException:
                connection.close()
                raise

        return self._persist(attempt)

    def _put_back(self, connection: Connection) -> None:
        if self._closed:
            connection.close()
        else:
            self._idle.append(connection)

    def _roll_back(self, connection: Connection) -> None:
        """Keep the connection if it works, since there may be no descriptor left for another."""
        try:
            connection.execute("ROLLBACK", prepare=False)
        except psycopg.Error:
            connection.close()
        else:
            self._put_back(connection)

    def _one(self, sql: str) -> Any:
        connection, cursor = self._begin(sql)
        (value,) = cursor.fetchone() or (None,)
        self._put_back(connection)
        return value

    def read(self) -> contextlib.AbstractContextManager[_Transaction]:
        return self._transaction("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY", lambda: True)

    def write(
        self, run: int | None = None, *, alone: Sequence[str] = ()
    ) -> contextlib.AbstractContextManager[_Transaction]:
        # If the connection breaks during COMMIT, only the server knows what came of it. So each transaction leaves a
        # receipt, and asking for that waits for a transaction that is still under way.
        writer, commit = f"{self._token}/{threading.get_ident()}", next(self._commits)
        receipt = f"INSERT INTO receipts VALUES ('{writer}', {{}}, now()) ON CONFLICT (writer) DO UPDATE SET at = now()"
        begin = f"BEGIN ISOLATION LEVEL READ COMMITTED; {receipt.format(commit)}, last = excluded.last"
        if run is not None:
            begin += f"; SELECT 1 FROM runs WHERE number = {run:d} FOR UPDATE"
        if alone:
            begin += f"; LOCK TABLE {', '.join(alone)} IN EXCLUSIVE MODE"
        return self._transaction(begin, lambda: self._one(f"{receipt.format(0)} RETURNING last") == commit)

    @contextlib.contextmanager
    def _transaction(self, begin: str, committed: Callable[[], bool]) -> Iterator[_Transaction]:
        connection, _ = self._begin(begin)
        committing = False
        try:
            self._transactions[threading.get_ident()] = connection
            try:
                yield _Transaction(connection)
            finally:
                self._transactions.pop(threading.get_ident(), None)
            committing = True
            connection.execute("COMMIT", prepare=False)
        except BaseException as error:
            if not isinstance(error, psycopg.Error):
                self._roll_back(connection)
                raise
            connection.close()  # and so rolled back
            if not self._may_retry(error):
                raise self._translate(error) from None
            if not (committing and committed()):
                raise RolledBack(str(self._translate(error))) from None
        else:
            self._put_back(connection)

    @contextlib.contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            raise self._translate(error) from None

    def _translate(self, error: psycopg.Error) -> StoreError:
        keys = Secrets(self._options, also=[self._options.get("password", "")])
        said = keys.hide(str(error).strip().partition("\n")[0])
        if error.sqlstate in _FIXES:
            return self._error(_FIXES[error.sqlstate])
        if _is_passing(error):
            return self._error(
                f"can't be reached ({said}). Check the server, and the URL's user, password and database"
            )
        return self._error(f"failed ({said}). See the server's log")

    def _error(self, problem: str) -> StoreError:
        return StoreError(f"the store {self.name} {problem}.")

    # A driver shows that it lives by an advisory lock on a connection of its own, which the server frees when that
    # ends. So a live driver can look dead for a moment. That is safe: whoever takes its run raises `attempt`, and the
    # old driver's next write is refused.

    def driver(self) -> str:
        with self._lock:
            if time.monotonic() - self._liveness_checked > 0.5 or self._liveness is None:
                self._persist(self._keep_liveness_lock)
                self._liveness_checked = time.monotonic()
        return self._token

    def _keep_liveness_lock(self) -> None:
        connection, self._liveness = self._liveness, None
        sql = "SELECT 1" if connection else f"SELECT pg_advisory_lock_shared({self._keys[0]}, {self._keys[1]})"
        connection = connection or self._connect()
        try:
            connection.execute(sql)
        except BaseException:
            connection.close()
            raise
        self._liveness = connection

    def is_alive(self, driver: str) -> bool:
        if driver == self._token:
            return not self._closed
        if not (parts := _DRIVER.fullmatch(driver)):
            return False
        locked = f"SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND classid = {parts[1]} AND objid = {parts[2]}"
        since = f"greatest(to_timestamp({parts[3]} / 1000.0), now() - interval '{RESTART_SECONDS} s')"
        # The WAL writer starts when a crash's recovery has ended. A role that may not see that gets the server's start.
        recovered = "SELECT max(backend_start) FROM pg_stat_activity WHERE backend_type = 'walwriter'"
        sql = f"SELECT EXISTS ({locked}) OR greatest(pg_postmaster_start_time(), ({recovered})) > {since}"
        if connection := self._transactions.get(threading.get_ident()):  # there may be no descriptor for a second one
            return connection.execute(sql, prepare=False).fetchone() == (True,)
        return bool(self._one(sql))

    def shrink(self) -> None:
        """Autovacuum does the rest."""
        self._one("DELETE FROM receipts WHERE at < now() - interval '1 day' RETURNING 1")

    def close(self) -> None:
        self._closed = True
        if self._opened and self._idle:
            with contextlib.suppress(StoreError):  # or `shrink` will
                self._one(f"DELETE FROM receipts WHERE writer LIKE '{self._token}/%' RETURNING 1")
        while self._idle:
            self._idle.pop().close()
        if self._liveness is not None:
            with contextlib.suppress(psycopg.Error):  # closing frees it too, but only a moment after we have left
                self._liveness.execute("SELECT pg_advisory_unlock_all()")
            self._liveness.close()
            self._liveness = None


def _copy_grants(db: _Transaction) -> None:
    """Whoever could use the store before an upgrade can use its new tables too."""
    sql = (
        "SELECT format('GRANT %s ON ALL TABLES IN SCHEMA subflows TO %s', privilege_type, "
        "CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END) "
        "FROM pg_class, aclexplode(relacl) WHERE oid = 'subflows.runs'::regclass AND grantee <> relowner"
    )
    for (grant,) in db.execute(sql).fetchall():
        db.execute(grant)


class _Transaction:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def execute(self, sql: str, parameters: Sequence[Any] = (), /) -> Any:
        return self._connection.execute(_numbered(sql), parameters)


@functools.lru_cache(maxsize=256)
def _numbered(sql: str) -> str:
    numbers = itertools.count(1)
    return re.sub(r"'[^']*'|\?", lambda found: f"${next(numbers)}" if found[0] == "?" else found[0], sql)


def _is_passing(error: psycopg.Error) -> bool:
    """A lost connection, a server that is stopping, starting or full, or a deadlock."""
    if error.sqlstate is None:
        return isinstance(error, psycopg.OperationalError)
    return error.sqlstate.startswith(("08", "40", "57P", "25P03", "53300"))


def _parse(url: str) -> dict[str, Any]:
    scheme, _, rest = url.strip().partition("://")
    with contextlib.suppress(psycopg.Error, ValueError):  # its message would quote the URL
        options = conninfo_to_dict(f"{scheme.lower()}://{rest}")
        # A bare @ or / in a password makes the rest of it look like a host or a database, which messages do show.
        named = "".join(str(options.get(name, "")) for name in ("host", "dbname"))
        if "@" not in named and re.fullmatch("[0-9,]*", str(options.get("port", ""))):
            return options
    raise UsageError(
        "the store's URL can't be read. Write postgresql://user:password@host:5432/database, with any @ / % in the "
        "password as %40 %2F %25, or leave the password to PGPASSWORD."
    )
