"""What a run and a job cost on a cluster, and how throughput grows with workers.

It starts its own PostgreSQL and Temporal from the programs in $SUBFLOWS_TEST_SERVERS, and reads CPU time from /proc.
"""

import asyncio
import contextlib
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from measure import Instant, fan_out, heading, row

import subflows

HERE = Path(__file__).parent
LATENCY, SLOTS = 0.5, 4


class Slow(Instant):
    async def complete(self, request: subflows.Request) -> subflows.Reply:
        await asyncio.sleep(LATENCY)
        return await super().complete(request)


async def in_turn(ctx: subflows.Context, count: int) -> int:
    """The dearest shape: no two jobs of a run share a commit."""
    for i in range(count):
        (await ctx.agent(f"read-{i}", f"What is broken? {i}")).unwrap()
    return count


instant = {"model": Instant(), "saved": {"fan_out": fan_out, "in_turn": in_turn}}
slow = instant | {"model": Slow(), "limits": subflows.Limits(max_concurrency=SLOTS)}


def cpu(pid: int) -> float:
    """Seconds that a process and its children have used."""
    ticks = 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            fields = path.read_text().rpartition(")")[2].split()
            if pid in (int(path.parent.name), int(fields[1])):
                ticks += sum(map(int, fields[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


async def all_at_once(session: subflows.Session, workflow, runs: int, jobs: int) -> float:
    began = time.perf_counter()
    assert await asyncio.gather(*(session.run(workflow, jobs) for _ in range(runs))) == [jobs] * runs
    return time.perf_counter() - began


async def latency(session: subflows.Session) -> float:
    return statistics.median([await all_at_once(session, in_turn, 1, 1) for _ in range(15)]) * 1000


async def costs(postgres, temporal, fleet) -> None:
    (worker,) = fleet.add(1, "--project", str(HERE))
    pids = (worker.pid, postgres.process.pid, temporal.process.pid, os.getpid())
    size = "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables WHERE schemaname = 'subflows'"

    def meters() -> list[float]:
        used = [time.process_time() if pid == os.getpid() else cpu(pid) for pid in pids]
        return [*(seconds * 1000 for seconds in used), float(postgres.sql(size)[0][0]) / 1000]

    async with subflows.Session(store=postgres.url, cluster=fleet.cluster) as session:
        await all_at_once(session, fan_out, 10, 10)

        async def each(workflow, runs: int, jobs: int) -> list[float]:
            before = meters()
            await all_at_once(session, workflow, runs, jobs)
            return [(after - was) / runs for was, after in zip(before, meters(), strict=True)]

        run = await each(in_turn, 200, 0)
        lines = {"a run": run}
        for name, workflow, runs, jobs in (
            ("a job of a fan-out", fan_out, 10, 1000),
            ("a job with a commit of its own", in_turn, 1, 1000),
        ):
            whole = await each(workflow, runs, jobs)
            lines[name] = [max(total - base, 0) / jobs for total, base in zip(whole, run, strict=True)]
        print("| ms of CPU | worker | PostgreSQL | Temporal | session | kB stored |\n" + "| --- " * 6 + "|")
        for name, figures in lines.items():
            print(f"| {name} | " + " | ".join(f"{figure:.2f}" for figure in figures) + " |")
        print()
        heading()
        async with subflows.Session(Instant(), store=postgres.url) as alone:
            row("a run of one job, start to result", await latency(session), await latency(alone), "ms", "no cluster")


async def scaling(postgres, fleet) -> None:
    """Each worker's share of the work is the same, and long enough that starting the runs is a small part of it."""
    jobs, rates = 40, []
    async with subflows.Session(store=postgres.url, cluster=fleet.cluster) as session:
        for more in (1, 3):
            fleet.add(more, "--project", str(HERE), "--max-runs", "2")
            await all_at_once(session, fan_out, 8, 1)
            runs = 4 * len(fleet.workers)
            rates.append(runs * jobs / await all_at_once(session, fan_out, runs, jobs))
    row(f"4 workers of {SLOTS} slots, {LATENCY:g} s a call", rates[1], rates[0], "jobs/s", "1 worker")


def main() -> None:
    if not os.environ.get("SUBFLOWS_TEST_SERVERS"):
        sys.exit("Set SUBFLOWS_TEST_SERVERS to a folder that holds initdb, postgres and temporal.")
    sys.path.append(str(HERE.parent))
    from tests.backends.cluster.fleet import Fleet
    from tests.servers import Postgres, Temporal

    with contextlib.ExitStack() as stack:
        postgres = stack.enter_context(contextlib.closing(Postgres(flush=True)))
        temporal = stack.enter_context(contextlib.closing(Temporal()))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        with contextlib.closing(Fleet(postgres.url, temporal.url("costs"), folder, "cluster:instant")) as fleet:
            asyncio.run(costs(postgres, temporal, fleet))
        with contextlib.closing(Fleet(postgres.url, temporal.url("scaling"), folder, "cluster:slow")) as fleet:
            asyncio.run(scaling(postgres, fleet))


if __name__ == "__main__":
    main()
