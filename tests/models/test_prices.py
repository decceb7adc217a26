import copy
import dataclasses
import json
import subprocess
import sys

import pytest

import subflows
from subflows import Reply, Usage, UsageError
from subflows.models.pricing.counts import Counts
from subflows.models.pricing.prices import Price, Prices
from subflows.models.profiles.table import profile_of

pytestmark = pytest.mark.anyio

M = 1_000_000


async def test_the_table_prices_caches_long_prompts_tiers_and_batches():
    """By the providers' price pages: Sonnet 5.5 at $2 and $10, and GPT-6.2 Sol at the same, doubled past 272,000."""
    claude = Prices("claude-sonnet-5-5", provider="anthropic")
    usage = await claude.usage(Counts(4 * M, M, cache_read=M, cache_write=2 * M, cache_write_1h=M, reasoning=7))
    assert usage == Usage(4 * M, M, pytest.approx(2 + 0.1 + 2.5 + 4 + 10), M, 2 * M, 7)
    assert (await claude.usage(Counts(M, M, batch=True))).cost == pytest.approx(6)
    assert await claude.highest() == (2.5e-6, 10e-6)

    gpt = Prices("gpt-6.2-sol", address="https://api.openai.com/v1", options={"service_tier": "priority"})
    assert (await gpt.usage(Counts(1000))).cost == pytest.approx(0.004)
    assert (await gpt.usage(Counts(1000, service_tier="default"))).cost == pytest.approx(0.002)
    assert (await gpt.usage(Counts(M, service_tier="default"))).cost == pytest.approx(4)
    assert await gpt.highest() == (10e-6, 30e-6)


async def test_a_given_price_goes_before_a_reported_cost_and_that_before_the_table():
    given = Price.of({"input": 2, "output": 3, "cache_read": 1})
    counts = Counts(10, 1, cache_read=4, cache_write=1, cost=0.5)
    assert (await Prices("gpt-4o", provider="openai", given=given).usage(counts)).cost == 5 * 2 + 4 + 2 + 3
    assert (await Prices("gpt-4o", provider="openai").usage(counts)).cost == 0.5


@pytest.mark.parametrize("where", [{"provider": "openai"}, {"address": "https://example.invalid/v1"}, {}])
async def test_a_model_that_is_not_listed_has_an_unknown_cost(where):
    prices = Prices("a-model-of-tomorrow", **where)
    usage = await prices.usage(Counts(10, 5))
    assert (usage, usage.cost_known, await prices.highest()) == (Usage(10, 5, 0.0), False, None)
    assert not (Usage(1, 1, 1.0) + usage).cost_known
    assert not copy.deepcopy(usage).cost_known
    assert len(dataclasses.asdict(usage)) == 6


@pytest.mark.parametrize(
    "price", [(1,), (1, None), "3,15", {"input": 1}, {"input": 1, "output": 1, "cached": 1}, (-1, 1)]
)
def test_a_bad_price_is_refused(price):
    with pytest.raises(UsageError, match="price"):
        subflows.LiteLLM("x/y", price=price)


class Mine:
    def __init__(self, price=None):
        self.price = price

    async def complete(self, request):
        return Reply("ok", usage=Usage(100, 10, 0.0, 60, 20, 5))


async def test_usage_keeps_its_parts_and_whether_its_cost_is_known_in_scripts_events_and_the_store(tmp_path):
    script = subflows.Script("usage = (await ctx.agent('a', 'x')).usage\nreturn (usage + usage).cache_read_tokens")
    priced = subflows.Profile("priced", model=Mine({"input": 1, "output": 2, "cache_read": 0.5}))
    async with subflows.Session(Mine(), profiles=[priced], store=tmp_path / "runs.db") as session:
        assert await session.run(script) == 120
        await session.run(lambda ctx: ctx.wait(ctx.agent("a", "x", profile="priced")))
        known, unknown = await session.runs()
        ended = [event.data["usage"] async for event in session.events(unknown.id) if event.type == "run.ended"]
    assert (known.usage, known.usage.cost_known) == (Usage(100, 10, 40 + 30 + 20, 60, 20, 5), True)
    assert (unknown.usage, unknown.usage.cost_known) == (Usage(100, 10, 0, 60, 20, 5), False)
    assert unknown.jobs["a"].usage.cost_known is False
    assert ended == [dataclasses.asdict(unknown.usage) | {"cost_known": False}]


def test_the_command_line_says_unknown_until_it_is_given_a_price(tmp_path):
    from tests.models.servers import Direct, Say

    def cli(*words):
        done = subprocess.run([sys.executable, "-m", "subflows", *words], cwd=tmp_path, capture_output=True, text=True)
        return done.stdout + done.stderr

    (tmp_path / "one.script").write_text("await ctx.agent('a', 'x')")
    with Direct(Say("ok", usage=(M, M))) as server:
        run = ("run", "one.script", "--model", "served", "--base-url", server.url)
        shown = [cli(*run), cli("show", "workflow-1"), cli("runs")]
        assert [("unknown" in text, "$0.0000" in text) for text in shown] == [(True, False)] * 3
        assert json.loads(cli("show", "workflow-1", "--json"))["usage"]["cost_known"] is False
        assert "$18.0000" in cli(*run, "--price", "3,15")
        assert "such as 3,15" in cli(*run, "--price", "3")


async def test_every_listed_model_costs_what_the_lists_own_arithmetic_gives():
    from genai_prices import Usage as Used
    from genai_prices import calc_price
    from genai_prices.data import providers

    shapes = [Counts(1000, 50), Counts(300_000, 700, 100_000, 50_000, 20_000), Counts(9000, 5, 4000, batch=True)]
    compared = 0
    for provider in providers:
        for model in provider.models[::5]:
            prices = Prices(model.id, provider=provider.id)
            for counts in shapes if await prices.highest() else ():
                used = Used(
                    input_tokens=counts.input,
                    output_tokens=counts.output,
                    cache_read_tokens=counts.cache_read,
                    cache_write_tokens=counts.cache_write,
                    cache_write_1h_tokens=counts.cache_write_1h,
                )
                context = {"processing": "batch"} if counts.batch else {}
                listed = calc_price(used, model.id, provider_id=provider.id, price_context=context).total_price
                cost = (await prices.usage(counts)).cost - profile_of(model.id).search_fee
                assert cost == pytest.approx(float(listed)), (provider.id, model.id, counts)
                compared += 1
    assert compared > 500
