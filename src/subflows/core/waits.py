"""Jobs that only wait, and have no task while they do."""

from __future__ import annotations

import datetime
import time

from subflows.core.errors import UsageError
from subflows.core.fingerprints import digest, fingerprint
from subflows.core.flows import Flow
from subflows.core.jobs import Job
from subflows.core.journal import JobRow
from subflows.core.limits import check_number


class Wait(Job):
    """A question or a timer. It is cancelled when the function that started it ends, unless an agent did."""

    __slots__ = ("ends_with_function", "is_open")

    def __init__(self, flow: Flow, name: str) -> None:
        super().__init__(flow.run, flow, name)
        self.is_open = False
        self.ends_with_function = True

    def launch(self) -> None:
        self.begin()
        self.commit_then(self._open)

    def _open(self) -> None:
        if self.ending is None:
            self.is_open = True
            self.run.activity.waiting += 1
            self.opened()
        if self.ending is None and not self.busy:
            self.rest(True)

    def opened(self) -> None:
        """From now on it survives a crash."""

    def offer(self) -> None:
        """The run has received answers."""

    def settle(self) -> None:
        if self.is_open:
            self.is_open = False
            self.rest(False)
            self.run.activity.waiting -= 1
        super().settle()


class Timer(Wait):
    kind = "sleep"

    __slots__ = ("deadline", "fingerprint", "seconds")

    def __init__(self, flow: Flow, name: str, seconds: float | None, until: datetime.datetime | None) -> None:
        if (seconds is None) == (until is None):
            raise UsageError(f"timer {name!r} needs either seconds or until=datetime.")
        if until is not None and not isinstance(until, datetime.datetime):
            raise UsageError(f"`until` of timer {name!r} must be a datetime; got {type(until).__name__}.")
        check_number("seconds", seconds, zero=True)
        super().__init__(flow, name)
        self.deadline = until.timestamp() if until else self.created_at + (seconds or 0)
        self.seconds = seconds  # kept apart from the deadline, so that a test's fake clock sees exactly this
        self.fingerprint = fingerprint(
            "sleep", digest(f"until {self.deadline}" if until else repr(float(seconds or 0)))
        )

    def request(self) -> str:
        return self.fingerprint

    def describe(self, row: JobRow) -> None:
        row.data["deadline"] = self.deadline

    def restore(self, row: JobRow) -> bool:
        self.deadline, self.seconds = row.data["deadline"], None
        return row.status == "completed" and self.serve(row, None)

    def opened(self) -> None:
        left = self.deadline - time.time() if self.seconds is None else self.seconds
        self.call_off = self.run.tasks.timer(0 if self.run.session.services.invent else max(left, 0), self.settle)
