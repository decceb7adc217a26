"""`subflows runs`, `cancel` and `prune`, which need only the store."""

from __future__ import annotations

import argparse
import time
from typing import Any

from subflows.cli.display import terminal
from subflows.cli.display.descriptions import outline, when
from subflows.cli.stores import find_run, is_missing, open_store, shown, store_of
from subflows.core.bills import cost_text
from subflows.core.errors import UsageError
from subflows.core.records import WorkflowRecord
from subflows.store.reading.snapshots import RunSnapshot
from subflows.store.rows import ENDED

_QUIET_POLLS = 30
_IDS_SHOWN = 20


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
        terminal.output_json(list(map(_listed, newest)))
    elif newest:
        heading = ("ID", "STATUS", "STARTED", "JOBS", "COST", "WORKFLOW")
        terminal.output(terminal.table([heading, *map(_cells, newest)]))
        if len(found) > len(newest):
            terminal.say("There are older ones. Raise --limit, or give --limit none.")
    else:
        terminal.say(f"No {args.status or 'stored'} runs in {shown(store_of(args))}.")
    return 0


def _listed(run: RunSnapshot) -> dict[str, Any]:
    return outline(WorkflowRecord(run)) | {"job_counts": {"all": run.summary.jobs, **run.summary.endings}}


def _cells(run: RunSnapshot) -> tuple[str, ...]:
    counts = run.counts.progress()
    jobs = f"{counts['completed']:,}/{counts['all']:,}"
    if run.counts.failures:
        jobs += f", {run.counts.failures:,} failed"
    return run.id, run.status, when(run.root.created_at), jobs, cost_text(run.root.usage), run.root.name


def cancel(args: argparse.Namespace) -> int:
    from subflows.store.async_store import POLL_SECONDS

    with open_store(args) as store:
        before, polls = find_run(store, args, args.id), 0
        while not store.cancel(args.owner, args.id):
            time.sleep(POLL_SECONDS)
            polls += 1
            if polls == _QUIET_POLLS:
                terminal.say("Waiting for the run's process to stop it. The request stands if you press Ctrl-C.")
        after = find_run(store, args, args.id)
        status = after.status
        if status == "cancelled" and after.summary.batches and after.summary.lease is None and not before.live:
            _cancel_batches(args, after)
    if args.json:
        terminal.output_json({"id": args.id, "status": status})
    elif before.status in ENDED:
        terminal.output(f"{args.id} had already ended: {status}")
    else:
        terminal.output(f"{args.id} {status}")
    return 0


def _cancel_batches(args: argparse.Namespace, run: RunSnapshot) -> None:
    """No driver was there to do so, and it takes the run's model."""
    from subflows.cli.sessions import run_in
    from subflows.models.client.names import by_config
    from subflows.models.configs import ModelConfig
    from subflows.session import Session

    stored = run.definition.model
    if stored.own_server or stored.config is None:
        terminal.say("Its batches may go on and be billed. To stop them, call `cancel` on a Session with its model.")
        return
    session = Session(by_config(ModelConfig(**stored.config)), store=store_of(args), owner=args.owner)
    run_in(session, lambda: session.cancel(run.id))


def prune(args: argparse.Namespace) -> int:
    from subflows.tools.files.scratch import remove_abandoned
    from subflows.tools.work_folders import remove_work_folders

    before, statuses = max(time.time() - args.older_than, 0), args.status or ENDED
    ids: list[str] = []
    if not is_missing(args):
        with open_store(args) as store:
            ids = store.prune(args.owner, before, statuses)
            if store.path is not None:
                remove_work_folders(store.path, ids)
    remove_abandoned()
    if args.json:
        terminal.output_json({"deleted": ids})
    elif ids:
        noun = "runs" if len(ids) > 1 else "run"
        listed = ", ".join(ids[:_IDS_SHOWN])
        if len(ids) > _IDS_SHOWN:
            listed += f" and {len(ids) - _IDS_SHOWN:,} more"
        terminal.output(f"Deleted {len(ids):,} {noun}: {listed}.")
    else:
        terminal.output(f"Deleted nothing: no run ({', '.join(statuses)}) has been idle since {when(before)}.")
    return 0
