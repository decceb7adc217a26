"""OpenAI's stream of chat completion chunks."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from subflows.models.pricing.counts import Counts, count_at, lifetimes, stated_cost, value_at
from subflows.models.protocol import ProviderCall, Reply, ToolCall
from subflows.models.search import WEB_SEARCH
from subflows.models.wire import endings
from subflows.models.wire.failures import ErrorEvent, StreamError
from subflows.models.wire.requests import CALL_EXTRAS, Exchange
from subflows.models.wire.sources import Source, annotated, citations, objects_in, paid_uses, provider_call
from subflows.models.wire.streams import Event, ReplyStream
from subflows.models.wire.thinking import DETAILS, REASONING
from subflows.models.wire.tool_calls import is_json_object

_DETAIL_TEXT = {"reasoning.text": "text", "reasoning.summary": "summary"}
_SOURCE_LISTS = frozenset(("search_results", "citations", "web_search"))  # Perplexity's, xAI's and Z.ai's
_SEARCH_COUNTS = (
    "server_tool_use_details.web_search_requests",
    "server_tool_use.web_search_requests",
    "num_search_queries",
)
_CACHE_READS = ("prompt_tokens_details.cached_tokens", "prompt_cache_hit_tokens", "cached_tokens", "num_cached_tokens")
_CACHE_WRITES = ("prompt_tokens_details.cache_write_tokens", "cache_creation_input_tokens")
_LIFETIMES = ("prompt_tokens_details.cache_write_tokens_details", "prompt_tokens_details.cache_creation_token_details")
_MOST_SEARCHES = 1000
_BLANK_CHUNK = {"id": "chatcmpl", "object": "chat.completion.chunk", "created": 0, "model": ""}


class ChatStream(ReplyStream):
    def __init__(self, exchange: Exchange) -> None:
        super().__init__(exchange)
        self._first_chunk: Mapping[str, Any] = {}
        self._usage: Any = None
        self._service_tier: str | None = None
        self._text: list[str] = []
        self._refusal: list[str] = []
        self._reasoning: dict[str, list[str]] = {}
        self._details: list[tuple[dict[str, Any], list[str]]] = []  # each with the pieces of its text
        self._annotations: list[dict[str, Any]] = []
        self._source_lists: dict[str, Any] = {}  # each chunk may have all of them again
        self._executed: dict[str, dict[str, Any]] = {}  # Groq's own tools, each as it was last reported
        self._finish: str | None = None
        self._was_counted = False  # the usage came after all of the reply

    def _take(self, event: Event) -> None:
        chunk, size = event.data, self.size
        self._first_chunk = self._first_chunk or chunk
        if chunk.get("choices"):
            self._take_choice(chunk["choices"][0])
        if not _SOURCE_LISTS.isdisjoint(chunk):
            self._source_lists |= {field: chunk[field] for field in _SOURCE_LISTS if chunk.get(field)}
        self._service_tier = chunk.get("service_tier") or self._service_tier
        has_grown = self.size > size
        if has_grown:
            self._was_counted = False
        if usage := chunk.get("usage") or chunk.get("x_groq", {}).get("usage"):
            self._usage = usage
            self._was_counted = not has_grown
            self.is_ollama = chunk.get("system_fingerprint") == "fp_ollama"

    def _counts(self) -> Counts | None:
        counts = counts_in(self._usage, self._service_tier)
        if counts and (calls := self._provider_calls()):
            return replace(counts, uses=paid_uses(calls))
        return counts

    def _provider_calls(self) -> list[ProviderCall]:
        """Most servers tell only how many searches they ran, or only what those found."""
        if self._executed:
            return [_executed_call(tool) for tool in self._executed.values()]
        searches = min(count_at(self._usage, *_SEARCH_COUNTS), _MOST_SEARCHES)
        if not searches and citations(self._sources("")):
            searches = 1
        return [ProviderCall(WEB_SEARCH) for _ in range(searches)]

    def _sources(self, text: str) -> Iterator[Source]:
        yield from annotated(self._annotations, text)
        if not self._source_lists:
            return
        results = objects_in(self._source_lists.get("search_results") or self._source_lists.get("web_search"))
        found = {str(result.get("url") or result.get("link")): result for result in results}
        cited = self._source_lists.get("citations")
        for url in cited if isinstance(cited, list) else found:
            result = found.get(str(url), {})
            yield url, result.get("title"), result.get("snippet") or result.get("content")

    def _reply(self) -> Reply:
        text = "".join(self._text or self._refusal)
        signed_calls = self._calls.calls_with_extras()
        calls = [call for call, _ in signed_calls]
        if self._finish is None and not self._ended_without_a_reason(text, calls):
            raise StreamError(endings.ENDED_EARLY)
        if self._finish == "tool_calls" and not calls and not any(mark in text for mark in "{<("):
            raise StreamError(endings.NO_CALL_CAME)

        extra: dict[str, Any] = {field: "".join(pieces) for field, pieces in self._reasoning.items()}
        reasoning = next(iter(extra.values()), "")
        if self._details:
            extra[DETAILS] = [_whole_detail(*each) for each in self._details]
        if call_extras := {call.id: fields for call, fields in signed_calls if fields}:
            extra[CALL_EXTRAS] = call_extras
        finish = "refusal" if self._refusal else endings.finish(self._finish or "stop")
        reply = Reply(text, calls, None, finish, extra or None)
        reply.citations = citations(self._sources(text))
        reply.provider_calls = tuple(self._provider_calls())
        endings.recover_answer(reply, self._exchange.request, reasoning, self.counts)
        return reply

    def shortest_form(self) -> bytes:
        """The reply as the shortest stream, which has none of a server's slips."""
        reply = self.reply()
        delta: dict[str, Any] = {"role": "assistant", "content": reply.text}
        for index, call in enumerate(reply.tool_calls):
            function = {"name": call.name, "arguments": call.arguments}
            part = {"index": index, "id": call.id, "type": "function", "function": function}
            delta.setdefault("tool_calls", []).append(part)
        reason = {"length": "length", "refusal": "content_filter"}.get(reply.finish, "stop")
        chunks: list[dict[str, Any]] = [
            {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
            {"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]},
        ]
        if self._usage:
            usage = self._usage
            if isinstance(value_at(usage, "cost"), dict):  # Perplexity's, about which litellm would warn
                usage = {**usage, "cost": stated_cost(usage)}
            chunks.append({"choices": [], "usage": usage})
        head = {field: self._first_chunk.get(field) or blank for field, blank in _BLANK_CHUNK.items()}
        if self._service_tier:
            head["service_tier"] = self._service_tier
        events = [json.dumps(head | chunk) for chunk in chunks]
        return "".join(f"data: {event}\n\n" for event in [*events, "[DONE]"]).encode()

    def _ended_without_a_reason(self, text: str, calls: list[ToolCall]) -> bool:
        """A gateway also sends `[DONE]` when its provider broke off, so something else must show a whole reply."""
        if not self.has_ended or not (text or calls):
            return False
        if self._was_counted:
            return True
        return all(map(is_json_object, [call.arguments for call in calls] or [text]))

    def _take_choice(self, choice: Any) -> None:
        if choice.get("error"):
            raise ErrorEvent({"error": choice["error"]})
        self._note_finish(choice.get("finish_reason"))
        if (native := choice.get("native_finish_reason")) and not endings.is_plain_stop(str(native)):
            self._note_finish(native)  # a gateway calls some of its provider's failures "stop"
        delta = choice.get("delta") or choice.get("message") or {}
        thought, text = _split_content(delta.get("content") or choice.get("text") or "")
        field = next((field for field in REASONING if delta.get(field)), None)  # some send both, alike
        if field:
            thought = _text_of(delta[field])
        if thought:
            self._say("reasoning", thought)
            self._reasoning.setdefault(field or REASONING[0], []).append(thought)
        if text:
            self._say("text", text)
            self._text.append(text)
        if refusal := _text_of(delta.get("refusal") or ""):
            self._count(len(refusal))
            self._refusal.append(refusal)
        for detail in delta.get(DETAILS) or ():
            self._count(self._add_detail(detail))
        if "annotations" in delta or "executed_tools" in delta:
            self._annotations += objects_in(delta.get("annotations"))
            self._executed |= {str(tool.get("index")): tool for tool in objects_in(delta.get("executed_tools"))}
        for part in delta.get("tool_calls") or ():
            self._take_call(part, part.get("function") or {})
        if function := delta.get("function_call"):  # the older form
            self._take_call({}, function)

    def _note_finish(self, reason: object) -> None:
        """A later "stop" does not undo an earlier reason."""
        if reason and (self._finish is None or endings.is_plain_stop(self._finish)):
            self._finish = str(reason)

    def _add_detail(self, detail: dict[str, Any]) -> int:
        """A gateway streams a signed block of reasoning in pieces, and wants it back whole."""
        field = _DETAIL_TEXT.get(detail.get("type", ""))
        last = self._details[-1][0] if self._details else {}
        is_same_block = all(detail.get(key) == last.get(key) for key in ("type", "index"))
        if field and is_same_block:
            last |= {key: value for key, value in detail.items() if value}
        else:
            self._details.append((detail, []))
        if field:
            self._details[-1][1].append(_text_of(detail.get(field) or ""))
        return sum(len(detail.get(key) or "") for key in ("text", "summary", "signature", "data"))

    def _take_call(self, part: Mapping[str, Any], function: Mapping[str, Any]) -> None:
        signed = part.get("extra_content")
        self._add_to_call(
            index=part.get("index"),
            id=part.get("id"),
            name=function.get("name"),
            arguments=function.get("arguments"),
            extra={"extra_content": signed} if signed else None,
        )


def counts_in(usage: object, service_tier: str | None = None) -> Counts | None:
    """What a chat completion's `usage` says."""
    if not isinstance(usage, dict):
        return None
    read, written, cost = usage.get("prompt_tokens"), usage.get("completion_tokens"), stated_cost(usage)
    if not isinstance(read, int) or not isinstance(written, int) or read < 0 or written < 0:
        return None
    if not read and not cost:  # it didn't count
        return None
    uncounted = max(0, count_at(usage, "total_tokens") - read - written)  # some count reasoning only in the total
    cache_write = count_at(usage, *_CACHE_WRITES)
    return Counts(
        read,
        written + uncounted,
        cache_read=count_at(usage, *_CACHE_READS),
        cache_write=cache_write,
        **lifetimes(cache_write and next(filter(None, (value_at(usage, path) for path in _LIFETIMES)), None)),
        reasoning=count_at(usage, "completion_tokens_details.reasoning_tokens", "reasoning_tokens") or uncounted,
        cost=cost,
        service_tier=service_tier or usage.get("service_tier"),
    )


def _executed_call(tool: Mapping[str, Any]) -> ProviderCall:
    kind = tool.get("type")
    is_search = kind in ("search", "browser_search", "browser.search") or tool.get("name") == "browser.search"
    return provider_call(WEB_SEARCH if is_search else tool.get("name") or kind, tool.get("arguments"))


def _whole_detail(detail: dict[str, Any], pieces: list[str]) -> dict[str, Any]:
    return {**detail, _DETAIL_TEXT[detail["type"]]: "".join(pieces)} if pieces else detail


def _split_content(content: Any) -> tuple[str, str]:
    """The reasoning and the text. Mistral and Databricks send both as parts of the content."""
    if isinstance(content, str):
        return "", content
    thoughts = (_text_of(part.get("thinking") or part.get("summary") or "") for part in content)
    return "".join(thoughts), _text_of(content)


def _text_of(content: Any) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
