"""The Responses API's items: from our messages, and from its stream."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from subflows.models.protocol import Message, Request
from subflows.models.wire.received import ANSWER_TAKEN, INVALID_JSON, Received, as_object
from subflows.models.wire.sdk_stream import BrokenReply, Item, SdkStream

RECEIVED = Received("reasoning_items", ("reasoning",), "function_call", "call_id")
BREAKPOINT = "prompt_cache_breakpoint"


def input_items(messages: Sequence[Message], *, is_stored: bool) -> list[Item]:
    """The API's `input`. `is_stored` says that the provider keeps replies, and so can find an item by its id."""
    items: list[Item] = []
    for message in messages:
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
    # An item's id ties it to the reasoning before it, so the ids go too.
    others = [item for item in items if item.get("type") != "reasoning"]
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


class ResponseStream(SdkStream):
    """Its final object is a `Response`. Each item comes whole when it is done, so deltas are only a fallback."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._response: dict[str, Any] | None = None
        self._done: list[tuple[object, Item]] = []  # each with its index
        self._is_commentary = False  # of the message that is being written
        self._text: list[str] = []  # without commentary
        self._arguments: dict[object, list[str]] = {}

    def _take(self, event: Item) -> None:
        match event["type"]:
            case "response.output_text.delta" if self._is_commentary:
                self._say("reasoning", event["delta"])
            case "response.output_text.delta" if event["delta"]:
                self._say("text", event["delta"])
                self._text.append(event["delta"])
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
                self._say("reasoning", event["delta"])
            case "response.refusal.delta":
                self._reader.keep(len(event["delta"]))
            case "response.function_call_arguments.delta" if event["delta"]:
                self._reader.keep(len(event["delta"]))
                self._arguments.setdefault(event.get("output_index"), []).append(event["delta"])
            case "response.output_item.added":
                self._is_commentary = event["item"].get("phase") == "commentary"
            case "response.output_item.done":
                self._reader.keep(len(event["item"].get("encrypted_content") or ""))
                self._done.append((event.get("output_index"), event["item"]))
            case "response.completed" | "response.incomplete" | "response.failed":
                self._response = {"status": event["type"].removeprefix("response."), **event["response"]}
                self._has_ended = True

    def _assemble(self) -> Mapping[str, Any]:
        if self._response is None:
            raise BrokenReply("the stream ended before the model did")
        listed = self._response.get("output") or ()
        indexed = self._done if len(self._done) >= len(listed) else list(enumerate(listed))
        for place, (index, item) in enumerate(indexed):
            if item["type"] == "function_call":
                self._calls.add(index=place, id=item.get("call_id"), name=item.get("name"))
                is_blank = item.get("arguments") in (None, "", "{}")
                streamed = self._arguments.get(index) if is_blank and index is not None else None
                for piece in streamed or [item.get("arguments", "")]:
                    self._calls.add(index=place, arguments=piece)
        output = [
            item if call is None else {**item, "call_id": call.id, "name": call.name, "arguments": call.arguments}
            for item, call in self._with_calls([item for _, item in indexed], "function_call")
        ]
        if self._text and not any(item["type"] == "message" for item in output):
            content = [{"type": "output_text", "text": "".join(self._text), "annotations": []}]
            output.append({"type": "message", "role": "assistant", "content": content})
        return {**self._response, "output": output}
