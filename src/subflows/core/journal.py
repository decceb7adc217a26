"""What the core knows of a store: the rows that it keeps, and the one object that a run reports to."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from subflows.core.jobs import Job


@dataclass(slots=True)
class JobRow:
    """A job as it is kept. A path has one row for each request that it was ever run with."""

    path: str
    request: str
    attempt: int
    """Which drive of the run last started it, from 1. Rows brought in by `reuse` have 0."""
    position: int
    kind: str
    status: str
    data: dict[str, Any]
    messages: list[dict[str, Any]] | None = None


def row_of(job: Job, attempt: int) -> JobRow:
    data: dict[str, Any] = {"name": job.name, "times": (job.created_at, job.started_at, job.ended_at)}
    status = job.status if job.ending is None else job.ending.status
    if status == "completed":
        data["output"] = job.shown
    elif job.ending is not None:
        data["error"], data["error_kind"] = job.ending.error, job.ending.error_kind
    if job.rank and (status == "completed" or job.reused):
        data["rank"] = job.rank
    if (usage := job.usage).input_tokens or usage.output_tokens or usage.cost:
        data["usage"] = (usage.input_tokens, usage.output_tokens, usage.cost)
    if job.reused and job.kind != "workflow":
        data["reused"] = True
    if job.reason:
        data["reason"] = job.reason
    row = JobRow(job.path, job.request(), attempt, job.order, job.kind, status, data)
    job.describe(row)
    return row


class Journal(Protocol):
    """Writes one drive of one run. Whatever it was told is committed together, or before what it is told later."""

    def note(self, job: Job) -> None:
        """The job has changed, or has logged an event. Write that soon."""

    def commit(self, job: Job, then: Callable[[], object]) -> None:
        """Write the job now, and call back once that is durable. If it can't be, the job has failed by then."""

    def park(self) -> None:
        """Keep the run as it is now, whatever happens to it in memory."""

    def choose(self, race: str, winner: str) -> None: ...

    def keep(self, reference: dict[str, Any], data: bytes) -> None:
        """An artifact."""
