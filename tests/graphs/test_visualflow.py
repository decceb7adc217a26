"""VisualFlow files, on small flows of our own."""

import json
import logging
import subprocess
import sys

import pytest

import subflows
from subflows import GraphError, Limits, Session
from subflows.graphs.visualflow.diagrams import STEPS
from subflows.graphs.visualflow.pure import PURE, Given
from subflows.testing import FakeModel, call
from tests.stage import echo

pytestmark = pytest.mark.anyio

AGENT = {"interfaces": ["abstractcode.agent.v1"]}


def node(id, type, pins="", out="", data=None, **defaults):
    def listed(names):
        return [{"id": name, "type": "any"} for name in names.split()]

    control = [{"id": "exec-in", "type": "execution"}] * (type in STEPS)
    settings = {"inputs": control + listed(pins), "outputs": listed(out), "pinDefaults": defaults, **(data or {})}
    return {"id": id, "type": type, "data": settings}


def flow(folder, id, nodes, edges, **about):
    """An edge is `a b` or `a.handle b` for control, and `a.pin b.pin` for data."""
    ends = [[end.partition(".")[::2] for end in edge.split()] for edge in edges]
    wires = [
        {"source": source, "sourceHandle": out or "exec-out", "target": target, "targetHandle": pin or "exec-in"}
        for (source, out), (target, pin) in ends
    ]
    path = folder / f"file-of-{id}.json"
    path.write_text(json.dumps({"id": id, "name": id, "nodes": nodes, "edges": wires, **about}))
    return path


def replier(folder, **settings):
    nodes = [
        node("s", "on_flow_start", out="prompt"),
        node("status", "emit_event", "name payload", name="abstract.status", payload="Thinking"),
        node("a", "agent", "task tools use_context", use_context=True, **settings),
        node("e", "on_flow_end", "response"),
    ]
    edges = ["s status", "status a", "a e", "s.prompt a.task", "a.response e.response"]
    return flow(folder, "replier", nodes, edges, **AGENT)


def looping(folder):
    child = [
        node("s", "on_flow_start", out="prompt"),
        node("m", "llm_call", "prompt"),
        node("e", "on_flow_end", "said"),
    ]
    flow(folder, "child", child, ["s m", "m e", "m.response e.said"])
    code = "def transform(_input):\n    return {'all': _input.get('all', []) + [_input['said']]}"
    nodes = [
        node("s", "on_flow_start", out="items"),
        node("each", "loop", "items"),
        node("now", "system_datetime"),
        node("text", "concat", "a b"),
        node("sub", "subflow", "prompt", "said", {"subflowId": "child"}),
        node("gather", "code", "said", data={"code": code}),
        node("e", "on_flow_end", "all"),
    ]
    edges = ["s each", "each.loop sub", "sub gather", "each.done e", "s.items each.items", "each.item text.a"]
    edges += ["now.iso text.b", "text.result sub.prompt", "sub.said gather.said"]
    return flow(folder, "looping", nodes, edges)


async def test_a_loop_calls_a_subflow_and_code_passes_its_state_along(model, tmp_path):
    result = await subflows.run(subflows.load(looping(tmp_path)), {"items": ["a", "b"]}, model=model)
    assert ([said[:5] for said in result["all"]], model.paths) == (["re: a", "re: b"], ["sub/m", "sub#2/m"])


KILLED = """
import os, sys, subflows
from subflows.testing import FakeModel
model = FakeModel(lambda request: os.kill(os.getpid(), 9) if request.prompt[0] == "c" else f"re: {request.prompt}")
subflows.run_sync(subflows.load(sys.argv[1]), {"items": list("abcd")}, model=model, store=sys.argv[2])
"""


def test_a_flow_killed_in_a_loop_resumes_without_its_files_and_repeats_no_call(tmp_path):
    store, model = tmp_path / "runs.db", subflows.testing.FakeModel()
    assert subprocess.run([sys.executable, "-c", KILLED, looping(tmp_path), store]).returncode == -9
    for file in tmp_path.glob("*.json"):
        file.unlink()

    async def resume(ctx):
        async with Session(model, store=store) as session:
            return (await session.wait(*await session.recover())).result

    assert len(subflows.run_sync(resume, model=model)["all"]) == 4
    assert [request.prompt[0] for request in model.requests] == ["c", "d"]


async def test_an_unknown_provider_and_a_missing_tool_get_one_warning_each(model, tmp_path, caplog):
    nodes = [node("s", "on_flow_start"), node("laps", "for", "start end", start=0, end=3)]
    nodes.append(node("a", "agent", "prompt", prompt="go", provider="lmstudio", model="small", tools=["search"]))
    with caplog.at_level(logging.WARNING):
        await subflows.run(subflows.load(flow(tmp_path, "f", nodes, ["s laps", "laps.loop a"])), model=model)
    assert [(request.model, request.tools) for request in model.requests] == [(None, ())] * 3
    assert (caplog.text.count("'lmstudio'"), caplog.text.count("'search'")) == (1, 1)


async def test_a_model_call_offers_its_tools_and_only_the_flow_runs_them(tmp_path):
    ran = []

    def look(word: str) -> str:
        ran.append(word)
        return "seen"

    nodes = [
        node("s", "on_flow_start"),
        node("m", "llm_call", "prompt tools", prompt="go", tools=["look"]),
        node("barred", "tool_calls", "tool_calls allowed_tools", allowed_tools=[]),
        node("run", "tool_calls", "tool_calls"),
        node("e", "on_flow_end", "barred results"),
    ]
    edges = ["s m", "m barred", "barred run", "run e", "barred.success e.barred", "run.results e.results"]
    edges += ["m.tool_calls barred.tool_calls", "m.tool_calls run.tool_calls"]
    model = FakeModel(lambda request: call("look", word="tide"))
    result = await subflows.run(subflows.load(flow(tmp_path, "f", nodes, edges)), model=model, tools=[look])
    assert (result["barred"], result["results"][0]["output"], ran, len(model.requests)) == (False, "seen", ["tide"], 1)


async def test_one_tool_is_called_and_a_file_is_written_in_the_workspace(model, tmp_path):
    nodes = [
        node("s", "on_flow_start"),
        node("write", "write_file", "file_path content", file_path="out.json", content={"tide": "é"}),
        node("read", "call_tool", "tool_call", tool_call={"name": "read_file", "arguments": {"path": "out.json"}}),
        node("none", "call_tool", "tool_call", tool_call='{"name": "absent"}'),
        node("e", "on_flow_end", "text why worked"),
    ]
    edges = ["s write", "write read", "read none", "none e"]
    edges += ["read.result e.text", "none.result e.why", "none.success e.worked"]
    tools = subflows.file_tools(tmp_path, writable=True)
    result = await subflows.run(subflows.load(flow(tmp_path, "f", nodes, edges)), model=model, tools=tools)
    assert json.loads(result["text"]) == json.loads((tmp_path / "out.json").read_bytes()) == {"tide": "é"}
    assert (result["worked"], "no tool 'absent'" in result["why"]) == (False, True)
    with pytest.raises(subflows.GraphError, match=r"can't write 'out\.json'"):
        await subflows.run(subflows.load(flow(tmp_path, "f", nodes, edges)), model=model)


async def test_a_resume_keeps_the_random_choice_and_the_messages_from_before_a_question(model, tmp_path):
    nodes = [
        node("s", "on_flow_start"),
        node("pick", "get_random_element", "array", array=[str(number) for number in range(1000)]),
        node("add", "add_message", "role content", role="user"),
        node("m", "llm_call", "prompt use_context", prompt="go", use_context=True),
        node(
            "past",
            "wait_until",
            "duration",
            data={"effectConfig": {"durationType": "timestamp"}},
            duration="2001-01-01",
        ),
        node("q", "wait_event", "prompt choices", prompt="Keep it?", choices=["yes", "no"]),
        node("e", "on_flow_end", "event message"),
    ]
    edges = ["s add", "add m", "m past", "past q", "q e"]
    edges += ["pick.result add.content", "q.event_data e.event", "add.message e.message"]
    async with Session(model, store=tmp_path / "runs.db") as session:
        id = await session.start(subflows.load(flow(tmp_path, "f", nodes, edges)))
        async for event in session.events(id):
            if event.type == "question":
                assert event.data["text"] == "Keep it?\n- yes\n- no"
                break
        await session.wait(id, "paused")
    async with Session(model, store=tmp_path / "runs.db") as session:
        await session.answer(id, "q", "yes")
        result = (await session.wait(await session.resume(id))).result
    (request,) = model.requests
    assert (result["event"], result["message"]["content"]) == ({"response": "yes"}, request.messages[0]["content"])


async def test_a_subflow_takes_an_object_as_its_input_and_may_inherit_the_conversation(model, tmp_path):
    child = [node("s", "on_flow_start", out="prompt"), node("m", "llm_call", "prompt use_context", use_context=True)]
    flow(tmp_path, "child", child, ["s m"])
    given = {"input": {"prompt": "second"}, "inherit_context": True}
    nodes = [
        node("s", "on_flow_start"),
        node("add", "add_message", "content", content="first"),
        node("sub", "subflow", "input inherit_context", data={"subflowId": "child"}, **given),
    ]
    await subflows.run(subflows.load(flow(tmp_path, "f", nodes, ["s add", "add sub"])), model=model)
    assert [message["content"] for message in model.requests[0].messages] == ["first", "second"]


async def test_an_agent_flow_is_a_tool(tmp_path):
    def answer(request):
        if request.name != "boss":
            return echo(request)
        return call("replier", input="tides") if len(request.messages) == 1 else request.messages[-1]["content"]

    tools = [subflows.as_tool(replier(tmp_path))]
    result = await subflows.run(
        lambda ctx: ctx.agent("boss", "p", tools=["replier"]), model=FakeModel(answer), tools=tools
    )
    assert result.output == "re: tides"


CHAT = """
import subflows.cli, subflows.models.client.names, subflows.testing
model = subflows.testing.FakeModel(lambda request: f"{len(request.messages)}: {request.prompt}")
subflows.models.client.names.by_name = lambda name: model
raise SystemExit(subflows.cli.main())
"""


def command(folder, *arguments, typed=""):
    return subprocess.run(
        [sys.executable, "-c", CHAT, *arguments], cwd=folder, input=typed, capture_output=True, text=True
    )


def test_an_agent_flow_chats_with_its_status_and_is_drawn_and_checked(tmp_path):
    file = replier(tmp_path)
    chat = command(tmp_path, "chat", file, typed="hello\nagain\n")
    assert (chat.stdout, "status     Thinking" in chat.stderr) == ("1: hello\n3: again\n", True)
    assert "a: agent" in command(tmp_path, "draw", file).stdout
    assert command(tmp_path, "check", looping(tmp_path), '{"items": [1]}').returncode == 0


def test_a_docsgpt_export_chats_as_docsgpt_would(tmp_path):
    def agent(id, **config):
        return {"id": id, "type": "agent", "config": {"prompt_template": id, "output_variable": id, **config}}

    nodes = [{"id": "s", "type": "start"}, agent("aloud"), agent("quiet", stream_to_user=False)]
    nodes.append({"id": "e", "type": "end", "config": {"output_template": "Done."}})
    edges = [{"source": a["id"], "target": b["id"]} for a, b in zip(nodes, nodes[1:], strict=False)]  # noqa: RUF007
    (tmp_path / "a.json").write_text(
        json.dumps({"success": True, "data": {"spec": {"workflow": {"nodes": nodes, "edges": edges}}}})
    )
    assert command(tmp_path, "chat", "a.json", typed="hi\nho\n").stdout == "1: aloud\n\nDone.\n3: aloud\n\nDone.\n"


async def test_a_docsgpt_export_keeps_its_provider_tools_inputs_and_documents(model, tmp_path):
    def brave(query: str) -> str:
        return ""

    (tmp_path / "notes.txt").write_text("the moon")
    config = {"prompt_template": "{{ query }} for {{ reader }}", "llm_name": "google", "model_id": "flash"}
    config |= {"tools": ["tool-0"], "input_documents": ["*"]}
    nodes = [{"id": "s", "type": "start"}, {"id": "a", "type": "agent", "config": config}]
    workflow = {"nodes": nodes, "edges": [{"source": "s", "target": "a"}]}
    graph = subflows.Graph({"spec": {"workflow": workflow, "tools": [{"type": "brave", "name": "Brave Search"}]}})
    input = {"query": "tides", "reader": "Ada", "input_documents": [str(tmp_path / "notes.txt")]}
    input["chat_history"] = [{"prompt": "Hi", "response": "Hello"}]
    await subflows.run(graph, input, model=model, tools=[brave])
    (request,) = model.requests
    assert (request.prompt, request.model, len(request.tools), len(request.messages)) == (
        "tides for Ada",
        "gemini/flash",
        1,
        3,
    )
    assert "the moon" in json.dumps(request.messages[-1])


async def test_an_enki_definition_with_listed_tasks_and_the_hosts_transforms(model):
    task = {"id": "t", "target": {"type": "capabilities", "value": ["writing"]}, "prompt": "About {{input.topic}}"}
    task |= {"input_transform": "shout", "output_transform": "length", "retry_policy": None}
    nodes = [{"id": "write", "kind": "task", "task_id": "t"}, {"id": "all", "kind": "join"}]
    edges = [{"from": "write", "to": "all", "transition": {"type": "condition", "value": "write == 15"}}]
    functions = {"shout": lambda input: {"topic": input["topic"].upper()}, "length": lambda out: len(out["content"])}
    graph = subflows.Graph({"id": "w", "tasks": [task], "nodes": nodes, "edges": edges}, functions=functions)
    profiles = [subflows.Profile("p", capabilities=["writing"])]
    state = await subflows.run(graph, {"topic": "tides"}, model=model, profiles=profiles)
    assert (model.requests[0].prompt, state["write"], state["all"]) == ("About TIDES", 15, {"joined": ["write"]})


@pytest.mark.parametrize("spelling", ["workflow_paths", "workflow_tomls"])
def test_enkis_other_spellings_of_workflow_files(tmp_path, spelling):
    (tmp_path / "enki.toml").write_text(f'{spelling} = ["more.toml"]\n[project]\nname = "p"')
    (tmp_path / "more.toml").write_text(
        '[[workflow]]\nid = "w"\n[[workflow.node]]\nid = "n"\nkind = "human_gate"\nprompt = "?"'
    )
    assert subflows.load(tmp_path / "enki.toml").name == "w"


@pytest.mark.parametrize("text", ['{"name": "package"}', "[1]", '{"nodes": [{"type": "n8n.code", "parameters": {}}]}'])
def test_a_file_of_no_known_format_is_told_so(tmp_path, text):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(GraphError, match=r"no format that is known.*enki.*DocsGPT.*VisualFlow"):
        subflows.load(tmp_path / "a.json")


def test_what_cannot_run_is_refused_on_loading_node_by_node(tmp_path):
    nodes = [node("s", "on_flow_start"), node("kg", "memory_kg_query"), node("odd", "switch"), node("idle", "switch")]
    nodes += [node("sub", "subflow", data={"subflowId": "gone"}), node("x", "not", "value"), node("y", "not", "value")]
    edges = ["s sub", "kg.items sub.a", "odd.out sub.b", "x.result y.value", "y.result x.value"]
    with pytest.raises(GraphError) as refusal:
        subflows.load(flow(tmp_path, "f", nodes, edges, **AGENT))
    for words in ("'kg'", "'odd'", "'gone'", "cycle of data", "pin `prompt`", "pin `response`"):
        assert words in str(refusal.value)
    assert "'idle'" not in str(refusal.value)


@pytest.mark.parametrize(
    ("step", "error"),
    [
        (node("x", "code", data={"code": "def transform(given):\n    return open('/etc/passwd').read()"}), "open"),
        (node("x", "while", "condition", condition=True), "10,000 laps"),
        (node("x", "set_var", "name", name="_secret"), "begin with _"),
    ],
)
async def test_a_broken_step_fails_the_run(model, tmp_path, step, error):
    with pytest.raises(subflows.SubflowsError, match=error):
        await subflows.run(subflows.load(flow(tmp_path, "f", [step], [])), model=model, limits=Limits(timeout=60))


@pytest.mark.parametrize(
    ("type", "pins", "expected"),
    [
        ("concat", {"a": 3.0, "b": None, "c": True}, "3.0  True"),
        ("join", {"items": "one", "delimiter": "\\n"}, "one"),
        ("split", {"text": " a, ,b "}, ["a", "b"]),
        ("trim", {"text": None}, "None"),
        ("replace", {"text": "aa", "pattern": "a", "replacement": "b", "mode": "first"}, "ba"),
        ("format", {"template": "{a:.1f} {{b}}", "values": {"a": 2}}, "2.0 {b}"),
        ("string_template", {"template": "{{a | join(-) | upper}}{{v}}{{no}}", "vars": {"a": ["x", "y"]}}, "X-Y[1]"),
        ("stringify_json", {"value": '```json\n{"é": 1}\n```', "mode": "none"}, '{"é": 1}'),
        ("compare", {"a": None, "b": 1, "op": "<"}, False),
        ("subtract", {"a": "3"}, 3.0),
        ("contains", {"text": "a", "pattern": ""}, False),
        ("set", {"object": {"a": 1}, "key": "b.c", "value": 2}, {"a": 1, "b": {"c": 2}}),
        ("coalesce", {"a": None, "b": 0}, 0),
        ("array_map", {"items": [{"k": 1}, 2], "key": "k"}, [1, 2]),
        ("get_element", {"array": [1, 2], "index": -1}, 2),
    ],
)
def test_pure_nodes(type, pins, expected):
    assert PURE[type](Given(pins, {}, {"v": [1]}))["result"] == expected


def test_contexts_and_metas_are_made_of_the_pins_that_are_given():
    context = PURE["make_context"](Given({"task": "t", "context_extra": {"task": "old", "user": "ann"}}, {}, {}))
    assert context["context"] == {"task": "t", "messages": [], "user": "ann"}
    meta = PURE["make_meta"](Given({"model": "m", "provider": None}, {}, {}))["meta"]
    assert (meta["model"], meta["version"], "provider" in meta) == ("m", 1, False)


def test_a_format_reaches_no_attribute():
    with pytest.raises(ValueError, match="has no value"):
        PURE["format"](Given({"template": "{a.__class__}", "values": {"a": "x"}}, {}, {}))
