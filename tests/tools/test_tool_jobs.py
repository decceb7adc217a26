import contextlib
import sqlite3
import sys
from typing import Annotated

import anyio
import pydantic
import pytest

import subflows
from subflows import Graph, Limits, Script, Session, UsageError, command
from subflows.testing import FakeModel, call
from subflows.tools.functions import Tool
from tests.tools.checkouts import player, write

pytestmark = pytest.mark.anyio


def python(name, source, **options):
    return command(name, [sys.executable, "-S", "-c", source], **options)


async def result_of(tool, arguments=None, **options):
    async def main(ctx):
        return await ctx.tool("job", tool, arguments)

    return await subflows.run(main, model=FakeModel(), tools=[tool], **options)


class Part(pydantic.BaseModel):
    name: str


async def test_a_resume_serves_a_tools_value_and_reuse_runs_it_again(tmp_path):
    calls = []

    def find(name: str) -> list[Part]:
        calls.append(name)
        return [Part(name=name)]

    async def main(ctx):
        found, tests = await ctx.wait([ctx.tool("find", "find", {"name": "bolt"}), ctx.tool("tests", "tests")])
        await ctx.ask("go", "Go on?")
        return found.output[0].name, tests.output["exit_code"]

    options = {"tools": [find, python("tests", "raise SystemExit(3)")], "store": tmp_path / "runs.db"}
    async with Session(FakeModel(), **options) as session:
        await session.wait(id := await session.start(main), "paused")
    async with Session(FakeModel(), **options) as session:
        await session.answer(id, "go", "yes")
        record = await session.wait(await session.resume(id, main))
        assert (record.result, record.jobs["tests"].reused, calls) == (("bolt", 3), True, ["bolt"])
        await session.wait(await session.start(main, reuse=id), "paused")
    assert calls == ["bolt", "bolt"]


async def test_the_file_tools_give_whole_values(tmp_path):
    write(tmp_path, {f"{i:03}.txt": "hit\n" * 9000 * (i == 0) for i in range(250)})
    listing, reading, searching = subflows.file_tools(tmp_path)
    assert len((await result_of(listing)).output) == 250
    assert (await result_of(reading, {"path": "000.txt"})).output == "hit\n" * 9000
    assert (await result_of(reading, {"path": "001.txt"})).output == ""
    assert len((await result_of(searching, {"pattern": "hit"})).output) == 9000
    assert "there is no" in (await result_of(reading, {"path": "none"})).error


@pytest.mark.parametrize("answer", [True, False])
async def test_an_approval_holds_in_a_script(answer):
    calls = []
    pay = subflows.tool(lambda: calls.append(1), approval=True)
    pay.__name__ = "pay"
    async with Session(FakeModel(), tools=[pay]) as session:
        id = await session.start(Script('return (await ctx.tool("t", "pay")).ok'))
        assert (list((await session.wait(id, "paused")).questions), calls) == (["t/approve-1"], [])
        await session.answer(id, "t/approve-1", answer)
        assert ((await session.wait(id)).result, len(calls)) == (answer, answer)


@pytest.mark.parametrize(
    ("tool", "arguments", "why"),
    [("rm", {}, "unknown tool"), ("read_file", {"file": "a"}, "It takes: path"), ("read_file", ["a"], "are a dict")],
)
async def test_a_mistake_in_the_call_raises(tmp_path, tool, arguments, why):
    script = Script(f"ctx.tool('t', {tool!r}, {arguments!r})")
    with pytest.raises(UsageError, match=why):
        await subflows.run(script, model=FakeModel(), tools=subflows.file_tools(tmp_path))


async def test_a_scripts_tool_jobs_are_not_agents_and_their_values_count_as_its_memory(tmp_path):
    write(tmp_path, {"a": "x", "large": "x" * 5_000_000})
    script = Script("for i in range(100):\n    await ctx.tool(str(i), 'read_file', {'path': input})\nreturn i")
    options = {"model": FakeModel(), "tools": subflows.file_tools(tmp_path)}
    assert await subflows.run(script, "a", **options) == 99
    with pytest.raises(subflows.SubflowsError, match="max_script_memory"):
        await subflows.run(script, "large", limits=Limits(max_script_memory=60_000_000), **options)


async def test_a_graph_has_a_node_for_it(tmp_path):
    write(tmp_path, {"a.txt": "text"})
    node = {"id": "read", "type": "tool", "config": {"name": "read_file", "arguments": {"path": "{{ input }}.txt"}}}
    graph = Graph({"nodes": [node, {"id": "end", "type": "end", "config": {"output": "{{ read }}"}}]} | EDGE)
    assert await subflows.run(graph, "a", model=FakeModel(), tools=subflows.file_tools(tmp_path)) == "text"
    with pytest.raises(subflows.GraphError, match="read_file"):
        await subflows.run(graph, "a", model=FakeModel())


EDGE = {"edges": [{"from": "read", "to": "end"}]}


async def test_concurrency_bounds_the_calls_at_once():
    running, most = set(), 0

    async def work(i: int):
        nonlocal most
        running.add(i)
        await anyio.wait_all_tasks_blocked() if len(running) == 1 and not most else None
        most = max(most, len(running))
        await anyio.lowlevel.checkpoint()
        running.remove(i)

    async def main(ctx):
        return await ctx.wait([ctx.tool(str(i), "work", {"i": i}) for i in range(10)])

    results = await subflows.run(main, model=FakeModel(), tools=[subflows.tool(work, concurrency=3)])
    assert (all(result.ok for result in results), 1 < most <= 3) == (True, True)


# What a model sees of a tool


def rows():
    with contextlib.closing(sqlite3.connect(":memory:")) as connection:
        connection.row_factory = sqlite3.Row
        return connection.execute("select 'bolts' as item").fetchall()


async def lines():
    yield "disk full"


def numbers():
    yield from range(2)


def opaque():
    return {"client": object()}


@pytest.mark.parametrize(
    ("tool", "shown"),
    [(rows, '[{"item":"bolts"}]'), (lines, '["disk full"]'), (numbers, "[0,1]"), (opaque, "neither text nor data")],
)
async def test_a_model_sees_data_and_never_a_repr(tool, shown):
    async def main(ctx):
        return (await ctx.agent("job", "go", tools=[tool])).unwrap()

    assert shown in await subflows.run(main, model=player({"go": [call(tool.__name__)]}), tools=[tool])


def test_the_whole_docstring_and_annotated_text_reach_the_model():
    def refund(amount: Annotated[int, "In cents."], note: Annotated[str, "Shown to the buyer."] | None = None):
        """Refund an order.

        Args:
            amount: At most the order's total.

        Note:
            Never call this twice.
        """

    function = Tool(refund).definition["function"]
    amount, note = (each["description"] for each in function["parameters"]["properties"].values())
    assert (amount, note) == ("In cents. At most the order's total.", "Shown to the buyer.")
    assert "Never call this twice." in function["description"]
