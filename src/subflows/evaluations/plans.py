"""What is to be evaluated: the arguments of `evaluate`, checked."""

from __future__ import annotations

import hashlib
import inspect
import json
import numbers
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from subflows.agents.overrides import GivenOverrides, checked_overrides
from subflows.core.errors import UsageError
from subflows.core.fingerprints import digest, digest_value
from subflows.core.jobs.functions import Workflow, arguments_for, name_of
from subflows.core.tables.reading import read_items
from subflows.core.values import as_text, unbound
from subflows.store.rows import Definition
from subflows.workflows.definitions import stored_overrides

FORMAT = {"evaluation": 1}
"""In the input of an evaluation's run, and in its result."""

_EXAMPLE = '{"as it is": {}, "small": {"*": {"model": "anthropic/claude-haiku-5-5"}}}'


def _own_copy(case: Any) -> Any:
    return dict(case) if type(case) is dict else case


@dataclass(frozen=True)
class Plan:
    name: str
    workflow: Workflow
    cases: Sequence[Any]
    usable: Sequence[int]
    """The positions of the cases that may run."""
    variants: Mapping[str, GivenOverrides]
    score: Callable[[Any, Any], Any] | None
    at_least: float | None
    input_of: Callable[[Any], Any] = _own_copy
    """What the workflow sees of a case."""
    command: Mapping[str, Any] | None = None
    """What the command line needs for a resume."""

    @staticmethod
    def checked(workflow: Workflow, cases: Any, variants: object, score: Any, at_least: Any) -> Plan:
        arguments_for(workflow, ...)
        if score is not None and not callable(score):
            raise UsageError(f"score must be a function of a case and its output; got {type(score).__name__}.")
        checked, bar = _checked_variants(variants), checked_bar(at_least)
        if score is None and len(checked) == 1:
            raise UsageError("one variant has no other to agree with. Give a score, or a second variant.")
        listed = _listed(cases)
        return Plan(name_of(workflow), workflow, listed, range(len(listed)), checked, score, bar)

    @cached_property
    def order(self) -> Sequence[int]:
        """The cases' positions, shuffled in the same way by every process and every version of Python."""
        return array("L", sorted(self.usable, key=lambda case: hashlib.sha256(b"%d" % case).digest()))

    @cached_property
    def score_version(self) -> str:
        """A resume scores the cases again if this has changed."""
        function: Any = unbound(self.score)
        try:
            return digest(inspect.getsource(function))
        except (OSError, TypeError):
            return name_of(function)

    def as_json(self, *, is_stored: bool) -> dict[str, Any]:
        """The run's input. A resume must give the same."""
        variants = [[name, stored_overrides(overrides)] for name, overrides in self.variants.items()]
        cases = [len(self.cases), _digest_all(self.cases) if is_stored else None]
        described: dict[str, Any] = {**FORMAT, "cases": cases, "variants": variants, "at_least": self.at_least}
        if self.command is not None:
            described["command"] = self.command
        return dict(json.loads(json.dumps(described)))


def described_in(stored: Definition) -> dict[str, Any] | None:
    """What `as_json` gave, if this run is an evaluation."""
    return json.loads(stored.input) if stored.is_evaluation else None


def _digest_all(cases: Iterable[Any]) -> str:
    whole = hashlib.sha256()
    for case in cases:
        try:
            whole.update(digest_value([case]).encode())
        except ValueError:  # its agents' requests still tell
            whole.update(digest(as_text(case)).encode())
    return whole.hexdigest()[:32]


def _listed(cases: Any) -> Sequence[Any]:
    read = read_items("evaluate", cases)
    if not isinstance(read, Iterable):
        raise UsageError(f"evaluate needs a workflow, and then a list or a table of cases; got {type(cases).__name__}.")
    listed = read if isinstance(read, range | tuple) else list(read)
    if not listed:
        raise UsageError("evaluate was given no cases.")
    return listed


def _checked_variants(variants: object) -> dict[str, dict[str, dict[str, Any]]]:
    if not isinstance(variants, Mapping) or not variants:
        raise UsageError(f"variants maps names to overrides, such as {_EXAMPLE}; got {variants!r:.100}.")
    checked = {}
    for name, overrides in variants.items():
        if not isinstance(name, str) or not name.strip():
            raise UsageError(f"a variant's name must be a non-empty string; got {name!r:.100}.")
        try:
            checked[name] = checked_overrides({} if overrides is None else overrides)
        except UsageError as error:
            raise UsageError(f"in the variant {name!r}, {error}") from None
    return checked


def checked_bar(at_least: Any) -> float | None:
    if at_least is None:
        return None
    if not isinstance(at_least, numbers.Real) or not 0 < float(at_least) < 1:
        raise UsageError(
            f"at_least is a score above 0 and below 1, such as 0.9 (no cases can prove 1); got {at_least!r:.100}."
        )
    return float(at_least)
