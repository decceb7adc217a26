"""Suspending runs, recovering them, and the notifications that outlast a process."""

import logging
import subprocess
import sys

import anyio
import pytest

import subflows
from subflows import Limits, Session
from subflows.backends import recovery
from subflows.core.jobs.tree import Run
from subflows.store.coordination.orphans import MAX_TRIES
from subflows.testing import FakeModel, call

pytestmark = pytest.mark.anyio


async def two(ctx):
    first = await ctx.agent("held", "one")
    return [first.output, (await ctx.agent("second", "two")).output, ctx.deps]


async def asks(ctx):
    return (await ctx.ask("q", "Well?")).output


async def naps(ctx):
    await ctx.sleep("nap", 0.5)
    return "rested"


SAVED = {"two": two, "asks": asks, "naps": naps}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(recovery, "POLL_SECONDS", 0.02)


class Inbox(list):
    def __call__(self, notification):
        self.append(notification)

    async def next(self):
        with anyio.fail_after(30):
            while not self:  # noqa: ASYNC110
                await anyio.sleep(0.01)
        return self.pop(0)

    def broken(self, notification):
        self(notification)
        raise OSError("the push service is down")


async def suspended(model, store, workflow=two, owners=(None,)):
    limits = Limits(cancel_grace=0)
    async with Session(model, store=store, saved=SAVED, on_close="suspend", limits=limits) as session:
        ids = [await session.child(owner, notify=lambda _: None).start(workflow) for owner in owners]
        await model.called("held")
    model.release("held")
    return ids


async def test_a_call_in_flight_finishes_and_is_kept_and_no_new_one_begins(model, store):
    async with Session(model, store=store, saved=SAVED, on_close="suspend") as session:
        id = await session.start(two)
        await model.called("held")
        async with anyio.create_task_group() as group:
            group.start_soon(session.aclose)
            await anyio.wait_all_tasks_blocked()
            model.release("held")
    assert session.workflows[id].status == "interrupted"
    assert (model.paths, model.interrupted) == (["held"], [])
    async with Session(model, store=store, saved=SAVED) as session:
        assert (await session.inspect(id)).status == "interrupted"
        assert await session.recover(deps=lambda owner: "deps") == [id]
        assert (await session.wait(id)).result == ["re: one", "re: two", "deps"]
    assert model.paths == ["held", "second"]


async def test_a_step_in_flight_finishes_too(model, store):
    began, may_end, calls = anyio.Event(), anyio.Event(), []

    async def work(name):
        calls.append(name)
        began.set()
        await may_end.wait()

    async def flow(ctx):
        await ctx.step("a", work, "a")
        await ctx.step("b", work, "b")

    async with Session(model, store=store, on_close="suspend") as session, anyio.create_task_group() as group:
        id = await session.start(flow)
        await began.wait()
        group.start_soon(session.aclose)
        await anyio.wait_all_tasks_blocked()
        may_end.set()
    assert calls == ["a"]
    async with Session(model, store=store) as session:
        await session.wait(await session.resume(id, flow))
    assert calls == ["a", "b"]


async def test_a_tool_call_is_under_way_until_its_result_is_in_the_conversation(file):
    began, calls = anyio.Event(), []

    async def rows():
        """Its body runs only after the call has returned."""
        calls.append("rows")
        began.set()
        await anyio.sleep(0.1)
        yield "one"

    def answer(request):
        return call("rows") if len(request.messages) == 1 else request.messages[-1]["content"]

    async def flow(ctx):
        return (await ctx.agent("reader", "go", tools=["rows"])).output

    options = {"model": FakeModel(answer), "store": file, "tools": [rows]}
    async with Session(**options, on_close="suspend", limits=Limits(cancel_grace=None)) as session:
        id = await session.start(flow)
        await began.wait()
    async with Session(**options) as session:
        assert (await session.wait(await session.resume(id, flow))).result == '["one"]'
    assert calls == ["rows"]


async def test_each_run_is_taken_by_one_of_several_that_recover_at_once(model, store):
    owners, taken, inbox = [f"u{i}" for i in range(8)], [], Inbox()
    ids = await suspended(model, store, owners=owners)
    async with Session(model, store=store, saved=SAVED) as one, Session(model, store=store, saved=SAVED) as other:
        assert await one.recover() == []  # they are other owners'

        async def recover(session):
            taken.extend(await session.recover(lambda owner: session.child(owner, notify=inbox)))

        async with anyio.create_task_group() as group:
            group.start_soon(recover, one)
            group.start_soon(recover, other)
        assert sorted([(await inbox.next()).id for _ in ids]) == sorted(ids)
    assert inbox == []
    assert len(taken) == len(set(taken))
    assert model.paths.count("second") == len(ids)


async def test_a_function_that_is_not_saved_is_logged_once_and_left(model, store, caplog):
    async def unsaved(ctx):
        await ctx.agent("held", "p")

    (id,) = await suspended(model, store, unsaved)
    async with Session(model, store=store) as session:
        with caplog.at_level(logging.WARNING):
            assert await session.recover() == []
        assert (await session.inspect(id)).status == "interrupted"
    assert caplog.text.count(f"{id} can't be resumed") == 1


async def test_parked_runs_wake_when_their_answer_or_deadline_comes(model, store, other):
    async with Session(model, store=store, saved=SAVED) as session:
        asking, napping = await session.start(asks), await session.start(naps)
        await session.wait(asking, "paused")
        await session.wait(napping, "paused")
    inbox = Inbox()
    async with Session(model, store=store, saved=SAVED, notify=inbox) as session:
        assert asking not in await session.recover()
        assert (await inbox.next()).id == napping
        await other.answer(asking, "q", "yes")
        assert (await inbox.next()).text.endswith("Result: yes")


@pytest.mark.parametrize(("workflow", "question"), [(naps, None), (asks, "q")])
async def test_a_notification_is_kept_until_notify_has_returned(model, store, workflow, question):
    failed, inbox = Inbox(), Inbox()

    async def broken(notification):
        failed(notification)
        raise OSError("the push service is down")

    async with Session(model, store=store, notify=broken) as session:
        await session.start(workflow)
        first = await failed.next()
    for expected in ([first], []):
        async with Session(model, store=store, notify=inbox) as session:
            await session.recover()
        assert (inbox, first.question) == (expected, question)
        inbox.clear()


async def ends(ctx):
    return "done"


async def test_recover_leaves_an_ending_that_a_waiting_tool_call_reports(model, store, monkeypatch):
    inbox, may_wake, changed = Inbox(), anyio.Event(), Run.changed

    async def changed_late(run):
        await changed(run)
        await may_wake.wait()

    monkeypatch.setattr(Run, "changed", changed_late)
    async with Session(model, store=store, notify=inbox) as session, anyio.create_task_group() as group:
        id = await session.start(two)
        await model.called("held")
        group.start_soon(subflows.Toolkit(session).call, "get_workflow", {"id": id, "wait": 50})
        await anyio.wait_all_tasks_blocked()
        model.release("held")
        await session.wait(id)
        await session.recover()
        may_wake.set()
    assert inbox == []


async def test_two_tabs_that_recover_at_once_deliver_a_lost_notification_once(model, store):
    failed, inbox = Inbox(), Inbox()
    async with Session(model, store=store) as session:
        await session.child("me", notify=failed.broken).start(ends)
        lost = await failed.next()
        async with anyio.create_task_group() as group:
            for _ in range(2):
                group.start_soon(session.child("me", notify=inbox).recover)
    assert inbox == [lost]


async def test_cancel_all_reaches_stored_runs_only_if_asked_and_only_the_owners(model, store):
    mine, yours = await suspended(model, store, owners=["me", "you"])
    async with Session(model, store=store) as session:
        me = session.child("me")
        await me.cancel_all()
        assert (await me.inspect(mine)).status == "interrupted"
        await me.cancel_all(stored=True)
        assert (await me.inspect(mine)).status == "cancelled"
        assert (await session.child("you").inspect(yours)).status == "interrupted"


@pytest.mark.parametrize("suppress", [False, True])
async def test_a_quiet_cancel_drops_the_notifications_that_recover_would_send(model, store, suppress):
    inbox = Inbox()
    async with Session(model, store=store, notify=inbox.broken) as session:
        await session.start(naps)
        await inbox.next()
    async with Session(model, store=store) as session:
        await session.cancel_all(stored=True, suppress_notification=suppress)
    async with Session(model, store=store, notify=inbox) as session:
        await session.recover()
    assert len(inbox) == (not suppress)


POISON = """
import os, sys, anyio, subflows
from subflows.backends import recovery
from subflows.testing import FakeModel

recovery._ALONE_SECONDS = 0.5

async def poison(ctx):
    await ctx.step("boom", os.kill, os.getpid(), 9)

async def healthy(ctx):
    await anyio.sleep(0.2)

async def main():
    saved = {"poison": poison, "healthy": healthy}
    async with subflows.Session(FakeModel(), store=sys.argv[1], saved=saved, notify=lambda n: print(n.text)) as session:
        ids = await session.recover() if await session.runs() else [await session.start(w) for w in (healthy, poison)]
        for id in ids:
            await session.wait(id)

anyio.run(main)
"""


def test_a_run_that_keeps_killing_its_process_is_given_up_and_its_neighbour_is_not(file):
    command = [sys.executable, "-c", POISON, str(file)]
    done = [subprocess.run(command, capture_output=True, text=True) for _ in range(MAX_TRIES + 1)]
    assert [each.returncode for each in done] == [-9] * MAX_TRIES + [0]
    assert "workflow-1 completed" in done[-1].stdout
    assert "workflow-2 failed" in done[-1].stdout
    assert f"{MAX_TRIES} attempts in a row died" in done[-1].stdout


async def test_suspending_and_recovering_need_a_store(model):
    with pytest.raises(subflows.UsageError, match="needs a store"):
        Session(model, on_close="suspend")
    async with Session(model) as session:
        with pytest.raises(subflows.UsageError, match="needs a store"):
            await session.recover()
