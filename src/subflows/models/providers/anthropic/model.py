"""Claude, through the Messages API on Anthropic's own SDK."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, Literal

from subflows.core.usage import Usage
from subflows.models.profiles.cache_marks import (
    EPHEMERAL,
    SYSTEM,
    TOOLS,
    CachePlan,
    CacheRules,
    Mark,
    claude_rules,
    with_mark_in_content,
)
from subflows.models.profiles.sdk_quirks import CLAUDE, ClaudeQuirks, quirks_of
from subflows.models.protocol import Message, Reply, Request, ToolCall
from subflows.models.providers.anthropic.messages import RECEIVED, MessageStream, turns
from subflows.models.providers.sdk import SdkModel
from subflows.models.wire.batch_apis import AnthropicBatches
from subflows.models.wire.bound_thinking import THINKING, BoundThinking
from subflows.models.wire.dialects import form
from subflows.models.wire.received import AS_RECEIVED
from subflows.models.wire.requests import Exchange, Mode
from subflows.models.wire.sdk_stream import BrokenReply, Item

_FINISHES: dict[str, Literal["stop", "length", "refusal"]] = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "stop",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "refusal",
}
"""Any other stop reason, such as `schema_enforcement_failed`, means that there is no reply."""

_BUDGETS = {"minimal": 1024, "low": 1024, "medium": 2048, "high": 4096, "xhigh": 8192, "max": 16_384}  # as litellm's
_LEAST_BUDGET = 1024
_UNKNOWN_CAP = 4096  # the API needs a cap, and every model can write this much
_TOOL_CHOICES = {"auto": "auto", "required": "any", "any": "any", "none": "none"}
_PLACEHOLDER_TOOL = {"name": "unused", "description": "Never call this.", "input_schema": {"type": "object"}}


class Anthropic(SdkModel[ClaudeQuirks]):
    """A model of Anthropic's Messages API, such as `Anthropic("claude-sonnet-5-5")`.

    Args:
        name: The model's id at the provider.
        api_key: By default `ANTHROPIC_API_KEY`, or whatever else the SDK signs in with.
        base_url: The address before `/v1/messages`. By default `ANTHROPIC_API_BASE` or `ANTHROPIC_BASE_URL`, if set.
        client: Your own async client of the `anthropic` package, such as one for Bedrock or Vertex. You close it.
        batch: Send requests through the batch API, at half the price and within 24 hours.
        **options: `price`, `requests_per_minute`, `tokens_per_minute`, `fallbacks`, `stall_timeout`, `model_info`,
            `prompt_cache`, `drop_params`, `extra_headers` and `extra_body`, as on `LiteLLM`. Any other, such as
            `max_tokens` or `thinking`, goes in each request.
    """

    provider = "anthropic"
    address_variables = ("ANTHROPIC_API_BASE", "ANTHROPIC_BASE_URL")
    _path = "/v1/messages"
    _batch_api = AnthropicBatches
    _set_per_request = ("system",)

    def _quirks_of(self, model: str) -> ClaudeQuirks:
        return quirks_of(model, CLAUDE)

    def _cache_rules(self) -> CacheRules | None:
        return claude_rules(self._model)

    def _new_client(self, sdk: ModuleType, address: str | None, **options: Any) -> Any:
        address = address and address.removesuffix("/messages").removesuffix("/v1")
        client = sdk.AsyncAnthropic(api_key=self._api_key, base_url=address, **options)
        has_header = any(name.lower() in ("authorization", "x-api-key") for name in self._headers)
        if not (client.api_key or client.auth_token or client.credentials or has_header):
            raise self._missing_key()
        return client

    def _stream(self, request: Request) -> MessageStream:
        return MessageStream(request)

    def _exchange(self, request: Request) -> Exchange:
        mode: Mode = "tool" if self._quirks.takes_tools or request.tools else "instruction"
        schema = request.output_schema
        if schema is not None and self._quirks.takes_schema and form(schema, "claude").strict:
            mode = "native"
        return Exchange(request, self.name, mode, "claude", "plain")

    def _prepare(self, request: Request, exchange: Exchange) -> tuple[dict[str, Any], Callable[[Reply], Reply]]:
        chat = exchange.body()
        body = self._options_for(request)
        if chat["messages"] and chat["messages"][0]["role"] == "system":
            body["system"] = chat["messages"][0]["content"]
        if described := chat.get("response_format"):
            format = {"type": "json_schema", "schema": described["json_schema"]["schema"]}
            body["output_config"] = {**body.get("output_config", {}), "format": format}

        messages = RECEIVED.messages(request, chat["messages"], self.name)
        tools = [_tool(tool["function"]) for tool in chat.get("tools", ())]
        bound = BoundThinking([self._path, body.get("system"), tools], messages if self._quirks.binds_thinking else ())
        if self._quirks.binds_thinking:
            messages = bound.messages
        if request.cache is not None:
            messages = request.cache.messages(messages, "cache_control", EPHEMERAL)
            tools = _mark_opening(body, tools, request.cache)
        body["messages"] = turns(messages)
        self._set_thinking(body, request.reasoning)
        self._set_tools(body, tools, answers_by_tool=bool(tools) and not request.tools)

        def finish(reply: Reply) -> Reply:
            text = reply.text
            reply = exchange.restore(reply)
            if reply.extra and reply.text == text and reply.extra[AS_RECEIVED] == [{"type": "text", "text": text}]:
                reply.extra = None  # the message says all of it
            if self._quirks.binds_thinking:
                bound.mark(reply)
            return reply

        return body, finish

    def _options_for(self, request: Request) -> dict[str, Any]:
        body = {**self._fields, **(request.sampling or {}), "model": self._model}
        body["max_tokens"] = self._cap(request.max_output_tokens) or _UNKNOWN_CAP
        if stop := body.pop("stop", None):
            body["stop_sequences"] = [stop] if isinstance(stop, str) else list(stop)
        self._leave_out(body, ("seed", "frequency_penalty", "presence_penalty", "logit_bias"))
        if not self._quirks.takes_sampling:
            if body.get("temperature") == 1:  # what it always uses
                del body["temperature"]
            self._leave_out(body, ("temperature", "top_p", "top_k"))
        return body

    def _set_thinking(self, body: dict[str, Any], effort: str | None) -> None:
        own_effort = body.pop("reasoning_effort", None)
        if effort := effort or own_effort:
            self._set_effort(body, effort)
        thinking = body.get("thinking") or {}
        if not (wanted := thinking.get("budget_tokens")):
            return
        # A budget must be under the output cap, and thinking within one can't begin in the middle of a turn.
        cap = body["max_tokens"]
        if cap > _LEAST_BUDGET and not _began_without_thinking(body["messages"]):
            room = max(_LEAST_BUDGET, cap * 3 // 4)
            is_users_own = not effort and wanted < cap
            body["thinking"] = {**thinking, "budget_tokens": wanted if is_users_own else min(wanted, room)}
            return
        del body["thinking"]
        for turn in body["messages"]:
            turn["content"] = [block for block in turn["content"] if block["type"] not in RECEIVED.reasoning_types]

    def _set_effort(self, body: dict[str, Any], effort: str) -> None:
        style = self._quirks.thinking
        if effort == "none" and style != "always":
            body["thinking"] = {"type": "disabled"}
        elif style == "budget":
            if effort not in _BUDGETS:
                self._leave_out({"reasoning": effort}, ("reasoning",), f"={effort!r}")
                return
            body["thinking"] = {"type": "enabled", "budget_tokens": _BUDGETS[effort]}
        else:
            effort = "low" if effort == "none" else self._quirks.efforts.get(effort, effort)
            body.setdefault("thinking", {"type": "adaptive", "display": "summarized"})
            body["output_config"] = {**body.get("output_config", {}), "effort": effort}

    def _set_tools(self, body: dict[str, Any], tools: list[Item], *, answers_by_tool: bool) -> None:
        choice = body.pop("tool_choice", None)
        is_parallel = body.pop("parallel_tool_calls", True)
        if not tools:
            if any(block["type"] == "tool_use" for turn in body["messages"] for block in turn["content"]):
                body["tools"] = [_PLACEHOLDER_TOOL]  # past calls need some tool to be defined
                body["tool_choice"] = {"type": "none"}
            return
        body["tools"] = tools
        if isinstance(choice, str):
            choice = {"type": _TOOL_CHOICES.get(choice, choice)}
        thinks = body.get("thinking", {}).get("type", "disabled") != "disabled"
        if choice is None and answers_by_tool and self._quirks.can_be_forced and not thinks:
            choice = {"type": "any"}
        if not is_parallel:
            choice = {"type": "auto", **(choice or {}), "disable_parallel_tool_use": True}
        if choice is not None:
            body["tool_choice"] = choice

    async def _reply(self, whole: Mapping[str, Any], batch: bool = False) -> Reply:
        reason = whole["stop_reason"]
        if reason not in _FINISHES:
            raise BrokenReply(f"the model stopped with {reason}")
        finish = _FINISHES[reason]
        blocks = list(map(_with_input_as_text, whole["content"]))
        if finish != "stop":  # thinking that was cut off has no signature, and can't go back
            blocks = [block for block in blocks if block["type"] != "thinking" or block.get("signature")]
        text = "".join(block["text"] for block in blocks if block["type"] == "text")
        calls = [ToolCall(use["name"], use["input"], use["id"]) for use in blocks if use["type"] == "tool_use"]
        if reason == "tool_use" and not calls:
            raise BrokenReply("the model stopped to call a tool, and no call came")

        reply = Reply(text, calls, await self._usage(whole, batch), finish, RECEIVED.keep(blocks))
        if finish == "refusal":
            reply.text = (whole.get("stop_details") or {}).get("explanation") or text
        elif finish == "stop" and not calls and not text.strip() and THINKING in (reply.extra or ()):
            reply.finish = "empty"
        return reply

    async def _usage(self, whole: Mapping[str, Any], batch: bool = False) -> Usage | None:
        usage = whole.get("usage") or {}
        read = usage.get("cache_read_input_tokens") or 0
        written = usage.get("cache_creation_input_tokens") or 0
        input_tokens = (usage.get("input_tokens") or 0) + read + written
        if input_tokens <= 0:
            return None
        return await self._prices.usage(
            input_tokens,
            max(0, usage.get("output_tokens") or 0),
            cache_read=read,
            cache_write=written,
            cache_write_1h=(usage.get("cache_creation") or {}).get("ephemeral_1h_input_tokens") or 0,
            reasoning=(usage.get("output_tokens_details") or {}).get("thinking_tokens") or 0,
            speed=usage.get("speed"),
            region=usage.get("inference_geo"),
            batch=batch,
        )


def _tool(function: Mapping[str, Any]) -> Item:
    described = {field: function[field] for field in ("name", "description") if field in function}
    return {**described, "input_schema": function["parameters"]}


def _mark_opening(body: dict[str, Any], tools: list[Item], plan: CachePlan) -> list[Item]:
    """Mark the body's system prompt. Returns the tools with their mark."""
    if "system" in body:
        system = plan.marked(SYSTEM, {"content": body["system"]}, "cache_control", EPHEMERAL)
        body["system"] = with_mark_in_content(system, "cache_control")["content"]
    if tools and Mark(TOOLS) in plan.marks:
        return [*tools[:-1], {**tools[-1], "cache_control": EPHEMERAL}]
    return tools


def _with_input_as_text(block: Item) -> Item:
    if block["type"] != "tool_use" or isinstance(block["input"], str):
        return block
    return {**block, "input": json.dumps(block["input"], ensure_ascii=False)}


def _began_without_thinking(messages: Sequence[Message]) -> bool:
    """Whether the model is in the middle of using tools, and did not think when it began to."""
    first = None
    for message in reversed(messages):
        if message["role"] == "assistant":
            first = message
        elif message["content"][0]["type"] != "tool_result":
            break
    return first is not None and first["content"][0]["type"] not in RECEIVED.reasoning_types
