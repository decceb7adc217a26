"""Suspending a run whose session closes: it starts nothing more, keeps what is in flight, and is left to be resumed."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from subflows.core.jobs.states import JobState

if TYPE_CHECKING:
    from subflows.core.jobs.tree import Run

_LOOK_SECONDS = 0.02


def suspend(run: Run, why: str) -> None:
    """Give the run's requests, steps and tool calls `cancel_grace` to finish. Then leave it in the store."""
    if run.activity.is_draining:
        return
    run.activity.drain()
    run.root.gate.close()
    grace = run.root.limits.cancel_grace
    deadline = run.tasks.now() + (math.inf if grace is None else grace)

    def look(was_calling: bool) -> None:
        if run.root.ending is not None:
            return
        is_calling = _is_calling(run)
        # One more look after the last call, so that its result has reached its job.
        if (is_calling or was_calling) and run.tasks.now() < deadline:
            cancel_timer = run.tasks.timer(_LOOK_SECONDS, lambda: look(is_calling))
            run.root.watch(lambda _: cancel_timer())
        elif not run.root.halted:  # else it was cancelled meanwhile, and ends as that
            assert run.journal is not None
            run.journal.park()
            run.root.cancel(why)

    look(True)


def _is_calling(run: Run) -> bool:
    """A tool that only waits for a question or a subflow does not count."""
    return run.root.gate.used > 0 or any(job.state is not JobState.WAITING for job in run.activity.calls)
