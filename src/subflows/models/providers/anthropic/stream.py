"""The Messages API's stream of content blocks."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from subflows.models.pricing.prices import Counts
from subflows.models.protocol import Reply, ToolCall
from subflows.models.providers.anthropic.messages import RECEIVED
from subflows.models.wire import endings
from subflows.models.wire.failures import StreamError
from subflows.models.wire.requests import Exchange
from subflows.models.wire.streams import Event, Item, ReplyStream
from subflows.models.wire.thinking import THINKING

_DELTA_FIELDS = {"text_delta": "text", "thinking_delta": "thinking", "signature_delta": "signature"}


class MessageStream(ReplyStream):
    def __init__(self, exchange: Exchange) -> None:
        super().__init__(exchange)
        self._message: dict[str, Any] = {}
        self._usage: dict[str, Any] = {}
        self._blocks: list[tuple[Item, dict[str, list[str]]]] = []  # each with the pieces of its growing fields
        self._by_index: dict[object, tuple[Item, dict[str, list[str]]]] = {}

    def _take(self, event: Event) -> None:
        data = event.data
        match data.get("type", "message"):
            case "content_block_delta":
                self._grow(data.get("index"), data["delta"])
            case "content_block_start":
                self._start(data.get("index"), data["content_block"])
            case "message_start":
                self._note(data["message"], data["message"].get("usage"))
            case "message_delta":
                self._note(data["delta"], data.get("usage"))
            case "message_stop":
                self.has_ended = True
            case "message":  # it was not streamed
                self.has_ended = True
                self._note(data, data.get("usage"))
                for index, block in enumerate(data["content"]):
                    self._start(index, _as_if_streamed(block))

    def _note(self, message: Mapping[str, Any], usage: Mapping[str, Any] | None) -> None:
        self._message |= {field: value for field, value in message.items() if value is not None}
        self._usage |= {field: count for field, count in (usage or {}).items() if count or field not in self._usage}

    def _start(self, index: object, block: Item) -> None:
        self._by_index[index] = (block, {})
        self._blocks.append(self._by_index[index])
        if block["type"] == "tool_use":
            arguments = block.get("input") or None
            self._add_to_call(index=index, id=block.get("id"), name=block.get("name"), arguments=arguments)
        elif block["type"] == "text":
            self._say("text", block.setdefault("text", ""))
        elif block["type"] == "thinking":
            self._say("reasoning", block.setdefault("thinking", ""))
        else:
            self._count(len(json.dumps(block)))

    def _grow(self, index: object, delta: Item) -> None:
        block, pieces = self._by_index.get(index) or self._blocks[-1]
        kind = delta["type"]
        if field := _DELTA_FIELDS.get(kind):
            piece = delta[field]
            if field == "signature":
                self._count(len(piece))
            else:
                self._say("text" if field == "text" else "reasoning", piece)
            if piece:
                pieces.setdefault(field, []).append(piece)
        elif kind == "input_json_delta" and block["type"] == "tool_use":
            self._add_to_call(index=index, arguments=delta["partial_json"])
        elif kind == "input_json_delta" and (piece := delta["partial_json"]):  # a tool that the provider runs
            self._count(len(piece))
            pieces.setdefault("input", []).append(piece)
        elif kind == "citations_delta":
            self._count(len(json.dumps(delta)))
            block["citations"] = block.get("citations") or []
            block["citations"].append(delta["citation"])

    def _reply(self) -> Reply:
        reason = self._message.get("stop_reason")
        if not reason:
            raise StreamError(endings.ENDED_EARLY)
        finish = endings.finish(reason, is_closed_set=True)
        blocks = self._whole_blocks()
        if finish != "stop":  # thinking that was cut off has no signature, and can't go back
            blocks = [block for block in blocks if block["type"] != "thinking" or block.get("signature")]
        text = "".join(block["text"] for block in blocks if block["type"] == "text")
        calls = [ToolCall(use["name"], use["input"], use["id"]) for use in blocks if use["type"] == "tool_use"]
        if reason == "tool_use" and not calls:
            raise StreamError(endings.NO_CALL_CAME)

        reply = Reply(text, calls, None, finish, RECEIVED.keep(blocks))
        if finish == "refusal":
            reply.text = self._message.get("stop_details", {}).get("explanation") or text
        elif finish == "stop" and not calls and not text.strip() and THINKING in (reply.extra or ()):
            reply.finish = "empty"
        return reply

    def _whole_blocks(self) -> list[Item]:
        """Each tool call's `input` is still JSON text."""
        for block, pieces in self._blocks:
            for field, parts in pieces.items():
                text = "".join(parts)
                block[field] = json.loads(text) if field == "input" else (block.get(field) or "") + text
        return [
            block if call is None else {**block, "id": call.id, "name": call.name, "input": call.arguments}
            for block, call in self._with_calls([block for block, _ in self._blocks], "tool_use")
        ]

    def _counts(self) -> Counts | None:
        usage = self._usage
        read = usage.get("cache_read_input_tokens") or 0
        written = usage.get("cache_creation_input_tokens") or 0
        input_tokens = (usage.get("input_tokens") or 0) + read + written
        if input_tokens <= 0:
            return None
        output_tokens = 0
        if self._message.get("stop_reason"):  # the output is counted only then
            output_tokens = max(0, usage.get("output_tokens") or 0)
        return Counts(
            input_tokens,
            output_tokens,
            cache_read=read,
            cache_write=written,
            cache_write_1h=(usage.get("cache_creation") or {}).get("ephemeral_1h_input_tokens") or 0,
            reasoning=(usage.get("output_tokens_details") or {}).get("thinking_tokens") or 0,
            speed=usage.get("speed"),
            region=usage.get("inference_geo"),
        )


def _as_if_streamed(block: Item) -> Item:
    """A whole block, checked for what a stream would fill in later."""
    if block["type"] == "text":
        return {**block, "text": block["text"]}
    if block["type"] == "tool_use" and not isinstance(block["input"], str):
        return {**block, "input": json.dumps(block["input"], ensure_ascii=False)}
    return block
