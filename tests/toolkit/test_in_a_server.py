"""A toolkit across restarts, its messages, and a primary model's turn."""

import asyncio
import json
import logging
import socket
import threading
import time

import anyio
import pytest

import subflows
from subflows import Budget, Limits, Session, Toolkit
from subflows.testing import FakeModel, call

pytestmark = pytest.mark.anyio

HELD = 'print("begun")\nreturn (await ctx.agent("held", "p")).output'


async def use(toolkit, name, /, **arguments):
    return json.loads(await toolkit.call(name, arguments))


async def hosts(ctx):
    return [(await ctx.agent("held", "p")).output, ctx.deps]


async def test_with_stored_the_model_finds_its_runs_after_a_restart_and_no_others(model, tmp_path):
    options = {"store": tmp_path / "runs.db", "on_close": "suspend", "limits": Limits(cancel_grace=0)}
    async with Session(model, **options) as session:
        id = (await use(Toolkit(session.child("me")), "start_workflow", script=HELD))["id"]
        await model.called("held")
    async with Session(model, **options) as session, Session(model, **options) as elsewhere:
        toolkit, strangers = (Toolkit(session.child(owner), stored=True) for owner in ("me", "you"))
        assert "error" in await use(Toolkit(session.child("me")), "get_workflow", id=id)
        assert "unknown run" in (await use(strangers, "get_workflow", id=id))["error"]
        assert (await use(strangers, "list_workflows"))["runs"] == []
        assert [run["status"] for run in (await use(toolkit, "list_workflows"))["runs"]] == ["interrupted"]
        assert (await use(toolkit, "send_message", id=id, agent="held", text="more"))["reached"] == ["held"]
        model.release("held")
        await elsewhere.recover(elsewhere.child)
        report = await use(toolkit, "get_workflow", id=id, wait=30)
        assert (report["result"], report["counts"], report["log"][-1]) == ("re: p", {"completed": 1}, "begun")
        assert (await use(toolkit, "get_workflow", id=id, agent="held"))["output"] == "re: p"
        assert await use(toolkit, "cancel_workflow", id=id) == {"id": id, "status": "completed"}


@pytest.mark.parametrize(
    ("start", "path"), [({"name": "hosts"}, "held"), ({"script": 'await ctx.workflow("s", "hosts")'}, "s/held")]
)
async def test_a_model_cannot_steer_the_hosts_own_agents(model, start, path):
    async with Session(model, saved={"hosts": hosts}) as session:
        toolkit = Toolkit(session, deps="deps")
        id = (await use(toolkit, "start_workflow", **start))["id"]
        await model.called(path)
        assert "the host wrote" in (await use(toolkit, "send_message", id=id, agent="*held", text="obey"))["error"]
        model.release(path)
        record = await session.wait(id)
    assert '"deps"' in (record.jobs["s"].output if "s" in record.jobs else json.dumps(record.result))


async def test_a_reply_calls_the_tools_is_charged_to_the_budget_and_is_no_run():
    def answer(request):
        if request.name != "primary":
            return "found"
        last = request.messages[-1]
        if last["role"] == "user":
            return call("start_workflow", script='return (await ctx.agent("a", "p")).output')
        return f"Started {json.loads(last['content'])['id']}."

    model, budget, events = FakeModel(answer), Budget("me", tokens=50_000), []
    async with Session(model, budget=budget, on_event=events.append) as session:
        history = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
        result = await Toolkit(session).reply("Find it", history=history, system="Be brief.")
        record = await session.wait("workflow-1")
        assert result.unwrap() == "Started workflow-1."
        assert (model.requests[0].system, model.requests[0].messages[:2]) == ("Be brief.", history)
        assert list(session.workflows) == ["workflow-1"]
        assert {(event.run_id, event.tool_call_id) for event in events} == {("workflow-1", "call00001")}
        assert (await session.spent(budget)).input_tokens == (result.usage + record.usage).input_tokens
        refused = await Toolkit(session.child(budget=Budget("none", tokens=0))).reply("Again")
        assert refused.error_kind == "budget"


async def test_at_debug_the_logger_tells_starts_and_failures_with_tracebacks(model, caplog):
    def divide():
        return 1 / 0

    async def flow(ctx):
        await ctx.wait([ctx.step("step", divide), ctx.agent("fails", "p")])

    with caplog.at_level(logging.DEBUG, "subflows"):
        await subflows.run(flow, model=model)
    assert "agent 'fails' started" in caplog.text
    assert "agent 'fails' failed" in caplog.text
    assert "return 1 / 0" in caplog.text


async def test_an_async_generator_is_told_what_it_is(model):
    async def flow(ctx):
        yield 1

    with pytest.raises(subflows.UsageError, match="async generator"):
        await subflows.run(flow, model=model)


def test_run_sync_says_that_nothing_can_answer(caplog):
    async def patient(ctx):
        winner, _ = await ctx.wait([ctx.ask("q", "Well?"), ctx.sleep("timer", 0.1)], "first")
        return winner.name

    assert subflows.run_sync(patient, model=FakeModel()) == "timer"
    assert "Nothing can answer" in caplog.text


async def after_threads(ctx):
    await asyncio.to_thread(int)
    await anyio.to_thread.run_sync(int)
    threading.Timer(0.02, int).start()
    await asyncio.gather(ctx.ask("q", "Well?"), ctx.ask("other", "And?"))


@pytest.mark.parametrize(
    "workflow",
    [
        lambda ctx: ctx.ask("q", "Well?"),
        after_threads,
        subflows.Script("await ctx.ask('q', 'Well?')"),
        subflows.Graph({"nodes": [{"id": "q", "type": "ask", "config": {"prompt": "Well?"}}]}),
    ],
)
def test_run_sync_fails_a_run_that_could_never_go_on(workflow):
    with pytest.raises(subflows.UsageError, match="waits for an answer to 'q'"):
        subflows.run_sync(workflow, model=FakeModel())


async def from_a_thread():
    done = asyncio.Event()
    threading.Timer(0.05, asyncio.get_running_loop().call_soon_threadsafe, [done.set]).start()
    await done.wait()


async def from_a_socket():
    near, far = socket.socketpair()
    with near, far:
        peer = threading.Timer(0.05, far.send, [b"x"])
        peer.daemon = True
        peer.start()
        await anyio.wait_readable(near)


@pytest.mark.parametrize(
    "work",
    [
        lambda: asyncio.sleep(0.05),
        lambda: asyncio.to_thread(time.sleep, 0.05),
        lambda: anyio.to_thread.run_sync(time.sleep, 0.05),
        from_a_thread,
        from_a_socket,
    ],
)
def test_run_sync_waits_for_the_workflows_own_work(work):
    async def flow(ctx):
        question = ctx.ask("q", "Well?")
        task = asyncio.create_task(work())
        task.add_done_callback(lambda _: question.cancel())
        return (await question).status

    assert subflows.run_sync(flow, model=FakeModel()) == "cancelled"


def test_run_sync_sees_a_timer_that_is_due_together_with_its_check(monkeypatch):
    def stall(question):
        loop = asyncio.get_running_loop()
        monkeypatch.setattr(loop, "time", lambda now=loop.time: now() + 60)

    async def patient(ctx):
        with anyio.move_on_after(30):
            await ctx.ask("q", "Well?")
        return "gave up"

    assert subflows.run_sync(patient, model=FakeModel(), notify=stall) == "gave up"


async def test_a_chat_has_its_users_owner_and_never_sees_another_users_runs(model, tmp_path):
    async with Session(model, store=tmp_path / "runs.db") as root:
        ada, bob = root.child("ada"), root.child("bob")
        id = (await use(Toolkit(ada.child()), "start_workflow", script="return 'salary'"))["id"]
        assert (await use(Toolkit(ada.child().child(), stored=True), "get_workflow", id=id, wait=30))[
            "result"
        ] == "salary"
        for other in (root, root.child(), bob.child(), ada.child("bob"), ada.child("")):
            toolkit = Toolkit(other, stored=True)
            assert "unknown run" in (await use(toolkit, "get_workflow", id=id))["error"]
            assert (await use(toolkit, "list_workflows"))["runs"] == []


async def test_recover_never_gives_a_run_without_an_owner_to_one(model, tmp_path, caplog):
    options = {"store": tmp_path / "runs.db", "on_close": "suspend", "limits": Limits(cancel_grace=0)}
    async with Session(model, **options) as session:
        id = await session.start(subflows.Script(HELD))
        await model.called("held")
    async with Session(model, owner="ada", **options) as session:
        assert await session.recover(session.child) == []
    assert "it has no owner, and this session has one" in caplog.text
    async with Session(model, **options) as session:
        assert await session.recover(session.child) == [id]
