"""Tables go into `ctx.map` as rows, and come out of `to_frame`."""

import dataclasses
import datetime
import decimal
import enum
import subprocess
import sys
import tracemalloc
import uuid

import anyio
import numpy
import pydantic
import pytest

import subflows
from subflows import LimitError, Limits, UsageError
from subflows.core.tables.reading import read_items
from subflows.core.values import as_json
from subflows.testing import FakeModel, reply

pandas, polars, pyarrow = map(pytest.importorskip, ("pandas", "polars", "pyarrow"))
pytestmark = pytest.mark.anyio

NOON = datetime.datetime(2026, 1, 2, 12, tzinfo=datetime.UTC)


@pytest.fixture(params=[pandas.DataFrame, polars.DataFrame, pyarrow.table], ids=["pandas", "polars", "arrow"])
def make(request):
    return request.param


def rows_of(table):
    return list(read_items("a test", table))


async def same(ctx, item):
    return item


async def say(ctx, item):
    return (await ctx.agent("say", f"{item}")).unwrap()


def framed(workflow, items, **options):
    return lambda ctx: ctx.map("rows", workflow, items, **options).to_frame()


def names(items, **options):
    async def main(ctx):
        return [result.name async for _, result in ctx.map("rows", say, items, ordered=True, **options)]

    return main


def test_rows_are_plain_values_with_none_for_gaps(make):
    row = {
        "n": 7, "x": 1.5, "text": "007", "yes": True, "at": NOON, "day": NOON.date(), "price": decimal.Decimal("1.10"),
        "span": datetime.timedelta(1), "tags": ["a"], "place": {"zip": 1},
    }  # fmt: skip
    full, empty = rows_of(make({name: [cell, None] for name, cell in row.items()}))
    assert full == row
    assert list(map(type, full.values())) == list(map(type, row.values()))
    assert empty == dict.fromkeys(row)
    assert rows_of(make({"x": [float("nan")]})) == [{"x": None}]


def test_what_only_pandas_has():
    table = pandas.DataFrame({"id": [5, 6], 0: pandas.array([1, None]), "size": pandas.cut([1, 9], [0.5, 2.5])})
    table["tags"] = [numpy.array([1.5, numpy.nan]), pandas.NA]
    rows = [{"id": 5, 0: 1, "size": "(0.5, 2.5]", "tags": [1.5, None]}, {"id": 6, 0: None, "size": None, "tags": None}]
    assert rows_of(table) == rows_of(table.set_index("id")) == rows_of(table.set_axis(["a", "a"])) == rows


def test_series_and_arrays_give_their_values():
    for kind in (pandas.Series, pandas.Index, polars.Series, pyarrow.array, numpy.array):
        assert repr(rows_of(kind([1.5, float("nan")]))) == "[1.5, None]"
    assert repr(rows_of(numpy.eye(2, dtype=int))) == "[[1, 0], [0, 1]]"


def test_a_large_table_is_read_in_slices(make):
    table = make({"n": numpy.arange(500_000)})
    rows_of(table[:1])  # for its imports
    tracemalloc.start()
    try:
        assert next(iter(read_items("a test", table))) == {"n": 0}
        assert tracemalloc.get_traced_memory()[1] < 500_000
    finally:
        tracemalloc.stop()
    assert rows_of(table[:600]) == [{"n": n} for n in range(600)]


@pytest.mark.parametrize(
    ("items", "key", "message"),
    [
        ("abc", None, "was given text"),
        (b"abc", None, "was given text"),
        ({"a": 1}, None, r"Pass its \.items\(\)"),
        (polars.LazyFrame({"a": [1]}), None, r"Pass its \.collect\(\)"),
        (pandas.DataFrame([[1, 2]], columns=["a", "a"]), None, "two columns of one name"),
        (pyarrow.table([[1], [2]], names=["a", "a"]), None, "two columns of one name"),
        (pandas.DataFrame({"id": [1]}), "ID", "unknown key column of map 'rows': 'ID'. Choose from 'id'"),
        ([{"id": 1}], "ID", "unknown key column"),
        (pandas.DataFrame({"id": [*range(600), 3]}), "id", "key 3 twice.* row 600"),
        (polars.DataFrame({"id": [*range(600), 3]}), lambda row: row["id"], "key 3 twice.* row 600"),
        (pyarrow.table({"id": ["a", None]}), "id", "got None.* row 1"),
        ([numpy.nan], float, "got nan"),
    ],
)
async def test_mistakes_cost_nothing(session, model, items, key, message):
    with pytest.raises(UsageError, match=message):
        await session.run(names(items, key=key))
    assert not model.requests


async def test_keys_and_items_have_one_name_whoever_holds_them(session, make):
    keys = [numpy.int64(11), uuid.UUID(int=1), numpy.datetime64("2026-01-02"), pandas.Timestamp(NOON)]
    assert await session.run(names([{"id": key} for key in keys], key="id")) == [
        "rows/11", f"rows/{keys[1]}", "rows/2026-01-02", "rows/2026-01-02T12:00:00+00:00",
    ]  # fmt: skip
    expected = await session.run(names([{"id": 11, "at": None}]))
    assert await session.run(names([{"id": numpy.int64(11), "at": pandas.NaT}])) == expected
    assert await session.run(names(make({"id": [11], "at": [None]}))) == expected


class Mood(enum.Enum):
    GLAD = "glad"


class Label(pydantic.BaseModel):
    mood: Mood
    stars: int
    on: datetime.date


async def test_to_frame_adds_the_results_to_the_rows_in_their_order(make):
    last_is_done = anyio.Event()

    async def label(ctx, row):
        if row["id"] == 1:
            await last_is_done.wait()
        await say(ctx, row)
        if row["id"] == 3:
            last_is_done.set()
        return Label(mood="glad", stars=6 // (row["id"] - 2), on=NOON.date())

    table = make({"id": [1, 2, 3]})
    model = FakeModel(lambda request: reply("ok", cost=0.25))
    frame = await subflows.run(framed(label, table, key="id"), model=model)
    assert type(frame) is type(table)
    good = {"mood": "glad", "on": NOON.date(), "error": None, "cost": 0.25}
    first, failed, last = rows_of(frame)
    assert (first, last) == ({"id": 1, "stars": -6, **good}, {"id": 3, "stars": 6, **good})
    assert failed == {**dict.fromkeys(first), "id": 2, "error": failed["error"], "cost": 0.25}
    assert failed["error"].startswith("ZeroDivisionError")
    assert list(first) == ["id", "mood", "stars", "on", "error", "cost"]
    assert rows_of(table) == [{"id": 1}, {"id": 2}, {"id": 3}]


async def test_to_frame_keeps_the_index_and_the_types_of_pandas(session):
    async def double(ctx, row):
        return {"twice": 2 * row["n"]}

    table = pandas.DataFrame({"n": [1, None, 3], "kind": pandas.Categorical(["a", "b", "a"])}, [9, 4, 9])
    frame = await session.run(framed(double, table))
    pandas.testing.assert_frame_equal(frame[["n", "kind"]], table)
    assert frame["twice"].tolist() == [2, pandas.NA, 6]


async def test_no_column_is_overwritten(session, make):
    async def clash(ctx, row):
        return {"text": "new", "output_text": "own", "cost": 5}

    frame = await session.run(framed(clash, make({"text": ["old"], "error": ["typo"]})))
    assert rows_of(frame) == [
        {"text": "old", "error": "typo", "output_output_text": "new", "output_text": "own", "output_cost": 5,
         "map_error": None, "cost": 0},
    ]  # fmt: skip


@pytest.mark.parametrize("make", [polars.DataFrame, pyarrow.table])
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([1, 2.5], [1, 2.5]),
        ([[], ["a"]], [[], ["a"]]),
        ([None, {"a": 1}], [None, {"a": 1}]),
        ([1, "a"], ["1", "a"]),
        ([{"a": 1}, {"b": 2}], ['{"a":1}', '{"b":2}']),
        ([[1], ["a"]], ["[1]", '["a"]']),
        ([2**200, object()], [str(2**200), "<object>"]),
    ],
)
async def test_outputs_that_share_no_type_become_text(session, make, cells, expected):
    async def pick(ctx, row):
        return {"cell": cells[row["n"]]}

    frame = await session.run(framed(pick, make({"n": [0, 1]})))
    assert [row["cell"] for row in rows_of(frame)] == expected


async def test_no_rows_or_no_outputs(session, make):
    table = make({"n": [1]})
    empty = await session.run(framed(same, table[:0]))
    assert (len(empty), read_items("a test", empty).columns) == (0, ["n", "error", "cost"])
    [row] = rows_of(await session.run(framed(lambda ctx, row: row["m"], table)))
    assert row == {"n": 1, "error": "KeyError: 'm'", "cost": 0}


async def test_other_items_give_pandas(session):
    async def feed():
        yield dataclasses.make_dataclass("Row", ["n"])(1)
        yield {"n": 2}

    async def change(ctx, row):
        if isinstance(row, dict):
            row["n"] = None

    assert (await session.run(framed(change, feed())))["n"].tolist() == [1, 2]
    frame = await session.run(framed(say, ["a", "a"]))
    assert frame[["item", "output"]].to_numpy().tolist() == [["a", "re: a"]] * 2
    frame = await session.run(framed(say, pandas.Series(["a"], [7], name="text")))
    assert frame.loc[7, ["text", "output"]].tolist() == ["a", "re: a"]
    assert list(await session.run(framed(say, []))) == ["error", "cost"]


async def test_to_frame_never_gives_a_part_of_the_table(session):
    with pytest.raises(LimitError, match="stopped before its end"):
        await session.run(framed(say, polars.DataFrame({"n": range(5)})), limits=Limits(max_jobs=2))

    async def late(ctx):
        results = ctx.map("rows", say, [1, 2])
        await anext(results)
        await results.to_frame()

    with pytest.raises(UsageError, match="has been read already"):
        await session.run(late)


async def test_a_run_that_returns_its_frame_is_stored_and_resumes(model, make, tmp_path):
    async def year(ctx, row):
        await say(ctx, row)
        return (row["at"] or default).year

    main, default = framed(year, make({"at": [NOON, None]})), None
    async with subflows.Session(model, store=tmp_path / "runs.db") as session:
        first = await session.wait(await session.start(main))
        assert [row["output"] for row in rows_of(first.result)] == [2026, None]
        assert "NaN" not in as_json(first.result)
    default = datetime.date(1999, 1, 1)
    async with subflows.Session(model, store=tmp_path / "runs.db") as session:
        await session.resume(first.id, main)
        assert [row["output"] for row in rows_of((await session.wait(first.id)).result)] == [2026, 1999]
    assert len(model.requests) == 2


def test_a_list_needs_no_table_library_and_to_frame_says_so_before_paying():
    program = """
import sys, subflows
from subflows.testing import FakeModel
sys.modules["pandas"] = None
async def say(ctx, n): return await ctx.agent("say", "p")
async def main(ctx):
    [pair async for pair in ctx.map("a", say, [{"id": 1}], key="id")]
    await ctx.map("b", say, [1]).to_frame()
try:
    subflows.run_sync(main, model=(model := FakeModel()))
except subflows.UsageError as error:
    print(len(model.requests), {"narwhals", "numpy", "polars", "pyarrow"} & set(sys.modules), error)
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert printed.startswith("1 set() to_frame() of map 'b' needs pandas")
