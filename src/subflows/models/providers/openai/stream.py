"""The Responses API's stream of items."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from subflows.models.pricing.counts import Counts, count_at, lifetimes, stated_cost, value_at
from subflows.models.protocol import ProviderCall, Reply, ToolCall
from subflows.models.providers.openai.items import RECEIVED
from subflows.models.search import WEB_SEARCH
from subflows.models.wire import endings
from subflows.models.wire.failures import ErrorEvent, StreamError
from subflows.models.wire.requests import Exchange
from subflows.models.wire.sources import annotated, citations, paid_uses, provider_call
from subflows.models.wire.streams import Event, Item, ReplyStream
from subflows.models.wire.tool_calls import is_json_object

_CALLS_FOR_THE_CLIENT = ("function_call", "custom_tool_call", "computer_call", "local_shell_call", "apply_patch_call")
_OTHER_CALLS = {"program": "program", "search_results": WEB_SEARCH, "fetch_url_results": "fetch_url"}
_ARGUMENTS = ("queries", "code", "prompt", "revised_prompt")
_FREE_TOOLS = ("tool_search", "program", "clock")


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
        broken = self._broken_starts(items)
        standing = [item for item in items if not any(item is start for start in broken)]
        text = _answer_in(standing)
        parts = [part for item in items if item["type"] == "message" for part in item["content"]]
        refusals = [part["refusal"] for part in parts if part["type"] == "refusal"]
        uses = [item for item in items if item["type"] == "function_call"]
        calls = [ToolCall(use["name"], use["arguments"], use["call_id"]) for use in uses]
        reply = Reply(text, calls, None, finish, RECEIVED.keep(items))
        cited = (annotated(part.get("annotations"), part["text"]) for part in _texts_in(standing))
        reply.citations = citations(source for sources in cited for source in sources)
        reply.provider_calls = tuple(_provider_calls(items))
        if refusals or finish == "refusal":
            reply.finish, reply.text = "refusal", "".join(refusals) or text
        elif finish == "length" or any(item.get("status") == "incomplete" for item in standing if not _tool_of(item)):
            reply.finish = "length"
        elif not calls and not text.strip() and len(items) > len(_answers(items)):
            reply.finish = "empty"
        return reply

    def _broken_starts(self, items: Sequence[Item]) -> list[Item]:
        """A model may break off an answer in JSON, and give all of it in a message of its own."""
        messages = _answers(items)
        if self._exchange.request.output_schema is None or len(messages) < 2 or is_json_object(_answer_in(messages)):
            return []
        *earlier, last = (_answer_in([message]) for message in messages)
        if not is_json_object(last):
            return []
        starts = zip(messages, earlier, strict=False)
        return [message for message, text in starts if text.lstrip().startswith("{") and not is_json_object(text)]

    def _indexed_items(self) -> list[tuple[object, Item]]:
        listed = self._response.get("output") or ()
        return self._done if len(self._done) >= len(listed) else list(enumerate(listed))

    def _whole_items(self) -> list[Item]:
        indexed = self._indexed_items()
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
        read, cost = max(0, usage.get("input_tokens") or 0), stated_cost(usage)
        if not read and not cost:  # it didn't count
            return None
        cache = usage.get("input_tokens_details") or {}
        return Counts(
            read,
            max(0, usage.get("output_tokens") or 0),
            cache_read=cache.get("cached_tokens") or 0,
            cache_write=cache.get("cache_write_tokens") or 0,
            **lifetimes(cache.get("cache_write_tokens_details")),
            reasoning=(usage.get("output_tokens_details") or {}).get("reasoning_tokens") or 0,
            cost=cost,
            service_tier=self._response.get("service_tier"),
            uses=self._uses(),
        )

    def _uses(self) -> dict[str, int]:
        """Opening a page that a search found has no fee, and nor has an MCP server's tool."""
        paid = [item for _, item in self._indexed_items() if _tool_of(item) and _may_have_a_fee(item)]
        searches = count_at(self._response, "tool_usage.web_search.num_requests")
        if not paid and not searches:
            return {}
        uses = paid_uses(_provider_calls(paid), _FREE_TOOLS)
        if searches:
            uses[WEB_SEARCH] = searches
        return uses


def _tool_of(item: Item) -> str | None:
    """The name of the provider's tool that an item is a use of, if it is one."""
    kind = item.get("type", "")
    if kind in _CALLS_FOR_THE_CLIENT or item.get("execution") == "client":
        return None
    if kind == "shell_call" and value_at(item, "environment.type") in (None, "local"):
        return None
    if kind == "mcp_call":
        return f"{item.get('server_label')}.{item.get('name')}"
    if kind.endswith("_call") or kind.startswith("openrouter:"):
        return str(kind.removesuffix("_call").removeprefix("openrouter:"))
    return _OTHER_CALLS.get(kind)


def _may_have_a_fee(item: Item) -> bool:
    return item["type"] != "mcp_call" and value_at(item, "action.type") not in ("open_page", "find_in_page", "find")


def _provider_calls(items: Sequence[Item]) -> Iterator[ProviderCall]:
    for item in items:
        if name := _tool_of(item):
            error = item.get("error")
            if item.get("status") in ("failed", "incomplete"):
                error = error or item["status"]
            yield provider_call(name, _arguments_of(item), error)


def _arguments_of(item: Item) -> object:
    if isinstance(action := item.get("action"), dict):
        return {field: value for field, value in action.items() if field != "sources"}  # those are its results
    return item.get("arguments") or {field: item[field] for field in _ARGUMENTS if item.get(field)}


def _answer_in(items: Sequence[Item]) -> str:
    return "".join(part["text"] for part in _texts_in(items))


def _texts_in(items: Sequence[Item]) -> list[Item]:
    return [part for message in _answers(items) for part in message["content"] if part["type"] == "output_text"]


def _answers(items: Sequence[Item]) -> list[Item]:
    """The messages that make up the answer. Commentary is what a model says on its way there."""
    messages = [item for item in items if item["type"] == "message" and item.get("phase") != "commentary"]
    return [message for message in messages if message.get("phase") == "final_answer"] or messages
