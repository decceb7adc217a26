"""Our messages as the Messages API's content blocks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from subflows.models.protocol import Message
from subflows.models.wire.received import ANSWER_TAKEN, Received, as_object
from subflows.models.wire.streams import Item
from subflows.models.wire.thinking import THINKING

RECEIVED = Received(THINKING, ("thinking", "redacted_thinking"), "tool_use", "id")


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
