"""The same fan-out in subflows and in other frameworks, in turns. Run: python benchmarks/side_by_side.py"""

import asyncio
import json
import subprocess
import tempfile
from pathlib import Path

import peers
from measure import Finding, Instant, bare, fastest, heading, row
from prompts import SYSTEM, text_of_row

import subflows

JOBS = 1000
PLOT = Path(__file__).parent.parent / "docs" / "overhead.png"


async def fan_out(ctx: subflows.Context, count: int) -> None:
    results = await ctx.wait([ctx.agent(f"read-{i}", text_of_row(i), Finding, system=SYSTEM) for i in range(count)])
    assert all(result.ok for result in results)


def stored() -> None:
    with tempfile.TemporaryDirectory() as folder:
        subflows.run_sync(fan_out, JOBS, model=Instant(), store=f"{folder}/runs.db")


def main() -> None:
    own = {
        "bare asyncio": lambda: asyncio.run(bare(JOBS)),
        "subflows": lambda: subflows.run_sync(fan_out, JOBS, model=Instant()),
        "subflows on SQLite": stored,
    }
    best: dict[str, float] = {}
    versions = {}
    for _ in range(2):
        for peer in peers.PEERS:
            times = fastest(own, 2)
            times[peer], versions[peer] = peers.seconds(peer, JOBS)
            best.update({name: min(took / JOBS * 1e6, best.get(name, float("inf"))) for name, took in times.items()})
    heading()
    for peer, version in versions.items():
        what, ours = ("a stored job", "subflows on SQLite") if "SQLite" in peer else ("a job in memory", "subflows")
        row(what, best[ours], best[peer], "µs", f"{peer}, {version}")
    subprocess.run([peers.python(), Path(__file__).with_name("plot.py"), json.dumps(best), PLOT], check=True)


if __name__ == "__main__":
    main()
