"""Reading a run's events from the store in order, with the text of the replies that are arriving. It blocks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from subflows.core.events.readers import Event
from subflows.store.reading.snapshots import RunSnapshot

_AFTER_A_REPLY = ("tool.started", "provider.tool", "job.ended", "output.rejected", "message")


@dataclass(frozen=True, slots=True)
class Cursor:
    """How far one reader has got. It never changes, so a read that is cancelled loses nothing."""

    event: int = 0
    """The number of its last event."""
    draft: int = 0
    shown: Mapping[str, str] = field(default_factory=dict)
    """By path, the text that it has had of a reply that is not yet whole."""
    may_know_drafts: bool = False
    """It goes on for an earlier reader, so the replies that are arriving come anew."""


def read_on(run: RunSnapshot, cursor: Cursor, upto: int | None = None) -> tuple[list[Event], Cursor]:
    """The next events, up to this number at most, and the cursor after them."""
    stored, pieces = run.news_after(cursor.event, cursor.draft)
    if upto is not None and stored and stored[-1].number > upto:
        stored, pieces = [event for event in stored if event.number <= upto], []
    shown, events = dict(cursor.shown), []

    def speak(kind: str, path: str, data: Mapping[str, Any]) -> None:
        events.append(run.live_event(kind, path, dict(data)))

    for event in stored:
        if event.type == "run.started":
            shown.clear()
        elif event.path in shown and event.type in _AFTER_A_REPLY:
            # The draft has gone before its last pieces were written, and the job's row has them.
            start = shown.pop(event.path)
            whole = next((row.details.text or "" for row in run.jobs_named([event.path])), "")
            if len(whole) > len(start) and whole.startswith(start):
                speak("text", event.path, {"text": whole[len(start) :]})
        events.append(run.as_event(event))
    for piece in pieces or ():
        data = {**piece.data, "reset": True} if piece.is_first and cursor.may_know_drafts else piece.data
        speak(piece.kind, piece.path, data)
        if piece.kind == "text":
            shown[piece.path] = ("" if piece.is_first else shown.get(piece.path, "")) + data["text"]
    return events, Cursor(
        stored[-1].number if stored else cursor.event,
        pieces[-1].number if pieces else cursor.draft,
        shown,
        cursor.may_know_drafts and pieces is None,
    )
