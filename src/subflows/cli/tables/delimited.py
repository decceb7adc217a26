"""CSV, with any of the usual separators. Every cell is text."""

from __future__ import annotations

import codecs
import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from subflows.cli.tables.grids import SAMPLE, Grid, filled, header_in
from subflows.cli.tables.results import Results, text_of
from subflows.cli.tables.table import Layout, Record
from subflows.cli.tables.texts import encoding_of, lines_of
from subflows.exports.tables import csv_cell

MAX_CELL = 2**24
"""Characters. A quote that is never closed would otherwise take the rest of the file into memory."""

_SEPARATORS = "\t;,|"
"""Where two fit alike, the first is the less likely to be part of the text."""
_DECLARED = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)  # Excel's


class Delimited(Grid):
    def __init__(self, path: Path, layout: Layout) -> None:
        super().__init__(path)
        csv.field_size_limit(max(MAX_CELL, csv.field_size_limit()))
        self.encoding = encoding_of(path, layout.encoding)
        self._declared = _DECLARED.fullmatch(next(lines_of(path, self.encoding), ""))
        self._is_spaced = False
        self.separator = self._choose_separator(layout.header_row)
        _, names = header_in(self._sample(self.separator, layout.header_row), layout.header_row) or (0, [])
        self._is_spaced = len(names) > 1 and all(name.startswith(" ") for name in names[1:])
        self.scan(layout.header_row)

    def _choose_separator(self, header_row: int | None) -> str:
        if self._declared:
            return self._declared[1]
        fits = {separator: _fit(self._sample(separator, header_row), header_row) for separator in _SEPARATORS}
        best = max(fits, key=fits.__getitem__)
        return best if any(fits[best]) else _usual_separator(self.path)

    @property
    def is_plain_utf8(self) -> bool:
        with open(self.path, "rb") as file:
            return self.encoding == "utf-8" and file.read(3) != codecs.BOM_UTF8

    def _sample(self, separator: str, header_row: int | None) -> list[Record]:
        return list(itertools.islice(self._parse(separator, strict=False), SAMPLE + (header_row or 0)))

    def lines(self) -> Iterator[Record]:
        return self._parse(self.separator, strict=True)

    def _parse(self, separator: str, strict: bool) -> Iterator[Record]:
        lines = lines_of(self.path, self.encoding)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=self._is_spaced, strict=strict)
        if self._declared:
            next(reader)
        line = reader.line_num + 1
        try:
            for cells in reader:
                yield line, cells
                line = reader.line_num + 1
        except csv.Error:
            if strict:
                raise self.refusal(
                    line,
                    'a cell starts with a quote (") and does not end with one. '
                    'Close it, and write each quote inside the cell twice ("").',
                ) from None

    def check_width(self, line: int, cells: Sequence[Any]) -> None:
        width = self.places[-1] + 1
        if len(cells) < width or filled(cells[width:]):
            raise self.refusal(
                line,
                f"the number of cells is {len(cells)}, and the header's, in line {self.header_line}, is {width}. "
                f"Put quotes around text that holds {self.separator!r} or a line break, and leave no cell out. "
                "If the names are in another line, give --header-row.",
            )


def _fit(sample: list[Record], header_row: int | None) -> tuple[float, int]:
    """How well a separator splits a file: the share of rows that are as wide as the header, and that width."""
    header = header_in(sample, header_row)
    if header is None or len(header[1]) < 2:
        return 0, 0
    line, names = header
    is_under_title = any(filled(cells) for each, cells in sample if each < line)
    if is_under_title and re.search("[\t;]", "".join(names)):  # a row of data, split at a decimal comma
        return 0, 0
    widths = [len(cells) for each, cells in sample if each > line and filled(cells)]
    return (widths.count(len(names)) + 1) / (len(widths) + 1), len(names)


def read(path: Path, layout: Layout) -> Delimited:
    return Delimited(path, layout)


def write(path: Path, results: Results) -> None:
    """A CSV keeps its separator and its cells. Any other text is kept from becoming a formula."""
    table, separator = results.table, _usual_separator(path)
    is_from_excel = isinstance(table, Grid)
    if isinstance(table, Delimited):
        is_from_excel = not table.is_plain_utf8
        if path.suffix.lower() == table.path.suffix.lower():
            separator = table.separator
    encoding = "utf-8-sig" if is_from_excel else "utf-8"  # Excel knows UTF-8 only by that mark

    def own(cells: Sequence[Any]) -> Sequence[Any]:
        return cells if isinstance(table, Delimited) else [_inert(table.content_of(cell)) for cell in cells]

    with open(path, "w", encoding=encoding, errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, delimiter=separator)
        writer.writerow(
            [*own(table.header if isinstance(table, Grid) else table.columns), *map(_inert, results.columns)]
        )
        writer.writerows([*own(cells), *map(_inert, added)] for cells, added in results.rows())


def _inert(value: Any) -> str:
    return csv_cell(value) if isinstance(value, str) else text_of(value)


def _usual_separator(path: Path) -> str:
    return "\t" if path.suffix.lower() == ".tsv" else ","
