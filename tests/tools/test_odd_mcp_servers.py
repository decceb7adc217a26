"""Servers that bend the protocol, played by hand over HTTP."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anyio
import pytest

import subflows
from subflows import MCPTools, SubflowsError
from subflows.testing import FakeModel, call

pytestmark = pytest.mark.anyio

PING = {"name": "ping", "inputSchema": {"type": "object"}}
PNG = b"\x89PNG\r\n\x1a\n" + bytes(200)
ENCODED = base64.b64encode(PNG).decode()
IMAGE = {"type": "image", "data": ENCODED, "mimeType": "image/png"}
LONG = "a line of the file\n" * 20
ROWS = [{"name": f"row {number}", "size": number} for number in range(9)]


class Handler(BaseHTTPRequestHandler):
    def send(self, status, message=None, result=None):
        data = json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result}).encode() if message else b""
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        if status == 200:
            self.send_header("Mcp-Session-Id", self.server.session)
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        self.send(405)

    do_DELETE = do_GET

    def do_POST(self):
        server, message = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if message["method"] == "initialize":
            server.opened += 1
            server.session = str(server.opened)
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "odd", "version": "1"}}
            self.send(200, message, {"protocolVersion": "2025-06-18", **about})
        elif self.headers["Mcp-Session-Id"] != server.session:
            self.send(404 if self.headers["Mcp-Session-Id"] else 400)
        elif "id" not in message:
            self.send(202)
        elif message["method"] == "tools/list":
            self.send(200, message, server.pages[message.get("params", {}).get("cursor")])
        else:
            self.send(200, message, server.result)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.opened, server.session, server.pages = 0, "none", {None: {"tools": [PING]}}
        server.result = {"content": [{"type": "text", "text": "pong"}]}
        server.tools = MCPTools(f"http://127.0.0.1:{server.server_port}/mcp")
        server.connect = server.tools.connect
        threading.Thread(target=server.serve_forever, args=[0.005]).start()
        yield server
        server.shutdown()


async def test_odd_tools_are_skipped_and_an_empty_cursor_is_a_cursor(server, caplog):
    odd = [{"name": "text", "inputSchema": {"type": "string"}}, {"inputSchema": {}}, "nonsense"]
    server.pages = {None: {"tools": [PING, *odd], "nextCursor": ""}, "": {"tools": [{"name": "bare"}]}}
    async with server.connect() as tools:
        assert [tool.__name__ for tool in tools] == ["ping", "bare"]
    assert "going without its tool 'text'" in caplog.text


@pytest.mark.parametrize(
    ("text", "data", "shown"),
    [
        ("Found 1.", {"found": ["a"]}, 'Found 1.\n{"found": ["a"]}'),
        ('{"n": 1}', {"n": 1}, '{"n": 1}'),
        ("Done.", None, "Done."),
    ],
)
async def test_a_result_arrives_with_its_data_once_even_if_it_misses_its_schema(server, text, data, shown):
    server.pages[None]["tools"] = [PING | {"outputSchema": {"type": "object", "required": ["other"]}}]
    server.result = {"content": [{"type": "text", "text": text}]} | ({"structuredContent": data} if data else {})
    async with server.connect() as (ping,):
        assert await ping() == shown


def texts(*given):
    return [{"type": "text", "text": text} for text in given]


async def test_structured_content_that_only_repeats_the_text_is_left_out(server):
    repeats = [
        (texts(LONG), {"content": LONG}),
        (texts("5"), {"result": 5}),
        (texts("5"), {"result": "5"}),
        (texts(LONG), {"result": {"text": LONG}}),
        (texts("a", "b"), {"names": ["a", "b"]}),
        (texts("a", "b"), {"content": "a\nb"}),
        (texts(*map(json.dumps, ROWS)), {"rows": ROWS}),
        (texts(json.dumps(ROWS, indent=2)), {"entities": ROWS}),
        (texts(f"Found:\n```json\n{json.dumps(ROWS[0])}\n```"), ROWS[0]),
        (texts("a", LONG), {"content": texts("a", LONG)}),
    ]
    async with server.connect() as (ping,):
        for content, data in repeats:
            server.result = {"content": content, "structuredContent": data}
            assert await ping() == "\n".join(block["text"] for block in content)


async def test_structured_content_keeps_what_it_adds_and_refers_to_the_rest(server):
    start = f"{LONG[:40]}... [as above]"
    additions = [
        (LONG, {"content": LONG, "has_more": True}, {"content": start, "has_more": True}),
        (f"# a.txt\n{LONG}", {"files": [{"id": 7, "text": LONG}]}, {"files": [{"id": 7, "text": start}]}),
        (json.dumps(ROWS), {"rows": ROWS, "next": "p2"}, {"rows": "[as above]", "next": "p2"}),
        (LONG[:150], {"content": LONG}, {"content": LONG}),
        ("3", {"done": 3, "failed": 3}, {"done": 3, "failed": 3}),
    ]
    async with server.connect() as (ping,):
        for text, data, added in additions:
            server.result = {"content": texts(text), "structuredContent": data}
            assert await ping() == f"{text}\n{json.dumps(added)}"
        server.result = {"content": texts(LONG), "structuredContent": {"error": LONG}, "isError": True}
        with pytest.raises(SubflowsError) as raised:
            await ping()
        assert str(raised.value) == LONG


async def test_an_image_is_known_by_its_content_and_never_sent_as_text(server):
    blob = {"type": "resource", "resource": {"uri": "file:///a.png", "blob": ENCODED}}
    sound = {"type": "audio", "data": ENCODED[8:], "mimeType": "audio/wav"}
    results = [
        (IMAGE, [PNG]),
        (IMAGE | {"mimeType": "image/jpeg", "data": f"data:image/png;base64,{ENCODED.rstrip('=')}"}, [PNG]),
        (blob, [PNG]),
        (IMAGE | {"data": "é"}, "[Left out: image/png, which is not text.]"),
        (sound, "[Left out: audio/wav, which is not text.]"),
    ]
    async with server.connect() as (ping,):
        for block, value in results:
            server.result = {"content": [block], "structuredContent": {"content": [block]}}
            assert await ping() == value


async def test_an_agent_sees_a_servers_image(server):
    async def main(ctx):
        (await ctx.agent("look", "Look.", tools=["ping"])).unwrap()

    server.result = {"content": [*texts("The page:"), IMAGE]}
    model = FakeModel(lambda request: "seen" if len(request.messages) > 1 else call("ping"))
    async with subflows.Session(model, tools=[server.tools]) as session:
        await session.run(main)
    _, image, text = model.requests[1].messages[-1]["content"]
    assert image["image_url"]["url"] == f"data:image/png;base64,{ENCODED}"
    assert text["text"].startswith("The page:\n[Image: ping-")


async def test_an_expired_session_starts_again_and_no_call_is_lost(server):
    answers = []

    async def call():
        answers.append(await ping())

    async with server.connect() as (ping,):
        for _ in range(2):
            server.session = "expired"
            async with anyio.create_task_group() as group:
                for _ in range(3):
                    group.start_soon(call)
    assert (answers, server.opened) == (["pong"] * 6, 3)
