"""Questions, timers and pauses, in memory."""

import datetime

import anyio
import pytest

import subflows
from subflows import Limits, UsageError
from subflows.session import dry_session
from tests.stage import statuses

pytestmark = pytest.mark.anyio


async def two_questions(ctx):
    results = await ctx.wait([ctx.ask("name", "Who?"), ctx.workflow("sub", lambda ctx: ctx.ask("n", "How many?", int))])
    return results[0].output, results[1].output.output


async def test_open_questions_never_mix_and_a_bad_answer_leaves_one_open(model):
    notes = []
    async with subflows.Session(model, notify=notes.append) as session:
        record = await session.wait(await session.start(two_questions), until="paused")
        assert {name: (q.text, q.schema) for name, q in record.questions.items()} == {
            "name": ("Who?", None),
            "sub/n": ("How many?", {"type": "integer"}),
        }
        for name, value, message in [("sub/n", "many", "still open"), ("name", 3, "text"), ("n", 3, "'name', 'sub/n'")]:
            with pytest.raises(UsageError, match=message):
                await session.answer(record.id, name, value)
        await session.answer(record.id, "sub/n", 3)
        assert list((await session.wait(record.id, until="paused")).questions) == ["name"]
        with pytest.raises(UsageError, match="unknown open question"):
            await session.answer(record.id, "sub/n", 4)
        await session.answer(record.id, "name", "me")
        assert (await session.wait(record.id, until="paused")).result == ("me", 3)
    assert [note.question for note in notes] == ["name", "sub/n", None]


async def test_a_run_is_paused_only_while_nothing_else_goes_on(session, model):
    async def flow(ctx):
        question = ctx.ask("q", "Go?")
        await ctx.agent("held", "x")
        for i in range(3):
            await ctx.workflow(f"sub-{i}", lambda ctx: ctx.agent("a", "x"))
        await question

    id = await session.start(flow)
    await anyio.wait_all_tasks_blocked()
    assert session.workflows[id].status == "running"
    model.release("held")
    assert (await session.wait(id, until="paused")).status == "paused"
    assert len(model.requests) == 4
    await session.cancel(id)
    assert (session.workflows[id].status, dict(session.workflows[id].questions)) == ("cancelled", {})


async def test_a_function_that_ends_cancels_its_own_questions_and_timers(session):
    async def flow(ctx):
        ctx.ask("q", "Go?")
        ctx.sleep("t", 1000)
        ctx.agent("a", "x")

    await session.run(flow)
    assert statuses(session.workflows["workflow-1"]) == {"q": "cancelled", "t": "cancelled", "a": "completed"}


@pytest.mark.fake_clock
async def test_a_timeout_leaves_paused_time_out(session):
    async def flow(ctx):
        await ctx.step("before", anyio.sleep, 6)
        await ctx.sleep("nap", 1000)
        await ctx.step("after", anyio.sleep, 6)

    began = anyio.current_time()
    with pytest.raises(subflows.LimitError, match="timed out"):
        await session.run(flow, limits=Limits(timeout=10))
    assert anyio.current_time() - began == pytest.approx(1010)


@pytest.mark.fake_clock
async def test_a_timer_races_a_question(session):
    async def flow(ctx):
        tomorrow = datetime.datetime.now(datetime.UTC) + datetime.timedelta(days=1)
        return (await ctx.wait([ctx.ask("q", "Go?"), ctx.sleep("t", until=tomorrow)], "first"))[0].name

    began = anyio.current_time()
    assert await session.run(flow) == "t"
    assert anyio.current_time() - began == pytest.approx(86400, abs=5)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda ctx: ctx.sleep("t"),
        lambda ctx: ctx.sleep("t", -1),
        lambda ctx: ctx.sleep("t", until="noon"),
        lambda ctx: ctx.ask("q", " "),
        lambda ctx: ctx.artifact("a", {"not": "text"}),
        lambda ctx: ctx.agent("a", "x", key=object()),
    ],
)
async def test_mistakes_raise_at_the_call(session, mistake):
    with pytest.raises(UsageError):
        await session.run(mistake)
    assert len(session.workflows["workflow-1"].jobs) == 0


async def test_a_dry_run_neither_waits_nor_runs_steps(session):
    def charge() -> int:
        pytest.fail("ran")

    async def flow(ctx):
        results = await ctx.wait(
            [ctx.ask("q", "?", bool), ctx.ask("r", "?"), ctx.sleep("t", 9999), ctx.step("s", charge)]
        )
        return [type(result.unwrap()) for result in results]

    async with dry_session(session) as dry:
        assert await dry.run(flow) == [bool, str, type(None), int]
