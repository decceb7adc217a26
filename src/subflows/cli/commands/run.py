"""`subflows run` and `resume`."""

from __future__ import annotations

import argparse

from subflows.cli import FAILED, hints
from subflows.cli.display import terminal
from subflows.cli.display.progress import Progress
from subflows.cli.driving import json_only, see_through
from subflows.cli.sessions import build_session, flags_to_resume, limits_of, model_again, overrides_of, with_flags
from subflows.cli.stores import find_run, has_store, open_store, project
from subflows.cli.tables.maps import Plan, resume_map
from subflows.cli.targets import load_target, read_input
from subflows.cli.trust import ask_about, names_in
from subflows.core.errors import UsageError
from subflows.core.jobs.functions import Workflow
from subflows.core.records import WorkflowRecord
from subflows.evaluations.plans import described_in
from subflows.store.rows import StoredGraph, StoredScript, StoredWorkflow, is_final
from subflows.workflows.origins import LATEST, Origin
from subflows.workflows.saved import WORKFLOWS, SavedWorkflows, locate


def run(args: argparse.Namespace) -> int:
    if args.rerun and args.reuse is None:
        raise UsageError("--rerun picks among reused jobs. Say which run with --reuse ID.")
    settings = args if args.reuse in (None, LATEST) else _reusing(args, args.reuse)
    progress = Progress(args.stream)
    with json_only(args):
        workflow = load_target(args, args.sandbox)
        if workflow is None:
            return FAILED
        input = read_input(args, workflow)
        if args.reuse == LATEST:
            settings = _reusing_latest(args, workflow)
        session = build_session(settings, workflow, on_event=progress.on_event)

    async def start() -> str:
        await ask_about(session, names_in(workflow))
        # The run is given the limits too, because a session's own are not stored for a resume.
        return await session.start(
            workflow,
            input,
            limits=limits_of(args),
            reuse=settings.reuse,
            rerun=settings.rerun,
            overrides=overrides_of(settings),
        )

    return see_through(args, session, start, progress)


def reusing(args: argparse.Namespace, workflow: Workflow) -> argparse.Namespace:
    return _reusing_latest(args, workflow) if args.reuse == LATEST else _reusing(args, args.reuse)


def _reusing(args: argparse.Namespace, id: str) -> argparse.Namespace:
    """The flags that were given, over that run's model and overrides."""
    with open_store(args) as store:
        earlier = find_run(store, args, id).definition
    flags = with_flags(args, reuse=id, model=model_again(args, earlier.model))
    if args.model or overrides_of(args) or not earlier.overrides:
        return flags
    terminal.say(f"Keeping the overrides of {id}, for {', '.join(earlier.overrides)}. Name a --model to drop them.")
    if any(isinstance(options.get("model"), dict) for options in earlier.overrides.values()):
        raise UsageError("one of those has a model that was an object, and is not stored. Give --override or --model.")
    return with_flags(flags, override=list(earlier.overrides.items()))


def _reusing_latest(args: argparse.Namespace, workflow: Workflow) -> argparse.Namespace:
    earlier = None
    if has_store(args):
        is_saved = locate(args.file, project(args), args.encoding) != args.file
        saved = SavedWorkflows(project(args) / WORKFLOWS, args.encoding).entry(args.file).id if is_saved else None
        with open_store(args) as store:
            earlier = Origin.of(workflow, saved, store.path).latest_in(store, args.owner)
    if earlier is None:
        terminal.say(f"There is no earlier run of {args.file} to reuse.")
        return args
    terminal.say(f"Reusing {earlier.id}.")
    return with_flags(_reusing(args, earlier.id), reuse=LATEST)


def resume(args: argparse.Namespace) -> int:
    with open_store(args) as store:
        run = find_run(store, args, args.id)
        stored = run.definition
    if is_final(run.status, run.endings):
        raise UsageError(
            f"{args.id} has completed with no failed job, so it can't be resumed. "
            f"To go on from its results, give `{'map' if Plan.of(stored) else 'run'}` --reuse {args.id}."
        )
    run.check_resumable()
    if (plan := Plan.of(stored)) is not None:
        return resume_map(args, run, plan)
    if "max_failures" in args:
        raise UsageError(f"--max-failures is for a run of `subflows map`, and {args.id} is none. Leave it out.")
    if (described := described_in(stored)) is not None:
        from subflows.cli.commands.evaluate import resume_evaluation

        return resume_evaluation(flags_to_resume(args, stored), described)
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
        names = _names_in_stored(stored.workflow) if workflow is None else names_in(workflow)
        await ask_about(session, names)
        return await session.resume(
            args.id, workflow, limits=limits_of(args), rerun=args.rerun, overrides=overrides_of(args)
        )

    return see_through(args, session, start, progress)


def _names_in_stored(workflow: StoredWorkflow) -> list[str]:
    if isinstance(workflow, StoredScript):
        return names_in(workflow.source)
    if isinstance(workflow, StoredGraph):
        return names_in(workflow.document)
    return [] if workflow.saved is None else [workflow.saved]
