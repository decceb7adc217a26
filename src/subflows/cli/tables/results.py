"""A table with the results of its rows, which come in any order and wait in a temporary file."""

from __future__ import annotations

import array
import dataclasses
import datetime
import decimal
import itertools
import json
import pickle
from collections.abc import Iterator, Sequence
from typing import IO, Any

from subflows.cli.tables.table import Table
from subflows.core.results import Result
from subflows.core.tables.columns import own_columns, result_columns
from subflows.core.values import as_text
from subflows.exports.tables import MAX_COLUMNS

NOT_RUN = "not run: the map stopped before this row had a result"

_TIMES = (datetime.date, datetime.time)
_CELLS = frozenset({str, int, float, bool, type(None), bytes, decimal.Decimal, datetime.datetime, *_TIMES})
_NOWHERE = -1


class Results:
    """Of the first `count` rows of `table`. Memory holds eight bytes for each.

    Args:
        waiting: An empty file of this process's own.
    """

    def __init__(self, table: Table, count: int, waiting: IO[bytes]) -> None:
        self.table = table
        self.count = count
        self.completed = self.failed = 0
        self._taken = frozenset(table.columns)
        self.error_column, self.cost_column = own_columns(self._taken)
        self._waiting = waiting
        self._offsets = array.array("q", [_NOWHERE]) * count
        self._fields: dict[str, tuple[int, int]] = {}  # the first place of each, by row and then within the row

    def add(self, row: int, result: Result[Any]) -> None:
        cells = result_columns(result, self._taken)
        if len(self._fields) + sum(name not in self._fields for name in cells) > MAX_COLUMNS:  # its keys are data
            cells = result_columns(dataclasses.replace(result, output=as_text(result.output)), self._taken)
        if cost := cells[self.cost_column]:
            cells[self.cost_column] = round(cost, 12)  # without the noise of adding floats
        for place, name in enumerate(cells):
            self._fields[name] = min(self._fields.get(name, (row, place)), (row, place))
        self._offsets[row] = self._waiting.tell()
        pickle.dump({name: _as_cell(value) for name, value in cells.items()}, self._waiting)
        self.completed += result.ok
        self.failed += not result.ok

    @property
    def columns(self) -> list[str]:
        """Those that are added to the table's."""
        own = [self.error_column, self.cost_column]
        return [name for name in sorted(self._fields, key=self._fields.__getitem__) if name not in own] + own

    def added(self) -> Iterator[list[Any]]:
        """Each row's cells in those columns."""
        columns = self.columns
        for offset in self._offsets:
            cells = {self.error_column: NOT_RUN}
            if offset != _NOWHERE:
                self._waiting.seek(offset)
                cells = pickle.load(self._waiting)
            yield [cells.get(name) for name in columns]

    def rows(self) -> Iterator[tuple[Sequence[Any], list[Any]]]:
        """Each row's own cells, and those that are added."""
        own = (cells for _, cells in itertools.islice(self.table.records(), self.count))
        return zip(own, self.added(), strict=True)


def _as_cell(value: Any) -> Any:
    return value if type(value) in _CELLS else json.loads(json_of(value))


def json_of(value: Any) -> str:
    if isinstance(value, decimal.Decimal) and value.is_finite():
        return str(value)
    try:
        return json.dumps(value, ensure_ascii=False, default=_stand_in)
    except (TypeError, ValueError, RecursionError):
        return json.dumps(as_text(value), ensure_ascii=False)


def text_of(value: Any) -> str:
    """For a format that has no type for it."""
    if value is None:
        return ""
    if isinstance(value, str | decimal.Decimal):
        return str(value)
    if isinstance(value, bool | int | float | list | tuple | dict):
        return getattr(value, "spelling", None) or json_of(value)
    return as_text(_stand_in(value))


def _stand_in(value: Any) -> Any:
    if isinstance(value, _TIMES):
        return value.isoformat()
    if isinstance(value, bytes):
        return value.hex()
    text = as_text(value)
    try:
        return json.loads(text)
    except ValueError:
        return text
