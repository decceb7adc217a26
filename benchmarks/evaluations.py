"""Does `session.evaluate` pick the cheapest model that is good enough, and what does finding out cost?

The models are simulated: each is right by chance, at a set rate and price. A seed draws all their answers afresh.
"""

import asyncio
import gc
import random
import statistics
import sys
from concurrent.futures import ProcessPoolExecutor

from measure import MISSED

import subflows

CASES = 5000
SEEDS = range(100)
AT_LEAST = 0.9
PRICES = (1, 3, 10, 30)
CLEAR = (0.70, 0.86, 0.95, 0.97)
CLOSE = (0.70, 0.89, 0.95, 0.97)


class Simulated:
    def __init__(self, accuracy: float, price: int, seed: int) -> None:
        self.name = f"{accuracy:.0%}"
        self.spent = 0
        self._price = price
        chance = random.Random(f"{seed} {accuracy}")
        self._is_right = [chance.random() < accuracy for _ in range(CASES)]

    async def complete(self, request: subflows.Request) -> subflows.Reply:
        self.spent += self._price
        answer = "right" if self._is_right[int(request.prompt)] else "wrong"
        return subflows.Reply(answer, usage=subflows.Usage(1, 1, self._price))


async def label(ctx: subflows.Context, case: int) -> str:
    return (await ctx.agent("label", str(case))).unwrap()


async def is_right(case: int, output: str) -> bool:
    return output == "right"


async def evaluate(accuracies: tuple[float, ...], seed: int) -> tuple[str | None, float]:
    """The model that is picked, and what was spent as a share of running every model on every case."""
    models = [Simulated(accuracy, price, seed) for accuracy, price in zip(accuracies, PRICES, strict=True)]
    random.Random(seed).shuffle(models)  # their order is no hint
    variants = {model.name: {"label": {"model": model}} for model in models}
    async with subflows.Session(models[0]) as session:
        report = await session.evaluate(label, range(CASES), variants, score=is_right, at_least=AT_LEAST)
    return report.best, sum(model.spent for model in models) / (CASES * sum(PRICES))


def one_seed(accuracies: tuple[float, ...], seed: int) -> tuple[str | None, float]:
    gc.set_threshold(20_000)  # as the command line does
    return asyncio.run(evaluate(accuracies, seed))


def measure(pool: ProcessPoolExecutor, accuracies: tuple[float, ...]) -> tuple[int, int, float]:
    picks, shares = zip(*pool.map(one_seed, [accuracies] * len(SEEDS), SEEDS), strict=True)
    names = [f"{accuracy:.0%}" for accuracy in accuracies]
    second, third = picks.count(names[1]), picks.count(names[2])
    spent = f"{statistics.fmean(shares):.1%} | {max(shares):.1%}"
    print(f"| {', '.join(names)} | {third} of {len(SEEDS)} | {second} of {len(SEEDS)} | {spent} |", flush=True)
    return second, third, max(shares)


if __name__ == "__main__":
    print("| the models are right | the third is picked | the second is picked | spent, on average | at most |")
    print("| --- | --- | --- | --- | --- |")
    with ProcessPoolExecutor() as pool:
        _, right_picks, most_spent = measure(pool, CLEAR)
        wrong_picks, _, _ = measure(pool, CLOSE)
    sys.exit(0 if right_picks >= 95 and most_spent < 0.2 and wrong_picks <= 5 else MISSED)
