"""Suspending a run whose session closes: it starts nothing more, keeps what is in flight, and is left to be resumed."""

from __future__ import annotations

from subflows.core.jobs.states import JobState
from subflows.core.jobs.tree import Run


def suspend(run: Run, why: str) -> None:
    """Give the run's requests, steps and tool calls `cancel_grace` to finish. Then leave it in the store."""
    if run.activity.is_draining:
        return
    is_look_due = False

    def look_soon() -> None:
        """A call's result reaches its job in the same step that ends the call, so by then it has."""
        nonlocal is_look_due
        if not is_look_due:
            is_look_due = True
            run.tasks.later(look)

    def look() -> None:
        nonlocal is_look_due
        is_look_due = False
        if not _has_calls_under_way(run):
            park()

    def park() -> None:
        if run.root.ending is None and not run.root.halted:  # else it has ended meanwhile, or was cancelled
            assert run.journal is not None
            run.journal.park()
            run.root.cancel(why)

    run.activity.drain(look_soon)
    run.root.gate.close()
    if (grace := run.root.limits.cancel_grace) is not None:
        cancel_timer = run.tasks.timer(grace, park)
        run.root.watch(lambda _: cancel_timer())
    look_soon()


def _has_calls_under_way(run: Run) -> bool:
    """One that only waits for a question, a subflow or a batch does not count."""
    return any(job.state is not JobState.WAITING for job in run.activity.calls)
