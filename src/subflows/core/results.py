"""What a job settles into."""

from __future__ import annotations

import operator
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, TypeVar, cast

from subflows.core.errors import JobError

T_co = TypeVar("T_co", covariant=True)

Status = Literal["completed", "failed", "cancelled"]
ErrorKind = Literal["provider", "output", "budget", "timeout", "turns", "input", "exception", "cancelled"]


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

_FIELDS = tuple(each.name for each in fields(Usage))
_PARTS = _FIELDS[3:]
_numbers = operator.attrgetter(*_FIELDS)


def unpriced(usage: Usage) -> Usage:
    return UnpricedUsage(*_numbers(usage))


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
        kind = Usage if self.cost_known else UnpricedUsage
        return kind(*_numbers(self))


@dataclass(frozen=True, slots=True)
class Result(Generic[T_co]):
    """How a job ended. A failure is a value: check `ok`, or call `unwrap()`."""

    name: str
    """The name that the job was given."""
    path: str
    """Its name, after those of the subflows above it, with `/` between them."""
    status: Status
    """`"completed"`, `"failed"` or `"cancelled"`."""
    output: T_co | None = None
    """The job's value. `None` unless it completed."""
    text: str | None = None
    """The model's last text, even if the job failed."""
    error: str | None = None
    """Why it did not complete."""
    error_kind: ErrorKind | None = None
    """`provider`, `output`, `budget`, `timeout`, `turns`, `input`, `exception` or `cancelled`."""
    id: str | None = None
    """An agent's conversation, as `resume=` takes it."""
    resumable: bool = False
    """Whether `resume=` will accept `id`."""
    usage: Usage = NO_USAGE
    """What the job spent. One that was served from the store spent nothing."""
    _cause: BaseException | None = field(default=None, repr=False, compare=False)
    diff: str | None = field(default=None, kw_only=True)
    """What a subflow changed in its worktree, as a patch. `None` for any other job."""

    @property
    def ok(self) -> bool:
        """Whether the job completed."""
        return self.status == "completed"

    def unwrap(self) -> T_co:
        """Return the output, or raise `JobError`."""
        if self.status == "completed":
            return cast(T_co, self.output)
        ending = "was cancelled" if self.status == "cancelled" else "failed"
        raise JobError(f"job {self.path!r} {ending}: {self.error}", self) from self._cause


if TYPE_CHECKING:
    # To a type checker, users' `Result` is this union, so that `if result.ok` narrows `result.output`.
    MYPY = False

    class _Completed(Result[T_co]):
        ok: Literal[True]
        status: Literal["completed"]
        output: T_co

    class _Unsuccessful(Result[T_co]):
        ok: Literal[False]
        status: Literal["failed", "cancelled"]
        error: str
        if MYPY:
            output: None
        else:  # pyright narrows by `status` and not by `ok`, so there an output that is not checked is let through
            output: Any

    Settled = _Completed[T_co] | _Unsuccessful[T_co]
else:
    Settled = Result


def cause_of(result: Result[Any]) -> BaseException | None:
    """The exception behind a failure. A workflow meets it as the `__cause__` of a `JobError`."""
    return result._cause  # noqa: SLF001 - `Result` is exported, so a public member would be a promise to users
