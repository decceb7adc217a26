"""All that Temporal knows of a run: a workflow that has it driven, and waits while it is parked.

This is replayed from its history, also by later versions. So keep the order of its commands as it is.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

WORKFLOW = "subflows.run"
ATTEMPT = "subflows.drive"
WAKE = "wake"

_FOR_EVER = timedelta(days=3650)
_ROUNDS = 10  # in one history, which is replayed at each step
_FIRST_RELEASE_ROUNDS = 200


@dataclass(frozen=True)
class Order:
    number: int
    heartbeat_timeout: float
    round: int = 0


@dataclass(frozen=True)
class Outcome:
    over: bool
    seconds: float | None = None
    """Until the run must be driven again. `None` if only a signal can wake it."""


@workflow.defn(name=WORKFLOW, sandboxed=False)
class Ticket:
    def __init__(self) -> None:
        self.woken = False

    @workflow.signal(name=WAKE)
    def wake(self) -> None:
        self.woken = True

    @workflow.run
    async def run(self, order: Order) -> None:
        longest_back_off = timedelta(seconds=min(max(order.heartbeat_timeout / 2, 0.25), 30))
        for rounds in range(_FIRST_RELEASE_ROUNDS):
            # A longer history has no such marker. Each round has its own, so that history ends with its next round.
            if rounds >= _ROUNDS and workflow.patched(f"renew-after-{rounds}"):
                break
            self.woken = False
            outcome: Outcome = await workflow.execute_activity(
                ATTEMPT,
                order,
                result_type=Outcome,
                start_to_close_timeout=_FOR_EVER,
                heartbeat_timeout=timedelta(seconds=order.heartbeat_timeout),
                retry_policy=RetryPolicy(timedelta(seconds=0.25), maximum_interval=longest_back_off),
            )
            if outcome.over:
                return
            order = replace(order, round=order.round + 1)
            if outcome.seconds != 0:
                with contextlib.suppress(TimeoutError):
                    await workflow.wait_condition(lambda: self.woken, timeout=outcome.seconds)
        workflow.continue_as_new(order)
