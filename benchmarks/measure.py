"""What the benchmarks share: interleaved timing, the bare-asyncio baseline, and the table's rows."""

import asyncio
import gc
import subprocess
import sys
import time
from collections.abc import Callable

import pydantic

import subflows

MISSED = 3
"""The exit status of a benchmark that measured everything, and missed a target."""

ANSWER = '{"component":"export","symptom":"drops the last row"}'


class Finding(pydantic.BaseModel):
    component: str
    symptom: str


class Instant:
    """A model that answers at once."""

    async def complete(self, request: subflows.Request) -> subflows.Reply:
        return subflows.Reply(ANSWER, usage=subflows.Usage(20, 12))


async def fan_out(ctx: subflows.Context, count: int) -> int:
    results = await ctx.wait([ctx.agent(f"read-{i}", f"What is broken? {i}", Finding) for i in range(count)])
    assert all(result.ok for result in results)
    return len(results)


async def bare(count: int) -> None:
    """The least that a fan-out can do: a task, a slot and a parse for each job."""
    slots = asyncio.Semaphore(16)

    async def model(prompt: str) -> str:
        return ANSWER

    async def job(prompt: str) -> Finding:
        async with slots:
            return Finding.model_validate_json(await model(prompt))

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(job(f"What is broken? {i}")) for i in range(count)]
    assert all(task.result() for task in tasks)


def fastest(cases: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each case's best time in seconds. The cases take turns, so that a busy machine slows them alike."""
    best = dict.fromkeys(cases, float("inf"))
    for _ in range(rounds):
        for name, case in cases.items():
            gc.collect()
            began = time.perf_counter()
            case()
            best[name] = min(best[name], time.perf_counter() - began)
    return best


def python(*arguments: str) -> Callable[[], object]:
    return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def row(what: str, ours: float, baseline: float, unit: str, against: str) -> None:
    print(f"| {what} | {ours:,.1f} {unit} | {baseline:,.1f} {unit} ({against}) | {ours / baseline:.3g} |", flush=True)


def heading() -> None:
    print("| | subflows | baseline | ratio |\n| --- | --- | --- | --- |")
