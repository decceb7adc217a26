import copy
import dataclasses
import pickle

import pytest

import subflows
from subflows import Limits, UsageError


@pytest.mark.parametrize(
    "fields",
    [{"max_concurrency": 0}, {"max_jobs": -1}, {"max_jobs": 1.5}, {"max_turns": True}, {"timeout": float("nan")},
     {"timeout": "5"}, {"max_job": 1}, {"token_budget": 10**400}, {"timeout": -(10**5000)}],
    ids=lambda fields: next(iter(fields)),
)  # fmt: skip
def test_a_bad_limit_is_named(fields):
    with pytest.raises(UsageError, match=next(iter(fields))):
        Limits(**fields)


@pytest.mark.anyio
@pytest.mark.parametrize(
    "copied", [lambda limits: limits, copy.deepcopy, dataclasses.replace, lambda x: pickle.loads(pickle.dumps(x))]
)
async def test_a_run_overrides_only_the_fields_that_it_sets(model, copied):
    async def flow(ctx):
        return ctx.limits

    async with subflows.Session(model, limits=Limits(max_turns=3, max_jobs=5, max_depth=2)) as session:
        limits = await session.run(flow, limits=copied(Limits(max_turns=25, max_jobs=None)))
    assert limits == Limits(max_depth=2)


@pytest.mark.anyio
@pytest.mark.parametrize(
    "changed",
    [
        lambda limits: dataclasses.replace(limits, max_jobs=7),
        lambda limits: dataclasses.replace(dataclasses.replace(limits, max_jobs=6), max_jobs=7),
        lambda limits: Limits(**dataclasses.asdict(limits) | {"max_jobs": 7}),
    ],
)
async def test_a_changed_copy_lifts_no_limit_of_the_session(model, changed):
    async def flow(ctx):
        return ctx.limits

    async with subflows.Session(model, limits=Limits(cost_budget=1, max_depth=2)) as session:
        of_run = await session.run(flow, limits=changed(Limits(max_turns=3)))
        of_child = await session.child(limits=changed(Limits(max_turns=3))).run(flow)
    assert of_run == of_child == Limits(cost_budget=1, max_depth=2, max_turns=3, max_jobs=7)
