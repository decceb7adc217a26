from collections import Counter

import anyio
import pytest

import subflows
from subflows import Limits
from subflows.testing import FakeModel, call

pytestmark = pytest.mark.anyio


async def fan(ctx, count):
    return await ctx.wait([ctx.agent(f"job-{i}", ctx.deps or "x") for i in range(count)])


async def held(ctx, count):
    await ctx.wait([ctx.agent(f"held-{i}", "x") for i in range(count)])


async def test_the_sessions_cap_covers_all_runs_and_a_run_cannot_widen_it(session, model):
    ids = [await session.start(held, 20, limits=Limits(max_concurrency=100)) for _ in range(2)]
    await anyio.wait_all_tasks_blocked()
    counts = [Counter(job.status for job in session.workflows[id].jobs.values()) for id in ids]
    assert (model.flying, counts) == (16, [{"running": 8, "queued": 12}] * 2)


@pytest.mark.parametrize("cap", [40, None])
async def test_a_root_session_sets_any_cap(model, cap):
    async with subflows.Session(model, limits=Limits(max_concurrency=cap)) as session:
        await session.start(held, 50)
        await anyio.wait_all_tasks_blocked()
        assert model.flying == (cap or 50)


async def test_a_run_a_subflow_and_a_child_session_can_each_narrow_it(session, model):
    async def outer(ctx):
        await ctx.workflow("sub", held, 9, limits=Limits(max_concurrency=2))

    await session.start(held, 9, limits=Limits(max_concurrency=1))
    await session.start(outer)
    child = session.child(limits=Limits(max_concurrency=4))
    await child.start(held, 9)
    await child.start(held, 9)
    await anyio.wait_all_tasks_blocked()
    assert model.flying == 1 + 2 + 4


async def test_runs_take_turns(model):
    async with subflows.Session(model, limits=Limits(max_concurrency=1)) as session:
        for id in [await session.start(fan, 5, deps=name) for name in "abc"]:
            await session.wait(id)
    order = [request.prompt for request in model.requests]
    assert all(set(order[i : i + 3]) == set("abc") for i in range(0, 15, 3))


@pytest.mark.parametrize("slots", [1, 16])
async def test_a_pipeline_finishes_its_first_item_before_it_starts_its_last(model, slots):
    async def item(ctx):
        for stage in ("draft", "review", "final"):
            await ctx.agent(stage, "x")

    async def pipeline(ctx):
        await ctx.wait([ctx.workflow(f"item-{i}", item) for i in range(400)])

    events = []
    await subflows.run(pipeline, model=model, limits=Limits(max_concurrency=slots), on_event=events.append)
    order = [(event.type, event.path) for event in events]
    assert order.index(("job.ended", "item-0")) < order.index(("job.started", f"item-{slots + 1}/draft"))
    assert order.index(("job.ended", "item-0")) < order.index(("job.started", "item-399/draft"))


async def test_no_slot_is_held_across_a_tool():
    other_done = anyio.Event()

    async def wait_for_other():
        await other_done.wait()

    async def flow(ctx):
        user = ctx.agent("user", "x", tools=["wait_for_other"])
        await ctx.agent("other", "x")
        other_done.set()
        return await user

    fake = FakeModel(lambda r: call("wait_for_other") if r.tools and len(r.messages) == 1 else "done")
    assert (await subflows.run(flow, model=fake, tools=[wait_for_other], limits=Limits(max_concurrency=1))).ok


@pytest.mark.fake_clock
async def test_200_child_sessions_share_16_slots_fairly_and_see_only_their_own_runs():
    served, flying, peak = [], 0, 0

    async def slow(request):
        nonlocal flying, peak
        served.append((anyio.current_time(), request.prompt))
        flying += 1
        peak = max(peak, flying)
        await anyio.sleep(1)
        flying -= 1
        return "x"

    async with subflows.Session(FakeModel(slow)) as root:
        children = [root.child(owner=f"user-{i}") for i in range(200)]
        greedy = [await children[0].start(fan, 5, deps="0") for _ in range(20)]
        ids = [await child.start(fan, 5, deps=str(i)) for i, child in enumerate(children)]
        for child, id in zip(children, ids, strict=True):
            await child.wait(id)
        assert [list(child.workflows) for child in children[1:]] == [[id] for id in ids[1:]]
        assert (list(children[0].workflows), list(root.workflows)) == ([*greedy, ids[0]], [])
        for foreign in (children[1].wait, children[1].cancel, root.wait):
            with pytest.raises(subflows.UsageError, match="unknown run"):
                await foreign(ids[2])
    assert peak == 16
    for second in range(60):
        counts = Counter(who for when, who in served if when <= served[0][0] + second)
        assert max(counts.values()) - min(counts[str(i)] for i in range(200)) <= 1
