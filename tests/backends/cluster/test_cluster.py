"""What only a cluster does."""

import contextlib
import json
import socket
import subprocess
import sys

import pytest

import subflows
from subflows import Limits, Session, UsageError
from subflows.session import parts_of
from subflows.store.rows import Definition, Lease, Parked, StoredFunction, StoredModel
from subflows.store.store import Store
from tests.backends.cluster import app
from tests.backends.cluster.app import Order, notes, release
from tests.backends.cluster.fleet import Fleet

pytestmark = pytest.mark.anyio
on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])


@pytest.fixture
def open_session(fleet, key):
    return lambda **options: Session(**{"store": fleet.store, "cluster": fleet.cluster, "owner": key} | options)


async def test_detached_and_paused_runs_outlive_their_session_and_any_process_wakes_them(
    open_session, fleet, key, until
):
    async with open_session() as session:
        detached = await session.start(app.steps, Order(key=key, names=["held"]), detach=True)
        await session.cancel_all()
        paused = await session.start(app.gate, key)
        await session.wait(paused, until="paused")
    await until(lambda: f"{paused} parked" in fleet.log())
    async with open_session(cluster=None) as session:
        assert [record.status for record in await session.runs()] == ["paused", "running"]
        with pytest.raises(UsageError, match="already running"):
            await session.resume(paused, app.gate)
        release(f"{key}.held")
        await session.answer(paused, "count", 1)
        await session.answer(paused, "day", "2030-01-02")
        assert [(await session.wait(id)).status for id in (detached, paused)] == ["completed", "completed"]


@on_asyncio
async def test_a_timer_holds_no_worker_and_wakes_its_run_which_reruns_nothing_twice(open_session, fleet, key):
    async with open_session() as session:
        first = await session.start(app.nap, key)
        await session.wait(first, until="paused")
        await session.cancel(first)
        record = await session.wait(await session.start(app.nap, key, reuse=first, rerun=["before"]))
    assert (record.result, f"{record.id} parked" in fleet.log(), len(notes(key))) == ("nap", True, 2)


@on_asyncio
async def test_an_answer_that_only_the_worker_can_refuse_is_asked_for_again(open_session, key, until):
    told = []
    async with open_session(notify=told.append) as session:
        id = await session.start(app.gate, key)
        await session.wait(id, until="paused")
        await session.answer(id, "day", "not a date")
        await until(lambda: len(told) == 3)
        assert ([each.question for each in told], len(session.workflows[id].questions)) == (["day", "count", "day"], 2)


async def test_recover_leaves_the_questions_that_its_session_is_yet_to_read(open_session, fleet, key, until):
    told = []
    async with open_session(notify=told.append) as session:
        async with parts_of(session).backend.follower.turn:
            id = await session.start(app.gate, key)
            await until(lambda: f"{id} parked" in fleet.log())
            await session.recover()
        await session.wait(id, until="paused")
    assert sorted(each.question for each in told) == ["count", "day"]


@on_asyncio
async def test_only_ids_pass_through_temporal_and_no_ticket_is_left(open_session, fleet, servers, key, until):
    from temporalio.client import Client

    async with open_session() as session:
        await session.run(subflows.Script("return len(input)"), key * 1_000_000)
        parked = await session.start(app.gate, key)
        await until(lambda: f"{parked} parked" in fleet.log())
        await session.cancel(parked)
    client = await Client.connect(f"127.0.0.1:{servers[1].port}")
    summaries = servers[0].sql(f"SELECT data FROM subflows.runs WHERE owner = '{json.dumps(key)}'")
    assert len(summaries) == 2
    for (summary,) in summaries:
        ticket = client.get_workflow_handle(json.loads(summary)["cluster"]["ticket"])
        await ticket.result()
        history = b"".join(event.SerializeToString() for event in (await ticket.fetch_history()).events)
        assert (key.encode() in history, len(history) < 5000) == (False, True)


@on_asyncio
async def test_what_cannot_travel_is_refused_with_the_reason(open_session):
    async def stranger(ctx): ...

    async with open_session() as session:
        with pytest.raises(UsageError, match=r"no workflow 'stranger'; it has 'steps', .*--app"):
            await session.run(stranger)
        with pytest.raises(UsageError, match="deps can't travel"):
            await session.run(app.gate, "x", deps=object())
        with pytest.raises(UsageError, match="budget can't cover"):
            session.child(limits=Limits(cost_budget=1))
        assert [record.status for record in await session.runs()] == ["failed"]


@on_asyncio
async def test_a_run_that_temporal_refuses_is_failed_and_can_be_resumed(open_session, key, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TEMPORAL_NAMESPACE", "missing")
        async with open_session() as session:
            with pytest.raises(subflows.SubflowsError, match="missing is not found"):
                await session.start(app.steps, Order(key=key, names=["a"]))
    async with open_session() as session:
        (record,) = await session.runs("failed")
        assert (await session.wait(await session.resume(record.id))).status == "completed"


@on_asyncio
async def test_a_server_that_is_not_there_is_named_without_the_key(open_session, monkeypatch):
    monkeypatch.setenv("TEMPORAL_API_KEY", "s3cret")
    with socket.socket() as ours:  # bound, and not listening
        ours.bind(("127.0.0.1", 0))
        with pytest.raises(subflows.SubflowsError, match=r"127\.0\.0\.1.*can't be used") as raised:
            async with open_session(cluster=f"temporal://127.0.0.1:{ours.getsockname()[1]}/q"):
                pass
    assert "s3cret" not in str(raised.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cluster": "host:7233"}, "must look like"),
        ({"cluster": "temporal://host:port/q"}, "must look like"),
        ({"cluster": "temporal://me:s3cret@host/q"}, "TEMPORAL_API_KEY"),
        ({"cluster": "temporal://host/q?api_key=s3cret"}, "'namespace', 'heartbeat_timeout'"),
        ({"cluster": "temporal://host/q?heartbeat_timeout=nan"}, "number of seconds"),
        ({"cluster": "temporal://host/q"}, "postgresql://"),
        ({"cluster": "temporal://host/q", "store": "runs.db"}, "postgresql://"),
    ],
)
def test_a_bad_address_is_refused_before_any_connection(options, message):
    with pytest.raises(UsageError, match=message) as raised:
        Session(**options)
    assert "s3cret" not in str(raised.value)


async def test_detach_needs_a_cluster(session):
    with pytest.raises(UsageError, match="has none"):
        await session.start(app.gate, "x", detach=True)


def test_a_late_activity_takes_nothing_and_a_run_that_kills_its_workers_is_failed(tmp_path):
    with contextlib.closing(Store(tmp_path / "runs.db")) as store:
        store.open()
        definition = Definition(StoredFunction("x", None), "null", Limits(), Limits(), StoredModel())
        run = store.create(None, definition, lease=Lease("q", "t"))
        number, take = run.number, store.leases.take
        assert [take(number, "t", (0, attempt)).attempt for attempt in (1, 3)] == [1, 2]
        assert (take(number, "t", (0, 2)), take(number, "other", (9, 9))) == (Parked(0), None)
        taken = [take(number, "t", (0, attempt)) for attempt in range(4, 13)]
        assert [each is None for each in taken] == [False] * 8 + [True]
        assert "10 workers in a row" in store.run(None, run.id).summary.error


@on_asyncio
async def test_the_example_app_serves_a_worker(servers, key, tmp_path):
    told = []
    with contextlib.closing(Fleet(servers[0].url, servers[1].url(key), tmp_path, app="app:options")) as fleet:
        fleet.add(1, "--project", "examples/cluster", "--max-jobs", "0")
        async with Session(store=fleet.store, cluster=fleet.cluster, notify=told.append) as session:

            async def publish(ctx, topic):
                """Only its name is sent."""

            await session.wait(await session.start(publish, "tides"))
    assert "job limit exceeded (max 0)" in told[0].text


def test_the_command_line_runs_a_projects_workflows_on_a_worker_in_another_namespace(servers, key, tmp_path):
    (tmp_path / ".subflows/workflows").mkdir(parents=True)
    (tmp_path / ".subflows/workflows/confirm.py").write_text(
        "import os\nasync def main(ctx, input):\n"
        "    return [input, (await ctx.ask('ok', 'Go?', bool)).output, os.getpid()]"
    )
    (tmp_path / "add.script").write_text("await ctx.sleep('nap', 0)\nreturn input + 1")
    cluster = f"{servers[1].url(key)}?namespace=other"

    def cli(*words):
        command = [sys.executable, "-m", "subflows", *words, "--store", servers[0].url, "--owner", key]
        return subprocess.run(command, cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True, text=True)

    with contextlib.closing(Fleet(servers[0].url, cluster, tmp_path, app=None)) as fleet:
        (worker,) = fleet.add(1, "--project", str(tmp_path))
        done = cli("run", "add.script", "1", "--cluster", cluster)
        assert (done.returncode, done.stdout, "completed  nap" in done.stderr) == (0, "2\n", True), done.stderr
        paused = cli("run", "confirm", "x", "--cluster", cluster, "--json")
        assert (paused.returncode, "Answer with" in paused.stderr, "Resume" in paused.stderr) == (3, True, False)
        id = json.loads(paused.stdout)["id"]
        assert cli("answer", id, "ok", "yes").returncode == 0
        assert cli("watch", id).returncode == 0
        assert json.loads(cli("show", id, "--json").stdout)["result"] == ["x", True, worker.pid]
        assert cli("show", id, "--html", "run.html").returncode == 0
        assert "Go?" in (tmp_path / "run.html").read_text()
        assert (cli("prune", "--older-than", "0").returncode, id in cli("runs").stdout) == (0, False)


@on_asyncio
async def test_an_evaluation_is_refused(open_session):
    async with open_session() as session:
        with pytest.raises(UsageError, match="can't run on a cluster"):
            await session.evaluate(app.gate, [1], {"plain": {}}, score=lambda *_: True)
