"""A web page as Markdown. It needs the `documents` extra, so it is imported on first use."""

from __future__ import annotations

import itertools
import re
import warnings

import bs4
import markdownify
from bs4.element import NavigableString, PreformattedString, Script, Stylesheet

from subflows.agents.attachments.check import MARKS, checked, mark, unmarked
from subflows.agents.attachments.notation import list_number
from subflows.agents.attachments.text import Extract, Reading, TooMuch, check_box, one_line, picture
from subflows.core.files import decode

MAX_TAGS = 200_000  # opening and closing ones; Beautiful Soup takes a few seconds for so many

_MAX_SPAN = 100
_NOT_TEXT = (PreformattedString, Script, Stylesheet)  # the first is any comment or declaration
_LIST_STYLES = {"a": "lowerLetter", "A": "upperLetter", "i": "lowerRoman", "I": "upperRoman"}
_MATH = {
    "mfrac": ("(", ")/("), "msup": ("", "^("), "msub": ("", "_("), "msubsup": ("", "_(", ")^("), "msqrt": ("√(",),
    "mroot": ("root(", ", "),
}  # fmt: skip
_UNKNOWN_BLOCKS = (
    "address", "aside", "center", "details", "fieldset", "footer", "form", "header", "legend", "main", "nav", "summary",
    "text", "title",
)  # fmt: skip

warnings.filterwarnings("ignore", category=bs4.UnusualUsageWarning, module=re.escape(__name__))


class _Converter(markdownify.MarkdownConverter):
    def __init__(self, reading: Reading) -> None:
        super().__init__(
            heading_style="ATX",
            bullets="-",
            escape_asterisks=False,
            escape_underscores=False,
            table_infer_header=True,
            sup_symbol="^",
        )
        self._reading = reading
        self._numbers: dict[int, int] = {}  # the last in each list

    def process_tag(self, node: bs4.Tag, parent_tags: set[str] | None = None) -> str:
        self._reading.step()
        text: str = super().process_tag(node, parent_tags)  # type: ignore[misc]
        return f"\n\n{text}\n\n" if node.name in _UNKNOWN_BLOCKS else text  # or their words would run together

    def process_text(self, el: NavigableString, parent_tags: set[str] | None = None) -> str:
        return "" if isinstance(el, _NOT_TEXT) else mark(super().process_text(el, parent_tags))  # type: ignore[misc]

    def convert_a(self, el: bs4.Tag, text: str, parent_tags: set[str]) -> str:
        if unmarked(text) == el.get("href"):
            return text
        return str(super().convert_a(el, text, parent_tags))  # type: ignore[misc]

    def convert_img(self, el: bs4.Tag, text: str, parent_tags: set[str]) -> str:
        is_decoration = el.get("alt") == ""
        return "" if is_decoration else picture(str(el.get("alt") or el.get("title") or ""))

    def convert_td(self, el: bs4.Tag, text: str, parent_tags: set[str]) -> str:
        return " " + one_line(text.replace("|", r"\|")) + " |" * _span(el, "colspan")

    convert_th = convert_td

    def convert_li(self, el: bs4.Tag, text: str, parent_tags: set[str]) -> str:
        label, items = "-", el.parent
        if items is not None and items.name == "ol":
            step = -1 if items.has_attr("reversed") else 1
            if id(items) not in self._numbers:
                first = 1 if step > 0 else len(items.find_all("li", recursive=False))
                self._numbers[id(items)] = _integer(items, "start", first) - step
            number = self._numbers[id(items)] = _integer(el, "value", self._numbers[id(items)] + step)
            label = list_number(number, _LIST_STYLES.get(str(items.get("type")), "")) + "."
        lines = text.strip().replace("\n", "\n " + " " * len(label))
        return f"{label} {lines}\n" if lines else ""

    def convert_input(self, el: bs4.Tag, text: str, parent_tags: set[str]) -> str:
        kind = str(el.get("type", "")).lower()
        if kind in ("checkbox", "radio"):
            return f" {check_box(el.has_attr('checked'))} {text}"
        is_shown = kind not in ("hidden", "password") and el.get("value")
        return f" [{el['value']}] {text}" if is_shown else text

    def convert_meter(self, el: bs4.Tag, text: str, parent_tags: set[str]) -> str:
        return f" [{el['value']} of {el.get('max', '1')}] {text}" if el.get("value") else text

    convert_progress = convert_meter

    def convert_option(self, el: bs4.Tag, text: str, parent_tags: set[str]) -> str:
        return f" {check_box(el.has_attr('selected'))} {text.strip() or el.get('label') or el.get('value', '')} "

    def convert_iframe(self, el: bs4.Tag, text: str, parent_tags: set[str]) -> str:
        if el.get("srcdoc"):
            return f"\n\n{markdown(str(el['srcdoc']), self._reading)}\n\n{text}"
        address = str(el.get("src") or el.get("data") or "")
        if address.startswith("data:") and not address.startswith("data:image/"):
            self._reading.cuts.append("A file that is embedded in the page can't be read.")
        return f"[Frame: {address[:200]}]{text}" if address else text

    convert_frame = convert_embed = convert_object = convert_iframe


def from_html(content: bytes, reading: Reading) -> Extract:
    source = decode(content, "the attachment", reading.encoding)
    text = markdown(source, reading)
    if not text and "<script" in source.lower():
        reading.cuts.append("This page has no text. A script may write it, and scripts are not run.")
    return reading.extract(text, "This is the page's text, without its pictures, scripts or layout.")


def markdown(html: str, reading: Reading) -> str:
    if excess := next(itertools.islice(re.finditer("<[/a-zA-Z]", html), MAX_TAGS, None), None):
        html = html[: excess.start()]
        reading.cuts.append(f"All after the first {MAX_TAGS:,} tags is left out.")
    page = bs4.BeautifulSoup(re.sub(f"[{MARKS}]|&#(0*[1-3]|[xX]0*[1-3]);", "", html), "lxml")
    source = [each for each in page.descendants if isinstance(each, str) and not isinstance(each, _NOT_TEXT)]
    try:
        for table in page.find_all("table"):
            _fill_row_spans(page, table, reading)
        for formula in page.find_all(list(_MATH)):
            _spell_out(formula)
        return checked(_Converter(reading).convert_soup(page), source, reading.cuts).strip()
    except (RecursionError, TooMuch):
        reading.cuts.append("It is too intricate to lay out, so its tables and lists are plain lines.")
        return "\n".join(filter(None, map(str.strip, source)))


def _spell_out(formula: bs4.Tag) -> None:
    """Or a half would read as 12."""
    signs = _MATH[formula.name]
    for sign, operand in zip(signs[1:], formula.find_all(recursive=False)[1:], strict=False):
        operand.insert_before(sign)
    formula.insert(0, signs[0])
    formula.append(")")


def _fill_row_spans(page: bs4.BeautifulSoup, table: bs4.Tag, reading: Reading) -> None:
    """Put empty cells under one that spans rows. markdownify doesn't, so the cells beside them would change column."""
    covered: set[tuple[int, int]] = set()
    groups = [table, *table.find_all(("thead", "tbody", "tfoot"), recursive=False)]
    rows = [row for group in groups for row in group.find_all("tr", recursive=False)]
    for number, row in enumerate(rows):
        column = 0
        for cell in row.find_all(("td", "th"), recursive=False):
            reading.step()
            while (number, column) in covered:
                cell.insert_before(page.new_tag("td"))
                column += 1
            width = _span(cell, "colspan")
            below = range(number + 1, min(number + _span(cell, "rowspan", len(rows)), len(rows)))
            covered.update(itertools.product(below, range(column, column + width)))
            column += width
            if len(covered) > MAX_TAGS:
                raise TooMuch


def _span(cell: bs4.Tag, attribute: str, most: int = _MAX_SPAN) -> int:
    return min(max(_integer(cell, attribute, 1), 1), most)


def _integer(element: bs4.Tag, attribute: str, default: int) -> int:
    given = str(element.get(attribute, "")).strip()[:9]
    return int(given) if given.removeprefix("-").isdecimal() else default
