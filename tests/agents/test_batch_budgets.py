"""A batch's bill is charged once, to the period in which it was sent, whoever collects it and whenever."""

import datetime
import time

import anyio
import pytest

from subflows import Budget, Limits, Session
from subflows.testing import FakeModel
from tests.agents.test_batches import fan_out, haste, replies, store  # noqa: F401
from tests.models.batch_server import BatchServer

pytestmark = pytest.mark.anyio

CAPPED = Limits(max_output_tokens=1000)
DAILY, MONTHLY = Budget("b", cost=1, per="day"), Budget("b", cost=1, per="month")


@pytest.fixture
def server():
    with BatchServer("anthropic") as server:
        server.holds = True
        yield server


@pytest.fixture
def clock(monkeypatch):
    def set_to(*date):
        moment = datetime.datetime(2027, *date, tzinfo=datetime.UTC).timestamp()
        monkeypatch.setattr(time, "time", lambda: moment)

    set_to(1, 30, 23)
    return set_to


@pytest.fixture
def opened(server, store):
    return lambda budget, store=store: Session(server.model(), store=store, budget=budget, limits=CAPPED)


async def send(session):
    id = await session.start(fan_out, 3)
    await session.wait(id, "paused")
    return id


async def collect(server, session, id):
    server.holds = False
    assert (await session.wait(id)).result == replies(3)
    assert server.sizes == [3]


async def costs(session, *budgets):
    return [pytest.approx((await session.spent(budget)).cost) for budget in budgets]


@pytest.mark.parametrize("has_store", [True, False])
async def test_a_live_batch_that_crosses_midnight_takes_nothing_of_the_new_day(server, opened, clock, has_store):
    budget = Budget("b", tokens=4000, per="day")

    async def chat(ctx):
        return await ctx.agent("chat", "word " * 1500, model=FakeModel())

    async with opened(budget) if has_store else opened(budget, None) as session:
        id = await send(session)
        clock(1, 31, 1)
        with anyio.fail_after(10):
            answer = await session.wait(await session.start(chat))
        assert answer.result.ok
        await collect(server, session, id)
        assert await session.spent(budget) == answer.usage
        assert await costs(session, MONTHLY) == [server.bill + answer.usage.cost]


@pytest.mark.parametrize("parked_on", [30, 31])
@pytest.mark.parametrize("budget", [DAILY, MONTHLY], ids=["day", "month"])
async def test_a_batch_that_is_collected_on_a_later_day_is_charged_to_its_own(server, opened, clock, budget, parked_on):
    async with opened(budget) as session:
        id = await send(session)
        clock(1, parked_on, 23, 30)
    clock(1, 31, 23, 45)
    async with opened(budget) as session:
        await collect(server, session, await session.resume(id, fan_out))
        assert await costs(session, DAILY, MONTHLY) == [0, server.bill]
        assert (await session.spent(DAILY)).input_tokens == 0


async def test_a_batch_of_last_month_takes_nothing_of_this_one(server, opened, clock):
    async with opened(MONTHLY) as session:
        id = await send(session)
    clock(2, 1)
    async with opened(MONTHLY) as session:
        await collect(server, session, await session.resume(id, fan_out))
        assert await costs(session, MONTHLY, Budget("b")) == [0, server.bill]


async def test_a_batch_that_another_run_collects_is_charged_once(server, opened, clock):
    async with opened(DAILY) as session:
        id = await send(session)
    async with opened(DAILY) as session:
        assert (await session.spent(DAILY)).cost > 3 * 1000 * 10e-6 / 2
        await collect(server, session, await session.start(fan_out, 3, reuse=id))
        assert await costs(session, DAILY) == [server.bill]


async def test_a_batch_that_two_runs_collect_is_charged_once(server, opened, clock):
    async with opened(DAILY) as session:
        id = await send(session)
    async with opened(DAILY) as session:
        server.holds = False
        await session.run(fan_out, 2, reuse=id)
    server.batches[0].is_deleted = False
    async with opened(DAILY) as session:
        await collect(server, session, await session.resume(id, fan_out))
        assert await costs(session, DAILY) == [server.bill]


async def test_a_child_sessions_limit_gets_a_cancelled_batchs_reservation_back(server, opened):
    async with opened(None) as root:
        session = root.child(limits=Limits(cost_budget=0.01))
        for _ in range(2):  # each reserves over three quarters of it, and is billed 6%
            id = await send(session)
            assert [body["max_tokens"] for body in server.batches[-1].requests.values()] == [512] * 3
            server.finish(server.batches[-1])
            await session.cancel(id)
            assert (await session.wait(await session.resume(id, fan_out))).result == replies(3)
