"""Our messages as the Responses API's items."""

from __future__ import annotations

import json
from collections.abc import Sequence

from subflows.models.protocol import Message
from subflows.models.wire.received import ANSWER_TAKEN, INVALID_JSON, Received, as_object
from subflows.models.wire.streams import Item
from subflows.models.wire.turns import continued

RECEIVED = Received("reasoning_items", ("reasoning",), "function_call", "call_id")
BREAKPOINT = "prompt_cache_breakpoint"


def input_items(messages: Sequence[Message], *, is_stored: bool) -> list[Item]:
    """The API's `input`. `is_stored` says that the provider keeps replies, and so can find an item by its id."""
    items: list[Item] = []
    for message in continued(messages):
        if message["role"] == "tool":
            items.append(_output(message["tool_call_id"], message["content"]))
        elif message["role"] != "assistant":
            items.append({"role": message["role"], "content": _content(message["content"])})
        else:
            written, answers = RECEIVED.items(message) or (_rebuilt(message), [])
            items += map(_with_valid_arguments, _acceptable(written, is_stored))
            items += [_output(id, ANSWER_TAKEN) for id in answers]
    return items


def _rebuilt(message: Message) -> list[Item]:
    items = list(message.get(RECEIVED.reasoning_field, ()))
    if message["content"]:
        items.append({"role": "assistant", "content": message["content"]})
    for call in message.get("tool_calls", ()):
        items.append({"type": "function_call", "call_id": call["id"], **call["function"]})
    return items


def _acceptable(items: list[Item], is_stored: bool) -> list[Item]:
    """Without the reasoning that the API refuses: any that nothing follows, or that is only an id it can't find."""
    while items and items[-1].get("type") == "reasoning":
        items = items[:-1]
    if is_stored or not any(map(_is_only_an_id, items)):
        return items
    # An item's id ties it to the reasoning before it, so the ids go too, and a search, which needs its id.
    others = [item for item in items if item.get("type") not in ("reasoning", "web_search_call")]
    return [{field: value for field, value in item.items() if field != "id"} for item in others]


def _with_valid_arguments(item: Item) -> Item:
    if item.get("type") != "function_call":
        return item
    arguments = as_object(item["arguments"])
    is_valid = bool(item["arguments"].strip()) and INVALID_JSON not in arguments
    return item if is_valid else {**item, "arguments": json.dumps(arguments)}


def _is_only_an_id(item: Item) -> bool:
    return item.get("type") == "reasoning" and not item.get("encrypted_content") and not item.get("content")


def _output(id: str, content: str | Sequence[Item]) -> Item:
    return {"type": "function_call_output", "call_id": id, "output": _content(content)}


def _content(content: str | Sequence[Item]) -> str | list[Item]:
    return content if isinstance(content, str) else list(map(_part, content))


def _part(part: Item) -> Item:
    mark = {BREAKPOINT: part[BREAKPOINT]} if BREAKPOINT in part else {}
    if part["type"] == "image_url":
        image = part["image_url"]
        return {"type": "input_image", "image_url": image["url"], "detail": image.get("detail", "auto"), **mark}
    if part["type"] == "file":
        return {"type": "input_file", **part["file"], **mark}
    return {**part, "type": "input_text"} if part["type"] == "text" else part
