"""Typed fields from each row of a CSV, as a table. The run's model reads first, and STRONG takes the unsure rows.
Run: subflows run examples/extract.py examples/tickets.csv --model anthropic/claude-haiku-5-5 --reuse latest"""

import csv
import io
import re
from typing import Literal

import anyio
import chardet
import pydantic

import subflows

COLUMN, STRONG = "message", "anthropic/claude-sonnet-5-5"
SYSTEM = "Fill in the fields from this customer's message. Set `sure` to false if you had to guess."


class Ticket(pydantic.BaseModel):
    product: str = pydantic.Field(max_length=40)
    wish: Literal["refund", "replacement", "advice", "other"]
    sure: bool


def parse(data: bytes) -> tuple[list[str], list[list[str]]]:
    guess = chardet.detect(data, max_bytes=len(data) + 1, prefer_superset=True, exclude_encodings=["utf-7"])
    if guess["confidence"] < 0.05:  # Too few accents to tell one old encoding from another.
        raise subflows.UsageError("the file's encoding is in doubt. Save it as CSV UTF-8.")
    text = data.decode(guess["encoding"] or "utf-8")
    for delimiter in ",;\t|":  # The header is the first row that names COLUMN. A title may stand above it.
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
        rows = ([cell.strip() for cell in row] for row in reader if "".join(row).strip())
        if header := next((row for row in rows if COLUMN in map(str.lower, row)), None):
            list(csv.reader(io.StringIO(text, newline=None), reader.dialect, strict=True))  # Refuses an open quote.
            return header, [row + [""] * (len(header) - len(row)) for row in rows]
    raise subflows.UsageError(f"the file has no column {COLUMN!r}. Name one so, or change COLUMN.")


async def extract(ctx: subflows.Context, message: str) -> Ticket:
    if not message:
        raise ValueError(f"the row has no {COLUMN}")
    cheap = await ctx.agent("cheap", message, Ticket, system=SYSTEM)
    if cheap.output is not None and cheap.output.sure:
        return cheap.output
    return (await ctx.agent("strong", message, Ticket, system=SYSTEM, model=STRONG)).unwrap()


async def main(ctx: subflows.Context, file: str) -> str:
    header, rows = parse(await anyio.Path(file).read_bytes())
    if long := next((row for row in rows if any(row[len(header) :])), None):
        raise subflows.UsageError(f"the row {long} has more cells than the header. Put quotes around its text.")
    place, table = [name.lower() for name in header].index(COLUMN), [[*header, *Ticket.model_fields, "error"]]
    # An item is named by a digest of its message, so a new row at the top costs one row.
    async for _, result in ctx.map("rows", extract, [row[place] for row in rows], ordered=True):
        fields = [str(getattr(result.output, name, "")) for name in Ticket.model_fields]
        table.append([*rows[len(table) - 1][: len(header)], *fields, result.error or ""])
    out = io.StringIO()  # The quote keeps a spreadsheet from taking a cell for a formula.
    csv.writer(out).writerows([re.sub(r"^(?=\s*[-=+@])(?!-[\d.,]+$)", "'", cell) for cell in row] for row in table)
    return out.getvalue()
