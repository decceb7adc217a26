"""Many rows of real size through `ctx.map`, stored. Run: python benchmarks/rows.py [ROWS]

Each case runs in a process of its own, so that its peak memory and its CPU time are its own.
"""

import asyncio
import csv
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import anyio
from measure import ANSWER, Finding, Instant, heading, row
from prompts import SYSTEM, prose, text_of_row

import subflows
from subflows import cli
from subflows.testing import FakeModel, call

REUSED, ADDED = 100_000, 100


class Counting(Instant):
    calls = 0

    async def complete(self, request: subflows.Request) -> subflows.Reply:
        self.calls += 1
        return await super().complete(request)


async def read(ctx: subflows.Context, text: str) -> Finding:
    return (await ctx.agent("read", text, Finding, system=SYSTEM)).unwrap()


async def read_row(ctx: subflows.Context, row: dict[str, str]) -> Finding:
    return await read(ctx, row["text"])


def map_file(folder: str, count: int) -> dict[str, float]:
    with open(f"{folder}/in.csv", "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "text"])
        writer.writerows(enumerate(rows(0, count)))
    command = ["map", f"{__file__}:read_row", f"{folder}/in.csv", "--out", f"{folder}/out.csv", "--key", "id"]
    with mock.patch("subflows.models.client.names.by_name", return_value=Instant()), redirect_stdout(sys.stderr):
        assert cli.main([*command, "--project", folder, "--model", "instant"]) == 0
    return {"peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000}


def rows(start: int, end: int) -> Iterator[str]:
    return map(text_of_row, range(start, end))


async def map_rows(store: str, start: int, end: int, reuse: str | None = None) -> dict[str, float]:
    figures = {"stall": 0.0}

    async def every_row(ctx: subflows.Context) -> None:
        async for _, result in ctx.map("row", read, rows(start, end)):
            result.unwrap()
            figures.setdefault("first", time.perf_counter() - began)

    async def watch_the_loop() -> None:
        while True:
            before = time.perf_counter()
            await asyncio.sleep(0.005)
            figures["stall"] = max(figures["stall"], time.perf_counter() - before - 0.005)

    async with subflows.Session(model := Counting(), store=store) as session:
        watcher = asyncio.create_task(watch_the_loop())
        began, cpu = time.perf_counter(), time.process_time()
        await session.run(every_row, reuse=reuse)
        figures["cpu"] = time.process_time() - cpu
        watcher.cancel()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    return figures | {"calls": model.calls, "peak": peak, "size": (await anyio.Path(store).stat()).st_size}


async def take_turns(store: str, turns: int) -> dict[str, float]:
    def page(number: int) -> str:
        return prose(random.Random(number), 20_000)

    def reply(request: subflows.Request) -> object:
        return call("page", number=len(request.messages)) if len(request.messages) < 2 * turns else "Done."

    async def one_agent(ctx: subflows.Context) -> None:
        (await ctx.agent("read", text_of_row(0), system=SYSTEM, tools=[page], max_turns=turns + 1)).unwrap()

    def written() -> int:
        return int(Path("/proc/self/io").read_text().split("wchar:")[1].split()[0])

    async with subflows.Session(FakeModel(reply), tools=[page], store=store) as session:
        before = written()
        await session.run(one_agent)
        return {"written": written() - before}


def apart(case: str, *arguments: object) -> dict[str, float]:
    done = subprocess.run([sys.executable, __file__, case, json.dumps(arguments)], check=True, stdout=subprocess.PIPE)
    return json.loads(done.stdout)


def main(folder: str, many: int) -> None:
    def fresh(count: int) -> dict[str, float]:
        with tempfile.TemporaryDirectory(dir=folder) as own:
            return apart("map_rows", f"{own}/runs.db", 0, count)

    heading()
    first = apart("map_rows", f"{folder}/reused.db", 0, REUSED)
    again = apart("map_rows", f"{folder}/reused.db", -ADDED, REUSED, "workflow-1")
    what = f"{REUSED:,} rows reused and {ADDED} added"
    row(f"{what}: calls", again["calls"], first["calls"], "calls", "the first run")
    growth = (again["size"] - first["size"]) / REUSED
    row(f"{what}: the store grows, for each row", growth, first["size"] / REUSED, "bytes", "the first run")
    row(f"{what}: peak memory", again["peak"], first["peak"], "MB", "the first run")
    row(f"{what}: CPU", again["cpu"], first["cpu"], "s", "the first run")

    few, long = (apart("take_turns", f"{folder}/turns-{turns}.db", turns) for turns in (10, 100))
    row("written for an agent's 100 turns", long["written"] / 1e6, few["written"] / 1e6, "MB", "10 turns")

    tiny, small, large = fresh(1000), [fresh(10_000) for _ in range(2)], fresh(many)
    small += [fresh(10_000) for _ in range(2)]
    what, cpu = f"{many:,} rows", sum(each["cpu"] for each in small) / len(small)
    row(f"{what}: peak memory", large["peak"], small[0]["peak"], "MB", "10,000 rows")
    row(f"{what}: CPU for each", large["cpu"] / many * 1e6, cpu / 10_000 * 1e6, "µs", "10,000 rows, mean of 4")
    row(f"{what}: the loop's longest stall", large["stall"] * 1e3, small[0]["stall"] * 1e3, "ms", "10,000 rows")
    row(f"{what}: the first result", large["first"] * 1e3, tiny["first"] * 1e3, "ms", "1,000 rows")
    distinct = len(SYSTEM) + len(ANSWER) + many * len(text_of_row(0))
    row(f"{what}: the store", large["size"] / 1e6, distinct / 1e6, "MB", "the distinct text")

    with tempfile.TemporaryDirectory(dir=folder) as own:
        from_file = apart("map_file", own, many)
    row(f"{what} of a CSV, by `subflows map`: peak memory", from_file["peak"], large["peak"], "MB", "`ctx.map`")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        figures = globals()[sys.argv[1]](*json.loads(sys.argv[2]))
        print(json.dumps(asyncio.run(figures) if asyncio.iscoroutine(figures) else figures))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(scratch, int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
