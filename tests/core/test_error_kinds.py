import anyio
import pytest

import subflows
from subflows.testing import FakeModel
from tests.graphs.shapes import node
from tests.stage import echo

pytestmark = pytest.mark.anyio


async def inner(ctx):
    return (await ctx.agent("fail", "Go.")).unwrap()


async def nested(ctx):
    return (await ctx.workflow("inner", inner)).unwrap()


async def in_a_task_group(ctx):
    async with anyio.create_task_group() as group:
        group.start_soon(inner, ctx)


async def through_a_tool(ctx):
    return (await ctx.tool("call", "inner")).unwrap()


SCRIPT = """
async def item(ctx, row):
    return (await ctx.agent("fail", row)).unwrap()

async def main(ctx):
    return [result.unwrap() async for _, result in ctx.map("rows", item, ["a"])]
"""
GRAPH = {"nodes": [node("each", "map", over="[1]", node=node("fail", max_turns=2))]}


@pytest.mark.parametrize(
    "workflow",
    [nested, in_a_task_group, through_a_tool, subflows.Script(SCRIPT), subflows.Graph(GRAPH)],
    ids=["nested", "group", "tool", "script", "graph"],
)
async def test_a_workflow_that_fails_on_unwrap_has_its_jobs_kind(workflow):
    async def main(ctx):
        return (await ctx.workflow("outer", workflow)).error_kind

    assert await subflows.run(main, model=FakeModel(echo), tools=[subflows.as_tool(inner)]) == "provider"


async def test_a_workflow_that_unwraps_a_cancelled_job_has_failed(session):
    async def cancels(ctx):
        handle = ctx.agent("a", "Go.")
        handle.cancel()
        (await handle).unwrap()

    async def main(ctx):
        return await ctx.workflow("inner", cancels)

    result = await session.run(main)
    assert (result.status, result.error_kind) == ("failed", "cancelled")
    with pytest.raises(subflows.JobError):
        await session.run(cancels)
