"""What a stored job costs, beside LangGraph on SQLite. Run: python benchmarks/stored.py"""

import asyncio
import itertools
import tempfile
from pathlib import Path

import peers
from measure import Instant, fan_out, fastest, heading, python, row

import subflows


def main(folder: Path) -> None:
    numbers = itertools.count()
    sizes = {}

    def ours(count: int) -> None:
        store = folder / f"{next(numbers)}.db"
        subflows.run_sync(fan_out, count, model=Instant(), store=store)
        sizes[count] = store.stat().st_size / count

    async def fill(store: Path, runs: int) -> None:
        async with subflows.Session(Instant(), store=store) as session:
            for id in await asyncio.gather(*(session.start(fan_out, 1) for _ in range(runs))):
                await session.wait(id)

    heading()
    small = theirs = float("inf")
    for _ in range(3):
        small = min(small, fastest({"ours": lambda: ours(1000)}, 3)["ours"])
        theirs = min(theirs, peers.seconds("langgraph-sqlite", 1000))
    large = fastest({"ours": lambda: ours(100_000)}, 2)["ours"]
    row("a stored job, at 1,000 jobs", small * 1e3, theirs * 1e3, "µs", "LangGraph on SQLite")
    row("a stored job, at 100,000 jobs", large * 10, small * 1e3, "µs", "subflows at 1,000")
    row("file size for each job, at 100,000", sizes[100_000], sizes[1000], "bytes", "subflows at 1,000")
    for runs in (10, 10_000):
        asyncio.run(fill(folder / f"runs-{runs}.db", runs))
    lists = fastest(
        {str(n): python("-m", "subflows", "runs", "--store", f"{folder}/runs-{n}.db") for n in (10, 10_000)}, 7
    )
    row("`subflows runs`, on 10,000 runs", lists["10000"] * 1e3, lists["10"] * 1e3, "ms", "on 10 runs")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
