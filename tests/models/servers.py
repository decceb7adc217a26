"""Loopback servers that speak a provider's wire format: scripted replies, recorded requests, watched connections.

with OpenAI(Say("hello"), Fail(429)) as server:
    model = LiteLLM("openai/gpt-4o-mini", api_base=server.url, api_key="test-key")
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import json
import re
import socket
import struct
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Literal, Self

import anyio.to_thread
import pydantic

from tests.models import rules

PATIENCE = 60


@dataclass
class Say:
    """A streamed reply."""

    text: str | Sequence[str] = ()
    calls: Sequence[tuple[str, Any]] = ()
    """Tool names with their arguments."""
    thinking: Sequence[str] = ()
    finish: Literal["stop", "length", "refusal", "filter"] = "stop"
    usage: tuple[int, int] | None = (10, 5)
    cut: Literal["reset", "eof", "error", "stall"] | None = None
    """After the content: drop the connection, end the body cleanly, send an error, or go quiet for good."""
    commentary: str = ""
    """What a model of the Responses API says before its calls or its answer."""
    request: Any = None
    """The body that it answers. The server fills it in."""

    @property
    def pieces(self) -> Sequence[str]:
        return [self.text] if isinstance(self.text, str) else self.text


@dataclass
class Fail:
    status: int
    message: str = "it went wrong"
    headers: dict[str, str] = field(default_factory=dict)
    fields: dict[str, Any] = field(default_factory=dict)
    """More of the error object, such as its `code`."""


@dataclass
class Raw:
    """A 200 with this body, a piece at a time."""

    pieces: Sequence[bytes]
    content_type: str = "text/event-stream"


@dataclass
class Silence:
    """No answer at all: hang up, or wait until the client leaves."""

    hang_up: bool = False


@dataclass
class Received:
    path: str
    headers: dict[str, str]
    body: Any
    port: int


Answer = Say | Fail | Raw | Silence


class Provider:
    """Gives its answers in order, and repeats the last. An answer may be a function of the request."""

    content_type = "text/event-stream"

    def __init__(self, *answers: Answer | Callable[[Received], Answer]) -> None:
        self.answers = answers
        self.requests: list[Received] = []
        self.bills: list[tuple[int, int]] = []
        self.connections: set[socket.socket] = set()
        self.changed = threading.Condition()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.provider = self
        self._thread = threading.Thread(target=self._server.serve_forever, args=[0.005], name="provider")
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._server.shutdown()
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self._server.server_close()
        self._thread.join()

    async def until_requests(self, count: int) -> None:
        await self._until(lambda: len(self.requests) >= count, f"fewer than {count} requests came")

    async def until_disconnected(self) -> None:
        await self._until(lambda: not self.connections, "a connection stayed open")

    async def _until(self, condition: Callable[[], bool], otherwise: str) -> None:
        def wait() -> bool:
            with self.changed:
                return self.changed.wait_for(condition, PATIENCE)

        assert await anyio.to_thread.run_sync(wait), otherwise

    def objections(self, body: Any) -> Iterator[str]:
        """Why the real provider would answer 400, if it would."""
        yield from ()

    def objections_to(self, received: Received) -> Iterator[str]:
        """The same, for a provider whose rules depend on the headers too."""
        return self.objections(received.body)

    def cap(self, body: Any) -> int | None:
        return body.get("max_tokens") or body.get("max_completion_tokens") or body.get("max_output_tokens")

    def failure(self) -> str:
        """An error in the middle of a stream."""
        return f"data: {json.dumps(self.error('Overloaded'))}\n\n"

    def error(self, message: str) -> Any:
        return {"error": {"message": message, "type": "error"}}

    def content(self, say: Say, model: str) -> Iterator[str]:
        raise NotImplementedError

    def ending(self, say: Say, model: str) -> Iterator[str]:
        raise NotImplementedError


class OpenAI(Provider):
    FIELDS = frozenset(["role", "content", "tool_calls", "tool_call_id", "reasoning_content", "reasoning_details"])

    def objections(self, body: Any) -> Iterator[str]:
        for function in (tool["function"] for tool in body.get("tools", ()) if tool["type"] == "function"):
            yield from rules.openai(function["parameters"], function.get("strict"))
        if described := body.get("response_format", {}).get("json_schema"):
            yield from rules.openai(described["schema"], described["strict"])
        if not body.get("tools") and body.keys() & {"tools", "tool_choice", "parallel_tool_calls"}:
            yield "tools must not be empty"
        if "max_tokens" in body and re.match(r"o\d|gpt-5", body["model"]):
            yield "max_tokens is not supported with this model"
        yield from rules.chat_request(body)
        waiting: list[str] = []
        for message in body["messages"]:
            if unknown := message.keys() - self.FIELDS:
                yield f"unknown fields in a message: {unknown}"
            if message["role"] != "tool" and waiting:
                yield "every tool call needs a tool message"
            if message["role"] == "tool":
                if any(part["type"] != "text" for part in _blocks(message)):
                    yield "Image URLs are only allowed for messages with role 'user'"
                waiting = [id for id in waiting if id != message["tool_call_id"]]
            waiting += [call["id"] for call in message.get("tool_calls") or ()]
            if any(len(id) > 40 for id in waiting):
                yield "a tool call's id is too long"
        if waiting:
            yield "every tool call needs a tool message"

    def content(self, say: Say, model: str) -> Iterator[str]:
        deltas: list[Any] = [{"role": "assistant", "content": ""}]
        deltas += [{"reasoning_content": piece} for piece in say.thinking]
        deltas += [{"refusal" if say.finish == "refusal" else "content": piece} for piece in say.pieces]
        for index, (name, arguments) in enumerate(say.calls):
            opening = {"id": f"call_{index}", "type": "function", "function": {"name": name, "arguments": ""}}
            parts = [opening, *({"function": {"arguments": half}} for half in _halves(arguments))]
            deltas += [{"tool_calls": [{"index": index, **part}]} for part in parts]
        for delta in deltas:
            yield self._chunk(model, choices=[{"index": 0, "delta": delta, "finish_reason": None}])

    def ending(self, say: Say, model: str) -> Iterator[str]:
        reason = {"length": "length", "filter": "content_filter"}.get(say.finish, "tool_calls" if say.calls else "stop")
        yield self._chunk(model, choices=[{"index": 0, "delta": {}, "finish_reason": reason}])
        if say.usage:
            usage = {"prompt_tokens": say.usage[0], "completion_tokens": say.usage[1], "total_tokens": sum(say.usage)}
            yield self._chunk(model, choices=[], usage=usage)
        yield "data: [DONE]\n\n"

    def _chunk(self, model: str, **fields: Any) -> str:
        chunk = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": model, **fields}
        return f"data: {json.dumps(chunk)}\n\n"


class Direct(OpenAI):
    """The same server, for tests to reach through `OpenAICompatible`."""


class Anthropic(Provider):
    SIGNATURE = "c2lnbmVk"

    def objections(self, body: Any) -> Iterator[str]:
        blocks = [block for m in body["messages"] if isinstance(m["content"], list) for block in m["content"]]
        uses = [block for block in blocks if block["type"] == "tool_use"]
        if uses and not body.get("tools"):
            yield "requests with tool_use blocks must define tools"
        if any(not isinstance(use["input"], dict) or not re.fullmatch(r"[\w-]+", use["id"]) for use in uses):
            yield "a tool_use needs a plain id, and a dictionary as its input"
        if {use["id"] for use in uses} != {block["tool_use_id"] for block in blocks if block["type"] == "tool_result"}:
            yield "every tool_use needs a tool_result"
        for place, message in enumerate(body["messages"]):
            thoughts = [block for block in _blocks(message) if block["type"] == "thinking"]
            if any(block.get("signature") != self.signature(body, place) for block in thoughts):
                yield "Invalid `signature` in `thinking` block. The block is bound to a different conversation"
        yield from rules.claude_request(body)
        yield from rules.claude_tools(body.get("tools", ()))
        yield from rules.claude_server_tools(body)
        if output := body.get("output_format") or body.get("output_config", {}).get("format"):
            yield from rules.claude_output(output["schema"])
        if "budget_tokens" in body.get("thinking", {}) and body.get("tool_choice", {}).get("type") in ("any", "tool"):
            yield "Thinking may not be enabled when tool_choice forces tool use"
        budget = body.get("thinking", {}).get("budget_tokens")
        if budget is not None and not 1024 <= budget < body["max_tokens"]:
            yield "thinking.budget_tokens must be at least 1024, and less than max_tokens"
        if budget and uses and not any(block["type"] == "thinking" for block in blocks):
            yield "Expected thinking or redacted_thinking, but found tool_use"
        if body["max_tokens"] > 64_000 and "4-5" in body.get("model", ""):
            yield "max_tokens is more than the model's maximum"

    def objections_to(self, received: Received) -> Iterator[str]:
        yield from rules.claude_version(received.body, received.headers.get("anthropic-version", ""))
        yield from self.objections(received.body)

    def signature(self, body: Any, place: int | None = None) -> str:
        """The latest models sign their thinking together with all that came before it."""
        if not re.search(rules.LATEST_CLAUDE, body.get("model", "")):
            return self.SIGNATURE
        system = body.get("system")
        blocks = [{"type": "text", "text": system}] if isinstance(system, str) else system
        before = json.dumps(_unmarked([blocks, body.get("tools"), body["messages"][:place]]), sort_keys=True)
        return self.SIGNATURE + hashlib.sha256(before.encode()).hexdigest()

    def failure(self) -> str:
        return self._event("error", error={"type": "overloaded_error", "message": "Overloaded"})

    def error(self, message: str) -> Any:
        return {"type": "error", "error": {"type": "api_error", "message": message}}

    def content(self, say: Say, model: str) -> Iterator[str]:
        message = {"id": "msg_1", "type": "message", "role": "assistant", "model": model, "content": []}
        usage = {"input_tokens": say.usage[0], "output_tokens": 1} if say.usage else {}
        yield self._event("message_start", message={**message, "usage": usage})
        blocks: list[tuple[Any, list[Any]]] = []
        if say.thinking:
            deltas = [{"type": "thinking_delta", "thinking": piece} for piece in say.thinking]
            signature = {"type": "signature_delta", "signature": self.signature(say.request)}
            blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, [*deltas, signature]))
        if say.pieces:
            blocks.append(({"type": "text", "text": ""}, [{"type": "text_delta", "text": p} for p in say.pieces]))
        for index, (name, arguments) in enumerate(say.calls):
            deltas = [{"type": "input_json_delta", "partial_json": half} for half in _halves(arguments)]
            blocks.append(({"type": "tool_use", "id": _call_id(say, index), "name": name, "input": {}}, deltas))
        for index, (block, deltas) in enumerate(blocks):
            yield self._event("content_block_start", index=index, content_block=block)
            yield from (self._event("content_block_delta", index=index, delta=delta) for delta in deltas)
            yield self._event("content_block_stop", index=index)

    def ending(self, say: Say, model: str) -> Iterator[str]:
        reasons = {"stop": "tool_use" if say.calls else "end_turn", "length": "max_tokens", "refusal": "refusal"}
        usage = {"output_tokens": say.usage[1]} if say.usage else {}
        yield self._event("message_delta", delta={"stop_reason": reasons.get(say.finish, "refusal")}, usage=usage)
        yield self._event("message_stop")

    def _event(self, kind: str, **fields: Any) -> str:
        return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"


class Messages(Anthropic):
    """The same server, for tests to reach through `subflows.Anthropic`. It holds requests to the SDK's types too."""

    def objections(self, body: Any) -> Iterator[str]:
        from anthropic.types.message_create_params import MessageCreateParamsStreaming

        yield from super().objections(body)
        sampling = {"temperature", "top_p", "top_k"}  # older models still take these, and the SDK has dropped them
        yield from _misfits(MessageCreateParamsStreaming, {key: body[key] for key in body.keys() - sampling})
        for message, following in zip(body["messages"], [*body["messages"][1:], None], strict=True):
            uses = [block["id"] for block in _blocks(message) if block["type"] == "tool_use"]
            results = [block.get("tool_use_id") for block in _blocks(following)] if following else []
            if sorted(uses) != sorted(filter(None, results[: len(uses)])):
                yield "tool_use ids were found without tool_result blocks immediately after"
            if not message["content"] or any(not block.get("text", "-").strip() for block in _blocks(message)):
                yield "text content blocks must contain non-whitespace text"


class Responses(Provider):
    """OpenAI's Responses API, for tests to reach through `subflows.OpenAI`."""

    ENCRYPTED = "ZW5jcnlwdGVk"

    def objections(self, body: Any) -> Iterator[str]:
        from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

        yield from _misfits(ResponseCreateParamsStreaming, body)
        yield from rules.responses_request(body)
        for tool in body.get("tools", ()):
            if tool["type"] == "function":
                yield from rules.openai(tool["parameters"], tool["strict"])
        if described := body.get("text", {}).get("format"):
            yield from rules.openai(described["schema"], described["strict"])
        for item in body["input"]:
            if item.get("type") == "reasoning" and item.get("encrypted_content") != self.ENCRYPTED:
                yield f"Item with id {item['id']} not found, or its encrypted content could not be verified"

    def failure(self) -> str:
        return self._event("error", code=None, message="Overloaded", param=None)

    def items(self, say: Say) -> list[Any]:
        def message(part: Any, phase: str) -> Any:
            fields = {"role": "assistant", "status": "completed", "phase": phase, "content": [part]}
            return {"type": "message", "id": f"msg_{phase}", **fields}

        items: list[Any] = []
        if say.thinking:
            summary = [{"type": "summary_text", "text": "".join(say.thinking)}]
            items.append({"type": "reasoning", "id": "rs_1", "summary": summary, "encrypted_content": self.ENCRYPTED})
        if say.commentary:
            items.append(message({"type": "output_text", "text": say.commentary, "annotations": []}, "commentary"))
        if text := "".join(say.pieces):
            part = {"type": "output_text", "text": text, "annotations": []}
            refusal = {"type": "refusal", "refusal": text}
            items.append(message(refusal if say.finish == "refusal" else part, "final_answer"))
        for index, (name, arguments) in enumerate(say.calls):
            call = {"call_id": _call_id(say, index), "name": name, "arguments": json.dumps(arguments)}
            items.append({"type": "function_call", "id": f"fc_{index}", "status": "completed", **call})
        return items

    def content(self, say: Say, model: str) -> Iterator[str]:
        yield self._event("response.created", response=self._response(model, status="in_progress", output=[]))
        for index, item in enumerate(self.items(say)):
            if item["type"] == "reasoning":
                blank, kind, pieces, more = (
                    {"summary": []},
                    "reasoning_summary_text",
                    say.thinking,
                    {"summary_index": 0},
                )
            elif item["type"] == "function_call":
                blank, kind, more = {"arguments": ""}, "function_call_arguments", {}
                pieces = _halves(json.loads(item["arguments"]))
            else:
                blank, kind, more = {"content": []}, item["content"][0]["type"], {"content_index": 0, "logprobs": []}
                pieces = [say.commentary] if item["phase"] == "commentary" else say.pieces
            yield self._event("response.output_item.added", output_index=index, item={**item, **blank})
            for piece in pieces:
                yield self._event(f"response.{kind}.delta", output_index=index, item_id=item["id"], delta=piece, **more)
            yield self._event("response.output_item.done", output_index=index, item=item)

    def ending(self, say: Say, model: str) -> Iterator[str]:
        fields: dict[str, Any] = {"status": "completed", "output": self.items(say)}
        if reason := {"length": "max_output_tokens", "filter": "content_filter"}.get(say.finish):
            fields |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
        if say.usage:
            fields["usage"] = {
                "input_tokens": say.usage[0],
                "output_tokens": say.usage[1],
                "total_tokens": sum(say.usage),
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens_details": {"reasoning_tokens": 0},
            }
        yield self._event(f"response.{fields['status']}", response=self._response(model, **fields))

    def _response(self, model: str, **fields: Any) -> Any:
        settings = {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
        return {"id": "resp_1", "object": "response", "created_at": 1, "model": model, **settings, **fields}

    def _event(self, kind: str, **fields: Any) -> str:
        return f"event: {kind}\ndata: {json.dumps({'type': kind, 'sequence_number': 0, **fields})}\n\n"


class Ollama(Provider):
    content_type = "application/x-ndjson"

    def error(self, message: str) -> Any:
        return {"error": message}

    def failure(self) -> str:
        return json.dumps(self.error("Overloaded")) + "\n"

    def content(self, say: Say, model: str) -> Iterator[str]:
        yield from (self._line(model, {"thinking": piece}, done=False) for piece in say.thinking)
        yield from (self._line(model, {"content": piece}, done=False) for piece in say.pieces)
        if say.calls:
            calls = [{"function": {"name": name, "arguments": arguments}} for name, arguments in say.calls]
            yield self._line(model, {"tool_calls": calls}, done=False)

    def ending(self, say: Say, model: str) -> Iterator[str]:
        counts = {"prompt_eval_count": say.usage[0], "eval_count": say.usage[1]} if say.usage else {}
        yield self._line(model, {}, done=True, done_reason=say.finish, **counts)

    def _line(self, model: str, message: Any, **fields: Any) -> str:
        return json.dumps({"model": model, "message": {"role": "assistant", "content": "", **message}, **fields}) + "\n"


class Gemini(Provider):
    SIGNATURE = "Z2VtaW5pIHNpZ25lZCB0aGlzLCBhdCBzb21lIGxlbmd0aA=="

    def objections(self, body: Any) -> Iterator[str]:
        declarations = [each for tool in body.get("tools", ()) for each in tool.get("function_declarations", ())]
        for declaration in declarations:
            yield from rules.gemini(declaration["parametersJsonSchema"])
        if schema := body.get("generationConfig", {}).get("response_json_schema"):
            yield from rules.gemini(schema)
            if declarations:
                yield "Function calling with a response mime type: 'application/json' is unsupported"
        searches = any("googleSearch" in tool for tool in body.get("tools", ()))
        if searches and declarations and not body.get("toolConfig", {}).get("includeServerSideToolInvocations"):
            yield "Please enable tool_config.include_server_side_tool_invocations"
        if Anthropic.SIGNATURE in json.dumps(body):
            yield "Corrupted thought signature"

    def cap(self, body: Any) -> int | None:
        return body.get("generationConfig", {}).get("max_output_tokens")

    def failure(self) -> str:
        return f"data: {json.dumps({'error': {'code': 503, 'message': 'Overloaded', 'status': 'UNAVAILABLE'}})}\n\n"

    def content(self, say: Say, model: str) -> Iterator[str]:
        parts: list[Any] = [{"text": piece, "thought": True} for piece in say.thinking]
        parts += [{"text": piece} for piece in say.pieces]
        parts += [{"functionCall": {"name": name, "args": arguments}} for name, arguments in say.calls]
        if say.thinking and say.calls:
            parts[-len(say.calls)]["thoughtSignature"] = self.SIGNATURE
        yield from map(self._chunk, parts)

    def ending(self, say: Say, model: str) -> Iterator[str]:
        if say.finish == "filter":
            yield f"data: {json.dumps({'promptFeedback': {'blockReason': 'PROHIBITED_CONTENT'}})}\n\n"
            return
        reason = {"stop": "STOP", "length": "MAX_TOKENS", "refusal": "SAFETY"}[say.finish]
        yield self._chunk({"text": ""}, say.usage, finishReason=reason)

    def _chunk(self, part: Any, usage: tuple[int, int] | None = None, **fields: Any) -> str:
        chunk: Any = {"candidates": [{"index": 0, "content": {"role": "model", "parts": [part]}, **fields}]}
        if usage:
            names = ("promptTokenCount", "candidatesTokenCount", "totalTokenCount")
            chunk["usageMetadata"] = dict(zip(names, (*usage, sum(usage)), strict=True))
        return f"data: {json.dumps(chunk)}\n\n"


def _unmarked(value: Any) -> Any:
    """Marks for the cache move with each turn, and are no part of what a model reads."""
    if isinstance(value, dict):
        return {name: _unmarked(part) for name, part in value.items() if name != "cache_control"}
    return list(map(_unmarked, value)) if isinstance(value, list) else value


def _blocks(message: Any) -> list[Any]:
    return message["content"] if isinstance(message.get("content"), list) else []


def _call_id(say: Say, index: int) -> str:
    """One that no earlier call of the conversation has."""
    return f"call_{len(say.request.get('messages') or say.request['input'])}_{index}"


def _misfits(params: Any, body: Any) -> Iterator[str]:
    """Where a body is not of an SDK's type for it."""
    yield from (f"{field}: Extra inputs are not permitted" for field in body.keys() - params.__annotations__.keys())
    try:
        adapter = _adapter(params)  # held, since two threads may each make one and its lazy parts need it
        _exhaust(adapter.validate_python(body))
    except pydantic.ValidationError as error:
        yield str(error)[:400]


def _exhaust(value: Any) -> None:
    """pydantic checks an `Iterable` only as it is read."""
    if isinstance(value, Iterable) and not isinstance(value, str):
        for part in value.values() if isinstance(value, dict) else value:
            _exhaust(part)


@functools.cache
def _adapter(params: Any) -> Any:
    return pydantic.TypeAdapter(params)


def _halves(arguments: Any) -> tuple[str, str]:
    text = json.dumps(arguments)
    return text[: len(text) // 2], text[len(text) // 2 :]


class _Server(ThreadingHTTPServer):
    provider: Provider
    daemon_threads = False
    request_queue_size = 256


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        threading.current_thread().name = "provider"
        provider = self.server.provider
        with provider.changed:
            provider.connections.add(self.connection)
        with contextlib.suppress(ConnectionError):
            super().handle()
        with provider.changed:
            provider.connections.discard(self.connection)
            provider.changed.notify_all()

    def do_POST(self) -> None:
        provider = self.server.provider
        length = int(self.headers["Content-Length"])
        if len(raw := self.rfile.read(length)) < length:
            return
        headers = {name.lower(): value for name, value in self.headers.items()}
        received = Received(self.path, headers, json.loads(raw), self.client_address[1])
        with provider.changed:
            answer = provider.answers[min(len(provider.requests), len(provider.answers) - 1)]
            provider.requests.append(received)
            provider.changed.notify_all()
        if objection := next(provider.objections_to(received), None):
            answer = Fail(400, objection)
        match answer(received) if callable(answer) else answer:
            case Fail(status, message, headers, fields):
                error = provider.error(message)
                body = json.dumps({**error, "error": {**error["error"], **fields}} if fields else error).encode()
                self._head(status, {"Content-Type": "application/json", "Content-Length": str(len(body)), **headers})
                self.wfile.write(body)
            case Silence(hang_up):
                self._leave(wait=not hang_up)
            case Raw(pieces, content_type):
                self._head(200, {"Content-Type": content_type, "Transfer-Encoding": "chunked"})
                for piece in itertools.chain(pieces, [b""]):
                    self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
            case Say() as say:
                say = replace(say, request=received.body)
                if say.usage and say.usage[1] > (cap := provider.cap(received.body) or say.usage[1]):
                    say = replace(say, usage=(say.usage[0], cap), finish="length")
                if say.usage:
                    provider.bills.append(say.usage)
                self._stream(say, received.body.get("model", ""))

    def _stream(self, say: Say, model: str) -> None:
        provider = self.server.provider
        self._head(200, {"Content-Type": provider.content_type, "Transfer-Encoding": "chunked"})
        ending = [provider.failure()] if say.cut == "error" else () if say.cut else provider.ending(say, model)
        for event in [*provider.content(say, model), *ending]:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(event.encode()), event.encode()))
        if say.cut in ("reset", "stall"):
            self._leave(wait=say.cut == "stall")
        else:
            self.wfile.write(b"0\r\n\r\n")

    def _head(self, status: int, headers: dict[str, str]) -> None:
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def _leave(self, *, wait: bool) -> None:
        self.close_connection = True
        if wait:
            self.rfile.read()
        else:
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
