import contextvars
import gc
import subprocess
import sys
import weakref

import anyio
import pytest

import subflows
from subflows import Limits, UsageError
from subflows.testing import FakeModel

pytestmark = pytest.mark.anyio


async def one(ctx, name=None):
    return (await ctx.agent(name or "a", "x")).unwrap()


async def test_start_returns_an_id_before_the_first_line_and_copies_the_context(session):
    variable, seen = contextvars.ContextVar("variable"), []

    async def flow(ctx):
        seen.append(variable.get())

    variable.set("at start")
    id = await session.start(flow)
    variable.set("later")
    assert (id, seen, session.workflows[id].status) == ("workflow-1", [], "running")
    await session.wait(id)
    assert (seen, await session.child().start(flow)) == (["at start"], "workflow-2")


async def test_a_background_run_outlives_the_task_that_started_it(session, model):
    async with anyio.create_task_group() as group:
        group.start_soon(session.start, one, "held")
        await model.called("held")
        group.cancel_scope.cancel()
    model.release("held")
    assert (await session.wait("workflow-1")).result == "re: x"


async def test_wait_never_raises_for_a_failed_run(session):
    record = await session.wait(await session.start(one, "fail"))
    assert (record.status, record.result) == ("failed", None)
    assert "the model broke" in record.error


async def test_records_are_live_and_found_by_path_or_index():
    async def flow(ctx):
        await ctx.step("step", dict)
        await ctx.agent("typed", "x", dict[str, list[int]])
        await ctx.workflow("sub", one)

    async with subflows.Session(FakeModel(lambda r: '{ "é": [1, 2] }')) as session:
        record = session.workflows[await session.start(flow)]
        agents = record.agents
        await session.wait(record.id)
    assert (list(agents), list(record.jobs)) == (["typed", "sub/a"], ["step", "typed", "sub", "sub/a"])
    assert (agents[0].output, agents[1], agents[-1].name) == ('{"é":[1,2]}', agents["sub/a"], "a")
    assert [job.kind for job in record.jobs.values()] == ["step", "agent", "workflow", "agent"]
    assert ("step" in agents, agents.get(2), record.jobs["step"].output) == (False, None, "{}")
    assert record.started_at <= agents[0].created_at <= agents[0].started_at <= agents[0].ended_at <= record.ended_at


async def test_nothing_reached_through_a_record_changes_the_run(session):
    async def flow(ctx):
        await one(ctx)
        return {"list": [1]}

    record = await session.wait(await session.start(flow))
    record.result["list"].append(2)
    assert record.result == {"list": [1]}
    for target in (record, record.agents[0], record.usage):
        with pytest.raises((AttributeError, TypeError)):
            target.status = "failed"
    for mapping in (session.workflows, record.agents):
        with pytest.raises(TypeError):
            mapping["a"] = None


async def test_the_last_1000_ended_runs_are_kept_and_the_rest_freed(session):
    class Value:
        pass

    async def flow(ctx):
        return Value()

    live = await session.start(one, "held")
    first = weakref.ref(await session.run(flow))
    for _ in range(1000):
        await session.run(flow)
    gc.collect()
    assert (len(session.workflows), live in session.workflows, first()) == (1001, True, None)


async def test_notify_is_called_once_for_background_runs_that_complete_or_fail(model):
    async def mixed(ctx):
        await ctx.wait([ctx.agent("a", "x"), ctx.agent("fail", "x")])
        return "z" * 10_000

    def notify(note):
        notes.append((note, session.workflows[note.id].status))

    notes = []
    async with subflows.Session(model, notify=notify) as session:
        await session.run(one)
        await session.cancel(await session.start(one, "held"))
        await session.wait(await session.start(mixed, tool_call_id="call-7"))
        await session.wait(await session.start(one, "fail"))
    assert [(note.id, note.status, note.tool_call_id, final) for note, final in notes] == [
        ("workflow-3", "completed", "call-7", "completed"),
        ("workflow-4", "failed", None, "failed"),
    ]
    assert "1 completed, 1 failed" in notes[0][0].text
    assert 100 < notes[0][0].text.count("z") < 1000


async def test_suppressing_drops_notifications_not_yet_delivered(model):
    delivered, may_return = [], anyio.Event()

    async def notify(note):
        delivered.append(note.id)
        await may_return.wait()

    async with subflows.Session(model, notify=notify) as session:
        for _ in range(3):
            await session.wait(await session.start(one))
        await session.cancel_all(suppress_notification=True)
        may_return.set()
        await session.wait(await session.start(one))
    assert delivered == ["workflow-1", "workflow-4"]


async def test_callbacks_may_call_the_session_and_even_close_it(session, model):
    closed = anyio.Event()

    async def on_event(event):
        if (event.type, event.path) == ("job.started", "held"):
            await child.cancel(event.run_id)
            await child.start(one)

    async def notify(note):
        await child.aclose()
        closed.set()

    child = session.child(notify=notify, on_event=on_event)
    await child.start(one, "held")
    await closed.wait()
    assert [record.status for record in child.workflows.values()] == ["cancelled", "completed"]


@pytest.mark.parametrize("sync", [True, False])
async def test_a_callback_that_raises_is_logged_and_changes_nothing(model, caplog, sync):
    def broken(_):
        raise RuntimeError("in the callback")

    async def broken_later(item):
        broken(item)

    callback = broken if sync else broken_later
    async with subflows.Session(model, notify=callback, on_event=callback) as session:
        assert (await session.wait(await session.start(one))).result == "re: x"
    assert [record.message for record in caplog.records].count("on_event raised") == 6
    assert "notify raised" in caplog.text


@pytest.mark.fake_clock
async def test_a_stuck_reader_holds_up_neither_the_run_nor_the_close(model, caplog):
    async def stuck(event):
        await anyio.sleep_forever()

    began = anyio.current_time()
    async with subflows.Session(model, on_event=stuck, limits=Limits(cancel_grace=7)) as session:
        id = await session.start(one)
        reader = session.events(id)
        await anext(reader)
        await session.wait(id)
        assert anyio.current_time() == began
        assert len([event async for event in reader]) == 5
    assert anyio.current_time() - began == pytest.approx(7)
    assert "on_event was still running" in caplog.text


async def test_events_give_the_past_and_then_the_live_ones(session, model):
    async def flow(ctx):
        ctx.log("begun")
        await ctx.step("step", lambda: ctx.log(42))
        await ctx.agent("held", "x")

    id = await session.start(flow, tool_call_id="call-1")
    await model.called("held")
    events = []
    async for event in session.events(id):
        events.append(event)
        if (event.type, event.path) == ("job.started", "held"):
            model.release("held")
    assert [(event.type, event.path) for event in events] == [
        ("run.started", None),
        ("log", None),
        ("job.queued", "step"),
        ("job.started", "step"),
        ("log", None),
        ("job.ended", "step"),
        ("job.queued", "held"),
        ("job.started", "held"),
        ("text", "held"),
        ("job.ended", "held"),
        ("run.ended", None),
    ]
    assert (events[4].data, events[-1].data["status"]) == ({"message": "42"}, "completed")
    assert {(event.run_id, event.tool_call_id) for event in events} == {(id, "call-1")}
    assert [event async for event in session.events(id)] == events


async def test_closing_a_child_from_any_task_cancels_only_its_runs(session, model):
    child = session.child()
    mine, theirs = await session.start(one, "held-1"), await child.start(one, "held-2")
    await model.called("held-1", "held-2")
    async with anyio.create_task_group() as group:
        group.start_soon(child.aclose)
    assert (session.workflows[mine].status, child.workflows[theirs].status) == ("running", "cancelled")
    with pytest.raises(UsageError, match="closed"):
        await child.run(one)
    async with session.child() as other:
        assert await other.run(one) == "re: x"


async def test_a_session_is_used_inside_its_block_and_entered_once(model):
    session = subflows.Session(model)
    with pytest.raises(UsageError, match="async with"):
        await session.run(one)
    async with session:
        with pytest.raises(UsageError, match="entered once"):
            await session.__aenter__()


async def test_run_sync_works_inside_a_running_loop():
    assert subflows.run_sync(one, model=FakeModel(lambda request: "hi")) == "hi"
    with pytest.raises(subflows.JobError):
        subflows.run_sync(one, model=FakeModel(lambda request: 1 / 0))


def test_run_sync_names_an_unknown_option():
    with pytest.raises(UsageError, match=r"'modle'.*'model'"):
        subflows.run_sync(one, modle="x")


def test_the_public_names_load_no_heavy_package():
    code = "import sys; from subflows import *; Session('openai/x'); Session('local'); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "subflows.session" in loaded
    assert {"litellm", "mistralrs", "jsonschema", "sqlite3", "httpx", "trio"}.isdisjoint(loaded)
