"""20 runs of 50 jobs on two workers, while one of them or the database is taken away."""

import contextlib
import signal
from collections import Counter

import anyio.to_thread
import pytest

from subflows import Session
from tests.backends.cluster import app
from tests.backends.cluster.app import Order, notes, release
from tests.backends.cluster.fleet import Fleet

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

SLOTS = 16


@pytest.fixture
def fleet(servers, key, tmp_path, request):
    postgres, temporal = servers
    timeout = 3 if request.node.callspec.params.get("fault") in ("kill", "freeze") else 30
    with contextlib.closing(Fleet(postgres.url, f"{temporal.url(key)}?heartbeat_timeout={timeout}", tmp_path)) as fleet:
        yield fleet


@pytest.fixture
async def session(fleet, key):
    async with Session(store=fleet.store, cluster=fleet.cluster, owner=key) as session:
        yield session


def expected(key):
    totals = [0] * 5
    for chain in range(5):
        for i in range(10):
            totals[chain] += sum(f"re: {key}.{chain}.{i}.{totals[chain]}".encode())
    return totals


def repeats(key):
    """Calls for a job whose result some workflow had already seen, and which was therefore committed."""
    seen, found = set(), []
    for what, name, pid in notes(key):
        if what == "seen":
            seen.add(name)
        elif what == "called" and name.rpartition(".")[0] in seen:
            found.append((name, pid))
    return found


@pytest.mark.parametrize("fault", ["kill", "freeze", "database"])
async def test_every_run_ends_right_and_no_committed_job_runs_again(fleet, session, servers, key, until, fault):
    victim, survivor = fleet.add(2, "--max-runs", "12", "--max-concurrency", str(SLOTS))
    ids = [await session.start(app.chains, f"{key}.{i}") for i in range(20)]
    await until(lambda: sum((what, pid) == ("seen", victim.pid) for what, _, pid in notes(key)) >= 50)
    assert len({name for what, name, _ in notes(key) if what == "seen"}) < 1000
    if fault == "database":
        servers[0].stop(crash=True)
        await anyio.to_thread.run_sync(servers[0].start)
    else:
        victim.send_signal(signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
    results = [(await session.wait(id)).result for id in ids]
    assert (results, repeats(key)) == ([expected(f"{key}.{i}") for i in range(20)], [])

    calls = Counter(name for what, name, _ in notes(key) if what == "called")
    taken_over = fleet.log().count("taken up") - 20
    assert (len(calls), f"{ids[0]} taken up" in fleet.log(), "taken up" in fleet.log(survivor)) == (1000, True, True)
    # Only a chain's one job in flight can be lost with its worker.
    assert calls.total() - 1000 <= 5 * taken_over
    assert (taken_over > 0) == (fault != "database")

    if fault == "freeze":
        stored = [
            servers[0].sql(f"SELECT * FROM subflows.{table} ORDER BY 1, 2") for table in ("runs", "jobs", "events")
        ]
        victim.send_signal(signal.SIGCONT)
        victim.terminate()
        assert await anyio.to_thread.run_sync(victim.wait) == 0
        for table, rows in zip(("runs", "jobs", "events"), stored, strict=True):
            assert servers[0].sql(f"SELECT * FROM subflows.{table} ORDER BY 1, 2") == rows
        assert len(repeats(key)) <= SLOTS  # it may have been frozen on the point of sending these


async def test_sigterm_lets_runs_end_and_hands_the_rest_to_another_worker(fleet, session, key, until):
    (leaving,) = fleet.add(1, "--drain", "600")
    short, long = [await session.start(app.steps, Order(key=key, names=[name, f"held-{name}"])) for name in "ab"]
    await until(lambda: len(notes(f"{key}.held")) == 2)
    leaving.terminate()
    await until(lambda: "draining" in fleet.log())
    release(f"{key}.held-a")
    assert (await session.wait(short)).status == "completed"
    leaving.terminate()
    assert (await anyio.to_thread.run_sync(leaving.wait), (await session.inspect(long)).status) == (0, "running")

    (hasty,) = fleet.add(1, "--drain", "0.1")
    await until(lambda: any(pid == hasty.pid for *_, pid in notes(key)))
    hasty.terminate()
    assert await anyio.to_thread.run_sync(hasty.wait) == 0

    release(f"{key}.held-b")
    fleet.add(1)
    assert (await session.wait(long)).status == "completed"
    calls = Counter(name.removeprefix(f"{key}.") for what, name, _ in notes(key) if what == "called")
    assert calls == {"a": 1, "held-a": 1, "b": 1, "held-b": 3}
