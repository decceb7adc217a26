import json
import subprocess
import sys

import anyio
import pytest

from subflows import Graph, Session, UsageError
from subflows.testing import FakeModel, call
from tests.graphs.shapes import answer, chain, edge, node, node_events
from tests.stage import Stage

pytestmark = pytest.mark.anyio

KILLED = """
import json, os, signal, sys, anyio, subflows
from tests.graphs.test_stored import reply
from subflows.testing import FakeModel
store, graph, at = sys.argv[1:]

def die(*_):
    os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))

def mortal(request):
    if f"{request.name}:{len(request.messages)}" == at:
        die()
    return reply(request)

async def main():
    async with subflows.Session(FakeModel(mortal), store=store) as session:
        die(await session.wait(await session.start(subflows.Graph(json.loads(graph))), "paused"))
anyio.run(main)
"""
ADD = [
    {"op": "add", "path": "/nodes/-", "value": node("extra", prompt="extra {{ n }}")},
    {"op": "add", "path": "/edges/-", "value": edge("planner", "extra")},
    {"op": "add", "path": "/edges/-", "value": edge("extra", "gate")},
]
GRAPH = chain(
    node("count", "set", values={"n": "lookup('n', 0) + 1"}),
    node("draft", prompt="v{{ n }}"),
    node("planner", can_patch=True),
    node("gate", "ask", prompt="Send {{ draft }}?"),
    node("done", "end", output="{{ draft }}, {{ extra }}, {{ gate }}"),
    edges=[edge("draft", "count", "n < 3", loop=True)],
)


def reply(request):
    if request.name == "planner" and len(request.messages) == 1:
        return call("patch_workflow", operations=ADD)
    return answer(request)


@pytest.mark.parametrize(
    ("at", "left"),
    [
        ("draft#2:1", ["draft#2", "draft#3", "planner", "planner", "extra"]),
        ("planner:3", ["planner", "extra"]),
        ("extra:1", ["extra"]),
        ("the gate", []),
    ],
)
def test_a_killed_graph_resumes_without_repeating_a_finished_node(tmp_path, at, left):
    store, model = tmp_path / "runs.db", FakeModel(reply)
    killed = subprocess.run([sys.executable, "-c", KILLED, store, json.dumps(GRAPH), at], capture_output=True)
    assert (killed.returncode != 0, killed.stderr) == (True, b"")

    async def main():
        async with Session(model, store=store) as session:
            id = await session.resume("workflow-1")
            assert (await session.wait(id, "paused")).questions["gate"].text == "Send re: v3?"
            await session.answer(id, "gate", "yes")
            return (await session.wait(id)).result

    assert anyio.run(main, backend="trio" if len(left) % 2 else "asyncio") == "re: v3, re: extra 3, yes"
    assert [request.name for request in model.requests] == left


@pytest.mark.parametrize("parked", [False, True])
@pytest.mark.parametrize(
    ("given", "status", "ran", "event"),
    [
        ("retry", "completed", ["flaky#2", "next", "tidy"], "completed"),
        ("skip", "completed", ["tidy"], None),
        ("continue", "completed", ["tidy"], "failed"),
        ("fail", "failed", [], "failed"),
    ],
)
async def test_each_answer_to_a_paused_failure(tmp_path, parked, given, status, ran, event):
    def once(request):
        return 1 / 0 if len(model.requests) == 1 else "fine"

    graph = chain(node("flaky"), node("next"), failure="pause")
    graph["nodes"].append(node("tidy"))
    graph["edges"].append(edge("flaky", "tidy", when="always"))
    model = FakeModel(once)

    async def go_on(session):
        await session.answer(id, "flaky#failed", given)
        record = await session.wait(await session.resume(id) if parked else id)
        assert (record.status, record.agents["flaky"].status) == (status, "failed")
        assert sorted(request.name for request in model.requests[1:]) == ran
        assert [data for _, data in await node_events(session, id) if data["node"] == "flaky"][-1].get(
            "status"
        ) == event
        if given == "fail":
            assert (await session.wait(await session.resume(id))).status == "completed"

    async with Session(model, store=tmp_path / "runs.db") as session:
        id = await session.start(Graph(graph))
        assert "ZeroDivisionError" in (await session.wait(id, "paused")).questions["flaky#failed"].text
        if not parked:
            await go_on(session)
            return
    async with Session(model, store=tmp_path / "runs.db") as session:
        await go_on(session)


async def test_a_resume_repeats_only_the_failure_that_ended_the_run(tmp_path):
    broken = {"a", "b", "b#2", "c", "c#2"}
    model = FakeModel(lambda request: 1 / (request.name not in broken))
    graph = chain(node("a"), node("b"), retry={"max_attempts": 2}, edges=[edge("b", "c", when="failure")])
    graph["nodes"].append(node("c"))
    async with Session(model, store=tmp_path / "runs.db") as session:
        id = await session.start(Graph(graph))
        assert (await session.wait(id)).status == "failed"
        broken.clear()
        model.requests.clear()
        assert (await session.wait(await session.resume(id))).status == "completed"
    assert [request.name for request in model.requests] == ["c#2"]


async def test_a_patch_to_a_branch_beside_holds_on_resume(tmp_path):
    def patch(request):
        if request.name == "planner" and len(request.messages) == 1:
            return call("patch_workflow", operations=[{"op": "add", "path": "/nodes/6/config/prompt", "value": "new"}])
        return "ok"

    graph = chain(node("a"), node("b"), node("c"), node("planner", can_patch=True), node("held-2"))
    graph["nodes"] += [node("held-1"), node("beside"), node("gate", "ask", prompt="?")]
    graph["edges"] += [edge("held-1", "beside"), edge("beside", "gate")]
    async with Session(model := Stage(patch), store=tmp_path / "runs.db") as session:
        id = await session.start(Graph(graph))
        await model.called("held-2")
        model.release("held-1", "held-2")
        await session.wait(id, "paused")
        assert model.requests[-1].prompt == "new"
    async with Session(model := Stage(patch), store=tmp_path / "runs.db") as session:
        assert (await session.wait(await session.resume(id), "paused")).agents["beside"].reused
    assert model.requests == []


async def test_functions_come_from_the_host_again(tmp_path):
    nodes = node("gate", "ask", prompt="?"), node("f", "function", name="f", input="gate")
    graph = Graph(chain(*nodes), functions={"f": str.upper})
    async with Session(FakeModel(), store=tmp_path / "runs.db", saved={"mine": graph}) as session:
        await session.wait(id := await session.start(graph), "paused")
    async with Session(FakeModel(), store=tmp_path / "runs.db") as session:
        await session.answer(id, "gate", "yes")
        with pytest.raises(UsageError, match="Pass it in again"):
            await session.resume(id)
    async with Session(FakeModel(), store=tmp_path / "runs.db", saved={"mine": graph}) as session:
        assert (await session.wait(await session.resume(id))).result["f"] == "YES"
