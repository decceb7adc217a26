"""The seam between an agent and a model: one request in, one streamed reply out."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, TypeVar, cast

from subflows.core.results import Citation
from subflows.core.usage import Usage
from subflows.models.pricing.billing import Billing
from subflows.models.pricing.prices import Price
from subflows.models.profiles.cache_marks import CachePlan
from subflows.models.rate_headers import StatedLimits
from subflows.models.receipts import Receipt
from subflows.models.search import WebSearch

Message = dict[str, Any]
"""A `user`, `assistant` or `tool` message in OpenAI's chat format."""

JsonSchema = dict[str, Any] | bool

PAUSED = "paused"
"""On an assistant message: the provider stopped there, in mid-turn."""

EMIT_RESULT = "emit_result"
"""The tool through which a model with no JSON Schema mode answers. Its arguments are the answer."""


class Closable(Protocol):
    async def aclose(self) -> None: ...


C = TypeVar("C", bound=Closable)


class Resources:
    """What models keep open between requests. A root session has one, and closes it when it ends.

    Connections belong here, not on the model, so that one model object can serve many sessions and event loops.
    """

    def __init__(self) -> None:
        self._open: dict[Callable[[], Closable], Closable] = {}

    def get(self, factory: Callable[[], C]) -> C:
        """The session's one `factory()`, made on first use."""
        if factory not in self._open:
            self._open[factory] = factory()
        return cast(C, self._open[factory])

    async def aclose(self) -> None:
        while self._open:
            _, resource = self._open.popitem()
            try:
                await resource.aclose()
            except Exception:
                logging.getLogger("subflows").exception("could not close %s", type(resource).__name__)


class Listener(Protocol):
    def on_limits(self, limits: StatedLimits, *, is_accepted: bool) -> None:
        """The response's headers have stated these."""

    def on_output(self, *, is_content: bool) -> None:
        """Its first event has come, or the first with any of the reply in it."""


def discard(kind: str, text: str) -> None:
    pass


class ToolEvents:
    """Where a profile's runner reports its own tool calls, from any thread. For a model, it does nothing."""

    def started(self, id: str, tool: str, arguments: object = "{}") -> None:
        """`arguments` is JSON text, or a value that JSON can hold."""

    def ended(self, id: str, error: str | None = None) -> None:
        pass


_NO_EVENTS = ToolEvents()


class Withheld(NamedTuple):
    tools: Sequence[Mapping[str, Any]]
    web_search: WebSearch | None


@dataclass(slots=True)
class Request:
    """One turn of an agent. Treat it as read-only: requests share their messages, tools and schema."""

    name: str
    """The job's name."""
    path: str
    """The job's path."""
    prompt: str
    """The job's prompt, on every turn."""
    messages: Sequence[Message]
    """The conversation so far, without the system prompt."""
    system: str | None = None
    """The system prompt."""
    model: str | None = None
    """The model name that the call or its profile gave, if any."""
    reasoning: str | None = None
    """The reasoning effort."""
    output_schema: JsonSchema | None = None
    """The JSON Schema that the answer must fit, if any."""
    tools: Sequence[Mapping[str, Any]] = ()
    """Definitions in OpenAI's tool format."""
    max_output_tokens: int | None = None
    """The most that the reply may have. Budgets rely on it, so keep to it."""
    stream: Callable[[Literal["text", "reasoning"], str], None] = field(default=discard, repr=False, compare=False)
    """Takes each piece of the reply as it arrives. Call it on the event loop that called `complete`."""
    resources: Resources = field(default_factory=Resources, repr=False, compare=False)
    """Where our own model classes keep their connections, which the session closes."""
    sampling: Mapping[str, Any] | None = None
    """The agent's own `temperature`, `top_p`, `top_k`, `seed` and `stop`. They go before the model's options."""
    cache: CachePlan | None = field(default=None, repr=False, compare=False)
    """For our own model classes: what to mark for the provider's prompt cache."""
    workspace: Path | None = None
    """The session's workspace, if it has one. In a subflow with a worktree, it is the copy."""
    deps: Any = field(default=None, repr=False, compare=False)
    """For a profile's runner: what the host passed as `deps`."""
    web_search: WebSearch | None = None
    """The search that the provider is to offer its model, beside `tools`."""
    receipt: Receipt | None = field(default=None, repr=False, compare=False)
    """Internal: where to leave what is known of a reply that does not end."""
    listener: Listener | None = field(default=None, repr=False, compare=False)
    """Internal: whom to tell what the response shows of its server."""
    withheld: Withheld | None = field(default=None, repr=False, compare=False)
    """Internal: the tools that the agent had until this request, its last."""
    tool_events: ToolEvents = field(default=_NO_EVENTS, repr=False, compare=False)
    """For a profile's runner: `started(id, tool, arguments)` and `ended(id, error=None)` report its tool calls."""

    def as_defined(self) -> Request:
        """Internal: with the `withheld` tools, for a provider that can define and yet forbid them."""
        if self.withheld is None:
            return self
        return replace(self, tools=self.withheld.tools, web_search=self.withheld.web_search)


@dataclass(slots=True)
class ToolCall:
    """A model's call of a tool, in a `Reply`."""

    name: str
    """The tool's name."""
    arguments: str
    """JSON text, as the model wrote it."""
    id: str = ""
    """The agent loop fills in an id that is missing or repeated."""


@dataclass(slots=True)
class ProviderCall:
    """A use of a tool that the provider ran itself, such as a web search."""

    name: str
    """The tool's name. Every provider's search is `web_search`."""
    arguments: str = "{}"
    """JSON text, such as the query."""
    error: str | None = None
    """Why it failed, if the provider says that it did."""


@dataclass(slots=True)
class Reply:
    """A model's whole reply. A structured answer is JSON in `text`, or a call to `emit_result`."""

    text: str = ""
    """What the model wrote."""
    tool_calls: Sequence[ToolCall] = ()
    """The tools that it called."""
    usage: Usage | None = None
    """`None` when the provider reported none."""
    finish: Literal["stop", "length", "refusal", "empty", "paused"] = "stop"
    """Why it stopped. `"empty"` means that it only reasoned or commented, and gave neither an answer nor a call.
    `"paused"` means that the provider stopped in mid-turn, and goes on when a request ends with this reply."""
    extra: Mapping[str, Any] | None = None
    """JSON fields that the provider wants back on this assistant message in later turns, such as reasoning blocks."""
    saved: float = 0.0
    """The dollars by which a batch made it cheaper."""
    citations: Sequence[Citation] = ()
    """The sources that its text cites."""
    provider_calls: Sequence[ProviderCall] = ()
    """The tools that the provider ran for it. They are never among `tool_calls`."""
    cached_for_an_hour: int = field(default=0, repr=False, compare=False)
    """Internal: the part of the cache writes that was dearer for its longer life."""


@dataclass(frozen=True, slots=True)
class ModelInfo:
    """What budgets, attachments and compaction need to know of a model."""

    price: tuple[float, float] | None = None
    """The most that an input token and an output token can cost, in US dollars."""
    max_output_tokens: int | None = None
    context_tokens: int | None = None
    images: bool = False
    pdfs: bool = False
    usual_price: Price | None = None
    """What a token of an ordinary request costs, if that is less than `price`."""
    billing: Billing = field(default_factory=Billing)
    web_search: bool = False
    """Its requests may have a `web_search`."""


class Model(Protocol):
    """Any object that answers a `Request` is a model. It needs only `complete`, and may have these attributes too.

    Attributes:
        name: What records show, and what `model=` finds it by. Stored results are served only under the same name.
        price: US dollars for an input token and an output token. `cost_budget` and the forecast need it.
        requests_per_minute: A pace that the session keeps to.
        tokens_per_minute: The same, in tokens.
        fallbacks: Models, or their names, to turn to when this one keeps failing.
        web_search: `True` if it runs a request's `web_search`. It then puts the fees in its replies' cost.
    """

    async def complete(self, request: Request) -> Reply:
        """Send `request` once. Raising fails the job, unless a `ProviderError` says to retry.

        Being cancelled must stop the call.
        """
        ...
