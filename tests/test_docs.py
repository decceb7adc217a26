"""Every code block in the manual is run. Its fence's label says how."""

import inspect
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
from subflows.cli.parser import build_parser
from subflows.testing import FakeModel
from tests.models import servers

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
TUTORIAL = ROOT / "docs" / "tutorial.md"
SDK = re.compile(r"^(?:import|from) (openai|anthropic)\b", re.MULTILINE)
FENCE = re.compile(r"^(`{3,})([^\n`]*)\n(.*?)^\1$", re.MULTILINE | re.DOTALL)

WITH_A_FAKE = """
import subflows.cli, subflows.models.names, subflows.testing
subflows.models.names.by_name = lambda name: subflows.testing.FakeModel()
raise SystemExit(subflows.cli.main())
"""


def blocks(label, sdk=False):
    return [
        pytest.param(page, found[3], id=f"{page.name}-{number}")
        for page in PAGES
        for number, found in enumerate(FENCE.finditer(page.read_text()))
        if found[2] == label and page != TUTORIAL and bool(SDK.search(found[3])) == sdk
    ]


def test_every_block_has_a_label_that_is_run_or_is_only_text():
    labels = {found[2] for page in PAGES for found in FENCE.finditer(page.read_text())}
    assert labels <= {"python", "python script", "sh", "json", "text"}


@pytest.mark.parametrize(("page", "code"), blocks("python"))
def test_python(page, code, tmp_path, monkeypatch):
    if page.name != "local-model.md":
        monkeypatch.setattr("subflows.models.names.by_name", lambda name: FakeModel())
    elif not find_spec("mistralrs"):
        pytest.skip("needs subflows[local]")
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


@pytest.mark.parametrize(("page", "code"), blocks("python", sdk=True))
def test_sdk(page, code, monkeypatch, capsys):
    sdk = SDK.search(code)[1]
    provider, reply = (servers.OpenAI, openai_reply) if sdk == "openai" else (servers.Anthropic, anthropic_reply)
    replies = [
        reply("Starting.", "start_workflow", {"script": 'return (await ctx.agent("Oslo", "Name a sight.")).unwrap()'}),
        reply("Waiting.", "get_workflow", {"id": "workflow-1", "wait": 60}),
        reply("See the opera house."),
    ]
    monkeypatch.setattr("subflows.models.names.by_name", lambda name: FakeModel(lambda request: "Operahuset"))
    with provider(*(servers.Raw([json.dumps(each).encode()], "application/json") for each in replies)) as server:
        monkeypatch.setenv(f"{sdk.upper()}_BASE_URL", server.url)
        monkeypatch.setenv(f"{sdk.upper()}_API_KEY", "test-key")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        exec(code, {"__name__": "__main__"})
    assert "Operahuset" in json.dumps(server.requests[-1].body["messages"][-1])
    assert capsys.readouterr().out == "See the opera house.\n"


@pytest.mark.parametrize(("page", "code"), blocks("python script"))
def test_script(page, code):
    assert subflows.run_sync(subflows.Script(code), model=FakeModel()) is not None


@pytest.mark.parametrize(("page", "code"), blocks("json"))
def test_json(page, code):
    assert json.loads(code)


@pytest.mark.parametrize(("page", "code"), blocks("sh"))
def test_shell(page, code, tmp_path):
    for folder in ("examples", "docs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    run_lines(code, tmp_path)


def test_the_tutorial_from_start_to_end(tmp_path):
    for _, label, code in FENCE.findall(TUTORIAL.read_text()):
        if label == "python":
            name = code.splitlines()[0].removeprefix("# ")
            (tmp_path / name).write_text(code)
            subprocess.run([sys.executable, "-B", name], cwd=tmp_path, check=True)
        elif label != "text":
            run_lines(code, tmp_path)


def run_lines(code, folder):
    for line in code.splitlines():
        if line.startswith("subflows "):
            command = [sys.executable, "-c", WITH_A_FAKE, *shlex.split(line, comments=True)[1:]]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, input="")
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


def test_the_reference_has_every_public_name_with_its_parameters():
    text = (ROOT / "docs" / "reference.md").read_text()
    rows = dict(re.findall(r"^\| \[`(\w+)`\]\(.*?\)(?:`\((.*?)\)`)? \|", text, re.MULTILINE))
    public = {name: getattr(module, name) for module in (subflows, subflows.testing) for name in module.__all__}
    assert rows.keys() == public.keys()
    for name, written in rows.items():
        if written and name != "Limits":
            parameters = [each for each in inspect.signature(public[name]).parameters if not each.startswith("_")]
            assert re.findall(r"(?:^|, )\**(\w+)", written) == parameters


def test_the_command_lines_page_has_every_command_and_flag():
    text = (ROOT / "docs" / "cli.md").read_text()
    commands = build_parser()._subparsers._group_actions[0].choices
    assert [name for name in commands if f"`{name}`" not in text] == []
    flags = {flag for command in commands.values() for flag in re.findall(r"--[a-z-]+", command.format_usage())}
    assert flags - set(re.findall(r"--[a-z-]+", text)) == set()
