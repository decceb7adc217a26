"""What the store keeps of a run, as types. A job's row is in `core/rows.py`, and `codec` has the stored form."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from subflows.core.bills import NO_SAVINGS, Forecast, Savings
from subflows.core.details import BatchIntent
from subflows.core.errors import GraphError, LimitError, ScriptError, StoreError, SubflowsError, UsageError
from subflows.core.jobs.replay import Reuse
from subflows.core.kinds import JobKind
from subflows.core.limits import Bottleneck, Limits
from subflows.core.records import RunStatus
from subflows.core.results import ErrorKind, JobError
from subflows.core.usage import NO_USAGE, Usage
from subflows.store.overviews import Overview

ENDED = ("completed", "failed", "cancelled")

NOBODY = ""
"""A driver that never lives."""

_ID = re.compile(r"workflow-([1-9][0-9]{0,17})")
_OUR_ERRORS: dict[str, type[SubflowsError]] = {
    kind.__name__: kind for kind in (GraphError, JobError, LimitError, StoreError, UsageError)
}


def id_of(number: int) -> str:
    return f"workflow-{number}"


def number_of(id: object) -> int:
    if isinstance(id, str) and (found := _ID.fullmatch(id)):
        return int(found[1])
    raise unknown_run(id)


class UnknownRun(UsageError):
    """The owner has no such run, or it has been pruned."""


def unknown_run(id: object) -> UsageError:
    return UnknownRun(f"unknown run {id!r}. Ids look like 'workflow-1'; list the stored runs to see this owner's.")


class NotResumable(UsageError):
    """The run is live, or has no more need of a resume."""


def is_final(status: str, endings: Mapping[str, int]) -> bool:
    """Whether a run has nothing left for a resume to do."""
    return status == "completed" and not endings.get("failed")


def already_running(id: str) -> UsageError:
    return NotResumable(f"{id} is already running, and a run has one driver at a time. Wait for it, or cancel it.")


# How a run stands


@dataclass(frozen=True, slots=True)
class Lease:
    """What ties a run to a cluster."""

    queue: str
    ticket: str
    """The Temporal workflow that answers for the run. No other may take it up."""
    rerun: tuple[str, ...] = ()
    sent: bool = False
    """That workflow exists, so the run is live whether or not it has a driver."""
    turn: tuple[int, ...] | None = None
    """The latest activity to take the run up. An earlier one, from a worker that was frozen, may not."""
    since: int | None = None
    """The first attempt under this lease. A job that has run since then is not forced by `rerun` again."""


@dataclass(frozen=True, slots=True)
class Raised:
    """The exception that ended a run, as far as another process can have it."""

    kind: str
    """The name of one of our classes. No other class is ever found by it."""
    arguments: tuple[Any, ...] = ()

    @staticmethod
    def of(error: BaseException | None) -> Raised | None:
        if isinstance(error, ScriptError):
            return Raised("ScriptError", (error.message, error.line, error.column, error.hint))
        return next((Raised(name) for name, kind in _OUR_ERRORS.items() if isinstance(error, kind)), None)


@dataclass(frozen=True, slots=True)
class RunSummary:
    """All that a listing shows. Every commit of the run rewrites it."""

    name: str
    tool_call_id: str | None
    started_at: float
    usage: Usage = NO_USAGE
    charged: tuple[int, float] | None = None
    """The tokens and dollars that count as spent if the process dies now."""
    events: int = 0
    """The number of the last one that is stored."""
    jobs: int = 0
    endings: Mapping[str, int] = field(default_factory=dict)
    """How many of those jobs have each final status."""
    ended_at: float | None = None
    error: str | None = None
    error_kind: ErrorKind | None = None
    raised: Raised | None = None
    lease: Lease | None = None
    savings: Savings = NO_SAVINGS
    forecast: Forecast | None = None
    limited_by: Bottleneck | None = None
    first_serial: int = 0
    """Of the first job of its latest attempt."""
    last_rank: int = 0
    """The highest that one of its rows has, or a row of a run that it reuses."""
    poll_seconds: float | None = None
    """Set if it waits for a batch: how long after its last commit it should look again."""
    batches: tuple[BatchIntent, ...] = ()
    """Those that it may still collect. `OpenBatches` says what follows from that."""
    batched_requests: int = 0
    """How many of its jobs wait for those."""
    is_open: bool = False
    """Its latest attempt has not made its last commit, so it may have shown events that are not stored."""
    tries: int = 0
    """Attempts in a row, the latest included, that have not paused, been let go, or passed `most_completed`."""
    most_completed: int = 0
    notifier: str | None = None
    """The driver whose `notify` is told of it. With `NOBODY`, whoever recovers it."""
    overview: Overview = field(default_factory=Overview)
    reuse: Reuse | None = None
    """How it was asked to reuse others. Formats 1 to 3 did not say."""
    completed_in: int = 0
    """The latest attempt that completed, if the run was resumed after that."""

    def exception(self) -> SubflowsError:
        """What a failed run raises in another process than its own."""
        if self.raised is None:
            return SubflowsError(self.error)
        if self.raised.kind == "ScriptError":
            return ScriptError(*self.raised.arguments)
        return _OUR_ERRORS.get(self.raised.kind, SubflowsError)(self.error)


@dataclass(frozen=True, slots=True)
class RunRow:
    number: int
    owner: str | None
    status: RunStatus
    """`interrupted` if it is stored as running, and nothing runs it or will."""
    attempt: int
    has_driver: bool
    """A living process is running it."""
    updated_at: float
    summary: RunSummary

    @property
    def live(self) -> bool:
        """It has a driver, or a cluster that will give it one."""
        lease = self.summary.lease
        return self.has_driver or (lease is not None and lease.sent and self.status not in ENDED)

    def check_resumable(self) -> None:
        id = id_of(self.number)
        if self.live:
            raise already_running(id)
        if is_final(self.status, self.summary.endings):
            raise NotResumable(
                f"{id} has completed with no failed job, so it can't be resumed. "
                "To go on from its results, reuse it in a new run."
            )


@dataclass(frozen=True, slots=True)
class Parked:
    """A cluster's run has nothing to do until it is answered, or until this time."""

    deadline: float | None


# What a run is started from


@dataclass(frozen=True, slots=True)
class StoredScript:
    kind: ClassVar[str] = "script"
    name: str
    source: str


@dataclass(frozen=True, slots=True)
class StoredGraph:
    kind: ClassVar[str] = "graph"
    name: str
    document: dict[str, Any]
    """The graph in its own JSON format."""
    saved: str | None
    """The id of the saved workflow that it was, if any."""


@dataclass(frozen=True, slots=True)
class StoredFunction:
    """Python's code is never stored."""

    kind: ClassVar[str] = "python"
    name: str
    saved: str | None


StoredWorkflow = StoredScript | StoredGraph | StoredFunction


@dataclass(frozen=True, slots=True)
class StoredModel:
    """The session's model, without any key or address."""

    name: str | None = None
    own_server: bool = False
    """Its name alone would lead to another server."""
    config: dict[str, Any] | None = None
    """The fields of its `ModelConfig`, if its name alone would not make it again."""
    refusal: str | None = None
    """Why it can't be made again, if so."""


@dataclass(frozen=True, slots=True)
class Definition:
    workflow: StoredWorkflow
    input: str
    """As JSON."""
    limits: Limits
    """Those that its sessions set, and its own."""
    own_limits: Limits
    """Those that were given to `run`, `start` or `resume`."""
    model: StoredModel
    untrusted: bool = False
    """A model wrote the input."""
    budgets: tuple[str, ...] = ()
    """The names of those of every session that has run it."""
    overrides: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """A model that was given as an object is `{"name": ...}`, since its name alone may lead to another account."""

    @property
    def needs_code(self) -> bool:
        """Whether a resume must be given the workflow again."""
        return isinstance(self.workflow, StoredFunction) and self.workflow.saved is None

    @property
    def is_evaluation(self) -> bool:
        return isinstance(self.workflow, StoredFunction) and self.input.startswith('{"evaluation":1,"cases":')

    @property
    def is_table_map(self) -> bool:
        return isinstance(self.workflow, StoredFunction) and self.input.startswith('{"subflows map":')

    @property
    def is_sandboxed(self) -> bool:
        if isinstance(self.workflow, StoredGraph):
            return bool(self.workflow.document.get("sandbox", False))
        return isinstance(self.workflow, StoredScript)


# What a run has done


@dataclass(frozen=True, slots=True)
class StoredEvent:
    number: int
    """As `Event.number`."""
    type: str
    path: str | None
    time: float
    data: dict[str, Any]


class JobHeading(NamedTuple):
    """What is known of a job without reading its JSON."""

    position: int
    path: str
    kind: JobKind
    status: str
