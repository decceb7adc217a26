"""Replies while they arrive, for readers in other processes. The table `drafts` has one only until it is whole."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from subflows.core.events.streams import Place
from subflows.core.jobs.log import Stream
from subflows.core.jobs.tree import Job
from subflows.store.database import Transaction, chunks, marks
from subflows.store.format.codec import dumps, loads

DRAFT_SECONDS = 0.25
"""Between two writes. A reply that takes less is never written as a draft."""


@dataclass(slots=True)
class DraftColumns:
    pieces: list[tuple[int, int, str]] = field(default_factory=list)
    """Each with its number, and the number of its reply's first piece."""
    whole: list[int] = field(default_factory=list)


class Piece(NamedTuple):
    number: int
    is_first: bool
    kind: str
    path: str
    data: Mapping[str, Any]


class DraftWriter:
    """One attempt's. Its numbers come after those of every earlier attempt."""

    def __init__(self, attempt: int) -> None:
        self._last = attempt << 32
        self._grown: dict[Stream[Job], None] = {}
        self._written: dict[Stream[Job], tuple[int, Place]] = {}
        self._columns = DraftColumns()

    def note(self, stream: Stream[Job]) -> None:
        if stream.open:
            self._grown[stream] = None
            return
        self._grown.pop(stream, None)
        if stream in self._written:
            self._columns.whole.append(self._written.pop(stream)[0])

    def gather(self) -> bool:
        """Make a piece of what each reply has grown by. False if there is nothing to write."""
        grown, self._grown = self._grown, {}
        for stream in grown:
            self._last += 1
            first, place = self._written.setdefault(stream, (self._last, Place(stream)))
            if (data := place.advance()) is not None:
                self._columns.pieces.append((self._last, first, dumps([stream.kind, stream.job.path, data])))
        return bool(self._columns.pieces or self._columns.whole)

    def take(self) -> DraftColumns:
        columns, self._columns = self._columns, DraftColumns()
        return columns


def write_drafts(db: Transaction, run: int, columns: DraftColumns) -> None:
    for pieces in chunks(columns.pieces, 64):
        values = [value for piece in pieces for value in (run, *piece)]
        db.execute(f"INSERT INTO drafts VALUES {','.join(['(?,?,?,?)'] * len(pieces))}", values)
    for replies in chunks(columns.whole):
        db.execute(f"DELETE FROM drafts WHERE run = ? AND reply IN ({marks(len(replies))})", (run, *replies))


def delete_drafts(db: Transaction, run: int) -> None:
    db.execute("DELETE FROM drafts WHERE run = ?", (run,))


def read_drafts(db: Transaction, run: int, after: int) -> list[Piece]:
    sql = "SELECT number, reply, data FROM drafts WHERE run = ? AND number > ? ORDER BY number"
    rows = db.execute(sql, (run, after)).fetchall()
    return [Piece(number, number == reply, *loads(data)) for number, reply, data in rows]
