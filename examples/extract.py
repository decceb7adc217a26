"""Typed fields from one row of a table. The run's model reads first, and STRONG takes the unsure rows.
Run: subflows map examples/extract.py examples/tickets.csv --out sorted.csv --model anthropic/claude-haiku-5-5"""

from typing import Literal

import pydantic

import subflows

STRONG = "anthropic/claude-sonnet-5-5"
SYSTEM = "Fill in the fields from this customer's message. Set `sure` to false if you had to guess."


class Ticket(pydantic.BaseModel):
    product: str = pydantic.Field(max_length=40)
    wish: Literal["refund", "replacement", "advice", "other"]
    sure: bool


async def main(ctx: subflows.Context, row: dict[str, str]) -> Ticket:
    message = row["message"]
    if not message:
        raise ValueError("the row has no message")
    cheap = await ctx.agent("cheap", message, Ticket, system=SYSTEM)
    if cheap.ok and cheap.output.sure:
        return cheap.output
    strong = await ctx.agent("strong", message, Ticket, system=SYSTEM, model=STRONG)
    return strong.unwrap()
