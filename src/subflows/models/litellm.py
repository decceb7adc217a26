"""Every hosted provider, and Ollama, through litellm."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from subflows.core.errors import ProviderError, SetupError, UsageError, describe
from subflows.core.results import Usage
from subflows.core.values import as_text
from subflows.models import failures, wire
from subflows.models.litellm_runtime import Runtime
from subflows.models.protocol import Reply, Request, ToolCall

_Piece = tuple[Literal["text", "reasoning"], str]

_SET_PER_REQUEST = ("model", "messages", "tools", "response_format", "stream", "n")
_OLLAMA = "ollama_chat"
_PLACEHOLDER_TOOL = {"name": "unused", "description": "Never call this.", "parameters": {"type": "object"}}

_SHAPING = (
    "extra_body", "frequency_penalty", "logit_bias", "presence_penalty", "reasoning_effort", "seed", "stop",
    "temperature", "thinking", "top_k", "top_p", "verbosity", "web_search_options",
)  # fmt: skip


class LiteLLM:
    """A model by its litellm name, such as `"anthropic/claude-sonnet-4-5"` or `"ollama/llama3.2"`.

    The options go to `litellm.acompletion` with every request: `api_key`, `api_base`, `temperature` and so on.
    For a model that litellm doesn't know, `model_info={"supports_response_schema": True}` turns on JSON Schema mode,
    and `input_cost_per_token` and `output_cost_per_token` give it a price.
    """

    def __init__(self, name: str, **litellm_options: Any) -> None:
        if not isinstance(name, str) or not name.strip():
            raise UsageError(f"a model's name is non-empty text, such as 'openai/gpt-4o-mini', not {name!r}.")
        for option in _SET_PER_REQUEST:
            if option in litellm_options:
                raise UsageError(f"LiteLLM sets {option!r} itself for each request. Leave that option out.")
        self.name = name
        self._options = litellm_options

    @property
    def identity(self) -> object:
        """What shapes its answers, for finding stored ones: the name and these options, never a key or an address."""
        shaping = {name: self._options[name] for name in _SHAPING if name in self._options}
        return [self.name, json.loads(as_text(shaping))] if shaping else self.name

    def __repr__(self) -> str:
        return f"LiteLLM({self.name!r}{''.join(f', {option}=...' for option in self._options)})"

    async def complete(self, request: Request) -> Reply:
        runtime = request.resources.get(Runtime)

        async def call(send: Callable[[_Piece], None]) -> Reply:
            return await self._call(await runtime.litellm(), request, send)

        return await runtime.run(call, lambda piece: request.stream(*piece))

    async def _call(self, litellm: Any, request: Request, send: Callable[[_Piece], None]) -> Reply:
        route = _route(litellm, self.name, self._options)
        mode = route.mode(request)
        stream = None
        try:
            stream = await litellm.acompletion(**route.arguments(request, mode))
            return wire.unwrap(await _read(litellm, stream, send), request, mode)
        except Exception as error:
            failure = _explain(litellm, error, route, streaming=stream is not None)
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
    takes_tools: bool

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

    def arguments(self, request: Request, mode: wire.Mode) -> dict[str, Any]:
        arguments = {
            "max_retries": 0,
            "num_retries": 0,
            "stream_options": {"include_usage": True},
            **self.options,
            # litellm edits messages and schemas in place, and requests share them.
            **copy.deepcopy(wire.body(request, mode, show_schema=self.provider == _OLLAMA)),
            "stream": True,
        }
        if request.reasoning is not None:
            arguments["reasoning_effort"] = request.reasoning
        if (cap := request.max_output_tokens) is not None:
            field = "max_completion_tokens" if "max_completion_tokens" in arguments else "max_tokens"
            arguments[field] = min(cap, arguments.get(field) or cap)
        thinks = "reasoning_effort" in arguments or "thinking" in arguments
        can_be_forced = self.info.get("supports_tool_choice") and self.info.get("supports_forced_tool_use", True)
        if mode == "tool" and "tools" in arguments and not request.tools and can_be_forced and not thinks:
            arguments.setdefault("tool_choice", "required")
        if self.provider == "bedrock" and any(message.get("tool_calls") for message in request.messages):
            # Past calls need some tool to be defined. litellm adds one by itself only for Anthropic's own API.
            arguments.setdefault("tools", [{"type": "function", "function": copy.deepcopy(_PLACEHOLDER_TOOL)}])
        return arguments


def _route(litellm: Any, name: str, options: Mapping[str, Any]) -> _Route:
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
    elif not (key or options.get("api_key")):
        _require_key(litellm, provider, full_name)

    known = litellm.model_cost.get(full_name) or litellm.model_cost.get(model) or {}
    info = {**known, **(options.get("model_info") or {})}
    takes_tools = info.get("supports_function_calling", not known) and "tools" in (
        litellm.get_supported_openai_params(model, provider) or ()
    )
    return _Route(provider, model, {**options, "model": target}, info, takes_tools)


def _require_key(litellm: Any, provider: str, full_name: str) -> None:
    if provider.startswith("azure") or litellm.api_key or getattr(litellm, f"{provider}_key", None):
        return  # Azure also signs in without a key
    missing = litellm.validate_environment(full_name)["missing_keys"]
    if variables := [variable for variable in missing if variable.endswith("_API_KEY")]:
        raise SetupError(f"{full_name} needs an API key: set {' or '.join(variables)}, or pass api_key= to LiteLLM.")


async def _read(litellm: Any, stream: Any, send: Callable[[_Piece], None]) -> Reply:
    chunks = []
    refusals = _overhear_refusals(stream)
    async for chunk in stream:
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


def _explain(litellm: Any, error: Exception, route: _Route, *, streaming: bool) -> ProviderError:
    provider, model = "Ollama" if route.provider == _OLLAMA else route.provider, route.model
    chain = list(_chain(error))
    kinds = {kind.__name__ for link in chain for kind in type(link).__mro__}

    if response := _http_response(chain):
        status, body = response
        detail = failures.redact(failures.message_in(body) or describe(error), route.options)
        if route.provider == _OLLAMA and status == 404 and model in detail:
            return SetupError(f"Ollama has no model {model!r}: run `ollama pull {model}`.", status=status)
        too_long = isinstance(error, litellm.ContextWindowExceededError)
        return failures.rejected(provider, model, status, detail, "Shorten the prompt." if too_long else None)

    if "ConnectError" in kinds and route.provider == _OLLAMA:
        return SetupError("Ollama is not running: start it with `ollama serve`, or set OLLAMA_API_BASE to its address.")
    if kinds & {"Timeout", "TimeoutException"}:
        return ProviderError(f"{provider} timed out on {model}. Try again, or raise the model's timeout.")
    if "ConnectError" in kinds:
        what, fix = "could not be reached", "Check the network, and api_base if you set one."
    elif streaming or "TransportError" in kinds:
        what, fix = "broke off its reply", "Try again."
    else:
        what, fix = "could not be called", "Check the model's credentials and options."
    detail = failures.redact(str(chain[-1]) or describe(error), route.options)
    return ProviderError(f"{provider} {what} for {model}: {detail}. {fix}")


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _http_response(chain: list[BaseException]) -> tuple[int, str] | None:
    """The status and body that the server really sent. litellm's own errors carry a made-up response."""
    for link in chain:
        kind = type(link)
        from_a_client = kind.__name__.endswith("HTTPStatusError") or kind.__module__.partition(".")[0] == "openai"
        if from_a_client and (response := getattr(link, "response", None)) is not None:
            try:
                return response.status_code, response.text
            except RuntimeError:  # a streamed body that was never read
                return response.status_code, ""
    return None
