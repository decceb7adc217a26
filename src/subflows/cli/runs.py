"""`subflows runs`."""

from __future__ import annotations

import argparse
import json
import time

from subflows.cli import terminal
from subflows.cli.descriptions import outline
from subflows.cli.stores import is_missing, open_tables, shown, store_of
from subflows.core.errors import UsageError
from subflows.core.records import WorkflowRecord
from subflows.store.snapshots import StoredRun


def runs(args: argparse.Namespace) -> int:
    if args.limit is not None and args.limit < 1:
        raise UsageError(f"--limit must be above 0, or `none`; got {args.limit}.")
    found: list[StoredRun] = []
    if not is_missing(args):
        with open_tables(args) as tables:
            one_more = None if args.limit is None else min(args.limit + 1, 2**62)
            found = [StoredRun(tables, row) for row in tables.runs(args.owner, args.status, one_more, None)]
    newest = found[: args.limit]
    if args.json:
        listed = [outline(WorkflowRecord(run)) | {"job_counts": run.row.data["jobs"]} for run in newest]
        terminal.output(json.dumps(listed, indent=2))
    elif newest:
        heading = ("ID", "STATUS", "STARTED", "JOBS", "COST", "WORKFLOW")
        terminal.output(terminal.table([heading, *map(_cells, newest)]))
        if len(found) > len(newest):
            terminal.say("There are older ones. Raise --limit, or give --limit none.")
    else:
        terminal.say(f"No {args.status or 'stored'} runs in {shown(store_of(args))}.")
    return 0


def _cells(run: StoredRun) -> tuple[str, ...]:
    counts = run.row.data["jobs"]
    jobs = f"{counts.get('completed', 0)}/{counts['all']}"
    if counts.get("failed"):
        jobs += f", {counts['failed']} failed"
    return run.id, run.status, when(run.root.created_at), jobs, f"${run.root.usage.cost:.4f}", run.root.name


def when(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))
