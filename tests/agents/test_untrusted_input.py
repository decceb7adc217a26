"""A path or an artifact's reference that a script or a model wrote is never attached."""

import functools
import json
import os
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pydantic
import pytest

import subflows
from subflows import Graph, Script, Session
from subflows.testing import FakeModel, call
from tests.graphs.shapes import chain, node

pytestmark = pytest.mark.anyio

REFUSED = "a script or a model wrote this workflow's input"
START = Script('result = await ctx.workflow("w", "saved", input)\nreturn result.error or "ok"')
POLICIES = {"hr": "docs/policy.txt"}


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


def open_session(model, workflow, **options):
    saved = {"saved": workflow, "passes_on": passes_on}
    return Session(model, saved=saved, tools=[subflows.as_tool(workflow, "saved")], **options)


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


def literal_workflows(folder):
    settings = SimpleNamespace(policy=folder / "docs/policy.txt")

    def attaching(find):
        async def saved(ctx, input):
            return await read(ctx, find(ctx, input))

        return saved

    async def with_argument(path, ctx, input):
        return await read(ctx, path)

    async def passes_a_literal(ctx, input):
        return (await ctx.workflow("inner", passes_on, {"doc": "docs/policy.txt"})).unwrap()

    class Reviewer:
        def __init__(self):
            self.path = folder / "docs/policy.txt"

        async def __call__(self, ctx, input):
            return await read(ctx, self.path)

    return [
        attaching(lambda ctx, input: "docs/policy.txt"),
        attaching(lambda ctx, input: [folder / "docs" / "policy.txt"]),
        attaching(lambda ctx, input: Path("docs/policy.txt").resolve()),
        attaching(lambda ctx, input: POLICIES[input["topic"]]),
        attaching(lambda ctx, input: settings.policy),
        attaching(lambda ctx, input: ctx.deps.handbook),
        attaching(lambda ctx, input: ctx.artifact("a.txt", next(folder.glob("*/p*")).read_bytes())),
        functools.partial(with_argument, settings.policy),
        passes_a_literal,
        Reviewer(),
        Graph(chain(reader(attachments="'docs/' + 'pol' + 'icy.txt'"))),
        Graph(chain(reader(attachments="input.topic == 'hr' ? 'docs/policy.txt' : \"other.txt\""))),
        Graph(chain(node("each", "map", over="['docs/policy.txt']", node=reader(attachments="item")))),
    ]


async def test_paths_that_the_host_wrote_are_attached(tmp_path):
    deps = SimpleNamespace(handbook=tmp_path / "docs/policy.txt")
    saved = {f"w{number}": workflow for number, workflow in enumerate(literal_workflows(tmp_path))}
    source = 'return [(await ctx.workflow(name, name, {"topic": "hr"})).error for name in input]'
    async with Session(model := FakeModel(), saved=saved) as session:
        assert await session.run(Script(source), list(saved), deps=deps) == [None] * len(saved)
    assert seen(model).count("the policy") == len(saved)


async def test_a_literal_is_attached_even_if_the_input_names_the_same_file(model):
    async def saved(ctx, input):
        return await read(ctx, "docs/policy.txt")

    for workflow in (saved, Graph(chain(reader(attachments="'docs/policy.txt'")))):
        async with open_session(model, workflow) as session:
            assert await by_script(session, {"doc": "docs/policy.txt"}) == "ok"


async def test_a_workflow_without_input_attaches_what_it_finds(model):
    async def saved(ctx):
        return await read(ctx, sorted(Path("docs").glob("p*")))  # noqa: ASYNC240

    async with open_session(model, saved) as session:
        assert await by_script(session, None) == "ok"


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
