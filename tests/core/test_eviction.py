"""The finished items of a map leave memory, and what shows them reads the store or says what is gone."""

import gc
from collections import Counter

import anyio
import pytest

import subflows
from subflows import UsageError
from subflows.core.jobs.tree import Job
from subflows.core.records import run_of
from subflows.core.waiting import eviction
from subflows.core.waiting.races import _Races
from subflows.testing import FakeModel
from subflows.toolkit.reports import last_logs, run_report

pytestmark = pytest.mark.anyio

ROWS = 200
PATHS = {f"rows/{n}{below}" for n in range(ROWS) for below in ("", "/say")}


@pytest.fixture(autouse=True)
def little_is_kept(monkeypatch):
    for name, value in {"JOBS_KEPT": 20, "JOBS_AT_ONCE": 10, "BACKLOG": 40}.items():
        monkeypatch.setattr(eviction, name, value)
    monkeypatch.setattr("subflows.core.sessions.state.RELAY_BACKLOG", 100)


@pytest.fixture
def model():
    def answer(request):
        if request.prompt in ("3", "5"):
            raise RuntimeError("the model broke")
        return f"re: {request.prompt}"

    return FakeModel(answer)


@pytest.fixture
async def stored(model, tmp_path):
    async with subflows.Session(model, store=tmp_path / "runs.db") as session:
        yield session


@pytest.fixture(params=["memory", "store"])
async def either(request, model, tmp_path):
    async with subflows.Session(model, store=tmp_path / "runs.db" if request.param == "store" else None) as session:
        yield session


async def say(ctx, item):
    return (await ctx.agent("say", f"{item}")).unwrap()


async def main(ctx):
    ctx.log("before")
    return sum([result.ok async for _, result in ctx.map("rows", say, range(ROWS), key=str, window=8)])


async def finished(session, workflow=main, **options):
    record = await session.wait(await session.start(workflow, **options))
    assert record.status == "completed", record.error
    return record


async def test_nothing_of_an_old_item_stays_in_memory(either, model):
    async def race(ctx, item):
        handles = [ctx.agent(name, "Read it.", attachments=f"file {item}".encode()) for name in "ab"]
        return (await ctx.wait(handles, "first"))[0].unwrap()

    async def many(ctx):
        async for _, result in ctx.map("rows", race, range(ROWS), window=4):
            result.unwrap()
        model.requests.clear()  # each refers to its job
        gc.collect()
        jobs = sum(type(each).__base__ is Job and each.run is run for each in gc.get_objects())
        races = len(run.local(_Races).counts), len(run.job_table.winners)
        return jobs, *races, len(run.artifacts.blobs), (len(run.events) - run.events.trimmed) // 5

    id = await either.start(many)
    run = run_of(either.workflows[id])
    assert max((await either.wait(id)).result) < 80


async def test_large_items_leave_sooner(session):
    async def large(ctx):
        return len([pair async for pair in ctx.map("rows", say, [letter * 500_000 for letter in "abcdef"])])

    assert len(run_of(await finished(session, large)).jobs) <= 2


async def test_records_read_the_store(stored):
    record = await finished(stored)
    assert len(run_of(record).jobs) < 100
    assert (len(record.jobs), len(record.agents)) == (2 * ROWS, ROWS)
    assert set(record.jobs) == PATHS
    assert list(record.agents) == [job.path for job in record.jobs.values() if job.kind == "agent"]
    assert [record.jobs[index].path for index in range(2 * ROWS)] == list(dict(record.jobs.items()))
    assert record.agents["rows/7/say"].output == "re: 7"
    assert "the model broke" in record.agents["rows/3/say"].error
    assert "rows/7" in record.jobs
    assert "rows/7" not in record.agents
    assert "rows" not in record.jobs


async def test_with_no_store_counts_usage_and_failures_remain(session, model):
    record = await finished(session)
    assert (len(record.jobs), len(record.agents)) == (2 * ROWS, ROWS)
    assert record.usage.input_tokens == ROWS - 2
    failed = {job.path for job in record.jobs.values() if job.status == "failed"}
    assert failed == {"rows/3", "rows/3/say", "rows/5", "rows/5/say"}
    assert "the model broke" in record.agents["rows/3/say"].error
    assert "rows/7" not in record.jobs


async def test_the_toolkit_reports_every_item(either):
    record = await finished(either)
    report = run_report(record, 0, 0)
    assert report["counts"] == {"completed": ROWS - 2, "failed": 2}
    assert any(line.startswith("rows/3/say: failed") for line in report["agents"])
    assert await last_logs(either, record.id) == ["before"]


async def test_a_reader_that_keeps_up_misses_nothing(either):
    types = Counter([event.type async for event in either.events(await either.start(main))])
    assert (types["job.ended"], types["text"], types["events.skipped"]) == (2 * ROWS, ROWS - 2, 0)


@pytest.mark.parametrize("read_first", [0, 30])
async def test_a_late_reader_gets_the_stored_events_and_a_count_of_the_rest(either, read_first):
    id = await either.start(main)
    slow, every, late = either.events(id), [], []
    async for event in either.events(id):
        every.append(event)
        if len(late) < read_first:
            late.append(await anext(slow))
    late += [event async for event in slow]
    skipped = [event.data["count"] for event in late if event.type == "events.skipped"]
    assert len(late) - len(skipped) + sum(skipped) == len(every)
    if run_of(either.workflows[id]).journal is not None:
        assert [event for event in late if event.type not in ("text", "events.skipped")] == [
            event for event in every if event.type != "text"
        ]


async def test_a_slow_on_event_is_told_what_it_missed(model):
    every, got, go = [], [], anyio.Event()

    async def slow(event):
        await go.wait()
        got.append(event)

    async with subflows.Session(model, on_event=slow) as session:
        every += [event async for event in session.events(await session.start(main))]
        go.set()
    skipped = [event.data["count"] for event in got if event.type == "events.skipped"]
    assert len(got) < 300
    assert len(got) - len(skipped) + sum(skipped) == len(every)
    assert got[-1].type == "run.ended"


async def follow_up(ctx):
    async def identify(ctx, item):
        return (await ctx.agent("say", f"{item}")).id

    ids = [result.output async for _, result in ctx.map("rows", identify, range(ROWS), ordered=True, window=8)]
    return (await ctx.agent("more", "Go on.", resume=ids[0])).unwrap()


async def test_an_agent_that_has_left_is_continued_from_the_store(stored, model):
    await stored.run(follow_up)
    assert [message["content"] for message in model.requests[-1].messages] == ["0", "re: 0", "Go on."]


async def test_with_no_store_what_has_left_is_refused(session):
    with pytest.raises(UsageError, match="has left memory"):
        await session.run(follow_up)
    with pytest.raises(UsageError, match="would be paid for again"):
        await session.run(follow_up, reuse="workflow-1")


async def test_served_items_leave_too_once_they_are_written(stored, model):
    first = await finished(stored)
    model.requests.clear()
    record = await finished(stored, reuse=first.id)
    assert sorted(request.prompt for request in model.requests) == ["3", "5"]
    assert len(run_of(record).jobs) < 120
    assert sum(job.reused for job in record.jobs.values()) == run_report(record, 0, 0)["reused"] == ROWS - 2


async def test_a_run_that_a_cap_stopped_resumes_where_it_was(stored, model):
    id = await stored.start(main, limits=subflows.Limits(max_jobs=120))
    assert "max_jobs" in (await stored.wait(id)).error
    await stored.resume(id, main, limits=subflows.Limits(max_jobs=None))
    assert (await stored.wait(id)).result == ROWS - 2
    assert len(model.requests) == ROWS + 2
    events = [event async for event in stored.events(id)]
    assert {event.path for event in events if event.type == "job.ended"} == PATHS
