"""A map stops when too many of its items fail."""

import anyio
import pytest

import subflows
from subflows import LimitError, UsageError
from subflows.testing import FakeModel

pytestmark = [pytest.mark.anyio, pytest.mark.fake_clock]


def count(workflow, items=range(300), **options):
    """A workflow that gives how many items completed."""

    async def main(ctx):
        return sum([result.ok async for _, result in ctx.map("rows", workflow, items, **options)])

    return main


def failing_unless(is_good):
    async def row(ctx, n):
        return (await ctx.agent("say" if is_good(n) else "fail", f"{n}")).unwrap()

    return row


@pytest.mark.parametrize("ordered", [False, True])
async def test_a_typo_costs_fifty_calls_however_slow_one_of_them_is(session, model, ordered):
    async def typo(ctx, n):
        result = await ctx.agent("say", f"{n}")
        await anyio.sleep(100 if n == 7 else 0)
        return result.outptu

    with pytest.raises(LimitError, match=r"first 50 items .* \(50 of 50\): AttributeError.*outptu") as caught:
        await session.run(count(typo, ordered=ordered))
    assert len(model.requests) == 50
    assert isinstance(caught.value.__cause__.__cause__, AttributeError)


async def test_one_slow_success_among_the_first_fifty_lets_the_map_go_on(session):
    async def row(ctx, n):
        result = await ctx.agent("say" if n == 7 else "fail", "p")
        await anyio.sleep(100 if n == 7 else 0)
        return result.unwrap()

    assert await session.run(count(row, range(90))) == 1


async def test_fifty_work_until_one_has_completed(session):
    begun = []

    async def row(ctx, n):
        begun.append(anyio.current_time())
        await anyio.sleep(10 if n == 0 else 100)

    await session.run(count(row, range(120)))
    assert [round(at - begun[0]) for at in begun] == [0] * 50 + [10] * 70


async def test_items_that_send_nothing_prove_nothing_either_way(session, model):
    async def picky(ctx, n):
        return await failing_unless(bool)(ctx, 1 // (n >= 60))

    assert await session.run(count(picky, range(70))) == 10

    async def skipping(ctx, n):
        return None if n == 0 else await failing_unless(lambda n: False)(ctx, n)

    with pytest.raises(LimitError, match=r"commonest error \((\d+) of \1\): job 'fail' failed"):
        await session.run(count(skipping, range(1000)))
    assert len(model.requests) < 200


@pytest.mark.parametrize("wait", [lambda ctx: ctx.ask("q", "Well?"), lambda ctx: ctx.sleep("nap", 3600)])
async def test_items_that_wait_leave_room_for_others(session, wait):
    async def inner(ctx, _):
        await wait(ctx)

    async def row(ctx, n):
        return await count(inner, [n])(ctx)

    record = await session.wait(await session.start(count(row, range(70))), "paused")
    assert len(record.jobs) == 3 * 70


async def test_an_early_item_that_waits_for_a_person_has_not_failed(session):
    async def row(ctx, n):
        await failing_unless(lambda n: n == 0)(ctx, n)
        return (await ctx.ask("q", "Well?")).unwrap()

    id = await session.start(count(row, range(90), key=str))
    assert len((await session.wait(id, "paused")).agents) == 90
    await session.answer(id, "rows/0/q", "yes")
    assert (await session.wait(id)).result == 1


@pytest.mark.parametrize("items", [range(100), "unsized"])
@pytest.mark.parametrize(("most", "stops"), [(10, False), (9, True), (0.1, False), (0.09, True), (0, True)])
async def test_a_count_or_a_share(session, items, most, stops):
    items = iter(range(100)) if items == "unsized" else items
    main = count(failing_unless(lambda n: n % 10 != 9), items, max_failures=most, window=1)
    if stops:
        with pytest.raises(LimitError, match=f"more than max_failures={most}.*the model broke"):
            await session.run(main)
    else:
        assert await session.run(main) == 90


async def test_a_share_holds_for_a_few_items_of_unknown_number(session):
    with pytest.raises(LimitError, match="1 of its items failed"):
        await session.run(count(failing_unless(bool), iter(range(3)), max_failures=0.25))


async def test_none_allows_any_number(session):
    assert await session.run(count(failing_unless(lambda n: False), range(60), max_failures=None)) == 0


@pytest.mark.parametrize("most", [-1, 1.0, True, "10%", float("nan")])
async def test_a_wrong_value_is_refused(session, most):
    with pytest.raises(UsageError, match="max_failures of map 'rows' must be"):
        await session.run(count(failing_unless(bool), max_failures=most))


async def test_a_retry_goes_on_although_all_that_it_sends_fails_again(session, model):
    main = count(failing_unless(lambda n: n in (0, 70)), range(71))
    id = await session.start(main)
    assert (await session.wait(id)).result == 2
    assert await session.run(main, reuse=id) == 2
    assert len(model.requests) == 71 + 69


def test_a_stopped_map_resumes_without_paying_again(tmp_path):
    model, field = FakeModel(), "outptu"

    async def row(ctx, n):
        return getattr(await ctx.agent("say", f"{n}"), field)

    async def both():
        nonlocal field
        async with subflows.Session(model, store=tmp_path / "runs.db") as session:
            id = await session.start(main := count(row, range(60)))
            assert (await session.wait(id)).status == "failed"
            field = "output"
            await session.resume(id, main)
            return (await session.wait(id)).result

    assert anyio.run(both) == len(model.requests) == 60
