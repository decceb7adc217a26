"""`subflows send`."""

from __future__ import annotations

import argparse
import json

import anyio

from subflows.cli import hints
from subflows.cli.display import terminal
from subflows.cli.stores import existing_store, find_run, open_store
from subflows.core.records import WorkflowRecord
from subflows.session import Session


def send(args: argparse.Namespace) -> int:
    async def give() -> list[str]:
        async with Session(store=existing_store(args), owner=args.owner) as session:
            return await session.send(args.id, args.path, args.text)

    with open_store(args) as store:
        find_run(store, args, args.id)
        reached = anyio.run(give)
        run = find_run(store, args, args.id)
        if args.json:
            terminal.output(json.dumps({"id": args.id, "reached": reached, "live": run.live}, indent=2))
            return 0
        terminal.output("\n".join(map(terminal.one_line, reached)))
        if run.status in ("paused", "interrupted") and not run.live:
            hints.say_first_questions(args, run)
            hints.say_resume(args, WorkflowRecord(run), run.definition.needs_code)
    return 0
