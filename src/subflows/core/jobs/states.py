"""Where a job is in its life, and why it may end early."""

from __future__ import annotations

import enum

from subflows.core.errors import error_text
from subflows.core.results import ErrorKind, JobError

STOPPED = "cancelled because its workflow failed"


class JobState(enum.Enum):
    """Where a job is in its life.

        LOADING -> QUEUED -> RUNNING <-> WAITING
           |         |          |           |
           +---------+----+-----+-----------+
                          v
                      COMMITTING -> SETTLED or PARKED

    Invariants:
    - `job.started_at` is set from RUNNING on. A job that ends while it is LOADING or QUEUED has cost nothing.
    - `job.ending` is set from COMMITTING on, and the job then has no task, slot or timer.
    - `job.result` is set only in SETTLED and PARKED, so no workflow sees a result that a crash could lose.
    - The run counts the job as working in every state but WAITING, SETTLED and PARKED.
    """

    LOADING = enum.auto()
    """Part of its request is still being read from the store, so it has no fingerprint and no row yet."""
    QUEUED = enum.auto()
    RUNNING = enum.auto()
    WAITING = enum.auto()
    """It waits only for a person, a deadline, a batch or other jobs."""
    COMMITTING = enum.auto()
    SETTLED = enum.auto()
    PARKED = enum.auto()
    """It was unwound in memory, and the store still has it as unsettled."""


class Interruption(enum.Enum):
    """How a job has been told to end early. STOP may become HALT, and neither is ever taken back."""

    STOP = enum.auto()
    """Let what is already paid for finish, and start nothing more."""
    HALT = enum.auto()
    """End now. The job's `failure` says why."""


class Failure(Exception):
    """Why a job did not complete. A job's `work` raises it to name the kind."""

    def __init__(self, kind: ErrorKind, message: str, cause: BaseException | None = None) -> None:
        self.kind = kind
        self.message = message
        self.cause = cause

    @staticmethod
    def of(error: BaseException, kind: ErrorKind | None = None) -> Failure:
        return Failure(kind or kind_of(error), error_text(error), error)

    @property
    def is_cancel(self) -> bool:
        """A workflow that unwraps a cancelled job has that kind too, but it has failed."""
        return self.kind == "cancelled" and self.cause is None


def kind_of(error: BaseException | None) -> ErrorKind:
    """What `unwrap()` raises keeps the kind of its job, also on its way out of a task group."""
    if isinstance(error, BaseExceptionGroup):
        return kind_of(error.exceptions[0])
    if isinstance(error, JobError) and error.result is not None:
        return error.result.error_kind or "exception"
    return "exception"
