"""What a structured job costs in memory, beside bare asyncio. Run: python benchmarks/overhead.py"""

import asyncio
import gc
import time
import tracemalloc

import anyio
from measure import Finding, Instant, bare, fan_out, fastest, heading, python, row

import subflows


def ours(count: int, backend: str = "asyncio") -> None:
    anyio.run(lambda: subflows.run(fan_out, count, model=Instant()), backend=backend)


def bytes_per_queued_job(count: int) -> tuple[float, float]:
    async def queue(ctx: subflows.Context) -> float:
        gc.collect()
        before = tracemalloc.get_traced_memory()[0]
        handles = [ctx.agent(f"read-{i}", f"What is broken? {i}", Finding) for i in range(count)]
        return (tracemalloc.get_traced_memory()[0] - before) / len(handles)

    async def queue_bare() -> float:
        slots = asyncio.Semaphore(0)
        gc.collect()
        before = tracemalloc.get_traced_memory()[0]
        tasks = [asyncio.create_task(slots.acquire(), name=f"read-{i}") for i in range(count)]
        await asyncio.sleep(0)
        return (tracemalloc.get_traced_memory()[0] - before) / len(tasks)

    tracemalloc.start()
    try:
        return subflows.run_sync(queue, model=Instant()), asyncio.run(queue_bare())
    finally:
        tracemalloc.stop()


async def cancel_ours(count: int) -> float:
    class Stuck:
        calls = 0

        async def complete(self, request: subflows.Request) -> subflows.Reply:
            self.calls += 1
            if self.calls == count:
                flying.set()
            return await asyncio.Future()

    flying = asyncio.Event()
    async with subflows.Session(Stuck(), limits=subflows.Limits(max_concurrency=None)) as session:
        id = await session.start(fan_out, count)
        await flying.wait()
        gc.collect()
        began = time.perf_counter()
        await session.cancel(id)
        return time.perf_counter() - began


async def cancel_bare(count: int, group_of: str) -> float:
    async def model() -> None:
        await asyncio.Future()

    async def job() -> None:
        async with slots:
            await model()

    async def fan() -> None:
        async with asyncio.TaskGroup() if group_of == "asyncio" else anyio.create_task_group() as group:
            for _ in range(count):
                group.create_task(job()) if group_of == "asyncio" else group.start_soon(job)

    slots = asyncio.Semaphore(count)
    task = asyncio.create_task(fan())
    while not slots.locked():  # noqa: ASYNC110
        await asyncio.sleep(0)
    gc.collect()
    began = time.perf_counter()
    task.cancel()
    await asyncio.wait([task])
    return time.perf_counter() - began


def main() -> None:
    heading()
    small = fastest(
        {"ours": lambda: ours(1000), "trio": lambda: ours(1000, "trio"), "bare": lambda: asyncio.run(bare(1000))}, 15
    )
    # Against as many jobs in small runs: the best of a few short runs would catch quiet moments that no long one can.
    large = fastest(
        {
            "ours": lambda: ours(100_000),
            "small": lambda: [ours(1000) for _ in range(100)],
            "bare": lambda: asyncio.run(bare(100_000)),
        },
        3,
    )
    row("a job, at 1,000 jobs", small["ours"] * 1e3, small["bare"] * 1e3, "µs", "bare asyncio")
    row("a job, at 1,000 jobs, on trio", small["trio"] * 1e3, small["bare"] * 1e3, "µs", "bare asyncio")
    row("a job, at 100,000 jobs", large["ours"] * 10, large["bare"] * 10, "µs", "bare asyncio")
    row("a job, at 100,000 jobs", large["ours"] * 10, large["small"] * 10, "µs", "100 runs of 1,000")
    row("a queued job", *bytes_per_queued_job(10_000), "bytes", "a waiting asyncio task")
    turns = [
        [
            asyncio.run(each)
            for each in (cancel_ours(10_000), cancel_bare(10_000, "asyncio"), cancel_bare(10_000, "anyio"))
        ]
        for _ in range(5)
    ]
    cancel, plain, scoped = (min(times) * 1e3 for times in zip(*turns, strict=True))
    row("cancelling 10,000 running jobs", cancel, plain, "ms", "an asyncio task group")
    row("cancelling 10,000 running jobs", cancel, scoped, "ms", "an anyio task group")
    imports = fastest(
        {
            "ours": python("-c", "import subflows"),
            "session": python("-c", "from subflows import Session"),
            "help": python("-m", "subflows", "--help"),
            "anyio": python("-c", "import anyio"),
            "base": python("-c", "import anyio; from pydantic import BaseModel"),
        },
        10,
    )
    row("`import subflows`", imports["ours"] * 1e3, imports["base"] * 1e3, "ms", "anyio and `BaseModel`")
    row("`from subflows import Session`", imports["session"] * 1e3, imports["base"] * 1e3, "ms", "the same")
    row("`subflows --help`", imports["help"] * 1e3, imports["anyio"] * 1e3, "ms", "`import anyio`")


if __name__ == "__main__":
    main()
