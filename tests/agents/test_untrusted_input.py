"""What a workflow may attach when a script or a model wrote its input."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import anyio
import pydantic
import pytest

import subflows
from subflows import Graph, Script, Session
from subflows.agents.attachments import attachments
from subflows.testing import FakeModel, call
from tests.graphs.shapes import chain, node

pytestmark = pytest.mark.anyio

REFUSED = "a script or a model wrote this workflow's input"
START = Script('result = await ctx.workflow("w", "saved", input)\nreturn result.error or "ok"')


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/policy.txt").write_text("the policy")
    (tmp_path / "docs/secret.txt").write_text("the secret")


@pytest.fixture
def model():
    return FakeModel()


def seen(model):
    return str([request.messages for request in model.requests])


async def read(ctx, attachments):
    return (await ctx.agent("reader", "Read it.", attachments=attachments)).unwrap()


async def passes_on(ctx, input):
    return await read(ctx, input["doc"])


async def nests(ctx, input):
    return (await ctx.workflow("inner", passes_on, input)).unwrap()


async def captures(ctx, input):
    doc = input.pop("doc")

    async def inner(ctx):
        return await read(ctx, doc)

    return (await ctx.workflow("inner", inner)).unwrap()


@dataclass(slots=True)
class Slotted:
    doc: str | dict


async def takes_a_dataclass(ctx, input: Slotted):
    return await read(ctx, input.doc)


def reader(**config):
    return node("reader", **{"attachments": "input.doc"} | config)


def calls(name):
    return node("inner", "workflow", name=name)


CARRIERS = {
    "function": passes_on,
    "subflow": nests,
    "closure": captures,
    "dataclass": takes_a_dataclass,
    "graph": Graph(chain(reader())),
    "graph with max_turns": Graph(chain(reader(max_turns=2))),
    "graph's state": Graph(chain(node("keep", "set", values={"doc": "input.doc"}), reader(attachments="[doc]"))),
    "graph's map": Graph(chain(node("each", "map", over="[input.doc]", node=reader(attachments="item")))),
    "graph's workflow": Graph(chain(calls("passes_on"))),
}


async def by_script(session, input):
    return await session.run(START, input)


async def by_graph(session, input, inner=None):
    record = await session.wait(await session.start(Graph(chain(inner or calls("saved"), sandbox=True)), input))
    return record.error or "ok"


async def by_graphs_map(session, input):
    return await by_graph(session, input, node("each", "map", over="[1]", node=calls("saved")))


async def by_tool(session, input):
    async def flow(ctx):
        return (await ctx.agent("caller", json.dumps(input), tools=["saved"])).unwrap()

    return await session.run(flow)


def relay(request):
    """The caller gives its prompt to the tool, and answers with what that returned."""
    if request.name != "caller":
        return "Read."
    last = request.messages[-1]
    return last["content"] if last["role"] == "tool" else call("saved", input=json.loads(request.prompt))


def open_session(model, workflow, tools=(), **options):
    saved = {"saved": workflow, "passes_on": passes_on}
    return Session(model, saved=saved, tools=[subflows.as_tool(workflow, "saved"), *tools], **options)


@pytest.mark.parametrize("start", [by_script, by_graph, by_graphs_map, by_tool])
@pytest.mark.parametrize("carrier", CARRIERS.values(), ids=list(CARRIERS))
async def test_only_the_host_can_name_a_file_or_another_runs_artifact(carrier, start, tmp_path):
    async def keep(ctx):
        return ctx.artifact("earlier.txt", "the secret of another run")

    async with open_session(model := FakeModel(relay), carrier) as session:
        for doc in (str(tmp_path / "docs/secret.txt"), await session.run(keep)):
            model.requests.clear()
            assert REFUSED in await start(session, {"doc": doc})
            assert "the secret" not in seen(model)
            await session.run(carrier, Slotted(doc) if carrier is takes_a_dataclass else {"doc": doc})
            assert "the secret" in seen(model)


@pytest.mark.parametrize("carrier", CARRIERS.values(), ids=list(CARRIERS))
async def test_a_script_hands_over_its_own_artifact(carrier, model):
    source = 'return (await ctx.workflow("w", "saved", {"doc": ctx.artifact("a.txt", "my text")})).ok'
    async with open_session(model, carrier) as session:
        assert await session.run(Script(source))
    assert "my text" in seen(model)


@pytest.mark.parametrize(
    ("make_path", "input"),
    [
        (lambda name: Path("docs") / name, "secret.txt"),
        (lambda name: f"docs/{name}.txt", "secret"),
        (lambda name: name.strip().lower(), " DOCS/SECRET.TXT"),
        (lambda names: list(names), {"docs/secret.txt": 1}),
        (lambda folder: sorted(Path(folder).glob("s*")), "docs"),
        (lambda folder: os.path.join(folder, "secret.txt"), "docs"),
        (lambda name: name or "docs/secret.txt", "./docs/secret.txt"),
        (lambda name: name, "docs/missing.txt"),
        (lambda name: name, "~\0/a"),
    ],
)
async def test_a_path_that_is_made_from_the_input_is_refused(make_path, input, model):
    async def saved(ctx, input):
        return await read(ctx, make_path(input))

    async with open_session(model, saved) as session:
        assert REFUSED in await by_script(session, input)
    assert model.requests == []


async def test_a_typed_path_is_refused(model):
    class Input(pydantic.BaseModel):
        doc: Path

    async def saved(ctx, input: Input):
        return await read(ctx, input.doc)

    async with open_session(model, saved) as session:
        assert REFUSED in await by_script(session, {"doc": "docs/secret.txt"})


@pytest.mark.parametrize("input", [None, 1, "x"])
async def test_a_path_in_the_hosts_python_is_refused_whatever_the_input_but_its_content_is_not(input, model):
    async def saved(ctx, input):
        path = Path("docs/policy.txt")
        content = await anyio.Path(path).read_bytes()
        await ctx.agent("first", "Read it.", attachments=[content, ctx.artifact(path.name, content)])
        return await read(ctx, path)

    async with open_session(model, saved) as session:
        assert "ctx.artifact(name, content)" in await by_script(session, input)
    assert (len(model.requests), seen(model).count("the policy")) == (1, 2)


@pytest.mark.parametrize("start", [by_script, by_graph, by_graphs_map, by_tool])
@pytest.mark.parametrize("carrier", [nests, CARRIERS["graph"]], ids=["subflow", "graph"])
async def test_a_path_that_the_file_tools_could_read_is_attached(carrier, start):
    os.symlink("policy.txt", "docs/linked.txt")
    async with open_session(model := FakeModel(relay), carrier, subflows.file_tools("docs")) as session:
        assert REFUSED not in await start(session, {"doc": "docs/linked.txt"})
    (request,) = [request for request in model.requests if request.name.startswith("reader")]
    assert ("the policy" in str(request.messages), "linked.txt" in str(request.messages)) == (True, True)


async def test_the_refusal_is_the_same_for_what_is_outside_secret_or_missing(model, tmp_path):
    for name in ("outside.txt", "docs/.env"):
        (tmp_path / name).write_text("the secret")
    os.symlink("../outside.txt", "docs/out.txt")
    os.symlink(".env", "docs/env.txt")
    paths = ["outside.txt", "missing.txt", "docs/../outside.txt", "docs/out.txt", "docs/env.txt", "docs/.env"]
    paths += ["docs/.env.missing", "docs/runs.db", "/", "/dev/zero"]
    async with open_session(model, passes_on, subflows.file_tools("docs"), store="docs/runs.db") as session:
        errors = {(await by_script(session, {"doc": path})).replace(repr(path), "PATH") for path in paths}
    assert (len(errors), REFUSED in errors.pop(), model.requests) == (1, True, [])


@pytest.mark.parametrize(("link", "target"), [("docs/policy.txt", "../other/policy.txt"), ("docs", "other")])
async def test_a_link_that_is_made_after_the_check_is_not_followed(link, target, model, tmp_path, monkeypatch):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/policy.txt").write_text("the secret")
    check = attachments.allowed_file

    def check_and_swap(flow, path):
        allowed = check(flow, path)
        os.rename(link, "moved")
        os.symlink(target, link)
        return allowed

    monkeypatch.setattr(attachments, "allowed_file", check_and_swap)
    async with open_session(model, passes_on, subflows.file_tools("docs")) as session:
        assert "can't attach" in await by_script(session, {"doc": "docs/policy.txt"})
    assert model.requests == []


@pytest.mark.parametrize("is_resumed", [False, True])
async def test_in_a_worktree_the_copys_file_is_attached(is_resumed, model, tmp_path):
    git = "git init -q && git add docs && git -c user.name=a -c user.email=a@b commit -qm a"
    await anyio.run_process(git)
    faults = [OSError("not now")] * is_resumed

    async def edits(ctx, input):
        (await ctx.tool("edit", "write_file", {"path": input, "content": "the new rules"})).unwrap()
        if faults:
            raise faults.pop()
        return await read(ctx, input)

    script = Script('return (await ctx.workflow("w", "saved", "docs/policy.txt", worktree=True)).unwrap()')
    tools = subflows.file_tools(".", writable=True)
    async with open_session(model, edits, tools, workspace=".", store="runs.db") as session:
        record = await session.wait(await session.start(script))
        if is_resumed:
            record = await session.wait(await session.resume(record.id))
    assert (record.error, "the new rules" in seen(model)) == (None, True)
    assert (tmp_path / "docs/policy.txt").read_text() == "the policy"


def each(over, inner):
    return node("each", "map", over=over, node=inner)


def keeps(value):
    return node("keep", "set", values={"doc": value})


@pytest.mark.parametrize(
    "nodes",
    [
        [reader(attachments="'docs/policy.txt'")],
        [reader(attachments="'docs/' + 'policy.txt'")],
        [reader(attachments="input.topic == 'hr' ? 'docs/policy.txt' : \"other.txt\"")],
        [reader(attachments="{'hr': ['docs/policy.txt']}[input.topic]", max_turns=2)],
        [reader(attachments="['docs/policy.txt'] + input.more")],
        [each("['docs/policy.txt']", reader(attachments="item"))],
        [each("[['docs/policy.txt']]", each("item", reader(attachments="[item]")))],
        [keeps("'docs/policy.txt'"), reader(attachments="doc")],
    ],
)
async def test_a_literal_path_in_the_hosts_graph_is_attached(nodes, model):
    async with open_session(model, Graph(chain(*nodes))) as session:
        assert await by_script(session, {"topic": "hr", "more": []}) == "ok"
    assert "the policy" in seen(model)


@pytest.mark.parametrize(
    "nodes",
    [
        [keeps("'docs/secret.txt'"), reader()],
        [keeps("'docs/secret.txt'"), reader(attachments="input.empty + doc")],
        [reader(attachments="input.doc == 'docs/secret.txt' ? input.doc : []")],
        [reader(attachments="input.empty + 'docs/secret.txt'")],
        [reader(attachments="input['docs/secret.txt']")],
        [reader(attachments="['docs/policy.txt', input.doc]")],
        [each("['docs/secret.txt']", reader())],
        [each("['docs/secret.txt']", each("[input.doc]", reader(attachments="item")))],
    ],
)
async def test_the_input_cannot_pick_a_file_that_a_graph_only_mentions(nodes, model):
    input = {"doc": "docs/secret.txt", "docs/secret.txt": "docs/secret.txt", "empty": ""}
    async with open_session(model, Graph(chain(*nodes))) as session:
        assert REFUSED in await by_script(session, input)
    assert model.requests == []


async def test_a_resumed_script_is_trusted_no_more(model, tmp_path):
    script = Script('return (await ctx.workflow("w", "saved", input)).unwrap()')
    async with open_session(model, passes_on, store=tmp_path / "runs.db") as session:
        id = await session.start(script, {"doc": "docs/secret.txt"})
        assert REFUSED in (await session.wait(id)).error
    async with open_session(model, passes_on, store=tmp_path / "runs.db") as session:
        await session.resume(id)
        assert REFUSED in (await session.wait(id)).error
    assert model.requests == []


@pytest.mark.parametrize("carrier", [passes_on, nests, CARRIERS["graph"]])
async def test_the_toolkits_input_is_not_trusted_even_after_a_resume(carrier, model, tmp_path):
    options = {"store": tmp_path / "runs.db", "saved": {"read": carrier}}
    arguments = {"name": "read", "input": {"doc": "docs/secret.txt"}}
    async with subflows.Session(model, **options) as session:
        toolkit = subflows.Toolkit(session)
        assert REFUSED in json.loads(await toolkit.call("start_workflow", arguments | {"dry_run": True}))["error"]
        id = json.loads(await toolkit.call("start_workflow", arguments))["id"]
        assert REFUSED in (await session.wait(id)).error
    async with subflows.Session(model, **options) as session:
        assert REFUSED in (await session.wait(await session.resume(id))).error
    assert model.requests == []
