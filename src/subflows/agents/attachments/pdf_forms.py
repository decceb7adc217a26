"""What a PDF holds besides its pages' own text: the values in its forms, its comments, and the files inside it."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import pypdf

from subflows.agents.attachments.text import Reading, check_box, one_line, picture
from subflows.core.errors import UsageError
from subflows.core.files import decode

_PUSH_BUTTON = 1 << 16
_WITHOUT_WORDS = {"/Stamp": "a stamp", "/StrikeOut": "some text is struck out", "/Ink": picture("drawn by hand")}


def annotations_of(page: pypdf.PageObject, reading: Reading, fields: set[int]) -> Iterator[str]:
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
            yield text and f"[Comment{author and f' by {author}'}: {one_line(text)}]"
        if kind == "/FileAttachment" and (stream := entry(entry(entry(note, "/FS"), "/EF"), "/F")) is not None:
            yield _file(_text(entry(entry(note, "/FS"), "/F")), stream.get_data(), reading)


def beside_pages(reader: pypdf.PdfReader, reading: Reading, fields: set[int]) -> list[str]:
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
        state = _text(entry(widget, "/AS") if value is None else value)
        own = _text(states[0]) if len(states) == 1 else state
        is_ticked = state not in ("", "Off") and (state == own or len(family) == 1)
        shown = f"{check_box(is_ticked)} {'' if own == 'Off' else own}"
    elif kind == "/Sig":
        shown = "" if value is None else f"signed {_text(entry(value, '/Name'))}"
    else:
        pairs = (option for option in map(resolved, inherited("/Opt") or ()) if isinstance(option, list))
        names = {_text(option[0]): _text(option[-1]) for option in pairs}
        shown = ", ".join(names.get(each, each) for each in map(_text, value if isinstance(value, list) else [value]))
        if not shown and page is not None:
            shown = _appearance(widget, page)
    return shown.strip() and f"[Field {one_line(label)}: {one_line(shown)}]"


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
    item = item.get_object() if isinstance(item, pypdf.generic.IndirectObject) else item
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
