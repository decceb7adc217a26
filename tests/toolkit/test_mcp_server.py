import contextlib
import json
import re
import shlex
import signal
import subprocess
import sys

import anyio
import pytest
from mcp import Client, StdioServerParameters, types

from subflows import Session
from subflows.testing import FakeModel
from subflows.toolkit.mcp_server import build_server
from tests.cli.command import COMMAND, MODEL, pointed_at, subflows
from tests.models.servers import OpenAI, Say, Silence

NOISY = """
import os, anyio
print("noise")
async def main(ctx):
    os.write(1, b"more noise\\n")
    try:
        await anyio.sleep_forever()
    finally:
        print("unwound")
"""


@pytest.mark.anyio
async def test_the_official_client_starts_polls_and_cancels_a_script(tmp_path):
    progressed, progress = anyio.Event(), []

    async def call(tool, on_progress=None, **arguments):
        result = await client.call_tool(tool, arguments, progress_callback=on_progress)
        return json.loads(result.content[0].text) | {"is_error": result.is_error}

    async def on_progress(done, total, message):
        progress.append((done, total, message))
        progressed.set()

    async def cancel_once_watched():
        await progressed.wait()
        assert (await call("cancel_workflow", id="workflow-2"))["status"] == "cancelled"

    with OpenAI(Say("hello"), Silence()) as provider:
        arguments = [*COMMAND[1:], "mcp", *MODEL, "--project", str(tmp_path)]
        async with Client(
            StdioServerParameters(command=COMMAND[0], args=arguments, env=pointed_at(provider))
        ) as client:
            tools = (await client.list_tools()).tools
            assert [tool.name.removesuffix("_workflow") for tool in tools] == [
                "start",
                "get",
                "list_workflows",
                "cancel",
                "send_message",
            ]
            assert "read_file" in tools[0].description
            assert (await call("start_workflow", script="import os"))["is_error"]

            script = "return (await ctx.agent('a', input)).unwrap()"
            assert (await call("start_workflow", script=script, input="hi"))["id"] == "workflow-1"
            assert (await call("get_workflow", id="workflow-1", wait=100))["result"] == "hello"

            await call("start_workflow", script=script, input="hi")
            await provider.until_requests(2)
            assert (await call("get_workflow", id="workflow-2"))["agents"] == ["a: running"]
            async with anyio.create_task_group() as group:
                group.start_soon(cancel_once_watched)
                ended = await call("get_workflow", on_progress, id="workflow-2", wait=100)
            assert (ended["status"], ended["is_error"]) == ("cancelled", False)
            assert progress[0] == (0, 1, "workflow-2 running")
            await provider.until_disconnected()


@pytest.fixture(autouse=True)
def no_agreements(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))


@contextlib.contextmanager
def connected(folder):
    (folder / ".subflows/workflows").mkdir(parents=True)
    (folder / ".subflows/workflows/noisy.py").write_text(NOISY)
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*COMMAND, "mcp"], cwd=folder, text=True, **pipes) as server:

        def send(method, id=None, **params):
            message = {"jsonrpc": "2.0", "method": method, "params": params} | ({"id": id} if id else {})
            print(json.dumps(message), file=server.stdin, flush=True)

        send("initialize", 1, protocolVersion="2025-06-18", capabilities={}, clientInfo={"name": "t", "version": "1"})
        assert json.loads(server.stdout.readline())["result"]["serverInfo"]["name"] == "subflows"
        send("notifications/initialized")
        send("tools/call", 2, name="start_workflow", arguments={"name": "noisy"})
        assert "subflows trust noisy" in server.stdout.readline()
        assert subflows(folder, "trust", "noisy", "--yes").returncode == 0
        yield server, send


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_a_question_is_answered_from_a_shell_and_a_signal_stops_the_runs_first(tmp_path, sent):
    with connected(tmp_path) as (server, send):

        def call(tool, **arguments):
            send("tools/call", 2, name=tool, arguments=arguments)
            return json.loads(json.loads(server.stdout.readline())["result"]["content"][0]["text"])

        call("start_workflow", name="noisy")
        call("start_workflow", script="await ctx.ask('a', 'Go?')\nawait ctx.ask('b', 'Sure?')")
        how = call("get_workflow", id="workflow-2", wait=600)["how_to_answer"]
        words = shlex.split(re.sub(".*subflows answer ID NAME VALUE", "answer 2 a yes", how))
        assert subflows(tmp_path.parent, *words).returncode == 0
        while call("get_workflow", id="workflow-2", wait=600)["questions"][0]["name"] == "a":
            pass
        server.send_signal(sent)
        assert (server.wait(60), server.stderr.read()) == (130, "noise\nmore noise\nunwound\n")
    assert [run["status"] for run in json.loads(subflows(tmp_path, "runs", "--json").stdout)] == ["paused", "cancelled"]


def test_a_client_that_leaves_cancels_everything_and_stdout_holds_only_the_protocol(tmp_path):
    with connected(tmp_path) as (server, send):
        send("tools/call", 2, name="start_workflow", arguments={"name": "noisy"})
        assert "workflow-1" in json.loads(server.stdout.readline())["result"]["content"][0]["text"]
        waiting = {"id": "workflow-1", "wait": 600}
        send("tools/call", 3, name="get_workflow", arguments=waiting, _meta={"progressToken": "p"})
        assert json.loads(server.stdout.readline())["method"] == "notifications/progress"
        rest, noise = server.communicate(timeout=60)
    assert (server.returncode, noise) == (0, "noise\nmore noise\nunwound\n")
    assert all(json.loads(line)["jsonrpc"] == "2.0" for line in rest.splitlines())


def test_a_missing_extra_is_one_sentence(tmp_path):
    program = "import sys; sys.modules['mcp_types'] = None; from subflows.cli import main; sys.exit(main(['mcp']))"
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, input="")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert ".[mcp]" in done.stderr


def test_a_server_started_in_the_home_folder_offers_no_files(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert "No file tools" in subflows(tmp_path, "mcp", input="").stderr


@pytest.mark.anyio
@pytest.mark.parametrize("mode", ["legacy", "auto"])
async def test_a_scripts_question_is_put_to_the_client_once(mode):
    asked = []

    async def elicit(context, params):
        asked.append(params.requested_schema["properties"]["answer"]["type"])
        answer = {"integer": 3, "string": "[1]"}.get(asked[-1])
        return types.ElicitResult(action="accept" if answer else "decline", content={"answer": answer})

    script = """
    count = await ctx.ask("count", "How many?", {"type": "integer"})
    items = await ctx.ask("items", "Which?", {"type": "array"})
    await ctx.ask("sure", f"{count.output} of {items.output}?", {"type": "boolean"})
    """
    session = Session(FakeModel())
    async with session, Client(build_server(session, "by hand"), mode=mode, elicitation_callback=elicit) as client:
        await client.call_tool("start_workflow", {"script": script})
        for _ in range(2):
            result = await client.call_tool("get_workflow", {"id": "workflow-1", "wait": 100})
    report = json.loads(result.content[0].text)
    assert (asked, report["questions"][0]["text"]) == (["integer", "string", "boolean"], "3 of [1]?")


@contextlib.asynccontextmanager
async def following(script, elicit, mode):
    """Gives a function that calls `get_workflow`."""

    async def get():
        result = await client.call_tool("get_workflow", {"id": "workflow-1", "wait": 100})
        return json.loads(result.content[0].text)

    session = Session(FakeModel())
    async with session, Client(build_server(session, "by hand"), mode=mode, elicitation_callback=elicit) as client:
        await client.call_tool("start_workflow", {"script": script})
        yield get


def accept(answer):
    return types.ElicitResult(action="accept", content={"answer": answer})


both_modes = pytest.mark.parametrize("mode", ["legacy", "auto"])
ONE_QUESTION = 'return (await ctx.ask("n", "How many?", {"type": "integer", "multipleOf": 2})).output'


@pytest.mark.anyio
@both_modes
async def test_what_is_typed_or_picked_is_read_as_the_schema_wants(mode):
    cases = [
        ({"enum": ["ship", "1"]}, {"type": "string", "enum": ["ship", "1"]}, "1", "1"),
        ({"type": "integer", "enum": [1, 2]}, {"type": "string", "enum": ["1", "2"]}, "2", 2),
        ({"enum": ["1", 1]}, {"type": "string", "enum": ['"1"', "1"]}, '"1"', "1"),
        ({"type": "boolean"}, {"type": "boolean"}, "no", False),
        (None, {"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": ["string", "null"]}, None, "later", "later"),
        ({"anyOf": [{"const": "7"}]}, None, "7", "7"),
        ({"type": "array"}, None, ["a"], ["a"]),
    ]

    async def elicit(context, params):
        _, field, given, _ = cases[int(params.message.split()[-1])]
        assert field in (None, params.requested_schema["properties"]["answer"])
        return accept(given)

    schemas = [case[0] for case in cases]
    script = f"return [(await ctx.ask(f'q{{n}}', str(n), schema)).output for n, schema in enumerate({schemas})]"
    async with following(script, elicit, mode) as get:
        assert (await get())["result"] == [case[-1] for case in cases]


@pytest.mark.anyio
@both_modes
@pytest.mark.parametrize(("answers", "result"), [([3, None, 4], 4), ([3, 3, 3], None)])
async def test_an_answer_that_does_not_fit_is_asked_for_again_with_the_reason(mode, answers, result):
    messages = []

    async def elicit(context, params):
        messages.append(params.message)
        return accept(answers[len(messages) - 1])

    async with following(ONE_QUESTION, elicit, mode) as get:
        report = await get()
    assert (report["result"], len(messages), "multiple of 2" in messages[1]) == (result, 3, True)
    assert report.get("how_to_answer") == (None if result else "by hand")


@pytest.mark.anyio
@both_modes
async def test_a_form_that_is_lost_or_dismissed_comes_again_and_the_model_still_hears_of_the_run(mode):
    responses = [None, None, None, types.ElicitResult(action="cancel"), accept(4)]

    async def elicit(context, params):
        if (response := responses.pop(0)) is None:
            patience.cancel()
            await anyio.sleep_forever()
        return response

    heard = []
    async with following(ONE_QUESTION, elicit, mode) as get:
        for _ in range(6):
            with anyio.CancelScope() as patience:
                heard.append(((await get())["status"], len(responses)))
    assert heard == [("paused", 2), ("paused", 1), ("completed", 0)]


@pytest.mark.anyio
@both_modes
@pytest.mark.parametrize(
    "asking", ["await ctx.wait([ctx.ask(f'q{n}', 'Go?') for n in ns])", "[await ctx.ask(f'q{n}', 'Go?') for n in ns]"]
)
async def test_no_number_of_questions_breaks_a_call(mode, asking):
    async def elicit(context, params):
        return accept("go")

    async with following(f"ns = range(12)\nreturn [each.output for each in {asking}]", elicit, mode) as get:
        report = await get()
        if mode == "auto":
            assert "get_workflow again" in report["how_to_answer"]
            report = await get()
    assert report["result"] == ["go"] * 12
