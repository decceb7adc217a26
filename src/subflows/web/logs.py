"""A run's log, as the lines that the page shows."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from itertools import islice

from subflows.store.reading.snapshots import RunSnapshot, caseless
from subflows.store.rows import StoredEvent
from subflows.web.reports import Json

_TYPES = ("log", "emit", "run.started")


def whole(run: RunSnapshot) -> list[Json]:
    return list(_lines(run, run.scan_events(_TYPES)))


def stretch(run: RunSnapshot, after: int, before: int | None, find: str, limit: int) -> Json:
    """The first lines after an event, or else the last ones before one. `more` is whether there are more that way."""
    events = run.scan_events(_TYPES, after) if before is None else run.scan_events_back(_TYPES, before)
    part = caseless(find)
    fitting = (line for line in _lines(run, events) if part in caseless(f"{line['path'] or ''} {line['text']}"))
    found = list(islice(fitting, limit + 1))
    has_more = len(found) > limit
    lines = sorted(found[:limit], key=lambda line: line["number"])
    reached = lines[-1]["number"] if lines else after
    if before is not None or not has_more:
        reached = max(reached, run.summary.events)
    return {"lines": lines, "more": has_more, "next": reached}


def _lines(run: RunSnapshot, events: Iterable[StoredEvent]) -> Iterator[Json]:
    starts: list[int] = []
    for event in events:
        line = {"number": event.number, "time": event.time, "path": event.path}
        if event.type != "run.started":
            yield line | {"text": _text(event)}
        elif run.attempt > 1:
            if event.number not in starts:
                starts = [start.number for start in run.scan_events(["run.started"])]
            if earlier := starts.index(event.number):
                yield line | {"text": "", "attempt": earlier + 1}


def _text(event: StoredEvent) -> str:
    if event.type == "log":
        return str(event.data["message"])
    value = event.data["value"]
    shown = value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)
    return f"{event.data['name']}: {shown}"
