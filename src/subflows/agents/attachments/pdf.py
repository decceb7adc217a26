"""A PDF as text, with its forms, comments and inner files, and the pages that give no text or only noise."""

from __future__ import annotations

import contextlib
import io
import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import pypdf
from pypdf._cmap import get_encoding

from subflows.agents.attachments.notation import symbol
from subflows.agents.attachments.text import Extract, Reading, TooMuch, check_box, one_line, picture, unreadable
from subflows.core.errors import UsageError
from subflows.core.files import decode

_SHOWS_TEXT = {b"Tj", b"TJ", b"'", b'"'}
_NO_CHARACTER = re.compile("[\0-\x08\x0b\x0e-\x1f\x7f-\x9f\ue000-\uf8ff\ufffd]")
_FONT_OF_SIGNS = re.compile(r"symbol|dings|dingbat|awesome|icon|cmex", re.IGNORECASE)  # bullets and brackets
_MOST_STROKES = 40  # of a page that has only rules and frames. Letters that are drawn as outlines take many more
_MARGIN = 0.12  # of a page's height: where a scanner or a court stamps a line of real text on a scan
_EMPTY_STREAM = 16  # bytes, compressed
_PUSH_BUTTON = 1 << 16
_WITHOUT_WORDS = {"/Stamp": "a stamp", "/StrikeOut": "some text is struck out", "/Ink": picture("drawn by hand")}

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
        texts += _beside_pages(reader, reading, fields)
    except TooMuch as why:
        reading.cuts.append(f"{why}, so it stopped at page {number} of {count}.")
    for fault, numbers in faults.items():
        more = f" and {len(numbers) - 10:,} more" if len(numbers) > 10 else ""
        reading.cuts.append(f"Pages that {fault} are not shown whole: {', '.join(map(str, numbers[:10]))}{more}.")
    extract = reading.extract("\n\n".join(texts), "This is the PDF's text, without its pictures or layout.")
    if not beside_file:
        return extract
    note = "These are the form values, comments and files in the PDF above."
    pages = 0 if reader.is_encrypted else count
    return Extract(extract.text, note, extract.cuts, pages)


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
        lines += filter(None, _annotations_of(page, reading, fields))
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
        lines = [self._text] if self._text else []
        if self._pictures:
            lines.append(picture(None))
        return lines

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


# What a PDF holds besides its pages' own text


def _annotations_of(page: pypdf.PageObject, reading: Reading, fields: set[int]) -> Iterator[str]:
    """Adds the fields that it shows to `fields`."""
    for note in map(resolved, entry(page, "/Annots") or ()):
        reading.step()
        kind = entry(note, "/Subtype")
        if kind == "/Widget":
            fields.update(map(id, _family(note)))
            yield _field(note, page)
        elif kind not in (None, "/Link", "/Popup"):
            text = _text(entry(note, "/Contents")) or re.sub("<[^<>]*>", " ", _text(entry(note, "/RC")))
            text = text.strip() or _appearance(note, page) or _WITHOUT_WORDS.get(kind, "")
            author = _text(entry(note, "/T"))
            label = f"Comment by {author}" if author else "Comment"
            if text:
                yield f"[{label}: {one_line(text)}]"
        if kind == "/FileAttachment" and (stream := entry(entry(entry(note, "/FS"), "/EF"), "/F")) is not None:
            yield _file(_text(entry(entry(note, "/FS"), "/F")), stream.get_data(), reading)


def _beside_pages(reader: pypdf.PdfReader, reading: Reading, fields: set[int]) -> list[str]:
    """The fields that no page has shown, and the files inside it, such as an invoice's XML."""
    texts = []
    try:
        form = entry(reader.root_object, "/AcroForm")
        waiting = list(entry(form, "/Fields") or ())
        is_drawn_by_script = getattr(entry(reader.root_object, "/NeedsRendering"), "value", False)
        if entry(form, "/XFA") is not None and (is_drawn_by_script or not waiting):
            reading.cuts.append("It is a form that only Adobe Reader draws (XFA). Print it to a new PDF.")
        while waiting:
            reading.step()
            field = resolved(waiting.pop())
            waiting += entry(field, "/Kids") or ()
            if id(field) not in fields and entry(field, "/V") is not None:
                texts.append(_field(field, None))
            fields.add(id(field))
        texts += [_file(file.name, file.content, reading) for file in reader.attachment_list]
    except Exception:
        reading.cuts.append("Its form, or a file inside it, is damaged.")
    return list(filter(None, texts))


def _family(field: Any) -> list[Any]:
    family = [field]
    while len(family) < 20 and (parent := entry(family[-1], "/Parent")) is not None:
        family.append(parent)
    return family


def _field(widget: Any, page: pypdf.PageObject | None) -> str:
    """A field has what its parents have, unless it has its own."""
    family = _family(widget)

    def inherited(key: str) -> Any:
        return next((found for each in family if (found := entry(each, key)) is not None), None)

    kind, value = inherited("/FT"), inherited("/V")
    label = _text(inherited("/TU")) or ".".join(filter(None, (_text(entry(each, "/T")) for each in reversed(family))))
    if kind == "/Btn":
        if (inherited("/Ff") or 0) & _PUSH_BUTTON:
            return ""
        states = [state for state in entry(entry(widget, "/AP"), "/N") or () if state != "/Off"]
        state = _text(entry(widget, "/AS")) if value is None else _text(value)
        own = _text(states[0]) if len(states) == 1 else state
        is_ticked = state not in ("", "Off") and (state == own or len(family) == 1)
        shown = check_box(is_ticked) if own == "Off" else f"{check_box(is_ticked)} {own}"
    elif kind == "/Sig":
        shown = "" if value is None else f"signed {_text(entry(value, '/Name'))}"
    else:
        pairs = (option for option in map(resolved, inherited("/Opt") or ()) if isinstance(option, list))
        names = {_text(option[0]): _text(option[-1]) for option in pairs}
        chosen = value if isinstance(value, list) else [value]
        shown = ", ".join(names.get(each, each) for each in map(_text, chosen))
        if not shown and page is not None:
            shown = _appearance(widget, page)
    return f"[Field {one_line(label)}: {one_line(shown)}]" if shown.strip() else ""


def _appearance(note: Any, page: pypdf.PageObject) -> str:
    """The text that is drawn for it, which some programs write without the value itself."""
    drawn = entry(entry(note, "/AP"), "/N")
    is_stream = isinstance(drawn, pypdf.generic.StreamObject)
    return page.extract_xform_text(drawn).strip() if is_stream else ""


def _file(name: str, content: bytes, reading: Reading) -> str:
    reading.spend(len(content))
    if not content.startswith(b"%PDF"):
        with contextlib.suppress(UsageError):
            return f"[Embedded file {name!r}]\n{decode(content, name, reading.encoding)}"
    reading.cuts.append(f"The embedded file {name!r:.100} can't be read. Attach it on its own.")
    return ""


def resolved(item: Any) -> Any:
    if isinstance(item, pypdf.generic.IndirectObject):
        item = item.get_object()
    return None if isinstance(item, pypdf.generic.NullObject) else item


def entry(dictionary: Any, key: str) -> Any:
    return resolved(dictionary.get(key)) if isinstance(dictionary, dict) else None


def _text(item: Any) -> str:
    item = resolved(item)
    if isinstance(item, pypdf.generic.StreamObject):
        item = pypdf.generic.create_string_object(item.get_data())
    if isinstance(item, bytes):
        return item.decode(errors="replace")
    if isinstance(item, pypdf.generic.NameObject):
        return item[1:]
    return "" if item is None else str(item)
