"""What the workers and the local session both run. They meet the test in the folder that CLUSTER_TEST_FOLDER names."""

import contextlib
import datetime
import os
import time
from pathlib import Path

import anyio
import pydantic

import subflows
from subflows.testing import FakeModel, call


def folder():
    return Path(os.environ["CLUSTER_TEST_FOLDER"])


def note(what, key):
    with open(folder() / "log", "a") as log:
        log.write(f"{what} {key} {os.getpid()}\n")


def notes(prefix):
    lines = [line.split() for line in (folder() / "log").read_text().split("\n")[:-1]]
    return [(what, key, int(pid)) for what, key, pid in lines if key.startswith(prefix)]


def release(key):
    (folder() / key).touch()


async def answer(request):
    """The prompt is a key. A `held` job waits for its release, and a `flaky` one fails until then."""
    key = request.prompt
    if request.name == "tool":
        return request.messages[-1]["content"] if len(request.messages) > 1 else call("whoami")
    note("called", key)
    if request.name == "held-talker":
        request.stream("text", "re: ")
    try:
        while request.name.startswith("held") and not (folder() / key).exists():  # noqa: ASYNC110 - another process
            await anyio.sleep(0.02)
    except anyio.get_cancelled_exc_class():
        note("interrupted", key)
        raise
    if request.name.startswith("flaky") and not (folder() / key).exists():
        raise RuntimeError("the model broke")
    if request.name.startswith("slow"):
        await anyio.sleep(0.05)
    return request.system if request.name.endswith("system") else f"re: {key}"


def whoami(context: subflows.ToolContext) -> str:
    return f"{context.owner} with {context.deps}"


class Order(pydantic.BaseModel):
    key: str
    names: list[str]
    day: datetime.date = datetime.date(2030, 1, 2)


class Report(pydantic.BaseModel):
    day: datetime.date
    lines: list[str]


async def steps(ctx, order: Order) -> Report:
    """One agent for each name, in turn."""
    lines = [(await ctx.agent(name, f"{order.key}.{name}")).unwrap() for name in order.names]
    return Report(day=order.day, lines=lines)


async def busy(ctx, key: str):
    ctx.log("begun")
    inner = await ctx.workflow("sub", steps, Order(key=key, names=["a", "b"]))
    broken = await ctx.agent("flaky", f"{key}.flaky")
    await ctx.step("step", len, key)
    ctx.artifact("notes.txt", "é" * 3_000_000)
    return [len(inner.output.lines), broken.error_kind, (await ctx.agent("tool", "x", tools=["whoami"])).output]


async def gate(ctx, key: str):
    await ctx.agent("draft", f"{key}.draft")
    first, second = await ctx.wait([ctx.ask("day", "When?", datetime.date), ctx.ask("count", "How many?", int)])
    return [first.unwrap().isoformat(), second.unwrap()]


async def nap(ctx, key: str):
    await ctx.agent("before", f"{key}.before")
    winner, _ = await ctx.wait([ctx.ask("never", "?"), ctx.sleep("year", 3e7), ctx.sleep("nap", 1.5)], "first")
    return winner.name


async def broken(ctx, how: str):
    if how == "usage":
        ctx.agent("", "x")
    if how == "limit":
        await ctx.wait([ctx.agent(name, "x") for name in "ab"])
    raise KeyError(how)


async def chains(ctx, key: str):
    """50 jobs, in which each chain's sum depends on all of its answers."""

    async def chain(ctx, name):
        total = 0
        for i in range(10):
            total += sum((await ctx.agent(f"slow-{i}", f"{name}.{i}.{total}")).unwrap().encode())
            note("seen", f"{name}.{i}")
        return total

    return [each.unwrap() for each in await ctx.wait([ctx.workflow(str(i), chain, f"{key}.{i}") for i in range(5)])]


async def rows(ctx, key: str):
    async def row(ctx, name):
        return (await ctx.agent(name, f"{key}.{name}")).unwrap()

    return [result.ok async for _, result in ctx.map("rows", row, ["a", "flaky", "b"], key=str, ordered=True)]


async def freezes(ctx, key: str):
    """Holds its worker's loop for longer than a heartbeat may take."""
    ctx.agent("held", key)
    await anyio.sleep(0.1)
    time.sleep(1.3)  # noqa: ASYNC251


async def wide(ctx, key: str):
    return [each.error_kind for each in await ctx.wait([ctx.agent(f"slow-{i}", f"{key}.{i}") for i in range(20)])]


OPTIONS = {
    "tools": [whoami],
    "saved": {each.__name__: each for each in (steps, busy, gate, nap, broken, chains, rows, freezes, wide)},
}


@contextlib.asynccontextmanager
async def worker():
    yield OPTIONS | {"model": FakeModel(answer), "deps": "the pool"}


@contextlib.asynccontextmanager
async def impatient_worker():
    from subflows.store.coordination import leases

    leases.MAX_DEATHS = 2
    yield OPTIONS | {"model": FakeModel(answer)}
