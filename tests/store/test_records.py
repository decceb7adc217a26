import random
import threading

import anyio
import pytest

import subflows
from subflows import Session, UsageError

pytestmark = pytest.mark.anyio

ODD = "a\0\udcff\n'; DROP TABLE runs; é"
LONG = random.Random(0).randbytes(3000).hex()


async def busy(ctx):
    name = ctx.deps if ctx.deps in (ODD, LONG) else "a"
    ctx.log(name)
    await ctx.wait([ctx.agent(name, name), ctx.agent("fail", "x"), ctx.workflow("sub", lambda ctx: ctx.step("s", int))])
    return {name: ctx.artifact(name, b"\xff"), "text": ctx.artifact("notes.md", "é")}


def fields(record):
    names = ("name", "path", "kind", "id", "status", "output", "error", "error_kind", "usage", "started_at", "ended_at")
    jobs = [[getattr(job, name) for name in names] for job in record.jobs.values()]
    return record.id, record.name, record.status, record.result, record.usage, dict(record.artifacts), jobs


@pytest.mark.parametrize("name", ["a", ODD, LONG], ids=["plain", "odd", "long"])
async def test_another_session_reads_the_same_record_events_and_artifacts(session, other, name):
    id = await session.start(busy, deps=name, tool_call_id="call-1")
    followed = [event async for event in other.events(id)]
    record = await session.wait(id)
    assert fields(await other.inspect(id)) == fields(await other.wait(id)) == fields(record)
    assert followed == [event async for event in session.events(id) if event.type != "text"]
    assert (await other.artifact(id, name), await other.artifact(id, "notes.md")) == (b"\xff", "é".encode())
    assert record.result["text"]["media_type"] == "text/markdown"


async def test_artifacts_work_without_a_store(model):
    async with Session(model) as session:
        await session.run(busy)
        assert await session.artifact("workflow-1", "a") == b"\xff"
        with pytest.raises(UsageError, match="unknown artifact"):
            await session.artifact("workflow-1", "b")


async def test_a_result_is_committed_before_the_workflow_sees_it(session, sql):
    async def flow(ctx):
        await ctx.agent("a", "x")
        return sql("SELECT path, status FROM {schema}jobs")

    assert await session.run(flow) == [("a", "completed")]


async def test_ids_count_up_per_store_and_runs_are_listed_newest_first(session, other):
    for each in (session, other, session):
        await each.wait(await each.start(busy if each is session else lambda ctx: ctx.agent("", "")))
    assert [(record.id, record.status) for record in await other.runs()] == [
        ("workflow-3", "completed"),
        ("workflow-2", "failed"),
        ("workflow-1", "completed"),
    ]
    assert [len(record.jobs) for record in await other.runs("completed", limit=1)] == [4]


@pytest.mark.parametrize(("mine", "theirs"), [("me", "you"), (None, "null"), ("", None)])
async def test_an_owner_sees_and_touches_only_its_own_runs(session, mine, theirs):
    async def flow(ctx):
        ctx.artifact("a", "x")
        await ctx.ask("q", "?")

    me, you = session.child(mine), session.child(theirs)
    id = await me.start(flow)
    await me.wait(id, until="paused")
    for attempt in (
        lambda: you.inspect(id),
        lambda: you.wait(id),
        lambda: you.cancel(id),
        lambda: you.answer(id, "q", "x"),
        lambda: you.resume(id, flow),
        lambda: you.start(flow, reuse=id),
        lambda: you.artifact(id, "a"),
        lambda: anext(you.events(id)),
    ):
        with pytest.raises(UsageError, match="unknown run"):
            await attempt()
    assert (await you.runs(), [record.status for record in await me.runs()]) == ([], ["paused"])


async def test_cancel_from_another_session_returns_once_the_jobs_have_stopped(session, other, model):
    id = await session.start(lambda ctx: ctx.agent("held", "x"))
    await model.called("held")
    await other.cancel(id)
    assert (model.interrupted, (await other.inspect(id)).status) == (["held"], "cancelled")


async def test_of_several_that_resume_at_once_one_drives(session, other, model):
    async def flow(ctx):
        await ctx.agent("held", "x")

    id, outcomes = await session.start(flow), []
    await session.cancel(id)

    async def resume(by):
        try:
            outcomes.append(await by.resume(id, flow))
        except UsageError as error:
            outcomes.append("already running" in str(error))

    async with anyio.create_task_group() as group:
        for by in (session, other, other):
            group.start_soon(resume, by)
    assert sorted(outcomes, key=str) == [True, True, id]


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
async def test_deps_are_never_stored_and_no_thread_or_lock_is_left(model, store):
    await subflows.run(busy, model=model, store=store, deps="s3cret")
    assert (b"s3cret" in store.read_bytes(), store.stat().st_mode & 0o777) == (False, 0o600)
    assert [path.name for path in store.parent.iterdir()] == ["runs.db"]
    assert [thread.name for thread in threading.enumerate() if thread.name.startswith("subflows")] == []
