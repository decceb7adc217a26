"""How long a run takes to open in Chromium, by its size. Run: python benchmarks/inspector.py"""

import asyncio
import sys
import tempfile
from pathlib import Path

from measure import Instant, fan_out, heading, row

import subflows
from subflows.web.server import serving

sys.path.append(str(Path(__file__).parent.parent))
from tests.web.browser import chromium

ROUNDS = 9

# Milliseconds from the start of navigation until the frame that shows the first rows.
OPENED = """
window.opened = new Promise((done) => new MutationObserver(() => {
  if (document.querySelector("[role=treeitem]")) requestAnimationFrame(() => setTimeout(() => done(performance.now())));
}).observe(document, { childList: true, subtree: true }));
"""


async def mapped(ctx: subflows.Context, count: int) -> None:
    """Each row is two jobs: a subflow and its agent."""
    async for _ in ctx.map("rows", lambda ctx, row: fan_out(ctx, 1), range(count // 2), key=str):
        pass


CASES = {"in a map": (mapped, 1_000_000), "side by side": (fan_out, 10_000)}


async def main(store: Path) -> None:
    async with subflows.Session(Instant(), store=store) as session:
        ids = {}
        for workflow, large in CASES.values():
            for count in (100, large):
                ids[workflow, count] = (await session.wait(await session.start(workflow, count))).id
    best = dict.fromkeys(ids, float("inf"))
    async with (
        subflows.Session(store=store) as session,
        serving(session, lambda stored: session.child()) as address,
        chromium() as browser,
    ):
        page = await browser.new_page()
        await page.add_init_script(OPENED)
        for _ in range(ROUNDS):
            for case, id in ids.items():
                await page.goto("about:blank")
                await page.goto(f"{address}#/{id}")
                best[case] = min(best[case], await page.evaluate("window.opened"))
    heading()
    for shape, (workflow, large) in CASES.items():
        row(f"opening a run of {large:,} jobs, {shape}", best[workflow, large], best[workflow, 100], "ms", "100 jobs")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(scratch, "runs.db")))
