"""Keeping a reply's blocks or items on its message, so that they go back to their model as they came, in order.

Messages stay in OpenAI's chat format, which every model class reads. The provider's own form is one more field beside
it. Reasoning is stored once, in the field where litellm looks for it, and only its place is marked among the items.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from subflows.models.protocol import EMIT_RESULT, PAUSED, Message, Request
from subflows.models.wire.requests import AUTHOR
from subflows.models.wire.streams import Item
from subflows.models.wire.thinking import BOUND_TO

INVALID_JSON = "invalid_json"
AS_RECEIVED = "as_received"
ANSWER_TAKEN = "Received."
"""The result of a call to `emit_result`, which the agent loop took as the answer. Every call needs a result."""


def as_object(arguments: str) -> dict[str, Any]:
    """A past call's arguments. Servers refuse any that are no JSON object, as a model's slip may be."""
    try:
        value = json.loads(arguments.strip() or "{}")
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        value = None
    return value if isinstance(value, dict) else {INVALID_JSON: arguments}


@dataclass(frozen=True, slots=True)
class Received:
    """How one API's items are kept."""

    reasoning_field: str
    reasoning_types: tuple[str, ...]
    call_type: str
    call_id: str
    """The field of a call that its result names."""

    def keep(self, items: Sequence[Item]) -> dict[str, Any]:
        """The fields for the reply's message."""
        reasoning = [item for item in items if item["type"] in self.reasoning_types]
        places = [{"type": item["type"]} if item["type"] in self.reasoning_types else item for item in items]
        return {AS_RECEIVED: places, self.reasoning_field: reasoning} if reasoning else {AS_RECEIVED: places}

    def messages(self, request: Request, written: Sequence[Message], model: str) -> list[Message]:
        """The messages that `Exchange` wrote, each with what was kept for it if it is a reply of `model`."""
        messages = []
        conversation = written[len(written) - len(request.messages) :]  # after the system prompt
        for stored, message in zip(request.messages, conversation, strict=True):
            if message["role"] == "assistant":
                common = ("role", "content", "tool_calls", PAUSED)
                message = {field: message[field] for field in common if field in message}
                if stored.get(AUTHOR) == model:
                    kept = (AS_RECEIVED, self.reasoning_field, BOUND_TO)
                    message |= {field: stored[field] for field in kept if field in stored}
            messages.append(message)
        return messages

    def items(self, message: Message) -> tuple[list[Item], list[str]] | None:
        """A message's items, and the ids of those calls that the conversation has no result for.

        `None` if none were kept, or if the agent loop read other calls from the reply than the provider did.
        """
        if AS_RECEIVED not in message:
            return None
        reasoning = iter(message.get(self.reasoning_field, ()))
        calls = list(message.get("tool_calls", ()))
        items, answers = [], []
        for item in message[AS_RECEIVED]:
            if item["type"] in self.reasoning_types:
                if (item := next(reasoning, None)) is None:  # it was bound to another conversation
                    continue
            elif item["type"] == self.call_type:
                next_name = calls[0]["function"]["name"] if calls else None
                if item["name"] == EMIT_RESULT and next_name != EMIT_RESULT and item[self.call_id]:
                    answers.append(item[self.call_id])
                elif calls:  # the loop may have repaired its id or its name
                    item = {**item, self.call_id: calls.pop(0)["id"], "name": next_name}
                else:
                    return None
            items.append(item)
        return None if calls else (items, answers)
