"""`subflows resume`."""

from __future__ import annotations

import argparse

from subflows.cli import FAILED, hints
from subflows.cli.display.progress import Progress
from subflows.cli.driving import json_only, see_through
from subflows.cli.sessions import build_session, flags_to_resume, limits_of
from subflows.cli.stores import find_run, open_store
from subflows.cli.targets import load_target
from subflows.cli.trust import ask_about, names_in
from subflows.core.errors import UsageError
from subflows.core.records import WorkflowRecord
from subflows.store.rows import StoredGraph, StoredScript, StoredWorkflow, is_final


def resume(args: argparse.Namespace) -> int:
    with open_store(args) as store:
        run = find_run(store, args, args.id)
        stored = run.definition
    if is_final(run.status, run.endings):
        raise UsageError(
            f"{args.id} has completed with no failed job, so it can't be resumed. "
            f"To go on from its results, give `run` --reuse {args.id}."
        )
    run.check_resumable()
    if args.file is None and stored.needs_code:
        command = hints.resume_command(args, WorkflowRecord(run), needs_file=True)
        raise UsageError(f"{args.id} ran Python, whose code is not stored. Give its file: {command}")
    settings = flags_to_resume(args, stored)
    progress, workflow = Progress(args.stream), None
    with json_only(args):
        if args.file is not None:
            # What ran in the sandbox stays there, even if the flag is forgotten.
            workflow = load_target(args, args.sandbox or stored.is_sandboxed)
            if workflow is None:
                return FAILED
        session = build_session(settings, workflow, on_event=progress.on_event)

    async def start() -> str:
        await ask_about(session, _names_in_stored(stored.workflow) if workflow is None else names_in(workflow))
        return await session.resume(args.id, workflow, limits=limits_of(args), rerun=args.rerun)

    return see_through(args, session, start, progress)


def _names_in_stored(workflow: StoredWorkflow) -> list[str]:
    if isinstance(workflow, StoredScript):
        return names_in(workflow.source)
    if isinstance(workflow, StoredGraph):
        return names_in(workflow.document)
    return [] if workflow.saved is None else [workflow.saved]
