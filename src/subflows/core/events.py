"""What happens in a run, as one stream that any number of readers follow."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from anyio.lowlevel import checkpoint

from subflows.core.jobs import Job

if TYPE_CHECKING:
    from subflows.core.runs import Run

Entry = tuple[str, Job, float, Mapping[str, Any] | None]
"""An event as a run keeps it: type, job, time, and the data that the job doesn't hold. Most are never read."""
_WIDTH = 4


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


def expand(entry: Entry) -> Event:
    type, job, time, extra = entry
    data = dict(extra or ())
    if type.startswith("job."):
        data["kind"] = job.kind
    if type in ("job.ended", "run.ended"):
        assert job.result is not None
        usage = job.result.usage
        data["status"] = job.result.status
        data["error"] = job.result.error
        data["error_kind"] = job.result.error_kind
        data["usage"] = {"input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens, "cost": usage.cost}
    return Event(type, job.run.id, None if job.parent is None else job.path, time, data, job.run.tool_call_id)


class EventReader:
    """A position in a run's log. It has no queue of its own, so a slow reader costs the run nothing."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._position = 0
        self._closed = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        run = self._run
        if self._position % (64 * _WIDTH) == 0:  # catching up on a long log must not hold the loop
            await checkpoint()
        while self._closed or self._position == len(run.entries):
            if self._closed or run.done.is_set():
                raise StopAsyncIteration
            run.news = run.news or run.tasks.signal()
            await run.news.wait()
        self._position += _WIDTH
        return expand(tuple(run.entries[self._position - _WIDTH : self._position]))

    async def aclose(self) -> None:
        self._closed = True
