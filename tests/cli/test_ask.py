import json
import os
import pty
import signal
import subprocess
import sys

import pytest

from subflows import ProviderError
from subflows.testing import FakeModel, call, reply
from tests.cli.command import MODEL, on_terminal, pointed_at, subflows
from tests.models.servers import OpenAI, Say

WRONG = "results = await ctx.await([ctx.agent('a', 'Name a colour.')])\nreturn results[0].output"
RIGHT = WRONG.replace("ctx.await", "ctx.wait")


def test_a_wrong_script_is_corrected_after_the_hint_and_the_notification_brings_the_answer(tmp_path):
    (tmp_path / "notes.txt").write_text("x")

    def answer(request):
        last = request.body["messages"][-1]["content"]
        if "tools" not in request.body:
            return Say("teal")
        if last == "Pick a colour.":
            return Say(calls=[("list_files", {})])
        if last == "notes.txt":
            return Say(calls=[("start_workflow", {"script": WRONG})])
        if "error" in last and "ctx.wait" in last:
            return Say(calls=[("start_workflow", {"script": RIGHT})])
        return Say(f"It is {last.split()[-1]}." if "[notification] workflow-1 completed" in last else "Started.")

    with OpenAI(answer) as provider:
        done = subflows(
            tmp_path, "ask", "Pick a colour.", "--yes", "--save", "colour", *MODEL, env=pointed_at(provider)
        )
    assert (done.returncode, done.stdout) == (0, "It is teal.\n"), done.stderr
    assert "   2 | return results[0].output" in done.stderr
    assert "workflow-1 completed | 90 tokens" in done.stderr
    assert (
        tmp_path / ".subflows/workflows/colour.script"
    ).read_text() == f"%subflows script: Pick a colour.\n{RIGHT}\n"
    assert json.loads(subflows(tmp_path, "check", "Colour", "--trusted", "--json").stdout)["sandboxed"]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["x", *MODEL], 2, "Add --yes"),
        ([" ", "--yes", *MODEL], 2, "task is empty"),
        (["x", "--yes", "--save", "../x", *MODEL], 2, "can't name"),
        (["x", "--yes"], 1, "can't call tools"),
    ],
)
def test_what_cannot_work_is_said_before_anything_is_spent(tmp_path, arguments, status, message):
    with OpenAI(Say("unused")) as provider:
        done = subflows(tmp_path, "ask", *arguments, env=pointed_at(provider), input="")
    assert (done.returncode, done.stdout, provider.requests) == (status, "", [])
    assert message in done.stderr


def faked(reply, *arguments):
    """The command, with a fake for whatever model it names."""
    program = (
        "import sys, subflows.cli, subflows.models.client.names as names\n"
        "from subflows.testing import FakeModel, call\n"
        f"names.by_name = lambda name: FakeModel(lambda request: (lambda last: {reply})(request.messages[-1]))\n"
        "sys.exit(subflows.cli.main())"
    )
    return [sys.executable, "-c", program, "ask", "task", "--model", "fake", *arguments]


@pytest.mark.parametrize(
    ("typed", "status", "said"),
    [(b"y\n", 0, "Result: ran"), (b"\n", 0, "user said no"), (b"use two\n", 0, "says: use two"), (None, 130, "")],
)
def test_a_terminal_is_shown_the_script_and_asked(tmp_path, typed, status, said):
    reply = r"""call("start_workflow", script="return 'ran' # \x1b[2J") if last["content"] == "task" else str(last)"""
    ours, theirs = pty.openpty()
    with subprocess.Popen(faked(reply), cwd=tmp_path, stdin=theirs, stderr=theirs, stdout=subprocess.PIPE) as child:
        screen = b""
        while b"Run this script?" not in screen:
            screen += os.read(ours, 4096)
        if typed is None:
            child.send_signal(signal.SIGINT)
        else:
            os.write(ours, typed)
        answer = child.communicate(timeout=60)[0].decode()
    os.close(ours)
    os.close(theirs)
    assert b"1 | return 'ran' # \\x1b[2J" in screen
    assert (child.returncode, said in answer, "Result" in answer) == (status, True, typed == b"y\n")


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ('call("list_workflows")', "no answer after 3 turns"),
        ('call("start_workflow", script="1 / 0") if last["content"] == "task" else "Sorry."', "workflow-1 failed"),
    ],
)
def test_a_model_that_gets_nowhere_exits_1_and_saves_nothing(tmp_path, reply, message):
    command = faked(reply, "--yes", "--max-turns", "3", "--save", "x", "--json")
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (done.returncode, message in done.stderr, (tmp_path / ".subflows/workflows").exists()) == (1, True, False)
    assert json.loads(done.stdout).keys() == {"answer", "usage", "runs"}


@pytest.mark.parametrize("store", ["none", "runs.db"])
def test_the_model_hears_of_a_run_that_ends_just_as_its_turn_does(cli, monkeypatch, tmp_path, store):
    (tmp_path / ".subflows/workflows").mkdir(parents=True)
    (tmp_path / ".subflows/workflows/quick.py").write_text("async def main(ctx): return 42")
    start = call("start_workflow", name="quick")
    model = FakeModel(lambda request: request.messages[-1]["content"] if request.messages[1:] else start)
    monkeypatch.setattr("subflows.models.client.names.by_name", lambda name: model)
    cli("trust quick --yes")
    assert cli(f"ask task --yes --model fake --store {store}").stdout.endswith("Result: 42\n")


ASKING = "return (await ctx.ask('size', 'How big?', {'type': 'integer'})).output + 1"


def test_a_scripts_question_is_put_to_the_user(tmp_path):
    reply = f'call("start_workflow", script={ASKING!r}) if last["content"] == "task" else last["content"]'
    with on_terminal(tmp_path, faked(reply, "--yes")) as (child, until, type):
        until("asks 'size' (a whole number)")
        type("41\n")
        assert child.communicate(timeout=60)[0].endswith("Result: 42\n")


@pytest.mark.parametrize("then", ["Started.", call("get_workflow", id="workflow-1", wait=600)])
def test_without_a_terminal_a_question_leaves_the_run_to_be_answered_and_resumed(cli, monkeypatch, then):
    model = FakeModel(lambda request: then if request.messages[1:] else call("start_workflow", script=ASKING))
    monkeypatch.setattr("subflows.models.client.names.by_name", lambda name: model)
    done = cli("ask task --yes --model fake")
    assert (done.returncode, "subflows answer workflow-1 size VALUE" in done.stderr) == (3, True)
    assert (cli("answer 1 size 41").returncode, cli("resume 1").stdout) == (0, "42\n")
    assert cli("ask task --yes --model fake --store none").returncode == 1


@pytest.mark.parametrize(("retries", "status"), [(1, 0), (0, 1)])
def test_the_model_is_asked_again_after_a_passing_fault(cli, monkeypatch, retries, status):
    def reply(request):
        if len(model.requests) == 1:
            raise ProviderError("overloaded", status=503)
        return "Done."

    model = FakeModel(reply)
    model.stands_in = False  # or its failure would not be retried
    monkeypatch.setattr("subflows.models.client.names.by_name", lambda name: model)
    done = cli(f"ask task --yes --model fake --max-retries {retries}")
    assert (done.returncode, "overloaded" in done.stderr, len(model.requests)) == (status, True, retries + 1)


def test_one_budget_covers_the_model_and_all_its_runs(cli, monkeypatch):
    def answer(request):
        again = call("start_workflow", script="return (await ctx.agent('a', 'x')).ok")
        return reply(again if request.name == "primary" else "y", input_tokens=900, output_tokens=100)

    model = FakeModel(answer)
    monkeypatch.setattr("subflows.models.client.names.by_name", lambda name: model)
    done = cli("ask task --yes --model fake --token-budget 6000")
    assert (done.returncode, "budget exceeded" in done.stderr, 3 <= len(model.requests) <= 6) == (1, True, True)
