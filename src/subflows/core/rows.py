"""A job as it is kept, in a store or for a later run in memory."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from subflows.core.details import Details
from subflows.core.kinds import JobKind
from subflows.core.results import ErrorKind
from subflows.core.usage import NO_USAGE, Usage

Stamp = tuple[int, int]
"""When an answer was stored: the run's attempt, and its count of signals. A later answer has a greater one."""


class GivenAnswer(NamedTuple):
    json: str
    reason: str | None = None
    """Why a person said no."""
    stamp: Stamp = (0, 0)


Answers = dict[tuple[str, str], GivenAnswer]
"""By their questions' paths and fingerprints."""


@dataclass(slots=True)
class JobRow:
    """A job as it is kept. Of the rows with one path and fingerprint, the latest counts."""

    path: str
    fingerprint: str
    attempt: int
    """Which attempt of the run last started it, from 1. To a replay, another run's rows have 0."""
    position: int
    kind: JobKind
    status: str
    name: str
    created_at: float
    started_at: float | None
    ended_at: float | None
    details: Details
    """Of the type that its kind has."""
    usage: Usage = NO_USAGE
    output: str | None = None
    """As text: compact JSON when it is structured."""
    error: str | None = None
    error_kind: ErrorKind | None = None
    rank: int = 0
    """Its place in the order of settling, from 1. It is 0 for a job that has never completed."""
    reused: bool = False
    reason: str | None = None
    item: str | None = None
    """The path of the innermost item of a map that it is, or lies under. A store reads an item's rows together."""
    id: int | None = None
    """Set by a store that reads it: where its result and its conversation are."""
    artifacts: tuple[dict[str, Any], ...] = ()
    """The references of those that its function or its tools kept."""

    def with_details(self, **changes: Any) -> JobRow:
        details: Any = self.details
        return replace(self, details=replace(details, **changes))


INVALID = "stored output no longer valid"
EACH_RUN = "once=False"
FORCED = "forced by rerun"
