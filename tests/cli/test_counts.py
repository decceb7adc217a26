"""A map is counted by its items, and a failure once, wherever a count is read."""

import json

import pytest

import subflows
from subflows.core.records import run_of
from subflows.testing import FakeModel
from subflows.toolkit.reports import run_report
from tests.cli.command import write


def reply(request):
    if request.prompt.startswith("bad"):
        raise RuntimeError("overloaded")
    return "ok"


async def unwraps(ctx, text):
    return (await ctx.agent("label", text)).unwrap()


async def handles(ctx, text):
    return (await ctx.agent("label", text)).output


async def raises_its_own(ctx, text):
    if not (await ctx.agent("label", text)).ok:
        raise ValueError("no label")


def mapping(workflow, rows=("good", "bad/1", "bad/2")):
    async def main(ctx, _=None):
        async for _ in ctx.map("rows", workflow, rows, key=str):
            pass

    return main


async def subflows_side_by_side(ctx):
    await ctx.wait([ctx.workflow(each.__name__, each, "bad") for each in (unwraps, handles, raises_its_own)])


async def of_unknown_length(ctx):
    await mapping(unwraps, iter(["good", "bad"]))(ctx)


def graph(**node):
    inner = {"id": "label", "type": "agent", "config": {"prompt": "{{ item }}"}, "failure": "continue", **node}
    config = {"over": "['good', 'bad 1', 'bad 2']", "node": inner}
    return subflows.Graph({"nodes": [{"id": "rows", "type": "map", "config": config}]})


OVERLOADED = "RuntimeError: overloaded"
INSIDE = "failures inside items that went on"
CASES = {
    "unwrapped": (mapping(unwraps), "3 of 3 items, 2 failed", {OVERLOADED: 2}),
    "handled": (mapping(handles), f"3 of 3 items, 2 {INSIDE}", {OVERLOADED: 2}),
    "raised anew": (mapping(raises_its_own), "3 of 3 items, 2 failed", {"ValueError: no label": 2}),
    "nested": (mapping(mapping(unwraps)), f"3 of 3 items, 6 {INSIDE}", {OVERLOADED: 6}),
    "no map": (subflows_side_by_side, "1 completed, 3 failed", {OVERLOADED: 3}),
    "no length": (of_unknown_length, "2 items, 1 failed", {OVERLOADED: 1}),
    "a graph's, with retries": (
        graph(retry={"max_attempts": 2}),
        "3 of 3 items, 2 failed | other jobs: 1 completed",
        {OVERLOADED: 2},
    ),
}


@pytest.mark.anyio
@pytest.mark.parametrize(("workflow", "text", "errors"), CASES.values(), ids=CASES)
async def test_a_failure_counts_once_in_memory_and_in_the_store(tmp_path, workflow, text, errors):
    told, store = [], tmp_path / "runs.db"
    async with subflows.Session(FakeModel(reply), store=store, notify=told.append) as session:
        live = await session.wait(await session.start(workflow))
        assert not run_of(live).job_table.counter._inside, "nothing is kept of jobs that have ended"
    async with subflows.Session(FakeModel(reply), store=store) as session:
        stored = await session.wait(live.id)
    for record in (live, stored):
        counts = run_of(record).counts
        assert (counts.text(), counts.errors.commonest()) == (text, errors)
        assert run_report(record, 0, 0)["failed_count"] == sum(errors.values())
    assert ("1 completed, 3 failed" if "item" not in text else text.partition(" |")[0]) in told[0].text


FLOW = """
def label(n):
    if n % 50 == 1:
        raise RuntimeError("overloaded")

async def one(ctx, n):
    (await ctx.step("label", label, n)).unwrap()

async def main(ctx):
    async for _ in ctx.map("rows", one, range(120), key=str):
        pass
    await ctx.step("sum", label, 0)
    return list(range(120))
"""


def test_the_commands_fold_a_map_and_lead_down_to_what_failed(cli, tmp_path):
    write(tmp_path, FLOW)
    counted = "120 of 120 items, 3 failed"
    said = cli("run flow.py").stderr
    assert f"completed | {counted} | other jobs: 1 completed |" in said
    assert f"3 items failed:\n  3 x {OVERLOADED}\n" in said
    assert "118/121, 3 failed" in cli("runs").stdout
    assert f"rows/  {counted} | {OVERLOADED}\n" in cli("watch 1").stdout
    for _ in range(2):  # a resume serves most jobs, and their rows are then only references
        shown = [" ".join(line.split()) for line in cli("show 1").stdout.splitlines()]
        assert shown[3] == f"rows map failed $0.0000 {counted}"
        assert shown[4].startswith("sum step completed")
        assert shown[5:10] == ["", "errors in rows:", f"3 x {OVERLOADED}", "", "result:"]
        assert shown[50:] == ["... and 507 more characters, which --json has"]
        cli("resume 1 flow.py")
    failed = [f"rows/{n}/label" for n in (1, 51, 101)]
    assert [line.split()[0] for line in cli("show 1 --failed").stdout.splitlines()[3:]] == failed
    assert [job["path"] for job in json.loads(cli("show 1 rows/1 --failed --json").stdout)["jobs"]] == failed[:1]
    assert [json.loads(line)["path"] for line in cli("export 1 --failed").stdout.splitlines()] == failed
    assert json.loads(cli("export 1 'rows/?' --failed").stdout)["path"] == "rows/1"
    assert "Those are the first 100" in cli("show 1 rows").stderr
    assert "rows/51/label" in cli("show 1 rows/51").stdout.splitlines()[-1]
    assert "Did you mean 'rows'" in cli("show 1 rowz --failed").stderr
    assert len(json.loads(cli("show 1 --json").stdout)["jobs"]) == 241
