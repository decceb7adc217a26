"""The turns that a conversation needs on the wire, and that it does not have itself.

They are added last, since the marks for a cache go by a message's place in the conversation.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

from subflows.models.protocol import PAUSED, Message

GO_ON = "Go on."
_MARK = "cache_control"


def continued(messages: Sequence[Message], goes_on: Callable[[Message], bool] = lambda message: False) -> list[Message]:
    """With a user's turn after each paused reply, unless its provider `goes_on` from that reply by itself."""
    sent = []
    for message in messages:
        is_paused = PAUSED in message
        if is_paused:
            message = {field: value for field, value in message.items() if field != PAUSED}
        if not is_paused or goes_on(message):
            sent.append(message)
        elif message["content"]:
            sent += [message, {"role": "user", "content": GO_ON}]
    return sent


def with_images_after_results(messages: Sequence[Message], *, needs_reply: bool) -> list[Message]:
    """A chat format's tool message takes only text, so a turn's images follow its last result, as the user's.

    Args:
        needs_reply: The server refuses a user's message straight after a tool's.
    """
    sent: list[Message] = []
    for role, group in groupby(messages, lambda message: message["role"]):
        if role != "tool":
            sent += group
            continue
        shown: list[dict[str, Any]] = []
        sent += [_as_text(result, shown) for result in group]
        if not shown:
            continue
        pictures = {"role": "user", "content": shown}
        if _MARK in sent[-1]:  # the turn now ends later
            sent[-1] = dict(sent[-1])
            pictures[_MARK] = sent[-1].pop(_MARK)
        if needs_reply:
            sent.append({"role": "assistant", "content": "I will look at the images."})
        sent.append(pictures)
    return sent


def _as_text(result: Message, shown: list[dict[str, Any]]) -> Message:
    """The result with a number for each of its images, which are added to `shown` under those numbers."""
    content = result["content"]
    if isinstance(content, str):
        return result
    if all(part["type"] == "text" for part in content) and any(_MARK in part for part in content):
        return result  # it was cut for a cache, by a server that takes parts
    lines = []
    for part in content:
        if part["type"] == "text":
            lines.append(part["text"])
            continue
        label = f"Image {len(shown) // 2 + 1}"
        lines.append(f"[{label} follows the results.]")
        shown += [{"type": "text", "text": f"{label}, from a tool's result and not from the user:"}, part]
    return {**result, "content": "\n".join(lines)}
