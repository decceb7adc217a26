"""`resume=` and stored attachments: what `resumable` promises, and reading the store without holding the loop."""

import threading

import anyio
import pytest

import subflows
from subflows import Limits, Session, UsageError
from subflows.store.databases.sqlite import SQLite
from subflows.testing import FakeModel, reply

pytestmark = pytest.mark.anyio


def accepts(ctx, result):
    try:
        ctx.agent(f"after-{result.name}", "x", resume=result.id).cancel()
    except UsageError:
        return False
    return True


async def test_resumable_says_whether_resume_takes_the_conversation(session, model):
    async def flow(ctx):
        first = await ctx.agent("first", "x")
        unsent = ctx.agent("unsent", "x", resume=first.id)
        unsent.cancel()
        held = [ctx.agent("held-new", "x"), ctx.agent("held-on", "x", resume=first.id)]
        await model.called("held-new", "held-on")
        for handle in held:
            handle.cancel()
        handles = [ctx.agent("fail-new", "x"), ctx.agent("fail-on", "x", resume=first.id), unsent, *held]
        return {result.name: (result.resumable, accepts(ctx, result)) for result in [first, *await ctx.wait(handles)]}

    yes, no = (True, True), (False, False)
    expected = {"first": yes, "fail-new": no, "fail-on": yes, "unsent": no, "held-new": no, "held-on": yes}
    assert await session.run(flow) == expected


async def test_an_answer_that_the_budget_cut_off_is_shown_and_not_resumable():
    async def flow(ctx):
        result = await ctx.agent("a", "x")
        return result.error_kind, bool(result.text), result.resumable, accepts(ctx, result)

    model = FakeModel(lambda request: reply("word " * 5000, input_tokens=5, output_tokens=5000))
    assert await subflows.run(flow, model=model, limits=Limits(token_budget=2000)) == ("budget", True, False, False)


@pytest.fixture
async def earlier(model, tmp_path):
    """A stored conversation's id, and a stored artifact's reference."""

    async def flow(ctx):
        return (await ctx.agent("a", "one")).id, ctx.artifact("notes.txt", "the notes")

    return await subflows.run(flow, model=model, store=tmp_path / "runs.db")


class Reads:
    """Watches a store's reads, and holds them while it is not `open`."""

    def __init__(self, monkeypatch):
        self.open, self.threads = threading.Event(), set()
        self.open.set()
        read = SQLite.read

        def watched(database):
            self.threads.add(threading.get_ident())
            assert self.open.wait(60)
            return read(database)

        monkeypatch.setattr(SQLite, "read", watched)


async def test_the_store_is_never_read_on_the_event_loop(model, earlier, tmp_path, monkeypatch):
    id, notes = earlier

    async def flow(ctx):
        assert "unknown" in (await ctx.agent("id", "two", resume="workflow-1:b")).error
        assert "unknown" in (await ctx.agent("artifact", "two", attachments=notes | {"sha256": "0" * 64})).error
        return await ctx.agent("b", "two", resume=id, attachments=notes)

    reads = Reads(monkeypatch)
    assert (await subflows.run(flow, model=model, store=tmp_path / "runs.db")).ok
    assert "the notes" in model.requests[-1].messages[2]["content"]
    assert (bool(reads.threads), threading.get_ident() in reads.threads) == (True, False)


async def test_a_job_that_waits_for_the_store_has_its_files_as_they_were_at_the_call(model, earlier, tmp_path):
    (id, notes), page = earlier, tmp_path / "page.txt"

    async def flow(ctx):
        page.write_text("at the call")
        handles = [ctx.agent("a", "two", resume=id, attachments=page), ctx.agent("b", "two", attachments=[notes, page])]
        page.write_text("afterwards")
        return [result.ok for result in await ctx.wait(handles)]

    assert await subflows.run(flow, model=model, store=tmp_path / "runs.db") == [True, True]
    assert all("at the call" in request.messages[-1]["content"] for request in model.requests[-2:])


async def test_a_slow_store_holds_up_only_the_jobs_that_need_it(model, earlier, tmp_path, monkeypatch):
    id, notes = earlier

    async def flow(ctx):
        reads.open.clear()
        handles = [
            ctx.agent("found", "two", resume=id, attachments=iter([notes])),
            ctx.agent("missing", "two", resume="workflow-1:b"),
            ctx.agent("dropped", "two", resume=id),
        ]
        assert (await ctx.agent("plain", "x")).ok
        assert [handle.result for handle in handles] == [None] * 3
        handles[2].cancel()
        reads.open.set()
        return await ctx.wait(handles)

    reads = Reads(monkeypatch)
    async with Session(model, store=tmp_path / "runs.db") as session:
        with anyio.fail_after(60):
            found, missing, dropped = await session.run(flow)
        assert (found.ok, missing.error[:20], dropped.status) == (True, "unknown conversation", "cancelled")
        assert [message["content"][-3:] for message in model.requests[-1].messages] == ["one", "one", "two"]
        assert list((await session.inspect("workflow-2")).jobs) == ["found", "missing", "dropped", "plain"]

        paid = len(model.requests)
        found, *_ = await session.child().run(flow, reuse="workflow-2")
        assert (found.ok, len(model.requests)) == (True, paid)


class Named:
    def __init__(self, name):
        self.name, self.requests = name, []

    async def complete(self, request):
        self.requests.append(request)
        return reply(self.name)


CONTINUES = """
try:
    return (await ctx.agent("more", "x", resume=input)).unwrap()
except UsageError as error:
    return str(error) + (await ctx.agent("more", "x", resume=input, model="offered")).unwrap()
"""


@pytest.mark.parametrize("way", ["next run", "subflow", "same ctx", "through a saved workflow", "graph"])
async def test_resume_does_not_let_a_script_reach_a_model_that_was_not_offered(way):
    private, script = Named("private"), subflows.Script(CONTINUES)

    async def saved(ctx, id):
        return (await ctx.agent("more", "x", resume=id)).unwrap()

    async def flow(ctx):
        id = (await ctx.agent("first", "x", model=private)).id
        if way == "subflow":
            return (await ctx.workflow("script", script, id)).unwrap()
        return await script(ctx, id) if way == "same ctx" else id

    async with Session(Named("offered"), saved={"saved": saved}) as session:
        outcome = await session.run(flow)
        if way == "next run":
            outcome = await session.run(script, outcome)
        elif way == "through a saved workflow":
            outcome = await session.run(
                subflows.Script('return (await ctx.workflow("w", "saved", input)).error'), outcome
            )
        elif way == "graph":
            more = {"id": "more", "type": "agent", "config": {"prompt": "x", "resume": "{{ input }}"}}
            id = await session.start(subflows.Graph({"nodes": [more], "sandbox": True}), outcome)
            outcome = (await session.wait(id)).error
    assert "not offered to scripts" in outcome
    assert len(private.requests) == 1


async def test_a_saved_workflow_under_a_script_continues_on_its_own_model():
    async def saved(ctx):
        first = await ctx.agent("first", "x", model=Named("private"))
        return (await ctx.agent("more", "x", resume=first.id)).unwrap()

    async with Session(Named("offered"), saved={"saved": saved}) as session:
        assert await session.run(subflows.Script('return (await ctx.workflow("w", "saved")).unwrap()')) == "private"
