"""OpenAI's stream of chat completion chunks."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from subflows.models.pricing.prices import Counts
from subflows.models.protocol import Reply, ToolCall
from subflows.models.wire import endings
from subflows.models.wire.failures import ErrorEvent, StreamError
from subflows.models.wire.requests import CALL_EXTRAS, Exchange
from subflows.models.wire.streams import Event, ReplyStream
from subflows.models.wire.thinking import DETAILS, REASONING
from subflows.models.wire.tool_calls import is_json_object

_DETAIL_TEXT = {"reasoning.text": "text", "reasoning.summary": "summary"}
_BLANK_CHUNK = {"id": "chatcmpl", "object": "chat.completion.chunk", "created": 0, "model": ""}


class ChatStream(ReplyStream):
    def __init__(self, exchange: Exchange) -> None:
        super().__init__(exchange)
        self._first_chunk: Mapping[str, Any] = {}
        self._usage: Any = None
        self._service_tier: str | None = None
        self._text: list[str] = []
        self._refusal: list[str] = []
        self._reasoning: dict[str, list[str]] = {}
        self._details: list[tuple[dict[str, Any], list[str]]] = []  # each with the pieces of its text
        self._finish: str | None = None
        self._was_counted = False  # the usage came after all of the reply

    def _take(self, event: Event) -> None:
        chunk, size = event.data, self.size
        self._first_chunk = self._first_chunk or chunk
        if chunk.get("choices"):
            self._take_choice(chunk["choices"][0])
        has_grown = self.size > size
        if has_grown:
            self._was_counted = False
        if usage := chunk.get("usage") or chunk.get("x_groq", {}).get("usage"):
            self._usage = usage
            self._was_counted = not has_grown
            self._service_tier = chunk.get("service_tier")
            self.is_ollama = chunk.get("system_fingerprint") == "fp_ollama"

    def _counts(self) -> Counts | None:
        return counts_in(self._usage, self._service_tier)

    def _reply(self) -> Reply:
        text = "".join(self._text or self._refusal)
        signed_calls = self._calls.calls_with_extras()
        calls = [call for call, _ in signed_calls]
        if self._finish is None and not self._ended_without_a_reason(text, calls):
            raise StreamError(endings.ENDED_EARLY)
        if self._finish == "tool_calls" and not calls and not any(mark in text for mark in "{<("):
            raise StreamError(endings.NO_CALL_CAME)

        extra: dict[str, Any] = {field: "".join(pieces) for field, pieces in self._reasoning.items()}
        reasoning = next(iter(extra.values()), "")
        if self._details:
            extra[DETAILS] = [_whole_detail(*each) for each in self._details]
        if call_extras := {call.id: fields for call, fields in signed_calls if fields}:
            extra[CALL_EXTRAS] = call_extras
        finish = "refusal" if self._refusal else endings.finish(self._finish or "stop")
        reply = Reply(text, calls, None, finish, extra or None)
        endings.recover_answer(reply, self._exchange.request, reasoning, self.counts)
        return reply

    def shortest_form(self) -> bytes:
        """The reply as the shortest stream, which has none of a server's slips."""
        reply = self.reply()
        delta: dict[str, Any] = {"role": "assistant", "content": reply.text}
        for index, call in enumerate(reply.tool_calls):
            function = {"name": call.name, "arguments": call.arguments}
            part = {"index": index, "id": call.id, "type": "function", "function": function}
            delta.setdefault("tool_calls", []).append(part)
        reason = {"length": "length", "refusal": "content_filter"}.get(reply.finish, "stop")
        chunks: list[dict[str, Any]] = [
            {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
            {"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]},
        ]
        if self._usage:
            chunks.append({"choices": [], "usage": self._usage})
        head = {field: self._first_chunk.get(field) or blank for field, blank in _BLANK_CHUNK.items()}
        if self._service_tier:
            head["service_tier"] = self._service_tier
        events = [json.dumps(head | chunk) for chunk in chunks]
        return "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"]).encode()

    def _ended_without_a_reason(self, text: str, calls: list[ToolCall]) -> bool:
        """A gateway also sends `[DONE]` when its provider broke off, so something else must show a whole reply."""
        if not self.has_ended or not (text or calls):
            return False
        if self._was_counted:
            return True
        return all(map(is_json_object, [call.arguments for call in calls] or [text]))

    def _take_choice(self, choice: Any) -> None:
        if choice.get("error"):
            raise ErrorEvent({"error": choice["error"]})
        self._note_finish(choice.get("finish_reason"))
        if (native := choice.get("native_finish_reason")) and not endings.is_plain_stop(str(native)):
            self._note_finish(native)  # a gateway calls some of its provider's failures "stop"
        delta = choice.get("delta") or choice.get("message") or {}
        thought, text = _split_content(delta.get("content") or choice.get("text") or "")
        field = next((field for field in REASONING if delta.get(field)), None)  # some send both, alike
        if field:
            thought = _text_of(delta[field])
        if thought:
            self._say("reasoning", thought)
            self._reasoning.setdefault(field or REASONING[0], []).append(thought)
        if text:
            self._say("text", text)
            self._text.append(text)
        if refusal := _text_of(delta.get("refusal") or ""):
            self._count(len(refusal))
            self._refusal.append(refusal)
        for detail in delta.get(DETAILS) or ():
            self._count(self._add_detail(detail))
        for part in delta.get("tool_calls") or ():
            self._take_call(part, part.get("function") or {})
        if function := delta.get("function_call"):  # the older form
            self._take_call({}, function)

    def _note_finish(self, reason: object) -> None:
        """A later "stop" does not undo an earlier reason."""
        if reason and (self._finish is None or endings.is_plain_stop(self._finish)):
            self._finish = str(reason)

    def _add_detail(self, detail: dict[str, Any]) -> int:
        """A gateway streams a signed block of reasoning in pieces, and wants it back whole."""
        field = _DETAIL_TEXT.get(detail.get("type", ""))
        last = self._details[-1][0] if self._details else {}
        is_same_block = all(detail.get(key) == last.get(key) for key in ("type", "index"))
        if field and is_same_block:
            last |= {key: value for key, value in detail.items() if value}
        else:
            self._details.append((detail, []))
        if field:
            self._details[-1][1].append(_text_of(detail.get(field) or ""))
        return sum(len(detail.get(key) or "") for key in ("text", "summary", "signature", "data"))

    def _take_call(self, part: Mapping[str, Any], function: Mapping[str, Any]) -> None:
        signed = part.get("extra_content")
        self._add_to_call(
            index=part.get("index"),
            id=part.get("id"),
            name=function.get("name"),
            arguments=function.get("arguments"),
            extra={"extra_content": signed} if signed else None,
        )


def counts_in(usage: object, service_tier: str | None = None) -> Counts | None:
    """What a chat completion's `usage` says."""
    match usage:
        case {"prompt_tokens": int(read), "completion_tokens": int(written)} if read > 0 and written >= 0:
            pass
        case _:
            return None
    uncounted = max(0, _number(usage, "total_tokens") - read - written)  # some count reasoning only in the total
    return Counts(
        read,
        written + uncounted,
        cache_read=_number(usage, "prompt_tokens_details.cached_tokens", "prompt_cache_hit_tokens", "cached_tokens"),
        cache_write=_number(usage, "prompt_tokens_details.cache_write_tokens", "cache_creation_input_tokens"),
        reasoning=_number(usage, "completion_tokens_details.reasoning_tokens", "reasoning_tokens") or uncounted,
        cost=_cost(usage),
        service_tier=service_tier,
    )


def _whole_detail(detail: dict[str, Any], pieces: list[str]) -> dict[str, Any]:
    return {**detail, _DETAIL_TEXT[detail["type"]]: "".join(pieces)} if pieces else detail


def _split_content(content: Any) -> tuple[str, str]:
    """The reasoning and the text. Mistral and Databricks send both as parts of the content."""
    if isinstance(content, str):
        return "", content
    thoughts = (_text_of(part.get("thinking") or part.get("summary") or "") for part in content)
    return "".join(thoughts), _text_of(content)


def _text_of(content: Any) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _at(value: object, path: str) -> object:
    for field in path.split("."):
        value = value.get(field) if isinstance(value, dict) else None
    return value


def _number(usage: object, *paths: str) -> int:
    return next((count for path in paths if isinstance(count := _at(usage, path), int) and count > 0), 0)


def _cost(usage: object) -> float | None:
    """In US dollars. With the user's own key, OpenRouter's `cost` is only its fee."""
    paths = ["cost", "cost.total_cost"]
    if _at(usage, "is_byok"):
        paths.append("cost_details.upstream_inference_cost")
    amounts = [amount for path in paths if isinstance(amount := _at(usage, path), int | float) and 0 <= amount < 1e6]
    return float(sum(amounts)) if amounts else None
