"""Commits that always fail, workers that keep freezing, tickets that Temporal loses, and long histories."""

import contextlib
import dataclasses
from datetime import timedelta

import anyio
import pytest
from temporalio import activity, workflow
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from subflows import Budget, Limits, Session
from subflows.backends.cluster.addresses import address_of
from subflows.backends.cluster.tickets import ATTEMPT, WAKE, WORKFLOW, Order, Outcome, Ticket
from subflows.session import parts_of
from subflows.store.coordination.leases import MAX_STORE_FAILURES
from tests.backends.cluster import app
from tests.backends.cluster.fleet import Fleet

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


@pytest.fixture
async def session(fleet, key):
    async with Session(store=fleet.store, cluster=fleet.cluster, owner=key) as session:
        yield session


def calls(key):
    return sum(what == "called" for what, _, _ in app.notes(key))


async def test_a_commit_that_always_fails_ends_the_run_with_its_cause(session, servers, key):
    servers[0].sql(
        f"ALTER TABLE subflows.jobs ADD CONSTRAINT never_{key} CHECK (path <> 'slow-{key}' OR status <> 'completed')"
    )
    record = await session.wait(await session.start(app.steps, app.Order(key=key, names=[f"slow-{key}"])))
    assert (record.status, f"never_{key}" in record.error) == ("failed", True)
    assert calls(key) == MAX_STORE_FAILURES


async def test_a_worker_that_keeps_freezing_ends_the_run(servers, key, tmp_path):
    cluster = f"{servers[1].url(key)}?heartbeat_timeout=1"
    with contextlib.closing(Fleet(servers[0].url, cluster, tmp_path, f"{app.__name__}:impatient_worker")) as fleet:
        fleet.add(1)
        async with Session(store=fleet.store, cluster=cluster, owner=key) as session:
            record = await session.wait(await session.start(app.freezes, key))
    assert (record.status, "died or froze" in record.error, calls(key) <= 2) == ("failed", True, True)


@pytest.mark.parametrize("how", ["terminate", "cancel"])
@pytest.mark.parametrize("who", ["worker", "client"])
async def test_a_run_whose_ticket_was_ended_is_interrupted_and_resumes(session, fleet, key, until, how, who):
    id = await session.start(app.steps, app.Order(key=key, names=["a", "held"]), detach=True)
    await until(lambda: calls(key) == 2)
    stored = await parts_of(session).backend.store.run(key, id)
    ticket = (await address_of(fleet.cluster).connect()).get_workflow_handle(stored.summary.lease.ticket)
    await getattr(ticket, how)()
    with contextlib.suppress(Exception):
        await ticket.result()
    assert (await (session.wait(id) if who == "worker" else session.inspect(id))).status == "interrupted"
    app.release(f"{key}.held")
    assert (await session.wait(await session.resume(id))).status == "completed"
    assert calls(f"{key}.a") == 1


async def test_a_budget_holds_across_workers(session, key):
    budget = Budget(key, tokens=400)
    user = session.child(key, budget=budget, limits=Limits(max_output_tokens=20))
    ids = [await user.start(app.wide, f"{key}.{i}") for i in range(6)]
    kinds = [kind for id in ids for kind in (await user.wait(id)).result]
    spent = await session.spent(budget)
    assert set(kinds) == {None, "budget"}
    assert 7 * calls(key) <= spent.input_tokens + spent.output_tokens <= 400


async def test_a_run_on_a_worker_streams_its_text_and_takes_a_message(session, key):
    id, text = await session.start(app.steps, app.Order(key=key, names=["held-talker"])), ""
    async for event in session.events(id):
        if event.type == "text" and not text:
            assert await session.send(id, "held-*", "more") == ["held-talker"]
            app.release(f"{key}.held-talker")
        text += event.data["text"] if event.type == "text" else ""
    assert (text.startswith("re: "), calls(key)) == (True, 2)


@workflow.defn(name=WORKFLOW, sandboxed=False)
class ReleasedTicket:
    """The commands of the first release's ticket."""

    woken = False

    @workflow.signal(name=WAKE)
    def wake(self) -> None:
        self.woken = True

    @workflow.run
    async def run(self, order: Order) -> None:
        for _ in range(200):
            self.woken = False
            outcome = await workflow.execute_activity(
                ATTEMPT, order, result_type=Outcome, start_to_close_timeout=timedelta(days=1)
            )
            order = dataclasses.replace(order, round=order.round + 1)
            if outcome.seconds != 0:
                await workflow.wait_condition(lambda: self.woken)


async def test_a_long_history_of_the_first_release_wakes_and_every_history_is_then_short(servers, key):
    client, parked, runs = await address_of(servers[1].url(key)).connect(), anyio.Event(), []

    @activity.defn(name=ATTEMPT)
    async def attempt(order: Order) -> Outcome:
        runs.append(activity.info().workflow_run_id)
        if order.round == 13:
            parked.set()
        return Outcome(order.round == 26, None if order.round == 13 else 0)

    def worker(ticket):
        options = {"workflow_runner": UnsandboxedWorkflowRunner(), "max_cached_workflows": 0}
        return Worker(client, task_queue=key, workflows=[ticket], activities=[attempt], **options)

    async with worker(ReleasedTicket):
        ticket = await client.start_workflow(WORKFLOW, Order(1, 10), id=key, task_queue=key)
        await parked.wait()
    async with worker(Ticket):
        await ticket.signal(WAKE)
        await ticket.result()
    assert [runs.count(run) for run in dict.fromkeys(runs)] == [14, 10, 3]
