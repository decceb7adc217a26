"""What a job settles into."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar, cast

from subflows.core.errors import JobError

T_co = TypeVar("T_co", covariant=True)

Status = Literal["completed", "failed", "cancelled"]
ErrorKind = Literal["provider", "output", "budget", "timeout", "turns", "exception", "cancelled"]


@dataclass(frozen=True, slots=True)
class Usage:
    """Tokens, and their cost in US dollars. A model with no known price costs 0."""

    input_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0.0

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.input_tokens + other.input_tokens, self.output_tokens + other.output_tokens, self.cost + other.cost
        )


NO_USAGE = Usage()


class Tally:
    """A running sum of usage. Adding to it is far cheaper than making a `Usage`."""

    __slots__ = ("cost", "input_tokens", "output_tokens")

    def __init__(self, usage: Usage) -> None:
        self.input_tokens = usage.input_tokens
        self.output_tokens = usage.output_tokens
        self.cost = usage.cost

    def add(self, usage: Usage) -> None:
        self.input_tokens += usage.input_tokens
        self.output_tokens += usage.output_tokens
        self.cost += usage.cost

    def total(self) -> Usage:
        return Usage(self.input_tokens, self.output_tokens, self.cost)


@dataclass(frozen=True, slots=True)
class Result(Generic[T_co]):
    """How a job ended. A failure is a value: check `ok`, or call `unwrap()`."""

    name: str
    path: str
    status: Status
    output: T_co | None = None
    text: str | None = None
    error: str | None = None
    error_kind: ErrorKind | None = None
    id: str | None = None
    resumable: bool = False
    usage: Usage = NO_USAGE
    _cause: BaseException | None = field(default=None, repr=False, compare=False)

    @property
    def ok(self) -> bool:
        return self.status == "completed"

    def unwrap(self) -> T_co:
        """Return the output, or raise `JobError`."""
        if self.status == "completed":
            return cast(T_co, self.output)
        ending = "was cancelled" if self.status == "cancelled" else "failed"
        raise JobError(f"job {self.path!r} {ending}: {self.error}", self) from self._cause


def cause_of(result: Result[Any]) -> BaseException | None:
    """The exception behind a failure. A workflow meets it as the `__cause__` of a `JobError`."""
    return result._cause  # noqa: SLF001 - `Result` is exported, so a public member would be a promise to users
