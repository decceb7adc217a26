"""How a store scales. Run: python benchmarks/stored.py"""

import asyncio
import gc
import itertools
import tempfile
import tracemalloc
from pathlib import Path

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

    async def memory(store: Path) -> list[float]:
        sizes = []
        async with subflows.Session(Instant(), store=store) as session:
            for done in range(100, 10_001, 100):
                await asyncio.gather(*(session.run(fan_out, 1) for _ in range(100)))
                if done in (2000, 10_000):
                    gc.collect()
                    sizes.append(tracemalloc.get_traced_memory()[0] / 1e6)
        return sizes

    heading()
    small = fastest({"ours": lambda: ours(1000)}, 9)["ours"]
    large = fastest({"ours": lambda: ours(100_000)}, 2)["ours"]
    row("a stored job, at 100,000 jobs", large * 10, small * 1e3, "µs", "subflows at 1,000")
    row("file size for each job, at 100,000", sizes[100_000], sizes[1000], "bytes", "subflows at 1,000")
    asyncio.run(fill(folder / "runs-10.db", 10))
    tracemalloc.start()
    early, late = asyncio.run(memory(folder / "runs-10000.db"))
    tracemalloc.stop()
    row("a session's memory after 10,000 runs", late, early, "MB", "after 2,000")
    lists = fastest(
        {str(n): python("-m", "subflows", "runs", "--store", f"{folder}/runs-{n}.db") for n in (10, 10_000)}, 7
    )
    row("`subflows runs`, on 10,000 runs", lists["10000"] * 1e3, lists["10"] * 1e3, "ms", "on 10 runs")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
