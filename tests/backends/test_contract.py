"""What a session promises, on every backend."""

import datetime
import functools
import json

import anyio
import pytest

import subflows
from subflows import Limits, Script, Session, UsageError
from subflows.testing import FakeModel
from subflows.toolkit.reports import run_report
from tests.backends.cluster import app
from tests.backends.cluster.app import Order, Report, notes, release
from tests.stage import statuses

pytestmark = pytest.mark.anyio


STORED = ["sqlite", "postgres", "cluster"]
with_a_store = pytest.mark.parametrize("place", STORED, indirect=True)


@pytest.fixture(params=["memory", *STORED])
def place(request, tmp_path):
    if request.param == "cluster":
        fleet = request.getfixturevalue("fleet")
        return {"store": fleet.store, "cluster": fleet.cluster}
    place = {"model": FakeModel(app.answer)}
    if request.param == "sqlite":
        place["store"] = tmp_path / "runs.db"
    elif request.param == "postgres":
        place["store"] = request.getfixturevalue("servers")[0].url
    return place


@pytest.fixture
def told():
    return []


@pytest.fixture
def heard():
    return []


@pytest.fixture
def open_session(place, key, told, heard):
    return functools.partial(Session, **place, **app.OPTIONS, owner=key, notify=told.append, on_event=heard.append)


@pytest.fixture
async def session(open_session):
    async with open_session() as session:
        yield session


def calls(key):
    return [name.removeprefix(f"{key}.") for what, name, _ in notes(key) if what == "called"]


async def test_run_returns_a_typed_value_and_tells_nobody(session, key, told):
    report = await session.run(app.steps, Order(key=key, names=["a", "b"]))
    assert report == Report(day=datetime.date(2030, 1, 2), lines=[f"re: {key}.a", f"re: {key}.b"])
    assert ([record.status for record in session.workflows.values()], told) == (["completed"], [])


async def test_a_large_run_shows_its_jobs_without_holding_them(session, key, monkeypatch):
    monkeypatch.setattr("subflows.store.reading.snapshots.LOADED_JOBS", 2)
    record = await session.wait(await session.start(app.rows, key))
    assert record.result == [True, False, True]
    assert (len(record.jobs), record.agents["rows/b/b"].output) == (6, f"re: {key}.b")
    report = run_report(session.workflows[record.id], 0, 0)
    assert (report["counts"], len(report["agents"])) == ({"completed": 2, "failed": 1}, 3)


async def test_a_background_run_has_a_record_events_artifacts_and_one_notification(session, place, key, told, heard):
    deps = None if "cluster" in place else "the pool"
    id = await session.start(app.busy, key, tool_call_id="call-1", deps=deps)
    record = session.workflows[id]
    assert (record.status, record.name, record.result) == ("running", "busy", None)
    events = [event async for event in session.events(id) if event.type != "text"]
    assert (record.status, record.result) == ("completed", [2, "provider", f"{key} with the pool"])
    assert statuses(record) == statuses(await session.inspect(id)) == {
        "sub": "completed", "sub/a": "completed", "sub/b": "completed", "flaky": "failed", "step": "completed",
        "tool": "completed",
    }  # fmt: skip
    assert (list(record.agents), record.agents[0].output) == (["sub/a", "sub/b", "flaky", "tool"], f"re: {key}.a")
    assert record.usage.input_tokens == sum(job.usage.input_tokens for job in record.agents.values()) > 0
    assert [event.type for event in events if event.path is None] == ["run.started", "log", "artifact", "run.ended"]
    assert events == [event for event in heard if event.type != "text"]
    assert {event.tool_call_id for event in events} == {"call-1"}
    assert (list(record.artifacts), await session.artifact(id, "notes.txt")) == (
        ["notes.txt"],
        "é".encode() * 3_000_000,
    )
    assert [(each.id, each.status, each.tool_call_id) for each in told] == [(id, "completed", "call-1")]
    assert "6 jobs: 5 completed, 1 failed, 0 cancelled" in told[0].text


async def test_a_graph_travels_as_its_definition(session, key):
    nodes = [
        {"id": "draft", "type": "agent", "config": {"prompt": "{{ input.key }}"}},
        {"id": "done", "type": "end", "config": {"output": "{{ draft }}!"}},
    ]
    graph = subflows.Graph({"nodes": nodes, "edges": [{"from": "draft", "to": "done"}]})
    assert await session.run(graph, {"key": key}) == f"re: {key}!"


async def test_a_failure_is_raised_with_its_kind_and_its_run(session, key):
    for workflow, input, kind, message in [
        (app.broken, "usage", UsageError, "non-empty"),
        (app.broken, "limit", subflows.LimitError, "job limit exceeded"),
        (app.broken, "its own", Exception, "its own"),
        (app.steps, Order(key=key, names=["flaky"]), subflows.JobError, "'flaky' failed.*the model broke"),
        (Script("x = 1\nreturn x / 0"), None, subflows.ScriptError, "line 2"),
    ]:
        with pytest.raises(kind, match=message) as raised:
            await session.run(workflow, input, limits=Limits(max_jobs=1))
        record = list(session.workflows.values())[-1]
        assert (record.status, raised.value.__notes__[-1]) == ("failed", f"in subflows run {record.id}")
    assert raised.value.line == 2


@pytest.mark.parametrize("how", ["cancel", "cancel_all", "leaving", "caller"])
async def test_a_cancel_returns_once_the_jobs_have_stopped_and_tells_nobody(open_session, key, told, until, how):
    order = Order(key=key, names=["a", "held"])
    async with open_session() as session, anyio.create_task_group() as group:
        group.start_soon(session.run if how == "caller" else session.start, app.steps, order)
        await until(lambda: "held" in calls(key) and any("held" in each.jobs for each in session.workflows.values()))
        (record,) = session.workflows.values()
        job = record.jobs["held"]
        if how == "caller":
            group.cancel_scope.cancel()
        elif how != "leaving":
            await (session.cancel(record.id) if how == "cancel" else session.cancel_all())
            assert record.status == "cancelled"
    assert (record.status, job.status, record.jobs["a"].status, told) == ("cancelled", "cancelled", "completed", [])
    assert notes(key)[-1][:2] == ("interrupted", f"{key}.held")


async def test_a_foreground_run_that_is_cancelled_or_times_out_raises(session, key, until):
    async def cancel():
        await until(lambda: calls(key) and session.workflows)
        await session.cancel_all()

    async with anyio.create_task_group() as group:
        group.start_soon(cancel)
        with pytest.raises(subflows.RunCancelled):
            await session.run(app.steps, Order(key=key, names=["held"]))
    with pytest.raises(subflows.LimitError, match="timed out"):
        await session.child(key, limits=Limits(timeout=0.05)).run(app.steps, Order(key=key, names=["held"]))


async def test_questions_pause_a_run_and_are_announced_once(session, place, key, told, until, request):
    id = await session.start(app.gate, key)
    record = await session.wait(id, until="paused")
    assert (record.status, list(record.questions), record.questions["count"].text) == (
        "paused", ["day", "count"], "How many?",
    )  # fmt: skip
    if "cluster" in place:
        await until(lambda: f"{id} parked" in request.getfixturevalue("fleet").log())
    with pytest.raises(UsageError, match="still open"):
        await session.answer(id, "count", "many")
    await session.answer(id, "count", 3)
    assert list((await session.wait(id, until="paused")).questions) == ["day"]
    await session.answer(id, "day", "2031-02-03")
    assert (await session.wait(id, until="paused")).result == ["2031-02-03", 3]
    assert ([each.question for each in told], calls(key)) == (["day", "count", None], ["draft"])


@with_a_store
async def test_resume_and_reuse_repeat_only_what_they_must(session, key, told):
    order = Order(key=key, names=["a", "b", "flaky"])
    id = await session.start(app.steps, order)
    assert (await session.wait(id)).status == "failed"
    release(f"{key}.flaky")
    record = await session.wait(await session.resume(id, rerun=["b"]))
    assert (record.status, [job.reused for job in record.jobs.values()]) == ("completed", [True, False, False])
    await session.run(app.steps, order, reuse=id, rerun=["a"])
    assert (calls(key), [each.status for each in told]) == (
        ["a", "b", "flaky", "b", "flaky", "a"],
        ["failed", "completed"],
    )
    with pytest.raises(UsageError, match="has completed"):
        await session.resume(id)


@with_a_store
async def test_a_resume_retries_the_failed_job_of_a_completed_run(session, key, told):
    id = await session.start(app.busy, key)
    assert (await session.wait(id)).jobs["flaky"].status == "failed"
    release(f"{key}.flaky")
    record = await session.wait(await session.resume(id))
    assert (record.result[1], calls(key)) == (None, ["a", "b", "flaky", "flaky"])
    assert [each.status for each in told] == ["completed", "completed"]


async def test_reuse_serves_what_is_unchanged(session, key):
    id = await session.start(app.steps, Order(key=key, names=["a", "b"]))
    await session.wait(id)
    await session.run(app.steps, Order(key=key, names=["a", "b", "c"]), reuse=id, rerun=["b"])
    assert calls(key) == ["a", "b", "b", "c"]


async def test_reuse_latest_starts_plainly_and_then_serves_the_newest_run(session, key):
    for names in ("a", "b", "cba"):
        await session.run(app.steps, Order(key=key, names=list(names)), reuse="latest")
    assert calls(key) == ["a", "b", "c"]


@with_a_store
@pytest.mark.parametrize(
    ("first_session", "own", "next_session", "resume", "cap"),
    [(1, None, None, None, 1), (1, None, 2, None, 2), (None, 1, 2, None, 1), (None, 1, 2, 3, 3), (3, None, 1, 2, 2)],
)
async def test_a_resume_merges_limits_by_one_rule(open_session, key, first_session, own, next_session, resume, cap):
    """Later goes before earlier, and a run's own before any session's."""

    def limits(max_jobs):
        return None if max_jobs is None else Limits(max_jobs=max_jobs)

    async with open_session(limits=limits(first_session)) as session:
        id = await session.start(app.steps, Order(key=key, names=list("abcde")), limits=limits(own))
        await session.wait(id)
    async with open_session(limits=limits(next_session)) as session:
        record = await session.wait(await session.resume(id, limits=limits(resume)))
    assert f"job limit exceeded (max {cap})" in record.error


async def test_a_child_session_has_its_own_runs(session, place, key):
    mine, theirs = session.child(f"{key}-me"), session.child(f"{key}-you")
    ids = [await each.start(app.steps, Order(key=key, names=["held"])) for each in (mine, theirs)]
    attempts = [theirs.wait, theirs.cancel, theirs.inspect, lambda id: anext(theirs.events(id))]
    if "store" in place:
        attempts.append(theirs.resume)
    for attempt in attempts:
        with pytest.raises(UsageError, match="unknown run"):
            await attempt(ids[0])
    await mine.aclose()
    release(f"{key}.held")
    assert [mine.workflows[ids[0]].status, (await theirs.wait(ids[1])).status] == ["cancelled", "completed"]


async def test_the_toolkit_starts_reads_lists_and_cancels(session, key, told):
    async def call(name, /, **arguments):
        return json.loads(await subflows.Toolkit(session).call(name, arguments))

    script = 'print("hello")\nreturn (await ctx.agent("held", input)).output'
    first = await call("start_workflow", script=script, input=key)
    second = await call("start_workflow", name="gate", input=key)
    asking = await call("get_workflow", id=second["id"], wait=60)
    assert (first["status"], asking["status"], len(asking["questions"])) == ("running", "paused", 2)
    assert (await call("cancel_workflow", id=second["id"]))["status"] == "cancelled"
    release(key)
    report = await call("get_workflow", id=first["id"], wait=60)
    assert (report["result"], report["log"], report["counts"]) == (f"re: {key}", ["hello"], {"completed": 1})
    assert [run["status"] for run in (await call("list_workflows"))["runs"]] == ["cancelled", "completed"]
    assert [each for each in told if each.question is None] == []


@with_a_store
async def test_overrides_are_stored_with_a_run_and_a_resume_may_replace_them(session, key):
    async def systems():
        record = await session.wait(id)
        return [job.output for job in record.jobs.values() if job.name.endswith("system")]

    order = Order(key=key, names=["system", "flaky-system"])
    id = await session.start(app.steps, order, overrides={"*system": {"system": "first"}})
    assert await systems() == ["first", None]
    await session.resume(id, app.steps)
    assert (await systems(), calls(key)) == (["first", None], ["system", "flaky-system", "flaky-system"])
    release(f"{key}.flaky-system")
    await session.resume(id, app.steps, overrides={"system": {"system": "first"}, "flaky*": {"system": "second"}})
    assert (await systems(), calls(key).count("system")) == (["first", "second"], 1)
