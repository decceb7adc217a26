"""The Responses API's stream of items."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from subflows.models.pricing.prices import Counts
from subflows.models.protocol import Reply, ToolCall
from subflows.models.providers.openai.items import RECEIVED
from subflows.models.wire import endings
from subflows.models.wire.failures import ErrorEvent, StreamError
from subflows.models.wire.requests import Exchange
from subflows.models.wire.streams import Event, Item, ReplyStream


class ResponseStream(ReplyStream):
    """Each item comes whole when it is done, so deltas are only a fallback."""

    def __init__(self, exchange: Exchange) -> None:
        super().__init__(exchange)
        self._response: dict[str, Any] = {}
        self._done: list[tuple[object, Item]] = []  # each with its index
        self._is_commentary = False  # of the message that is being written
        self._text: list[str] = []  # without commentary
        self._arguments: dict[object, list[str]] = {}

    def _take(self, event: Event) -> None:
        data = event.data
        match data.get("type", "response"):
            case "response.output_text.delta" if self._is_commentary:
                self._say("reasoning", data["delta"])
            case "response.output_text.delta" if data["delta"]:
                self._say("text", data["delta"])
                self._text.append(data["delta"])
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
                self._say("reasoning", data["delta"])
            case "response.refusal.delta":
                self._count(len(data["delta"]))
            case "response.function_call_arguments.delta" if data["delta"]:
                self._count(len(data["delta"]))
                self._arguments.setdefault(data.get("output_index"), []).append(data["delta"])
            case "response.output_item.added":
                self._is_commentary = data["item"].get("phase") == "commentary"
            case "response.output_item.done":
                self._count(len(data["item"].get("encrypted_content") or ""))
                self._done.append((data.get("output_index"), data["item"]))
            case "response.completed" | "response.incomplete" | "response.failed":
                self._response = {"status": data["type"].removeprefix("response."), **data["response"]}
                self.has_ended = True
            case "response":  # it was not streamed
                self._response = data
                self.has_ended = True
                self._say("text", _answer_in(data.get("output") or ()))

    def _reply(self) -> Reply:
        response = self._response
        if not response:
            raise StreamError(endings.ENDED_EARLY)
        if response.get("error"):
            raise ErrorEvent({"error": response["error"]})
        reason = (response.get("incomplete_details") or {}).get("reason") or response["status"]
        finish = endings.finish(reason, is_closed_set=True)

        items = self._whole_items()
        text = _answer_in(items)
        parts = [part for item in items if item["type"] == "message" for part in item["content"]]
        refusals = [part["refusal"] for part in parts if part["type"] == "refusal"]
        uses = [item for item in items if item["type"] == "function_call"]
        calls = [ToolCall(use["name"], use["arguments"], use["call_id"]) for use in uses]
        reply = Reply(text, calls, None, finish, RECEIVED.keep(items))
        if refusals or finish == "refusal":
            reply.finish, reply.text = "refusal", "".join(refusals) or text
        elif finish == "length" or any(item.get("status") == "incomplete" for item in items):
            reply.finish = "length"
        elif not calls and not text.strip() and len(items) > len(_answers(items)):
            reply.finish = "empty"
        return reply

    def _whole_items(self) -> list[Item]:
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
        return output

    def _counts(self) -> Counts | None:
        usage = self._response.get("usage") or {}
        if (usage.get("input_tokens") or 0) <= 0:
            return None
        cache = usage.get("input_tokens_details") or {}
        return Counts(
            usage["input_tokens"],
            max(0, usage.get("output_tokens") or 0),
            cache_read=cache.get("cached_tokens") or 0,
            cache_write=cache.get("cache_write_tokens") or 0,
            reasoning=(usage.get("output_tokens_details") or {}).get("reasoning_tokens") or 0,
            service_tier=self._response.get("service_tier"),
        )


def _answer_in(items: Sequence[Item]) -> str:
    parts = [part for message in _answers(items) for part in message["content"]]
    return "".join(part["text"] for part in parts if part["type"] == "output_text")


def _answers(items: Sequence[Item]) -> list[Item]:
    """The messages that make up the answer. Commentary is what a model says on its way there."""
    messages = [item for item in items if item["type"] == "message" and item.get("phase") != "commentary"]
    return [message for message in messages if message.get("phase") == "final_answer"] or messages
