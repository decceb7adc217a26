"""OpenAI's stream of chat completion chunks, from bytes to a `Reply`."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from subflows.models.protocol import Reply, ToolCall
from subflows.models.wire import endings, requests
from subflows.models.wire.streams import ErrorEvent, Event, EventReader, StreamError, ToolCallAssembler, is_json_object

Send = Callable[[Literal["text", "reasoning"], str], None]
Piece = tuple[Literal["text", "reasoning"], str]

_DETAIL_TEXT = {"reasoning.text": "text", "reasoning.summary": "summary"}


@dataclass(frozen=True, slots=True)
class Counts:
    """What a chat completion's `usage` says."""

    input: int
    output: int
    cache_read: int
    cache_write: int
    reasoning: int
    cost: float | None

    @staticmethod
    def of(usage: object) -> Counts | None:
        match usage:
            case {"prompt_tokens": int(read), "completion_tokens": int(written)} if read > 0 and written >= 0:
                pass
            case _:
                return None
        uncounted = max(0, _number(usage, "total_tokens") - read - written)  # some count reasoning only in the total
        cached = ("prompt_tokens_details.cached_tokens", "prompt_cache_hit_tokens", "cached_tokens")
        writes = ("prompt_tokens_details.cache_write_tokens", "cache_creation_input_tokens")
        reasoning = _number(usage, "completion_tokens_details.reasoning_tokens", "reasoning_tokens") or uncounted
        return Counts(
            read, written + uncounted, _number(usage, *cached), _number(usage, *writes), reasoning, _cost(usage)
        )


class ChatStream:
    """One reply. `feed` it the body's bytes, or `take` the events of `reader`."""

    def __init__(self, send: Send, tools: Collection[str] = (), reader: EventReader | None = None) -> None:
        self.reader = reader or EventReader()
        self.done = False
        self.usage: Any = None
        self.service_tier: str | None = None
        self.is_ollama = False
        self._send = send
        self._text: list[str] = []
        self._refusal: list[str] = []
        self._reasoning: dict[str, list[str]] = {}
        self._details: list[tuple[dict[str, Any], list[str]]] = []  # each with the pieces of its text
        self._calls = ToolCallAssembler(tools)
        self._finish: str | None = None
        self._counted_at = -1  # how much of the reply had come when its usage did

    def feed(self, data: bytes) -> bool:
        """Take more of the body, and say whether the reply grew."""
        before = self.reader.kept
        for event in self.reader.feed(data):
            self.take(event)
        return self.reader.kept > before

    def end(self) -> None:
        for event in self.reader.end():
            self.take(event)

    def take(self, event: Event) -> None:
        """One chunk, or the whole reply of a server that doesn't stream."""
        chunk = event.data
        if chunk == "[DONE]":
            self.done = True
        if self.done or event.name == "ping":
            return
        try:
            if event.name == "error" or chunk.get("error") or chunk.get("object") == "error":
                raise ErrorEvent(chunk)
            pieces = self._choice(chunk["choices"][0]) if chunk.get("choices") else []
            if usage := chunk.get("usage") or chunk.get("x_groq", {}).get("usage"):
                self.usage, self._counted_at = usage, self.reader.kept - bool(pieces)
                self.service_tier = chunk.get("service_tier")
                self.is_ollama = chunk.get("system_fingerprint") == "fp_ollama"
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
            raise StreamError(f"this is no part of a chat completion: {str(chunk)[:10_000]}") from None
        for kind, piece in pieces:
            self._send(kind, piece)

    @property
    def reasoning(self) -> str:
        return "".join(next(iter(self._reasoning.values()), ()))

    def reply(self) -> Reply:
        """The reply, without its usage. Raises `StreamError` if there is no whole one."""
        text = "".join(self._text or self._refusal)
        signed_calls = self._calls.calls_with_extras()
        calls = [call for call, _ in signed_calls]
        if self._finish is None and not self._ended_without_a_reason(text, calls):
            raise StreamError(endings.ENDED_EARLY)
        if self._finish == "tool_calls" and not calls and not any(mark in text for mark in "{<("):
            raise StreamError("the model stopped to call a tool, and no call came")

        extra: dict[str, Any] = {field: "".join(pieces) for field, pieces in self._reasoning.items()}
        if self._details:
            extra["reasoning_details"] = [_whole_detail(*each) for each in self._details]
        if call_extras := {call.id: fields for call, fields in signed_calls if fields}:
            extra[requests.CALL_EXTRAS] = call_extras
        finish = "refusal" if self._refusal else endings.finish(self._finish or "stop")
        return Reply(text, calls, None, finish, extra or None)

    def _ended_without_a_reason(self, text: str, calls: list[ToolCall]) -> bool:
        """A gateway also sends `[DONE]` when its provider broke off, so something else must show a whole reply."""
        if not self.done or not (text or calls):
            return False
        if self._counted_at == self.reader.kept:
            return True
        return all(map(is_json_object, [call.arguments for call in calls] or [text]))

    def _choice(self, choice: Any) -> list[Piece]:
        if choice.get("error"):
            raise ErrorEvent({"error": choice["error"]})
        self._note_finish(choice.get("finish_reason"))
        if (native := choice.get("native_finish_reason")) and not endings.is_plain_stop(str(native)):
            self._note_finish(native)  # a gateway calls some of its provider's failures "stop"
        delta = choice.get("delta") or choice.get("message") or {}
        thought, text = _split_content(delta.get("content") or choice.get("text") or "")
        pieces: list[Piece] = []
        field = next((field for field in requests.REASONING if delta.get(field)), None)  # some send both, alike
        if thought := _text_of(delta[field]) if field else thought:
            self._reasoning.setdefault(field or requests.REASONING[0], []).append(thought)
            pieces.append(("reasoning", thought))
        if text:
            self._text.append(text)
            pieces.append(("text", text))
        if refusal := _text_of(delta.get("refusal") or ""):
            self._refusal.append(refusal)
        size = len(thought) + len(text) + len(refusal)
        for detail in delta.get("reasoning_details") or ():
            size += self._add_detail(detail)
        for part in delta.get("tool_calls") or ():
            size += self._add_to_call(part, part.get("function") or {})
        if function := delta.get("function_call"):  # the older form
            size += self._add_to_call({}, function)
        self.reader.keep(size)
        return pieces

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

    def _add_to_call(self, part: Mapping[str, Any], function: Mapping[str, Any]) -> int:
        signed = part.get("extra_content")
        return self._calls.add(
            index=part.get("index"),
            id=part.get("id"),
            name=function.get("name"),
            arguments=function.get("arguments"),
            extra={"extra_content": signed} if signed else None,
        )


def as_stream(reply: Reply, usage: object, head: Mapping[str, Any]) -> bytes:
    """A whole reply as the shortest stream that has none of a server's slips. `head` has its id and model."""
    delta: dict[str, Any] = {"role": "assistant", "content": reply.text}
    if reply.tool_calls:
        delta["tool_calls"] = [
            {
                "index": at,
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
            for at, call in enumerate(reply.tool_calls)
        ]
    reason = {"length": "length", "refusal": "content_filter"}.get(reply.finish, "stop")
    chunks: list[dict[str, Any]] = [
        {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]},
    ]
    if usage:
        chunks.append({"choices": [], "usage": usage})
    return "".join([*(f"data: {json.dumps({**head, **chunk})}\n\n" for chunk in chunks), "data: [DONE]\n\n"]).encode()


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
