"""A response on its way to litellm, read as the provider really sent it.

litellm makes up a finish reason and a token count where there was none, calls most failures "stop", and drops refusals
and signatures. So a format that one of our own classes speaks is read by that class's stream, and litellm gets it only
for its callbacks and its cost. For any other format litellm translates the content, and the provider's own events say
how the reply ended.
"""

from __future__ import annotations

import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from subflows.models.pricing.counts import Counts
from subflows.models.protocol import Request
from subflows.models.providers.anthropic.stream import MessageStream
from subflows.models.providers.chat.stream import ChatStream
from subflows.models.providers.litellm.stream import TranslatedStream
from subflows.models.providers.openai.stream import ResponseStream
from subflows.models.wire.connections import response_of
from subflows.models.wire.failures import Rejected, StreamError, Unanswered, WireError, reason_for
from subflows.models.wire.requests import Exchange
from subflows.models.wire.streams import Event, ReplyStream
from subflows.models.wire.transport import Response, Transfer, sending

if TYPE_CHECKING:
    import aiohttp

_IMAGE_MARK = 48  # characters of an image's base64 by which it is found again


class ImageDropped(WireError):
    """litellm left an image out of the request, as it does for a provider that it takes to have no vision."""


class Relay(Transfer):
    """One call. litellm may send several requests for it, such as one for a token. The last one's response counts."""

    def __init__(self, exchange: Exchange, stall_timeout: float | None, *, takes_litellms_cost: bool) -> None:
        self._translated = TranslatedStream(exchange)
        super().__init__(self._translated, stall_timeout)
        self._exchange = exchange
        self._responses: list[aiohttp.ClientResponse] = []  # to be closed when the call ends
        self._is_foreign = False  # the response has shown a format that only litellm reads
        self._has_answered = False  # litellm has, with a chunk or an error
        self._takes_litellms_cost = takes_litellms_cost
        self._litellms_cost: float | None = None

    @property
    def is_waiting(self) -> bool:
        """Whether a request may still be the model's. Later ones are those of litellm's callbacks."""
        return not self._has_answered and isinstance(self._failure, Rejected | None)

    async def follow(self, start: Callable[[], Awaitable[Any]]) -> None:
        """Start litellm's call, and read the chunks that it gives to their end."""
        chunks = None
        try:
            chunks = await start()
            await self._take_chunks(chunks)
        except Exception as error:  # litellm wraps a failure of ours in errors of its own, or swallows it
            self._failure = self._failure or self._blame(error)
        finally:
            self._has_answered = True
            for response in self._responses:
                response.close()
            if chunks is not None and hasattr(chunks, "aclose"):
                await chunks.aclose()

    def counts(self) -> Counts | None:
        counts = super().counts()
        if counts is None or counts.cost is not None or not self._takes_litellms_cost:
            return counts
        # litellm counts as free whatever it has no price for, so its cost is taken only for a plain reply.
        if counts.uses or counts.billed is not None or counts.special_tier or counts.has_other_lifetime:
            return counts
        return replace(counts, cost=self._litellms_cost)

    async def _take_chunks(self, chunks: Any) -> None:
        async for chunk in chunks:
            self._has_answered = True
            if isinstance(self._failure, Rejected):  # litellm has mended the request, and sent it again
                self._failure = None
            cost = getattr(getattr(chunk, "usage", None), "cost", None)
            if isinstance(cost, float) and cost > 0:
                self._litellms_cost = cost
            if self.stream is self._translated:
                self._translated.take_chunk(chunk)
                self._pass_on()

    def _blame(self, error: Exception) -> WireError | None:
        """What an error of litellm's means for the call. Nothing, if we have read the reply ourselves."""
        if self.stream is not self._translated:
            return None
        if isinstance(error, WireError):
            return error
        if self._responses:
            return StreamError(reason_for(error))
        unanswered = Unanswered()
        unanswered.__cause__ = error
        return unanswered

    # Inside litellm's HTTP client

    async def exchange(self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
        """An aiohttp middleware. It raises none of aiohttp's errors, after which litellm would try a new client."""
        self.stream = self._translated = TranslatedStream(self._exchange)
        try:
            await self._amend(request)
            with sending():
                response = await send(request)
            self._responses.append(response)
            received = response_of(response)
            await self._begin(received)
            body = self._relayed(received)
        except Rejected as rejected:  # litellm may know what to do about it
            self._failure = rejected
            body = _just(rejected.body.encode())
        except WireError as error:
            self._failure = error
            raise
        response.content = _Body(response.content, body)  # type: ignore[assignment]
        return response

    async def _amend(self, request: aiohttp.ClientRequest) -> None:
        """Only here do we learn which format litellm chose."""
        request.headers["Accept-Encoding"] = "identity"  # litellm unpacks a body only after we have read it
        body = request.body if isinstance(request.body, bytes) else await request.body.as_bytes()
        if b'"messages"' not in body:
            return
        if b'"image' not in body and any(mark not in body for mark in _image_marks(self._exchange.request)):
            raise ImageDropped
        if b'"reasoning_items":' in body:  # they belong to the Responses format
            fields = json.loads(body)
            removed = [message.pop("reasoning_items", None) for message in fields.get("messages", ())]
            if any(removed):
                await request.update_body(json.dumps(fields).encode())

    async def _relayed(self, response: Response) -> AsyncIterator[bytes]:
        """The body as litellm is to see it. One that we read is held back, or litellm might give up halfway."""
        self._is_foreign = False
        held = bytearray()
        try:
            while data := await self._read(response):
                held += data
                if self._is_foreign:
                    yield bytes(held)
                    held.clear()
            if isinstance(self.stream, ChatStream) and not held.lstrip().startswith(b"{"):
                held[:] = self.stream.shortest_form()  # each chunk costs litellm more than our whole call
        except WireError as error:
            self._failure = error
            raise
        yield bytes(held)

    def _take(self, event: Event) -> None:
        if self.stream is self._translated and event.name != "ping":
            stream_class = _stream_class_for(event.data)
            self._is_foreign = stream_class is None
            if stream_class is not None:
                self.stream = stream_class(self._exchange)
        self.stream.take(event)


class _Body:
    """Stands for a response's `content`, which litellm reads with `iter_chunked`."""

    def __init__(self, content: aiohttp.StreamReader, chunks: AsyncIterator[bytes]) -> None:
        self._content = content
        self._chunks = chunks

    def iter_chunked(self, size: int) -> AsyncIterator[bytes]:
        return self._chunks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._content, name)


def _stream_class_for(data: object) -> type[ReplyStream] | None:
    """By a response's first event, or its whole body."""
    match data:
        case {"choices": _}:
            return ChatStream
        case {"type": "message_start"} | {"type": "message", "stop_reason": _}:
            return MessageStream
        case {"object": "response"}:
            return ResponseStream
        case {"type": str(kind)} if kind.startswith("response."):
            return ResponseStream
    return None


async def _just(data: bytes) -> AsyncIterator[bytes]:
    yield data


def _image_marks(request: Request) -> Iterator[bytes]:
    for message in request.messages:
        if isinstance(content := message.get("content"), list):
            for part in content:
                if part.get("type") == "image_url" and (url := part["image_url"]["url"]).startswith("data:"):
                    yield url.rpartition(",")[2][-_IMAGE_MARK:].encode()
