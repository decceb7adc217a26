"""`subflows run`."""

from __future__ import annotations

import argparse

from subflows.cli import FAILED
from subflows.cli.display import terminal
from subflows.cli.display.progress import Progress
from subflows.cli.driving import json_only, see_through
from subflows.cli.inputs import read_input
from subflows.cli.sessions import build_session, limits_of, model_again
from subflows.cli.stores import find_run, is_missing, open_store, project, store_of
from subflows.cli.targets import load_target
from subflows.cli.trust import ask_about, names_in
from subflows.core.errors import UsageError
from subflows.core.jobs.functions import Workflow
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
        return await session.start(workflow, input, limits=limits_of(args), reuse=settings.reuse, rerun=settings.rerun)

    return see_through(args, session, start, progress)


def reusing(args: argparse.Namespace, workflow: Workflow) -> argparse.Namespace:
    return _reusing_latest(args, workflow) if args.reuse == LATEST else _reusing(args, args.reuse)


def _reusing(args: argparse.Namespace, id: str) -> argparse.Namespace:
    """The flags that were given, over that run's model."""
    with open_store(args) as store:
        earlier = find_run(store, args, id).definition
    return argparse.Namespace(**vars(args) | {"reuse": id, "model": model_again(args, earlier.model)})


def _reusing_latest(args: argparse.Namespace, workflow: Workflow) -> argparse.Namespace:
    earlier = None
    if store_of(args) is not None and not is_missing(args):
        is_saved = locate(args.file, project(args), args.encoding) != args.file
        saved = SavedWorkflows(project(args) / WORKFLOWS, args.encoding).entry(args.file).id if is_saved else None
        with open_store(args) as store:
            earlier = Origin.of(workflow, saved, store.path).latest_in(store, args.owner)
    if earlier is None:
        terminal.say(f"There is no earlier run of {args.file} to reuse.")
        return args
    terminal.say(f"Reusing {earlier.id}.")
    return argparse.Namespace(**vars(_reusing(args, earlier.id)) | {"reuse": LATEST})
