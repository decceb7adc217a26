import contextlib
import functools
import json
import logging
import os
import re
import socket
import subprocess
import sys
import threading
import traceback
from pathlib import Path

import anyio
import pytest
import uvicorn
from mcp import types
from mcp.server import Server

import subflows
from subflows import MCPTools, SubflowsError, UsageError
from subflows.testing import FakeModel, call

pytestmark = pytest.mark.anyio

KEY = "sk-planted-0123456789"


@pytest.fixture
def program(tmp_path):
    """Makes sources on the stdio server, and checks afterwards that its process is gone."""
    pid_file = tmp_path / "pid"

    def source(mode="serve", **options):
        args = ["-IS", Path(__file__).with_name("mcp_server.py"), mode, pid_file]
        return MCPTools(sys.executable, args, env={"API_KEY": KEY, "FOLDER": "/srv/notes"}, **options)

    source.pid_file = pid_file
    yield source
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid_file.read_text()), 0)


@contextlib.contextmanager
def http_server():
    """The SDK's own server, behind a check of the key."""

    async def list_tools(context, params):
        schema = {"type": "object", "properties": {"a": {"type": "integer"}}}
        return types.ListToolsResult(tools=[types.Tool(name="double", description="Twice a.", input_schema=schema)])

    async def call_tool(context, params):
        return types.CallToolResult(content=[types.TextContent(text=f"{params.arguments['a'] * 2} for {KEY}")])

    @functools.cache  # made in the server's thread, so that its locks are of that thread's event loop
    def inner():
        return Server("test", on_list_tools=list_tools, on_call_tool=call_tool).streamable_http_app()

    async def app(scope, receive, send):
        if scope["type"] == "http" and (b"authorization", f"Bearer {KEY}".encode()) not in scope["headers"]:
            await send({"type": "http.response.start", "status": 401})
            await send({"type": "http.response.body", "body": repr(scope["headers"]).encode()})
        else:
            await inner()(scope, receive, send)

    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()

        def stop():
            server.should_exit = True
            thread.join()

        try:
            yield url, stop
        finally:
            stop()


async def refusal(source):
    with pytest.raises(UsageError) as raised:
        async with source.connect():
            pass
    assert KEY not in "".join(traceback.format_exception(raised.value))
    return str(raised.value)


async def test_every_page_of_tools_gets_names_that_providers_take(program, monkeypatch, capfd):
    monkeypatch.setenv("OPENAI_API_KEY", "the host's own")
    async with program(approval=["files.read"]).connect() as functions:
        names = [function.definition["name"] for function in functions]
        assert len(set(names)) == 11
        assert all(re.fullmatch(r"[A-Za-z_][\w-]{0,63}", name) and name != "emit_result" for name in names)
        assert names[0] == "echo"
        assert names[3] == "files_read"
        assert [function.approval for function in functions] == [False, True, *[False] * 9]
        assert functions[0].definition["parameters"] == {"type": "object", "properties": {}}
        seen = json.loads(await functions[2](**{"self": 1, "odd-name": [None]}))
        assert (seen["name"], seen["arguments"]) == ("files/read", {"self": 1, "odd-name": [None]})
        assert (seen["env"]["API_KEY"], seen["env"]["FOLDER"]) == ("[hidden]", "/srv/notes")
        assert "OPENAI_API_KEY" not in seen["env"]
        assert (await functions[7]()).splitlines() == [
            "a chart:",
            "[Left out: image/png, which is not text.]",
            "inside a",
            "[Left out: file:///b.bin, which is not text.]",
            "[A link to c: file:///c.txt]",
        ]
    assert capfd.readouterr() == ("", "")


async def test_a_server_gets_the_hosts_proxy_and_authorities_and_cant_show_the_password(program, monkeypatch):
    monkeypatch.setenv("https_proxy", "ada:planted-password@127.0.0.1:9")
    monkeypatch.setenv("NODE_EXTRA_CA_CERTS", "/etc/company.pem")
    async with program().connect() as (echo, *_):
        seen = json.loads(await echo())["env"]
    assert (seen["https_proxy"], seen["NODE_EXTRA_CA_CERTS"]) == ("ada:[hidden]@127.0.0.1:9", "/etc/company.pem")


async def test_a_call_can_fail_or_be_cancelled_and_the_server_can_die(program):
    async def lost(tool):
        with pytest.raises(SubflowsError, match="has stopped"):
            await tool()

    async with program().connect() as functions:
        tools = {function.definition["name"]: function for function in functions}
        with pytest.raises(SubflowsError, match=r"^\[hidden\] is wrong$"):
            await tools["fail"]()
        async with anyio.create_task_group() as group:
            group.start_soon(tools["hang"])
            await anyio.wait_all_tasks_blocked()
            group.cancel_scope.cancel()
        assert json.loads(await tools["echo"]())["cancelled"] == 1
        async with anyio.create_task_group() as group:
            group.start_soon(lost, tools["hang"])
            group.start_soon(lost, tools["die"])
        await lost(tools["echo"])
    await lost(tools["echo"])


async def test_a_server_that_does_not_start_is_explained(program, caplog):
    caplog.set_level(logging.DEBUG)
    assert "the key [hidden] has expired" in await refusal(program("crash"))
    assert "did not answer in 0.3 s" in await refusal(program("silent", start_timeout=0.3))
    assert "'ecko'. Choose from 'echo'" in await refusal(program(approval=["ecko"]))
    assert "arguments as a list" in await refusal(MCPTools(f"no-such-program --key {KEY}"))
    assert KEY not in caplog.text


async def test_the_process_ends_however_the_block_is_left(program):
    with pytest.raises(KeyError):
        async with program().connect():
            raise KeyError
    with anyio.CancelScope() as scope:
        async with program().connect():
            scope.cancel()
            await anyio.sleep_forever()
    assert scope.cancelled_caught
    with pytest.raises(ProcessLookupError):
        os.kill(int(program.pid_file.read_text()), 0)

    program.pid_file.unlink()
    async with anyio.create_task_group() as group:
        group.start_soon(refusal, program("silent"))
        while not program.pid_file.exists():  # noqa: ASYNC110 - another process
            await anyio.sleep(0.01)
        group.cancel_scope.cancel()


@pytest.mark.parametrize("anyio_backend", ["asyncio"])  # trio's spawn can't be cancelled halfway
async def test_a_cancel_during_the_spawn_still_shuts_the_server_down_in_order(program, monkeypatch):
    spawned = []

    class CancellingPopen(subprocess.Popen):
        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            spawned.append(self)
            scope.cancel()

    monkeypatch.setattr(subprocess, "Popen", CancellingPopen)
    with anyio.CancelScope() as scope:
        await refusal(program("silent"))
    assert [process.returncode for process in spawned] == [0]


async def test_http_with_a_good_key_a_bad_one_and_a_server_that_goes_away():
    with http_server() as (url, stop):
        headers = {"Authorization": f"Bearer {KEY}\n"}
        assert "HTTP 401" in await refusal(MCPTools(f"{url}?key={KEY}", headers={"X-Key": KEY}))
        assert "HTTP 404" in await refusal(MCPTools(f"{url}/{KEY}", headers=headers))
        async with MCPTools(url, headers=headers, prefix="math_", approval=True).connect() as (double,):
            assert (double.definition["name"], double.definition["description"]) == ("math_double", "Twice a.")
            assert double.approval
            assert await double(a=21) == "42 for [hidden]"
            stop()
            with pytest.raises(SubflowsError, match="out of reach"):
                await double(a=1)
        assert "can't connect" in await refusal(MCPTools(url, headers=headers))


@pytest.mark.parametrize(
    ("server", "options", "message"),
    [
        (["uvx", "server"], {}, "a program or a URL"),
        ("uvx", {"args": "server"}, "list of strings"),
        ("uvx", {"env": {"API_KEY": None}}, "Check that its value is set"),
        ("uvx", {"headers": {"X-Key": KEY}}, "Give a program env"),
        ("uvx", {"prefix": "my tools"}, "ASCII letters"),
        (f"ws://localhost/{KEY}", {}, "must look like"),
        ("http://localhost/mcp", {"headers": {"X-Key": f"{KEY}\r\nX-Other: 1"}}, "plain characters"),
        ("http://localhost/mcp", {"env": {"API_KEY": KEY}}, "Give a URL headers"),
    ],
)
def test_a_mistake_is_refused_at_once(server, options, message):
    with pytest.raises(UsageError, match=message) as raised:
        MCPTools(server, **options)
    assert KEY not in str(raised.value)


async def test_agents_use_a_servers_tools_beside_functions_and_a_person_approves(program):
    def local() -> str:
        return "local"

    def model(request):
        results = [message["content"] for message in request.messages if message["role"] == "tool"]
        return json.dumps(results) if results else [call("t_echo", a=1), call("t_fail"), call("t_mixed"), call("local")]

    async def main(ctx):
        return json.loads((await ctx.agent("user", "Go.", profile="user")).unwrap())

    profile = subflows.Profile("user", tools=["t_echo", "t_fail", "t_mixed", "local"])
    tools = [local, program(prefix="t_", approval=["mixed"])]
    async with subflows.Session(FakeModel(model), tools=tools, profiles=[profile]) as session:
        id = await session.start(main)
        (question,) = (await session.wait(id, until="paused")).questions
        await session.answer(id, question, True)
        echoed, failed, mixed, own = (await session.wait(id)).result
        assert KEY not in repr([event async for event in session.events(id)])
    assert json.loads(echoed)["arguments"] == {"a": 1}
    assert (failed, mixed[:8], own) == ("Error: [hidden] is wrong", "a chart:", "local")


@pytest.mark.parametrize(("once", "said"), [(None, [False, None]), (True, [True, True]), (["fail"], [False, True])])
async def test_a_read_only_tool_is_called_in_each_run_unless_the_host_says_otherwise(program, once, said):
    async with subflows.Session(FakeModel(), tools=[program(once=once)]) as session:
        tools = subflows.session.parts_of(session).registry.tools
        assert [tools[name].once for name in ("echo", "fail")] == said
