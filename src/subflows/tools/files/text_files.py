"""Changing a text file while its encoding and its line ends stay as they were."""

from __future__ import annotations

import codecs
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass

from subflows.core import files
from subflows.core.errors import UsageError

_LINE_END = re.compile(r"\r\n|\r|\n")
_BOMS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}


@dataclass(frozen=True, slots=True)
class TextFile:
    name: str
    data: bytes
    text: str
    """With its own line ends."""
    encoding: str
    bom: bytes

    @staticmethod
    def of(name: str, data: bytes, encoding: str | None = None) -> TextFile:
        """Raises `UsageError` if it is not text."""
        text, encoding = files.decode_exactly(data, repr(name), encoding)
        bom = next((bom for bom in _BOMS if data.startswith(bom)), b"")
        if bom or (data.isascii() and len(text) == len(data)):
            encoding = _BOMS.get(bom, "utf-8")
        return TextFile(name, data, text, encoding, bom)

    def replaced(self, content: str) -> bytes:
        """Text that has a carriage return has chosen its own line ends, as CSV with line breaks in its cells does."""
        if "\r" not in content:
            content = _with_line_ends_of(self.text, content)
        return self.bom + self._encoded(content)

    def edited(self, old: str, new: str) -> bytes:
        """Only the one place changes, also in a file with mixed line ends."""
        if not old:
            raise UsageError("`old` is empty. Give the text to replace, or use write_file for a new file.")
        plain, old = _LINE_END.sub("\n", self.text), _LINE_END.sub("\n", old)
        # A model can't see whether a file keeps accents as characters of their own, as some editors on macOS do.
        spellings = (old, unicodedata.normalize("NFD", old), unicodedata.normalize("NFC", old))
        old = next((spelling for spelling in spellings if spelling in plain), old)
        at = plain.find(old)
        if at < 0:
            raise UsageError(f"`old` does not occur in {self.name!r}. Read the file, and copy the text exactly.")
        if plain.find(old, at + 1) >= 0:
            times = max(plain.count(old), 2)
            raise UsageError(f"`old` occurs {times} times in {self.name!r}. Add the text around it, so it occurs once.")
        model = self.text[self._place_of(at) : self._place_of(at + len(old))] if "\n" in old else self.text
        new = _LINE_END.sub("\n", new)
        # What `old` and `new` share only says where the place is.
        before = _shared_start(old, new)
        after = _shared_start(old[before:][::-1], new[before:][::-1])
        start, end = self._place_of(at + before), self._place_of(at + len(old) - after)
        return self._spliced(start, end, _with_line_ends_of(model, new[before : len(new) - after]))

    def _spliced(self, start: int, end: int, piece: str) -> bytes:
        """Some encodings have two spellings of a character, so the bytes around the piece are kept, not made again."""
        head, tail, body = self.text[:start], self.text[end:], self.data[len(self.bom) :]
        if self._encoded(self.text) == body:
            return self.bom + self._encoded(head + piece + tail)
        body = body[: len(self._encoded(head))] + self._encoded(piece) + body[len(body) - len(self._encoded(tail)) :]
        if body.decode(self.encoding, errors="replace") != head + piece + tail:
            raise UsageError(f"{self.name!r} is in {self.encoding}, and an edit would change other bytes of it too.")
        return self.bom + body

    def _place_of(self, plain_place: int) -> int:
        """Where a place is in `text`, given where it would be if every line end were one character."""
        for pair in re.finditer("\r\n", self.text):
            if pair.start() >= plain_place:
                break
            plain_place += 1
        return plain_place

    def _encoded(self, text: str) -> bytes:
        try:
            return text.encode(self.encoding)
        except UnicodeEncodeError as error:
            missing = ascii(error.object[error.start])
            raise UsageError(f"{self.name!r} is in {self.encoding}, which has no {missing}. Do without it.") from None


def _shared_start(one: str, other: str) -> int:
    shorter = min(len(one), len(other))
    return next((place for place in range(shorter) if one[place] != other[place]), shorter)


def _with_line_ends_of(model: str, text: str) -> str:
    commonest = Counter(_LINE_END.findall(model)).most_common(1)
    return _LINE_END.sub(commonest[0][0], text) if commonest else text
