"""The workflow of an evaluation's run.

Each variant is a map, `variant/N`, whose items have the case's workflow as `case`, and with a store the step `score`.
Cases run in waves, one variant at a time, and count in the plan's order once their wave has ended. So what runs, and
the report, depend on no timing, and a resume comes the same way.
"""

from __future__ import annotations

import numbers
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from subflows.agents.overrides import InForce, Overrides
from subflows.agents.registry import Registry
from subflows.core.context import Context, flow_of
from subflows.core.errors import ProviderError, SubflowsError, UsageError
from subflows.core.jobs.calls import call
from subflows.core.jobs.steps import Step
from subflows.core.jobs.tree import Flow, Job
from subflows.core.results import Result, cause_of
from subflows.core.scheduling.pauses import Wakeup
from subflows.core.values import plain
from subflows.core.waiting.handles import pass_turn, result_of
from subflows.core.waiting.maps import GROUP
from subflows.core.waiting.windows import Window
from subflows.evaluations.matching import data_of, folded, has_prose, is_same
from subflows.evaluations.plans import Plan
from subflows.evaluations.reports import report_json
from subflows.evaluations.sharing import SharedAgents, Sharing, Trial
from subflows.evaluations.variants import Outcome, Stop, Variant, next_variant

STRETCH = 1000
"""Cases. Every variant has finished with these before any goes on, so only they have answers in memory."""


class _Unscored(SubflowsError):
    """It fails the case's item, so that the run can be resumed."""


@dataclass(slots=True, eq=False)
class _Case:
    number: int
    shared: SharedAgents = field(default_factory=dict)
    reference: Outcome | None = None
    """The first variant's, where the others are to agree with it. So are the next two."""
    answer: Any = None
    is_free_text: bool = False


class Evaluator:
    """It is called once, as the workflow of one attempt."""

    def __init__(self, plan: Plan, registry: Registry) -> None:
        self.name = f"evaluate {plan.name}"
        self._plan = plan
        self._variants = [
            Variant(name, Overrides(overrides, registry), len(plan.variants))
            for name, overrides in plan.variants.items()
        ]
        self._reference = self._variants[0] if plan.score is None else None
        self._varied = {model for variant in self._variants for model in variant.overrides.models}
        self._windows: dict[Variant, Window] = {}
        self._stretch: dict[int, _Case] = {}  # by their places in the order

    async def __call__(self, ctx: Context, described: Any) -> dict[str, Any]:
        plan, self._root = self._plan, flow_of(ctx)
        self._sharing = Sharing(self._root.run)
        self._wakeup = Wakeup(self._root.run.tasks)
        for start in range(0, len(plan.usable), STRETCH):
            end = min(start + STRETCH, len(plan.usable))
            self._stretch = {place: _Case(plan.order[place]) for place in range(start, end)}
            while (variant := next_variant(self._variants, plan.at_least, end)) is not None:
                await self._advance(variant, min(variant.position + variant.wave(plan.at_least), end))
            if all(variant.stopped for variant in self._variants):
                break
        for variant in self._variants:
            if variant.scores.count and variant.stopped != "errors":
                self._warn_of_unfitted(variant)
        return report_json(plan, self._variants)

    def _warn_of_unfitted(self, variant: Variant) -> None:
        for glob in variant.overrides.unfitted:
            self._root.run.warn(self._root, f"in the variant {variant.name!r}, {variant.overrides.complaint(glob)}")

    # Waves

    async def _advance(self, variant: Variant, end: int) -> None:
        reference, last = self._reference, end
        if reference is not None and reference is not variant:
            if reference.position < end and reference.limit is None:
                await self._advance(reference, end)
            last = min(end, reference.position)
        cases = [self._stretch[place] for place in range(variant.position, last)]
        outcomes = await self._run(variant, [case for case in cases if self._can_be_scored(variant, case)])
        if variant is reference and not variant.position:
            _refuse_free_text(cases)
        self._count(variant, cases, outcomes)
        if variant.position < end:
            variant.limit = self._limit_of(variant)
        variant.stopped = variant.why_stop(self._plan.at_least, len(self._plan.usable))

    def _can_be_scored(self, variant: Variant, case: _Case) -> bool:
        return variant is self._reference or case.reference is None or case.reference.error is None

    def _count(self, variant: Variant, cases: Sequence[_Case], outcomes: dict[_Case, Outcome]) -> None:
        """Only up to the first that a limit has refused, or short cases would count more often than long ones."""
        for case in cases:
            if case in outcomes:
                variant.add(case.number, outcomes[case])
                if variant is self._reference:
                    case.reference = outcomes[case]
            elif self._can_be_scored(variant, case):
                return
            elif case.reference is not None and case.reference.score is None:
                variant.add(case.number, case.reference)
            variant.position += 1

    def _limit_of(self, variant: Variant) -> Stop | None:
        limit = self._windows[variant].limit
        if limit is None and self._reference is not None:
            return self._reference.limit
        return "unavailable" if isinstance(limit, ProviderError) else "limit"

    async def _run(self, variant: Variant, cases: Sequence[_Case]) -> dict[_Case, Outcome]:
        """A case that met a limit, or never started, has no outcome."""
        window, unstarted, outcomes = self._window_of(variant), deque(cases), {}
        while True:
            self._wakeup = Wakeup(self._root.run.tasks)
            while window.has_result:
                case, result = window.take()
                outcomes[case] = _outcome_of(result)
            if group := [unstarted.popleft() for _ in range(min(window.room, GROUP, len(unstarted)))]:
                names = [window.name_key(case.number) for case in group]
                await window.fetch(names)
                for name, case in zip(names, group, strict=True):
                    window.start(name, _try_case, (self, variant, case), case)
                await pass_turn(self._root.run)
            elif window.running:
                await self._wakeup.wait(self._root)
            else:
                return outcomes

    def _window_of(self, variant: Variant) -> Window:
        if variant not in self._windows:
            total = len(self._plan.usable) if self._plan.at_least is None else None
            self._windows[variant] = Window(self._root, variant.name, None, False, total, lambda: self._wakeup.set())
        return self._windows[variant]

    # One case

    async def try_case(self, item: Flow, variant: Variant, case: _Case) -> dict[str, Any]:
        plan, run = self._plan, item.run
        assert run.replay is not None
        assert item.item is not None
        flow = item.make_subflow("case", plan.workflow, plan.input_of(plan.cases[case.number]), None)
        scored = run.replay.latest_row(item.prefix + "score")
        others = (other for other in self._variants if other is not variant)
        lends = any(other.stopped is None for other in others)
        was_scored = scored is not None and scored.status == "completed"
        trial = Trial(flow, case.shared, self._varied, lends, was_scored)
        self._sharing.add(trial)
        run.local(InForce).add(flow, variant.overrides)
        item.admit(flow)
        result = await result_of(flow)
        if trial.lost_to or item.item.met_limit or result.status == "cancelled":
            raise _Unscored(trial.lost_to or result.error or "a limit was reached")
        if variant is self._reference and result.ok:
            case.answer = data_of(result.output)
            is_said = isinstance(case.answer, str) and folded(case.answer) in map(folded, trial.texts)
            case.is_free_text = is_said or has_prose(case.answer)
        measure = partial(self._measure, trial, case, result)
        if run.journal is None:
            measured = await measure(item)
        else:
            measured = await _as_step(item, measure, key=[plan.score_version, flow.shown, case.answer])
        error = result.error and result.error.replace(flow.prefix, "")  # so that like errors count together
        return {**measured, "error": error}

    async def _measure(self, trial: Trial, case: _Case, result: Result[Any], job: Job) -> dict[str, Any]:
        plan = self._plan
        try:
            if not result.ok:
                score = 0
            elif plan.score is None:
                score = is_same(data_of(result.output), case.answer)
            else:
                score = await call(job, plan.score, plan.cases[case.number], result.output)
            return {"score": _checked_score(score), "cost": trial.cost}
        except Exception as error:
            error.add_note(f"while scoring the output of {result.path!r}")
            raise


async def _as_step(item: Flow, measure: Callable[[Job], Awaitable[dict[str, Any]]], key: Any) -> dict[str, Any]:
    """So that a resume asks no judge twice, and knows what the jobs that it is served had cost."""

    async def score() -> Any:
        return await measure(step)

    step = Step(item, "score", score, (), key, once=False)
    item.admit(step)
    result = await result_of(step)
    if result.status == "cancelled":
        raise _Unscored(result.error)
    if (error := cause_of(result)) is not None:
        raise error
    return dict(result.unwrap())


async def _try_case(ctx: Context, which: tuple[Evaluator, Variant, _Case]) -> dict[str, Any]:
    evaluator, variant, case = which
    return await evaluator.try_case(flow_of(ctx), variant, case)


def _outcome_of(item: Result[Any]) -> Outcome:
    """The failure of a case's workflow is in its item's output. Any other is the user's error, or the store's."""
    cause = cause_of(item)
    if item.status == "cancelled" or isinstance(cause, _Unscored):
        return Outcome(None, error=item.error)
    if cause is not None:
        raise cause
    return Outcome(**item.unwrap())


def _checked_score(given: object) -> float:
    score = plain(given)
    if not isinstance(score, numbers.Real) or not 0 <= float(score) <= 1:
        raise UsageError(f"score must give a bool, or a number from 0 to 1; it gave {given!r:.100}.")
    return float(score)


def _refuse_free_text(pilot: Sequence[_Case]) -> None:
    if 2 * sum(case.is_free_text for case in pilot) >= len(pilot):
        raise UsageError(
            "the workflow gives free text, on which two variants would hardly ever agree. Give a score (on the command "
            "line, --expected), or have it return only labels, numbers and short values, from an output schema."
        )
