"""Where the store meets closing, callbacks, budgets and other sessions."""

import asyncio
import decimal

import anyio
import anyio.lowlevel
import pytest

import subflows
from subflows import Limits, Profile, Session, StoreError
from subflows.testing import FakeModel, reply

pytestmark = pytest.mark.anyio


@pytest.fixture
def store(file):
    return file


@pytest.fixture(autouse=True)
def nothing_is_logged_as_an_error(caplog):
    yield
    assert [record.getMessage() for record in caplog.get_records("call") if record.levelname == "ERROR"] == []


async def test_wait_and_events_follow_a_run_that_another_session_has_resumed(session, other):
    async def workflow(ctx):
        return 1 / ctx.deps

    id = await session.start(workflow, deps=0)
    assert (await session.wait(id)).status == "failed"
    assert await session.wait(id) == session.workflows[id]
    await other.resume(id, workflow, deps=1)
    assert (await session.wait(id)).result == 1
    assert [event.type async for event in session.events(id)] == ["run.started", "run.ended"] * 2


@pytest.mark.parametrize("how", ["await", "first", "each"])
async def test_a_subflow_that_waits_on_its_parents_question_pauses_the_run(session, how):
    async def workflow(ctx):
        question = ctx.ask("go", "Go?")

        async def subflow(ctx):
            ctx.agent("own", "ends while the subflow waits")
            if how == "each":
                return [result.output async for result in ctx.as_completed(question)][0]  # noqa: RUF015
            return (await question if how == "await" else (await ctx.wait(question, "first"))[0]).output

        return (await ctx.workflow("sub", subflow)).unwrap()

    id = await session.start(workflow)
    assert (await session.wait(id, until="paused")).status == "paused"
    await session.answer(id, "go", "yes")
    assert (await session.wait(id, until="paused")).result == "yes"


async def test_a_run_may_close_its_root_session(model, store, other):
    async def workflow(ctx):
        await session.aclose()

    async with Session(model, store=store) as session:
        record = await session.wait(await session.start(workflow))
    assert record.status == (await other.inspect(record.id)).status == "cancelled"


async def test_both_callbacks_may_close_their_session(session):
    closed = [anyio.Event(), anyio.Event()]
    unset = iter(closed)

    async def close(item):
        if getattr(item, "type", "run.ended") == "run.ended":
            await child.aclose()
            next(unset).set()

    async def workflow(ctx):
        return 1

    child = session.child(notify=close, on_event=close)
    id = await child.start(workflow)
    await closed[1].wait()
    assert child.workflows[id].status == "completed"


async def test_suppressing_covers_a_run_whose_ending_is_being_committed(model, store):
    notes, returned = [], anyio.Event()

    async def workflow(ctx):
        returned.set()

    async with Session(model, store=store, notify=notes.append) as session:
        await session.start(workflow)
        await returned.wait()
        await session.cancel_all(suppress_notification=True)
    assert notes == []


async def test_no_value_hangs_a_commit(store):
    async def huge(ctx):
        return 10**5000

    async def workflow(ctx):
        await ctx.agent("a", "x")

    async with Session(FakeModel(lambda request: reply("x", cost=decimal.Decimal(1))), store=store) as session:
        with pytest.raises(StoreError, match=r"can't be stored.*Decimal"):
            await session.run(workflow)
        with pytest.raises(subflows.UsageError, match="result can't be stored"):
            await session.run(huge)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_first_start_that_is_cancelled_leaves_no_run_running(session, other):
    async def workflow(ctx):
        return 1

    starting = asyncio.create_task(session.start(workflow))
    await asyncio.sleep(0)
    starting.cancel()
    await asyncio.wait([starting])
    assert (await other.wait("workflow-1")).status == "interrupted"


async def test_a_replaced_artifact_can_still_be_attached(session, model):
    async def workflow(ctx):
        first = ctx.artifact("draft.txt", "one")
        ctx.artifact("draft.txt", "two")
        await ctx.agent("commit", "x")
        (await ctx.agent("read", "x", attachments=[first])).unwrap()

    record = await session.wait(await session.start(workflow))
    assert (record.error, list((await session.inspect(record.id)).artifacts)) == (None, ["draft.txt"])
    assert "one" in str(model.requests[-1].messages)
    assert await session.artifact(record.id, "draft.txt") == b"two"


async def test_a_runner_shows_its_cost_once_before_it_fans_out_under_a_cost_budget(model, store):
    flying, together = [], anyio.Event()

    async def runner(request):
        flying.append(request.name)
        if len(flying) == 3:
            together.set()
        await (anyio.lowlevel.checkpoint() if len(flying) == 1 else together.wait())
        return reply("done", cost=0.3)

    async def workflow(ctx):
        await ctx.wait([ctx.agent(f"a{i}", "x", profile="mine") for i in range(20)])
        return ctx.usage.cost

    async with Session(model, profiles=[Profile("mine", runner=runner)], store=store) as session:
        assert await session.run(workflow, limits=Limits(cost_budget=1)) == pytest.approx(0.9)


@pytest.mark.parametrize("stored", [False, True])
async def test_reuse_passes_through_a_run_that_failed_before_its_jobs(model, store, stored):
    async def workflow(ctx):
        return (await ctx.agent("a", ctx.deps["prompt"])).output

    async with Session(model, store=store if stored else None) as session:
        first = await session.wait(await session.start(workflow, deps={"prompt": "x"}))
        broken = await session.wait(await session.start(workflow, deps={}, reuse=first.id))
        assert await session.run(workflow, deps={"prompt": "x"}, reuse=broken.id) == first.result
    assert (broken.status, model.paths) == ("failed", ["a"])


async def test_a_conversation_that_another_session_finished_can_be_continued(store, other):
    async def first(ctx):
        return (await ctx.agent("a", "x")).unwrap()

    async def second(ctx, id):
        return (await ctx.agent("b", "y", resume=id)).unwrap()

    broken = FakeModel(lambda request: 1 / 0 if request.name == "a" else request.messages[1]["content"])
    async with Session(broken, store=store) as session:
        record = await session.wait(await session.start(first))
        await other.wait(await other.resume(record.id, first))
        assert await session.run(second, record.agents["a"].id) == "re: x"


@pytest.mark.parametrize(("finish", "requests"), [("stop", 1), ("length", 2)])
async def test_a_whole_answer_that_came_with_a_cancel_is_not_paid_for_again(store, finish, requests):
    def answer(request):
        if len(fake.requests) > 1:
            return "7"
        handles[0].cancel()
        return subflows.Reply("7", finish=finish)

    async def flow(ctx):
        handles.append(ctx.agent("a", "x", int))
        return (await handles[-1]).unwrap()

    handles, fake = [], FakeModel(answer)
    async with subflows.Session(fake, store=store) as session:
        first = await session.wait(await session.start(flow))
        assert first.agents[0].status == "cancelled"
        assert ((await session.wait(await session.resume(first.id, flow))).result, len(fake.requests)) == (7, requests)
