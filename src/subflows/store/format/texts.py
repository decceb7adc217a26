"""Keeping each long text once.

In a stored row, a string may be replaced by `{"\\0": parts}`. Each part is a literal string, or `[id]` or
`[id, start, end]` for all or some of a row of the table `texts`, whose id is a digest of its content. So a system
prompt, and the start or end that many prompts share, cost each job a few dozen bytes.
"""

from __future__ import annotations

import binascii
import hashlib
import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from subflows.core.errors import StoreError
from subflows.store.database import Transaction, chunks, marks

MARK = "\0"
SHORTEST = 256
"""Characters. Sharing less would save too little beside its reference."""
LONG = 2048
"""A text this long always goes to the table. A shorter one goes once a second text shares it, since that costs more."""

_MOST_PARTS = 8  # at each end
_REMEMBERED_TEXTS = 1000
_REMEMBERED_CHARACTERS = 8_000_000
_ID = re.compile(r'\["([A-Za-z0-9+/]{20})"[],]')

Part = str | list[Any]


@dataclass(slots=True, eq=False)
class _Seen:
    text: str
    id: str | None = None
    """Set once it is in the table."""


class TextWriter:
    """One attempt's. It remembers the latest texts by how they start and end."""

    def __init__(self) -> None:
        self.new: dict[str, bytes] = {}
        """What must be written to the table, before or with the rows that were shortened so far."""
        self.characters = 0
        """Of all the long texts that it has been given."""
        self._by_start: dict[str, _Seen] = {}
        self._by_end: dict[str, _Seen] = {}
        self._recent: dict[_Seen, None] = {}
        self._remembered = 0

    def shorten(self, text: str) -> str | dict[str, list[Part]]:
        if len(text) < SHORTEST:
            return text
        self.characters += len(text)
        head, text = self._shared_start(text)
        tail, text = self._shared_end(text)
        middle: list[Part] = [text] if text else []
        if len(text) >= SHORTEST:
            seen = self._remember(text)
            if len(text) >= LONG:
                middle = [self._part(seen, 0, len(text))]
        if not head and not tail and isinstance(middle[0], str):
            return text
        return {MARK: head + middle + tail}

    def _shared_start(self, text: str) -> tuple[list[Part], str]:
        parts: list[Part] = []
        while len(parts) < _MOST_PARTS and (seen := self._by_start.get(text[:SHORTEST])):
            length = _common_start(text, seen.text)
            parts.append(self._part(seen, 0, length))
            text = text[length:]
        return parts, text

    def _shared_end(self, text: str) -> tuple[list[Part], str]:
        parts: list[Part] = []
        while len(parts) < _MOST_PARTS and (seen := self._by_end.get(text[-SHORTEST:])):
            length = _common_end(text, seen.text)
            parts.insert(0, self._part(seen, len(seen.text) - length, len(seen.text)))
            text = text[:-length]
        return parts, text

    def _part(self, seen: _Seen, start: int, end: int) -> Part:
        self._recent[seen] = self._recent.pop(seen)  # it is now the last to be forgotten
        if seen.id is None:
            content = seen.text.encode("utf-8", "surrogatepass")
            seen.id = binascii.b2a_base64(hashlib.sha256(content).digest()[:15], newline=False).decode()
            self.new[seen.id] = content
        return [seen.id] if end - start == len(seen.text) else [seen.id, start, end]

    def _remember(self, text: str) -> _Seen:
        while len(self._recent) >= _REMEMBERED_TEXTS or self._remembered > _REMEMBERED_CHARACTERS:
            self._forget(next(iter(self._recent)))
        seen = _Seen(text)
        self._recent[seen] = None
        self._remembered += len(text)
        self._by_start.setdefault(text[:SHORTEST], seen)
        self._by_end.setdefault(text[-SHORTEST:], seen)
        return seen

    def _forget(self, seen: _Seen) -> None:
        del self._recent[seen]
        self._remembered -= len(seen.text)
        for index, key in ((self._by_start, seen.text[:SHORTEST]), (self._by_end, seen.text[-SHORTEST:])):
            if index.get(key) is seen:
                del index[key]


def _common_start(one: str, other: str) -> int:
    """By bisection, because comparing slices runs at the speed of memory."""
    if one.startswith(other):
        return len(other)
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        if one.startswith(other[low:middle], low):
            low = middle
        else:
            high = middle - 1
    return low


def _common_end(one: str, other: str) -> int:
    low, high = 0, min(len(one), len(other))
    while low < high:
        middle = (low + high + 1) // 2
        if one.endswith(other[len(other) - middle : len(other) - low], 0, len(one) - low):
            low = middle
        else:
            high = middle - 1
    return low


def write_texts(db: Transaction, run: int, texts: dict[str, bytes]) -> None:
    for ids in chunks(sorted(texts), 64):  # in one order, so that two writers of the same texts can't deadlock
        rows = [value for id in ids for value in (id, zlib.compress(texts[id], 1))]
        tuples = ",".join(["(?,?)"] * len(ids))
        db.execute(f"INSERT INTO texts VALUES {tuples} ON CONFLICT DO NOTHING", rows)
        uses = [value for id in ids for value in (id, run)]
        db.execute(f"INSERT INTO uses VALUES {tuples} ON CONFLICT DO NOTHING", uses)


def ids_in(columns: Iterable[str | None]) -> set[str]:
    """Those that this stored JSON refers to, and maybe others."""
    return {id for column in columns if column and "\\u0000" in column for id in _ID.findall(column)}


class TextReader:
    """Has the texts that some stored JSON refers to. Rows that share a whole text then share one string."""

    def __init__(self, db: Transaction, columns: Iterable[str | None]) -> None:
        self._texts: dict[str, str] = {}
        for ids in chunks(list(ids_in(columns))):
            for id, content in db.execute(
                f"SELECT id, content FROM texts WHERE id IN ({marks(len(ids))})", ids
            ).fetchall():
                self._texts[id] = unzipped(content).decode("utf-8", "surrogatepass")

    def joined(self, parts: list[Part]) -> str:
        try:
            return "".join([part if isinstance(part, str) else self._slice(*part) for part in parts])
        except KeyError:
            raise damaged("a text is missing") from None

    def _slice(self, id: str, start: int = 0, end: int | None = None) -> str:
        return self._texts[id][start:end]


def unzipped(content: bytes, dictionary: bytes = b"") -> bytes:
    try:
        return zlib.decompressobj(zdict=dictionary).decompress(content)
    except (zlib.error, TypeError):
        raise damaged("a row can't be unpacked") from None


def damaged(what: str) -> StoreError:
    return StoreError(f"the store is damaged: {what}. Restore a backup, or name another file.")
