"""`subflows runs`."""

from __future__ import annotations

import argparse
import json
import time

from subflows.cli.display import terminal
from subflows.cli.display.descriptions import outline
from subflows.cli.stores import is_missing, open_store, shown, store_of
from subflows.core.bills import cost_text
from subflows.core.errors import UsageError
from subflows.core.records import WorkflowRecord
from subflows.store.reading.snapshots import RunSnapshot


def runs(args: argparse.Namespace) -> int:
    if args.limit is not None and args.limit < 1:
        raise UsageError(f"--limit must be above 0, or `none`; got {args.limit}.")
    found: list[RunSnapshot] = []
    if not is_missing(args):
        with open_store(args) as store:
            one_more = None if args.limit is None else min(args.limit + 1, 2**62)
            found = store.runs(args.owner, args.status, one_more)
    newest = found[: args.limit]
    if args.json:
        listed = [
            outline(WorkflowRecord(run)) | {"job_counts": {"all": run.summary.jobs, **run.summary.endings}}
            for run in newest
        ]
        terminal.output(json.dumps(listed, indent=2))
    elif newest:
        heading = ("ID", "STATUS", "STARTED", "JOBS", "COST", "WORKFLOW")
        terminal.output(terminal.table([heading, *map(_cells, newest)]))
        if len(found) > len(newest):
            terminal.say("There are older ones. Raise --limit, or give --limit none.")
    else:
        terminal.say(f"No {args.status or 'stored'} runs in {shown(store_of(args))}.")
    return 0


def _cells(run: RunSnapshot) -> tuple[str, ...]:
    counts = run.summary.endings
    jobs = f"{counts.get('completed', 0)}/{run.summary.jobs}"
    if counts.get("failed"):
        jobs += f", {counts['failed']} failed"
    return run.id, run.status, when(run.root.created_at), jobs, cost_text(run.root.usage), run.root.name


def when(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))
