"""Ruling out the files and lines that lack a pattern's literal text, which is far faster than trying the pattern."""

from __future__ import annotations

import itertools
import re
import string
from collections.abc import Iterable, Iterator
from re import _parser
from typing import Any

from stringzilla import contains  # several times faster than `in`

_SHORTEST_RARE = 3
"""A shorter piece is in so many lines that it is quicker to try them all."""
_ASCII = string.printable.strip() + " \t"
_WITH_FOREIGN_CASES = "iksIKS"
"""Where case is ignored, these also match letters outside ASCII, such as the Kelvin sign."""


class Literals:
    """Pieces of ASCII, one of which is in every match. Nearly every encoding writes those as the same bytes."""

    def __init__(self, pattern: str, encoding: str | None) -> None:
        parsed = _parser.parse(pattern)
        self._folds = bool(parsed.state.flags & re.IGNORECASE or re.search(r"\(\?[a-zA-Z]*i", pattern))
        keeps_ascii = _ASCII.encode(encoding or "ascii", "replace") == _ASCII.encode()
        usable = set(_ASCII) if keeps_ascii else set()
        self._in_ascii = self._pieces(parsed, usable)
        self._in_any = self._pieces(parsed, usable - set(_WITH_FOREIGN_CASES)) if self._folds else self._in_ascii

    def _pieces(self, parsed: Any, usable: set[str]) -> list[bytes]:
        pieces = [piece.encode() for piece in _best(parsed, usable)]
        return list(map(bytes.lower, pieces)) if self._folds else pieces

    def may_match(self, data: bytes) -> bool:
        if b"\0" in data:  # without those, ASCII in UTF-16 is ASCII
            data, pieces = data.replace(b"\0", b""), self._in_any
        elif self._folds and (not data.isascii() or b"\x1b" in data):
            pieces = self._in_any
        else:
            pieces = self._in_ascii
        if self._folds:
            data = data.lower()
        return any(not piece or contains(data, piece) for piece in pieces)

    def lines_to_try(self, text: str) -> tuple[Iterable[int], list[str]]:
        """Their numbers, and the lines."""
        if not text:
            return [], []
        if min(map(len, self._in_ascii)) < _SHORTEST_RARE or (self._folds and not text.isascii()):
            return itertools.count(1), text.removesuffix("\n").split("\n")
        plain = text.lower() if self._folds else text
        spans = {span for piece in self._in_ascii for span in _lines_with(piece.decode(), plain)}
        numbers, lines, number, counted = [], [], 1, 0
        for start, end in sorted(spans):
            number, counted = number + text.count("\n", counted, start), start
            numbers.append(number)
            lines.append(text[start:end])
        return numbers, lines


def _lines_with(piece: str, text: str) -> Iterator[tuple[int, int]]:
    end = 0
    while (at := text.find(piece, end)) >= 0:
        if (end := text.find("\n", at)) < 0:
            end = len(text)
        yield text.rfind("\n", 0, at) + 1, end


def _best(sequence: Any, usable: set[str]) -> list[str]:
    """The choice whose shortest piece is longest. At worst that is the empty text, which is in every file."""
    return max(_choices(sequence, usable), key=lambda pieces: min(map(len, pieces)))


def _choices(sequence: Any, usable: set[str]) -> Iterator[list[str]]:
    """Each is a list of pieces, one of which must be there. A construct that is not known here promises none."""
    run = ""
    for kind, value in sequence:
        if kind is _parser.LITERAL and chr(value) in usable:
            run += chr(value)
            continue
        yield [run]
        run = ""
        if kind is _parser.BRANCH:
            yield [piece for branch in value[1] for piece in _best(branch, usable)]
        elif kind is _parser.SUBPATTERN or (kind in (_parser.MAX_REPEAT, _parser.MIN_REPEAT) and value[0] > 0):
            yield _best(value[-1], usable)
    yield [run]
