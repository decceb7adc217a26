"""A table in a file, and its rows as a workflow gets them."""

from __future__ import annotations

import contextlib
import functools
import itertools
import sqlite3
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from subflows.core.errors import UsageError
from subflows.core.values import plain

Record = tuple[int, Sequence[Any]]
"""A row's line in its file, and its cells."""

_COLUMNS_SHOWN = 12


@dataclass(frozen=True, slots=True)
class Layout:
    """What the user has said of a file, where the file itself leaves it in doubt."""

    encoding: str | None = None
    sheet: str | None = None
    header_row: int | None = None


class Row(dict[str, Any]):
    """A column is found in any letter case, since one export says `Message` and the next says `message`."""

    __slots__ = ("rows_above",)
    rows_above: int

    def __missing__(self, name: str) -> Any:
        if (column := find(name, self)) is None:
            raise KeyError(name)
        return self[column]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or find(name, self) is not None

    def get(self, name: str, default: Any = None) -> Any:
        try:
            return self[name]
        except KeyError:
            return default


def find(name: object, columns: Iterable[str]) -> str | None:
    """The column of that name, or the only one that differs from it just in letter case or outer spaces."""
    if not isinstance(name, str):
        return None
    wanted = _folded(name)
    alike = [column for column in columns if _folded(column) == wanted]
    if name in alike:
        return name
    return alike[0] if len(alike) == 1 else None


@functools.lru_cache(maxsize=1024)
def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold()


class Table(ABC):
    """Its rows are read from the file each time, so memory stays flat. Making one reads it all, to refuse it early."""

    unit = "line"
    """What people call a record's place in such a file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.columns: list[str] = []
        self.notes: list[str] = []
        """What was decided about the file, which its user should be told."""
        self.count = 0
        self._stamp = self._stamp_now()

    @abstractmethod
    def records(self) -> Iterator[Record]:
        """One cell for each column, as the file has it. An empty one is `None`."""

    def content_of(self, cell: Any) -> Any:
        """What a cell holds, for a file of another format."""
        return cell

    def value_of(self, cell: Any) -> Any:
        """What a workflow gets for a cell."""
        return plain(self.content_of(cell))

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Row]:
        return self.rows(self.columns, self.count)

    def rows(self, names: Sequence[str], count: int) -> Iterator[Row]:
        """The first so many, with these names for the columns."""
        for index, (_, cells) in enumerate(itertools.islice(self.records(), count)):
            row = Row(zip(names, map(self.value_of, cells), strict=True))
            row.rows_above = index
            yield row

    def column(self, name: str, flag: str) -> str:
        """The table's own spelling of the column that a flag names."""
        if (found := find(name, self.columns)) is None:
            raise UsageError(f"{self.path} has no column {name!r}. Give {flag} one of: {self.column_names()}.")
        return found

    def column_names(self) -> str:
        names = ", ".join(f"{name!r:.60}" for name in self.columns[:_COLUMNS_SHOWN])
        more = len(self.columns) - _COLUMNS_SHOWN
        return f"{names} and {more:,} more" if more > 0 else names

    def describe(self) -> str:
        rows = "1 row" if self.count == 1 else f"{self.count:,} rows"
        return " ".join([f"{self.path} has {rows}, with the columns {self.column_names()}.", *self.notes])

    def check_key(self, column: str) -> None:
        """Refuse empty and repeated keys. They wait in a temporary database, as there may be millions."""
        place, fix = self.columns.index(column), "Give --key a column that tells all rows apart, or leave it out."
        with contextlib.closing(sqlite3.connect("")) as seen:
            seen.execute("CREATE TABLE keys (key BLOB PRIMARY KEY, line INTEGER) WITHOUT ROWID")
            for line, cells in self.records():
                value = self.value_of(cells[place])
                if value is None or not str(value).strip():
                    raise self.refusal(line, f"its key, {column!r}, is empty. {fix}")
                key = str(value).encode(errors="surrogatepass")
                if not seen.execute("INSERT OR IGNORE INTO keys VALUES (?, ?)", (key, line)).rowcount:
                    (first,) = seen.execute("SELECT line FROM keys WHERE key = ?", (key,)).fetchone()
                    raise self.refusal(line, f"its key, {value!r:.100}, is also that of {self.unit} {first}. {fix}")

    def check_names(self, line: int | None) -> None:
        seen = set()
        for name in self.columns:
            if name in seen:
                raise self.refusal(line, f"two columns are named {name!r:.100}. Rename one.")
            seen.add(name)

    def check_unchanged(self) -> None:
        if not self.path.exists() or self._stamp_now() != self._stamp:
            raise UsageError(f"{self.path} has changed while it was in use, so the results may not fit its rows.")

    def _stamp_now(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns

    def refusal(self, line: int | None, problem: str) -> UsageError:
        if line is None:
            return UsageError(f"{self.path}: {problem}")
        return UsageError(f"{self.path}, {self.unit} {line}: {problem}")
