"""OpenAI's models, through the Responses API on OpenAI's own SDK."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, ClassVar

from subflows.core.errors import ProviderError
from subflows.core.usage import Usage
from subflows.models.profiles.cache_marks import CachePlan, CacheRules, gpt_rules, with_mark_in_content
from subflows.models.profiles.sdk_quirks import GPT, GptQuirks, quirks_of
from subflows.models.protocol import Message, Reply, Request, ToolCall
from subflows.models.providers.openai.items import BREAKPOINT, RECEIVED, ResponseStream, input_items
from subflows.models.providers.sdk import SdkModel
from subflows.models.wire.batch_apis import OpenAIBatches
from subflows.models.wire.requests import Exchange, Mode
from subflows.models.wire.sdk_stream import BrokenReply, ErrorEvent, Item

_ENCRYPTED_REASONING = "reasoning.encrypted_content"


class OpenAI(SdkModel[GptQuirks]):
    """A model of OpenAI's Responses API, such as `OpenAI("gpt-6.2-sol")`. Replies are not stored at the provider.

    Args:
        name: The model's id at the provider.
        api_key: By default `OPENAI_API_KEY`.
        base_url: The address before `/responses`. By default `OPENAI_BASE_URL` or `OPENAI_API_BASE`, if set.
        client: Your own async client of the `openai` package, such as one for Azure. You close it.
        batch: Send requests through the batch API, at half the price and within 24 hours.
        **options: `price`, `requests_per_minute`, `tokens_per_minute`, `fallbacks`, `stall_timeout`, `model_info`,
            `prompt_cache`, `drop_params`, `extra_headers` and `extra_body`, as on `LiteLLM`. Any other, such as
            `service_tier` or `store`, goes in each request.
    """

    provider = "openai"
    address_variables = ("OPENAI_BASE_URL", "OPENAI_API_BASE")
    _path = "/responses"
    _batch_api = OpenAIBatches
    _set_per_request = ("input", "instructions", "previous_response_id", "conversation", "background")
    _request_options: ClassVar[Mapping[str, Any]] = {"security": {"bearer_auth": True}}  # never an admin key

    @staticmethod
    def serves(model: str) -> bool:
        """Whether OpenAI has this model in its Responses API. A name with a slash is one of litellm's routes."""
        return "/" not in model and quirks_of(model, GPT).has_responses

    def _quirks_of(self, model: str) -> GptQuirks:
        return quirks_of(model, GPT)

    def _cache_rules(self) -> CacheRules | None:
        return gpt_rules(self._model)

    def _new_client(self, sdk: ModuleType, address: str | None, **options: Any) -> Any:
        api_key = self._api_key or os.environ.get("OPENAI_API_KEY", "").strip()
        if not api_key:
            raise self._missing_key()
        address = (address or "https://api.openai.com/v1").removesuffix(self._path)
        organization = os.environ.get("OPENAI_ORGANIZATION") or None  # litellm's variable; the SDK reads its own
        return sdk.AsyncOpenAI(api_key=api_key, base_url=address, organization=organization, **options)

    def _stream(self, request: Request) -> ResponseStream:
        return ResponseStream(request)

    def _exchange(self, request: Request) -> Exchange:
        mode: Mode = "tool" if self._quirks.takes_tools or request.tools else "instruction"
        if self._quirks.takes_schema:
            mode = "native"
        return Exchange(request, self.name, mode, "openai", "openai" if self._quirks.has_strict_tools else "plain")

    def _prepare(self, request: Request, exchange: Exchange) -> tuple[dict[str, Any], Callable[[Reply], Reply]]:
        chat = exchange.body()
        body = {"store": False, **self._fields, **(request.sampling or {}), "model": self._model}
        self._leave_out(body, ("seed", "stop", "top_k", "frequency_penalty", "presence_penalty", "logit_bias"))
        self._set_reasoning(body, request.reasoning)
        self._set_cap(body, request.max_output_tokens)
        if chat["messages"] and chat["messages"][0]["role"] == "system":
            body["instructions"] = chat["messages"][0]["content"]
        messages = RECEIVED.messages(request, chat["messages"], self.name)
        if request.cache is not None:
            messages = _with_breakpoints(body, messages, request.cache)
        body["input"] = input_items(messages, is_stored=bool(body["store"]))

        if verbosity := body.pop("verbosity", None):
            body["text"] = {**body.get("text", {}), "verbosity": verbosity}
        if described := chat.get("response_format"):
            body["text"] = {**body.get("text", {}), "format": {"type": "json_schema", **described["json_schema"]}}
        if "tools" in chat:
            body["tools"] = [{"type": "function", "strict": False, **tool["function"]} for tool in chat["tools"]]
            if not request.tools and self._quirks.can_be_forced:
                body.setdefault("tool_choice", "required")
        else:
            body.pop("tool_choice", None)
            body.pop("parallel_tool_calls", None)

        def finish(reply: Reply) -> Reply:
            cap = body.get("max_output_tokens")
            is_at_cap = bool(cap and reply.usage and reply.usage.output_tokens >= cap)
            if is_at_cap and reply.finish != "refusal" and not self._quirks.reports_cut_offs:
                reply.finish = "length"
            return exchange.restore(reply)

        return body, finish

    def _set_reasoning(self, body: dict[str, Any], effort: str | None) -> None:
        own_effort = body.pop("reasoning_effort", None)
        if effort := effort or own_effort:
            body["reasoning"] = {**body.get("reasoning", {}), "effort": effort}
        effort = body.get("reasoning", {}).get("effort")
        if self._quirks.reasoning == "never":
            if effort == "none":
                del body["reasoning"]
            self._leave_out(body, ("reasoning",))
            return
        if effort is None and self._quirks.reasoning == "on request":
            return
        if effort != "none":
            body["include"] = list(dict.fromkeys([*body.get("include", ()), _ENCRYPTED_REASONING]))
            if body.get("temperature") == 1:  # what it always uses
                del body["temperature"]
            self._leave_out(body, ("temperature", "top_p"), " while it reasons")

    def _set_cap(self, body: dict[str, Any], request_cap: int | None) -> None:
        if request_cap is None and self._own_cap is None:
            return
        cap = body["max_output_tokens"] = self._cap(request_cap)
        least = self._quirks.least_output_tokens
        if cap is not None and cap < least:
            raise ProviderError(
                f"{self.name} needs room for at least {least} output tokens, and this call may have {cap}. "
                "Ask for less; the host sets max_output_tokens and the budget.",
                retry=False,
                billed=False,
            )

    async def _reply(self, whole: Mapping[str, Any], batch: bool = False) -> Reply:
        status = whole["status"]
        if whole.get("error"):
            raise ErrorEvent({"error": whole["error"]})
        reason = (whole.get("incomplete_details") or {}).get("reason") or status
        if reason not in ("completed", "max_output_tokens", "content_filter"):
            raise BrokenReply(f"the model stopped with {reason}")

        items = whole["output"]
        parts = [part for message in _answers(items) for part in message["content"]]
        text = "".join(part["text"] for part in parts if part["type"] == "output_text")
        every_part = (part for item in items if item["type"] == "message" for part in item["content"])
        refusals = [part["refusal"] for part in every_part if part["type"] == "refusal"]
        calls = [
            ToolCall(item["name"], item["arguments"], item["call_id"])
            for item in items
            if item["type"] == "function_call"
        ]
        reply = Reply(text, calls, await self._usage(whole, batch), extra=RECEIVED.keep(items))
        if refusals or reason == "content_filter":
            reply.finish, reply.text = "refusal", "".join(refusals) or text
        elif reason == "max_output_tokens" or any(item.get("status") == "incomplete" for item in items):
            reply.finish = "length"
        elif not calls and not text.strip() and len(items) > len(_answers(items)):
            reply.finish = "empty"
        return reply

    async def _usage(self, whole: Mapping[str, Any], batch: bool = False) -> Usage | None:
        usage = whole.get("usage") or {}
        if (usage.get("input_tokens") or 0) <= 0:
            return None
        cache = usage.get("input_tokens_details") or {}
        return await self._prices.usage(
            usage["input_tokens"],
            max(0, usage.get("output_tokens") or 0),
            cache_read=cache.get("cached_tokens") or 0,
            cache_write=cache.get("cache_write_tokens") or 0,
            reasoning=(usage.get("output_tokens_details") or {}).get("reasoning_tokens") or 0,
            service_tier=whole.get("service_tier"),
            batch=batch,
        )


def _with_breakpoints(body: dict[str, Any], messages: list[Message], plan: CachePlan) -> list[Message]:
    """The marked messages. `instructions` can't carry a breakpoint, so they become the first message."""
    body["prompt_cache_options"] = {"mode": "explicit"}  # or each request pays to write all of itself
    if not plan.marks:
        return messages
    body.setdefault("prompt_cache_key", plan.key)
    if "instructions" in body:
        messages = [{"role": "system", "content": body.pop("instructions")}, *messages]
    marked = plan.messages(messages, BREAKPOINT, {"mode": "explicit"})
    return [with_mark_in_content(message, BREAKPOINT) for message in marked]


def _answers(items: Sequence[Item]) -> list[Item]:
    """The messages that make up the answer. Commentary is what a model says on its way there."""
    messages = [item for item in items if item["type"] == "message" and item.get("phase") != "commentary"]
    return [message for message in messages if message.get("phase") == "final_answer"] or messages
