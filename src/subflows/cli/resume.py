"""`subflows resume`."""

from __future__ import annotations

import argparse

from subflows.cli import FAILED, hints
from subflows.cli.driving import json_only, see_through
from subflows.cli.progress import Progress
from subflows.cli.sessions import build_session, limits_of, model_again
from subflows.cli.stores import find_run, open_tables
from subflows.cli.targets import load_target
from subflows.core.errors import UsageError
from subflows.core.records import WorkflowRecord
from subflows.store.snapshots import StoredRun
from subflows.store.tables import check_resumable


def resume(args: argparse.Namespace) -> int:
    with open_tables(args) as tables:
        row = find_run(tables, args, args.id)
        record, stored = WorkflowRecord(StoredRun(tables, row)), tables.definition(row.number)
    if row.status == "completed":
        raise UsageError(
            f"{args.id} has completed, so it can't be resumed. To go on from its results, give `run` --reuse {args.id}."
        )
    check_resumable(row)
    if args.file is None and hints.needs_file(stored):
        command = hints.resume_command(args, record, needs_file=True)
        raise UsageError(f"{args.id} ran Python, whose code is not stored. Give its file: {command}")
    settings = argparse.Namespace(**stored["limits"] | vars(args) | {"model": model_again(args, stored)})
    progress, workflow = Progress(args.stream), None
    with json_only(args):
        if args.file is not None:
            # What ran in the sandbox stays there, even if the flag is forgotten.
            was = stored["workflow"]
            walled = was["kind"] == "script" or (was["kind"] == "graph" and was["definition"].get("sandbox", False))
            workflow = load_target(args, args.sandbox or walled)
            if workflow is None:
                return FAILED
        session = build_session(settings, workflow, on_event=progress.on_event)

    async def start() -> str:
        return await session.resume(args.id, workflow, limits=limits_of(args), rerun=args.rerun)

    return see_through(args, session, start, progress)
