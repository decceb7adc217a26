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


async def nested(ctx: subflows.Context, count: int) -> None:
    await ctx.wait([ctx.workflow(f"part-{i}", fan_out, 49) for i in range(count // 50)])


async def main(store: Path) -> None:
    async with subflows.Session(Instant(), store=store) as session:
        ids = {}
        for workflow in (fan_out, nested):
            for count in (100, 10_000):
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
    for workflow, shape in ((fan_out, "side by side"), (nested, "in subflows of 50")):
        row(f"opening a run of 10,000 jobs, {shape}", best[workflow, 10_000], best[workflow, 100], "ms", "100 jobs")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(Path(scratch, "runs.db")))
