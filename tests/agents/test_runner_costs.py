import pytest

import subflows
from subflows.testing import FakeModel

pytestmark = pytest.mark.anyio


class Priced:
    name, price = "priced", (1e-6, 5e-6)

    async def complete(self, request):
        raise AssertionError("a runner's model is never called")


async def main(ctx):
    results = await ctx.wait([ctx.agent(f"job-{number}", "Go.", profile="mine") for number in range(4)])
    return [sum(result.ok for result in results), ctx.usage.cost, ctx.usage.cost_known]


SCRIPT = subflows.Script("""
results = await ctx.wait([ctx.agent(f"job-{number}", "Go.", profile="mine") for number in range(4)])
return [len(results), ctx.usage.cost, (results[0].usage + ctx.usage).cost_known]
""")


def profile(calls, cost=0.0, **options):
    async def runner(request):
        calls.append(request.name)
        return subflows.Reply("Done.", usage=subflows.Usage(1_000_000, 100_000, cost))

    return [subflows.Profile("mine", runner=runner, **options)]


@pytest.mark.parametrize("workflow", [main, SCRIPT], ids=["function", "script"])
@pytest.mark.parametrize(
    ("options", "outcome"),
    [({"model": Priced()}, [4, 6, True]), ({"model": Priced(), "cost": 2}, [4, 8, True]), ({}, [4, 0, False])],
)
async def test_a_runners_tokens_cost_what_it_says_or_its_models_price_or_are_unknown(workflow, options, outcome):
    assert await subflows.run(workflow, model=Priced(), profiles=profile([], **options)) == outcome


async def test_a_cost_budget_stops_a_runner_whose_model_has_a_price():
    profiles, limits = profile([], model=Priced()), subflows.Limits(cost_budget=1)
    assert await subflows.run(main, model=Priced(), profiles=profiles, limits=limits) == [1, 1.5, True]


async def test_a_cost_budget_refuses_a_runner_once_its_cost_proves_unknown():
    calls = []
    with pytest.raises(subflows.UsageError, match="reports only tokens"):
        await subflows.run(main, model=FakeModel(), profiles=profile(calls), limits=subflows.Limits(cost_budget=1))
    assert len(calls) == 1
