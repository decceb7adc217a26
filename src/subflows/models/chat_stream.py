"""OpenAI's stream of chat completion chunks, from bytes to a `Reply`."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any, Literal

from subflows.core.results import Usage
from subflows.models import wire
from subflows.models.protocol import Reply, ToolCall
from subflows.models.remote import priced

_REASONING = ("reasoning_content", "reasoning")


class StreamError(Exception):
    """The stream ended early, or with an error. The text is the server's, and may quote a key."""


class ChatStream:
    def __init__(self, send: Callable[[Literal["text", "reasoning"], str], None]) -> None:
        self.done = False
        self._send = send
        self._line = bytearray()
        self._text: list[str] = []
        self._refusal: list[str] = []
        self._reasoning: dict[str, list[str]] = {}
        self._details: list[dict[str, Any]] = []
        self._calls: list[ToolCall] = []
        self._by_index: dict[object, ToolCall] = {}
        self._call_extras: dict[str, Any] = {}
        self._finish: str | None = None
        self._usage: Any = None

    def feed(self, data: bytes) -> bool:
        """Take more of the body, and say whether it held more than the comments that keep a connection alive."""
        if (end := data.rfind(b"\n")) < 0:
            self._line += data
            return self._line.startswith(b"data:")
        lines = (self._line + data[:end]).splitlines()
        self._line = bytearray(data[end + 1 :])
        heard = False
        for line in lines:
            field, _, value = line.partition(b":")
            if field == b"error":
                raise StreamError(value.decode(errors="replace"))
            if field == b"data" and (value := value.strip()):
                heard = True
                if value == b"[DONE]":
                    self.done = True
                else:
                    self.take(value.decode(errors="replace"))
        return heard

    def take(self, text: str) -> None:
        """One chunk, or the whole reply of a server that doesn't stream."""
        try:
            chunk = json.loads(text)
            if chunk.get("error") or chunk.get("object") == "error":
                raise StreamError(text)
            self._usage = chunk.get("usage") or self._usage
            pieces = self._choice(chunk["choices"][0]) if chunk.get("choices") else []
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
            raise StreamError(f"this is no part of a chat completion: {text}") from None
        for kind, piece in pieces:
            self._send(kind, piece)

    def reply(self, price: tuple[float, float] | None) -> Reply:
        if self._finish is None or self._finish in wire.FAILED:
            raise StreamError("the stream ended before the model did")
        extra: dict[str, Any] = {}
        if self._calls:  # reasoning is wanted back only while a model is using tools
            extra = {field: "".join(pieces) for field, pieces in self._reasoning.items()}
        if self._details:
            extra["reasoning_details"] = self._details
        if self._call_extras:
            extra[wire.CALL_EXTRAS] = self._call_extras
        finish = "refusal" if self._refusal else wire.finish(self._finish)
        return Reply("".join(self._text or self._refusal), self._calls, self._priced(price), finish, extra or None)

    def _choice(self, choice: Any) -> list[tuple[Literal["text", "reasoning"], str]]:
        self._finish = choice.get("finish_reason") or self._finish
        delta = choice.get("delta") or choice.get("message") or {}
        pieces: list[tuple[Literal["text", "reasoning"], str]] = []
        for field in _REASONING:
            if piece := delta.get(field):
                self._reasoning.setdefault(field, []).append(piece := _text_of(piece))
                pieces.append(("reasoning", piece))
                break  # some servers send the same under both names
        if piece := _text_of(delta.get("content") or ""):
            self._text.append(piece)
            pieces.append(("text", piece))
        if piece := delta.get("refusal"):
            self._refusal.append(_text_of(piece))
        for detail in delta.get("reasoning_details") or ():
            self._add_detail(detail)
        for part in delta.get("tool_calls") or ():
            self._add_to_call(part)
        return pieces

    def _add_detail(self, detail: dict[str, Any]) -> None:
        """A gateway streams a signed block of reasoning in pieces, and wants it back whole."""
        last = self._details[-1] if self._details else {}
        if detail.get("type") == last.get("type") == "reasoning.text" and detail.get("index") == last.get("index"):
            text = (last.get("text") or "") + (detail.get("text") or "")
            last |= {key: value for key, value in detail.items() if value} | {"text": text}
        else:
            self._details.append(detail)

    def _add_to_call(self, part: dict[str, Any]) -> None:
        # Some servers give every call the same index, or none, so a new id starts a new call too.
        function, id, index = part.get("function") or {}, str(part.get("id") or ""), part.get("index")
        call = self._by_index.get(index)
        if call is None or (function.get("name") and (index is None or (id and call.id and id != call.id))):
            call = self._by_index[index] = ToolCall("", "")
            self._calls.append(call)
        call.id = call.id or id
        call.name = call.name or str(function.get("name") or "")
        if arguments := function.get("arguments"):
            call.arguments += arguments if isinstance(arguments, str) else json.dumps(arguments)
        if signed := part.get("extra_content"):
            self._call_extras[call.id] = {"extra_content": signed}

    def _priced(self, price: tuple[float, float] | None) -> Usage | None:
        match self._usage:
            case {"prompt_tokens": int(read), "completion_tokens": int(written)} if read > 0 and written >= 0:
                if isinstance(total := self._usage.get("total_tokens"), int):
                    written = max(written, total - read)  # some count reasoning only in the total
                cost = self._usage.get("cost")
                if price is None and isinstance(cost, float) and cost > 0:
                    return Usage(read, written, cost)
                return priced(read, written, price)
        return None


def _text_of(content: Any) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
