"""A run is paused only while every workflow in it waits for jobs, and no job is working."""

import anyio
import pytest

import subflows
from subflows import LimitError, Limits

pytestmark = [pytest.mark.anyio, pytest.mark.fake_clock]

OPENERS = {"question": lambda ctx: ctx.ask("open", "Well?"), "timer": lambda ctx: ctx.sleep("open", 10**6)}


async def first_of(ctx, handle):
    return await ctx.wait([handle], "first")


async def next_of(ctx, handle):
    return await anext(ctx.as_completed([handle]))


async def in_a_task(ctx, handle):
    async with anyio.create_task_group() as group:
        group.start_soon(ctx.wait, handle)


async def in_a_subflow(ctx, handle):
    async def wait(ctx):
        await handle

    await ctx.workflow("sub", wait)


WAYS = [lambda ctx, handle: handle, lambda ctx, handle: ctx.wait(handle), first_of, next_of, in_a_task, in_a_subflow]


@pytest.mark.parametrize("opener", OPENERS.values(), ids=list(OPENERS))
@pytest.mark.parametrize("nested", [False, True])
async def test_a_function_that_works_beside_an_open_wait_still_times_out(model, opener, nested):
    async def works(ctx):
        opener(ctx)
        await anyio.sleep(100)

    async def outer(ctx):
        await ctx.workflow("sub", works)

    events, began = [], anyio.current_time()
    with pytest.raises(LimitError, match="timed out after 5 s"):
        await subflows.run(outer if nested else works, model=model, limits=Limits(timeout=5), on_event=events.append)
    assert anyio.current_time() - began == pytest.approx(5)
    assert "run.paused" not in [event.type for event in events]


@pytest.mark.parametrize("way", WAYS)
async def test_the_pause_begins_when_the_function_waits_and_stops_the_clock(session, way):
    async def flow(ctx):
        question = ctx.ask("open", "Well?")
        await anyio.sleep(3)
        await way(ctx, question)
        return question.result.output

    began = anyio.current_time()
    id = await session.start(flow, limits=Limits(timeout=5))
    assert (await session.wait(id, until="paused")).status == "paused"
    assert anyio.current_time() - began == pytest.approx(3)
    await anyio.sleep(100)
    await session.answer(id, "open", "yes")
    assert (await session.wait(id)).result == "yes"


async def test_a_function_that_gives_up_waiting_is_working_again(session):
    async def flow(ctx):
        with anyio.move_on_after(50):
            await ctx.ask("open", "Well?")
        await anyio.sleep(100)

    began = anyio.current_time()
    record = await session.wait(await session.start(flow, limits=Limits(timeout=5)))
    assert (record.error_kind, anyio.current_time() - began) == ("timeout", pytest.approx(55))


async def test_an_agents_approval_does_not_pause_a_function_that_works():
    @subflows.tool(approval=True)
    def launch() -> str:
        """Launch."""
        return "done"

    async def flow(ctx):
        ctx.agent("a", "Go.", tools=["launch"])
        await anyio.sleep(100)

    model = subflows.testing.FakeModel(lambda request: subflows.testing.call("launch"))
    with pytest.raises(LimitError, match="timed out"):
        await subflows.run(flow, model=model, tools=[launch], limits=Limits(timeout=5))


async def test_code_outside_the_run_that_awaits_a_handle_does_not_pause_it(session):
    handles = []

    async def flow(ctx):
        handles.append(ctx.ask("open", "Well?"))
        await anyio.sleep(100)

    id = await session.start(flow, limits=Limits(timeout=5))
    await anyio.wait_all_tasks_blocked()
    assert (await handles[0]).error == "cancelled because its workflow timed out"
    assert (await session.wait(id)).error_kind == "timeout"
