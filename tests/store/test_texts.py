"""A store keeps each text once, appends to conversations, refers to served jobs, and prunes around what is shared."""

import contextlib
import gc
import random
import sqlite3
import time
import weakref
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from subflows import Limits, Reply, Script, Session, StoreError
from subflows.core.records import run_of
from subflows.core.sessions import state
from subflows.store.coordination import pruning
from subflows.store.format import codec
from subflows.store.format.texts import TextReader, TextWriter, write_texts
from subflows.store.reading import replays, snapshots
from subflows.store.store import Store
from subflows.store.writing import journal
from subflows.testing import FakeModel, call

pytestmark = pytest.mark.anyio

PIECES = [random.Random(size).randbytes(size).hex() for size in (5, 130, 200, 1100, 3000)] + ["\0\ud800é" * 100]


def noise(seed, size):
    return random.Random(seed).randbytes(size // 2).hex()


@contextlib.contextmanager
def written(writer):
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        db.executescript("CREATE TABLE texts (id PRIMARY KEY, content); CREATE TABLE uses (text, run)")
        write_texts(db, 1, writer.new)
        yield db


@given(
    st.lists(st.lists(st.tuples(st.sampled_from(PIECES), st.sampled_from([0, 1, 90])), max_size=4), max_size=12),
    st.sampled_from([2, 1000]),
)
def test_any_texts_come_back_as_they_were(recipes, remembered):
    texts = ["".join(piece[cut:] for piece, cut in recipe) for recipe in recipes]
    writer = TextWriter()
    with mock.patch("subflows.store.format.texts._REMEMBERED_TEXTS", remembered):
        stored = codec.dumps(list(map(writer.shorten, texts)))
    with written(writer) as db:
        assert codec.loads(stored, TextReader(db, [stored])) == texts


@pytest.mark.parametrize("damage", ["DELETE FROM texts", "UPDATE texts SET content = x'0102'"])
def test_a_damaged_text_is_an_error(damage):
    writer = TextWriter()
    stored = codec.dumps(writer.shorten(noise(1, 20_000)))
    with written(writer) as db:
        db.execute(damage)
        with pytest.raises(StoreError, match="the store is damaged"):
            codec.loads(stored, TextReader(db, [stored]))


@pytest.fixture
def size(sql):
    """The bytes of all that jobs have stored."""
    columns = [("jobs", "data"), ("jobs", "messages"), ("turns", "data"), ("texts", "content"), ("blobs", "content")]
    return lambda: sum(
        sql(f"SELECT coalesce(sum(length({column})), 0) FROM {{schema}}{table}")[0][0] for table, column in columns
    )


@pytest.fixture
def prune(store):
    def prune(*statuses):
        with contextlib.closing(Store(store)) as opened:
            opened.open()
            return opened.prune(None, time.time() + 1, statuses)

    return prune


def stored_job(store, id, path):
    with contextlib.closing(Store(store)) as opened:
        opened.open()
        return opened.run(None, id).job(path).details


@pytest.mark.parametrize("template", ["{rules}\n{row}", "{row}\n{rules}", "{rules}"])
async def test_what_prompts_share_is_kept_once(store, size, template):
    system, rules = noise("system", 20_000), noise("rules", 20_000)
    prompts = [template.format(rules=rules, row=noise(i, 1000)) for i in range(50)]

    async def flow(ctx):
        await ctx.wait([ctx.agent(str(i), prompt, system=system) for i, prompt in enumerate(prompts)])

    async with Session(FakeModel(lambda request: "ok"), store=store) as session:
        await session.run(flow)
    assert size() < 40_000 + 50 * 1400
    row = stored_job(store, "workflow-1", "49")
    assert (row.system, row.messages[0]["content"]) == (system, prompts[49])


async def test_a_conversation_is_appended_to_and_reads_back_whole(store, sql):
    def page(number: int) -> str:
        return noise(number, 200)

    def reply(request):
        turn = len(request.messages)
        return [call("page", number=turn), call("page", number=-turn)] if turn < 60 else "Done, at long last."

    model = FakeModel(reply)
    async with Session(model, tools=[page], store=store) as session:
        await session.run(lambda ctx: ctx.wait(ctx.agent("a", "Read.", tools=[page])))
    messages = stored_job(store, "workflow-1", "a").messages
    assert messages == [*model.requests[-1].messages, {"role": "assistant", "content": "Done, at long last."}]
    assert sql("SELECT sum(length(data)) FROM {schema}turns")[0][0] < 1.5 * len(codec.dumps(messages))


async def read(ctx, number):
    return (await ctx.agent("read", noise(number, 3000))).unwrap()[:8]


async def read_all(ctx, numbers):
    return sorted([result.unwrap() async for _, result in ctx.map("row", read, numbers, key=str, window=4)])


@pytest.mark.parametrize("read_at_once", [0, 5000])
async def test_a_served_job_is_a_reference_through_any_number_of_runs(session, model, size, monkeypatch, read_at_once):
    monkeypatch.setattr(replays, "READ_AT_ONCE", read_at_once)
    first = await session.run(read_all, list(range(20)))
    before = size()
    await session.run(read_all, list(range(10)), reuse="workflow-1")
    assert await session.run(read_all, list(range(20)), reuse="workflow-2") == first
    assert (len(model.paths), size() - before < 30 * 30 + 10 * 150) == (20, True)  # ten subflows are new rows

    record = await session.inspect("workflow-3")
    job = record.jobs["row/19/read"]
    assert (job.reused, job.output, job.usage.cost, record.jobs["row/19"].status) == (
        True, f"re: {noise(19, 3000)}", 0, "completed",
    )  # fmt: skip
    assert record.started_at <= job.created_at <= record.ended_at


async def test_a_served_or_ended_agents_conversation_goes_on_from_the_store(store):
    async def start(ctx):
        return (await ctx.agent("a", "First.", system="Be brief.")).id

    model = FakeModel(lambda request: "Said.")
    async with Session(model, store=store) as session:
        ids = [await session.run(start), await session.run(start, reuse="workflow-1")]
        await session.run(lambda ctx: ctx.wait([ctx.agent(id, "Second.", resume=id) for id in ids]))
    said = [(request.system, [message["content"] for message in request.messages]) for request in model.requests[1:]]
    assert said == [("Be brief.", ["First.", "Said.", "Second."])] * 2


async def test_prune_keeps_what_another_run_refers_to_and_no_more(session, model, size, prune, monkeypatch):
    async def fail(ctx, numbers):
        ctx.artifact("big", noise("artifact", 30_000))
        await read_all(ctx, numbers)
        raise ValueError

    monkeypatch.setattr(pruning, "_SLICE_SECONDS", 0)
    monkeypatch.setattr(pruning, "_ROWS_AT_ONCE", 7)
    await session.wait(await session.start(fail, list(range(20))))
    whole = size()
    kept = await session.run(read_all, [0, 1], reuse="workflow-1")
    assert prune("failed") == ["workflow-1"]
    assert 0 < size() < (whole - 30_000) / 5
    assert await session.run(read_all, [0, 1], reuse="workflow-2") == kept
    assert len(model.paths) == 20
    assert (prune("completed"), size()) == (["workflow-2", "workflow-3"], 0)


async def test_prune_keeps_all_that_an_unfinished_run_may_yet_be_served(session, model, prune):
    async def stop_first(ctx, numbers):
        assert ctx.deps
        return await read_all(ctx, numbers)

    first = await session.run(read_all, [0, 1])
    await session.wait(await session.start(stop_first, [0, 1], reuse="workflow-1"))
    assert prune("completed") == ["workflow-1"]
    record = await session.wait(await session.resume("workflow-2", stop_first, deps=True))
    assert (record.result, len(model.paths)) == (first, 2)


async def test_a_burst_is_written_in_parts_and_a_large_run_is_read_in_pages(session, other, monkeypatch):
    async def flow(ctx):
        await ctx.wait([ctx.agent(f"a{i}", "x") if i % 3 else ctx.step(f"s{i}", int, i) for i in range(100)])

    monkeypatch.setattr(journal, "JOBS_AT_ONCE", 8)
    monkeypatch.setattr(snapshots, "LOADED_JOBS", 8)
    monkeypatch.setattr("subflows.core.records.PAGE", 16)
    await session.run(flow, limits=Limits(max_concurrency=4))
    live, stored = session.workflows["workflow-1"], await other.inspect("workflow-1")
    for jobs in ("jobs", "agents"):
        shown = [
            [(path, job.status, job.output) for path, job in getattr(each, jobs).items()] for each in (live, stored)
        ]
        assert shown[0] == shown[1]
    assert (len(stored.agents), stored.agents[-1].path, "a100" in stored.jobs) == (66, "a98", False)
    assert sum([event.type == "job.ended" async for event in other.events("workflow-1")]) == 100


async def test_a_session_keeps_no_prompts_and_only_its_familys_latest_jobs_in_memory(store, monkeypatch):
    class Prompt(str):
        pass

    async def flow(ctx, number):
        prompts.add(prompt := Prompt(noise(number, 3000)))
        return (await ctx.agent("a", prompt)).id

    class Forgetful:
        async def complete(self, request):
            return Reply(f"{len(request.messages)} messages")

    monkeypatch.setattr(state, "ENDED_RUNS_KEPT", 2)
    prompts = weakref.WeakSet()
    async with Session(Forgetful(), store=store) as session:
        children = [session.child(str(number)) for number in range(4)]
        ids = [await child.run(flow, number) for number, child in enumerate(children)]
        gc.collect()
        assert not prompts
        records = [next(iter(child.workflows.values())) for child in children]
        assert [len(run_of(record).jobs) for record in records] == [0, 0, 1, 1]
        assert [record.jobs["a"].output for record in records] == ["1 messages"] * 4
        types = [event.type async for event in children[0].events("workflow-1")]
        assert (types[0], types.count("job.ended"), types.count("run.ended")) == ("run.started", 1, 1)
        script = Script("return (await ctx.agent('b', 'More.', resume=input)).output")
        assert await children[0].run(script, ids[0]) == "3 messages"
