"""What a run with `reuse` costs as runs pile up. Run: python benchmarks/latest.py

Half of each run's 20 rows are new, and a run of another workflow lies between every two.
"""

import asyncio
import statistics
import tempfile
import time

from measure import Instant, heading, row

import subflows

EARLY, LATE, AROUND = 20, 300, 5


async def sort(ctx: subflows.Context, text: str) -> str:
    return (await ctx.agent("sort", text)).unwrap()


async def hourly(ctx: subflows.Context, hour: int) -> None:
    rows = [f"{number} as of {hour if number < 10 else 0}" for number in range(20)]
    async for _, result in ctx.map("rows", sort, rows, key=lambda text: text.split()[0]):
        result.unwrap()


async def other(ctx: subflows.Context, hour: int) -> None:
    await hourly(ctx, hour)


async def cpu_of_each_run(store: str | None, by_id: bool) -> list[float]:
    seconds, previous = [], "latest"
    async with subflows.Session(Instant(), store=store) as session:
        for hour in range(LATE + AROUND):
            began = time.process_time()
            record = await session.wait(await session.start(hourly, hour, reuse=previous if by_id else "latest"))
            seconds.append(time.process_time() - began)
            assert sum(job.reused for job in record.agents.values()) == (10 if hour else 0)
            previous = record.id
            await session.run(other, hour)
    return seconds


def main() -> None:
    heading()
    for what, is_stored, by_id in [
        ('reuse="latest"', True, False),
        ("a chain of reuse=id", True, True),
        ('reuse="latest" with no store', False, False),
    ]:
        with tempfile.TemporaryDirectory() as folder:
            seconds = asyncio.run(cpu_of_each_run(f"{folder}/runs.db" if is_stored else None, by_id))
        early, late = (statistics.median(seconds[run - AROUND : run + AROUND]) * 1e3 for run in (EARLY, LATE))
        row(f"{what}: CPU of the {LATE}th run", late, early, "ms", f"the {EARLY}th")


if __name__ == "__main__":
    main()
