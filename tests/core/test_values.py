import dataclasses
import datetime
import json

import numpy
import pydantic
import pytest

import subflows
from subflows.core import values
from subflows.testing import FakeModel, call
from tests.graphs.shapes import node

pytestmark = pytest.mark.anyio


@dataclasses.dataclass
class Box:
    inside: object


class Client:
    def __repr__(self):
        return "Client(key='sk-secret')"

    __str__ = __repr__


def returning(value):
    async def main(ctx):
        return value

    return main


@pytest.mark.parametrize(
    ("value", "data"),
    [
        (numpy.int64(2), 2),
        ([numpy.float32(0.5), numpy.longdouble(2), numpy.bool_(True)], [0.5, 2.0, True]),
        (numpy.arange(2000).reshape(2, -1), [list(range(1000)), list(range(1000, 2000))]),
        (numpy.array(["2025-03-04T09:30", "NaT"], "datetime64[ns]"), ["2025-03-04T09:30:00", None]),
        ({numpy.int64(1): Box(numpy.uint8(3)), datetime.date(2025, 3, 4): 1}, {"1": {"inside": 3}, "2025-03-04": 1}),
        ({"a": 1, "b": 2}.values(), [1, 2]),
        (ValueError("no such row"), "ValueError: no such row"),
    ],
    ids=lambda each: type(each).__name__,
)
async def test_a_stored_result_is_its_data(value, data, tmp_path):
    async with subflows.Session(FakeModel(), store=tmp_path / "runs.db") as session:
        id = (await session.wait(await session.start(returning(value)))).id
    async with subflows.Session(FakeModel(), store=tmp_path / "runs.db") as session:
        assert (await session.inspect(id)).result == data


def test_a_table_keeps_its_labels_and_its_gaps():
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame({"n": pandas.array([1, None]), "at": pandas.to_datetime(["2025-03-04", None])}, ["a", "b"])
    shown = {"n": {"a": 1, "b": None}, "at": {"a": "2025-03-04T00:00:00", "b": None}}
    assert json.loads(values.as_json(table)) == shown
    assert values.as_json(pandas.Series([1, 2], ["a", "a"])) == '[["a",1],["a",2]]'
    assert values.encode({"n": pandas.NA, "at": [pandas.NaT]}) == '{"n":null,"at":[null]}'
    assert values.as_json(pandas.Series([1.5, None], pandas.to_datetime([None, "2025-03-04"]))) == (
        '{"None":1.5,"2025-03-04T00:00:00":null}'
    )
    for missing in (pandas.NA, pandas.NaT):
        nested = [{missing}, pydantic.create_model("Row", at=(object, ...))(at=missing)]
        assert values.encode(nested) == values.as_json(nested) == '[[null],{"at":null}]'


def test_nan_is_a_missing_value_where_the_type_has_no_nan():
    assert values.decode(values.encode([numpy.nan, "a"]), list[str | None]) == [None, "a"]
    assert numpy.isnan(values.decode("NaN", float | None))
    with pytest.raises(ValueError, match="valid string"):
        values.decode("NaN", str)


def test_a_result_that_is_bytes_is_rebuilt_as_the_same_bytes():
    assert values.from_shown(json.loads(values.as_json(b"abcd")), bytes) == b"abcd"


@pytest.mark.parametrize("value", [Client(), Box(iter([1])), b"\xff"], ids=lambda each: type(each).__name__)
async def test_a_result_that_is_no_data_fails_a_stored_run(value, tmp_path):
    with pytest.raises(subflows.UsageError, match="result can't be stored as JSON"):
        await subflows.run(returning({"value": value}), model=FakeModel(), store=tmp_path / "runs.db")


async def test_a_subflow_may_give_any_object_and_its_record_shows_only_the_type(session):
    async def main(ctx):
        result = await ctx.workflow("open", returning([Client(), Box(iter([1, 2]))]))
        return list(result.output[1].inside)

    record = await session.wait(await session.start(main))
    assert (record.result, record.jobs["open"].output) == ([1, 2], '["<Client>",{"inside":"<list_iterator>"}]')


async def test_a_scripts_subflow_is_shown_as_data(session):
    source = """
from dataclasses import dataclass
import datetime

@dataclass
class Due:
    day: datetime.date
    tags: set

async def inner(ctx):
    return Due(datetime.date(2025, 3, 4), {"a"})

async def main(ctx):
    return (await ctx.workflow("inner", inner)).ok
"""
    record = await session.wait(await session.start(subflows.Script(source)))
    assert record.jobs["inner"].output == '{"day":"2025-03-04","tags":["a"]}'


async def test_a_script_or_a_graph_gets_a_saved_workflows_data_or_a_failure():
    saved = {"count": returning(numpy.arange(2)), "open": returning(Client())}
    script = subflows.Script("return [(r.output, r.ok) for r in await ctx.wait(ctx.workflow(n, n) for n in input)]")
    assert await subflows.run(script, list(saved), model=FakeModel(), saved=saved) == [[[0, 1], True], [None, False]]
    graph = subflows.Graph({"nodes": [node("a", "workflow", name="open")]})
    with pytest.raises(subflows.GraphError, match="Client, which is neither text nor data"):
        await subflows.run(graph, model=FakeModel(), saved=saved)


async def test_numpy_numbers_work_wherever_numbers_do(tmp_path):
    two = numpy.int64(2)

    def double(number: int) -> int:
        return two * number

    async def main(ctx, input):
        ctx.emit("seen", [two])
        rows = ctx.map("keyed", lambda ctx, row: returning(row)(ctx), numpy.arange(2), key=lambda row: row)
        names = sorted([result.path async for _, result in rows])
        jobs = [ctx.step("step", double, input["n"], key=two), ctx.tool("tool", "double", {"number": two})]
        jobs += [ctx.agent("agent", "Go.", int, tools=["double"], key=two), ctx.workflow("script", script, [two])]
        return names + [result.unwrap() for result in await ctx.wait(jobs)]

    def model(request):
        last = request.messages[-1]
        return last["content"] if last["role"] == "tool" else call("double", number=2)

    script = subflows.Script("return input[0] * 2")
    async with subflows.Session(FakeModel(model), tools=[double], store=tmp_path / "runs.db") as session:
        record = await session.wait(await session.start(main, {"n": two}))
        emitted = [event.data["value"] async for event in session.events(record.id) if event.type == "emit"]
    assert (record.result, emitted) == (["keyed/0", "keyed/1", 4, 4, 4, 4], [[2]])


@pytest.mark.parametrize(
    ("rows", "fix"), [(iter([1]), "make it a list"), (numpy.arange(2), "tolist")], ids=["it", "np"]
)
async def test_an_input_that_a_resume_could_not_get_back_is_refused(rows, fix, tmp_path):
    with pytest.raises(subflows.UsageError, match=fix):
        await subflows.run(lambda ctx, input: None, {"rows": rows}, model=FakeModel(), store=tmp_path / "runs.db")


async def test_a_runners_answer_that_is_no_data_fails_its_job():
    async def main(ctx):
        return [(await ctx.agent(name, "Go.", profile=name)).output for name in ("number", "client")]

    answers = {"number": numpy.int64(2), "client": Client()}
    profiles = [subflows.Profile(name, runner=lambda request: answers[request.name]) for name in answers]
    assert await subflows.run(main, model=FakeModel(), profiles=profiles) == ["2", None]


async def test_a_step_never_runs_on_arguments_that_changed_after_its_call(session):
    async def main(ctx):
        batch = [1, 2]
        handle = ctx.step("total", sum, batch)
        batch.clear()
        return (await handle).error

    assert "changed before it began" in await session.run(main)
