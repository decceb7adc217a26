"""An Excel workbook as CSV, sheet by sheet. It needs the `documents` extra, so it is imported on first use."""

from __future__ import annotations

import csv
import datetime
import io
import itertools
import re
import warnings
from collections.abc import Iterator
from typing import Any

import openpyxl

from subflows.agents.attachment_office import bounded_copy
from subflows.agents.attachment_text import MAX_CHARACTERS, Deadline, Extract, capped, fair_share

# A program that writes a formula leaves it without a value, until Excel saves the file.
_UNCALCULATED = re.compile(rb"f>\s*(<(\w+:)?v ?/>|<(\w+:)?v></|</(\w+:)?c>)")
_FORMAT_LITERALS = re.compile(r'"[^"]*"|\\.')
_ROOM_FOR_HEADING = 60

# It warns of each feature that it would lose on saving, and nothing is saved here.
warnings.filterwarnings("ignore", category=UserWarning, module=r"openpyxl\.(reader|worksheet\._reader|styles)")


def from_xlsx(content: bytes) -> Extract:
    """Call it in one of anyio's worker threads. Long sheets share the room, so that one can't crowd out the others."""
    deadline = Deadline()
    file, shortened = bounded_copy(content)
    sheets = formulas = _sheets(file, data_only=True)
    if _UNCALCULATED.search(file.getvalue()):
        formulas = _sheets(file, data_only=False)
    read = [_lines(sheet, twin, deadline) for sheet, twin in zip(sheets, formulas, strict=True)]
    sizes = [sum(map(len, lines)) for lines, _ in read]
    share = fair_share(sizes, max(MAX_CHARACTERS - _ROOM_FOR_HEADING * len(sheets), 0))

    texts, cuts = [], []
    for sheet, (lines, is_whole) in zip(sheets, read, strict=True):
        ends = itertools.accumulate(map(len, lines))
        shown = [line for line, end in zip(lines, ends, strict=True) if share is None or end <= share]
        part = sheet._worksheet_path  # noqa: SLF001 - openpyxl has no public way from a sheet to its part
        if not is_whole or len(shown) < len(lines) or part in shortened:
            cuts.append(f"Cut: only the first {len(shown):,} rows of sheet {sheet.title!r} are shown.")
        hidden = "" if sheet.sheet_state == "visible" else ", hidden"
        texts.append(f"[Sheet {sheet.title!r}{hidden}]\n{''.join(shown)}")
    note = "These are only the cells' values, as CSV, without empty rows, comments, charts or pictures."
    return capped("\n".join(texts), note, cuts)


def _sheets(file: io.BytesIO, data_only: bool) -> list[Any]:
    sheets: list[Any] = openpyxl.load_workbook(file, read_only=True, data_only=data_only, keep_links=False).worksheets
    for sheet in sheets:
        sheet.reset_dimensions()  # programs often declare a wrong size, and openpyxl would stop there
    return sheets


def _lines(sheet: Any, formulas: Any, deadline: Deadline) -> tuple[list[str], bool]:
    """A line for each row that has a value, and whether those are all."""
    lines: list[str] = []
    size = 0
    try:
        for cells in _rows(sheet, formulas):
            deadline.check()
            while cells and not cells[-1]:
                cells.pop()
            size += sum(map(len, cells)) + len(cells)
            if size > MAX_CHARACTERS:
                return lines, False
            if cells:
                csv.writer(line := io.StringIO(), lineterminator="\n").writerow(cells)
                lines.append(line.getvalue())
    except TimeoutError:
        return lines, False
    return lines, True


def _rows(sheet: Any, formulas: Any) -> Iterator[list[str]]:
    if formulas is sheet:
        for row in sheet.rows:
            yield list(map(_text, row))
        return
    for row, written in zip(sheet.rows, formulas.rows, strict=True):
        pairs = zip(row, written, strict=True)
        yield [_text(formula if cell.value is None and cell.data_type == "n" else cell) for cell, formula in pairs]


def _text(cell: Any) -> str:
    """The value, unrounded. Its format counts only where it changes the meaning."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if not isinstance(value, int | float):
        return str(getattr(value, "text", value))  # an array formula is an object
    format = _FORMAT_LITERALS.sub("", cell.number_format)
    if "%" in format:
        return f"{value * 100:.15g}%"
    if isinstance(value, float):
        return f"{value:.15g}"  # all the digits that Excel keeps
    is_padded = not format.strip("0")  # as postal codes are
    return str(value).zfill(len(format) if is_padded else 0)
