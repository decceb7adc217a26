"""`subflows answer`."""

from __future__ import annotations

import argparse
import json

import anyio

from subflows.cli import hints
from subflows.cli.display import terminal
from subflows.cli.questions import answer_with_text
from subflows.cli.stores import existing_store, find_run, open_store
from subflows.core.records import WorkflowRecord
from subflows.session import Session


def answer(args: argparse.Namespace) -> int:
    async def give() -> object:
        async with Session(store=existing_store(args), owner=args.owner) as session:
            return await answer_with_text(session, args.id, args.name, args.value, args.reason)

    with open_store(args) as store:
        find_run(store, args, args.id)
        value = anyio.run(give)
        run = find_run(store, args, args.id)
        record = WorkflowRecord(run)
        if args.json:
            report = {"id": args.id, "name": args.name, "value": value, "live": run.live, "open": [*record.questions]}
            terminal.output(json.dumps(report, indent=2))
            return 0
        terminal.say(f"Answered {args.name!r} of {args.id} with {terminal.one_line(json.dumps(value))}.")
        if run.live:
            hints.say_questions(args, record)
        else:
            hints.say_next(args, record, run.definition.needs_code)
    return 0
