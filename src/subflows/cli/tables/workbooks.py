"""One sheet of an Excel workbook. It needs the `tables` extra, so it is imported on first use."""

from __future__ import annotations

import contextlib
import datetime
import decimal
import itertools
import math
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import openpyxl
from openpyxl.cell import WriteOnlyCell
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.styles.numbers import is_datetime

from subflows.cli.tables.grids import SAMPLE, Grid, filled, header_in
from subflows.cli.tables.results import Results, text_of
from subflows.cli.tables.table import Layout, Record, Table, find
from subflows.core.errors import UsageError

MAX_ROWS, MAX_COLUMNS, MAX_CELL = 2**20, 2**14, 2**15 - 1
"""Excel's."""

_DIGITS = 15  # that Excel keeps of a number
_NOT_XML = re.compile("[\0-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")
_ESCAPE = re.compile(r"_x(00[01][0-9A-F])_")  # of a control character


class Formatted(NamedTuple):
    """A value other than text, with the way that its cell shows it."""

    value: Any
    format: str


class Sheet(Grid):
    unit = "row"

    def __init__(self, path: Path, layout: Layout) -> None:
        super().__init__(path)
        self._may_lack_values = False
        try:
            self._placeholders = _placeholders_in(path)
            self.name = self._choose(layout)
            self.scan(layout.header_row)
            self._check_formulas()
        except UsageError:
            raise
        except Exception as error:  # zipfile's, XML's and openpyxl's own
            problem = f"it can't be read as a workbook ({error}). Save it again as xlsx, with no password."
            raise self.refusal(None, problem) from None

    @contextlib.contextmanager
    def _open(self, data_only: bool = True) -> Iterator[Any]:
        warnings.filterwarnings("ignore", module="openpyxl")  # of styles and extensions, which are not read
        with open(self.path, "rb") as file:
            yield openpyxl.load_workbook(file, read_only=True, data_only=data_only, keep_links=False)

    def _choose(self, layout: Layout) -> str:
        """A sheet of notes beside a table leaves no doubt."""
        with self._open() as book:
            if layout.sheet is not None:
                names = [sheet.title for sheet in book.worksheets]
                if (name := find(layout.sheet, names)) is None:
                    raise self.refusal(
                        None, f"it has no sheet {layout.sheet!r}. Give --sheet one of: {_listed(names)}."
                    )
                return name
            widths = {sheet.title: self._width(sheet) for sheet in book.worksheets if sheet.sheet_state == "visible"}
        tables = [name for name, width in widths.items() if width > 1]
        tables = tables or [name for name, width in widths.items() if width] or list(widths)[:1]
        if len(tables) > 1:
            raise self.refusal(None, f"several sheets have a table. Give --sheet one of: {_listed(tables)}.")
        if len(widths) > 1:
            self.notes.append(f"They are from the sheet {tables[0]!r}.")
        return str(tables[0])

    def _width(self, sheet: Any) -> int:
        sample = list(itertools.islice(self._lines_of(sheet), SAMPLE))
        _, names = header_in(sample, None) or (0, [])
        return len(filled(names))

    def lines(self) -> Iterator[Record]:
        with self._open() as book:
            yield from self._lines_of(book[self.name])

    def _lines_of(self, sheet: Any) -> Iterator[Record]:
        for line, row in enumerate(_rows_of(sheet), 1):
            self._may_lack_values = self._may_lack_values or any(map(self._is_valueless, row))
            yield line, list(map(_content, row))

    def _is_valueless(self, cell: Any) -> bool:
        return isinstance(cell, ReadOnlyCell) and cell.data_type == "n" and cell.value in self._placeholders

    def _check_formulas(self) -> None:
        """A program that writes a formula leaves it without a value, and it would pass for an empty cell, or for 0."""
        if not self._may_lack_values:
            return
        with self._open() as values, self._open(data_only=False) as formulas:
            for row, written in zip(_rows_of(values[self.name]), _rows_of(formulas[self.name]), strict=True):
                for cell, source in zip(row, written, strict=True):
                    if source.data_type == "f" and self._is_valueless(cell) and cell.row >= self.header_line:
                        fix = "Open the workbook in a spreadsheet program, and save it."
                        raise self.refusal(cell.row, f"the formula in {cell.coordinate} has no value yet. {fix}")

    def content_of(self, cell: Any) -> Any:
        if not isinstance(cell, Formatted):
            return cell
        if isinstance(cell.value, datetime.datetime) and cell.value.time() == datetime.time():
            return cell.value.date() if is_datetime(cell.format.lower()) == "date" else cell.value
        if type(cell.value) is int and re.fullmatch("00+", cell.format):  # a postcode, or an id such as 007
            return str(cell.value).zfill(len(cell.format))
        return cell.value


def _rows_of(sheet: Any) -> Any:
    sheet.reset_dimensions()  # some programs state too few rows, and the rest would be lost
    return sheet.iter_rows()


def _placeholders_in(path: Path) -> tuple[int | None, ...]:
    """What stands for the value of a formula that was never worked out."""
    with zipfile.ZipFile(path) as package:
        settings = package.read("xl/workbook.xml") if "xl/workbook.xml" in package.namelist() else b""
    return (None, 0) if re.search(b'fullCalcOnLoad="(1|true)"', settings) else (None,)


def _content(cell: Any) -> Any:
    value = cell.value
    if isinstance(value, str):
        return _ESCAPE.sub(lambda escape: chr(int(escape[1], 16)), value)
    if value is None:
        return None
    return Formatted(value, cell.number_format)


def _listed(names: list[str]) -> str:
    return ", ".join(map(repr, names))


def read(path: Path, layout: Layout) -> Sheet:
    return Sheet(path, layout)


def check_room(table: Table, count: int) -> None:
    fix = "Give --out a file of another format."
    if count >= MAX_ROWS or len(table.columns) > MAX_COLUMNS - 2:
        raise table.refusal(None, f"a sheet holds only {MAX_ROWS:,} rows and {MAX_COLUMNS:,} columns. {fix}")
    if not isinstance(table, Sheet):
        for line, cells in itertools.islice(table.records(), count):
            if any(len(_escaped(cell)) > MAX_CELL for cell in cells):
                raise table.refusal(line, f"a workbook's cell holds only {MAX_CELL:,} characters. {fix}")


def write(path: Path, results: Results) -> None:
    table, book = results.table, openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet(table.name if isinstance(table, Sheet) else "Results")
    sheet.freeze_panes = "A2"

    def append(own: Iterable[Any], added: Iterable[Any]) -> None:
        sheet.append([_cell(sheet, content) for content in (*own, *added)])

    try:
        append(table.header if isinstance(table, Grid) else table.columns, results.columns)
        for own, added in results.rows():
            append(own, added)
    finally:
        book.save(path)  # which alone removes openpyxl's temporary file


def _cell(sheet: Any, content: Any) -> Any:
    """Text is marked as text, whatever it looks like. So is a value that Excel would round, or has no type for."""
    value = content.value if isinstance(content, Formatted) else content
    if value is None or isinstance(value, bool):
        return value
    cell = WriteOnlyCell(sheet)
    if _is_number(value):
        cell.value, cell.data_type = str(value), "n"  # openpyxl would drop the 17th digit
    elif _is_time(value) or isinstance(content, Formatted):
        cell.value = value
    elif len(text := _escaped(value)) <= MAX_CELL:
        cell.value, cell.data_type = text, "s"
    else:
        raise UsageError(
            f"a result has {len(text):,} characters, and a workbook's cell holds only {MAX_CELL:,}. "
            "Map again with --reuse latest, and give --out a file of another format."
        )
    if isinstance(content, Formatted):
        cell.number_format = content.format
    return cell


def _is_number(value: Any) -> bool:
    if isinstance(value, int | decimal.Decimal):
        exact = decimal.Decimal(value)
        return exact.is_finite() and len(exact.as_tuple().digits) <= _DIGITS
    return isinstance(value, float) and math.isfinite(value)


def _is_time(value: Any) -> bool:
    if not isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return False
    return getattr(value, "tzinfo", None) is None and getattr(value, "year", 1900) >= 1900


def _escaped(value: Any) -> str:
    return _NOT_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", text_of(value))
