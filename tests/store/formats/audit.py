"""The project that wrote the fixture `1-tools.db`. Its tools, profile and prompts are fingerprinted: don't change them.

The fixture was written by release 5e06bec, through litellm and loopback servers: python -m tests.store.formats.audit
"""

import json
import os
import tempfile
from pathlib import Path
from typing import Literal

import anyio
import pydantic

import subflows
from tests.models.servers import Anthropic, OpenAI, Say

FIXTURE = Path(__file__).with_name("1-tools.db")
CLAUDE, GPT = "anthropic/claude-sonnet-4-5", "openai/gpt-4o-mini"


class Count(pydantic.BaseModel):
    part: str
    left: int


def stock(part: str, depot: Literal["north", "south"] = "north") -> int:
    """Count the parts in a depot.

    The count is as of last night.

    Args:
        part: The part's name, in the singular.
        depot: Where to look.

    Returns:
        How many are on the shelf.

    Raises:
        KeyError: If there is no such part.

    Example:
        stock("bolt")
    """
    return 7


@subflows.tool(approval=True)
def order(part: str, count: int) -> str:
    """Order more of a part.

    :param part: The part's name.
    :param count: How many to order.
    :returns: The order's number.
    """
    return "order 12"


async def audit(ctx, part):
    notes = await ctx.agent("notes", "What do the notes say?", profile="clerk")
    count = await ctx.agent("count", f"How many of {part}?", Count, model=GPT, tools=["stock", "read_file"])
    cold = subflows.LiteLLM(GPT, temperature=0)
    brief = await ctx.agent("brief", "Be brief.", resume=notes.id, model=cold)
    bought = await ctx.agent("buy", f"Order {part}.", tools=["order"], system="You buy parts.")
    return [notes.unwrap(), count.unwrap().left, brief.unwrap(), bought.unwrap()]


def session_in(folder, store):
    (folder / "notes.txt").write_text("Bolts run low.")
    (folder / "agents").mkdir()
    (folder / "agents" / "clerk.md").write_text(f'---\ntools: "*"\nmodel: {CLAUDE}\n---\nYou keep the books.')
    tools = [stock, order, *subflows.file_tools(folder, writable=True)]
    profiles = subflows.load_profiles(folder / "agents", tools)
    return subflows.Session(CLAUDE, profiles=profiles, tools=tools, store=store, owner="me")


def environment(anthropic, openai):
    """Sends the hosted names to these loopback servers."""
    return {
        "ANTHROPIC_BASE_URL": anthropic.url,
        "OPENAI_BASE_URL": openai.url,
        "ANTHROPIC_API_KEY": "test-key",
        "OPENAI_API_KEY": "test-key",
    }


async def main():
    assert not FIXTURE.exists(), "a released format's fixture is never rewritten"
    claude = Anthropic(
        Say(calls=[("read_file", {"path": "notes.txt"})], thinking=["The notes will say."]),
        Say("Bolts run low."),
        Say(calls=[("order", {"part": "bolt", "count": 20})]),
    )
    gpt = OpenAI(Say(calls=[("stock", {"part": "bolt"})]), Say(json.dumps({"part": "bolt", "left": 7})), Say("Low."))
    with claude, gpt, tempfile.TemporaryDirectory() as folder:
        os.environ.update(environment(claude, gpt))
        async with session_in(Path(folder), FIXTURE) as session:
            record = await session.wait(await session.start(audit, "bolt"), until="paused")
            assert list(record.questions) == ["buy/approve-1"]


if __name__ == "__main__":
    anyio.run(main)
