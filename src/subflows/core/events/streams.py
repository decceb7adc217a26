"""A reply as it arrives."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from subflows.core.jobs.tree import Job

_BACKLOG = 256


class Stream:
    """One entry in the run's log, however many pieces it has. Each reader takes what is new to it when it looks.

    So a reader that keeps up gets every piece, a slow one gets fewer and longer ones, and none loses any text.
    """

    __slots__ = ("closed_at", "job", "kind", "open", "pieces", "relayed", "reset")

    def __init__(self, job: Job, kind: str, reset: bool) -> None:
        self.job = job
        self.kind = kind
        self.reset = reset
        self.pieces: list[str] = []
        self.open = True
        self.closed_at = 0  # the number of the run's latest event by then
        self.relayed = Place(self)

    def add(self, piece: str) -> None:
        self.pieces.append(piece)
        self.job.run.wake_readers()
        if self.job.run.journal is not None:
            self.job.run.journal.draft(self)
        relay = self.job.run.session.on_event
        if relay is not None and len(relay.waiting) < _BACKLOG:
            self._relay()

    def close(self) -> None:
        self._relay()
        self.open = False
        self.closed_at = self.job.run.last_event
        if self.job.run.journal is not None:
            self.job.run.journal.draft(self)
        self.pieces = ["".join(self.pieces)]

    def _relay(self) -> None:
        run = self.job.run
        if run.session.on_event is not None and not run.parked and (data := self.relayed.advance()):
            run.session.on_event.send((self.kind, self.job, time.time(), data, None))


class Place:
    """How far one reader has got in a stream."""

    __slots__ = ("characters", "pieces", "reset", "stream")

    def __init__(self, stream: Stream, reset: bool = False) -> None:
        self.stream = stream
        self.pieces = self.characters = 0
        self.reset = reset or stream.reset

    def advance(self) -> dict[str, object] | None:
        """An event's data, if there is anything new."""
        stream = self.stream
        text = "".join(stream.pieces[self.pieces :]) if stream.open else stream.pieces[0][self.characters :]
        self.pieces = len(stream.pieces)
        self.characters += len(text)
        reset, self.reset = self.reset, False
        if reset:
            return {"text": text, "reset": True}
        return {"text": text} if text else None


class Deltas:
    """One kind of text from one turn, over all its tries. What a retry only repeats is not shown twice."""

    __slots__ = ("matched", "shown", "stream")

    def __init__(self, job: Job, kind: str) -> None:
        self.stream = self._begin(job, kind, reset=False)
        self.shown = ""  # by earlier tries
        self.matched = 0

    @staticmethod
    def _begin(job: Job, kind: str, reset: bool) -> Stream:
        stream = Stream(job, kind, reset)
        job.run.add_speech((kind, job, time.time(), stream))
        return stream

    def add(self, piece: str) -> None:
        if self.matched < len(self.shown):
            expected = self.shown[self.matched : self.matched + len(piece)]
            if not piece.startswith(expected):
                self._restart(piece)
                return
            self.matched += len(expected)
            piece = piece[len(expected) :]
        if piece:
            self.stream.add(piece)

    def rewind(self) -> None:
        """The request is tried again, so its text starts from the beginning."""
        self.shown, self.matched = "".join(self.stream.pieces), 0

    def close(self, complete: bool) -> None:
        if complete and self.matched < len(self.shown):
            self._restart("")
        self.stream.close()

    def _restart(self, piece: str) -> None:
        self.stream.close()
        self.stream = self._begin(self.stream.job, self.stream.kind, reset=True)
        text, self.shown, self.matched = self.shown[: self.matched] + piece, "", 0
        self.stream.add(text)
