"""Makes inspector.png from a run in progress, with scripted replies for a model. Run: python -m docs.screenshot"""

import random
import tempfile
from pathlib import Path
from typing import Literal

import anyio
import pydantic

import subflows
from subflows.testing import FakeModel, call, reply
from subflows.web.server import serving
from tests.web.browser import chromium

PACKAGES = {
    "billing": ["invoices.py", "refunds.py", "tax.py", "webhooks.py"],
    "accounts": ["login.py", "sessions.py", "tokens.py"],
    "search": ["index.py", "query.py", "ranking.py", "synonyms.py"],
}


class Finding(pydantic.BaseModel):
    severity: Literal["low", "medium", "high"]
    line: int
    problem: str


def read_file(path: str) -> str:
    """Read a source file."""
    return "41  def refund(order, amount):\n42      gateway.refund(order.id, amount)"


async def review(ctx: subflows.Context, package: str) -> str:
    prompt = f"Find the worst bug in {package}/{{}}."
    results = await ctx.wait(ctx.agent(f, prompt.format(f), Finding, tools=["read_file"]) for f in PACKAGES[package])
    return (await ctx.agent("summary", f"Summarise: {[r.output for r in results if r.ok]}")).unwrap()


async def audit(ctx: subflows.Context) -> list[str]:
    await ctx.agent("plan", "Which packages changed in this release?")
    return [result.unwrap() for result in await ctx.wait(ctx.workflow(name, review, name) for name in PACKAGES)]


async def answer(request: subflows.Request) -> subflows.Reply:
    dice, turn = random.Random(f"{request.path}{len(request.messages)}"), len(request.messages) // 2
    await anyio.sleep(3600 if request.path.startswith("search/") and turn and request.name != "index.py" else 0)
    await anyio.sleep(dice.uniform(0.4, 1.3))
    if request.name == "tokens.py" and turn:
        raise ConnectionResetError("the provider closed the connection")
    value: object = {"severity": "high", "line": 42, "problem": "A refund may exceed the order's total."}
    if request.output_schema is None:
        value = "Two of the findings should block the release."
    elif turn == 0:
        value = call("read_file", path=request.path)
    elif turn == 1 and request.name == "refunds.py":
        value = {"severity": "critical", "line": 42, "problem": "A refund may exceed the order's total."}
    read, written = dice.randint(900, 4000), dice.randint(40, 400)
    return reply(value, input_tokens=read, output_tokens=written)


async def main(folder: str) -> None:
    limits = subflows.Limits(
        max_concurrency=4, max_jobs=40, token_budget=500_000, cost_budget=0.5, max_output_tokens=800
    )
    async with (
        subflows.Session(FakeModel(answer), tools=[read_file], store=f"{folder}/runs.db") as session,
        serving(session, lambda stored: session.child()) as address,
        chromium() as browser,
    ):
        id = await session.start(audit, limits=limits)
        page = await browser.new_page(viewport={"width": 1360, "height": 836})
        await page.goto(f"{address}#/{id}")
        await page.get_by_role("treeitem").filter(has_text="refunds.py").click()
        await page.get_by_role("treeitem").filter(has_text="index.py").filter(has_text="completed").wait_for()
        await page.get_by_role("treeitem").filter(has_text="accounts").filter(has_text="completed").wait_for()
        await page.screenshot(path=Path(__file__).with_name("inspector.png"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        anyio.run(main, scratch)
