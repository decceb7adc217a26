import json
import random
from pathlib import Path

import anyio
import hypothesis
import pydantic
import pytest
from hypothesis import strategies as st

import subflows
from subflows import Graph, GraphError, JobError, LimitError, Profile, Session
from subflows.testing import FakeModel
from tests.graphs.shapes import answer, chain, edge, node, node_events, play
from tests.simulation.clocks import fake_clock_options

pytestmark = pytest.mark.anyio

CASES = Path(__file__).parent.parent / "cases" / "graphs"


@pytest.mark.parametrize("case", json.loads((CASES / "expected.json").read_text()), ids=lambda case: case["file"])
async def test_cases_give_their_prompts_and_result_also_once_converted(case):
    graph = subflows.load(CASES / case["file"])
    for each in (graph, Graph(graph.definition)):
        result, prompts = await play(each, case["input"])
        assert prompts == case["prompts"]
        assert result == case.get("result", result)


def random_graph(rng):
    ids = [f"{rng.choice(['ok', 'ok', 'ok', 'fail'])}{i}" for i in range(rng.randint(1, 8))]
    nodes = [node(id, "agent", {"output_key": [id, "last"]}, prompt=f"{id} after {{{{ last }}}}") for id in ids]
    for each in nodes:
        each |= {"failure": rng.choice(["continue"] * 5 + ["fail"]), "retry": {"max_attempts": rng.randint(1, 2)}}
    conditions = [None, None, "input > 1", "input % 2 == 0", *(f"lookup('{id}') != null" for id in ids[:2])]
    edges = [
        edge(a, b, rng.choice(conditions), when=rng.choice(["success", "success", "failure", "always"]))
        for at, a in enumerate(ids)
        for b in ids[at + 1 :]
        if rng.random() < 0.4
    ]
    return nodes, edges


def serially(nodes, edges, input):
    """Each job's prompt, or `None` if the run fails."""
    status, before, depth, said, prompts = {}, {}, {}, {}, {}

    def active(each):
        source, condition = each["from"], each.get("condition", "")
        if each["when"] not in ("always", status[source]):
            return False
        if condition.startswith("lookup"):
            return condition.split("'")[1] in (before[source] | {source}) & said.keys()
        return eval(condition or "True", {"input": input})

    for place, each in enumerate(nodes):
        id = each["id"]
        incoming = [e for e in edges if e["to"] == id]
        before[id] = {earlier for e in incoming for earlier in before[e["from"]] | {e["from"]}}
        depth[id] = (1 + max((depth[e["from"]][0] for e in incoming), default=0), place)
        if incoming and not any(map(active, incoming)):
            status[id] = "skipped"
            continue
        prompt = prompts[id] = f"{id} after {said.get(max(before[id] & said.keys(), key=depth.get, default=None), '')}"
        status[id] = "failure" if id.startswith("fail") else "success"
        if status[id] == "success":
            said[id] = f"re: {prompt}"
            continue
        if each["retry"]["max_attempts"] == 2:
            prompts[f"{id}#2"] = prompt
        handled = any(active(e) for e in edges if e["from"] == id and e["when"] == "failure")
        if each["failure"] == "fail" and not handled:
            return None
    return prompts


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@hypothesis.settings(max_examples=60)
@hypothesis.given(st.integers(0, 2**32), st.integers(0, 3))
def test_random_graphs_agree_with_a_serial_evaluation_whatever_finishes_first(backend, seed, input):
    rng = random.Random(seed)
    nodes, edges = random_graph(rng)

    async def slow(request):
        await anyio.sleep(rng.random())
        return answer(request)

    async def main():
        async with Session(model := FakeModel(slow)) as session:
            record = await session.wait(await session.start(Graph({"nodes": nodes, "edges": edges}), input))
        return {request.name: request.prompt for request in model.requests} if record.status == "completed" else None

    assert anyio.run(main, backend=backend, backend_options=fake_clock_options(backend)) == serially(
        nodes, edges, input
    )


async def test_ready_nodes_run_side_by_side_and_events_name_keys_not_values(session, model):
    nodes = [node("held-a"), node("held-b"), node("no"), node("all", "join")]
    edges = [edge("held-a", "no", "false"), *(edge(id, "all") for id in ("held-a", "held-b", "no"))]
    id = await session.start(Graph({"nodes": nodes, "edges": edges}), "secret")
    await model.called("held-a", "held-b")
    model.release("held-b", "held-a")
    assert (await session.wait(id)).result["all"] == ["held-a", "held-b"]
    events = await node_events(session, id)
    assert ("node.skipped", {"node": "no"}) in events
    assert ("node.ended", {"node": "held-a", "status": "completed", "keys": ["held-a"], "error": None}) in events
    assert "secret" not in str(events)


class Order(pydantic.BaseModel):
    items: list[int]


def total(order: Order) -> int:
    return sum(order.items)


async def shout(ctx, text: str):
    return (await ctx.agent("loud", text.upper())).unwrap()


@pytest.mark.fake_clock
async def test_each_type_of_node_gives_its_output():
    graph = chain(
        node("begin", "start"),
        node("sum", "function", name="total"),
        node(
            "size", "switch", cases=[{"name": "small", "expression": "sum < 2.5"}, {"name": "big", "expression": True}]
        ),
        node("vars", "set", values={"a": "sum + 1", "b": "[a, input.items[0] == 1.0 && (size + '!').contains('g!')]"}),
        node("json", prompt="{{ input.items | join(' ') }}", output_schema={"type": "object"}, capabilities="Count"),
        node("each", "map", over="json.words", node={"type": "agent", "config": {"prompt": "{{ index }}:{{ item }}"}}),
        node("nap", "sleep", seconds="a * 100"),
        node("sub", "workflow", name="shout", input="each[1]"),
        node("more", prompt="and?", resume="json", max_turns=1),
        node("why", "note", text="{{ not a template"),
    )
    model, began = FakeModel(answer), anyio.current_time()
    profiles = [Profile("plain"), Profile("counter", "You count.", capabilities=["count"])]
    options = {"model": model, "saved": {"shout": shout}, "profiles": profiles}
    state = await subflows.run(Graph(graph, functions={"total": total}), Order(items=[1, 2]), **options)
    assert state == {
        "input": {"items": [1, 2]},
        "sum": 3,
        "size": "big",
        "a": 4,
        "b": [4, True],
        "json": {"n": 3, "words": ["1", "2"]},
        "each": ["re: 0:1", "re: 1:2"],
        "nap": None,
        "sub": "re: RE: 1:2",
        "more": "re: and?",
    }
    assert (model.requests[0].system, len(model.requests[-1].messages)) == ("You count.", 3)
    assert sorted(request.path for request in model.requests[1:3]) == ["each/each-0", "each/each-1"]
    assert anyio.current_time() - began == pytest.approx(400)


async def test_a_script_gets_the_state_and_its_result_is_checked():
    script = node("code", "script", source="return input['input'] + '{{ 1 }}'", output_schema={"maxLength": 8})
    assert (await play(chain(script), "a"))[0]["code"] == "a{{ 1 }}"
    with pytest.raises(JobError, match="does not fit output_schema"):
        await play(chain(script), "abc")


@pytest.mark.fake_clock
async def test_loops_nest_and_a_branch_beside_one_runs_on_every_lap():
    async def slow(request):
        await anyio.sleep(5 if request.name.startswith("side") else 1)
        return answer(request)

    graph = chain(
        node("init", "set", values={"i": 0}),
        node("outer", "set", values={"i": "i + 1", "j": 0}),
        node("inner", "set", values={"j": "j + 1"}),
        node("work", prompt="{{ i }}.{{ j }}"),
        node("tail", "note"),
        node("publish"),
        edges=[edge("work", "inner", "j < 2", loop=True), edge("tail", "outer", "i < 2", loop=True)],
    )
    graph["nodes"] += [node("side", prompt="s{{ i }}"), node("side2", prompt="t{{ i }}")]
    graph["edges"] += [edge("outer", "side"), edge("side", "side2")]
    prompts = (await play(graph, reply=slow))[1]
    assert sorted(prompts) == ["1.1", "1.2", "2.1", "2.2", "publish", "s1", "s2", "t1", "t2"]


async def test_two_loops_to_one_node_make_one_lap():
    nodes = [node("top", "set", values={"n": "lookup('n', 0) + 1"}), node("a"), node("b")]
    edges = [each for id in "ab" for each in (edge("top", id), edge(id, "top", "n < 3", loop=True))]
    state, prompts = await play({"nodes": nodes, "edges": edges})
    assert (state["n"], sorted(prompts)) == (3, list("aaabbb"))


async def test_an_endless_loop_fails_at_max_steps(session, model):
    with pytest.raises(LimitError, match=r"'a' has run 3 times \(max_steps\)"):
        await session.run(Graph(chain(node("a"), edges=[edge("a", "a", loop=True)], max_steps=3)))
    assert model.paths == ["a", "a#2", "a#3"]


@pytest.mark.fake_clock
async def test_retries_back_off_and_continue_keeps_the_failure_in_the_record(session):
    graph = chain(node("fail"), node("next"), failure="continue", retry={"max_attempts": 3, "backoff": 10})
    began = anyio.current_time()
    record = await session.wait(await session.start(Graph(graph)))
    assert (record.status, record.result, anyio.current_time() - began) == ("completed", {"input": None}, 20)
    assert [(job.path, job.status) for job in record.agents.values()] == [
        (f"fail{n}", "failed") for n in ("", "#2", "#3")
    ]


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (chain(node("a", prompt="{{ input.topc }}")), r"node 'a', config.prompt: .*'topc'"),
        (chain(node("a", prompt="{{ input.__class__ }}")), "unsafe"),
        (chain(node("a", "set", values={"x": "input.topic + 1"})), r"node 'a', config.values.x: the expression failed"),
        (chain(node("a", "note"), node("b"), edges=[edge("a", "b", "input.topic")]), "'a' -> 'b'.*true or false"),
        (chain(node("a", "set", values={"x": "b"}), node("b")), "'b' has no value here"),
        (chain(node("a", "map", over="input", node={"type": "note"})), "must give a list"),
    ],
)
async def test_code_that_fails_says_where(graph, message):
    with pytest.raises(GraphError, match=message):
        await play(graph, {"topic": "tides"})


async def test_a_cancel_stops_every_node(session, model):
    id = await session.start(Graph(chain(node("held"), node("next"))))
    await model.called("held")
    await session.cancel(id)
    assert (session.workflows[id].status, model.paths) == ("cancelled", ["held"])
    assert (await node_events(session, id))[-1][1]["status"] == "cancelled"
