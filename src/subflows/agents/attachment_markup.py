"""Web pages and Word documents as Markdown. It needs the `documents` extra, so it is imported on first use."""

from __future__ import annotations

import io
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

import bs4
import markdownify

from subflows.agents.attachment_office import bounded_copy
from subflows.agents.attachment_text import Deadline, Extract, capped, unseen_pictures
from subflows.core.files import decode

MAX_TAGS = 200_000  # opening and closing ones; Beautiful Soup takes a few seconds for so many

_WORD = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
_WORD_STYLES = "comment-reference => sup\np.Title => h1:fresh"
_MAX_SPAN = 100

warnings.filterwarnings("ignore", category=bs4.UnusualUsageWarning, module=re.escape(__name__))


class _Converter(markdownify.MarkdownConverter):
    def __init__(self, deadline: Deadline) -> None:
        super().__init__(
            heading_style="ATX",
            bullets="-",
            escape_asterisks=False,
            escape_underscores=False,
            table_infer_header=True,
            sup_symbol="^",
        )
        self._deadline = deadline

    def process_tag(self, node: bs4.Tag, parent_tags: set[str] | None = None) -> str:
        self._deadline.check()
        text: str = super().process_tag(node, parent_tags)  # type: ignore[misc]
        return text

    def convert_img(self, el: bs4.Tag, text: str, parent_tags: set[str]) -> str:
        return f"[Picture: {el['alt']}]" if el.get("alt") else ""

    def convert_td(self, el: bs4.Tag, text: str, parent_tags: set[str]) -> str:
        return " " + " ".join(text.replace("|", r"\|").split()) + " |" * _span(el, "colspan")

    convert_th = convert_td

    def convert_title(self, el: bs4.Tag, text: str, parent_tags: set[str]) -> str:
        return f"\n\n{text}\n\n"


def from_html(content: bytes) -> Extract:
    """Call it in one of anyio's worker threads, as `from_docx` too."""
    text, cuts = _markdown(decode(content, "the attachment"), Deadline())
    if not text:
        cuts.append("This page has no text. A script may write it, and scripts are not run.")
    return capped(text, "This is only the page's text, without its pictures, scripts or layout.", cuts)


def from_docx(content: bytes) -> Extract:
    import mammoth

    deadline = Deadline()
    file, _ = bounded_copy(content)
    pictures = []

    def describe(picture: Any) -> dict[str, str]:
        pictures.append(picture)
        return {"alt": picture.alt_text or "no description"}

    converted = mammoth.convert_to_html(
        file,
        style_map=_WORD_STYLES,
        include_embedded_style_map=False,
        convert_image=mammoth.images.img_element(describe),
    )
    body, cuts = _markdown(converted.value, deadline)
    text = "\n\n".join([*_margins(file, "header"), body, *_margins(file, "footer")])
    note = "This is only the document's text, without its layout, charts or equations."
    return capped(text, note, cuts + unseen_pictures(len(pictures)))


def _margins(file: io.BytesIO, kind: str) -> Iterator[str]:
    """Each distinct page header or footer, which mammoth leaves out."""
    with zipfile.ZipFile(file) as archive:
        names = sorted(name for name in archive.namelist() if re.fullmatch(rf"word/{kind}\d*\.xml", name))
        parts = [ElementTree.fromstring(archive.read(name)) for name in names]
    for text in dict.fromkeys(map(_plain_text, parts)):
        if text:
            yield f"[Page {kind}: {text}]"


def _plain_text(part: ElementTree.Element) -> str:
    wanted = (f"{_WORD}t", f"{_WORD}p", f"{_WORD}tab")
    pieces = (element.text or " " for element in part.iter() if element.tag in wanted)
    return " ".join("".join(pieces).split())


def _markdown(html: str, deadline: Deadline) -> tuple[str, list[str]]:
    cuts = []
    if excess := next(itertools.islice(re.finditer("<[/a-zA-Z]", html), MAX_TAGS, None), None):
        html = html[: excess.start()]
        cuts.append(f"Cut: all after the first {MAX_TAGS:,} tags is left out.")
    page = bs4.BeautifulSoup(html, "lxml")
    try:
        for table in page.find_all("table"):
            _fill_row_spans(page, table, deadline)
        return _Converter(deadline).convert_soup(page).strip(), cuts
    except (RecursionError, TimeoutError):
        cuts.append("It is too intricate to lay out, so its tables and lists are plain lines.")
        return page.get_text("\n", strip=True), cuts


def _fill_row_spans(page: bs4.BeautifulSoup, table: bs4.Tag, deadline: Deadline) -> None:
    """Put empty cells under one that spans rows. markdownify doesn't, so the cells beside them would change column."""
    covered: set[tuple[int, int]] = set()
    groups = [table, *table.find_all(("thead", "tbody", "tfoot"), recursive=False)]
    rows = [row for group in groups for row in group.find_all("tr", recursive=False)]
    for number, row in enumerate(rows):
        column = 0
        for cell in row.find_all(("td", "th"), recursive=False):
            deadline.check()
            while (number, column) in covered:
                cell.insert_before(page.new_tag("td"))
                column += 1
            width = _span(cell, "colspan")
            below = range(number + 1, min(number + _span(cell, "rowspan", len(rows)), len(rows)))
            covered.update(itertools.product(below, range(column, column + width)))
            column += width
            if len(covered) > MAX_TAGS:
                raise TimeoutError


def _span(cell: bs4.Tag, attribute: str, most: int = _MAX_SPAN) -> int:
    given = str(cell.get(attribute, "")).strip()[:9]
    return min(max(int(given), 1), most) if given.isdecimal() else 1
