import anyio
import pytest

import subflows
from subflows import Limits, Session, UsageError
from subflows.agents.batches import batches
from subflows.core.waiting import windows as items
from subflows.models.client.names import by_name
from subflows.models.wire.batch_apis import AnthropicBatches, OpenAIBatches
from subflows.testing import FakeModel
from tests.models.batch_server import EXPIRED, FULL_PRICE, BatchServer

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def haste(monkeypatch):
    monkeypatch.setattr(batches, "GATHER_SECONDS", 0.01)
    monkeypatch.setattr(batches, "POLL_SECONDS", (0.02, 0.02))


@pytest.fixture(params=["anthropic", "openai"])
def server(request):
    with BatchServer(request.param) as server:
        yield server


@pytest.fixture
def store(tmp_path):
    return tmp_path / "runs.db"


async def fan_out(ctx, count):
    results = await ctx.wait([ctx.agent(f"job-{i}", str(i)) for i in range(count)])
    return [result.output if result.ok else result.error for result in results]


async def mapped(ctx, count):
    async def row(ctx, i):
        return (await ctx.agent("job", str(i))).unwrap()

    return [result.unwrap() async for _, result in ctx.map("rows", row, range(count), ordered=True)]


def replies(count):
    return [f"re: {i}" for i in range(count)]


async def park(server, store, count=3, **options):
    server.holds = True
    async with Session(server.model(), store=store) as session:
        id = await session.start(fan_out, count, **options)
        assert (await session.wait(id, "paused")).status == "paused"
    server.holds = False
    return id


async def resumed(model, store, id):
    async with Session(model, store=store) as session:
        await session.resume(id, fan_out)
        return await session.wait(id)


@pytest.mark.parametrize("workflow", [fan_out, mapped])
async def test_a_thousand_jobs_go_as_one_batch_at_half_the_bill(server, store, workflow):
    async with Session(server.model(), store=store) as session:
        record = await session.wait(await session.start(workflow, 1000))
    assert (record.result, server.sizes, server.kept) == (replies(1000), [1000], [])
    assert record.usage.cost == pytest.approx(1000 * FULL_PRICE / 2) == server.bill


async def test_a_listed_price_is_halved_too(server):
    async with Session(server.model(price=None)) as session:
        record = await session.wait(await session.start(fan_out, 1))
    listed = {"anthropic": 100 * 3e-6 + 20 * 15e-6, "openai": 100 * 1.25e-6 + 20 * 10e-6}
    assert record.usage.cost == pytest.approx(listed[server.provider] / 2)


@pytest.mark.parametrize("limit", ["max_requests", "max_bytes"])
async def test_requests_are_split_at_the_providers_limits(server, monkeypatch, limit):
    async def long(ctx):
        await ctx.wait([ctx.agent(str(i), str(i) * 10_000) for i in range(7)])

    for api in (AnthropicBatches, OpenAIBatches):
        monkeypatch.setattr(api, limit, {"max_requests": 3, "max_bytes": 35_000}[limit])
    async with Session(server.model()) as session:
        await session.run(long)
    assert sorted(server.sizes) == [1, 3, 3]


async def test_a_maps_window_widens_only_within_its_bytes(server, monkeypatch):
    monkeypatch.setattr(items, "BATCH_WINDOW_BYTES", 4_000_000)
    async with Session(server.model()) as session:
        assert await session.run(mapped, 250) == replies(250)
    assert 128 < server.sizes[0] <= 200


async def test_repairs_tool_turns_and_retries_join_the_next_batch(server):
    def look() -> str:
        """Look."""
        return "seen"

    def answer(texts):
        is_first = len(texts) == 1 and server.submitted[texts] == 1
        firsts = {"tool": ["look"], "repair": "no number", "expires": EXPIRED, "passing": 500, "bad": 400}
        return firsts[texts[0]] if is_first else '{"n": 1}'

    async def main(ctx):
        schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
        names = ("tool", "repair", "expires", "passing", "bad")
        results = await ctx.wait([ctx.agent(name, name, schema, tools=["look"]) for name in names])
        return [result.output or result.error_kind for result in results]

    server.answer = answer
    async with Session(server.model(), tools=[look]) as session:
        record = await session.wait(await session.start(main))
    assert (record.result, server.sizes, server.kept) == ([{"n": 1}] * 4 + ["provider"], [5, 4], [])
    assert record.usage.cost == pytest.approx(server.bill)


async def test_a_request_that_always_expires_fails_after_max_retries(server):
    server.answer = lambda texts: EXPIRED
    async with Session(server.model(), limits=Limits(max_retries=1)) as session:
        (error,) = await session.run(fan_out, 1)
    assert ("its batch expired" in error, server.sizes) == (True, [1, 1])


@pytest.mark.parametrize("batch", [True, False])
async def test_a_parked_batch_is_collected_by_a_resume(server, store, batch):
    id = await park(server, store)
    assert not server.batches[0].was_cancelled
    record = await resumed(server.model(batch=batch), store, id)
    assert (record.result, server.sizes, server.kept) == (replies(3), [3], [])
    assert record.usage.cost == pytest.approx(server.bill)


async def test_a_cancel_cancels_the_batch_and_a_resume_keeps_what_had_finished(server, store):
    server.holds = True
    async with Session(server.model(), store=store) as session:
        id = await session.start(fan_out, 5)
        await session.wait(id, "paused")
        server.finish(server.batches[0], 2)
        await session.cancel(id)
    assert server.batches[0].was_cancelled
    server.holds = False
    record = await resumed(server.model(), store, id)
    assert (record.result, server.sizes, server.billed, server.kept) == (replies(5), [5, 3], 5, [])


@pytest.mark.parametrize("fault", ["drop", 502])
async def test_a_batch_whose_response_was_lost_is_found_among_others(server, fault):
    def hook(step, is_done):
        if step == "create" and is_done:
            for other in "abc":
                server.add({f"{other}-{i}": {"input": [{"content": other}]} for i in range(3)})
            return fault
        server.holds = server.holds and not (step == "list" and is_done)
        return None

    server.hook, server.holds = hook, True
    async with Session(server.model()) as session:
        assert await session.run(fan_out, 3) == replies(3)
    assert len(server.batches) == 4


@pytest.mark.parametrize("fault", [429, 502])
async def test_a_batch_that_was_not_created_is_submitted_again(server, monkeypatch, fault):
    monkeypatch.setattr(batches, "LISTING_SECONDS", -batches.SUBMIT_SECONDS)
    faults = [fault]
    server.hook = lambda step, is_done: faults.pop() if step == "create" and faults else None
    async with Session(server.model()) as session:
        assert await session.run(fan_out, 3) == replies(3)
    assert (server.sizes, server.kept) == ([3], [])


async def test_a_batch_that_may_yet_appear_is_waited_for(server, store):
    server.hook = lambda step, is_done: 502 if step == "create" else None
    id = await park(server, store)
    server.hook = lambda step, is_done: None
    async with Session(server.model(), store=store) as session:
        await session.resume(id, fan_out)
        assert ((await session.wait(id, "paused")).status, server.sizes) == ("paused", [])


async def test_a_person_decides_about_a_batch_that_is_gone(server, store):
    id = await park(server, store)
    server.batches[0].is_deleted = True
    for answer in (False, True):
        async with Session(server.model(), store=store) as session:
            await session.resume(id, strict)
            (name,) = (await session.wait(id, "paused")).questions
            assert server.sizes == [3]
            await session.answer(id, name, answer)
            record = await session.wait(id)
        assert record.status == ("completed" if answer else "failed")
    assert (record.result, server.sizes) == (replies(3), [3, 3])


async def strict(ctx, count):
    return [result.unwrap() for result in await ctx.wait([ctx.agent(f"job-{i}", str(i)) for i in range(count)])]


async def test_a_batch_that_cannot_be_read_is_kept_for_a_resume_and_no_fallback_is_paid(server, store):
    id = await park(server, store)
    server.hook = lambda step, is_done: 401
    async with Session(server.model(fallbacks=[server.model(api_key="other-key")]), store=store) as session:
        await session.resume(id, strict)
        assert "can't be collected" in (await session.wait(id)).error
    server.hook = lambda step, is_done: None
    assert ((await resumed(server.model(), store, id)).result, server.sizes) == (replies(3), [3])


async def test_a_reservation_is_at_the_batch_price_and_survives_a_resume(server, store):
    # The output caps alone would pass this budget at the full price.
    limits = Limits(cost_budget=10 * 1000 * 10e-6 * 0.7, max_output_tokens=1000)

    async def twice(ctx, count):
        first = await strict(ctx, count)
        return first + [each.unwrap() for each in await ctx.wait([ctx.agent(f"b{i}", "b") for i in range(count)])]

    id = await park(server, store, 10, limits=limits)
    async with Session(server.model(), store=store) as session:
        await session.resume(id, twice)
        record = await session.wait(id)
    assert (record.status, server.sizes) == ("completed", [10, 10])


async def test_jobs_that_wait_for_a_budget_let_the_run_pause_and_never_pass_it(server, store):
    budget = 20 * FULL_PRICE / 2
    id = await park(server, store, 40, limits=Limits(cost_budget=budget, max_output_tokens=100))
    assert 0 < sum(server.sizes) < 20
    record = await resumed(server.model(), store, id)
    assert budget / 2 < server.bill <= budget
    assert (set(server.submitted.values()), "budget exceeded" in record.result[-1]) == ({1}, True)


async def test_a_parked_batch_keeps_its_part_of_a_named_budget_from_other_runs(server, store):
    budget, limits = subflows.Budget("team", cost=20 * FULL_PRICE / 2), Limits(max_output_tokens=100)
    server.holds, ids = True, []
    for _ in range(2):
        async with Session(server.model(), store=store, budget=budget, limits=limits) as session:
            ids.append(await session.start(fan_out, 40))
            await session.wait(ids[-1], "paused")
    assert 0.5 < sum(server.sizes) * 100 * 10e-6 / 2 / budget.cost <= 1  # were each answer as long as its cap
    server.holds = False
    for id in ids:
        await resumed(server.model(), store, id)
    async with Session(FakeModel(), store=store) as session:
        assert (await session.spent(budget)).cost == pytest.approx(server.bill)
    assert budget.cost / 2 < server.bill <= budget.cost


async def test_a_batch_holds_no_slot(server):
    server.holds = True

    async def main(ctx):
        batched = ctx.agent("batched", "0")
        await ctx.agent("direct", "1", model=FakeModel())
        server.holds = False
        return (await batched).unwrap()

    async with Session(server.model(), limits=Limits(max_concurrency=1)) as session:
        with anyio.fail_after(30):
            assert await session.run(main) == "re: 0"


def test_only_the_makers_own_apis_take_batch_and_it_is_in_no_fingerprint():
    for make in (
        lambda: subflows.LiteLLM("gemini/gemini-2.5-flash", batch=True),
        lambda: subflows.OpenAICompatible("any", base_url="http://127.0.0.1:1", batch=True),
        lambda: by_name("local", batch=True),
    ):
        with pytest.raises(UsageError, match="can't be sent in batches"):
            make()
    model = subflows.Anthropic("claude-sonnet-4-5", batch=True)
    assert (model.identity, model.config().options) == (
        subflows.Anthropic("claude-sonnet-4-5").identity,
        {"batch": True},
    )
