"""A reply as it arrives."""

from __future__ import annotations

from typing import Any

from subflows.core.jobs.log import Stream
from subflows.core.jobs.tree import Job

_BACKLOG = 256
"""With so many events waiting for `on_event`, pieces are joined before it gets them."""


class Place:
    """How far one reader has got in a stream."""

    __slots__ = ("characters", "pieces", "reset", "stream")

    def __init__(self, stream: Stream[Any], reset: bool = False) -> None:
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

    __slots__ = ("_relayed", "matched", "shown", "stream")

    def __init__(self, job: Job, kind: str) -> None:
        self._begin(job, kind, reset=False)
        self.shown = ""  # by earlier tries
        self.matched = 0

    def add(self, piece: str) -> None:
        if self.matched < len(self.shown):
            expected = self.shown[self.matched : self.matched + len(piece)]
            if not piece.startswith(expected):
                self._restart(piece)
                return
            self.matched += len(expected)
            piece = piece[len(expected) :]
        if piece:
            self._add(piece)

    def rewind(self) -> None:
        """The request is tried again, so its text starts from the beginning."""
        self.shown, self.matched = "".join(self.stream.pieces), 0

    def close(self, complete: bool) -> None:
        if complete and self.matched < len(self.shown):
            self._restart("")
        self._close()

    def _restart(self, piece: str) -> None:
        self._close()
        self._begin(self.stream.job, self.stream.kind, reset=True)
        text, self.shown, self.matched = self.shown[: self.matched] + piece, "", 0
        self._add(text)

    def _begin(self, job: Job, kind: str, reset: bool) -> None:
        self.stream = Stream(job, kind, reset)
        self._relayed = Place(self.stream)
        job.run.events.add_delta((kind, job, job.run.tasks.time(), self.stream))

    def _add(self, piece: str) -> None:
        run = self.stream.job.run
        self.stream.add(piece)
        run.events.wake_readers()
        if run.journal is not None:
            run.journal.draft(self.stream)
        if run.session.has_listener and run.session.backlog < _BACKLOG:
            self._relay()

    def _close(self) -> None:
        run = self.stream.job.run
        if run.session.has_listener:
            self._relay()
        self.stream.close(run.events.last_number)
        if run.journal is not None:
            run.journal.draft(self.stream)

    def _relay(self) -> None:
        job, run = self.stream.job, self.stream.job.run
        if not run.parked and (data := self._relayed.advance()):
            run.session.relay((self.stream.kind, job, run.tasks.time(), data), None)
