"""What happens in a run, as one stream that any number of readers follow."""

from __future__ import annotations

import copy
import time
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from anyio.lowlevel import checkpoint

from subflows.core.jobs import Job
from subflows.core.results import usage_json
from subflows.core.streams import Place, Stream

if TYPE_CHECKING:
    from subflows.core.runs import Run

Entry = tuple[str, Job, float, Mapping[str, Any] | str | Stream | None]
"""An event as a run keeps it: type, job, time, and the data that the job doesn't hold. Most are never read."""
_WIDTH = 4

SPEECH = ("text", "reasoning")


@dataclass(frozen=True, slots=True)
class Event:
    type: str
    """Such as `"job.ended"`. Later versions add types, so ignore those that you don't know."""
    run_id: str
    path: str | None
    """The job's, or `None` for the run itself."""
    time: float
    """Seconds since the epoch."""
    data: dict[str, Any]
    """Plain JSON."""
    tool_call_id: str | None = None


def flatten(entry: Entry) -> tuple[str, str | None, float, dict[str, Any]]:
    """An event's type, path, time and data."""
    type, job, at, extra = entry
    assert not isinstance(extra, Stream)
    data: dict[str, Any] = {"text": extra} if isinstance(extra, str) else dict(extra or ())
    if type.startswith("job."):
        data["kind"] = job.kind
    if type == "job.ended" or type == "run.ended":
        assert job.ending is not None
        data["status"] = job.ending.status
        data["error"] = job.ending.error
        data["error_kind"] = job.ending.error_kind
        data["usage"] = usage_json(job.ending.usage, short=True)
        if job.reused and job.kind != "workflow":
            data["reused"] = True
    return type, None if job.parent is None else job.path, at, data


def expand(entry: Entry) -> Event:
    type, path, at, data = flatten(entry)
    run = entry[1].run
    return Event(type, run.id, path, at, copy.deepcopy(data) if entry[3] else data, run.tool_call_id)


def as_event(item: Entry | Event) -> Event:
    """A run in this process logs entries, and the events of a run on a worker arrive whole."""
    return item if isinstance(item, Event) else expand(item)


def entries_from(run: Run, position: int) -> Iterator[Entry]:
    """The entries from the `position`th on."""
    fields = iter(run.entries[position * _WIDTH :])
    return zip(fields, fields, fields, fields, strict=True)


class EventReader:
    """A position in a run's log. It has no queue of its own, so a slow reader costs the run nothing."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._position = 0
        self._streams: dict[Job, list[Place]] = {}  # those that it has met and not yet read to their end
        self._ready: deque[Entry] = deque()
        self._closed = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        run = self._run
        if self._position % (64 * _WIDTH) == 0:  # catching up on a long log must not hold the loop
            await checkpoint()
        while not self._closed:
            if self._ready:
                return expand(self._ready.popleft())
            if self._position < len(run.entries):
                self._position += _WIDTH
                self._read(tuple(run.entries[self._position - _WIDTH : self._position]))
                continue
            for job in list(self._streams):
                self._catch_up(job)
            if not self._ready:
                if run.done.is_set():
                    break
                await run.changed()
        raise StopAsyncIteration

    def _read(self, entry: Entry) -> None:
        _, job, _, data = entry
        if isinstance(data, Stream):
            self._streams.setdefault(job, []).append(Place(data))
        if job in self._streams:
            self._catch_up(job)
        if not isinstance(data, Stream):
            self._ready.append(entry)

    def _catch_up(self, job: Job) -> None:
        places = self._streams.pop(job)
        for place in places:
            if data := place.advance():
                self._ready.append((place.stream.kind, job, time.time(), data))
        if still_open := [place for place in places if place.stream.open]:
            self._streams[job] = still_open

    async def aclose(self) -> None:
        self._closed = True
