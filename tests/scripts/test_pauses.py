"""A script or a graph pauses its run only while it waits for jobs. A script's process needs the real clock."""

import anyio
import pytest

import subflows
from subflows import Graph, Limits, Script
from tests.graphs.shapes import node

pytestmark = pytest.mark.anyio

OPENERS = ['ctx.ask("open", "Well?")', 'ctx.sleep("timer", 10**6)']
WORK = {
    "sleep": "await asyncio.sleep(1000)",
    "endless sleep": 'await asyncio.sleep(float("inf"))',
    "loop": "while True: pass",
    "event": "await asyncio.Event().wait()",
    "subflow": 'async def inner(ctx): await asyncio.sleep(1000)\nawait ctx.workflow("inner", inner)',
}
WAITS = {
    "handle": "await opened",
    "all": "await ctx.wait([opened])",
    "first": 'await ctx.wait([opened], "first")',
    "as_completed": "async for _ in ctx.as_completed([opened]): pass",
    "wait_for": "await asyncio.wait_for(opened, 1000)",
    "gather": "await asyncio.gather(opened)",
    "subflow": 'async def inner(ctx): await opened\nawait ctx.workflow("inner", inner)',
    "lock": """
lock = asyncio.Lock()
async def inner(ctx):
    async with lock:
        await opened
await ctx.wait([ctx.workflow(name, inner) for name in "ab"])""",
}


async def first_stop(session, workflow, **limits):
    return await session.wait(await session.start(workflow, limits=Limits(**limits)), until="paused")


@pytest.mark.parametrize("work", WORK.values(), ids=list(WORK))
async def test_a_script_that_works_beside_an_open_wait_times_out(session, work):
    script = Script("\n".join(["import asyncio", *OPENERS, work]))
    record = await first_stop(session, script, timeout=0.5)
    assert (record.status, record.error_kind) == ("failed", "timeout")


@pytest.mark.parametrize("opener", OPENERS)
@pytest.mark.parametrize("wait", WAITS.values(), ids=list(WAITS))
async def test_the_pause_begins_when_the_script_waits(session, opener, wait):
    source = f'import asyncio\nopened = {opener}\nawait asyncio.sleep(0.02)\nctx.artifact("worked", "")\n{wait}'
    record = await first_stop(session, Script(source))
    assert (record.status, list(record.artifacts)) == ("paused", ["worked"])


async def test_a_script_that_gives_up_waiting_is_working_again(session):
    source = """
import asyncio
try:
    await asyncio.wait_for(ctx.ask("open", "Well?"), 0.01)
except TimeoutError:
    await asyncio.sleep(1000)
"""
    with pytest.raises(subflows.LimitError, match="timed out"):
        await session.run(Script(source), limits=Limits(timeout=0.5))


WORKING_NODES = {
    "function": node("work", "function", name="work"),
    "workflow": node("work", "workflow", name="saved"),
    "script": node("work", "script", source="import asyncio\nawait asyncio.sleep(1000)"),
    "map": node("work", "map", over="[1]", node=node("item", "workflow", name="saved")),
}


@pytest.mark.parametrize("working", WORKING_NODES.values(), ids=list(WORKING_NODES))
async def test_a_graph_with_a_working_node_times_out(model, working):
    async def work():
        await anyio.sleep_forever()

    async def saved(ctx):
        await work()

    nodes = [node("question", "ask", prompt="Well?"), node("timer", "sleep", seconds=10**6), working]
    async with subflows.Session(model, saved={"saved": saved}) as session:
        record = await first_stop(session, Graph({"nodes": nodes}, functions={"work": work}), timeout=0.5)
    assert (record.status, record.error_kind) == ("failed", "timeout")
