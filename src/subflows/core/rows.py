"""A job as it is kept, in a store or for a later run in memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from subflows.core.kinds import JobKind
from subflows.core.results import ErrorKind
from subflows.core.usage import NO_USAGE, Usage


@dataclass(frozen=True, slots=True)
class BatchIntent:
    """A provider's batch, from before it is submitted."""

    token: str
    """Random. Every request's id begins with it."""
    model: str
    size: int
    at: float
    id: str | None = None
    """The provider's, once it is known. Without one, the batch may or may not exist."""
    refusals: int = 0
    """How often a person has declined to send it again, when it could not be collected."""

    def request_id(self, index: int) -> str:
        return f"{self.token}-{index}"


@dataclass(frozen=True, slots=True)
class BatchClaim:
    """An agent's next request is in this batch, and must not be sent again unless it is known not to have run."""

    intent: BatchIntent
    index: int
    is_summary: bool
    """It asks for a summary of the conversation, and not for the next turn."""
    cap: int | None
    """On its output tokens."""
    reserved: tuple[int, float]
    """The tokens and dollars that it holds of each budget."""
    tries: int
    budgets: tuple[str, ...] = ()
    """The names of the `Budget`s among those."""


@dataclass(frozen=True, slots=True)
class TreeState:
    """A worktree, as all that is needed to make it again in a checkout that has `commit`."""

    commit: str | None
    uncommitted: str
    """The patch from that commit, in `layout`, to the worktree's base."""
    tree: str
    """git's id of its files as they are now."""
    patch: str = ""
    """From its base to now."""
    diff: str = ""
    """The same, as seen from the workspace, which may be a folder within the checkout."""
    layout: str = ""
    """How the checkout differed from the commit with no edit, packed."""
    bases: str = ""
    """The changed files that are in no commit, as they were before, packed. A merge needs them."""
    base: str = ""
    """git's id of the tree that it began with. 0.1.0 stored none, nor which job made which change."""


class GivenAnswer(NamedTuple):
    json: str
    reason: str | None = None
    """Why a person said no."""


Answers = dict[tuple[str, str], GivenAnswer]
"""By their questions' paths and fingerprints."""


@dataclass(slots=True)
class JobRow:
    """A job as it is kept. Of the rows with one path and fingerprint, the latest counts."""

    path: str
    fingerprint: str
    attempt: int
    """Which attempt of the run last started it, from 1. To a replay, another run's rows have 0."""
    position: int
    kind: JobKind
    status: str
    name: str
    created_at: float
    started_at: float | None
    ended_at: float | None
    usage: Usage = NO_USAGE
    output: str | None = None
    """As text: compact JSON when it is structured."""
    error: str | None = None
    error_kind: ErrorKind | None = None
    rank: int = 0
    """Its place in the order of settling, from 1. It is 0 for a job that has never completed."""
    reused: bool = False
    reason: str | None = None
    item: str | None = None
    """The path of the innermost item of a map that it is, or lies under. A store reads an item's rows together."""
    id: int | None = None
    """Set by a store that reads it: where its result and its conversation are."""
    artifacts: tuple[dict[str, Any], ...] = ()
    """The references of those that its function or its tools kept."""

    # An agent
    messages: list[dict[str, Any]] | None = None
    """A store reads a completed agent's for a replay only if it `has_effects` or a `footprint`."""
    text: str | None = None
    """The model's last words."""
    has_effects: bool = False
    """Its tool calls act on its workflow, which repeats them when it is served."""
    system: str | None = None
    model: str | None = None
    """The name that the call or its profile gave. `None` stands for the session's model."""
    reasoning: str | None = None
    private_model: str | None = None
    """Set if a name alone does not lead to the model that held the conversation: its name, or "" if it has none."""
    is_runner: bool = False
    retrying: bool = False
    cuts: tuple[str, ...] = ()
    """What the model was not shown of its attachments, each as `name: note`."""
    claim: BatchClaim | None = None
    footprint: str | None = None
    """What it has seen and changed of the files, or for a patch what it is about to change, as JSON."""
    is_from_first_release: bool = False
    """Its fingerprint has the tools as that release described them."""
    letters: tuple[int, ...] = ()
    """The numbers of the messages that were sent to it, and are in its conversation."""
    takes_messages: bool = False
    is_by_model: bool = False
    """As `Flow.holds_model_code`, of its flow. These two are kept only while it is unsettled."""

    # A subflow
    tree: TreeState | None = None
    charged: tuple[int, float] | None = None
    """The tokens and dollars that count as spent if the process dies now, if it has a budget of its own."""

    # A step or a tool
    returns_text: bool = False
    """`output` is the value itself, and not JSON."""
    arguments: str | None = None
    """As JSON, which may be cut short. This and `traceback` are kept only for one that failed."""
    traceback: str | None = None

    # A question
    question: str | None = None
    schema: dict[str, Any] | bool | None = None
    checks_formats: bool = False
    """Its schema was given as a JSON Schema, and not as a type."""
    untrusted_schema: bool = False
    amount: float | None = None
    """The dollars that a question about cost has shown."""
    refused: tuple[str, str] | None = None
    """The last answer that the run's own validators refused, as JSON, and why."""
    newly_asked: bool = False
    """Writing this row deletes any answer that was stored before. The flag itself is not stored."""

    # A timer
    deadline: float | None = None


INVALID = "stored output no longer valid"
EACH_RUN = "once=False"
FORCED = "forced by rerun"
