"""`ctx.map` in a script. Most sources also run as plain functions, which must give the same."""

import textwrap

import anyio
import anyio.to_thread
import pytest

import subflows
from subflows import LimitError, Limits, Script
from subflows.core.records import run_of
from subflows.scripts.bridge import Bridge
from subflows.testing import FakeModel

pytestmark = pytest.mark.anyio

PRELUDE = """
import asyncio, dataclasses, datetime, enum, itertools
from subflows import LimitError, UsageError

async def echo(ctx, item):
    return item

async def ask_model(ctx, item):
    return (await ctx.agent("a", f"about {item}")).unwrap()

async def collect(results):
    seen = []
    try:
        async for item, result in results:
            seen.append([item, result.path, result.status])
    except Exception as error:
        seen.append(f"{type(error).__name__}: {error}")
    return seen

async def main(ctx, input):
"""


def source(body):
    return PRELUDE + textwrap.indent(textwrap.dedent(body), "    ")


ALIKE = {
    "default keys": """
        Row = dataclasses.make_dataclass("Row", ["a", "b"])
        Kind = enum.Enum("Kind", "one two")
        noon = datetime.datetime(2026, 1, 2, 12, tzinfo=datetime.UTC)
        items = [1, 1, 1.0, True, None, "é", (1, [2]), {"b": 1, 2: 3}, {3, 1}, b"x", Row(1, {2}), Kind.two, noon, 1]
        return [result.path async for _, result in ctx.map("m", echo, items, ordered=True)]""",
    "failures": """
        async def invert(ctx, n): return 1 / n
        return await collect(ctx.map("m", invert, [1, 0, 2], key=str, ordered=True))""",
    "a repeated key": 'return await collect(ctx.map("m", ask_model, [1, 2, 1, 3], key=int, ordered=True))',
    "a bad key": 'return await collect(ctx.map("m", echo, [1], key=lambda n: None))',
    "a key that stops": 'return await collect(ctx.map("m", echo, [1], key=lambda n: next(iter([]))))',
    "an error in the items": 'return await collect(ctx.map("m", echo, (6 // n for n in [1, 2, 0]), ordered=True))',
    "no items": 'return await collect(ctx.map("m", echo, []))',
    "the window": """
        numbers = itertools.count()
        async for n, _ in ctx.map("m", ask_model, numbers, window=3, ordered=True):
            if n == 4:
                return next(numbers)""",
    "the order of settling": """
        gate, seen = asyncio.Event(), []
        async def one(ctx, n):
            if n == 0:
                await gate.wait()
        async for n, _ in ctx.map("m", one, [0, 1]):
            seen.append(n)
            gate.set()
        return seen""",
    "a feed that waits for results": """
        queue, seen = asyncio.Queue(), []
        async def feed():
            yield 0
            while (n := await queue.get()) < 4:
                yield n
            raise ValueError("dry")
        try:
            async for n, result in ctx.map("m", ask_model, feed()):
                seen.append(result.path)
                queue.put_nowait(n + 1)
        except ValueError:
            return seen""",
    "closing": """
        seen = []
        async def feed():
            try:
                for n in itertools.count():
                    yield n
            finally:
                seen.append("closed")
        results = ctx.map("m", echo, feed(), window=2, ordered=True)
        seen.append((await anext(results))[0])
        await results.aclose()
        return seen + await collect(results)""",
    "maps in a map": """
        async def row(ctx, n): return await collect(ctx.map("in", ask_model, range(n), key=int, ordered=True))
        return [result.output async for _, result in ctx.map("m", row, [1, 2, 3], window=1)]""",
    "handles and contexts that outlive their items": """
        async def leak(ctx, n): return ctx, ctx.agent("a", "x")
        kept = [result.output async for _, result in ctx.map("m", leak, range(9), key=int, window=1)]
        winner, rest = await ctx.wait([handle for _, handle in kept], "first")
        kept[0][0].log("late")
        return [winner.path, len([result async for result in ctx.as_completed(rest)])]""",
    "text": """
        try:
            ctx.map("m", echo, "abc")
        except UsageError as error:
            return str(error)[:60]""",
    "a column as the key": """
        rows = [{"id": 1}, {"id": datetime.date(2026, 1, 2)}, {"di": 2}]
        return [await collect(ctx.map(f"m{len(items)}", ask_model, items, key="id", ordered=True))
                for items in (rows[:1] + rows[2:], [1])] + [
                result.path async for _, result in ctx.map("dates", ask_model, rows[:2], key="id", ordered=True)]""",
    "a typo in every item": """
        async def typo(ctx, n):
            await ctx.agent("a", "p")
            raise ValueError("typo")
        seen = await collect(ctx.map("m", typo, range(300)))
        return [len(seen), seen[-1][:10], "(50 of 50)" in seen[-1], "ValueError: typo" in seen[-1]]""",
    "too many failures": """
        async def invert(ctx, n): return 1 / n
        seen = await collect(ctx.map("m", invert, [0, 1, 0, 2], window=1, max_failures=1))
        return [*seen[:-1], seen[-1][:100]]""",
    "items that wait make room": """
        begun, all_begun = [], asyncio.Event()
        async def one(ctx, n):
            question = ctx.ask("q", "Well?")
            begun.append(n)
            if len(begun) == 70:
                all_begun.set()
            await all_begun.wait()
        return len(await collect(ctx.map("m", one, range(70))))""",
    "mistakes": """
        seen = []
        for arguments, options in [
            ((echo, 5), {}), ((echo, []), {"window": 0}), ((echo, []), {"key": 1}), ((echo, {"a": 1}), {}),
            ((echo, []), {"max_failures": 1.5}), ((echo, []), {"max_failures": "some"}),
        ]:
            try:
                ctx.map("m", *arguments, **options)
            except UsageError as error:
                seen.append(str(error))
        return seen""",
}


@pytest.mark.parametrize("body", ALIKE.values(), ids=list(ALIKE))
async def test_a_script_maps_as_a_function_does(body):
    exec(source(body), names := {"__name__": __name__.partition(".")[0]})
    # The sources use asyncio's queues and events, so the function needs its loop, whichever the test has.
    expected = await anyio.to_thread.run_sync(lambda: subflows.run_sync(names["main"], model=FakeModel()))
    assert await subflows.run(Script(source(body)), model=FakeModel(), limits=Limits(max_script_jobs=99)) == expected


async def test_the_cap_on_agents_stops_an_endless_map():
    script = Script(source('return await collect(ctx.map("m", ask_model, itertools.count(), window=2))'))
    *done, error = await subflows.run(script, model=(model := FakeModel()), limits=Limits(max_script_jobs=5))
    assert (len(done), len(model.requests)) == (5, 5)
    assert error.startswith("LimitError: map 'm' stopped before its end")


async def test_the_cap_on_subflows_stops_an_endless_map():
    script = Script(source('async for _ in ctx.map("m", echo, itertools.count()): pass'))
    with pytest.raises(LimitError, match=r"stopped before its end.*max 1024"):
        await subflows.run(script, model=FakeModel())


async def test_finished_items_leave_memory_unless_the_script_holds_them(monkeypatch):
    body = """
        kept = []
        async def long(ctx, n):
            kept.append(ctx.agent("a", "x" * 500_000))
            await kept[-1] if input else await kept.pop()
            return "y" * 500_000
        return sum([result.ok async for _, result in ctx.map("m", long, range(100), window=2)])"""
    sizes, close = [], Bridge._close
    monkeypatch.setattr(Bridge, "_close", lambda self: (sizes.append(len(self.jobs)), close(self)))
    options = {"model": FakeModel(lambda request: "ok"), "limits": Limits(max_script_jobs=100, max_script_memory=2**25)}
    assert await subflows.run(Script(source(body)), False, **options) == 100
    assert sizes[0] < 10
    with pytest.raises(LimitError, match="max_script_memory"):
        await subflows.run(Script(source(body)), True, **options)


async def test_a_map_that_is_left_with_break_is_let_go():
    body = """
        async def long(ctx, n): return "y" * 500_000
        for turn in range(100):
            async for _ in ctx.map(f"m{turn}", long, range(2)):
                break
        return turn"""
    limits = Limits(max_script_memory=2**25)
    assert await subflows.run(Script(source(body)), model=FakeModel(), limits=limits) == 99


async def test_a_saved_workflow_gets_typed_items_that_are_not_trusted(tmp_path):
    async def double(ctx, n: int):
        return n * 2

    async def reader(ctx, path):
        return (await ctx.agent("a", "Read it.", attachments=path)).unwrap()

    (tmp_path / "secret.txt").write_text("secret")
    body = """
        doubled = [result.output async for _, result in ctx.map("d", "double", ["1", 2], ordered=True)]
        errors = [result.error async for _, result in ctx.map("r", "reader", [input])]
        return doubled, errors[0], await collect(ctx.map("bad", "double", [1, "x", 3], key=str))"""
    async with subflows.Session(FakeModel(), saved={"double": double, "reader": reader}) as session:
        doubled, error, (first, mistake) = await session.run(Script(source(body)), str(tmp_path / "secret.txt"))
    assert (doubled, first) == ([2, 4], [1, "bad/1", "completed"])
    assert "a script or a model wrote" in error
    assert mistake.startswith("UsageError: the input does not fit 'double'")


async def test_a_map_pauses_for_a_question_and_a_new_row_costs_one_call(tmp_path):
    body = """
        async def one(ctx, n):
            if n == "ask":
                await ctx.ask("q", "Well?")
            return await ask_model(ctx, n)
        return len(await collect(ctx.map("m", one, input, key=str)))"""
    async with subflows.Session(model := FakeModel(), store=tmp_path / "runs.db") as session:
        id = await session.start(Script(source(body)), [1, "ask", 2])
        assert (await session.wait(id, until="paused")).status == "paused"
        await session.answer(id, "m/ask/q", "yes")
        assert (await session.wait(id)).result == 3
        assert await session.run(Script(source(body)), [0, 1, 2], reuse=id) == 3
    assert len(model.requests) == 4


async def test_a_default_window_grows_when_an_endpoint_has_room(model):
    source = """
    async def row(ctx, number):
        if number == 199:
            await ctx.agent("last", "p")
        await ctx.agent("held", "p")
    return len([each async for each in ctx.map("rows", row, range(200), key=str, max_failures=None)])
    """
    async with subflows.Session(model, limits=subflows.Limits(cost_budget=5)) as session:
        id = await session.start(subflows.Script(source))
        await model.called("rows/0/held")
        run_of(session.workflows[id]).jobs["rows/0"].item.widen_windows(100, 200)
        with anyio.fail_after(30):
            async for event in session.events(id):
                if event.path == "rows/199/last":
                    break
        assert not any(job.status == "completed" for job in session.workflows[id].jobs.values())
