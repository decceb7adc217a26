"""A graph's map has the window, the limits and the memory of `ctx.map`."""

import pytest

from subflows import Graph, Limits, ProviderError, Session
from subflows.core.records import run_of
from subflows.testing import FakeModel, reply
from tests.graphs.shapes import chain, node

pytestmark = pytest.mark.anyio

ITEMS = list(range(300))
RETRIED = {"retry": {"max_attempts": 2}}


@pytest.fixture(autouse=True)
def little_is_kept(monkeypatch):
    for name, value in {"JOBS_KEPT": 20, "JOBS_AT_ONCE": 10, "BACKLOG": 40}.items():
        monkeypatch.setattr(f"subflows.core.waiting.eviction.{name}", value)
    monkeypatch.setattr("subflows.store.reading.replays.READ_AT_ONCE", 10)


def each(type="agent", **options):
    return node("each", "map", over="input", node={"type": type, "config": {"prompt": "{{ item }}"}, **options})


async def test_it_holds_a_window_of_items_and_gives_every_output_in_order():
    in_memory = []

    def answer(request):
        in_memory.append(len(run_of(session.workflows["workflow-1"]).jobs))
        return request.prompt

    async with Session(FakeModel(answer)) as session:
        result = await session.run(Graph(chain(each())), ITEMS)
    assert result["each"] == list(map(str, ITEMS))
    assert 100 < max(in_memory) < 200


async def test_a_resume_serves_every_try_of_every_item(tmp_path):
    def answer(request):
        if request.name == "each-7":
            raise ProviderError("refused")
        return request.prompt

    graph = Graph(chain(each(**RETRIED), node("go", "ask", prompt="Go?")))
    async with Session(FakeModel(answer), store=tmp_path / "runs.db") as session:
        id = await session.start(graph, ITEMS)
        record = await session.wait(id, until="paused")
        assert [record.jobs[f"each/each-7{suffix}"].status for suffix in ("", "#2")] == ["failed", "completed"]
    model = FakeModel()
    async with Session(model, store=tmp_path / "runs.db") as session:
        await session.answer(id, "go", "yes")
        record = await session.wait(await session.resume(id))
    assert (record.result["each"], list(model.requests)) == (list(map(str, ITEMS)), [])


async def test_a_budget_fails_it_although_its_items_may_fail(tmp_path):
    model = FakeModel(lambda request: reply(request.prompt, input_tokens=90, output_tokens=10))
    async with Session(model, store=tmp_path / "runs.db") as session:
        id = await session.start(Graph(chain(each(failure="continue"))), ITEMS, limits=Limits(token_budget=5000))
        record = await session.wait(id)
        assert (record.status, record.error_kind) == ("failed", "budget")
        record = await session.wait(await session.resume(id, limits=Limits(token_budget=None)))
    assert record.result["each"] == list(map(str, ITEMS))
    assert len(model.requests) == len(ITEMS)


async def test_all_its_questions_are_open_at_once():
    async with Session(FakeModel()) as session:
        record = await session.wait(await session.start(Graph(chain(each("ask"))), ITEMS), until="paused")
        assert set(record.questions) == {f"each/each-{index}" for index in ITEMS}
