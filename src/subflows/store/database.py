"""The seam between the store's SQL and a database."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol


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

    def open(self) -> None:
        """Create or migrate the tables."""

    def read(self) -> AbstractContextManager[Transaction]:
        """One consistent view."""

    def write(self, run: int | None = None) -> AbstractContextManager[Transaction]:
        """Durable once the block is left. Two blocks that name the same run never overlap."""

    def driver(self) -> str:
        """A name that `is_alive` until this object closes or its process dies."""

    def is_alive(self, driver: str) -> bool: ...

    def shrink(self) -> None:
        """Give back the space of deleted rows."""

    def close(self) -> None: ...
