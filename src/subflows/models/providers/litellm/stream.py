"""A reply in a format that only litellm reads."""

from __future__ import annotations

from typing import Any

from subflows.core.imports import load
from subflows.models.pricing.counts import Counts
from subflows.models.protocol import Reply
from subflows.models.providers.chat.stream import counts_in
from subflows.models.providers.litellm.formats import Notes, notes_for
from subflows.models.wire import endings
from subflows.models.wire.failures import ReplyTooLarge, StreamError
from subflows.models.wire.requests import Exchange
from subflows.models.wire.sources import citations
from subflows.models.wire.streams import MAX_REPLY, Event, ReplyStream
from subflows.models.wire.thinking import THINKING

_MOST_CHUNKS = 500_000  # more than any model writes; litellm holds on to each as an object of some kilobytes


class TranslatedStream(ReplyStream):
    """The content comes from litellm's chunks, and the ending from the events of Gemini, Bedrock, Cohere or Ollama."""

    def __init__(self, exchange: Exchange) -> None:
        super().__init__(exchange)
        self._is_known = False  # it is one of those formats, so a stream without `_reason` has broken off
        self._notes = Notes()
        self._reason: str | None = None
        self._has_usage = False
        self._has_output = False

        self._chunks = 0
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._signed: list[Any] = []
        self._litellms_reason: str | None = None
        self._litellms_usage: Any = None

    @property
    def has_begun(self) -> bool:
        return super().has_begun or self._has_output

    def _take(self, event: Event) -> None:
        data = event.data
        if not isinstance(data, dict):
            return
        self._reason = _reason_in(data) or self._reason
        if not self._is_known and (notes := notes_for(event.name, data)):
            self._notes, self._is_known = notes, True
        self._notes.take(data)
        self._has_output |= bool(data.keys() & {"delta", "candidates", "done"})
        self._has_usage |= any(map(data.get, ("usage", "usageMetadata", "prompt_eval_count")))

    def take_chunk(self, chunk: Any) -> None:
        self._chunks += 1
        if self._chunks > _MOST_CHUNKS:
            raise ReplyTooLarge(MAX_REPLY)
        self._litellms_usage = getattr(chunk, "usage", None) or self._litellms_usage
        if not chunk.choices:
            return
        self._litellms_reason = chunk.choices[0].finish_reason or self._litellms_reason
        delta = chunk.choices[0].delta
        if piece := getattr(delta, "reasoning_content", None):
            self._say("reasoning", piece)
            self._reasoning.append(piece)
        if delta.content:
            self._say("text", delta.content)
            self._text.append(delta.content)
        for part in getattr(delta, "tool_calls", None) or ():
            name, arguments = part.function.name, part.function.arguments
            self._add_to_call(index=part.index, id=part.id, name=name, arguments=arguments)
        if getattr(delta, THINKING, None):
            self._signed.append(chunk)

    def _reply(self) -> Reply:
        reason = self._reason if self._is_known else self._litellms_reason
        if reason is None or not (self._is_known or self.has_begun):
            raise StreamError(endings.ENDED_EARLY)
        finish = endings.finish(reason, is_closed_set=self._is_known)
        reasoning = "".join(self._reasoning)
        calls = [call for call in self._calls.calls() if not self._notes.is_providers(call.id)]
        reply = Reply("".join(self._text), calls, None, finish)
        reply.citations = citations(self._notes.sources)
        reply.provider_calls = tuple(self._notes.calls())
        if blocks := self._thinking_blocks():
            reply.extra = {THINKING: blocks}
        elif reasoning:
            reply.extra = {"reasoning_content": reasoning}
        if kept := self._notes.extra():
            reply.extra = {**(reply.extra or {}), **kept}
        endings.recover_answer(reply, self._exchange.request, reasoning, self.counts)
        return reply

    def _thinking_blocks(self) -> Any:
        if not self._signed:
            return None
        message = load("litellm").stream_chunk_builder(self._signed).choices[0].message
        return message.model_dump(mode="json", exclude_none=True, warnings=False).get(THINKING)

    def _counts(self) -> Counts | None:
        if self._litellms_usage is None or (self._is_known and not self._has_usage):
            return self._notes.counts(None)
        return self._notes.counts(counts_in({**self._litellms_usage.model_dump(warnings=False), "cost": None}))


def _reason_in(data: dict[str, Any]) -> str | None:
    match data:
        case {"promptFeedback": {"blockReason": str()}}:  # Gemini
            return "refusal"
        case {"candidates": [{"finishReason": str(reason)}, *_]}:
            return reason
        case {"delta": {"finish_reason": str(reason)}}:  # Cohere
            return reason
        case {"stopReason": str(reason)}:  # Bedrock
            return reason
        case {"done": True}:  # Ollama
            return data.get("done_reason") or "stop"
    return None
