"""The caps on a session, a run or a subflow."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields
from typing import Any, Self

from subflows.core.errors import UsageError, unknown

_FRACTIONAL = {"timeout", "tool_timeout", "cost_budget", "cancel_grace", "max_script_cpu"}
_MAY_BE_ZERO = {
    "token_budget",
    "cost_budget",
    "max_retries",
    "max_jobs",
    "max_script_jobs",
    "max_depth",
    "output_retries",
    "cancel_grace",
}


@dataclass(frozen=True, kw_only=True)
class Limits:
    """`None` is no limit. Given to a run or a subflow, only the fields that you set apply."""

    max_jobs: int | None = None
    """Agents in a run, those of its subflows included."""
    max_script_jobs: int | None = 32
    """Agents under each script."""
    max_concurrency: int | None = 16
    """Model requests in flight across a root session."""
    token_budget: int | None = None
    """Input and output tokens of a run and its resumes; on a child session, of all its runs together."""
    cost_budget: float | None = None
    """The same, in US dollars."""
    max_output_tokens: int | None = None
    """Tokens in one reply."""
    timeout: float | None = None
    """Seconds for a whole run or subflow."""
    max_depth: int | None = 8
    """Levels of subflows."""
    max_turns: int | None = 25
    """Model requests of one agent, repairs included."""
    output_retries: int | None = 2
    """Times that an invalid answer goes back to the model."""
    cancel_grace: float | None = 5
    """Seconds that a cancelled job waits for its thread before abandoning it."""
    max_retries: int | None = 8
    """Times that a request is sent again after a passing fault."""
    tool_timeout: float | None = None
    """Seconds for one call of a tool."""
    max_tool_output: int | None = 100_000
    """Characters of a tool's result that the model is shown."""
    max_script_cpu: float | None = 5
    """Seconds of a script's own CPU time. Waiting for jobs is free."""
    max_script_memory: int | None = 256 * 2**20
    """Bytes of a script's memory."""
    max_script_source: int | None = 100_000
    """Characters of a script's source."""
    max_script_nesting: int | None = 100
    """Levels of nesting in a script's source, and in the values that it hands over."""
    max_script_logs: int | None = 1_000_000
    """Characters that a script logs and prints, in all."""
    max_script_result: int | None = 1_000_000
    """Characters of a script's result, as JSON."""

    def __new__(cls, **given: Any) -> Self:
        # A field set to its default still overrides, so the values alone don't say which were set.
        for name in given.keys() - cls.__dataclass_fields__.keys():
            raise unknown("limit", name, cls.__dataclass_fields__)
        self = super().__new__(cls)
        self.__dict__["_given"] = frozenset(given)
        return self

    def __post_init__(self) -> None:
        for name, value in given(self).items():
            check_number(name, value, whole=name not in _FRACTIONAL, zero=name in _MAY_BE_ZERO)


def check_number(name: str, value: object, *, whole: bool = False, zero: bool = False) -> None:
    if value is None:
        return
    if isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value):
        fits = value > 0 or (zero and value == 0)
        if fits and (isinstance(value, int) or not whole):
            return
    wanted = f"{'a whole number' if whole else 'a number'} {'of 0 or more' if zero else 'above 0'}"
    raise UsageError(f"{name} must be {wanted}, or None for no limit; got {value!r}.")


def given(limits: Limits | None) -> dict[str, Any]:
    """The fields that were set by hand."""
    if limits is None:
        return {}
    if not isinstance(limits, Limits):
        raise UsageError(f"limits must be a subflows.Limits, such as Limits(max_jobs=10); got {limits!r}.")
    return {field.name: getattr(limits, field.name) for field in fields(limits) if field.name in vars(limits)["_given"]}


def override(base: Limits, limits: Limits | None) -> Limits:
    """A run's or child session's limits. Its slots are its parent's, so concurrency can only narrow."""
    changes = given(limits)
    if "max_concurrency" in changes:
        changes["max_concurrency"] = _tighter(base.max_concurrency, changes["max_concurrency"])
    return Limits(**given(base) | changes) if changes else base


def narrow(base: Limits, limits: Limits | None) -> Limits:
    """A subflow's limits."""
    changes: dict[str, Any] = {name: _tighter(getattr(base, name), value) for name, value in given(limits).items()}
    return Limits(**given(base) | changes) if changes else base


def _tighter(a: float | None, b: float | None) -> float | None:
    return b if a is None else a if b is None else min(a, b)
