"""Tokens, and what they cost."""

from __future__ import annotations

import operator
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from subflows.core.frozen import quick_maker


@dataclass(frozen=True, slots=True, eq=False)
class Usage:
    """Tokens, and their cost in US dollars."""

    input_tokens: int = 0
    """All that the model read, cached or not."""
    output_tokens: int = 0
    """All that the model wrote, with its reasoning."""
    cost: float = 0.0
    """US dollars. If `cost_known` is false, it leaves out the tokens of models with no known price."""
    cache_read_tokens: int = 0
    """The part of `input_tokens` that was read from the provider's cache."""
    cache_write_tokens: int = 0
    """The part of `input_tokens` that was written to the provider's cache."""
    reasoning_tokens: int = 0
    """The part of `output_tokens` that was reasoning."""

    cost_known: ClassVar[bool] = True
    """False if a model with no known price used some of the tokens. `cost` leaves those out."""

    def __add__(self, other: Usage) -> Usage:
        tally = Tally(self)
        tally.add(other)
        return tally.total()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Usage) and _numbers(self) == _numbers(other)

    def __hash__(self) -> int:
        return hash(_numbers(self))


class UnpricedUsage(Usage):
    __slots__ = ()
    cost_known = False


NO_USAGE = Usage()

make_usage = quick_maker(Usage)
_make_unpriced = quick_maker(UnpricedUsage)
_FIELDS = tuple(each.name for each in fields(Usage))
_PARTS = _FIELDS[3:]
_numbers = operator.attrgetter(*_FIELDS)


def unpriced(usage: Usage) -> Usage:
    return _make_unpriced(*_numbers(usage))


def usage_json(usage: Usage, *, short: bool = False) -> dict[str, Any]:
    """With `short`, the parts of the tokens are left out where they are 0."""
    shown = {"input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens, "cost": usage.cost}
    for name in _PARTS:
        if (count := getattr(usage, name)) or not short:
            shown[name] = count
    if not usage.cost_known:
        shown["cost_known"] = False
    return shown


class Tally:
    """A running sum of usage. Adding to it is far cheaper than making a `Usage`."""

    __slots__ = (*_FIELDS, "cost_known")

    def __init__(self, usage: Usage) -> None:
        self.input_tokens = usage.input_tokens
        self.output_tokens = usage.output_tokens
        self.cost = usage.cost
        self.cache_read_tokens = usage.cache_read_tokens
        self.cache_write_tokens = usage.cache_write_tokens
        self.reasoning_tokens = usage.reasoning_tokens
        self.cost_known = usage.cost_known

    def add(self, usage: Usage) -> None:
        self.input_tokens += usage.input_tokens
        self.output_tokens += usage.output_tokens
        self.cost += usage.cost
        self.cache_read_tokens += usage.cache_read_tokens
        self.cache_write_tokens += usage.cache_write_tokens
        self.reasoning_tokens += usage.reasoning_tokens
        self.cost_known &= usage.cost_known

    def total(self) -> Usage:
        kind = make_usage if self.cost_known else _make_unpriced
        return kind(*_numbers(self))
