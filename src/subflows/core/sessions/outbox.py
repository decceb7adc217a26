"""The notifications that this process has taken on.

With a store, one is due for as long as the table `notifications` has its row. The outbox has the same keys, and says
only that a session here is seeing to it, so `recover` must not. With no store, it is all there is.

    expected -> handed to `notify` -> delivered, and its row deleted -> gone
        `------------`-> dropped: its row stays, for `recover`
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Container, Iterator
from typing import Any

from subflows.core.events.relays import Relay
from subflows.core.jobs.journal import Archive
from subflows.core.records import RunView
from subflows.core.scheduling.tasks import Tasks
from subflows.core.sessions.notifications import NOTIFIED, Notification, ending_notification, question_notification


class Claims:
    """A root session and its children share one."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str, str | None]] = Counter()  # a run may end again before the first is delivered
        self._followed: dict[str, Container[str]] = {}

    def has(self, id: str, question: str | None) -> bool:
        if question is not None and id in self._followed and question not in self._followed[id]:
            return True
        return (id, question) in self._counts

    def add(self, id: str, question: str | None) -> None:
        self._counts[id, question] += 1

    def remove(self, id: str, question: str | None) -> None:
        self._counts[id, question] -= 1
        if not self._counts[id, question]:
            del self._counts[id, question]

    def follow(self, id: str, seen: Container[str]) -> None:
        """A worker's questions reach the store before they are seen here, so all that are not yet seen are claimed."""
        self._followed[id] = seen

    def unfollow(self, id: str) -> None:
        self._followed.pop(id, None)


class Outbox:
    """One session's. A `question` of `None` stands for the run's ending."""

    def __init__(
        self, tasks: Tasks, notify: Callable[[Any], object] | None, archive: Archive | None, claims: Claims
    ) -> None:
        self.claims = claims
        self.relay: Relay[Notification] | None = None
        if notify is not None:
            self.relay = Relay(tasks, "notify", notify, lambda each: each, self._finish)
        self._archive = archive
        self._expected: dict[str, set[str | None]] = {}
        self._listeners: Counter[str] = Counter()

    def expect(self, id: str, question: str | None = None) -> None:
        """Call it before the row is written."""
        if not self.expects(id, question):
            self._expected.setdefault(id, set()).add(question)
            self.claims.add(id, question)

    def expects(self, id: str, question: str | None = None) -> bool:
        return question in self._expected.get(id, ())

    def announce_question(self, run: RunView, question: str) -> None:
        if not self.expects(run.id, question):
            return
        if question in run.questions:
            self._hand_over(question_notification(run, run.questions[question]))
        else:
            self._drop(run.id, question)

    def announce_ending(self, run: RunView) -> None:
        for question in self._expected.get(run.id, set()) - {None, *run.questions}:
            self._drop(run.id, question)
        if not self.expects(run.id) or run.id in self._listeners:
            return
        if self.relay is not None and run.status in NOTIFIED:
            self._hand_over(ending_notification(run, is_stored=self._archive is not None))
        else:
            self._drop(run.id, None)

    def abandon(self, id: str) -> None:
        """The session will hear no more of this run."""
        for question in list(self._expected.get(id, ())):
            self._drop(id, question)

    def resend(self, notification: Notification) -> None:
        """One that `recover` has found."""
        assert self.relay is not None
        self.claims.add(notification.id, notification.question)
        self.relay.send(notification)

    @contextlib.contextmanager
    def held_back(self, id: str) -> Iterator[None]:
        """The run's ending is not announced meanwhile."""
        self._listeners[id] += 1
        try:
            yield
        finally:
            self._listeners -= Counter([id])

    def withdraw_ending(self, id: str) -> None:
        """Nobody is to be told of it, now or by `recover`."""
        if not self.expects(id):
            return
        if self.relay is None:
            self._drop(id, None)
        else:
            self._stop_expecting(id, None)
            self._delete(id, None)

    def withdraw_waiting(self) -> None:
        """The same for all that wait for `notify` to return."""
        if self.relay is not None:
            for notification in self.relay.discard(lambda _: True):
                self._delete(notification.id, notification.question)

    def discard(self, id: str, question: str | None) -> None:
        """Delete a row that `recover` has found to be no longer true."""
        self.claims.add(id, question)
        self._delete(id, question)

    def _hand_over(self, notification: Notification) -> None:
        if self.relay is None:
            self._drop(notification.id, notification.question)
        else:
            self._stop_expecting(notification.id, notification.question)
            self.relay.send(notification)

    def _finish(self, notification: Notification, was_delivered: bool) -> None:
        if was_delivered:
            self._delete(notification.id, notification.question)
        else:
            self.claims.remove(notification.id, notification.question)

    def _delete(self, id: str, question: str | None) -> None:
        if self._archive is None:
            self.claims.remove(id, question)
        else:
            self._archive.forget_notification(id, question, lambda: self.claims.remove(id, question))

    def _drop(self, id: str, question: str | None) -> None:
        self._stop_expecting(id, question)
        self.claims.remove(id, question)

    def _stop_expecting(self, id: str, question: str | None) -> None:
        self._expected[id].remove(question)
        if not self._expected[id]:
            del self._expected[id]
