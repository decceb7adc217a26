"""What the sandbox costs: the time to a script's first job, and each further job. Run: python benchmarks/scripts.py"""

import asyncio
import time

from measure import Finding, Instant, bare, fastest, heading, python, row

import subflows

JOBS = 2000
ROUNDS = 7
SOURCE = """
async def main(ctx, input):
    handles = [ctx.agent(f"read-{i}", f"What is broken? {i}", input["schema"]) for i in range(input["count"])]
    return sum(result.ok for result in await ctx.wait(handles))
"""
SCHEMAS = {"text": None, "structured": Finding.model_json_schema()}


class Stopwatch(Instant):
    first = 0.0

    async def complete(self, request: subflows.Request) -> subflows.Reply:
        self.first = self.first or time.perf_counter()
        return await super().complete(request)


async def run(count: int, schema: object) -> float:
    """Returns the seconds until the model had its first request."""
    model = Stopwatch()
    async with subflows.Session(model, limits=subflows.Limits(max_script_jobs=None)) as session:
        began = time.perf_counter()
        assert await session.run(subflows.Script(SOURCE), {"count": count, "schema": schema}) == count
    return model.first - began


def main() -> None:
    heading()
    for kind, schema in SCHEMAS.items():
        starts: list[float] = []
        best = fastest(
            {
                "one": lambda schema=schema, starts=starts: starts.append(asyncio.run(run(1, schema))),
                "many": lambda schema=schema: asyncio.run(run(JOBS, schema)),
                "more": lambda schema=schema: asyncio.run(run(2 * JOBS, schema)),
                "bare": lambda: asyncio.run(bare(JOBS)),
                "python": python("-I", "-c", "import RestrictedPython, json"),
            },
            ROUNDS,
        )
        row(f"a script's first {kind} job", min(starts) * 1e3, best["python"] * 1e3, "ms", "importing RestrictedPython")
        row(f"a whole script of one {kind} job", best["one"] * 1e3, best["python"] * 1e3, "ms", "the same")
        # Not against one job: the schemas' process starts while the first jobs do, which would hide their cost.
        further = (best["more"] - best["many"]) / JOBS
        row(f"each further {kind} job", further * 1e6, best["bare"] / JOBS * 1e6, "µs", "bare asyncio")


if __name__ == "__main__":
    main()
