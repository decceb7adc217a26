"""Graphs that a model hands to the toolkit."""

import json

import pytest

from subflows import Limits, Session, Toolkit
from subflows.testing import FakeModel
from tests.graphs.shapes import answer, chain, edge, node

pytestmark = pytest.mark.anyio


async def start(session, graph, approve=None, **arguments):
    return json.loads(await Toolkit(session, approve).call("start_workflow", {"graph": graph, **arguments}))


async def test_it_is_approved_and_runs_and_resumes_with_none_of_its_code_in_the_host(tmp_path, monkeypatch):
    monkeypatch.delattr("subflows_sandbox.shared.graphs.evaluator.Evaluator._compile")
    graph = chain(
        node("json", prompt="{{ input | upper }} é", output_schema={"type": "object"}),
        node("vars", "set", values={"long": "json.words.filter(w, w.matches('^[A-Z]+$'))"}),
        node("gate", "ask", prompt="{{ long | tojson }}?", output_schema={"type": "boolean"}),
        node("done", "end", output="{{ long[0] }} {{ gate }}"),
    )
    shown = []
    async with Session(FakeModel(answer), store=tmp_path / "runs.db") as session:
        id = (await start(session, json.dumps(graph), lambda it: shown.append(it.source) or True, input="tides"))["id"]
        assert (await session.wait(id, "paused")).questions["gate"].text == '["TIDES"]?'
    async with Session(FakeModel(answer), store=tmp_path / "runs.db") as session:
        await session.answer(id, "gate", True)
        assert (await session.wait(await session.resume(id))).result == "TIDES True"
    assert json.loads(shown[0])["sandbox"] is True


async def test_it_names_only_what_the_host_offered(session):
    graph = chain(node("f", "function", name="f"), node("h", "http", url="{{ input }}"), sandbox=False)
    error = (await start(session, graph))["error"]
    assert all(why in error for why in ("unknown function", "no host is allowed"))
    graph = chain(
        node("a", model="dear/model", attachments="'a.txt'", prompt="{{ 1 +"), node("w", "workflow", name="x")
    )
    error = (await start(session, graph))["error"]
    assert all(why in error for why in ("unknown model", "attach files", "bad template", "unknown saved workflow"))
    assert "max_script_source" in (await start(session, chain(node("a", prompt="x" * 200_000))))["error"]
    assert len(session.workflows) == 0


NESTED = "[0,1,2,3,4,5,6,7,8,9].map(a, " * 7 + "1" + ")" * 7


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(
    ("graph", "limit"),
    [
        (chain(node("a", prompt="{{ input ** (input ** input) }}")), "max_script_cpu"),
        (chain(node("a", prompt="{{ 'x' * 10 ** 10 }}")), "max_script_memory"),
        (chain(node("a", prompt="{{ 'x' * input ** 7 }}")), "max_script_result"),
        (chain(node("a", "set", values={"x": NESTED})), "max_script_cpu"),
        (chain(node("a", "note"), edges=[edge("a", "a", loop=True)], max_steps=10**9), "max_script_jobs"),
        (chain(*(node(f"a{i}") for i in range(33))), "max_script_jobs"),
    ],
)
async def test_it_cannot_stall_the_host_or_fill_its_memory(graph, limit):
    async with Session(FakeModel(), limits=Limits(max_script_cpu=0.3)) as session:
        assert limit in (await session.wait((await start(session, graph, input=9))["id"])).error
