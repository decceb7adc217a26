"""A PDF as text, page by page, and the pages that give no text or only noise."""

from __future__ import annotations

import io
import logging
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import pypdf
from pypdf._cmap import get_encoding

from subflows.agents.attachments.notation import symbol
from subflows.agents.attachments.pdf_forms import annotations_of, beside_pages, entry, resolved
from subflows.agents.attachments.text import Extract, Reading, TooMuch, picture, unreadable

_SHOWS_TEXT = {b"Tj", b"TJ", b"'", b'"'}
_NO_CHARACTER = re.compile("[\0-\x08\x0b\x0e-\x1f\x7f-\x9f\ue000-\uf8ff\ufffd]")
_FONT_OF_SIGNS = re.compile(r"symbol|dings|dingbat|awesome|icon|cmex", re.IGNORECASE)  # bullets and brackets
_MOST_STROKES = 40  # of a page that has only rules and frames. Letters that are drawn as outlines take many more
_MARGIN = 0.12  # of a page's height: where a scanner or a court stamps a line of real text on a scan
_EMPTY_STREAM = 16  # bytes, compressed

# Without a handler, Python prints each of pypdf's remarks on a sloppy file.
logging.getLogger("pypdf").addHandler(logging.NullHandler())


def from_pdf(content: bytes, reading: Reading, beside_file: bool) -> Extract:
    """With `beside_file`, it gives only what a provider that opens the file itself may not show its model."""
    try:
        reader = pypdf.PdfReader(io.BytesIO(content))
        count = len(reader.pages)
    except pypdf.errors.FileNotDecryptedError:
        return unreadable("This PDF can't be read: it needs a password.")
    except Exception:  # pypdf raises all sorts for a damaged file
        return unreadable("This PDF can't be read: it is damaged.")

    texts: list[str] = []
    faults: defaultdict[str, list[int]] = defaultdict(list)
    fields: set[int] = set()  # those that a page has shown, by identity
    number = 0
    try:
        for number in range(1, count + 1):
            reading.step()
            lines, fault = _page(reader, number, reading, beside_file, fields)
            if fault:
                faults[fault].append(number)
            if lines or not beside_file:
                texts.append("\n".join([f"[Page {number}]", *lines]))
                reading.spend(len(texts[-1]))
        texts += beside_pages(reader, reading, fields)
    except TooMuch as why:
        reading.cuts.append(f"{why}, so it stopped at page {number} of {count}.")
    for fault, numbers in faults.items():
        more = f" and {len(numbers) - 10:,} more" if len(numbers) > 10 else ""
        reading.cuts.append(f"Pages that {fault} are not shown whole: {', '.join(map(str, numbers[:10]))}{more}.")
    extract = reading.extract("\n\n".join(texts), "This is the PDF's text, without its pictures or layout.")
    if not beside_file:
        return extract
    note = "These are the form values, comments and files in the PDF above."
    return Extract(extract.text, note, extract.cuts, pages=0 if reader.is_encrypted else count)


def _page(
    reader: pypdf.PdfReader, number: int, reading: Reading, beside_file: bool, fields: set[int]
) -> tuple[list[str], str | None]:
    """Its lines, and why they are not all."""
    lines: list[str] = []
    fault = None
    try:
        page = reader.pages[number - 1]
        if not beside_file:
            drawn = _Drawn(page, reading)
            lines, fault = drawn.lines(), drawn.fault()
        lines += filter(None, annotations_of(page, reading, fields))
    except Exception:
        return lines, "are damaged"
    return lines, fault


class _Drawn:
    """Watches pypdf read a page, since it gives noise or nothing, and no error, for what it can't read."""

    def __init__(self, page: pypdf.PageObject, reading: Reading) -> None:
        self._page = page
        self._reading = reading
        self._resources = [entry(page, "/Resources")]  # of the page, and of each form that is being drawn
        self._operations = self._unfinished = self._strokes = self._pictures = 0
        self._picture_area = 0.0
        self._shows_text = self._has_body_text = self._has_glyph_numbers = False
        self._symbols: dict[int, str] = {}
        self._noise_tests: dict[int, Callable[[str], object]] = {}  # by the font's identity
        text = page.extract_text(
            visitor_operand_before=self._before, visitor_operand_after=self._after, visitor_text=self._on_text
        )
        self._gave_nothing = not text.strip("\n")
        self._text = _NO_CHARACTER.sub("\ufffd", text.translate(self._symbols)).strip()

    def lines(self) -> list[str]:
        return [self._text] * bool(self._text) + [picture(None)] * bool(self._pictures)

    def fault(self) -> str | None:
        if self._has_glyph_numbers or (self._shows_text and self._gave_nothing):
            return "have a font with no map to characters"
        if self._unfinished or (not self._operations and _has_content(self._page)):
            return "are damaged"
        if not self._text and (self._pictures or self._strokes > _MOST_STROKES):
            return "are scanned or drawn"
        box = self._page.mediabox
        if not self._has_body_text and self._picture_area > abs(box.width * box.height) / 2:
            return "are scanned or drawn"
        return None

    def _before(self, operator: bytes, operands: Any, matrix: list[float], _: object) -> None:
        self._reading.step()
        self._operations += 1
        self._unfinished += 1
        is_picture = operator == b"INLINE IMAGE"
        if operator == b"Do":
            drawn = entry(entry(self._resources[-1], "/XObject"), operands[0])
            is_picture = entry(drawn, "/Subtype") != "/Form"
            self._resources.append(entry(drawn, "/Resources") or self._resources[-1])
            if not is_picture and not entry(drawn, "/Resources") and re.search(rb"\bT[jJ]\b", drawn.get_data()):
                self._unfinished += 1  # it uses the page's fonts, and pypdf skips such a form
        if is_picture:
            self._pictures += 1
            self._picture_area += abs(matrix[0] * matrix[3] - matrix[1] * matrix[2])
        elif operator in (b"l", b"c", b"v", b"y"):
            self._strokes += 1
        elif operator in _SHOWS_TEXT and not self._shows_text and operands:
            strings = operands[0] if operator == b"TJ" else operands[-1:]
            self._shows_text = any(len(each.strip()) > 2 for each in strings if isinstance(each, str | bytes))

    def _after(self, operator: bytes, *_: object) -> None:
        self._unfinished -= 1
        if operator == b"Do":
            self._resources.pop()

    def _on_text(self, text: str, matrix: list[float], text_matrix: list[float], font: Any, _: object) -> None:
        if not text.strip():
            return
        box = self._page.mediabox
        height = text_matrix[4] * matrix[1] + text_matrix[5] * matrix[3] + matrix[5] - box.bottom
        self._has_body_text |= len(text) > 200 or _MARGIN * box.height < height < (1 - _MARGIN) * box.height
        name = str(entry(font, "/BaseFont"))
        if not _FONT_OF_SIGNS.search(name):
            if id(font) not in self._noise_tests:
                self._noise_tests[id(font)] = _noise_test(font)
            self._has_glyph_numbers |= bool(_NO_CHARACTER.search(text) or self._noise_tests[id(font)](text))
        elif family := re.search("Symbol|Wingdings", name):
            self._symbols |= {code: symbol(family[0], code) for code in map(ord, text) if code >> 8 == 0xF0}


def _noise_test(font: Any) -> Callable[[str], object]:
    """What tells that a text in this font is glyphs' numbers or names, which pypdf gives where it has no characters."""
    if not isinstance(font, pypdf.generic.DictionaryObject):
        return lambda text: False
    codes, characters = get_encoding(font)
    if isinstance(codes, str):
        name = str(entry(font, "/Encoding"))
        is_unicode = codes != "utf-16-be" or re.search("UCS2|UTF16", name) or entry(font, "/ToUnicode") == "/Identity-H"
        known = set("".join(map(str, characters.values())) + " \n")
        return lambda text: not is_unicode and not known.issuperset(text)
    if not characters and entry(font, "/Subtype") == "/Type3":
        names = entry(entry(font, "/Encoding"), "/Differences") or ()
        if any(re.fullmatch(r"/[a-zA-Z]?\d+", name) for name in names if isinstance(name, str)):
            return lambda text: True
    unknown = [name for name in codes.values() if len(name) > 1 and name.startswith("/")]
    # Some programs number the glyphs as they come, from the code of "!" on.
    return lambda text: any(name in text for name in unknown) or "".join(dict.fromkeys(text)).startswith('!"#$')


def _has_content(page: pypdf.PageObject) -> bool:
    """Whether it names a stream that is missing, or that has bytes which gave nothing."""
    contents = entry(page, "/Contents")
    if contents is None:
        return isinstance(page.get("/Contents"), pypdf.generic.IndirectObject)
    streams = map(resolved, contents) if isinstance(contents, list) else [contents]
    return any(len(each._data) > _EMPTY_STREAM and not each.get_data() for each in streams)  # noqa: SLF001
