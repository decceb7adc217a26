"""The seam between the store's SQL and a database."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, ParamSpec, Protocol, TypeVar

from subflows.core.errors import StoreError
from subflows.core.scheduling.tasks import Clock

P = ParamSpec("P")
T = TypeVar("T")

_TRIES = 8


class RolledBack(StoreError):
    """A transaction was cut short by a passing fault, and certainly changed nothing."""


def repeated(function: Callable[P, T]) -> Callable[P, T]:
    """Call it again if it is rolled back. For a function that writes in one transaction at most."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        tries = 0
        while True:
            try:
                return function(*args, **kwargs)
            except RolledBack:
                if (tries := tries + 1) == _TRIES:
                    raise

    return call


class Cursor(Protocol):
    @property
    def rowcount(self) -> int: ...
    def fetchone(self) -> Any: ...
    def fetchall(self) -> list[Any]: ...


class Transaction(Protocol):
    def execute(self, sql: str, parameters: Sequence[Any] = (), /) -> Cursor:
        """Parameters are marked with `?`."""


class Database(Protocol):
    """Every method blocks, may be called from any thread, and raises only `StoreError`."""

    clock: Clock
    """The one that it was opened with. All times in the store are by it."""

    def open(self, clock: Clock = ...) -> None:
        """Create or migrate the tables."""

    def read(self) -> AbstractContextManager[Transaction]:
        """One consistent view."""

    def write(self, run: int | None = None, *, alone: Sequence[str] = ()) -> AbstractContextManager[Transaction]:
        """Durable once the block is left. No other block writes that run, or the tables in `alone`, meanwhile."""

    def driver(self) -> str:
        """A name that `is_alive` until this object closes or its process dies."""

    def is_alive(self, driver: str) -> bool: ...

    def shrink(self) -> None:
        """Give back the space of deleted rows."""

    def close(self) -> None: ...


def marks(count: int) -> str:
    return ",".join("?" * count)


def chunks(values: Sequence[T], size: int = 500) -> Iterator[Sequence[T]]:
    """Few enough at a time to be one statement's parameters."""
    for start in range(0, len(values), size):
        yield values[start : start + size]


def select_among(db: Transaction, sql: str, values: Sequence[Any], *first: Any) -> list[Any]:
    """The values go in place of `{}`, as the last parameters."""
    rows = []
    for chunk in chunks(values):
        rows += db.execute(sql.format(marks(len(chunk))), (*first, *chunk)).fetchall()
    return rows
