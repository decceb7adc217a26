"""What a server pays for budgets and for a child session for each user. Run: python benchmarks/server.py"""

import asyncio
import gc
import itertools
import tempfile
import tracemalloc
from collections.abc import Callable
from pathlib import Path

from measure import Finding, Instant, fan_out, fastest, heading, row

import subflows

USERS = 1000


async def in_turn(ctx: subflows.Context, count: int) -> None:
    for i in range(count):
        (await ctx.agent(f"read-{i}", f"What is broken? {i}", Finding)).unwrap()


async def memory(store: Path) -> list[float]:
    """After each round in which every user has had a turn of a primary model."""
    sizes = []
    async with subflows.Session(Instant(), store=store) as session:
        budgets = [subflows.Budget(f"user-{i}", tokens=10**9, per="day") for i in range(USERS)]
        toolkits = [subflows.Toolkit(session.child(each.name, budget=each), stored=True) for each in budgets]
        for _ in range(3):
            for start in range(0, USERS, 100):
                replies = await asyncio.gather(*(each.reply("Hello") for each in toolkits[start : start + 100]))
                assert all(reply.ok for reply in replies)
            await session.spent(budgets[0])
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0] / 1e6)
    return sizes


def main(folder: Path) -> None:
    numbers, budget = itertools.count(), subflows.Budget("team", tokens=10**12, per="day")

    def case(workflow: Callable, count: int, **options: object) -> Callable[[], object]:
        return lambda: subflows.run_sync(
            workflow, count, model=Instant(), store=folder / f"{next(numbers)}.db", **options
        )

    heading()
    for what, workflow, count in (("5,000 at once", fan_out, 5000), ("300 in turn", in_turn, 300)):
        best = fastest({"budget": case(workflow, count, budget=budget), "plain": case(workflow, count)}, 5)
        ours, plain = (best[name] / count * 1e6 for name in ("budget", "plain"))
        row(f"a stored job under a `Budget`, {what}", ours, plain, "µs", "no budget")
    tracemalloc.start()
    sizes = asyncio.run(memory(folder / "users.db"))
    row("memory with 1,000 open child sessions, after 3 turns each", sizes[-1], sizes[0], "MB", "after 1 turn")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
