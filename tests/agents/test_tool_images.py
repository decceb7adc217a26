"""Images in the results of tools."""

import base64
import json
import sqlite3
import struct
from contextlib import closing

import pytest

import subflows
from subflows import Limits, Profile, Script, Session
from subflows.agents.attachments import parts
from subflows.agents.batches import batches
from subflows.cli import main as command_line
from subflows.testing import FakeModel, Replay, call
from tests.agents.test_attachments import Viewer
from tests.models.batch_server import BatchServer
from tests.models.clients import HOSTED, model_on
from tests.models.servers import Say

pytestmark = pytest.mark.anyio


def png(number=0, side=64):
    return b"\x89PNG\r\n\x1a\n" + struct.pack(">I4sIII", 13, b"IHDR", side, side, number)


def giving(*values, **settings):
    """A tool `shot` that gives the values in turn, and repeats the last."""
    left = list(values)

    def shot():
        return left.pop(0) if len(left) > 1 else left[0]

    return subflows.tool(shot, **settings)


def looks(request):
    return call("shot") if len(request.messages) == 1 else "seen"


def images_in(request):
    lists = [message["content"] for message in request.messages if isinstance(message["content"], list)]
    urls = [part["image_url"]["url"] for content in lists for part in content if part["type"] == "image_url"]
    return [base64.b64decode(url.partition(",")[2]) for url in urls]


async def look(ctx, options=None):
    return await ctx.agent("look", "Look.", tools=["shot"], **options or {})


async def look_for_id(ctx):
    result = await look(ctx)
    result.unwrap()
    return result.id


async def follow_up(ctx, id):
    return (await ctx.agent("again", "And now?", resume=id)).unwrap()


async def second_request(value, **settings):
    async with Session(model := FakeModel(looks), tools=[giving(value, **settings)]) as session:
        (await session.run(look)).unwrap()
    return model.requests[1]


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (png(), "IMAGE"),
        (memoryview(png()), "IMAGE"),
        (["A chart:", bytearray(png()), {"n": 1}], 'A chart:\nIMAGE\n{"n":1}'),
        ((png(), png()), "IMAGE\nIMAGE"),
        ({"pages": [png()], "n": 1}, '{"pages":["IMAGE"],"n":1}'),
    ],
)
async def test_image_bytes_reach_the_model_and_are_named_in_their_place(value, text):
    request = await second_request(value)
    assert images_in(request) == [png()]
    assert request.messages[-1].keys() == {"role", "tool_call_id", "content"}
    label, _, said = request.messages[-1]["content"]
    name = json.loads(label["text"].removeprefix("Attachment ").removesuffix(":"))
    assert said["text"] == text.replace("IMAGE", f"[Image: {name}]")


@pytest.mark.parametrize("provider", HOSTED)
async def test_a_provider_is_sent_the_image_in_each_later_turn(provider):
    calls = Say(calls=[("shot", {})])
    with provider(calls, calls, Say("seen")) as server:
        async with Session(model_on(server), tools=[giving(png(), "no image")]) as session:
            (await session.run(look, {"system": "Look closely. " * 500})).unwrap()  # long enough to be cached
    encoded = base64.b64encode(png()).decode()
    assert [json.dumps(each.body).count(encoded) for each in server.requests] == [0, 1, 1]


@pytest.mark.parametrize("provider", ["anthropic", "openai"])
async def test_a_batch_is_sent_the_image(provider, monkeypatch, tmp_path):
    monkeypatch.setattr(batches, "GATHER_SECONDS", 0.01)
    monkeypatch.setattr(batches, "POLL_SECONDS", (0.02, 0.02))
    with BatchServer(provider, lambda texts: ["shot"] if len(texts) == 1 else "seen") as server:
        async with Session(server.model(), tools=[giving(png())], store=tmp_path / "db") as session:
            await session.run(look_for_id)
    assert base64.b64encode(png()).decode() in json.dumps(server.batches[1].requests)


async def test_a_cap_on_the_text_leaves_the_image():
    request = await second_request(["x" * 100, png()], max_output=10)
    assert images_in(request) == [png()]
    assert "[Cut: " in request.messages[-1]["content"][-1]["text"]


async def test_a_path_or_a_made_up_reference_reads_nothing(tmp_path):
    (path := tmp_path / "a.png").write_bytes(png())
    made_up = {"artifact": str(path), "media_type": "image/png", "size": 1, "sha256": "0" * 64}
    for value in (path, str(path), [path], made_up, made_up | {"sha256": str(path)}):
        request = await second_request(value)
        assert not images_in(request)
        assert request.messages[-1]["content"].startswith("Error: ") == isinstance(value, dict)


@pytest.mark.parametrize("stored", [False, True])
async def test_a_reference_to_an_image_is_shown_unless_it_is_inside_a_dict(tmp_path, stored):
    def shot(context: subflows.ToolContext):
        return context.deps

    async def main(ctx, _):
        chart, untyped = ctx.artifact("chart.png", png(1)), ctx.artifact("untyped", png(2))
        ctx.deps.extend([chart, untyped, ctx.artifact("notes", b"text"), {"kept": ctx.artifact("b.png", png(3))}])
        (await look(ctx)).unwrap()

    async with Session(model := FakeModel(looks), tools=[shot], store=tmp_path / "db" if stored else None) as session:
        await session.run(main, deps=[])
    assert images_in(model.requests[1]) == [png(1), png(2)]


async def test_a_scripts_agent_is_not_shown_another_runs_artifact():
    async def keep(ctx):
        return ctx.artifact("private.png", png())

    def shot():
        return reference

    async with Session(model := FakeModel(looks), tools=[shot]) as session:
        reference = await session.run(keep)
        await session.run(Script("return (await ctx.agent('look', 'Look.', tools=['shot'])).ok"))
    assert "only its own run's artifacts" in model.requests[1].messages[-1]["content"]


async def test_a_model_that_cant_see_fails_and_a_resume_with_cuts_goes_on_from_the_result(tmp_path):
    async def main(ctx):
        return (await look(ctx, ctx.deps)).unwrap()

    model = Viewer(looks, images=False)
    async with Session(model, tools=[giving(png(), "called twice")], store=tmp_path / "db") as session:
        record = await session.wait(await session.start(main))
        assert (record.jobs["look"].error_kind, len(model.requests)) == ("input", 1)
        assert "allow_cuts=True" in record.jobs["look"].error
        record = await session.wait(await session.resume(record.id, main, deps={"allow_cuts": True}))
    assert (record.result, len(record.jobs["look"].cuts), len(model.requests)) == ("seen", 1, 2)
    assert "this model can't see" in model.requests[1].messages[-1]["content"]


async def test_a_result_with_too_many_images_is_an_error_and_keeps_none():
    for value in ([png(number) for number in range(21)], png() + bytes(parts.MAX_BYTES)):
        async with Session(model := FakeModel(looks), tools=[giving(value)]) as session:
            record = await session.wait(await session.start(look))
        assert "fewer or smaller" in model.requests[1].messages[-1]["content"]
        assert not record.artifacts


async def test_more_images_than_a_request_holds_cut_the_oldest(monkeypatch):
    monkeypatch.setattr(parts, "MAX_IMAGES", 2)
    for allow_cuts in (False, True):
        model = FakeModel(lambda request: call("shot") if len(request.messages) < 7 else "seen")
        async with Session(model, tools=[giving(png(1), png(2), png(3))]) as session:
            result = await session.run(look, {"allow_cuts": allow_cuts})
        assert result.error_kind == (None if allow_cuts else "input")
    assert images_in(model.requests[-1]) == [png(2), png(3)]


async def test_a_budget_reserves_for_the_image():
    for value, error_kind in (("text", None), (png(side=4000), "budget")):
        async with Session(FakeModel(looks), tools=[giving(value)], limits=Limits(token_budget=8000)) as session:
            assert (await session.run(look)).error_kind == error_kind


async def test_a_summary_is_written_from_the_images_that_it_replaces():
    def answer(request):
        if not request.tools:
            return "notes"
        return "seen" if png(2) in images_in(request) else call("shot")

    model, profiles = FakeModel(answer), [Profile("brief", compact=1)]
    async with Session(model, tools=[giving(png(1), png(2))], profiles=profiles) as session:
        (await session.run(look, {"profile": "brief"})).unwrap()
    assert [images_in(request) for request in model.requests[-2:]] == [[png(1)], [png(2)]]


async def test_reuse_notices_a_changed_image_behind_the_same_text(tmp_path):
    tool = giving(["long", png(1)], ["long", png(1)], ["long", png(2)], once=False, max_output=4)
    async with Session(model := FakeModel(looks), tools=[tool], store=tmp_path / "db") as session:
        for requests in (2, 2, 3):
            await session.run(look_for_id, reuse="latest")
            assert len(model.requests) == requests
    assert images_in(model.requests[-1]) == [png(2)]


@pytest.mark.parametrize("is_retraced", [False, True])
def test_a_reused_conversation_keeps_its_image_until_its_own_run_is_pruned(tmp_path, is_retraced):
    times = iter(["noon", "dusk" if is_retraced else "noon"])

    @subflows.tool(once=False)
    def clock():
        return next(times)

    async def main(ctx):
        return (await ctx.agent("look", "Look.", tools=["shot", "clock"])).id

    def prune(age):
        assert command_line(["prune", "--store", str(store), "--older-than", "0", "--status", age]) == 0

    async def then_fail(ctx):
        await main(ctx)
        raise ValueError

    store = tmp_path / "db"
    model = FakeModel(lambda request: {1: call("shot"), 3: call("clock")}.get(len(request.messages), "seen"))
    options = {"model": model, "tools": [giving(png(1), png(2)), clock], "store": store}
    with pytest.raises(ValueError):  # noqa: PT011
        subflows.run_sync(then_fail, **options)
    id = subflows.run_sync(main, reuse="workflow-1", **options)
    assert len(model.requests) == 3 + is_retraced
    prune("failed")
    subflows.run_sync(follow_up, id, **options)
    assert images_in(model.requests[-1]) == [png(1)]
    prune("completed")
    with closing(sqlite3.connect(store)) as db:
        assert db.execute("SELECT count(*) FROM blobs").fetchone() == (0,)


def test_a_recording_holds_the_images_hash(tmp_path, capsys):
    subflows.run_sync(look_for_id, model=FakeModel(looks), tools=[giving(png(1))], store=tmp_path / "db")
    assert command_line(["export", "1", "--format", "replay", "--store", str(tmp_path / "db")]) == 0
    (recording := tmp_path / "run.yaml").write_text(capsys.readouterr().out)
    subflows.run_sync(look_for_id, model=Replay(recording), tools=[giving(png(1))])
    with pytest.raises(AssertionError, match="attaches shot-"):
        subflows.run_sync(look_for_id, model=Replay(recording), tools=[giving(png(2))])


async def test_a_resume_serves_a_workflow_the_same_reference(tmp_path):
    async def main(ctx):
        image = (await ctx.tool("shot", "shot")).unwrap()["page"]
        if not ctx.deps:
            raise ValueError
        return (await ctx.agent("look", "Look.", attachments=image)).unwrap()

    model, tools = FakeModel(), [giving({"page": png(1)}, {"page": png(2)})]
    async with Session(model, tools=tools, store=tmp_path / "db") as session:
        record = await session.wait(await session.start(main))
    async with Session(model, tools=tools, store=tmp_path / "db") as session:
        await session.wait(await session.resume(record.id, main, deps=True))
    assert images_in(model.requests[0]) == [png(1)]


async def test_a_script_gets_a_reference_that_it_can_attach():
    def shot() -> bytes:
        return png()

    source = """
image = (await ctx.tool("shot", "shot")).unwrap()
await ctx.agent("look", "Look.", attachments=[image])
return image["artifact"]
"""
    async with Session(model := FakeModel(), tools=[shot]) as session:
        record = await session.wait(await session.start(Script(source)))
        assert await session.artifact(record.id, record.result) == png()
    assert images_in(model.requests[0]) == [png()]
