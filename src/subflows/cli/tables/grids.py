"""What CSV and workbooks share: a header that may lie under a title, and empty rows and columns that are no data."""

from __future__ import annotations

import itertools
import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from subflows.cli.tables.table import Record, Table

SAMPLE = 100
"""How many rows are looked at to find the header."""

_LABEL_AND_VALUE = 2  # as in "Exported by", "Ann"
_TITLE_ROWS = 3
_TOTAL = re.compile(r"(grand )?totals?:?( [-+$€£\d.,]+)+", re.IGNORECASE)


def is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def filled(cells: Sequence[Any]) -> list[int]:
    return [place for place, cell in enumerate(cells) if not is_blank(cell)]


def header_in(sample: Sequence[Record], header_row: int | None) -> Record | None:
    """The first row, unless that is a title, or one of some details that an empty row sets apart from a wider table."""
    rows = [(line, cells) for line, cells in sample if filled(cells)]
    if header_row is not None:
        return next((row for row in rows if row[0] == header_row), None)
    for least in (_LABEL_AND_VALUE + 1, _LABEL_AND_VALUE):
        wide = next((place for place, (_, cells) in enumerate(sample) if len(filled(cells)) >= least), None)
        if wide and _is_under_title(sample, wide):
            return sample[wide]
    return next(iter(rows), None)


def _is_under_title(sample: Sequence[Record], place: int) -> bool:
    _, names = sample[place]
    above = [filled(cells) for _, cells in sample[:place] if filled(cells)]
    below = [filled(cells) for _, cells in sample[place + 1 :] if filled(cells)]
    if not above or above[-1] == filled(names)[1:]:  # a header whose first column has no name
        return False
    if sum(len(row) > 1 for row in below) * 2 <= len(below):  # one column, in which a row has more
        return False
    if not filled(sample[place - 1][1]):
        return True
    is_sentence = any(isinstance(cell, str) and cell.startswith(" ") for cell in names)  # whose commas lack quotes
    return len(above) <= _TITLE_ROWS and all(len(row) == 1 for row in above) and not is_sentence


class Grid(Table):
    @abstractmethod
    def lines(self) -> Iterator[Record]:
        """Every row of the file, whatever it holds."""

    def check_width(self, line: int, cells: Sequence[Any]) -> None:
        """Refuse a row that doesn't fit under the header, in a format where that means damage."""

    def scan(self, header_row: int | None) -> None:
        sample = list(itertools.islice(self.lines(), SAMPLE + (header_row or 0)))
        header = header_in(sample, header_row)
        if header is None:
            where = "at its top" if header_row is None else f"in {self.unit} {header_row}"
            raise self.refusal(None, f"it has no column names {where}. Check the file, or give --header-row.")
        self.header_line, names = header
        self.places = filled(names)
        if any(filled(cells) for line, cells in sample if line < self.header_line):
            self.notes.append(f"Their names are in {self.unit} {self.header_line}, and what is above it is left out.")
        corner = self.places[0] - 1  # pandas and R give their index no name
        if any(corner in filled(cells) for line, cells in sample if line > self.header_line):
            self.places.insert(0, corner)
        self.header = [names[place] for place in self.places]  # as the file spells them
        self.columns = ["" if is_blank(name) else str(self.value_of(name)).strip() for name in self.header]
        self.check_names(self.header_line)
        self._count()

    def _count(self) -> None:
        named, last = set(self.places), None
        for last in self._below_header():
            line, cells = last
            self.check_width(line, cells)
            if unnamed := [place for place in filled(cells) if place not in named]:
                value = self.value_of(cells[unnamed[0]])
                raise self.refusal(
                    line,
                    f"{value!r:.60} is in column {unnamed[0] + 1}, which has no name in {self.unit} {self.header_line}."
                    f" Name the column, or give --header-row if the names are in another {self.unit}.",
                )
            self.count += 1
        if last is not None and self.count > 2 and self._is_total(last[1]):
            self.count -= 1
            self.notes.append(f"The totals in {self.unit} {last[0]} are left out.")

    def _is_total(self, cells: Sequence[Any]) -> bool:
        return bool(_TOTAL.fullmatch(" ".join(str(self.value_of(cells[place])) for place in filled(cells))))

    def _below_header(self) -> Iterator[Record]:
        for line, cells in self.lines():
            if line > self.header_line and not all(map(is_blank, cells)):
                yield line, cells

    def records(self) -> Iterator[Record]:
        for line, cells in itertools.islice(self._below_header(), self.count):
            yield line, [_cell_at(cells, place) for place in self.places]

    def value_of(self, cell: Any) -> Any:
        """Nobody sees the spaces around a cell's text. In one of several lines, they may be indentation."""
        if isinstance(cell, str) and "\n" not in cell:
            return cell.strip() or None
        return self.content_of(cell)


def _cell_at(cells: Sequence[Any], place: int) -> Any:
    if place >= len(cells) or cells[place] == "":
        return None
    return cells[place]
