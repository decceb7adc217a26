"""`ctx.map` runs a subflow for each item, and reads its iterable only as its window has room."""

import itertools
import re

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import subflows
from subflows import LimitError, Limits, ProviderError, UsageError
from subflows.testing import FakeModel, reply
from tests.simulation.clocks import fake_clock_options
from tests.stage import statuses

pytestmark = [pytest.mark.anyio, pytest.mark.fake_clock]


async def say(ctx, item):
    return (await ctx.agent("say", f"{item}")).unwrap()


async def shrug(ctx, item):
    try:
        return (await ctx.agent("say", f"{item}")).output
    except LimitError:
        return None


async def nap(ctx, seconds):
    await anyio.sleep(seconds)
    return seconds


async def streamed(items):
    for item in items:
        yield item


async def trickled(items):
    for item in items:
        await anyio.sleep(0.001)
        yield item


@pytest.fixture(params=[iter, streamed, trickled])
def source(request):
    return request.param


def collect(workflow, items, into=None, **options):
    async def main(ctx):
        pairs = [] if into is None else into
        async for pair in ctx.map("rows", workflow, items, **options):
            pairs.append(pair)
        return pairs

    return main


async def test_each_item_comes_back_with_its_result(session, source):
    pairs = await session.run(collect(say, source(range(300)), key=str))
    assert {item: (result.path, result.output) for item, result in pairs} == {
        item: (f"rows/{item}", f"re: {item}") for item in range(300)
    }


async def test_an_empty_iterable_gives_nothing(session, source):
    assert await session.run(collect(say, source([]))) == []


async def test_a_failed_item_is_a_value(session):
    async def divide(ctx, item):
        return 6 // item

    pairs = await session.run(collect(divide, [2, 0, 3], ordered=True))
    assert [(result.output, result.error_kind) for _, result in pairs] == [(3, None), (None, "exception"), (2, None)]
    with pytest.raises(subflows.JobError) as caught:
        pairs[1][1].unwrap()
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


@pytest.mark.parametrize(("ordered", "expected"), [(False, [1, 2, 3]), (True, [3, 1, 2])])
async def test_order(session, source, ordered, expected):
    pairs = await session.run(collect(nap, source([3, 1, 2]), ordered=ordered))
    assert [item for item, _ in pairs] == expected


async def test_default_keys_follow_the_item_and_count_its_repeats(session):
    async def paths(items):
        return [result.path for _, result in await session.run(collect(say, items, ordered=True))]

    first, second = await paths([{"a": 1, "b": 2}, None])
    assert re.fullmatch("rows/[0-9a-f]{16}", first)
    assert (await paths(["new", None, {"b": 2, "a": 1}]))[1:] == [second, first]
    assert await paths([None] * 600) == [second] + [f"{second}#{n}" for n in range(2, 601)]


@pytest.mark.parametrize(
    ("items", "options", "message"),
    [
        ([*range(600), "0"], {"key": lambda item: item}, "has the key '0' twice"),
        ([1], {"key": lambda item: None}, "must be non-empty text, a number, a date or a UUID; got None"),
        ([1], {"key": lambda item: " "}, "must be non-empty text"),
        ([1], {"key": "id"}, "must be a function"),
        ([object()], {}, "Pass key="),
        ([1], {"window": 0}, "whole number above 0"),
        (7, {}, "iterable of items; got int"),
    ],
)
async def test_mistakes(session, items, options, message):
    with pytest.raises(UsageError, match=message):
        await session.run(collect(say, items, **options))


@pytest.mark.parametrize("name", ["rows", "rows/0", "rows/0/say"])
async def test_names_stay_unique_after_their_items_have_finished(session, name):
    async def main(ctx):
        await collect(say, range(1500), key=str)(ctx)
        ctx.agent(name, "again")

    with pytest.raises(UsageError, match=f"duplicate job name '{name}'"):
        await session.run(main)


async def test_after_break_started_items_finish_and_no_more_start(session, source):
    async def main(ctx):
        async for _ in ctx.map("rows", nap, source(itertools.count(1)), key=str, window=3):
            break
        await anyio.sleep(100)

    await session.run(main)
    assert statuses(session.workflows["workflow-1"]) == {f"rows/{n}": "completed" for n in (1, 2, 3)}


async def test_an_error_in_the_iterable_is_the_workflows(session, source):
    def rows():
        yield from (1, 2)
        raise OSError("the disk is gone")

    pairs = []
    with pytest.raises(OSError, match="the disk is gone"):
        await session.run(collect(say, source(rows()), pairs))
    assert sorted(result.output for _, result in pairs) == ["re: 1", "re: 2"]


async def test_results_arrive_while_the_iterable_waits(session):
    async def main(ctx):
        send, receive = anyio.create_memory_object_stream(1)
        with send, receive:
            await send.send(0)
            async for item, _ in ctx.map("rows", say, receive):
                await (send.send(item + 1) if item < 5 else send.aclose())
        return item

    assert await session.run(main) == 5


async def test_a_waiting_iterable_is_closed_with_its_workflow(session):
    closed = []

    async def rows():
        try:
            yield 1
            await anyio.sleep_forever()
        finally:
            closed.append(True)

    async def main(ctx):
        return (await anext(ctx.map("rows", say, rows())))[0]

    assert await session.run(main) == 1
    assert closed


async def test_one_map_feeds_another(session):
    async def main(ctx):
        drafts = (result.output async for _, result in ctx.map("draft", say, range(400)))
        return {result.output async for _, result in ctx.map("check", say, drafts)}

    assert await session.run(main) == {f"re: re: {n}" for n in range(400)}


@pytest.mark.parametrize("workflow", [say, shrug])
@pytest.mark.parametrize("limits", [Limits(max_jobs=10), Limits(token_budget=1000)], ids=["cap", "budget"])
async def test_a_limit_stops_the_reading(source, workflow, limits):
    model = FakeModel(lambda request: reply("ok", input_tokens=90, output_tokens=1))
    rows, pairs = itertools.count(), []
    with pytest.raises(LimitError, match=r"map 'rows' stopped before its end: .*(max_jobs|token_budget)"):
        await subflows.run(collect(workflow, source(rows), pairs, window=4), model=model, limits=limits)
    assert [result.output for _, result in pairs] == ["ok"] * len(model.requests)
    assert 10 <= len(pairs) < next(rows) < 20


async def test_an_outage_stops_the_reading():
    class Down:
        async def complete(self, request):
            raise ProviderError("overloaded", status=503)

    rows, pairs = iter(range(100)), []
    with pytest.raises(LimitError, match="outage_timeout"):
        await subflows.run(collect(shrug, rows, pairs, window=20), model=Down())
    assert (pairs, next(rows)) == ([], 20)


@pytest.mark.parametrize("limits", [Limits(max_jobs=0), Limits(token_budget=1)], ids=["cap", "budget"])
async def test_a_limit_inside_an_item_stops_only_that_item(session, limits):
    async def capped(ctx, item):
        return (await ctx.workflow("inner", say, item, limits=limits)).ok

    pairs = await session.run(collect(capped, range(3), window=1))
    assert [result.output for _, result in pairs] == [False] * 3


async def test_a_run_pauses_once_all_started_items_wait(session, source):
    async def approve(ctx, item):
        return (await ctx.ask("ok", "Well?")).unwrap()

    record = await session.wait(await session.start(collect(approve, source([1, 2]), key=str, ordered=True)), "paused")
    assert set(record.questions) == {"rows/1/ok", "rows/2/ok"}
    for name in list(record.questions):
        await session.answer(record.id, name, name)
    await session.wait(record.id)
    assert [result.output for _, result in record.result] == ["rows/1/ok", "rows/2/ok"]


async def test_an_event_gives_the_total(model):
    events = []
    await subflows.run(collect(say, [1, 2]), model=model, on_event=events.append)
    assert [event.data for event in events if event.type == "map.started"] == [{"name": "rows", "total": 2}]


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@settings(max_examples=60)
@given(
    naps=st.lists(st.integers(0, 5), max_size=30),
    window=st.integers(1, 8),
    ordered=st.booleans(),
    source=st.sampled_from([iter, streamed, trickled]),
    patience=st.sampled_from([0.5, 100]),
)
def test_every_item_is_given_once_within_the_window(backend, naps, window, ordered, source, patience):
    given_back, paths = [], set()

    def rows():
        for read, seconds in enumerate(naps, 1):
            assert read - len(given_back) <= window
            yield seconds

    async def main(ctx):
        pairs = ctx.map("rows", nap, source(rows()), window=window, ordered=ordered)
        while True:
            with anyio.move_on_after(patience):  # a wait that is cancelled loses nothing
                if (pair := await anext(pairs, None)) is None:
                    return
                assert pair[1].output == pair[0]
                given_back.append(pair[0])
                paths.add(pair[1].path)

    anyio.run(
        lambda: subflows.run(main, model=FakeModel()), backend=backend, backend_options=fake_clock_options(backend)
    )
    assert given_back == naps if ordered else sorted(given_back) == sorted(naps)
    assert len(paths) == len(naps)
