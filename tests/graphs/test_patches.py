import json

import pytest

from subflows import Graph, Limits, Profile, Session
from subflows.testing import FakeModel, call
from tests.graphs.shapes import answer, chain, edge, node, node_events, play

pytestmark = pytest.mark.anyio


def add(part, value):
    return {"op": "add", "path": f"/{part}/-", "value": value}


def joined(new):
    return [add("nodes", new), add("edges", edge("planner", new["id"]))]


def patching(*patches):
    """The planner sends these in turn, and then answers with all that it was told."""

    def reply(request):
        told = [message["content"] for message in request.messages if message["role"] == "tool"]
        if request.name != "planner":
            return answer(request)
        return call("patch_workflow", operations=patches[len(told)]) if len(told) < len(patches) else json.dumps(told)

    return reply


def wipe():
    """Not for this graph."""


async def test_an_agent_adds_a_node_after_itself_and_it_runs():
    def reply(request):
        if request.name != "planner" or len(request.messages) > 1:
            return answer(request)
        shown = dict(line.split(": ", 1) for line in request.prompt.splitlines()[-2:])
        assert [each["id"] for each in json.loads(shown["current_workflow"])["nodes"]] == ["first", "planner", "done"]
        new = node("json-extra", prompt="see {{ first }}", output_schema={"type": "object"})
        edges = [edge(json.loads(shown["current_node_id"]), "json-extra"), edge("json-extra", "done")]
        return call("patch_workflow", operations=[add("nodes", new), *(add("edges", each) for each in edges)])

    done = node("done", "end", output="{{ lookup('json-extra.n') }}")
    graph = Graph(chain(node("first"), node("planner", can_patch=True), done))
    async with Session(FakeModel(reply)) as session:
        record = await session.wait(await session.start(graph))
        (patched,) = [data for type, data in await node_events(session, record.id) if type == "graph.patched"]
    assert (record.result, list(record.agents)) == ("13", ["first", "planner", "json-extra"])
    assert (len(patched["operations"]), len(patched["nodes"]), len(patched["edges"])) == (3, 4, 4)
    assert len(graph.definition["nodes"]) == 3


async def test_a_refused_patch_says_why_and_changes_nothing():
    def replace(path, value):
        return [{"op": "replace", "path": path, "value": value}]

    doubling = [{"op": "copy", "from": "/nodes", "path": "/nodes/-"}] * 40
    refusals = [
        ("unreachable", [add("nodes", node("orphan"))]),
        ("unreachable", [{"op": "remove", "path": "/edges/1"}]),
        ("has started", [*joined(node("fine")), *replace("/nodes/0/config/prompt", "x")]),
        ("has started", [add("edges", edge("first", "planner", when="always"))]),
        ("not in allow_hosts", joined(node("get", "http", url="http://127.0.0.1:1/"))),
        ("unknown function", joined(node("f", "function", name="f"))),
        ("gain the tool 'wipe'", joined(node("a", tools=["wipe"]))),
        ("gain the tool 'wipe'", joined(node("a", profile="admin"))),
        ("gain the tool 'wipe'", joined(node("a", "script", source="return 1"))),
        ("unknown model", joined(node("a", model="dear/model"))),
        ("attach files", joined(node("a", attachments="['notes.txt']"))),
        ("can't raise", joined(node("a", "agent", {"retry": {"max_attempts": 9}}))),
        ("can't raise", replace("/nodes/2/config/timeout", 60)),
        ("settings or limits", [{"op": "add", "path": "/max_steps", "value": 999}]),
        ("a cycle", [add("edges", edge("last", "planner"))]),
        ("bad template", joined(node("a", prompt="{{ x"))),
        ("its path is not", replace("/nodes/last", 1)),
        ("RFC 6902", [{"op": "grow"}]),
        ("max_script_source", doubling),
    ]
    graph = chain(node("first"), node("planner", can_patch=True), node("last", timeout=5))
    options = {"tools": [wipe], "profiles": [Profile("admin", tools=["wipe"])]}
    state, _ = await play(graph, reply=patching(*(patch for _, patch in refusals)), **options)
    for (reason, _), told in zip(refusals, json.loads(state["planner"]), strict=True):
        assert "refused" in told
        assert reason in told
    assert list(state) == ["input", "first", "planner", "last"]


async def test_what_a_patch_adds_runs_under_a_scripts_limits():
    graph = Graph(chain(node("planner", can_patch=True)))
    for added, limit in [
        (node("spin", prompt="{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"), "cpu"),
        (node("many", "map", over=str([0] * 9), node={"type": "agent", "config": {"prompt": "x"}}), "jobs"),
    ]:
        limits = Limits(max_script_cpu=0.3, max_script_jobs=3)
        async with Session(FakeModel(patching(joined(added))), limits=limits) as session:
            assert f"max_script_{limit}" in (await session.wait(await session.start(graph))).error
