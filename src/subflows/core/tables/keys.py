"""The keys of a map's items."""

from __future__ import annotations

import datetime
import decimal
import numbers
import uuid
from collections.abc import Iterator
from typing import Any

from subflows.core.errors import UsageError
from subflows.core.jobs.paths import PathSet
from subflows.core.tables.reading import Table, key_function
from subflows.core.values import plain


def key_text(what: str, key: object) -> str:
    """What stands for the key in its item's name."""
    value = plain(key)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    is_fit = isinstance(value, str | numbers.Real | decimal.Decimal | uuid.UUID) and not isinstance(value, bool)
    if not is_fit or not str(key).strip():
        raise UsageError(f"a key of {what} must be non-empty text, a number, a date or a UUID; got {key!r:.100}.")
    return f"{key}"


def repeated_key(what: str, key: object) -> UsageError:
    return UsageError(f"{what} has the key {key!r:.100} twice. Give each item a key of its own, or leave key= out.")


def check_keys(what: str, key: Any, table: Table) -> None:
    """Raise if a row's key is missing or repeated, which is better known before any row is paid for."""
    keys: Iterator[Any] = map(key_function(what, key, table), table)
    if type(table) is Table and not callable(key):
        keys = table.column(key)  # far quicker
    seen = PathSet()
    for position, each in enumerate(keys):
        try:
            if (text := key_text(what, each)) in seen:
                raise repeated_key(what, each)
        except UsageError as error:
            raise UsageError(f"{error} See the table's row {position:,}, counting from 0.") from None
        seen.add(text)
