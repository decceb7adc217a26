"""Every hosted provider, and Ollama, through litellm."""

from __future__ import annotations

import copy
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any
from urllib.parse import urlsplit

from subflows.core.errors import ProviderError, SetupError, error_text
from subflows.core.fingerprints import digest
from subflows.core.usage import UnpricedUsage, Usage
from subflows.models.pricing.billing import REGIONAL, SHORT_PROMPT, Billing, asks_for_long_cache, is_regional
from subflows.models.pricing.prices import Price
from subflows.models.profiles.cache_marks import CacheRules, claude_rules, mark_for_litellm
from subflows.models.protocol import ModelInfo, Reply, Request, Resources
from subflows.models.providers.chat.stream import Counts, Piece
from subflows.models.providers.litellm.runtime import Runtime, listener
from subflows.models.providers.litellm.stream import ImageDropped, LiteLLMStream
from subflows.models.providers.remote import CAPS, SHAPING, RemoteModel, Watch, lowest_cap
from subflows.models.wire import endings, quirks, requests
from subflows.models.wire.dialects import Dialect, form
from subflows.models.wire.failures import Failures, worth_another_try
from subflows.models.wire.streams import ReplyTooLarge, StreamError

_OLLAMA = "ollama_chat"
_PLACEHOLDER_TOOL = {"name": "unused", "description": "Never call this.", "parameters": {"type": "object"}}
_LEAST_THINKING = 1024
_A_DAY = 86_400
_TAKE_CACHE_MARKS = ("anthropic", "azure_ai", "bedrock", "openrouter", "vertex_ai")
_BEGUN: Piece = ("text", "")


class LiteLLM(RemoteModel):
    """A model by its litellm name, such as `"anthropic/claude-sonnet-5-5"` or `"ollama/llama3.2"`.

    Args:
        name: The provider and the model, with a slash between them.
        price: US dollars per input token and per output token, in place of litellm's table.
        requests_per_minute: A pace that a session keeps to, as is `tokens_per_minute`.
        fallbacks: Models, or their names, to turn to when this one keeps failing.
        stall_timeout: Seconds of silence after which a call counts as broken.
        prompt_cache: Whether to ask the provider to cache what requests share, where it is known to take that.
        **options: For `litellm.acompletion`: `api_key`, `api_base`, `temperature` and so on. For a model that litellm
            doesn't know, `model_info={"supports_response_schema": True}` turns on JSON Schema mode.
    """

    _route: _Route | None = None

    @property
    def own_server(self) -> bool:
        return bool(self._options.get("api_base") or self._options.get("base_url"))

    @property
    def quota_id(self) -> str:
        """Any option that does not shape the answer may pick the address or the account."""
        routing = {name: value for name, value in self._options.items() if name not in SHAPING and name not in CAPS}
        return digest(repr((self.name, sorted(routing.items()))))

    def _cache_rules(self) -> CacheRules | None:
        prefix = "anthropic" if self.name.startswith("claude") else self.name.partition("/")[0]
        provider = self._options.get("custom_llm_provider") or prefix
        model = self._options.get("base_model") or self.name
        return claude_rules(model) if provider in _TAKE_CACHE_MARKS and "claude" in model else None

    async def info(self, resources: Resources) -> ModelInfo:
        if self._route is not None:
            return self._route.facts
        runtime = resources.get(Runtime)

        async def look_up(send: object) -> ModelInfo:
            return self._find_route(await runtime.litellm()).facts

        return await runtime.run(look_up, lambda piece: None)

    async def complete(self, request: Request) -> Reply:
        runtime = request.resources.get(Runtime)

        async def call(send: Callable[[Piece], None]) -> Reply:
            return await self._call(await runtime.litellm(), request, send)

        def receive(piece: Piece) -> None:
            if request.cache is not None and piece == _BEGUN:
                request.cache.on_begun()
            else:
                request.stream(*piece)

        return await runtime.run(call, receive)

    def _find_route(self, litellm: Any) -> _Route:
        self._route = self._route or _route(litellm, self.name, self._options, self.price)
        return self._route

    async def _call(self, litellm: Any, request: Request, send: Callable[[Piece], None]) -> Reply:
        route = self._find_route(litellm)
        if not route.has_key:
            _require_key(litellm, route.provider, f"{route.provider}/{route.model}")
        exchange = route.exchange(request, self.name)
        watch = Watch(self.stall_timeout)
        stream = LiteLLMStream(request, exchange.tool_names, lambda kind, text: send((kind, text)), watch)
        chunks = None
        listener.set(stream)
        try:
            async with watch:
                chunks = await litellm.acompletion(**route.arguments(litellm, request, exchange))
                if request.cache is not None:
                    send(_BEGUN)
                reply = await stream.read(litellm, chunks)
        except Exception as error:
            failure = _explain(stream.failure or error, route, streaming=chunks is not None, began=stream.began)
        else:
            reply.usage = route.usage(litellm, stream, self.given_price)
            is_ollama = route.provider == _OLLAMA
            endings.check_prompt_was_read(request, reply.usage, self.name, is_ollama=is_ollama)
            endings.recover_answer(reply, request, stream.reasoning)
            return exchange.restore(reply)
        finally:
            listener.set(None)
            for response in stream.responses:
                await response.aclose()
            if hasattr(chunks, "aclose"):
                await chunks.aclose()  # type: ignore[union-attr]
        # Out here a failure has no `__context__`, whose text may quote a key.
        if stream.responses and (
            adapted := quirks.adapted(route.server, failure, sent_schema=exchange.mode == "native")
        ):
            self._route = replace(route, server=adapted)
            raise worth_another_try(failure)
        failure.usage = route.usage(litellm, stream, self.given_price)
        raise failure


@dataclass(frozen=True, slots=True, repr=False)
class _Route:
    """Who serves a model, and what it can do."""

    provider: str
    model: str
    options: Mapping[str, Any]
    info: Mapping[str, Any]
    """The model's row in litellm's table; empty for a model that it doesn't know."""
    facts: ModelInfo
    takes_tools: bool
    has_key: bool
    server: quirks.Server
    family: quirks.Family

    @property
    def is_listed(self) -> bool:
        """Whether it is in litellm's own table. Giving a price adds a row too, but one that knows of no abilities."""
        return "supports_function_calling" in self.info and "litellm_provider" in self.info

    def exchange(self, request: Request, name: str) -> requests.Exchange:
        dialect = self._dialect()
        mode: requests.Mode = "tool" if self.takes_tools or request.tools else "instruction"
        if self._takes_schema(request, dialect):
            mode = "native"
        tool_dialect = "plain" if dialect == "claude" else dialect
        binds = self.family.binds_thinking
        return requests.Exchange(request, name, mode, dialect, tool_dialect, server=self.server, binds_thinking=binds)

    def usage(self, litellm: Any, stream: LiteLLMStream, given: Price | None) -> Usage | None:
        if (counts := stream.counts) is None:
            return None
        cache_read = min(counts.cache_read, counts.input)
        cache_write = min(counts.cache_write, counts.input - cache_read)
        cost = counts.cost
        if given is not None:
            cost = given.cost(counts.input, counts.output, cache_read, cache_write)
        elif cost is None:
            cost = self._listed_cost(litellm, counts, getattr(stream.usage, "cost", None))
        kind = UnpricedUsage if cost is None else Usage
        return kind(
            counts.input, counts.output, cost or 0.0, cache_read, cache_write, min(counts.reasoning, counts.output)
        )

    def _listed_cost(self, litellm: Any, counts: Counts, computed: object) -> float | None:
        """`computed` is the cost that litellm put on its last chunk, as its newer versions do."""
        if isinstance(computed, float) and computed > 0 and not self.family.always_searches:
            return computed
        if self.facts.price is None:
            return None
        cost = counts.input * self.facts.price[0] + counts.output * self.facts.price[1]
        if cost and "input_cost_per_token" not in self.options:
            usage = litellm.Usage(
                counts.input,
                counts.output,
                counts.input + counts.output,
                prompt_tokens_details={"cached_tokens": counts.cache_read, "cache_creation_tokens": counts.cache_write},
            )
            listed_as = self.options.get("base_model") or f"{self.provider}/{self.model}"
            tier = self.options.get("service_tier")
            with suppress(Exception):  # it raises a bare one for a model that it has no row for
                parts = litellm.cost_per_token(
                    listed_as, counts.input, counts.output, usage_object=usage, service_tier=tier
                )
                cost = sum(parts) or cost
        if self.family.always_searches:
            size = (self.options.get("web_search_options") or {}).get("search_context_size", "medium")
            cost += self.info.get("search_context_cost_per_query", {}).get(f"search_context_size_{size}", 0)
        return cost

    def _dialect(self) -> Dialect:
        if self.family.dialect is not None:
            return self.family.dialect
        return "openai" if self.info.get("litellm_provider") in ("openai", "azure") and self.is_listed else "plain"

    def _takes_schema(self, request: Request, dialect: Dialect) -> bool:
        if request.output_schema is None or not self.server.takes_schema:
            return False
        if not self.info.get("supports_response_schema", self.provider == _OLLAMA):
            return False
        if dialect == "claude":
            native = self.info.get("supports_native_structured_output")
            return bool(native) and form(request.output_schema, dialect).strict
        # Most servers hold the whole reply to the schema, which rules out calling a tool first.
        return not request.tools or dialect == "openai"

    def arguments(self, litellm: Any, request: Request, exchange: requests.Exchange) -> dict[str, Any]:
        unseen = self.provider == _OLLAMA or not self.is_listed
        arguments = {
            "max_retries": 0,
            "num_retries": 0,
            "timeout": _A_DAY,  # `stall_timeout` decides
            "stream_options": {"include_usage": True},
            **self.options,
            # litellm edits messages and schemas in place, and requests share them.
            **copy.deepcopy(exchange.body(show_schema=unseen)),
            "stream": True,
        }
        extra_body = dict(arguments.get("extra_body") or {})
        for name, value in (request.sampling or {}).items():
            (extra_body if name in extra_body else arguments)[name] = value
        if self.provider == _OLLAMA:  # or it cuts a long prompt, and answers what is left
            extra_body = {"truncate": False, "shift": False, **extra_body}
        if "top_k" in arguments and self.provider in ("openai", "azure"):
            extra_body["top_k"] = arguments.pop("top_k")
        if extra_body:
            arguments["extra_body"] = extra_body
        if request.reasoning is not None:
            arguments["reasoning_effort"] = request.reasoning
        if request.max_output_tokens is not None:
            cap = lowest_cap(arguments, request.max_output_tokens, self.facts.max_output_tokens)
            arguments.pop("max_tokens", None)
            arguments["max_completion_tokens" if "max_completion_tokens" in arguments else "max_tokens"] = cap
        if self.family.has_thinking_budget:
            self._fit_thinking(litellm, arguments, capped=request.max_output_tokens is not None)
        thinks = "reasoning_effort" in arguments or "thinking" in arguments
        can_be_forced = self.info.get("supports_tool_choice") and self.info.get("supports_forced_tool_use", True)
        if exchange.mode == "tool" and "tools" in arguments and not request.tools and can_be_forced and not thinks:
            arguments.setdefault("tool_choice", "required")
        if "tools" not in arguments:
            arguments.pop("tool_choice", None)
            arguments.pop("parallel_tool_calls", None)
        elif self.provider in ("gemini", "vertex_ai") and self.family.dialect == "gemini":
            _declare_in_json_schema(arguments)
        if self.provider == "bedrock" and any(message.get("tool_calls") for message in request.messages):
            # Past calls need some tool to be defined. litellm adds one by itself only for Anthropic's own API.
            arguments.setdefault("tools", [{"type": "function", "function": copy.deepcopy(_PLACEHOLDER_TOOL)}])
        if request.cache is not None:
            mark_for_litellm(arguments, request.cache)
        return arguments

    def _fit_thinking(self, litellm: Any, arguments: dict[str, Any], *, capped: bool) -> None:
        """Claude's thinking budget must be under the output cap and at least 1,024, and can't begin in mid-turn."""
        thinking = arguments.get("thinking")
        if isinstance(effort := arguments.get("reasoning_effort"), str):
            mapped = litellm.get_optional_params(
                model=self.model, custom_llm_provider=self.provider, reasoning_effort=effort, drop_params=True
            )
            thinking = mapped.get("thinking")
        if not thinking or not (wanted := thinking.get("budget_tokens")):
            return
        budget = wanted
        if capped and (cap := lowest_cap(arguments)):
            budget = min(wanted, max(_LEAST_THINKING, cap * 3 // 4)) if cap > _LEAST_THINKING else 0
        turn = [*takewhile(lambda message: message["role"] != "user", reversed(arguments["messages"]))]
        if turn and not turn[-1].get("thinking_blocks"):
            budget = 0
        if budget == wanted:
            return
        arguments.pop("reasoning_effort", None)
        arguments["thinking"] = {**thinking, "budget_tokens": budget}
        if not budget:
            del arguments["thinking"]
            for message in arguments["messages"]:
                message.pop("thinking_blocks", None)


def _declare_in_json_schema(arguments: dict[str, Any]) -> None:
    """litellm would squeeze tools into Gemini's older form, which has no recursion, free-form objects or any-values."""
    if "web_search_options" in arguments:  # it becomes a tool too, which only litellm can add
        return
    declarations = []
    for tool in arguments["tools"]:
        function = tool["function"]
        schema = function.pop("parameters")
        declarations.append({**function, "parametersJsonSchema": schema})
    extra = arguments.get("extra_body") or {}
    arguments["extra_body"] = {**extra, "tools": [{"function_declarations": declarations}, *extra.get("tools", ())]}


def _route(litellm: Any, name: str, options: Mapping[str, Any], price: tuple[float, float] | None) -> _Route:
    # litellm's `ollama/` flattens the conversation into one prompt and imitates tools; the chat endpoint has both.
    target = f"{_OLLAMA}/{name.removeprefix('ollama/')}" if name.startswith("ollama/") else name
    api_base = options.get("api_base") or options.get("base_url")
    try:
        model, provider, key, _ = litellm.get_llm_provider(target, options.get("custom_llm_provider"), api_base)
    except litellm.BadRequestError:
        provider = None
    if provider is None:
        raise SetupError(
            f"no provider is known for the model {name!r}: write it as provider/model, such as "
            "'anthropic/claude-sonnet-5-5' or 'ollama/llama3.2' (see https://docs.litellm.ai/docs/providers)."
        )
    full_name = f"{provider}/{model}"
    if provider == _OLLAMA:
        # For a model with no row, litellm blocks the loop to ask the default address about it, whatever `api_base` is.
        row = {"litellm_provider": provider, "mode": "chat", "input_cost_per_token": 0, "output_cost_per_token": 0}
        litellm.model_cost.setdefault(full_name, row | {"supports_function_calling": True})

    base_model = options.get("base_model") or ""  # the model behind a deployment's name
    names = (base_model, f"{provider}/{base_model}", base_model.partition("/")[2], full_name, model)
    known: Mapping[str, Any] = next(filter(None, map(litellm.model_cost.get, names)), {})
    family = quirks.family_of(base_model or model)
    info = {**known, **(options.get("model_info") or {})}
    takes_tools = info.get("supports_function_calling", "max_input_tokens" not in known) and "tools" in (
        litellm.get_supported_openai_params(model, provider) or ()
    )
    address = api_base or os.environ.get("OPENAI_BASE_URL") or os.environ.get("OPENAI_API_BASE")
    host = urlsplit(address).hostname if address else None
    own_price = price or _highest_price(options, {})
    facts = ModelInfo(
        own_price or _highest_price(info, options),
        lowest_cap(options, info.get("max_output_tokens")),
        info.get("max_input_tokens"),
        bool(info.get("supports_vision", provider == _OLLAMA or "max_input_tokens" not in known)),  # or it will say so
        bool(info.get("supports_pdf_input")),
        None if price else _usual_price({**info, **options}),
        billing=_billing(base_model or model, provider, host, {} if own_price else info, options),
    )
    has_key = provider == _OLLAMA or bool(key or options.get("api_key"))
    server = quirks.server_of(provider, host)
    return _Route(provider, model, {**options, "model": target}, info, facts, takes_tools, has_key, server, family)


def _usual_price(row: Mapping[str, Any]) -> Price | None:
    names = (
        "input_cost_per_token",
        "output_cost_per_token",
        "cache_read_input_token_cost",
        "cache_creation_input_token_cost",
    )
    input, output, read, written = map(row.get, names)
    if input is None or output is None:
        return None
    return Price(input, output, input if read is None else read, written or input)


def _highest_price(
    row: Mapping[str, Any], options: Mapping[str, Any], prompt_tokens: float = math.inf
) -> tuple[float, float] | None:
    """The dearest rates that a prompt can meet with these options: for its length, its tier and writing to a cache."""
    options = {**options, **(options.get("extra_body") or {})}
    tier_name = "priority" if options.get("service_tier") == "fast" else options.get("service_tier") or ""

    def highest(names: str) -> float | None:
        pattern = re.compile(rf"(?:{names})(?:_above_(\d+)k_tokens)?(?:_{re.escape(tier_name)})?")
        rates = [
            rate
            for tier in (row, *row.get("tiered_pricing", ()))
            for name, rate in tier.items()
            if rate is not None and (match := pattern.fullmatch(name)) and 1000 * int(match[1] or 0) <= prompt_tokens
        ]
        return max(rates, default=None)

    hours = r"(?:_above_\d+hr)?" if asks_for_long_cache(options) else ""
    read = highest(f"input_cost_per_token|cache_creation_input_token_cost{hours}")
    written = highest("output_cost_per_(?:reasoning_)?token")
    if read is None or written is None:
        return None
    surcharges = row.get("provider_specific_entry") or {}
    factor = math.prod(surcharges.get(options.get(option), 1) for option in ("speed", "inference_geo"))
    return read * factor, written * factor


def _billing(
    model: str, provider: str, host: str | None, row: Mapping[str, Any], options: Mapping[str, Any]
) -> Billing:
    billing = Billing.of(model, provider, options, _highest_price(row, options, SHORT_PROMPT))
    markup = max(billing.markup, row.get("regional_endpoint_uplift_multiplier") or 1)
    if row and is_regional(model, host):
        markup = REGIONAL
    fee = billing.fee
    if "web_search_options" in options:
        fee = max([fee, *(row.get("search_context_cost_per_query") or {}).values()])
    thinks = billing.thinks or bool(row.get("thinking_always_on") or row.get("thinking_on_by_default"))
    return replace(billing, thinks=thinks, markup=markup, fee=fee)


def _require_key(litellm: Any, provider: str, full_name: str) -> None:
    if provider.startswith("azure") or litellm.api_key or getattr(litellm, f"{provider}_key", None):
        return  # Azure also signs in without a key
    missing = litellm.validate_environment(full_name)["missing_keys"]
    if variables := [variable for variable in missing if variable.endswith("_API_KEY")]:
        raise SetupError(f"{full_name} needs an API key: set {' or '.join(variables)}, or pass api_key= to LiteLLM.")


def _explain(error: Exception, route: _Route, *, streaming: bool, began: bool) -> ProviderError:
    ollama = route.provider == _OLLAMA
    failures = Failures("Ollama" if ollama else route.provider, route.model, route.options)
    if isinstance(error, ReplyTooLarge | StreamError):
        return failures.of_stream(error, began=began)
    if isinstance(error, ImageDropped):
        said = f"litellm leaves images out of a request to {route.provider}/{route.model}, so it was not sent."
        return ProviderError(f"{said} Choose a model that can see images, or use OpenAICompatible.", billed=False)
    chain = list(_chain(error))
    kinds = {kind.__name__ for link in chain for kind in type(link).__mro__}
    why = str(chain[-1]) or error_text(error)

    if response := _http_response(chain):
        status, body, headers = response
        if ollama and status == 404 and route.model in body:
            return SetupError(f"Ollama has no model {route.model!r}: run `ollama pull {route.model}`.", status=status)
        return failures.rejected(status, body or error_text(error), headers)
    if "ConnectError" in kinds and ollama:
        return SetupError("Ollama is not running: start it with `ollama serve`, or set OLLAMA_API_BASE to its address.")
    if kinds & {"ConnectError", "ConnectTimeout", "ConnectionTimeoutError"}:
        return failures.unreachable(why)
    if kinds & {"Timeout", "TimeoutException", "TimeoutError"}:
        return failures.stalled()
    return failures.broken(why) if streaming or "TransportError" in kinds else failures.unsent(why)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _http_response(chain: list[BaseException]) -> tuple[int, str, Mapping[str, str]] | None:
    """The status, body and headers that the server really sent. litellm's own errors carry a made-up response."""
    for link in chain:
        kind = type(link)
        from_a_client = kind.__name__.endswith("HTTPStatusError") or kind.__module__.partition(".")[0] == "openai"
        if from_a_client and (response := getattr(link, "response", None)) is not None:
            try:
                return response.status_code, response.text, response.headers
            except RuntimeError:  # a streamed body that was never read
                return response.status_code, "", response.headers
    return None
