import itertools
import json
from pathlib import Path

import jsonschema
import pytest

import subflows
from subflows import Graph, GraphError, UsageError
from subflows.graphs.definition import json_schema
from subflows.testing import FakeModel
from tests.graphs.shapes import chain, edge, node

CASES = Path(__file__).parent.parent / "cases" / "graphs"
FILES = ["refine.yaml", "fallback.json", "enki.toml", "docsgpt.json"]


def load(folder, text, name="flow.yaml"):
    (folder / name).write_text(text)
    return subflows.load(folder / name)


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them_load_like_clean_ones_and_fit_the_schema(tmp_path, name):
    clean = subflows.load(CASES / name).definition
    jsonschema.validate(clean, json_schema())
    for encoding, newline in itertools.product(["utf-8-sig", "utf-16"], ["\n", "\r\n"]):
        (tmp_path / name.upper()).write_text((CASES / name).read_text(), encoding, newline=newline)
        assert subflows.load(tmp_path / name.upper()).definition == clean


def test_yaml_means_what_it_looks_like(tmp_path):
    text = """
    nodes:
      - &base {id: no, type: agent, config: {prompt: on}}
      - {<<: *base, id: 1.10}
      - {id: 007, type: ask, config: {prompt: 12:30, output_schema: {enum: [yes, 1.10, 2, 2030-01-01], minimum: 0.50}}}
    edges: [{from: no, to: 1.10, loop: no}]
    """
    nodes, edges = load(tmp_path, text).definition.values()
    assert [(each["id"], each["config"]["prompt"]) for each in nodes] == [
        ("no", "on"),
        ("1.10", "on"),
        ("007", "12:30"),
    ]
    assert nodes[2]["config"]["output_schema"] == {"enum": ["yes", "1.10", 2, "2030-01-01"], "minimum": 0.5}
    assert edges == [{"from": "no", "to": "1.10", "loop": False}]


BOMB = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(30))


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.yaml", "id: a\nid: b", "line 2: duplicate key 'id'"),
        ("a.json", '{"id": 1, "id": 2}', "duplicate key 'id'"),
        ("a.toml", "id = 1\nid = 2", "overwrite"),
        ("a.yaml", BOMB, "aliases stand for more than"),
        ("a.yaml", "a: &a [*a]", "no finished anchor"),
        ("a.yaml", "condition: !review.ok", "in quotes"),
        ("a.yaml", "prompt: {{ x }}", "in quotes"),
        ("a.yaml", "[" * 5000, "nest"),
        ("a.json", "[" * 100_000, "nested"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, name, text, cause):
    with pytest.raises(GraphError, match=f"{name}: .*{cause}"):
        load(tmp_path, text, name)


def test_an_empty_file_is_of_no_known_format(tmp_path):
    with pytest.raises(GraphError, match=r"a\.yaml .*no format that is known"):
        load(tmp_path, "", "a.yaml")


def test_every_problem_is_reported_at_once_with_its_place(tmp_path):
    nodes = [
        node("draft", prompt="{{ inptu }}", sytem="x"),
        node("draft"),
        node("a#b"),
        node("what", "agnet"),
        node("f", "function", name="f"),
        node("lone", "join"),
        node("t", "agent", {"retry": {"attempts": 2}, "tools": []}, prompt="{% if %}", output_schema={"type": "text"}),
        node("m", "map", over="[]", node={"type": "ask", "config": {"promt": "?"}}),
        node("my-node", "end", output="{{ my-step }}"),
        node("my-step"),
    ]
    edges = [edge("draft", "t", "a and b"), edge("t", "draft"), edge("t", "darft"), edge("f", "m", "f.g()", loop=True)]
    with pytest.raises(GraphError) as raised:
        load(tmp_path, json.dumps({"nodes": nodes, "edges": edges, "max_step": 3}), "flow.json")
    for problem in [
        "max_step: unknown key 'max_step'. Did you mean 'max_steps'?",
        "node 'draft', config.sytem: unknown key 'sytem'. Did you mean 'system'?",
        "node 'draft', id: duplicate id",
        "node 'a#b', id: a name has",
        "node 'what', type: unknown node type 'agnet'. Did you mean 'agent'?",
        "node 'f', config.name: unknown function 'f'",
        "node 'lone': a join needs",
        "node 't', retry.attempts: unknown key 'attempts'. Did you mean 'max_attempts'?",
        "node 't', tools: this key belongs under `config`",
        "node 't', config.prompt: bad template",
        "node 't', config.output_schema: invalid schema",
        "node 'm', config.node.config.promt: unknown key 'promt'. Did you mean 'prompt'?",
        "node 'draft': a cycle, draft -> t -> draft",
        "edge 'draft' -> 't', condition: bad expression",
        "edge 't' -> 'darft', to: unknown node 'darft'. Did you mean 'draft'?",
        "edge 'f' -> 'm', loop: it closes no cycle",
        "edge 'f' -> 'm', condition: bad expression: there is no function 'g'",
    ]:
        assert f"flow.json: {problem}" in str(raised.value)
    with pytest.raises(GraphError, match=r"(?s)Did you mean 'input'.*Write lookup\('my-step'\)"):
        Graph(chain(node("a", prompt="{{ inptu }}"), *nodes[-2:]))


def test_what_the_session_lacks_is_reported_before_any_call():
    nodes = (
        node("ok"),
        node("a", profile="p", tools="t"),
        node("b", capabilities=["c"]),
        node("w", "workflow", name="x"),
    )
    with pytest.raises(GraphError) as raised:
        subflows.run_sync(Graph(chain(*nodes, node("s", "script", source="import os"))), model=(model := FakeModel()))
    fields = [problem.split(": ")[1].partition("config.")[2] for problem in raised.value.problems]
    assert (fields, model.requests) == (["profile", "tools", "capabilities", "name", "source"], [])


def test_a_long_chain_needs_no_recursion():
    graph = Graph(chain(*(node(f"n{i}", "note") for i in range(3000)), node("done", "end", output="ok")))
    assert subflows.run_sync(graph, model=FakeModel()) == "ok"


def test_saved_graphs_go_by_id_name_or_file(tmp_path, monkeypatch):
    (folder := tmp_path / ".subflows" / "workflows").mkdir(parents=True)
    for name in FILES:
        (folder / name).write_bytes((CASES / name).read_bytes())
    (folder / "data.json").write_text("[1]")
    monkeypatch.chdir(tmp_path)
    names = [subflows.load(name).name for name in ("refine", "note", "enki", "route by length")]
    assert names == ["refine", "note", "note", "Route by length"]
    with pytest.raises(UsageError, match="unknown saved workflow"):
        subflows.load("data")


def test_a_missing_extra_is_one_sentence(monkeypatch):
    monkeypatch.setattr("subflows.graphs.graph._PACKAGES", ["not_installed"])
    with pytest.raises(UsageError, match=r"pip install .\.\[graphs\]"):
        Graph({})
