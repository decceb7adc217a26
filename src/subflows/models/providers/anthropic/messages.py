"""Our messages as the Messages API's content blocks."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from subflows.models.protocol import Message
from subflows.models.search import WEB_SEARCH
from subflows.models.wire.received import ANSWER_TAKEN, AS_RECEIVED, Received, as_object
from subflows.models.wire.streams import Item
from subflows.models.wire.thinking import THINKING
from subflows.models.wire.turns import GO_ON, continued

Turn = dict[str, Any]

RECEIVED = Received(THINKING, ("thinking", "redacted_thinking"), "tool_use", "id")
_PROVIDERS_CALLS = ("server_tool_use", "mcp_tool_use")


def turns(messages: Sequence[Message], tool_names: Collection[str | None]) -> list[Turn]:
    """The API's `messages`. A paused reply of the model's own stays the last, as it came, so that its turn goes on."""
    messages = continued(messages, goes_on=lambda message: AS_RECEIVED in message)
    written = []
    for message in messages:
        is_paused = message is messages[-1] and message["role"] == "assistant"
        for role, blocks in _turns_of(message):
            blocks = list(filter(_says_something, blocks))
            if blocks and message["role"] in (role, "tool") and not is_paused:
                _mark_end(blocks, message)
            written.append((role, blocks))
    joined = _joined(written)
    broken = _broken_uses(joined, tool_names)
    if not broken:
        return joined
    kept = [(turn["role"], _without_uses(turn["content"], broken)) for turn in joined]
    if kept[-1][0] == "assistant" and kept[-1][1] != joined[-1]["content"]:  # it can't go on by itself any more
        kept.append(("user", _content(GO_ON)))
    return _joined(kept)


def _says_something(block: Item) -> bool:
    """The API refuses blank text."""
    return block["type"] != "text" or bool(block["text"].strip())


def _joined(written: Sequence[tuple[str, list[Item]]]) -> list[Turn]:
    """Neighbours of one role are joined, since a turn's tool results must be in one message."""
    joined: list[Turn] = []
    for role, blocks in written:
        if all(block["type"] in RECEIVED.reasoning_types for block in blocks):
            continue  # the API refuses a message that says nothing
        if joined and joined[-1]["role"] == role:
            joined[-1]["content"] += blocks
        else:
            joined.append({"role": role, "content": blocks})
    return joined


def _broken_uses(joined: Sequence[Turn], tool_names: Collection[str | None]) -> set[str]:
    """The ids of the uses of the provider's own tools that lack their call or their result, which the API refuses.

    A call may wait for its result only while its tool is offered, and the user has said nothing since.
    """
    waiting: dict[str, Item] = {}
    broken: set[str] = set()
    for turn in joined:
        for block in turn["content"]:
            if block["type"] in _PROVIDERS_CALLS:
                waiting[block["id"]] = block
            elif turn["role"] == "user":
                if block["type"] != "tool_result":
                    broken.update(waiting)
            elif "tool_use_id" in block and waiting.pop(block["tool_use_id"], None) is None:
                broken.add(block["tool_use_id"])
    if WEB_SEARCH not in tool_names:  # the provider's other tools are the model's own, and so in every request
        broken.update(id for id, call in waiting.items() if call["name"] == WEB_SEARCH)
    return broken


def _without_uses(blocks: list[Item], ids: Collection[str]) -> list[Item]:
    kept = [block for block in blocks if block.get("id") not in ids and block.get("tool_use_id") not in ids]
    if any(block.get("tool_use_id") in ids for block in blocks):  # its citations would lead nowhere
        return [{field: value for field, value in block.items() if field != "citations"} for block in kept]
    return kept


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
    if not isinstance(content, str):
        content = list(filter(_says_something, _content(content)))
    return {"type": "tool_result", "tool_use_id": id, "content": content}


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
