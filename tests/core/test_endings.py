"""No job outlives its run, however the run ends."""

import asyncio
import signal
import subprocess
import sys
import threading

import anyio
import pytest
import trio

import subflows
from subflows import LimitError, Limits, RunCancelled, UsageError
from subflows.testing import call
from tests.stage import Stage, statuses

pytestmark = pytest.mark.anyio


async def hold(ctx):
    await ctx.wait([ctx.agent("held", "x"), ctx.workflow("sub", lambda ctx: ctx.agent("held", "x"))])


async def test_after_a_return_the_other_jobs_run_to_their_end(session, model):
    async def inner(ctx):
        await ctx.agent("held", "x")
        await ctx.agent("after", "x")

    async def flow(ctx):
        ctx.workflow("sub", inner)
        return "early"

    id = await session.start(flow)
    await model.called("sub/held")
    assert (session.workflows[id].status, session.workflows[id].result) == ("running", None)
    model.release("sub/held")
    record = await session.wait(id)
    assert (record.result, set(statuses(record).values())) == ("early", {"completed"})
    assert model.paths == ["sub/held", "sub/after"]


async def test_after_a_raise_paid_work_finishes_and_nothing_new_starts():
    used = []

    async def tool():
        used.append(True)

    model = Stage(lambda request: call("tool") if request.name == "held-tools" else "done")
    step_may_end, error = anyio.Event(), ValueError("mine")

    async def inner(ctx):
        await ctx.agent("held", "x")
        ctx.agent("never", "x")

    async def release():
        await anyio.wait_all_tasks_blocked()
        model.release("held", "held-tools", "sub/held")
        step_may_end.set()

    async def flow(ctx):
        ctx.agent("held", "x")
        ctx.agent("held-tools", "x", tools=["tool"])
        ctx.workflow("sub", inner)
        ctx.step("step", step_may_end.wait)
        await model.called("held", "held-tools", "sub/held")
        ctx.agent("queued", "x")
        group.start_soon(release)
        raise error

    async with subflows.Session(model, tools=[tool]) as session, anyio.create_task_group() as group:
        with pytest.raises(ValueError, match="mine") as caught:
            await session.run(flow)
    assert caught.value is error
    assert "workflow-1" in error.__notes__[0]
    assert statuses(session.workflows["workflow-1"]) == {
        "held": "completed",
        "held-tools": "cancelled",
        "sub": "cancelled",
        "step": "completed",
        "sub/held": "completed",
        "queued": "cancelled",
    }
    assert (used, model.interrupted, len(model.requests)) == ([], [], 3)


async def test_cancel_returns_once_every_job_has_stopped(session, model):
    id = await session.start(hold)
    await model.called("held", "sub/held")
    await session.cancel(id)
    record = session.workflows[id]
    assert (record.status, set(statuses(record).values()), model.flying) == ("cancelled", {"cancelled"}, 0)
    await session.cancel(id)
    assert record.status == "cancelled"


async def test_a_run_cancelled_before_its_first_line_never_runs(session):
    async def flow(ctx):
        pytest.fail("ran")

    id = await session.start(flow)
    await session.cancel_all()
    assert session.workflows[id].status == "cancelled"


async def test_the_function_is_cancelled_at_its_await_even_for_a_queued_job(session, model):
    went_on = []

    async def flow(ctx):
        ctx.agent("held", "x")
        went_on.append(await ctx.agent("queued", "x"))

    id = await session.start(flow, limits=Limits(max_concurrency=1))
    await model.called("held")
    await session.cancel(id)
    assert went_on == []


@pytest.mark.parametrize("then", ["return", "raise"])
async def test_a_cancelled_run_ends_cancelled_whatever_the_function_does(session, model, then):
    async def stubborn(ctx):
        try:
            await ctx.agent("held", "x")
        except BaseException:
            with pytest.raises(UsageError, match="workflow is cancelled"):
                ctx.agent("more", "x")
            if then == "raise":
                raise ValueError from None
        return "fine"

    async def cancel():
        await model.called("held")
        await session.cancel("workflow-1")

    async with anyio.create_task_group() as group:
        group.start_soon(cancel)
        with pytest.raises(RunCancelled):
            await session.run(stubborn)
    assert (session.workflows["workflow-1"].status, model.paths) == ("cancelled", ["held"])


async def test_from_inside_the_run_cancel_only_asks(session):
    steps = []

    async def flow(ctx):
        await session.cancel("workflow-1")
        steps.append("asked")
        await ctx.agent("late", "x")

    with pytest.raises(RunCancelled):
        await session.run(flow)
    assert steps == ["asked"]


async def test_an_outer_cancel_scope_ends_the_run_before_it_propagates(session, model):
    async with anyio.create_task_group() as group:
        group.start_soon(session.run, hold)
        await model.called("held", "sub/held")
        group.cancel_scope.cancel()
    assert (session.workflows["workflow-1"].status, model.flying) == ("cancelled", 0)


async def test_cancelling_a_waiter_leaves_the_run_alone(session, model):
    id = await session.start(hold)
    async with anyio.create_task_group() as group:
        group.start_soon(session.wait, id)
        await model.called("held", "sub/held")
        group.cancel_scope.cancel()
    model.release("held", "sub/held")
    assert (await session.wait(id)).status == "completed"


@pytest.mark.fake_clock
@pytest.mark.parametrize("waits", [True, False])
async def test_a_timeout_fails_the_run_and_cancels_its_jobs(session, model, waits):
    async def flow(ctx):
        handle = ctx.agent("held", "x")
        if waits:
            await handle

    began = anyio.current_time()
    with pytest.raises(LimitError, match="timed out"):
        await session.run(flow, limits=Limits(timeout=30))
    assert anyio.current_time() - began == pytest.approx(30)
    assert (session.workflows["workflow-1"].status, model.interrupted) == ("failed", ["held"])


@pytest.mark.fake_clock
async def test_a_subflows_timeout_fails_only_the_subflow(session):
    async def flow(ctx):
        return await ctx.workflow("slow", hold, limits=Limits(timeout=5))

    result = await session.run(flow, limits=Limits(timeout=30))
    assert (result.status, result.error_kind) == ("failed", "timeout")


async def test_leaving_the_session_cancels_quietly_and_keeps_the_blocks_exception(model):
    notes, tasks = [], len(anyio.get_running_tasks())
    session = subflows.Session(model, notify=notes.append)

    async def block():
        async with session:
            await session.start(hold, limits=Limits(timeout=60))
            await session.child().start(hold)
            await anyio.wait_all_tasks_blocked()
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        await block()
    assert (session.workflows["workflow-1"].status, model.flying, len(model.interrupted)) == ("cancelled", 0, 4)
    assert (notes, len(anyio.get_running_tasks())) == ([], tasks)
    with pytest.raises(UsageError, match="closed"):
        await session.start(hold)


async def test_a_cancel_waits_for_a_thread_and_then_abandons_it(session, caplog):
    began, finish = threading.Event(), threading.Event()

    def stuck():
        began.set()
        finish.wait()

    async def flow(ctx):
        await ctx.step("stuck", stuck)

    patient = await session.start(flow, limits=Limits(cancel_grace=None))
    await anyio.to_thread.run_sync(began.wait)
    async with anyio.create_task_group() as group:
        group.start_soon(session.cancel, patient)
        await anyio.wait_all_tasks_blocked()
        assert session.workflows[patient].status == "running"
        finish.set()
    assert "abandoned" not in caplog.text

    began.clear()
    finish.clear()
    hasty = await session.start(flow, limits=Limits(cancel_grace=0))
    await anyio.to_thread.run_sync(began.wait)
    await session.cancel(hasty)
    finish.set()
    assert "abandoned the thread of stuck" in caplog.text


async def test_a_keyboard_interrupt_in_the_workflow_cancels_the_run_and_reaches_the_caller(session, model):
    async def flow(ctx):
        ctx.agent("held", "x")
        await model.called("held")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        await session.run(flow)
    assert (session.workflows["workflow-1"].status, model.interrupted) == ("cancelled", ["held"])


CTRL_C = """
import sys, anyio, subflows, subflows.testing

async def hang(request):
    print("ready", flush=True)
    try:
        await anyio.sleep_forever()
    finally:
        print("stopped")

async def flow(ctx):
    await ctx.agent("a", "x")

async def notebook():
    subflows.run_sync(flow, model=subflows.testing.FakeModel(hang))

try:
    if sys.argv[1] == "notebook":
        import asyncio
        asyncio.new_event_loop().run_until_complete(notebook())
    else:
        anyio.run(lambda: subflows.run(flow, model=subflows.testing.FakeModel(hang)), backend=sys.argv[1])
except KeyboardInterrupt:
    print("interrupted")
"""


@pytest.mark.parametrize("where", ["asyncio", "trio", "notebook"])
def test_ctrl_c_stops_the_jobs_and_then_propagates(where):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen([sys.executable, "-c", CTRL_C, where], **pipes) as child:
        assert child.stdout.readline() == "ready\n"
        child.send_signal(signal.SIGINT)
        assert child.stdout.read() == "stopped\ninterrupted\n"


def test_native_asyncio_cancels_cannot_cut_the_clean_up_short():
    async def main():
        cleaning, may_end = asyncio.Event(), asyncio.Event()

        async def flow(ctx):
            try:
                await asyncio.Event().wait()
            finally:
                with anyio.CancelScope(shield=True):
                    cleaning.set()
                    await may_end.wait()

        async with subflows.Session(Stage()) as session:
            task = asyncio.create_task(session.run(flow))
            await anyio.wait_all_tasks_blocked()
            task.cancel()
            await cleaning.wait()
            task.cancel()
            await anyio.wait_all_tasks_blocked()
            assert not task.done()
            may_end.set()
            await asyncio.wait([task])
            assert (task.cancelled(), session.workflows["workflow-1"].status) == (True, "cancelled")

    asyncio.run(main())


def test_a_task_that_asyncio_cancels_before_it_starts_still_settles():
    async def main():
        async with subflows.Session(Stage()) as session:
            id = await session.start(hold)
            for task in asyncio.all_tasks() - {asyncio.current_task()}:
                task.cancel()
            return (await session.wait(id)).status

    assert asyncio.run(main()) == "cancelled"


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_a_trio_deadline_passes_through_a_run(session, model):
    with trio.move_on_at(trio.current_time()) as scope:
        await session.run(hold)
    assert (scope.cancelled_caught, model.paths) == (True, [])
