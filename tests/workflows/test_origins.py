import json
from pathlib import Path

import pytest

import subflows
from subflows.testing import FakeModel

pytestmark = pytest.mark.anyio

FORMATS = Path(__file__).parent.parent / "store" / "formats"
SOURCE = "async def main(ctx, rows):\n    await ctx.wait([ctx.agent(row, row) for row in rows])\n    return 1\n"


async def read(ctx, rows):
    await ctx.wait([ctx.agent(row, row) for row in rows])


async def other(ctx, rows):
    await read(ctx, rows)


@pytest.fixture
def fake():
    return FakeModel()


@pytest.fixture(params=["memory", "stored"])
def store(request, tmp_path):
    return tmp_path / "runs.db" if request.param == "stored" else None


def paid(fake):
    prompts = "".join(request.prompt for request in fake.requests)
    fake.requests.clear()
    return prompts


async def test_latest_is_the_newest_run_of_the_same_function(fake, store):
    async with subflows.Session(fake, store=store) as session:
        await session.run(read, ["a"], reuse="latest", rerun=["a"])
        await session.run(read, ["b", "a"], reuse="latest")
        await session.run(other, ["a"], reuse="latest")
        await session.run(read, ["c", "b", "a"], reuse="latest")
        await session.child(owner="someone else").run(read, ["a"], reuse="latest")
    assert paid(fake) == "abaca"


async def test_a_saved_id_holds_when_its_function_changes(fake, tmp_path):
    for workflow in (read, other):
        await subflows.run(workflow, ["a"], model=fake, store=tmp_path / "db", saved={"rows": workflow}, reuse="latest")
    assert paid(fake) == "a"


async def test_files_of_one_name_are_told_apart_and_a_project_may_move(fake, tmp_path):
    async def run(project, file):
        store = tmp_path / project / "runs.db"
        await subflows.run(subflows.load(tmp_path / project / file), ["a"], model=fake, store=store, reuse="latest")
        return paid(fake)

    for folder in ("x", "y"):
        (tmp_path / "old" / folder).mkdir(parents=True)
        (tmp_path / "old" / folder / "flow.py").write_text(SOURCE)
    assert [await run("old", file) for file in ("x/flow.py", "y/flow.py", "y/../x/flow.py")] == ["a", "a", ""]
    (tmp_path / "old").rename(tmp_path / "new")
    assert await run("new", "x/flow.py") == ""


async def test_a_script_needs_a_name(fake, store):
    async with subflows.Session(fake, store=store) as session:
        with pytest.raises(subflows.UsageError, match="has none"):
            await session.run(subflows.Script(SOURCE), ["a"], reuse="latest")
        for _ in range(2):
            await session.run(subflows.Script(SOURCE, "rows"), ["a"], reuse="latest")
    assert paid(fake) == "a"


async def test_a_model_reuses_only_its_own_session(fake, store):
    async def start(session):
        arguments = {"name": "rows", "input": ["a"], "reuse": "latest"}
        await session.wait(json.loads(await subflows.Toolkit(session).call("start_workflow", arguments))["id"])
        return paid(fake)

    async with subflows.Session(fake, store=store, saved={"rows": read}) as root:
        one, two = root.child(owner="ann"), root.child(owner="ann")
        assert [await start(one), await start(one), await start(two)] == ["a", "", "a"]
