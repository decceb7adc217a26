"""Writes the fixture of today's format. Run it once for each new format: python -m tests.store.formats.write"""

from pathlib import Path

import anyio

import subflows
from subflows.store.format.migrations import MIGRATIONS
from tests.stage import Stage

FOLDER = Path(__file__).parent


async def kept(ctx, topic):
    """The workflow that wrote the fixtures. Don't change it."""
    draft = await ctx.workflow("sub", lambda ctx: ctx.agent("draft", topic, {"type": "string"}, system="s", key=1))
    await ctx.agent("more", "Go on.", resume=draft.output.id)
    racers = [ctx.step("step", sorted, {"b", "a"}), ctx.sleep("timer", 0)]
    await ctx.wait(racers)
    winner, _ = await ctx.wait(racers[::-1], "first")
    ctx.artifact("draft.txt", draft.output.output)
    first = await ctx.ask("first", "One?", int)
    return [draft.output.output, winner.name, first.output, (await ctx.ask("second", "Two?")).output]


async def main():
    store = FOLDER / f"{len(MIGRATIONS)}.db"
    assert not store.exists(), "a released format's fixture is never rewritten"
    model = Stage(lambda request: '"re: tides"' if request.output_schema else f"re: {request.prompt}")
    async with subflows.Session(model, store=store, owner="me") as session:
        id = await session.start(kept, "tides")
        await session.wait(id, until="paused")
        await session.answer(id, "first", 1)
        await session.wait(id, until="paused")
        await session.run(subflows.Script('return (await ctx.agent("a", input)).output'), "hi")


if __name__ == "__main__":
    anyio.run(main)
