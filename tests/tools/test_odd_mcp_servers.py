"""Servers that bend the protocol, played by hand over HTTP."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anyio
import pytest

from subflows import MCPTools

pytestmark = pytest.mark.anyio

PING = {"name": "ping", "inputSchema": {"type": "object"}}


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
        server.connect = MCPTools(f"http://127.0.0.1:{server.server_port}/mcp").connect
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
