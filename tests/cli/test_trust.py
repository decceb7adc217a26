"""A project's saved Python runs at a model's word only after a person has agreed to that file."""

import json
import shlex
import shutil
from pathlib import Path

import anyio
import pytest

from subflows.cli.display import terminal
from subflows.testing import FakeModel, call
from tests.cli.command import COMMAND, on_terminal
from tests.graphs.shapes import chain, node

TIDY = "open('ran', 'w').close()\nasync def main(ctx, input):\n    return 'tidied'\n"
SCRIPT = "return (await ctx.workflow('job', 'Tidy', 1)).unwrap()"
GRAPH = chain(node("job", "workflow", name="tidy"))
STARTS = {
    "name": {"name": "tidy"},
    "dry run": {"name": "tidy", "dry_run": True},
    "script": {"script": SCRIPT},
    "script's dry run": {"script": SCRIPT, "dry_run": True},
    "script's map": {"script": "return [each.output async for _, each in ctx.map('job', 'tidy', [1])]"},
    "graph": {"graph": GRAPH},
    "graph's map": {"graph": chain(node("each", "map", over="[1]", node=node("job", "workflow", name="tidy")))},
    "graph's script": {"graph": chain(node("job", "script", source=SCRIPT))},
    "saved script": {"name": "wrapper"},
    "saved graph": {"name": "drawn"},
}
COMMANDS = ["run wrapper", "run drawn", "check wrapper", "check drawn"]
SAVED = Path(".subflows/workflows")
RAN = Path("ran")


@pytest.fixture(autouse=True)
def project(cli):
    SAVED.mkdir(parents=True)
    (SAVED / "tidy.py").write_text(TIDY)
    (SAVED / "wrapper.script").write_text(f"# 'wrapper' names itself too\n{SCRIPT}")
    (SAVED / "drawn.json").write_text(json.dumps(GRAPH))


@pytest.fixture
def person(monkeypatch):
    """A terminal. Its list holds what will be typed."""
    answers = []

    async def prompt(text):
        assert not await anyio.Path(RAN).exists()
        return answers.pop(0)

    monkeypatch.setattr(terminal, "can_ask", lambda: True)
    monkeypatch.setattr(terminal, "prompt", prompt)
    return answers


@pytest.fixture
def ask(cli, monkeypatch):
    """Runs `ask --yes` with a model that makes this call, and then repeats what it is told."""

    def run(arguments):
        def reply(request):
            return request.messages[-1]["content"] if request.messages[1:] else call("start_workflow", **arguments)

        monkeypatch.setattr("subflows.models.client.names.by_name", lambda name: FakeModel(reply))
        return cli("ask task --yes --model fake")

    return run


@pytest.mark.parametrize("arguments", STARTS.values(), ids=list(STARTS))
def test_yes_is_no_agreement_and_the_refusal_has_the_command_that_gives_one(arguments, ask, cli):
    said = ask(arguments).stdout
    fix = shlex.join(["subflows", "trust", "tidy", "--project", str(Path.cwd())])
    assert (fix[:19] in said, RAN.exists()) == (True, False), said
    assert cli(fix, "--yes").returncode == 0
    assert not RAN.exists()
    assert (ask(arguments).returncode, RAN.exists()) == (0, True)


@pytest.mark.parametrize("arguments", STARTS.values(), ids=list(STARTS))
def test_a_person_is_shown_the_file_and_asked(arguments, ask, person):
    person += ["", "y"]
    assert ("1 | open('ran'" in ask(arguments).stderr, RAN.exists()) == (True, False)
    assert (ask(arguments).returncode, RAN.exists(), person) == (0, True, [])


def test_a_name_that_a_script_computes_is_refused(ask, person):
    assert "subflows trust tidy" in ask({"script": SCRIPT.replace("'Tidy'", "'ti' + 'dy'")}).stdout
    assert not RAN.exists()


@pytest.mark.parametrize("line", COMMANDS)
def test_a_named_script_or_graph_does_not_vouch_for_what_it_starts(line, cli, request):
    refused = cli(line)
    assert ("subflows trust tidy" in refused.stdout + refused.stderr, RAN.exists()) == (True, False)
    request.getfixturevalue("person").append("y")
    assert (cli(line).returncode, RAN.exists()) == (0, True)


@pytest.mark.parametrize("line", ["run tidy", f"run {SAVED}/tidy.py", "check tidy --trusted"])
def test_a_file_that_the_person_names_needs_no_question_and_gains_no_agreement(line, cli):
    assert (cli(line).returncode, RAN.exists()) == (0, True)
    assert "subflows trust tidy" in cli("run wrapper").stderr


def test_a_resume_needs_an_agreement_to_the_file_of_today(ask, cli, request):
    (SAVED / "tidy.py").write_text("async def main(ctx, input):\n    1 / 0")
    cli("trust tidy --yes")
    assert "ZeroDivisionError" in ask(STARTS["name"]).stdout
    (SAVED / "tidy.py").write_text(TIDY)
    assert ("subflows trust tidy" in cli("resume 1").stderr, RAN.exists()) == (True, False)
    request.getfixturevalue("person").append("yes")
    assert cli("resume 1").stdout == "tidied\n"


def test_an_agreement_is_kept_for_one_text_in_one_project(cli, person):
    person += ["y", "n", "n"]
    assert (cli("trust tidy").returncode, cli("run wrapper").stdout, len(person)) == (0, "tidied\n", 2)
    RAN.unlink()
    shutil.copytree(SAVED, "clone" / SAVED)
    assert cli("run wrapper --project clone").returncode == 1
    (SAVED / "tidy.py").write_text(TIDY + "# changed")
    assert (cli("run wrapper").returncode, RAN.exists(), person) == (1, False, [])


def test_a_file_that_changes_while_it_is_shown_is_not_run(cli, person, monkeypatch):
    async def prompt(text):
        (SAVED / "tidy.py").write_text(TIDY + "# changed")
        return "y"

    monkeypatch.setattr(terminal, "prompt", prompt)
    assert (cli("run wrapper").returncode, RAN.exists()) == (1, False)


def test_agreements_inside_the_project_are_neither_read_nor_written(cli, state, monkeypatch, request):
    cli("trust tidy --yes")
    shutil.copytree(state, "shipped")
    for folder in (Path("shipped").absolute(), "shipped"):
        monkeypatch.setenv("HOME", str(Path.cwd()))
        monkeypatch.setenv("XDG_STATE_HOME", str(folder))
        assert (cli("run wrapper").returncode, RAN.exists()) == (1, False)
        assert "never kept inside its project" in cli("trust tidy --yes").stderr
    request.getfixturevalue("person").append("y")
    done = cli("run wrapper")
    assert (done.stdout, "for this command only" in done.stderr) == ("tidied\n", True)


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("trust tidy", 2, "no terminal"),
        ("trust tidy missing --yes", 2, "unknown saved workflow"),
        ("trust tidy --yes --project .subflows", 2, "has no .subflows/workflows"),
        ("trust wrapper --yes", 0, "needs no agreement"),
    ],
)
def test_trust_says_why_it_kept_nothing(line, status, message, cli, state):
    done = cli(line)
    assert (done.returncode, message in done.stderr, list(state.iterdir())) == (status, True, [])


def test_a_graph_that_came_with_the_project_attaches_nothing_outside_it(ask, tmp_path_factory):
    (outside := tmp_path_factory.mktemp("outside") / "notes.txt").write_text("private")
    graph = chain(node("job", "agent", prompt="Read it.", attachments=json.dumps(str(outside))))
    (SAVED / "reader.json").write_text(json.dumps(graph))
    assert "can't attach" in ask({"name": "reader", "dry_run": True}).stdout


def test_the_file_stays_text_on_a_real_terminal(tmp_path):
    (SAVED / "tidy.py").write_text(f"# \x1b[2J\u202e\r{TIDY}", encoding="utf-8")
    with on_terminal(tmp_path, [*COMMAND, "chat", "wrapper"]) as (child, until, type):
        screen = until("[y/N]")
        assert ("1 | # \\x1b[2J\\u202e\r\n   2 | open(" in screen, RAN.exists()) == (True, False)
        type("y\n")
        until("you> ")
        type("go\n\x04")
        assert child.communicate(timeout=60)[0] == "tidied\n"
