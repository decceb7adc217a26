"""Writes the fixture of today's format. Run it once for each new format: python -m tests.store.formats.write"""

from pathlib import Path

import anyio

import subflows
from subflows.store.migrations import MIGRATIONS
from subflows.testing import FakeModel
from tests.store.test_faults import kept


async def main():
    store = Path(__file__).with_name(f"{len(MIGRATIONS)}.db")
    assert not store.exists(), "a released format's fixture is never rewritten"
    model = FakeModel(lambda request: '"re: tides"' if request.output_schema else f"re: {request.prompt}")
    async with subflows.Session(model, store=store, owner="me") as session:
        id = await session.start(kept, "tides")
        await session.wait(id, until="paused")
        await session.answer(id, "first", 1)
        await session.wait(id, until="paused")
        await session.run(subflows.Script('return (await ctx.agent("a", input)).output'), "hi")


if __name__ == "__main__":
    anyio.run(main)
