"""Reading an SDK's streamed response into the API's whole final object."""

from __future__ import annotations

import json
import math
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Literal

import anyio

from subflows.core.errors import ProviderError
from subflows.models.protocol import EMIT_RESULT, Request, ToolCall
from subflows.models.wire.streams import Event, EventReader, ToolCallAssembler

Item = dict[str, Any]
"""A content block of the Messages API, or an item of the Responses API."""

_SLACK = 0.02  # a stall is noticed this much late, so that the timer need not be set again for each delta
_BEFORE_THE_PROMPT_IS_READ = ("ping", "keepalive", "response.created", "response.queued", "response.in_progress")
_SECONDS_AFTER_END = 1  # only a connection that was read to its end can be used again


class BrokenReply(Exception):
    """The reply ended early, or makes no sense. The text may be the server's, and may quote a key."""


class ErrorEvent(Exception):
    """The server reported an error inside a 200."""

    def __init__(self, event: object) -> None:
        self.event = event


class SdkStream(ABC):
    """One reply. A subclass takes its API's events, and puts the final object together."""

    def __init__(self, request: Request) -> None:
        self._send = request.stream
        self._on_begun = request.cache and request.cache.on_begun
        self._reader = EventReader()
        self._calls = ToolCallAssembler([EMIT_RESULT, *(tool["function"]["name"] for tool in request.tools)])
        self._pieces: list[tuple[Literal["text", "reasoning"], str]] = []  # taken, and not yet sent on
        self._has_ended = False
        self._unstreamed: Mapping[str, Any] | None = None  # the reply of a server that doesn't stream
        self._scope = anyio.CancelScope()
        self._patience = math.inf

    @property
    def has_begun(self) -> bool:
        return self._reader.kept > 0

    @contextmanager
    def watch(self, seconds: float | None) -> Iterator[None]:
        """Raises `TimeoutError` from its block when the reply has not grown for `seconds`."""
        self._patience = math.inf if seconds is None else seconds
        self._scope.deadline = anyio.current_time() + self._patience * (1 + _SLACK)
        with self._scope:
            yield
        if self._scope.cancelled_caught and not self._has_ended:
            raise TimeoutError

    async def read(self, events: Any) -> None:
        """Read an SDK's `AsyncStream` to its end, and close it."""
        response = events.response
        kind = response.headers.get("content-type", "").lower()
        is_decoded = "amazon.eventstream" in kind  # Bedrock's binary framing, which only its client reads
        source = events if is_decoded else response.aiter_bytes()
        try:
            if kind.startswith("text/html"):
                raise ProviderError("the model's server answered with a web page. Check base_url.", lasting=True)
            if is_decoded:
                while (event := await self._next(source)) is not None:
                    self._take_all([event])
            elif kind.startswith("application/json"):
                await self._read_whole(source)
            else:
                await self._read_events(source)
        except Exception:
            await _unwind(source)
            raise
        finally:
            with anyio.CancelScope(shield=True):
                await events.close()

    def whole(self) -> Mapping[str, Any]:
        if self._unstreamed is not None:
            return self._unstreamed
        try:
            return self._assemble()
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
            raise BrokenReply("its events don't make a reply") from None

    def so_far(self) -> Mapping[str, Any]:
        """What is known of the final object's `usage` after a failure."""
        return {}

    @abstractmethod
    def _take(self, event: Item) -> None: ...

    @abstractmethod
    def _assemble(self) -> Mapping[str, Any]:
        """Raises `BrokenReply` if the stream ended before the model did."""

    def _say(self, kind: Literal["text", "reasoning"], piece: str) -> None:
        if not isinstance(piece, str):
            raise TypeError
        if piece:
            self._reader.keep(len(piece))
            self._pieces.append((kind, piece))

    def _with_calls(self, items: Sequence[Item], kind: str) -> Iterator[tuple[Item, ToolCall | None]]:
        """The items in order, each of type `kind` with its assembled call. Calls that were repaired go last."""
        calls = self._calls.calls()
        if len(calls) != sum(item["type"] == kind for item in items):
            items = [*(item for item in items if item["type"] != kind), *({"type": kind} for _ in calls)]
        waiting = iter(calls)
        for item in items:
            yield item, next(waiting) if item["type"] == kind else None

    async def _read_events(self, chunks: AsyncIterator[bytes]) -> None:
        while (data := await self._next(chunks)) is not None:
            self._take_all(_data_of(self._reader.feed(data)))
        self._take_all(_data_of(self._reader.end()))

    async def _read_whole(self, chunks: AsyncIterator[bytes]) -> None:
        body = bytearray()
        while (data := await self._next(chunks)) is not None:
            self._reader.keep(len(data))
            body += data
        self._reader.kept = 0  # nothing of a reply has begun if this is an error
        text = body.decode(errors="replace")
        try:
            whole = json.loads(text)
            is_error = bool(whole.get("error"))
        except (AttributeError, RecursionError, ValueError):
            raise BrokenReply(f"this is no reply: {text}") from None
        if is_error:
            raise ErrorEvent(whole)
        self._unstreamed = whole

    async def _next(self, source: Any) -> Any:
        """The next chunk or event, or `None` at the end."""
        try:
            return await anext(source, None)
        except Exception as error:
            if self._has_ended:
                return None
            if body := getattr(error, "body", None):  # an error event that the SDK has decoded
                raise ErrorEvent(body) from None
            raise BrokenReply(str(error) or type(error).__name__) from None

    def _take_all(self, events: Sequence[Any]) -> None:
        if self._has_ended:
            return
        kept = self._reader.kept
        try:
            for event in events:
                self._take_one(event)
        finally:
            pieces, self._pieces = self._pieces, []
            for kind, piece in pieces:
                self._send(kind, piece)
        if self._has_ended:
            self._scope.deadline = anyio.current_time() + _SECONDS_AFTER_END
        elif self._reader.kept > kept:
            deadline = anyio.current_time() + self._patience
            if deadline > self._scope.deadline:
                self._scope.deadline = deadline + self._patience * _SLACK

    def _take_one(self, event: Any) -> None:
        if self._has_ended or event == "[DONE]":
            return
        try:
            if event.get("error") or event.get("type") == "error":
                raise ErrorEvent(event)
            self._take(event)
            if self._on_begun and event["type"] not in _BEFORE_THE_PROMPT_IS_READ:
                self._on_begun()
                self._on_begun = None
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
            raise BrokenReply(f"this is no part of a reply: {event}") from None


def _data_of(events: Sequence[Event]) -> list[Any]:
    """Each event's JSON. One that is named an error says so in its data too."""
    return [event.data if event.name != "error" else _as_error(event.data) for event in events]


def _as_error(data: Any) -> Item:
    is_marked = isinstance(data, dict) and (data.get("error") or data.get("type") == "error")
    return data if is_marked else {"type": "error", "error": data}


async def _unwind(source: AsyncIterator[object]) -> None:
    """End a body that is half read. Closing it would leave httpcore's inner generators to the garbage collector."""
    with anyio.CancelScope() as scope, suppress(Exception):
        scope.cancel()
        async for _ in source:
            pass
