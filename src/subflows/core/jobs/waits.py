"""Jobs that only wait, and have no task while they do."""

from __future__ import annotations

import datetime

from subflows.core.details import TimerDetails
from subflows.core.errors import UsageError
from subflows.core.fingerprints import digest, join_digests
from subflows.core.jobs.tree import Flow, Job, Run
from subflows.core.limits import check_number
from subflows.core.rows import Answers, GivenAnswer, JobRow, Stamp


class Wait(Job):
    """A question or a timer. It is cancelled when the function that started it ends, unless an agent did."""

    __slots__ = ("ends_with_function", "is_open")

    def __init__(self, flow: Flow, name: str) -> None:
        super().__init__(flow.run, flow, name)
        self.is_open = False
        self.ends_with_function = True

    def outlast_function(self) -> None:
        """An agent waits for it, and the agent may go on after the workflow's function has ended."""
        self.ends_with_function = False

    def launch(self) -> None:
        self.begin()
        self.commit_then(self._open)

    def _open(self) -> None:
        if self.ending is None:
            self.is_open = True
            self.run.activity.count_open_waits(1)
            if self.item is not None:
                self.item.count_waits(1)
            self.opened()
        if not self.has_task:
            self.set_idle(True)

    @property
    def is_newly_asked(self) -> bool:
        """Writing its row now makes a notification due."""
        return False

    @property
    def void_answer(self) -> Stamp | None:
        """Of the last answer that does not count. Writing its row deletes that one, but no later one."""
        return None

    def opened(self) -> None:
        """Called once the store has it, so that from now on it survives a crash."""

    def check_answers(self) -> None:
        """The run has received answers from the store, and one may be this job's."""

    def settle(self) -> None:
        if self.is_open:
            self.is_open = False
            self.set_idle(False)
            self.run.activity.count_open_waits(-1)
            if self.item is not None:
                self.item.count_waits(-1)
        super().settle()


class StoredAnswers(dict[tuple[str, str], GivenAnswer]):
    """Those that a run has received and no question has taken yet, by path and fingerprint."""


def receive_answers(run: Run, answers: Answers) -> None:
    """Reads of the store overlap, so an answer may come twice, or after a later one."""
    stored = run.local(StoredAnswers)
    for (path, fingerprint), answer in answers.items():
        known = stored.get((path, fingerprint))
        if known is None or known.stamp < answer.stamp:
            stored[path, fingerprint] = answer
        if isinstance(job := run.jobs.get(path), Wait):
            job.check_answers()


class Timer(Wait):
    kind = "sleep"

    __slots__ = ("_fingerprint", "deadline", "seconds")

    def __init__(self, flow: Flow, name: str, seconds: float | None, until: datetime.datetime | None) -> None:
        if (seconds is None) == (until is None):
            raise UsageError(f"timer {name!r} needs either seconds or until=datetime.")
        if until is not None and not isinstance(until, datetime.datetime):
            raise UsageError(f"`until` of timer {name!r} must be a datetime; got {type(until).__name__}.")
        check_number("seconds", seconds, zero=True)
        super().__init__(flow, name)
        self.seconds = seconds  # kept apart from the deadline, so that a test's fake clock sees exactly this
        if until is None:
            self.deadline = self.created_at + (seconds or 0)
            self._fingerprint = join_digests("sleep", digest(repr(float(seconds or 0))))
        else:
            self.deadline = until.timestamp()
            self._fingerprint = join_digests("sleep", digest(f"until {self.deadline}"))

    def fingerprint(self) -> str:
        return self._fingerprint

    def details(self) -> TimerDetails:
        return TimerDetails(self.deadline)

    def restore(self, row: JobRow) -> bool:
        deadline = TimerDetails.of(row).deadline
        assert deadline is not None
        self.deadline, self.seconds = deadline, None
        if row.status != "completed":
            return False
        self.serve(row, None)
        return True

    def seconds_left(self) -> float:
        if self.run.session.invent is not None:
            return 0
        if self.seconds is not None:
            return self.seconds
        return max(self.deadline - self.run.tasks.time(), 0)

    def opened(self) -> None:
        self.cancel_timer = self.run.tasks.timer(self.seconds_left(), self.settle)
