"""enki's and DocsGPT's files keep their meaning."""

import pytest

import subflows
from subflows import Graph, GraphError, JobError, Session
from subflows.testing import FakeModel
from tests.graphs.shapes import answer, edge, play

pytestmark = pytest.mark.anyio

AGENTS = [{"id": "a", "model": "ollama::small", "system_prompt": "Be {{ brief }}."}]


def enki(nodes, edges=(), **settings):
    return Graph({"agent": AGENTS, "workflow": [{"id": "w", "node": nodes, "edge": list(edges), **settings}]})


def task(id, prompt="{{}}go", **keys):
    return {"id": id, "kind": "task", "agent": "a", "prompt": prompt, **keys}


async def test_enki_conditions():
    input = {"n": 1, "f": 1.0, "s": "No ", "t": "it's", "list": [], "yes": True}
    true = ["input.n == 1", "context.input.f==1.0", "!input.s", "input.t == it's", "x.y == null", "x != 'a'", "!x"]
    false = ["input.f == 1", "input.n == '1'", "input.yes == 1", "input.list", "input.t.z", "input.yes != TRUE"]
    nodes = [{"id": f"d-{i}", "kind": "decision", "condition": each} for i, each in enumerate(true + false)]
    state, _ = await play(enki(nodes), input)
    assert [state[each["id"]]["matched"] for each in nodes] == [True] * len(true) + [False] * len(false)


async def test_enki_prompts_and_outputs():
    nodes = [
        task("one", "{% raw %} {#\n", output_transform="extract_content"),
        task(
            "two",
            "{{ input.x.b }}|{{input.y}}|{{input.k}}|{{input}}|{{no.pe}}|{{ {",
            input_bindings={"x": "input.k", "y": "z"},
        ),
        task("three", "Bound", input_bindings={"content": "one"}, input_transform="extract_content"),
        {"id": "text", "kind": "transform", "transform": "extract_content", "input_key": "two"},
        {"id": "all", "kind": "join"},
    ]
    model = FakeModel(lambda request: "ok")
    state = await subflows.run(enki(nodes, [edge("text", "all")]), {"y": 1, "k": {"b": True}}, model=model)
    assert {request.name: request.prompt for request in model.requests} == {
        "one": '{% raw %} {#\n\n\nWorkflow input:\n{\n  "k": {\n    "b": true\n  },\n  "y": 1\n}',
        "two": 'true||{"b":true}|{"k":{"b":true},"y":1}||{{ {',
        "three": 'Bound\n\nWorkflow input:\n"ok"',
    }
    assert (model.requests[0].model, model.requests[0].system) == ("ollama/small", "Be {{ brief }}.")
    assert (state["two"]["agent_id"], state["text"], state["all"]) == ("a", "ok", {"joined": ["text"]})


async def test_enki_failures_gates_and_late_conditions():
    nodes = [task("fail"), task("no"), task("rescue", "{{}}rescue"), task("always", "{{}}always")]
    edges = [edge("fail", "no"), edge("fail", "rescue", on="failure"), edge("no", "always", on="always")]
    assert sorted((await play(enki(nodes, edges, max_attempts=2)))[1]) == ["always", "go", "go", "rescue"]
    with pytest.raises(JobError):
        await play(enki(nodes, edges, failure_policy="fail_workflow"))

    nodes = [task("first"), {"id": "gate", "kind": "human_gate", "prompt": "{{ ok }}?"}, task("then")]
    async with Session(FakeModel(answer)) as session:
        id = await session.start(enki(nodes, [edge("first", "then", "!gate.approved")]))
        assert (await session.wait(id, "paused")).questions["gate"].text == "{{ ok }}?"
        await session.answer(id, "gate", "yes")
        record = await session.wait(id)
    assert (record.result["gate"], list(record.agents)) == ({"response": "yes", "approved": True}, ["first"])


def test_enki_workflow_files_and_ids(tmp_path):
    (tmp_path / "enki.toml").write_text('[project]\nworkflow_files = ["more.toml"]\n[[agent]]\nid = "a"')
    workflow = '[[workflow]]\nid = "{}"\n[[workflow.node]]\nid = "n"\nkind = "task"\ntask = "{}"\n'
    text = '[[task]]\nid = "t"\nagent = "a"\nprompt = "p"\n' + workflow.format("my-a", "t") + workflow.format("b", "tt")
    (tmp_path / "more.toml").write_text(text)
    assert subflows.load(f"{tmp_path}/enki.toml:my-a").name == "my-a"
    for part, why in [("", "it has my-a, b"), (":c", "no workflow 'c'"), (":b", "node 'n', task: unknown task 'tt'")]:
        with pytest.raises(GraphError, match=why):
            subflows.load(f"{tmp_path}/enki.toml{part}")


def docsgpt(edges, **nodes):
    given = [{"id": id, "type": type, "data": data} for id, (type, data) in {"s": ("start", {}), **nodes}.items()]
    links = [dict(zip(("source", "target", "sourceHandle"), each.split(), strict=False)) for each in edges.split(",")]
    return Graph({"workflow": {}, "nodes": given, "edges": links})


def setting(*expressions):
    return "state", {"operations": [{"target_variable": "n", "expression": each} for each in expressions]}


async def test_docsgpt_follows_one_edge_loops_and_forgives_missing_values():
    cases = [
        {"expression": each, "sourceHandle": handle}
        for each, handle in [("gone > 1", "x"), ("{{ n }}", "x"), ("n < 4", "again")]
    ]
    graph = docsgpt(
        "s v, s never, v a, a up, up c, c a again, c e else, c never x2",
        v=setting("1", "n + 1"),
        a=("agent", {"prompt_template": "  {% if n %}\n{{ n }}{{ gone.x }}{{ agent.gone }} \n{% endif %}\n"}),
        up=setting("n + 1"),
        c=("condition", {"config": {"cases": cases}}),
        never=("agent", {}),
        e=("end", {"output_template": "{{ node_a_output }}|{{ agent.query }}"}),
    )
    assert await play(graph, {"request": "q", "history": []}) == ("re: 3|q", ["2 \n", "3 \n"])
    raw = docsgpt(
        "s a, a b, b c",
        a=("agent", {}),
        b=("agent", {"prompt_template": "{{ x"}),
        c=("agent", {"prompt_template": "{{ x + 1 }}"}),
    )
    assert (await play(raw, "q"))[1] == ["q", "{{ x", "{{ x + 1 }}"]


async def test_docsgpt_code_reads_the_state_and_prints_its_result():
    code = """
import json
def main():
    with open("state.json") as file:
        state = json.load(file)
    print("Here:", json.dumps({"size": len(state["query"]), "history": "chat_history" in state}))
if __name__ == "__main__":
    main()
"""
    typed = "code", {"code": code, "json_schema": {"type": "object"}, "output_variable": "out"}
    state, _ = await play(docsgpt("s a, a b", a=typed, b=("code", {"code": "print(1)"})), "four")
    assert (state["out"], state["node_b_output"]) == ({"size": 4, "history": False}, {"artifacts": [], "status": "ok"})


def test_docsgpt_features_that_cannot_be_kept_are_refused_by_node():
    with pytest.raises(GraphError, match=r"(?s)'a', code: .*'pandas'.*'b', code: .*files.*'c', sources"):
        docsgpt(
            "s a, a b, b c",
            a=("code", {"code": "import pandas"}),
            b=("code", {"code": "open('state.json', 'w')"}),
            c=("agent", {"sources": ["x"]}),
        )
