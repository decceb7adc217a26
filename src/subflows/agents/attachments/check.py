"""The check that a converted document holds all of its source's text and values.

A converter marks each piece of the source as it writes it out. The marks that reach the result are then counted against
the source, which is listed without the converter. Searching the result would not do: a lost "12" is found in any other.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable

from subflows.agents.attachments.text import one_line

MARKS = "\x01\x02\x03"
"""Before a piece, before the form that it is shown in, and after it. XML can't hold these characters."""

_MARKED = re.compile("\x01([^\x01-\x03]*)(?:\x02[^\x01-\x03]*)?\x03")
_REPLACED = re.compile("\x01[^\x01-\x03]*\x02")
_LAYOUT = re.compile(r'[\s"|\\>]+')  # what tables, quotations and CSV put into a piece


def mark(piece: str | None, shown_as: str | None = None) -> str:
    """The spaces around a piece stay outside its marks, so that a converter can still strip them."""
    if not piece or piece.isspace():
        return shown_as or piece or ""
    core = piece.strip()
    if shown_as is not None:
        return f"\x01{core}\x02{shown_as}\x03"
    return piece.replace(core, f"\x01{core}\x03", 1)


def left_out(text: str) -> str:
    """Marks that show nothing, for a text that the result already has in another place or form."""
    return "".join(mark(piece, "") for piece in _MARKED.findall(text))


def unmarked(text: str) -> str:
    return _REPLACED.sub("", text).replace("\x01", "").replace("\x03", "")


def checked(text: str, source: Iterable[str], cuts: list[str]) -> str:
    """`text` without its marks. If it lacks any piece of `source`, that is added to `cuts`."""
    shown = Counter(_LAYOUT.sub("", piece) for piece in _MARKED.findall(text))
    missing = []
    for piece in source:
        if key := _LAYOUT.sub("", piece):
            shown[key] -= 1
            if shown[key] < 0:
                missing.append(piece)
    if missing:
        example = one_line(max(missing, key=len))[:60]
        cuts.append(f"Text that could not be converted is left out, such as {example!r}.")
    return unmarked(text)
