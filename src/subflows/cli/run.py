"""`subflows run`."""

from __future__ import annotations

import argparse

from subflows.cli import FAILED
from subflows.cli.driving import json_only, see_through
from subflows.cli.inputs import read_input
from subflows.cli.progress import Progress
from subflows.cli.sessions import build_session, limits_of, model_again
from subflows.cli.stores import find_run, open_store
from subflows.cli.targets import load_target
from subflows.core.errors import UsageError


def run(args: argparse.Namespace) -> int:
    if args.rerun and args.reuse is None:
        raise UsageError("--rerun picks among reused jobs. Say which run with --reuse ID.")
    settings = args
    if args.reuse is not None:
        with open_store(args) as store:
            earlier = find_run(store, args, args.reuse).definition
        settings = argparse.Namespace(**vars(args) | {"model": model_again(args, earlier.model)})
    progress = Progress(args.stream)
    with json_only(args):
        workflow = load_target(args, args.sandbox)
        if workflow is None:
            return FAILED
        input = read_input(args, workflow)
        session = build_session(settings, workflow, on_event=progress.on_event)

    async def start() -> str:
        # The run is given the limits too, because a session's own are not stored for a resume.
        return await session.start(workflow, input, limits=limits_of(args), reuse=args.reuse, rerun=args.rerun)

    return see_through(args, session, start, progress)
