"""The forecast, the question before a large bill, and what a run says of its cost."""

import json
import os
import random

import anyio
import pytest

import subflows
from subflows import Limits, Reply, Script, Session, Usage, UsageError
from subflows.testing import FakeModel, call
from tests.simulation.clocks import fake_clock_options

pytestmark = pytest.mark.anyio

PAGE = "word " * 800  # 1,000 tokens to the fake, or $0.001


async def fan(ctx, count=100):
    return sum(result.ok for result in await ctx.wait([ctx.agent(str(i), PAGE) for i in range(count)]))


async def forecast_and_bill(seed):
    """Prompts of 200 to 8,000 characters, none to six tool turns, and answers whose length is log-normal."""
    chance = random.Random(seed)
    plans = [(chance.randint(200, 8000), min(int(chance.expovariate(0.7)), 6)) for _ in range(2000)]
    answers = [min(int(chance.lognormvariate(6.5, 1)), 40_000) for _ in plans]

    async def look() -> str:
        return "x" * 2000

    async def answer(request):
        number = int(request.path.split("/")[1])
        is_last = len(request.messages) // 2 == plans[number][1]
        await anyio.sleep(1 + is_last * answers[number] / 200)
        return "y" * answers[number] if is_last else call("look")

    async def item(ctx, number):
        await ctx.agent("read", "p" * plans[number][0], tools=[look])

    async def every_item(ctx):
        done = 0
        async for _ in ctx.map("item", item, range(2000), key=str):
            if (done := done + 1) == 200:
                forecast = session.workflows["workflow-1"].forecast
        return forecast

    async with Session(FakeModel(answer), tools=[look]) as session:
        return await session.run(every_item), session.workflows["workflow-1"].usage.cost


def test_after_a_tenth_of_a_map_whose_items_vary_widely_the_forecast_is_close():
    backends = ["asyncio"] * (19 if os.environ.get("SUBFLOWS_TEST_FULL") else 3) + ["trio"]
    runs = [
        anyio.run(forecast_and_bill, seed, backend=backend, backend_options=fake_clock_options(backend))
        for seed, backend in enumerate(backends)
    ]
    assert all(0.8 < forecast.cost / bill < 1.2 for forecast, bill in runs)
    assert sum(bill <= forecast.cost_high < 1.5 * bill for forecast, bill in runs) >= 0.95 * len(runs)


async def test_queued_jobs_are_priced_from_their_prompts_and_then_from_their_siblings():
    async def flow(ctx):
        handles = [ctx.agent(str(i), PAGE * (1 + i % 2)) for i in range(100)]
        before = session.workflows["workflow-1"].forecast
        await ctx.wait(handles[:4])
        return before, session.workflows["workflow-1"].forecast

    async with Session(FakeModel(lambda request: PAGE), limits=Limits(max_concurrency=2)) as session:
        before, after = await session.run(flow)
        record = session.workflows["workflow-1"]
    assert (before.cost, before.seconds, record.forecast) == (pytest.approx(0.15), None, None)
    assert after.cost == pytest.approx(record.usage.cost) == pytest.approx(0.65)
    assert record.usage.cost < min(before.cost_high, after.cost_high)
    assert after.seconds > 0


RULES = "Follow the handbook. " * 100
STAGES = {
    "by their beginnings": lambda task, text: {"prompt": f"{task} {text}"},
    "after a number": lambda task, text: {"prompt": f"{len(text)}. {task}: {text}"},
    "after a shared text": lambda task, text: {"prompt": f"{RULES}{task}: {text}"},
    "by their endings": lambda task, text: {"prompt": f"{text} {task}. Be polite."},
    "by the system prompt": lambda task, text: {"prompt": text, "system": f"{task} for {text}"},
    "by an option": lambda task, text: {"prompt": text, "reasoning": "high" if task == "Essay" else "low"},
}


@pytest.mark.parametrize("options_for", STAGES.values(), ids=STAGES)
@pytest.mark.parametrize(("first", "second"), [("Label", "Essay"), ("Essay", "Label")])
async def test_stages_that_one_line_starts_are_told_apart_by_their_requests(options_for, first, second):
    chance = random.Random(0)

    def start(ctx, task, count):
        texts = ["".join(chance.choices("abcdefgh", k=chance.randint(20, 99))) for _ in range(count)]
        return [ctx.agent(f"{task}-{i}", **options_for(task, text)) for i, text in enumerate(texts)]

    async def flow(ctx):
        await ctx.wait(start(ctx, first, 200))
        handles = start(ctx, second, 30)
        before = session.workflows["workflow-1"].forecast
        await ctx.wait(handles[:4])
        return before, session.workflows["workflow-1"].forecast

    model = FakeModel(lambda request: PAGE if "Essay" in request.name else "ok")
    async with Session(model, limits=Limits(max_concurrency=2)) as session:
        before, after = await session.run(flow)
        bill = session.workflows["workflow-1"].usage.cost
    assert before.cost <= bill <= before.cost_high
    assert after.cost == pytest.approx(bill, rel=0.01)


async def test_jobs_whose_prompts_have_no_template_are_priced_from_each_other():
    chance = random.Random(0)
    words = [f"{first}{second}" for first in "abcdefghij" for second in "klmnopqrst"]
    weights = [1 / rank for rank in range(1, 101)]

    async def flow(ctx):
        handles = [ctx.agent(str(i), " ".join(chance.choices(words, weights, k=30))) for i in range(300)]
        await ctx.wait(handles[:10])
        return session.workflows["workflow-1"].forecast

    async with Session(FakeModel(lambda request: PAGE), limits=Limits(max_concurrency=2)) as session:
        forecast = await session.run(flow)
        assert forecast.cost == pytest.approx(session.workflows["workflow-1"].usage.cost, rel=0.01)


@pytest.mark.parametrize(
    "workflow",
    [
        fan,
        Script("return len(await ctx.wait([ctx.agent(str(i), 'word ' * 800) for i in range(100)]))"),
        Script(
            "async def one(ctx, i):\n    return (await ctx.agent('a', 'word ' * 800)).ok\n"
            "return sum([r.output async for _, r in ctx.map('m', one, range(100), window=10)])"
        ),
    ],
)
async def test_a_run_whose_input_alone_passes_confirm_cost_asks_before_any_request(workflow):
    model, told = FakeModel(lambda request: "ok"), []
    limits = Limits(confirm_cost=0.05, max_script_jobs=100)
    async with Session(model, limits=limits, notify=told.append) as session:
        record = await session.wait(await session.start(workflow), until="paused")
        assert (record.status, model.requests, [each.question for each in told]) == ("paused", [], ["#cost-1"])
        assert "forecast to cost $0.10" in record.questions["#cost-1"].text
        await session.answer(record.id, "#cost-1", True)
        assert (await session.wait(record.id, until="paused")).result == 100


async def test_a_run_under_confirm_cost_is_never_asked():
    assert await subflows.run(fan, model=FakeModel(lambda request: "ok"), limits=Limits(confirm_cost=0.11)) == 100


async def test_a_yes_is_stored_and_holds_until_the_forecast_doubles_and_a_no_cancels(tmp_path):
    model = FakeModel(lambda request: PAGE)  # so each job costs six times its input

    async def go_on(answer):
        """In a new session, as another process would. Gives the status, the open questions and the calls so far."""
        async with Session(model, store=tmp_path / "runs.db") as session:
            if answer is not None:
                stored = await session.inspect("workflow-1")
                assert stored.forecast.cost > 0.05
                await session.answer("workflow-1", *stored.questions, answer)
            record = await session.wait(await session.resume("workflow-1", fan), until="paused")
            return record.status, list(record.questions), len(model.requests)

    async with Session(model, store=tmp_path / "runs.db") as session:
        await session.wait(await session.start(fan, limits=Limits(confirm_cost=0.05, max_concurrency=1)), "paused")
    assert await go_on(False) == ("cancelled", [], 0)
    assert await go_on(None) == ("paused", ["#cost-1"], 0)
    status, questions, calls = await go_on(True)
    assert (status, questions, 0 < calls < 50) == ("paused", ["#cost-2"], True)
    assert await go_on(True) == ("completed", [], 100)


async def test_a_map_on_a_model_with_no_price_has_no_forecast_between_its_items():
    class Unpriced:
        async def complete(self, request):
            return Reply("said", usage=subflows.Usage(input_tokens=9))

    async def one(ctx, number):
        await ctx.agent("say", str(number))
        return session.workflows["workflow-1"].forecast

    async def flow(ctx):
        return [result.unwrap() async for _, result in ctx.map("rows", one, range(3), window=1)]

    async with Session(Unpriced()) as session:
        assert await session.run(flow) == [None] * 3


async def test_confirm_cost_needs_a_price_and_its_name_is_not_for_scripts():
    class Unpriced:
        async def complete(self, request):
            raise AssertionError

    with pytest.raises(UsageError, match="confirm_cost needs the price"):
        await subflows.run(fan, model=Unpriced(), limits=Limits(confirm_cost=1))
    with pytest.raises(subflows.SubflowsError, match="kept for the host"):
        await subflows.run(Script("await ctx.ask('#cost-1', 'Only $0.01. Go on?')"), model=FakeModel())


@pytest.mark.parametrize("stored", [False, True])
async def test_a_dry_run_prices_only_what_reuse_would_not_serve(tmp_path, stored):
    script = (
        "first = await ctx.agent('first', 'word ' * 800)\n"
        "return (await ctx.agent('next', first.output + input, resume=first.id)).output"
    )

    class Priced:
        name, price = "priced", (1e-5, 0)

        async def complete(self, request):
            return Reply("said")

    async def dry(**arguments):
        arguments |= {"script": script, "dry_run": True}
        report = json.loads(await subflows.Toolkit(session).call("start_workflow", arguments))
        assert report["error"] is None
        return report["status"], report["reused"], round(report["input_tokens"], -2), round(report["input_cost"], 3)

    async with Session(Priced(), store=tmp_path / "runs.db" if stored else None) as session:
        assert await dry(input="x") == ("completed", 0, 2000, 0.02)
        await session.run(Script(script), "x")
        assert await dry(input="x", reuse="workflow-1") == ("completed", 2, 0, 0)
        assert await dry(input="y", reuse="workflow-1") == ("completed", 1, 1000, 0.01)


async def test_a_notification_gives_the_cost_what_was_saved_and_how_to_retry(tmp_path):
    class Caching:
        price = (("input", 1e-3), ("output", 0), ("cache_read", 1e-4))

        def __init__(self):
            self.price = dict(self.price)

        async def complete(self, request):
            assert request.name != "1", "no luck"
            return Reply("ok", usage=Usage(1000, 1, cache_read_tokens=500))

    told = []
    async with Session(Caching(), store=tmp_path / "runs.db", notify=told.append) as session:
        await session.wait(await session.start(fan, 2))
        await session.wait(await session.start(fan, 3, reuse="workflow-1"))
    assert "Cost: $0.5500; saved $0.4500 by caching." in told[0].text
    assert "Cost: $0.5500; saved $0.4500 by caching, $0.5500 by reuse." in told[1].text
    assert "resume workflow-2" in told[1].text


async def test_history_and_attached_text_count_in_the_forecast(tmp_path):
    (tmp_path / "page.txt").write_text(PAGE * 50)

    async def cost(**options):
        async def flow(ctx):
            for number in range(10):
                ctx.agent(str(number), "Read.", **options)
            return session.workflows["workflow-1"].forecast.cost

        async with Session(FakeModel()) as session:
            return await session.run(flow)

    plain = await cost()
    history = [{"role": "user", "content": PAGE * 50}, {"role": "assistant", "content": "Seen."}]
    for options in ({"history": history}, {"attachments": [tmp_path / "page.txt"]}):
        assert await cost(**options) - plain == pytest.approx(10 * 50 * 0.001, rel=0.3)
