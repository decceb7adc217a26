"""A loopback server of the Messages and Responses APIs, which bills by their makers' published caching rules.

A word counts as a token. For both, an entry ends at a marked block, has at least 1,024 tokens, and can be read only
once the response that wrote it has begun. No run here lasts as long as an entry does. Anthropic takes four marks, and
looks for an entry up to 20 blocks before each. OpenAI looks only at marks. Unless its mode is explicit, it also marks
the last message, and looks at the ends of earlier ones.
"""

import hashlib
import itertools
import json
import threading
import time
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple, Self

CLAUDE, GPT = "claude-sonnet-5", "gpt-6-sol"
INPUT, WRITE, READ, OUTPUT = 2e-6, 2.5e-6, 2e-7, 1e-5  # the list prices of both, in dollars for a token
LEAST_TOKENS, MOST_MARKS, LOOK_BACK = 1024, 4, 20
ANSWER_TOKENS = 200

Json = dict[str, Any]


class Block(NamedTuple):
    role: str
    text: str
    is_marked: bool


def words(name: object, count: int) -> str:
    """A text of so many tokens, ten to a line, that begins unlike any of another name."""
    first = hashlib.sha256(str(name).encode()).hexdigest()[:6]
    return "".join(f"{first}{' ' if (number + 1) % 10 else chr(10)}" for number in range(count))


def _blocks(role: str, content: str | list[Json] | None, field: str) -> Iterator[Block]:
    for part in [{"text": content}] if isinstance(content, str) else content or ():
        if part.get("type") == "tool_result":
            text = "".join(block.text for block in _blocks(role, part["content"], field))
            yield Block("tool", text, field in part)
        else:
            text = part.get("text") or json.dumps({name: value for name, value in part.items() if name != field})
            yield Block(role, text, field in part)


def claude_blocks(body: Json) -> list[Block]:
    blocks = [*_blocks("tools", body.get("tools"), "cache_control")]
    blocks += _blocks("system", body.get("system"), "cache_control")
    for message in body["messages"]:
        blocks += _blocks(message["role"], message["content"], "cache_control")
    if body.get("cache_control"):
        blocks[-1] = blocks[-1]._replace(is_marked=True)
    return blocks


def gpt_blocks(body: Json) -> list[Block]:
    field = "prompt_cache_breakpoint"
    blocks = [*_blocks("tools", body.get("tools"), field), *_blocks("system", body.get("instructions"), field)]
    for item in body["input"]:
        if item.get("type") == "function_call":
            blocks.append(Block("assistant", item["arguments"], False))
        else:
            blocks += _blocks(item.get("role", "tool"), item.get("content") or item.get("output"), field)
    return blocks


class BillingServer(ThreadingHTTPServer):
    """A model with tools calls the first of them `tool_turns` times, and then answers."""

    request_queue_size = 128

    def __init__(self, first_token: float = 0, tool_turns: int = 20) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.tool_turns = tool_turns
        self.before_reply: Callable[[Json], object] = lambda body: time.sleep(first_token)
        """If it returns a status, the request fails with that."""
        self.before_end: Callable[[Json], object] = lambda body: time.sleep(first_token)
        self.bodies: list[Json] = []
        self.prompts: list[list[Block]] = []  # of the requests that were billed
        self.written = self.read = 0
        self.bill = 0.0
        self._entries: set[bytes] = set()
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.shutdown()
        self.server_close()

    def least_bill(self) -> float:
        """The bill if each shared token had been written once and then read, and no other had been written."""
        prompts = sorted([word for block in blocks for word in block.text.split()] for blocks in self.prompts)
        shared = [0, *itertools.starmap(_shared_length, itertools.pairwise(prompts)), 0]
        read = sum(shared)
        plain = sum(len(prompt) - max(shared[place : place + 2]) for place, prompt in enumerate(prompts))
        written = sum(map(len, prompts)) - read - plain
        return plain * INPUT + written * WRITE + read * READ + len(prompts) * ANSWER_TOKENS * OUTPUT

    def answer(self, body: Json, is_claude: bool) -> tuple[int, Json]:
        """The status and the whole reply, at the time when the response begins."""
        self.bodies.append(body)
        blocks = claude_blocks(body) if is_claude else gpt_blocks(body)
        marks = [place for place, block in enumerate(blocks) if block.is_marked]
        if len(marks) > MOST_MARKS or not all(block.text.strip() for block in blocks):
            return 400, {"error": {"type": "invalid_request_error", "message": "too many marks, or a blank block"}}
        looked_at = marks
        if is_claude:
            looked_at = [place for mark in marks for place in range(max(0, mark - LOOK_BACK), mark + 1)]
        elif body.get("prompt_cache_options", {}).get("mode") != "explicit":
            looked_at = marks + [place for place, block in enumerate(blocks) if block.role in ("user", "tool")]
            marks = [*marks[1 - MOST_MARKS :], len(blocks) - 1]

        sizes = list(itertools.accumulate(len(block.text.split()) for block in blocks))
        keys = list(itertools.accumulate(blocks, _chained, initial=b""))[1:]
        read = max((sizes[place] for place in looked_at if keys[place] in self._entries), default=0)
        writes = [place for place in marks if sizes[place] >= LEAST_TOKENS and sizes[place] > read]
        written = sizes[writes[-1]] - read if writes else 0
        plain = sizes[-1] - read - written
        if isinstance(status := self.before_reply(body), int) and status >= 400:
            return status, {"error": {"type": "invalid_request_error", "message": "refused"}}
        with self._lock:
            self._entries.update(keys[place] for place in writes)
            self.prompts.append(blocks)
            self.written += written
            self.read += read
            self.bill += plain * INPUT + written * WRITE + read * READ + ANSWER_TOKENS * OUTPUT
            id = f"call_{len(self.prompts)}"
        calls_tool = body.get("tools") and sum(block.role == "tool" for block in blocks) < self.tool_turns
        tool = body["tools"][0]["name"] if calls_tool else None
        return 200, (_message if is_claude else _response)(body["model"], id, tool, plain, written, read)


def _shared_length(one: list[str], other: list[str]) -> int:
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False)))


def _chained(key: bytes, block: Block) -> bytes:
    return hashlib.sha256(key + json.dumps([block.role, block.text]).encode()).digest()


def _arguments(id: str) -> Json:
    return {"query": " ".join(words(id, ANSWER_TOKENS).split())}


def _message(model: str, id: str, tool: str | None, plain: int, written: int, read: int) -> Json:
    block: Json = {"type": "text", "text": words(id, ANSWER_TOKENS)}
    if tool:
        block = {"type": "tool_use", "id": id, "name": tool, "input": _arguments(id)}
    usage = {"input_tokens": plain, "cache_creation_input_tokens": written, "cache_read_input_tokens": read}
    reply = {"id": f"msg_{id}", "type": "message", "role": "assistant", "model": model, "content": [block]}
    return reply | {
        "stop_reason": "tool_use" if tool else "end_turn",
        "usage": usage | {"output_tokens": ANSWER_TOKENS},
    }


def _response(model: str, id: str, tool: str | None, plain: int, written: int, read: int) -> Json:
    content = [{"type": "output_text", "text": words(id, ANSWER_TOKENS), "annotations": []}]
    item: Json = {"type": "message", "id": f"msg_{id}", "role": "assistant", "status": "completed", "content": content}
    if tool:
        item = {"type": "function_call", "call_id": id, "name": tool, "arguments": json.dumps(_arguments(id))}
    usage = {
        "input_tokens": plain + written + read,
        "input_tokens_details": {"cached_tokens": read, "cache_write_tokens": written},
        "output_tokens": ANSWER_TOKENS,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": plain + written + read + ANSWER_TOKENS,
    }
    reply = {"id": f"resp_{id}", "object": "response", "created_at": 1, "model": model, "status": "completed"}
    return reply | {"output": [item], "usage": usage}


def _events(reply: Json) -> list[Json]:
    if "output" in reply:
        begun = {"type": "response.output_item.added", "output_index": 0, "item": reply["output"][0]}
        return [begun, {"type": "response.completed", "response": reply}]
    [block] = reply["content"]
    if block["type"] == "text":
        empty, delta = {"text": ""}, {"type": "text_delta", "text": block["text"]}
    else:
        empty, delta = {"input": {}}, {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
    return [
        {"type": "message_start", "message": reply | {"content": [], "stop_reason": None}},
        {"type": "content_block_start", "index": 0, "content_block": block | empty},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": reply["stop_reason"]}, "usage": reply["usage"]},
        {"type": "message_stop"},
    ]


class _Handler(BaseHTTPRequestHandler):
    server: BillingServer

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status, reply = self.server.answer(body, "/messages" in self.path)
        is_streamed = status == 200 and body.get("stream")
        first, *rest = [json.dumps(reply)]
        if is_streamed:
            first, *rest = [f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in _events(reply)]
        self.send_response(status)
        self.send_header("Content-Type", "text/event-stream" if is_streamed else "application/json")
        self.end_headers()
        self.wfile.write(first.encode())
        if status == 200:
            self.server.before_end(body)
        self.wfile.write("".join(rest).encode())

    def log_message(self, *arguments: object) -> None:
        pass
