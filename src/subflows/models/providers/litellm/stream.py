"""A reply that comes through litellm, checked against the bytes that the provider really sent.

litellm makes up a finish reason and a token count where there was none, calls most failures "stop", and drops
refusals and signatures. So a stream in the chat format is read by `ChatStream`, as on `OpenAICompatible`. For any other
format litellm translates the content, and the provider's own events say how the reply ended.
"""

from __future__ import annotations

import base64
import importlib
import json
from collections.abc import AsyncIterator, Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from subflows.models.protocol import Reply, Request
from subflows.models.providers.chat.stream import ChatStream, Counts, Send, as_stream
from subflows.models.providers.remote import Watch
from subflows.models.wire import endings
from subflows.models.wire.streams import ErrorEvent, Event, EventReader, ReplyTooLarge, StreamError, ToolCallAssembler

_MOST_CHUNKS = 500_000  # more than any model writes; litellm holds on to each as an object of some kilobytes
_LONGEST_ERROR = 1 << 20
_IMAGE_MARK = 48  # characters of an image's base64 by which it is found again
_SIGNED = ("thinking_blocks", "reasoning_items")
_ANSWER_TOOL = "json_tool_call"  # litellm's stand-in for a JSON Schema mode, which it turns back into text


class ImageDropped(Exception):
    """litellm left an image out of the request, as it does for a provider that it takes to have no vision."""


class LiteLLMStream:
    """One call. The `Runtime` shows it the HTTP exchange, and `read` takes litellm's chunks."""

    def __init__(self, request: Request, tools: Collection[str], send: Send, watch: Watch) -> None:
        self.failure: Exception | None = None
        """What was raised from inside litellm's HTTP client. litellm wraps it in errors of its own, or swallows it."""
        self.usage: Any = None
        """litellm's."""
        self.responses: list[Any] = []
        """To be closed when the call ends."""
        self._request = request
        self._tools = tools
        self._send = send
        self._watch = watch
        self._reader = EventReader()
        self._chat: ChatStream | None = None
        self._chat_reply: Reply | None = None
        self._unstreamed = b""
        self._native = _NativeEvents()
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._calls = ToolCallAssembler(tools)
        self._signed: list[Any] = []
        self._finish: str | None = None

    @property
    def began(self) -> bool:
        return self._reader.kept > 0 or self._native.has_output

    @property
    def reasoning(self) -> str:
        return self._chat.reasoning if self._chat else "".join(self._reasoning)

    @property
    def counts(self) -> Counts | None:
        """The tokens that the provider counted. `cost` is only ever the provider's own."""
        if self._chat is not None:
            return Counts.of(self._chat.usage)
        if self.usage is None or (self._native.is_known and not self._native.has_usage):
            return None
        return Counts.of({**self.usage.model_dump(warnings=False), "cost": None})

    # The HTTP exchange

    def amended(self, body: bytes) -> bytes | None:
        """A better body for the request, if it needs one. Only here do we learn which format litellm chose."""
        if b'"image' not in body and any(mark not in body for mark in _image_marks(self._request)):
            self.failure = ImageDropped()
            raise self.failure
        if b'"reasoning_items":' not in body:
            return None
        fields = json.loads(body)
        removed = [message.pop("reasoning_items", None) for message in fields.get("messages", ())]
        return json.dumps(fields).encode() if any(removed) else None  # they belong to the Responses format

    async def relay(self, status: int, headers: Mapping[str, str], body: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        """The response's body as litellm is to see it."""
        if status != 200:
            size = 0
            while size < _LONGEST_ERROR and (data := await anext(body, b"")):
                size += len(data)
                yield data
            return
        try:
            if "amazon.eventstream" in headers.get("content-type", ""):
                relayed = self._relay_frames(body)
            else:
                relayed = self._relay_events(body)
            async for data in relayed:
                yield data
        except (ReplyTooLarge, StreamError) as error:
            self.failure = error
            raise

    def overhear(self, body: bytes) -> None:
        """The whole reply to a request that litellm did not stream. Requests for a token come before it."""
        self._unstreamed = body

    def _take_unstreamed(self) -> None:
        try:
            whole = json.loads(self._unstreamed)
        except (ValueError, RecursionError):
            return
        match whole:
            case {"choices": [_, *_]}:
                self._chat = ChatStream(self._send, self._tools, self._reader)
                self._chat.take(Event("", whole))
            case {"object": "response", "status": status}:
                self._take_native(Event("", {"type": f"response.{status}", "response": whole}))
                for piece in self._native.text or ():
                    self._send("text", piece)
            case {"type": "message", "stop_reason": _}:
                self._take_native(Event("", {"type": "message_start", "delta": whole, "usage": whole.get("usage")}))
            case {"stopReason": _} | {"candidates": _}:
                self._take_native(Event("messageStart", whole))

    async def _relay_events(self, body: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        held = bytearray()  # until the first event shows the format
        is_native = False
        head: dict[str, Any] = {"id": "chatcmpl", "object": "chat.completion.chunk", "created": 0, "model": ""}
        is_over = False
        while not is_over:
            data = await anext(body, b"")
            is_over = not data
            before = self._reader.kept
            for event in self._reader.end() if is_over else self._reader.feed(data):
                if self._chat is None and not is_native and event.name != "ping":
                    if isinstance(event.data, dict) and "choices" in event.data:
                        self._chat = ChatStream(self._send, self._tools, self._reader)
                        head |= {field: event.data[field] for field in head if event.data.get(field)}
                    else:
                        is_native = True
                if self._chat is not None:
                    self._chat.take(event)
                else:
                    self._take_native(event)
            if self._reader.kept > before:
                self._watch.heard()
            if self._chat is None:
                held += data
                if is_native:
                    yield bytes(held)
                    held.clear()
            elif self._chat.done:
                await _drain(body)
                break
        if self._chat is not None:
            self._chat_reply = self._chat.reply()
            if self._chat.service_tier:
                head["service_tier"] = self._chat.service_tier
            yield as_stream(self._chat_reply, self._chat.usage, head)  # for litellm's prices and callbacks
        elif held:
            yield bytes(held)

    async def _relay_frames(self, body: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        """Bedrock's binary frames each hold one event, or the base64 of one in the model's own format."""
        frames = importlib.import_module("botocore.eventstream").EventStreamBuffer()
        async for data in body:
            frames.add_data(data)
            for frame in frames:
                payload = json.loads(frame.payload or b"{}")
                if kind := frame.headers.get(":exception-type"):
                    raise ErrorEvent({"error": {**payload, "type": kind}})
                if "bytes" in payload:
                    payload = json.loads(base64.b64decode(payload["bytes"]))
                self._take_native(Event(frame.headers.get(":event-type", ""), payload))
            yield data

    def _take_native(self, event: Event) -> None:
        if event.name in ("response.output_item.added", "content_block_start"):
            self._watch.heard()  # a model that thinks unseen shows no other progress
        for kind, piece in self._native.take(event):
            self._reader.keep(len(piece))
            self._send(kind, piece)

    # litellm's chunks

    async def read(self, litellm: Any, chunks: AsyncIterator[Any]) -> Reply:
        """The reply, without its usage. Raises `StreamError` if there is no whole one."""
        if self._unstreamed and not self.responses:
            self._take_unstreamed()
        count = 0
        try:
            async for chunk in chunks:
                if (count := count + 1) > _MOST_CHUNKS:
                    raise ReplyTooLarge
                self.usage = getattr(chunk, "usage", None) or self.usage
                if self._chat is None and chunk.choices:
                    self._take_chunk(chunk)
        except Exception:
            if self._chat_reply is None:  # otherwise we have all that we need
                raise
        if self.failure is not None:
            raise self.failure
        if self._chat is None:
            return self._translated_reply(litellm)
        reply = self._chat_reply or self._chat.reply()
        if [call.name for call in reply.tool_calls] == [_ANSWER_TOOL] and _ANSWER_TOOL not in self._tools:
            reply.text, reply.tool_calls = reply.tool_calls[0].arguments, ()
        return reply

    def _take_chunk(self, chunk: Any) -> None:
        choice = chunk.choices[0]
        delta, size = choice.delta, 0
        self._finish = choice.finish_reason or self._finish
        if piece := getattr(delta, "reasoning_content", None):
            self._reasoning.append(piece)
            self._send("reasoning", piece)
            size += len(piece)
        if (piece := delta.content) and self._native.text is None:
            self._text.append(piece)
            self._send("text", piece)
            size += len(piece)
        for part in getattr(delta, "tool_calls", None) or ():
            function = part.function
            size += self._calls.add(index=part.index, id=part.id, name=function.name, arguments=function.arguments)
        if any(getattr(delta, field, None) for field in _SIGNED):
            self._signed.append(chunk)
        if size:
            self._reader.keep(size)
            self._watch.heard()

    def _translated_reply(self, litellm: Any) -> Reply:
        native = self._native
        reason = native.reason if native.is_known else self._finish
        if reason is None or not (native.is_known or self.began):
            raise StreamError(endings.ENDED_EARLY)
        finish = "refusal" if native.refusal else endings.finish(reason, is_closed_set=native.is_known)
        text = "".join(native.text or native.refusal or self._text)
        extra = {}
        if self._signed:
            message = litellm.stream_chunk_builder(self._signed).choices[0].message
            fields = message.model_dump(mode="json", exclude_none=True, warnings=False)
            extra = {field: fields[field] for field in _SIGNED if fields.get(field)}
        if self._reasoning and not extra:
            extra["reasoning_content"] = self.reasoning
        if finish == "stop" and native.commentary and not text.strip() and not self._calls.calls():
            return Reply(finish="empty", extra=extra or None)
        return Reply(text, self._calls.calls(), None, finish, extra or None)


class _NativeEvents:
    """What the events of a provider's own format say, and litellm's chunks don't."""

    def __init__(self) -> None:
        self.is_known = False
        """The format is one of those below, so a stream without `reason` has broken off."""
        self.reason: str | None = None
        self.has_usage = False
        self.has_output = False
        self.text: list[str] | None = None
        """In the Responses format, the answer without the commentary."""
        self.refusal: list[str] = []
        self.commentary: set[object] = set()

    def take(self, event: Event) -> list[tuple[Any, str]]:
        """Returns the pieces to stream, where litellm's are not to be used."""
        data = event.data
        if not isinstance(data, dict):
            if event.name == "error":
                raise ErrorEvent(data)
            return []
        kind = str(data.get("type"))
        if data.get("error") or "error" in (event.name, kind) or kind == "response.failed":
            raise ErrorEvent(data)
        self.has_output |= bool(data.keys() & {"delta", "candidates", "done"})
        if kind.startswith("response."):
            return self._take_response_event(kind, data)
        match data:
            case {"promptFeedback": {"blockReason": str()}}:  # Gemini
                self.reason = "refusal"
            case {"candidates": [{"finishReason": str(reason)}, *_]}:
                self.reason = reason
            case {"delta": {"stop_reason": str(reason)}}:  # Anthropic
                self.reason = reason
            case {"delta": {"finish_reason": str(reason)}}:  # Cohere
                self.reason = reason
            case {"stopReason": str(reason)}:  # Bedrock
                self.reason = reason
            case {"done": True}:  # Ollama
                self.reason = data.get("done_reason") or "stop"
        is_opening = kind in ("message_start", "message-start") or event.name == "messageStart"
        self.is_known |= is_opening or bool(data.keys() & {"candidates", "promptFeedback", "done"})
        self.has_usage |= any(map(data.get, ("usage", "usageMetadata", "prompt_eval_count"))) or kind == "message-end"
        return []

    def _take_response_event(self, kind: str, data: dict[str, Any]) -> list[tuple[Any, str]]:
        self.is_known = True
        if self.text is None:
            self.text = []
        match data:
            case {"item": {"phase": "commentary"}}:
                self.commentary.add(data.get("output_index"))
            case {"type": "response.refusal.delta", "delta": str(piece)}:
                self.refusal.append(piece)
                return [("text", piece)]
            case {"type": "response.output_text.delta", "delta": str(piece)}:
                if data.get("output_index") in self.commentary:
                    return [("reasoning", piece)]
                self.text.append(piece)
                return [("text", piece)]
            case {"type": "response.completed" | "response.incomplete", "response": dict(response)}:
                why = (response.get("incomplete_details") or {}).get("reason")
                self.reason = why or kind.removeprefix("response.")
                self.has_usage = bool(response.get("usage"))
                self._take_output(response.get("output") or ())
        return []

    def _take_output(self, items: Any) -> None:
        """The whole response has the last word, since some servers give an item its phase only at its end."""
        messages = {at: item for at, item in enumerate(items) if item.get("type") == "message"}
        if not messages:
            return
        self.commentary = {at for at, item in messages.items() if item.get("phase") == "commentary"}
        parts = [part for at, item in messages.items() if at not in self.commentary for part in item["content"]]
        self.text = [part["text"] for part in parts if part.get("text")]
        self.refusal = [part["refusal"] for part in parts if part.get("refusal")] or self.refusal


async def _drain(body: AsyncIterator[bytes]) -> None:
    """Only a connection that was read to its end can be used again."""
    with suppress(Exception):
        async with Watch(1):
            await anext(body, None)


def _image_marks(request: Request) -> Iterator[bytes]:
    for message in request.messages:
        if isinstance(content := message.get("content"), list):
            for part in content:
                if part.get("type") == "image_url" and (url := part["image_url"]["url"]).startswith("data:"):
                    yield url.rpartition(",")[2][-_IMAGE_MARK:].encode()
