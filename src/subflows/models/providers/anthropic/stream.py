"""The Messages API's stream of content blocks."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from subflows.models.pricing.counts import Counts, value_at
from subflows.models.protocol import Reply, ToolCall
from subflows.models.providers.anthropic.messages import RECEIVED
from subflows.models.providers.anthropic.usage import counts_in, provider_calls
from subflows.models.wire import endings
from subflows.models.wire.failures import StreamError
from subflows.models.wire.received import as_object
from subflows.models.wire.requests import Exchange
from subflows.models.wire.sources import Source, citations, objects_in
from subflows.models.wire.streams import Event, Item, ReplyStream
from subflows.models.wire.thinking import THINKING

_DELTA_FIELDS = {"text_delta": "text", "thinking_delta": "thinking", "signature_delta": "signature"}
_PAUSES = ("pause_turn", "compaction")
_INPUT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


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
        if usage and usage.get("iterations"):  # the opening's counts were of the first pass, which may be a compaction
            self._usage |= {field: usage[field] for field in _INPUT_COUNTS if usage.get(field) is not None}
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
        elif kind == "compaction_delta":  # it comes whole
            self._count(len(json.dumps(delta)))
            block |= {field: value for field, value in delta.items() if field != "type"}

    def _reply(self) -> Reply:
        reason = self._message.get("stop_reason")
        if not reason:
            raise StreamError(endings.ENDED_EARLY)
        finish = "paused" if reason in _PAUSES else endings.finish(reason, is_closed_set=True)
        blocks = self._whole_blocks()
        if finish != "stop":  # thinking that was cut off has no signature, and can't go back
            blocks = [block for block in blocks if block["type"] != "thinking" or block.get("signature")]
        text = "".join(block["text"] for block in blocks if block["type"] == "text")
        calls = [ToolCall(use["name"], use["input"], use["id"]) for use in blocks if use["type"] == "tool_use"]
        if reason == "tool_use" and not calls:
            raise StreamError(endings.NO_CALL_CAME)

        reply = Reply(text, calls, None, finish, RECEIVED.keep(blocks))
        reply.citations = citations(_sources(blocks))
        reply.provider_calls = tuple(provider_calls(blocks))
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
                block[field] = as_object(text) if field == "input" else (block.get(field) or "") + text
        return [
            block if call is None else {**block, "id": call.id, "name": call.name, "input": call.arguments}
            for block, call in self._with_calls([block for block, _ in self._blocks], "tool_use")
        ]

    def _counts(self) -> Counts | None:
        return counts_in(self._usage, self._message, [block for block, _ in self._blocks])


def _sources(blocks: Sequence[Item]) -> Iterator[Source]:
    """A citation of a page that was fetched has only the page's title."""
    pages: dict[object, object] = {}
    for block in blocks:
        if block["type"] == "web_fetch_tool_result" and (title := value_at(block, "content.content.title")):
            pages[title] = value_at(block, "content.url")
        for cited in objects_in(block.get("citations")):
            title = cited.get("title") or cited.get("document_title")
            yield cited.get("url") or cited.get("source") or pages.get(title), title, cited.get("cited_text")


def _as_if_streamed(block: Item) -> Item:
    """A whole block, checked for what a stream would fill in later."""
    if block["type"] == "text":
        return {**block, "text": block["text"]}
    if block["type"] == "tool_use" and not isinstance(block["input"], str):
        return {**block, "input": json.dumps(block["input"], ensure_ascii=False)}
    return block
