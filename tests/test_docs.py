"""Every code block in the manual is run. Its fence's label says how."""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import subflows
from docs import api
from subflows.cli.parser import build_parser
from subflows.testing import FakeModel
from tests.models import servers

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
PAGES += [ROOT / "skills" / "subflows" / "SKILL.md"]
TUTORIAL = ROOT / "docs" / "start" / "tutorial.md"
TABLES = ROOT / "docs" / "guides" / "tables.md"
PYDANTIC_AI = ROOT / "docs" / "guides" / "pydantic-ai.md"
SDK = re.compile(r"^(?:import|from) (openai|anthropic|pydantic_ai)\b", re.MULTILINE)
COMMAND = re.compile(r"^subflows (\w+)(.*)", re.MULTILINE)
FENCE = re.compile(r"^(`{3,})([^\n`]*)\n(.*?)^\1$", re.MULTILINE | re.DOTALL)

WITH_A_FAKE = """
import subflows.cli, subflows.models.client.names, subflows.testing
subflows.models.client.names.by_name = lambda name: subflows.testing.FakeModel()
raise SystemExit(subflows.cli.main())
"""


def blocks(label, sdk=False):
    return [
        pytest.param(page, found[3], id=f"{page.name}-{number}")
        for page in PAGES
        for number, found in enumerate(FENCE.finditer(page.read_text()))
        if found[2] == label and page != TUTORIAL and bool(SDK.search(found[3])) == sdk
        if (label, page) != ("sh", TABLES)
    ]


def test_every_block_has_a_label_that_is_run_or_is_only_text():
    labels = {found[2] for page in PAGES for found in FENCE.finditer(page.read_text())}
    assert labels <= {"python", "python script", "sh", "json", "text"}


@pytest.mark.parametrize(("page", "code"), blocks("python"))
def test_python(page, code, tmp_path, monkeypatch):
    if page.name != "local-model.md":
        monkeypatch.setattr("subflows.models.client.names.by_name", lambda name: FakeModel())
    elif not find_spec("mistralrs"):
        pytest.skip("needs the extra `local`")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "block.py").write_text(code)
    assert runpy.run_path("block.py", run_name="__main__")


def openai_reply(text, tool=None, arguments=None):
    message = {"role": "assistant", "content": text}
    if tool:
        function = {"name": tool, "arguments": json.dumps(arguments)}
        message["tool_calls"] = [{"id": tool, "type": "function", "function": function}]
    return {"choices": [{"index": 0, "message": message, "finish_reason": "tool_calls" if tool else "stop"}]}


def anthropic_reply(text, tool=None, arguments=None):
    content = [{"type": "text", "text": text}]
    if tool:
        content.append({"type": "tool_use", "id": tool, "name": tool, "input": arguments})
    return {
        "type": "message",
        "role": "assistant",
        "content": content,
        "stop_reason": "tool_use" if tool else "end_turn",
    }


@pytest.mark.parametrize(
    ("page", "code"), [each for each in blocks("python", sdk=True) if each.values[0] != PYDANTIC_AI]
)
def test_sdk(page, code, monkeypatch, capsys):
    sdk = SDK.search(code)[1]
    provider, reply = (servers.OpenAI, openai_reply) if sdk == "openai" else (servers.Anthropic, anthropic_reply)
    replies = [
        reply("Starting.", "start_workflow", {"script": 'return (await ctx.agent("Oslo", "Name a sight.")).unwrap()'}),
        reply("Waiting.", "get_workflow", {"id": "workflow-1", "wait": 60}),
        reply("See the opera house."),
    ]
    monkeypatch.setattr("subflows.models.client.names.by_name", lambda name: FakeModel(lambda request: "Operahuset"))
    with provider(*(servers.Raw([json.dumps(each).encode()], "application/json") for each in replies)) as server:
        monkeypatch.setenv(f"{sdk.upper()}_BASE_URL", server.url)
        monkeypatch.setenv(f"{sdk.upper()}_API_KEY", "test-key")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        exec(code, {"__name__": "__main__"})
    assert "Operahuset" in json.dumps(server.requests[-1].body["messages"][-1])
    assert capsys.readouterr().out == "See the opera house.\n"


def run_with_pydantic_ai(number, monkeypatch, *replies):
    pytest.importorskip("pydantic_ai")
    codes = [each.values[1] for each in blocks("python", sdk=True) if each.values[0] == PYDANTIC_AI]
    assert len(codes) == 2
    with servers.Messages(*replies) as server:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "test-key")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        exec(codes[number], {"__name__": "__main__"})
    return server.requests


def test_a_pydantic_ai_agent_is_a_subagent_that_is_retried_followed_and_priced(monkeypatch, capsys):
    monkeypatch.setattr("subflows.models.client.retries.back_off", lambda tries, clock: 0)
    run_with_pydantic_ai(
        0,
        monkeypatch,
        servers.Fail(529, headers={"x-should-retry": "false"}),
        servers.Say(calls=[("stock", {"item": "kettle"})], usage=(100_000, 1000)),
        servers.Say("There are 12.", usage=(100_000, 1000)),
    )
    assert capsys.readouterr().out == 'stock {"item": "kettle"}\nThere are 12. $0.42\n'


def test_a_pydantic_ai_agent_is_the_primary_model(monkeypatch, capsys):
    monkeypatch.setattr("subflows.models.client.names.by_name", lambda name: FakeModel(lambda request: "Operahuset"))
    script = 'return (await ctx.agent("Oslo", "Name a sight.")).unwrap()'
    requests = run_with_pydantic_ai(
        1,
        monkeypatch,
        servers.Say(calls=[("start_workflow", {"script": script})]),
        servers.Say(calls=[("get_workflow", {"id": "workflow-1", "wait": 60})]),
        servers.Say("See the opera house."),
    )
    assert "Operahuset" in json.dumps(requests[-1].body["messages"][-1])
    assert capsys.readouterr().out == "See the opera house.\n"


@pytest.mark.parametrize(("page", "code"), blocks("python script"))
def test_script(page, code):
    assert subflows.run_sync(subflows.Script(code), model=FakeModel()) is not None


@pytest.mark.parametrize(("page", "code"), blocks("json"))
def test_json(page, code):
    server = json.loads(code)["mcpServers"]["subflows"]
    assert build_parser().parse_args(server["args"]).project


@pytest.mark.parametrize(("page", "code"), [each for each in blocks("text") if COMMAND.search(each.values[1])])
def test_synopsis(page, code):
    commands = build_parser()._subparsers._group_actions[0].choices
    for name, rest in COMMAND.findall(code):
        assert set(re.findall(r"--[a-z-]+", rest)) <= set(re.findall(r"--[a-z-]+", commands[name].format_help()))


@pytest.mark.parametrize(("page", "code"), blocks("sh"))
def test_shell(page, code, tmp_path):
    for folder in ("examples", "docs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for _, label, file in FENCE.findall(page.read_text()):
        if label == "python" and (name := re.match(r"# (\w+\.py)\n", file)):
            (tmp_path / name[1]).write_text(file)
    run_lines(code, tmp_path)


def test_the_tutorial_from_start_to_end(tmp_path):
    for _, label, code in FENCE.findall(TUTORIAL.read_text()):
        if label == "python":
            name = code.splitlines()[0].removeprefix("# ")
            (tmp_path / name).write_text(code)
            subprocess.run([sys.executable, "-B", name], cwd=tmp_path, check=True)
        elif label != "text":
            run_lines(code, tmp_path)


def test_the_commands_of_the_guide_to_tables_from_start_to_end(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    run_lines("".join(code for _, label, code in FENCE.findall(TABLES.read_text()) if label == "sh"), tmp_path)
    assert [(tmp_path / name).read_text().count("no message") for name in ("week-1.csv", "week-2.csv")] == [1, 0]


def run_lines(code, folder):
    for line in code.splitlines():
        if found := re.fullmatch(r'(?:echo "(.*)" \| )?subflows (.*)', line):
            command = [sys.executable, "-c", WITH_A_FAKE, *shlex.split(found[2], comments=True)]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, input=found[1] or "")
            expected = re.search(r"# exits (\d+)", line)
            assert done.returncode == (int(expected[1]) if expected else 0), done.stderr
        else:
            assert line in (ROOT / ".ci" / "run").read_text(), "nothing runs this line"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", FENCE.sub("", page.read_text())):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", FENCE.sub("", target.read_text()), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    manual = PAGES[0].read_text().partition("## Manual")[2]
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT).as_posix()})" not in manual] == []


def test_the_reference_is_what_the_docstrings_say():
    assert api.PAGE.read_text() == api.page(), "run python -m docs.api"


def test_the_reference_has_every_public_name():
    public = [*subflows.__all__, *(f"testing.{name}" for name in subflows.testing.__all__)]
    assert sorted(re.findall(r"^### `(.*)`", api.page(), re.MULTILINE)) == sorted(public)


def test_the_reference_explains_every_argument():
    entries = dict(re.findall(r"^#{3,4} `(.*?)`\n\n(.*?)(?=^#|\Z)", api.page(), re.MULTILINE | re.DOTALL))
    explained_elsewhere = {"run_sync": "run", "Session.start": "Session.run"}
    unexplained = []
    for name, text in entries.items():
        if found := re.match(r"`(?:await )?[\w.]+\((.*)\)`\n", text):
            prose = text[found.end() :] + entries.get(explained_elsewhere.get(name), "")
            arguments = re.findall(r"(?:^|, )\**(\w+)", found[1])
            unexplained += [f"{name}({each})" for each in arguments if not re.search(rf"`\**{each}\b", prose)]
    assert unexplained == ["Limits(values)", "ask_user(context)"]  # its fields are listed; a model reads this docstring


@pytest.mark.parametrize("page", sorted((ROOT / "docs" / "guides").iterdir()), ids=lambda page: page.name)
def test_a_guide_opens_with_an_example_that_is_run(page):
    opening = page.read_text().partition("\n## ")[0]
    assert {label for _, label, _ in FENCE.findall(opening)} - {"text"}


def test_the_command_lines_page_has_every_command_and_flag():
    text = (ROOT / "docs" / "reference" / "cli.md").read_text()
    commands = build_parser()._subparsers._group_actions[0].choices
    assert [name for name in commands if f"`{name}`" not in text] == []
    flags = {flag for command in commands.values() for flag in re.findall(r"--[a-z-]+", command.format_usage())}
    assert flags - set(re.findall(r"--[a-z-]+", text)) == set()
