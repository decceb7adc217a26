"""An Excel workbook as CSV, sheet by sheet. It needs the `documents` extra, so it is imported on first use."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from openpyxl.formula.translate import Translator
from openpyxl.styles.numbers import BUILTIN_FORMATS
from openpyxl.utils.cell import column_index_from_string, get_column_letter
from openpyxl.worksheet.cell_range import CellRange

from subflows.agents.attachments.check import MARKS, mark, unmarked
from subflows.agents.attachments.notation import formatted
from subflows.agents.attachments.package import Package
from subflows.agents.attachments.shapes import Converter
from subflows.agents.attachments.text import check_box, one_line, picture

_ASIAN_DATES = dict.fromkeys([*range(27, 37), *range(50, 59)], "yyyy-mm-dd")  # built in, and not in openpyxl's list
_SIGN_BY_LOCALE = dict.fromkeys([5, 6, 7, 8, 42, 44], "General")  # openpyxl gives these a dollar sign
_PICTURES = {"_localImage", "_webimage"}
_ESCAPE = re.compile(r"_x(00[0-9A-F]{2})_")
_MARGIN_CODE = re.compile(r'&("[^"]*"|K[0-9A-Fa-f+-]{6}|\d+|[A-Z])')


def blocks(package: Package) -> Iterator[str]:
    book = _Workbook(package)
    for entry in package.xml(package.main).iterfind("sheets/sheet"):
        name = entry.get("name", "")
        hidden = "" if entry.get("state", "visible") == "visible" else ", hidden"
        yield f"\n[Sheet {name!r}{hidden}]\n"
        if (part := Converter(package, package.main).target(entry)) is None:
            continue
        sheet = _Sheet(book, part)
        count = 0
        for line in sheet.lines():
            count += 1
            yield line
        if part in package.shortened:
            package.reading.cuts.append(f"Sheet {name!r} is too large: all after row {count:,} is left out.")
        yield from sheet.additions()


class _Workbook:
    """What its sheets share."""

    def __init__(self, package: Package) -> None:
        self.package = package
        root = package.xml(package.main)
        self.is_1904 = any(each.get("date1904") in ("1", "true") for each in root.iterfind("workbookPr"))
        self.is_uncalculated = any(each.get("fullCalcOnLoad") in ("1", "true") for each in root.iterfind("calcPr"))
        self.strings = [_string(each) for each in self._all("sharedStrings", "si")]
        own = {int(each.get("numFmtId", 0)): each.get("formatCode", "") for each in self._all("styles", "numFmts/*")}
        codes = BUILTIN_FORMATS | _ASIAN_DATES | _SIGN_BY_LOCALE | own
        styles = enumerate(self._all("styles", "cellXfs/xf"))
        self.formats = {str(place): codes.get(int(style.get("numFmtId", 0)), "General") for place, style in styles}
        # A cell that holds a picture or a stock's data says #VALUE!, and has its content in another part.
        rich_kinds = {each.get("t") for each in self._all("rdRichValueStructure", "s")}
        self.has_cell_pictures = bool(rich_kinds) and rich_kinds <= _PICTURES
        if rich_kinds and rich_kinds <= _PICTURES | {"_error"}:
            package.converted.update(package.linked(package.main, "rdRichValue"))

    def _all(self, kind: str, path: str) -> list[Element]:
        package = self.package
        return [each for part in package.linked(package.main, kind) for each in package.xml(part).iterfind(path)]


class _Sheet(Converter):
    def __init__(self, book: _Workbook, part: str) -> None:
        super().__init__(book.package, part)
        self._book = book
        self._root = book.package.xml(part)
        self._rows: dict[int, dict[int, str]] = {}
        self._shared_formulas: dict[str | None, Translator] = {}
        self._uncalculated_arrays: list[CellRange] = []

    def lines(self) -> Iterator[str]:
        """One for each row that has a value."""
        number = 0
        for row in self._root.iterfind("sheetData/row"):
            number, column = int(float(row.get("r", number + 1))), 0
            for cell in row.findall("c"):
                self.package.reading.step()
                letters = cell.get("r", "").rstrip("0123456789")
                column = column_index_from_string(letters) if letters else column + 1
                if len(cell) and (text := self._cell(cell, f"{get_column_letter(column)}{number}")):
                    self.package.reading.spend(len(text))
                    self._rows.setdefault(number, {})[column] = text
        for _, cells in sorted(self._rows.items()):
            self.package.reading.step()
            self.package.reading.spend(8 * (max(cells) - len(cells)))  # an empty field costs more time than room
            line = io.StringIO()
            csv.writer(line, lineterminator="\n").writerow(cells.get(at + 1, "") for at in range(max(cells)))
            yield line.getvalue()

    def _cell(self, cell: Element, place: str) -> str:
        kind, stored, formula = cell.get("t", "n"), cell.findtext("v"), cell.find("f")
        if (inline := cell.find("is")) is not None:
            return "".join(mark(piece.text) for piece in inline.iter("t"))
        # A program that writes a formula leaves it without a value, or with 0, until Excel saves the file.
        is_zero_for_now = stored == "0" and self._book.is_uncalculated
        if formula is not None and (stored is None or (not stored and kind != "str") or is_zero_for_now):
            return mark(stored, self._formula(formula, place))
        if is_zero_for_now and any(place in cells for cells in self._uncalculated_arrays):
            return mark(stored, "")
        if not stored:
            return ""
        if kind == "e" and cell.get("vm") and self._book.has_cell_pictures:
            return mark(stored, picture(None))
        if kind == "s":
            return mark(stored, self._book.strings[int(stored)])
        if kind == "b":
            truth = "FALSE" if stored in ("0", "false") else "TRUE"
            return mark(stored, truth)
        if kind == "n":
            return mark(stored, formatted(stored, self._book.formats.get(cell.get("s", "0"), ""), self._book.is_1904))
        return mark(stored)

    def _formula(self, formula: Element, place: str) -> str:
        if formula.text:
            if formula.get("t") == "shared":
                self._shared_formulas[formula.get("si")] = Translator(f"={formula.text}", place)
            elif ":" in (cells := formula.get("ref", "")):
                self._uncalculated_arrays.append(CellRange(cells))
            return f"={formula.text}"
        shared = self._shared_formulas.get(formula.get("si"))
        return "0" if shared is None else str(shared.translate_formula(place))

    def additions(self) -> Iterator[str]:
        """What a sheet has besides its cells."""
        package = self.package
        for margin in self._root.iterfind("headerFooter/*"):
            shown = one_line(_MARGIN_CODE.sub(" ", (margin.text or "").replace("&&", "\0"))).replace("\0", "&")
            yield self.comment(f"Page {margin.tag[-6:].lower()}", mark(margin.text, shown))
        for link in self._root.iterfind("hyperlinks/hyperlink"):
            yield self.comment(f"Link at {self._where(link.get('ref', ''))}", self.address(link))
        for part in package.linked(self.part, "comments") + package.linked(self.part, "threadedComment"):
            for comment in package.xml(part).iter():
                if (text := comment.find("text")) is not None:
                    yield self.comment(f"Comment on {self._where(comment.get('ref', ''))}", self.piece(text))
        for part in package.linked(self.part, "vmlDrawing"):
            yield from map(self._control, package.xml(part).iter("shape"))
        yield from map(self.whole, package.linked(self.part, "drawing"))
        yield from map(self.text, self._root.iterfind("oleObjects/*"))

    def _where(self, place: str) -> str:
        """The CSV has no row numbers, so a cell is named by its value too."""
        found = re.match(r"([A-Z]{1,3})(\d+)", place)
        text = found and self._rows.get(int(found[2]), {}).get(column_index_from_string(found[1]))
        return f"{place} ({one_line(unmarked(text))[:40]})" if text else place

    def _control(self, shape: Element) -> str:
        """A check box, a list or a button that lies over the cells."""
        label = " ".join(mark(piece) for box in shape.iter("textbox") for piece in box.itertext())
        data = shape.find("ClientData")
        if data is None:
            return self.comment("Text box", label)
        if data.get("ObjectType") in ("Checkbox", "Radio"):
            label = f"{check_box(data.findtext('Checked', '0').strip() == '1')} {label}"
        elif (chosen := data.findtext("Sel", "0")) != "0":
            label = f"item {chosen} of {data.findtext('FmlaRange', 'its list')} is chosen"
        elif data.get("ObjectType") in ("Spin", "Scroll"):
            label = data.findtext("Val", "0")
        heading = "Control"
        if corner := re.match(r"\s*(\d{1,4}),\s*\d+,\s*(\d+)", data.findtext("Anchor", "")):
            column, row = int(corner[1]) + 1, int(corner[2]) + 1
            heading += " at " + self._where(f"{get_column_letter(column)}{row}")
        return self.comment(heading, label.strip())


def _string(item: Element) -> str:
    text = "".join(piece.text or "" for piece in item.iter("t"))
    return _ESCAPE.sub(lambda escape: chr(int(escape[1], 16)).strip(MARKS + "\0\r"), text)
