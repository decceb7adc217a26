import datetime
import inspect

import pytest

import subflows
from subflows.testing import FakeModel

pytestmark = pytest.mark.anyio

CASES = {
    "date": ("2024-02-29", "2025-02-29"),
    "time": ("09:30:00+01:00", "noon"),
    "date-time": ("2025-03-04T09:30:00Z", "next Tuesday"),
    "duration": ("PT1H30M", "3 days"),
    "uuid": ("2eb8aa08-aa98-11ea-b4aa-73b441d16380", "order-17"),
    "email": ("ada@example.com", "Ada <ada@example.com>"),
    "idn-email": ("zoë@example.com", "ask @zoë"),
    "hostname": ("example.com", "the main server"),
    "ipv4": ("192.0.2.1", "192.0.2.256"),
    "ipv6": ("2001:db8::1", "2001:::1"),
    "uri": ("https://example.com/a?b=c", "example.com"),
    "iri": ("https://example.com/köln", "see the website"),
}
DATE = {"type": "string", "format": "date"}


async def check_each(ctx, cases):
    kinds = []
    for format, texts in cases.items():
        for text in texts:
            result = await ctx.agent(f"{format}/{text}", f'["{text}"]', {"items": {"format": format}})
            kinds.append(result.error_kind)
    return kinds


@pytest.mark.parametrize("in_script", [False, True])
async def test_an_answer_must_fit_its_format(in_script):
    workflow = subflows.Script(inspect.getsource(check_each)) if in_script else check_each
    echo = FakeModel(lambda request: request.prompt)
    kinds = await subflows.run(workflow, CASES, model=echo, limits=subflows.Limits(output_retries=0))
    assert kinds == [None, "output"] * len(CASES)


async def test_a_graphs_model_is_shown_the_format_and_repairs_its_answer():
    replies = iter(['"next Tuesday"', '"2025-03-04"'])
    fake = FakeModel(lambda request: next(replies))
    node = {"id": "due", "type": "agent", "config": {"prompt": "When?", "output_schema": DATE}}
    assert (await subflows.run(subflows.Graph({"nodes": [node]}), model=fake))["due"] == "2025-03-04"
    assert "is not a valid date, such as 2025-01-28" in fake.requests[1].messages[-1]["content"]


@pytest.mark.parametrize(
    "rules",
    [
        *({"format": format} for format in CASES),
        {"format": "date", "pattern": "^2031-"},
        {"format": "email", "pattern": "@acme\\.org$"},
        {"format": "email", "maxLength": 14},
        {"format": "uri", "minLength": 30},
        {"format": "time", "pattern": "^23:"},
    ],
    ids=str,
)
async def test_an_invented_answer_fits_its_format(rules):
    async def main(ctx):
        return (await ctx.agent("a", "Go.", {"type": "array", "items": {"type": "string", **rules}})).unwrap()

    assert len(await subflows.run(main, model=FakeModel(), limits=subflows.Limits(output_retries=0))) == 3


async def test_a_question_keeps_its_own_rules_in_any_process(tmp_path):
    async def main(ctx):
        handles = [ctx.ask("day", "Which day?", DATE), ctx.ask("hour", "When?", datetime.time)]
        return [result.unwrap() for result in await ctx.wait(handles)]

    store = tmp_path / "runs.db"
    async with subflows.Session(FakeModel(), store=store) as own, subflows.Session(FakeModel(), store=store) as other:
        id = await own.start(main)
        await own.wait(id, until="paused")
        for session in (own, other):
            with pytest.raises(subflows.UsageError, match="not a valid date"):
                await session.answer(id, "day", "next Tuesday")
        await other.answer(id, "hour", "09:30")
        await other.answer(id, "day", "2025-03-04")
        assert (await own.wait(id)).result == ["2025-03-04", datetime.time(9, 30)]
