"""What a structured job costs in memory, beside bare asyncio. Run: python benchmarks/overhead.py"""

import asyncio
import tracemalloc

import anyio
from measure import Finding, Instant, bare, fan_out, fastest, heading, python, row

import subflows


def ours(count: int, backend: str = "asyncio") -> None:
    anyio.run(lambda: subflows.run(fan_out, count, model=Instant()), backend=backend)


def bytes_per_queued_job(count: int) -> tuple[float, float]:
    async def queue(ctx: subflows.Context) -> float:
        before = tracemalloc.get_traced_memory()[0]
        handles = [ctx.agent(f"read-{i}", f"What is broken? {i}", Finding) for i in range(count)]
        return (tracemalloc.get_traced_memory()[0] - before) / len(handles)

    async def queue_bare() -> float:
        slots = asyncio.Semaphore(0)
        before = tracemalloc.get_traced_memory()[0]
        tasks = [asyncio.create_task(slots.acquire(), name=f"read-{i}") for i in range(count)]
        await asyncio.sleep(0)
        return (tracemalloc.get_traced_memory()[0] - before) / len(tasks)

    tracemalloc.start()
    try:
        return subflows.run_sync(queue, model=Instant()), asyncio.run(queue_bare())
    finally:
        tracemalloc.stop()


def main() -> None:
    heading()
    small = fastest(
        {"ours": lambda: ours(1000), "trio": lambda: ours(1000, "trio"), "bare": lambda: asyncio.run(bare(1000))}, 15
    )
    large = fastest({"ours": lambda: ours(100_000), "bare": lambda: asyncio.run(bare(100_000))}, 3)
    row("a job, at 1,000 jobs", small["ours"] * 1e3, small["bare"] * 1e3, "µs", "bare asyncio")
    row("a job, at 1,000 jobs, on trio", small["trio"] * 1e3, small["bare"] * 1e3, "µs", "bare asyncio")
    row("a job, at 100,000 jobs", large["ours"] * 10, large["bare"] * 10, "µs", "bare asyncio")
    row("a job, at 100,000 jobs", large["ours"] * 10, small["ours"] * 1e3, "µs", "subflows at 1,000")
    row("a queued job", *bytes_per_queued_job(10_000), "bytes", "a waiting asyncio task")
    imports = fastest(
        {
            "ours": python("-c", "import subflows"),
            "session": python("-c", "from subflows import Session"),
            "base": python("-c", "import anyio; from pydantic import BaseModel"),
        },
        10,
    )
    row("`import subflows`", imports["ours"] * 1e3, imports["base"] * 1e3, "ms", "anyio and `BaseModel`")
    row("`from subflows import Session`", imports["session"] * 1e3, imports["base"] * 1e3, "ms", "the same")


if __name__ == "__main__":
    main()
