"""`--encoding` reaches every file that a command reads, and `--allow-cuts` its agents."""

import json
import shlex
from pathlib import Path

import pytest

from subflows import load
from subflows.cli.parser import build_parser
from subflows.cli.sessions import build_session
from subflows.session import dry_session, parts_of

GRAPH = {"name": "£5", "nodes": [{"id": "a", "type": "agent", "config": {"prompt": "x"}}]}
READS = 'return (await ctx.tool("read", "read_file", {"path": "price.txt"})).unwrap()'
FILES = {
    "price.txt": "£5",
    "echo.py": "async def main(ctx, input):\n    return input",
    "says.py": "async def main(ctx):\n    return '£5'",
    "says.script": "return '£5'",
    "reads.script": READS,
    "graph.json": json.dumps(GRAPH, ensure_ascii=False),
    ".subflows/workflows/kept.script": "return '£5'",
    ".subflows/agents/cashier.md": "£5",
}


@pytest.fixture(autouse=True)
def _project(cli):
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text, "cp1252")


@pytest.mark.parametrize(
    "line",
    [
        "run echo.py --input-file price.txt",
        "run says.py",
        "run says.script",
        "run reads.script",
        "run kept",
        "convert graph.json",
    ],
)
def test_the_refusal_gives_the_flag_that_reads_the_file(cli, line):
    refused = cli(line)
    assert refused.returncode
    assert "--encoding cp1252" in refused.stderr
    assert "£5" in cli(f"{line} --encoding cp1252").stdout


def test_profiles_dry_runs_and_load_get_the_encoding():
    session = build_session(build_parser().parse_args(shlex.split("run x --encoding windows-1252 --store none")))
    assert parts_of(session).registry.settings["cashier"].system == "£5"
    assert parts_of(dry_session(session)).encoding == "cp1252"
    assert load("graph.json", encoding="cp1252").name == "£5"


def test_an_unknown_encoding_is_wrong_use(cli):
    done = cli("run says.py --encoding western")
    assert (done.returncode, "no text encoding 'western'" in done.stderr) == (2, True)


def test_a_resume_repeats_both_flags(cli):
    Path("fails.script").write_text("1 / 0")
    hint = cli("run fails.script --allow-cuts --encoding cp1252").stderr.rpartition("Resume with:")[2]
    assert hint.strip().endswith("--encoding cp1252 --allow-cuts")


@pytest.mark.parametrize("flags", [[], ["--allow-cuts"]])
def test_allow_cuts_reaches_every_agent(flags):
    args = build_parser().parse_args(["run", "x", "--encoding", "cp1252", "--store", "none", *flags])
    registry = parts_of(build_session(args)).registry
    assert [each.allow_cuts for each in (registry.default, registry.settings["cashier"])] == [bool(flags)] * 2
