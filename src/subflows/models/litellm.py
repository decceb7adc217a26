"""Every hosted provider, and Ollama, through litellm."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from subflows.core.errors import ProviderError, SetupError, describe
from subflows.core.results import Usage
from subflows.models import wire
from subflows.models.failures import Failures
from subflows.models.litellm_runtime import Runtime
from subflows.models.protocol import ModelInfo, Reply, Request, Resources, ToolCall
from subflows.models.remote import RemoteModel, Watch, lowest_cap, priced

_Piece = tuple[Literal["text", "reasoning"], str]

_OLLAMA = "ollama_chat"
_PLACEHOLDER_TOOL = {"name": "unused", "description": "Never call this.", "parameters": {"type": "object"}}
_LEAST_THINKING = 1024
_A_DAY = 86_400


class LiteLLM(RemoteModel):
    """A model by its litellm name, such as `"anthropic/claude-sonnet-4-5"` or `"ollama/llama3.2"`.

    Args:
        price: US dollars per input token and per output token, in place of litellm's table.
        requests_per_minute: A pace that a session keeps to, as is `tokens_per_minute`.
        fallbacks: Models, or their names, to turn to when this one keeps failing.
        stall_timeout: Seconds of silence after which a call counts as broken.
        **options: For `litellm.acompletion`: `api_key`, `api_base`, `temperature` and so on. For a model that litellm
            doesn't know, `model_info={"supports_response_schema": True}` turns on JSON Schema mode.
    """

    _route: _Route | None = None

    async def info(self, resources: Resources) -> ModelInfo:
        if self._route is not None:
            return self._route.facts
        runtime = resources.get(Runtime)

        async def look_up(send: object) -> ModelInfo:
            return self._find_route(await runtime.litellm()).facts

        return await runtime.run(look_up, lambda piece: None)

    async def complete(self, request: Request) -> Reply:
        runtime = request.resources.get(Runtime)

        async def call(send: Callable[[_Piece], None]) -> Reply:
            return await self._call(await runtime.litellm(), request, send)

        return await runtime.run(call, lambda piece: request.stream(*piece))

    def _find_route(self, litellm: Any) -> _Route:
        self._route = self._route or _route(litellm, self.name, self._options, self.price)
        return self._route

    async def _call(self, litellm: Any, request: Request, send: Callable[[_Piece], None]) -> Reply:
        route = self._find_route(litellm)
        if not route.has_key:
            _require_key(litellm, route.provider, f"{route.provider}/{route.model}")
        mode = route.mode(request)
        stream = None
        try:
            async with Watch(self.stall_timeout) as watch:
                stream = await litellm.acompletion(**route.arguments(litellm, request, mode))
                reply = await _read(litellm, stream, send, watch)
            if reply.usage and (self.price or not reply.usage.cost):
                reply.usage = priced(reply.usage.input_tokens, reply.usage.output_tokens, route.facts.price)
            return wire.unwrap(reply, request, mode)
        except Exception as error:
            failure = _explain(error, route, streaming=stream is not None)
        finally:
            if stream is not None:
                await stream.aclose()
        raise failure  # out here it has no `__context__`, whose text may quote a key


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

    def mode(self, request: Request) -> wire.Mode:
        if self._takes_schema(request):
            return "native"
        return "tool" if self.takes_tools or request.tools else "instruction"

    def _takes_schema(self, request: Request) -> bool:
        if request.output_schema is None or not self.info.get("supports_response_schema", self.provider == _OLLAMA):
            return False
        if "claude" in self.model:
            # Its mode refuses recursion, and leaves a free-form object empty.
            return bool(self.info.get("supports_native_structured_output")) and wire.is_closed(request.output_schema)
        # Most servers hold the whole reply to the schema, which rules out calling a tool first.
        return not request.tools or self.info.get("litellm_provider") in ("openai", "azure")

    def arguments(self, litellm: Any, request: Request, mode: wire.Mode) -> dict[str, Any]:
        arguments = {
            "max_retries": 0,
            "num_retries": 0,
            "timeout": _A_DAY,  # `stall_timeout` decides
            "stream_options": {"include_usage": True},
            **self.options,
            # litellm edits messages and schemas in place, and requests share them.
            **copy.deepcopy(wire.body(request, mode, show_schema=self.provider == _OLLAMA)),
            "stream": True,
        }
        if request.reasoning is not None:
            arguments["reasoning_effort"] = request.reasoning
        if request.max_output_tokens is not None:
            self._cap_output(litellm, arguments, request.max_output_tokens)
        thinks = "reasoning_effort" in arguments or "thinking" in arguments
        can_be_forced = self.info.get("supports_tool_choice") and self.info.get("supports_forced_tool_use", True)
        if mode == "tool" and "tools" in arguments and not request.tools and can_be_forced and not thinks:
            arguments.setdefault("tool_choice", "required")
        if self.provider == "bedrock" and any(message.get("tool_calls") for message in request.messages):
            # Past calls need some tool to be defined. litellm adds one by itself only for Anthropic's own API.
            arguments.setdefault("tools", [{"type": "function", "function": copy.deepcopy(_PLACEHOLDER_TOOL)}])
        return arguments

    def _cap_output(self, litellm: Any, arguments: dict[str, Any], most: int) -> None:
        cap = lowest_cap(arguments, most, self.facts.max_output_tokens) or most
        field = "max_completion_tokens" if "max_completion_tokens" in arguments else "max_tokens"
        arguments.pop("max_tokens", None)
        arguments[field] = cap
        if "claude" not in self.model:
            return
        # A thinking budget must be under the cap and at least 1,024. litellm sends it as it is.
        thinking = arguments.get("thinking")
        if isinstance(effort := arguments.get("reasoning_effort"), str):
            thinking = litellm.AnthropicConfig.map_reasoning_effort(effort, self.model, self.provider)
        room = max(_LEAST_THINKING, cap * 3 // 4)  # the rest is for the answer
        if thinking and (budget := thinking.get("budget_tokens")) and (budget > room or budget >= cap):
            arguments.pop("reasoning_effort", None)
            arguments["thinking"] = {**thinking, "budget_tokens": room}
            if room >= cap:
                del arguments["thinking"]
                for message in arguments["messages"]:
                    message.pop("thinking_blocks", None)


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
            "'anthropic/claude-sonnet-4-5' or 'ollama/llama3.2' (see https://docs.litellm.ai/docs/providers)."
        )
    full_name = f"{provider}/{model}"
    if provider == _OLLAMA:
        # For a model with no row, litellm blocks the loop to ask the default address about it, whatever `api_base` is.
        row = {"litellm_provider": provider, "mode": "chat", "input_cost_per_token": 0, "output_cost_per_token": 0}
        litellm.model_cost.setdefault(full_name, row | {"supports_function_calling": True})

    known = litellm.model_cost.get(full_name) or litellm.model_cost.get(model) or {}
    info = {**known, **(options.get("model_info") or {})}
    takes_tools = info.get("supports_function_calling", not known) and "tools" in (
        litellm.get_supported_openai_params(model, provider) or ()
    )
    facts = ModelInfo(
        price or _highest_price(options, model, None) or _highest_price(info, model, options.get("service_tier")),
        info.get("max_output_tokens"),
        info.get("max_input_tokens"),
        bool(info.get("supports_vision")),
        bool(info.get("supports_pdf_input")),
    )
    has_key = provider == _OLLAMA or bool(key or options.get("api_key"))
    return _Route(provider, model, {**options, "model": target}, info, facts, takes_tools, has_key)


def _highest_price(row: Mapping[str, Any], model: str, service_tier: str | None) -> tuple[float, float] | None:
    """The dearest rates that a call can meet: those for long prompts, and for the service tier that was asked for."""

    def highest(names: str) -> float | None:
        pattern = re.compile(rf"({names})(_above_\d+k_tokens)?(_{re.escape(service_tier or '')})?")
        tiers = (row, *row.get("tiered_pricing", ()))
        rates = [rate for tier in tiers for name, rate in tier.items() if rate is not None and pattern.fullmatch(name)]
        return max(rates, default=None)

    writes_cache = "" if "claude" in model else "|cache_creation_input_token_cost"  # Claude does only on request
    read, written = highest(f"input_cost_per_token{writes_cache}"), highest("output_cost_per_(reasoning_)?token")
    return None if read is None or written is None else (read, written)


def _require_key(litellm: Any, provider: str, full_name: str) -> None:
    if provider.startswith("azure") or litellm.api_key or getattr(litellm, f"{provider}_key", None):
        return  # Azure also signs in without a key
    missing = litellm.validate_environment(full_name)["missing_keys"]
    if variables := [variable for variable in missing if variable.endswith("_API_KEY")]:
        raise SetupError(f"{full_name} needs an API key: set {' or '.join(variables)}, or pass api_key= to LiteLLM.")


async def _read(litellm: Any, stream: Any, send: Callable[[_Piece], None], watch: Watch) -> Reply:
    chunks = []
    refusals = _overhear_refusals(stream)
    async for chunk in stream:
        watch.heard()
        chunks.append(chunk)
        for choice in chunk.choices:
            if piece := getattr(choice.delta, "reasoning_content", None):
                send(("reasoning", piece))
            if piece := choice.delta.content:
                send(("text", piece))
    # litellm makes up a finish reason and a token count when the provider sent none, so ask what it really received.
    if not (stream.received_finish_reason or stream.intermittent_finish_reason or stream.received_finish_reasons):
        raise EOFError("the stream ended before the model did")
    counted = any(usage.total_tokens for chunk in stream.chunks if (usage := getattr(chunk, "usage", None)))

    whole = litellm.stream_chunk_builder(chunks)
    choice = whole.choices[0]
    message = choice.message.model_dump(mode="json", exclude_none=True, warnings=False)
    calls = [
        ToolCall(call["function"].get("name", ""), call["function"].get("arguments", ""), call.get("id", ""))
        for call in message.get("tool_calls", ())
    ]
    reply = Reply(message.get("content") or "".join(refusals), calls, extra=_extra(message))
    if counted:
        usage = getattr(chunks[-1], "usage", None) or whole.usage
        reply.usage = Usage(usage.prompt_tokens, usage.completion_tokens, getattr(usage, "cost", None) or 0.0)
    if refusals or choice.finish_reason in ("content_filter", "refusal"):
        reply.finish = "refusal"
    elif choice.finish_reason == "length":
        reply.finish = "length"
    return reply


def _overhear_refusals(stream: Any) -> list[str]:
    """The pieces of a refusal, as they come. litellm drops OpenAI's, which would leave an empty answer."""
    pieces: list[str] = []
    translate = stream.chunk_creator

    def overhear(chunk: Any) -> Any:
        for choice in getattr(chunk, "choices", None) or ():
            if piece := getattr(getattr(choice, "delta", None), "refusal", None):
                pieces.append(piece)
        return translate(chunk=chunk)

    stream.chunk_creator = overhear
    return pieces


def _extra(message: Mapping[str, Any]) -> dict[str, Any] | None:
    extra = {field: message[field] for field in ("thinking_blocks", "reasoning_items") if message.get(field)}
    if not extra and message.get("tool_calls") and message.get("reasoning_content"):
        extra["reasoning_content"] = message["reasoning_content"]
    return extra or None


def _explain(error: Exception, route: _Route, *, streaming: bool) -> ProviderError:
    ollama = route.provider == _OLLAMA
    failures = Failures("Ollama" if ollama else route.provider, route.model, route.options)
    chain = list(_chain(error))
    kinds = {kind.__name__ for link in chain for kind in type(link).__mro__}
    why = str(chain[-1]) or describe(error)

    if response := _http_response(chain):
        status, body, headers = response
        if ollama and status == 404 and route.model in body:
            return SetupError(f"Ollama has no model {route.model!r}: run `ollama pull {route.model}`.", status=status)
        return failures.rejected(status, body or describe(error), headers)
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
