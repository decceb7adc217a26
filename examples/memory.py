"""An assistant that remembers, from one run to the next, what you have told it. Its notes are in memory.db.

subflows run examples/memory.py "We deploy on Tuesdays, and Ana approves each release."
subflows run examples/memory.py "Who approves a release?"
"""

import contextlib
import re
import sqlite3

import subflows

KEEPER = "Call remember once for each lasting fact that the message states. A question states none. Then say: done."
HELPER = (
    "Call recall before you reply. Answer from the notes, where a later one overrules an earlier, or say you can't."
)


def query(sql: str, *values: str) -> list[tuple[str, ...]]:
    with contextlib.closing(sqlite3.connect("memory.db", isolation_level=None)) as db:
        db.execute("CREATE VIRTUAL TABLE IF NOT EXISTS notes USING fts5(text, owner UNINDEXED, tokenize=porter)")
        return db.execute(sql, values).fetchall()


def remember(fact: str, context: subflows.ToolContext) -> str:
    """Keep a note for later runs.

    Args:
        fact: One sentence that makes sense on its own.
    """
    # A tool may run again after a crash, so a fact that is told twice is only moved to the end.
    query("DELETE FROM notes WHERE text = ? AND owner = ?", fact, context.owner or "")
    query("INSERT INTO notes VALUES (?, ?)", fact, context.owner or "")
    return "Noted."


def recall(words: str, context: subflows.ToolContext) -> list[str]:
    """Find the ten notes that best match any of these words, oldest first."""
    wanted = " OR ".join(f'"{word}"' for word in re.findall(r"\w+", words)) or '""'
    best = "SELECT rowid, text FROM notes WHERE text MATCH ? AND owner = ? ORDER BY rank LIMIT 10"
    return [text for _, text in sorted(query(best, wanted, context.owner or ""))]


TOOLS = [remember, recall]


async def main(ctx: subflows.Context, message: str) -> str:
    (await ctx.agent("keep", message, system=KEEPER, tools=["remember"])).unwrap()
    return (await ctx.agent("reply", message, system=HELPER, tools=["recall"])).unwrap()
