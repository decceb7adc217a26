"""The Messages API's content blocks: from our messages, and from its stream."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from subflows.models.protocol import Message, Request
from subflows.models.wire.bound_thinking import THINKING
from subflows.models.wire.received import ANSWER_TAKEN, Received, as_object
from subflows.models.wire.sdk_stream import BrokenReply, Item, SdkStream

RECEIVED = Received(THINKING, ("thinking", "redacted_thinking"), "tool_use", "id")

_DELTA_FIELDS = {"text_delta": "text", "thinking_delta": "thinking", "signature_delta": "signature"}


def turns(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """The API's `messages`. Neighbours of one role are joined, since a turn's tool results must be in one message."""
    joined: list[dict[str, Any]] = []
    for message in messages:
        for role, blocks in _turns_of(message):
            blocks = [block for block in blocks if block["type"] != "text" or block["text"].strip()]
            if all(block["type"] in RECEIVED.reasoning_types for block in blocks):
                continue  # the API refuses blank text, and a message that says nothing
            if role == message["role"] or message["role"] == "tool":
                _mark_end(blocks, message)
            if joined and joined[-1]["role"] == role:
                joined[-1]["content"] += blocks
            else:
                joined.append({"role": role, "content": blocks})
    return joined


def _mark_end(blocks: list[Item], message: Message) -> None:
    """Move a message's cache mark to its last block. Thinking can't carry one."""
    if "cache_control" in message and blocks[-1]["type"] not in RECEIVED.reasoning_types:
        blocks[-1] = {**blocks[-1], "cache_control": message["cache_control"]}


def _turns_of(message: Message) -> Iterator[tuple[str, list[Item]]]:
    if message["role"] == "tool":
        yield "user", [_result(message["tool_call_id"], message["content"])]
    elif message["role"] != "assistant":
        is_blank = isinstance(message["content"], str) and not message["content"].strip()
        yield "user", _content("(no text)" if is_blank else message["content"])
    elif received := RECEIVED.items(message):
        blocks, answers = received
        yield "assistant", [_with_parsed_input(block) for block in blocks]
        yield "user", [_result(id, ANSWER_TAKEN) for id in answers]
    else:
        uses = [
            {
                "type": "tool_use",
                "id": call["id"],
                "name": call["function"]["name"],
                "input": call["function"]["arguments"],
            }
            for call in message.get("tool_calls", ())
        ]
        yield "assistant", [*message.get(THINKING, ()), *_content(message["content"]), *map(_with_parsed_input, uses)]


def _result(id: str, content: str | Sequence[Item]) -> Item:
    return {
        "type": "tool_result",
        "tool_use_id": id,
        "content": content if isinstance(content, str) else _content(content),
    }


def _content(content: str | Sequence[Item] | None) -> list[Item]:
    if content is None or isinstance(content, str):
        return [{"type": "text", "text": content or ""}]
    return list(map(_block, content))


def _block(part: Item) -> Item:
    mark = {"cache_control": part["cache_control"]} if "cache_control" in part else {}
    if part["type"] == "image_url":
        return {"type": "image", "source": _source(part["image_url"]["url"]), **mark}
    if part["type"] == "file":
        file = part["file"]
        return {"type": "document", "source": _source(file["file_data"]), "title": file["filename"], **mark}
    return part


def _source(url: str) -> Item:
    if not url.startswith("data:"):
        return {"type": "url", "url": url}
    media_type, _, data = url.removeprefix("data:").partition(";base64,")
    return {"type": "base64", "media_type": media_type, "data": data}


def _with_parsed_input(block: Item) -> Item:
    """A call's input is kept as the text that the model wrote. The API takes it back only as an object."""
    return {**block, "input": as_object(block["input"])} if block["type"] == "tool_use" else block


class MessageStream(SdkStream):
    """Its final object is a `Message`, in which each tool call's `input` is still JSON text."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._message: dict[str, Any] = {}
        self._usage: dict[str, Any] = {}
        self._blocks: list[tuple[Item, dict[str, list[str]]]] = []  # each with the pieces of its growing fields
        self._by_index: dict[object, tuple[Item, dict[str, list[str]]]] = {}

    def _take(self, event: Item) -> None:
        match event["type"]:
            case "content_block_delta":
                self._grow(event.get("index"), event["delta"])
            case "content_block_start":
                self._start(event.get("index"), event["content_block"])
            case "message_start":
                self._message = event["message"]
                self._count(self._message.get("usage"))
            case "message_delta":
                self._message |= {field: value for field, value in event["delta"].items() if value is not None}
                self._count(event.get("usage"))
            case "message_stop":
                self._has_ended = True

    def so_far(self) -> Mapping[str, Any]:
        has_stopped = isinstance(self._message, dict) and self._message.get(
            "stop_reason"
        )  # the output is counted only then
        return {"usage": self._usage if has_stopped else {**self._usage, "output_tokens": 0}}

    def _count(self, usage: Mapping[str, Any] | None) -> None:
        self._usage |= {field: count for field, count in (usage or {}).items() if count or field not in self._usage}

    def _start(self, index: object, block: Item) -> None:
        self._by_index[index] = (block, {})
        self._blocks.append(self._by_index[index])
        if block["type"] == "tool_use":
            arguments = block.get("input") or None
            self._reader.keep(
                self._calls.add(index=index, id=block.get("id"), name=block.get("name"), arguments=arguments)
            )
        elif block["type"] == "text":
            self._say("text", block.setdefault("text", ""))
        elif block["type"] == "thinking":
            self._say("reasoning", block.setdefault("thinking", ""))
        else:
            self._reader.keep(len(json.dumps(block)))

    def _grow(self, index: object, delta: Item) -> None:
        block, pieces = self._by_index.get(index) or self._blocks[-1]
        kind = delta["type"]
        if field := _DELTA_FIELDS.get(kind):
            piece = delta[field]
            if field == "signature":
                self._reader.keep(len(piece))
            else:
                self._say("text" if field == "text" else "reasoning", piece)
            if piece:
                pieces.setdefault(field, []).append(piece)
        elif kind == "input_json_delta" and block["type"] == "tool_use":
            self._reader.keep(self._calls.add(index=index, arguments=delta["partial_json"]))
        elif kind == "input_json_delta" and (piece := delta["partial_json"]):  # a tool that the provider runs
            self._reader.keep(len(piece))
            pieces.setdefault("input", []).append(piece)
        elif kind == "citations_delta":
            self._reader.keep(len(json.dumps(delta)))
            block["citations"] = block.get("citations") or []
            block["citations"].append(delta["citation"])

    def _assemble(self) -> Mapping[str, Any]:
        if not self._message.get("stop_reason"):
            raise BrokenReply("the stream ended before the model did")
        for block, pieces in self._blocks:
            for field, parts in pieces.items():
                text = "".join(parts)
                block[field] = json.loads(text) if field == "input" else (block.get(field) or "") + text
        content = [
            block if call is None else {**block, "id": call.id, "name": call.name, "input": call.arguments}
            for block, call in self._with_calls([block for block, _ in self._blocks], "tool_use")
        ]
        return {**self._message, "content": content, "usage": self._usage}
