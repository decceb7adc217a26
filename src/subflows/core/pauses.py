"""Whether a run is paused, and the timeouts that stand still while it is."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from subflows.core.runs import Run
    from subflows.core.tasks import Callback


class Activity:
    """Counts the jobs that are doing something. Open questions, timers, and flows that have open jobs are not.

    The count also touches zero between a result and the workflow's next move, so a pause begins only once the count
    has stayed there while every woken task had its turn.
    """

    def __init__(self, run: Run) -> None:
        self.run = run
        self.working = 1  # the root flow
        self.waiting = 0  # open questions and timers
        self.stirs = 0
        self.paused = False
        self.countdowns: dict[Countdown, None] = {}
        self._due = False

    @property
    def still(self) -> bool:
        return not self.working and self.waiting > 0 and not self.run.root.halted

    def add(self, change: int) -> None:
        self.working += change
        if self.waiting or self.paused:
            self.stirs += 1
            if self.paused and self.working:
                self._turn(False)
            self.review()

    def review(self) -> None:
        if not self._due and (self.run.unasked or (self.still and not self.paused)):
            self._due = True
            stirs = self.stirs
            self.run.tasks.later(lambda: self._review(stirs))

    def _review(self, stirs: int) -> None:
        self._due = False
        if self.still and self.stirs != stirs:
            self.review()
            return
        if self.still and not self.paused:
            self._turn(True)
        self.run.session.announce_questions(self.run)

    def _turn(self, paused: bool) -> None:
        self.paused = paused
        for countdown in self.countdowns:
            (countdown.suspend if paused else countdown.go_on)()
        self.run.emit("run.paused" if paused else "run.continued", self.run.root)


class Countdown:
    def __init__(self, activity: Activity, seconds: float, callback: Callback) -> None:
        self.activity = activity
        self.tasks = activity.run.tasks
        self.left = seconds
        self.callback = callback
        activity.countdowns[self] = None
        self.go_on()

    def go_on(self) -> None:
        self.since = self.tasks.now()
        self.stop_timer = self.tasks.timer(self.left, self._expire)

    def suspend(self) -> None:
        self.left -= self.tasks.now() - self.since
        self.stop_timer()

    def call_off(self) -> None:
        self.activity.countdowns.pop(self, None)
        self.stop_timer()

    def _expire(self) -> None:
        self.activity.countdowns.pop(self, None)
        self.callback()
