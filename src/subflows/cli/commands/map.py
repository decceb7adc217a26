"""`subflows map`."""

from __future__ import annotations

import argparse
import os
from dataclasses import replace

from subflows.cli import FAILED
from subflows.cli.commands.run import reusing
from subflows.cli.display import terminal
from subflows.cli.driving import json_only
from subflows.cli.sessions import limits_of, with_flags
from subflows.cli.stores import has_store, open_store, project
from subflows.cli.tables.maps import Plan, TableMap, overrides_of_rows
from subflows.cli.targets import load_target
from subflows.core.jobs.functions import Workflow
from subflows.scripts import Script
from subflows.session import Session
from subflows.workflows.origins import Origin
from subflows.workflows.saved import locate

_RUNS_SEARCHED = 50


def map(args: argparse.Namespace) -> int:
    with json_only(args):
        each = load_target(args, args.sandbox)
    if each is None:
        return FAILED
    plan = Plan(
        file=_absolute(locate(args.file, project(args), args.encoding)),
        sandbox=args.sandbox or isinstance(each, Script),
        table=_absolute(args.table),
        out=_absolute(args.out),
        key=args.key,
        limit=args.limit,
        max_failures=getattr(args, "max_failures", "auto"),
        encoding=args.encoding,
        sheet=args.sheet,
        header_row=args.header_row,
    )
    table_map, settings = TableMap(plan, each), args
    if args.reuse is not None:
        settings = reusing(with_flags(args, file=table_map.workflow.__name__), table_map.workflow)
    elif args.limit is None and (trial := _trial_of(args, plan.file, table_map.workflow)):
        terminal.say(f"Reusing the trial {trial}.")
        settings = with_flags(args, reuse=trial)
        table_map.plan = replace(plan, follows_trial=True)

    async def begin(session: Session) -> str:
        return await session.start(
            table_map.workflow,
            table_map.plan.as_input(),
            limits=limits_of(args),
            reuse=settings.reuse,
            rerun=settings.rerun,
            overrides=overrides_of_rows(settings),
        )

    return table_map.see_through(args, settings, begin)


def _trial_of(args: argparse.Namespace, file: str, workflow: Workflow) -> str | None:
    """The newest since the last whole map, and if there is a choice, one with the same model."""
    if not has_store(args):
        return None
    trials: dict[str | None, str] = {}
    with open_store(args) as store:
        latest = Origin.of(workflow, None, store.path).latest_in(store, args.owner)
        if latest is None:
            return None
        for run in (latest, *store.runs(args.owner, limit=_RUNS_SEARCHED, before=latest.id)):
            plan = Plan.of(run.definition)
            if plan is None or (run is not latest and plan.file != file):
                continue
            if plan.limit is None:
                break
            trials.setdefault(run.definition.model.name, run.id)
    return trials.get(args.model or os.environ.get("SUBFLOWS_MODEL")) or next(iter(trials.values()), None)


def _absolute(path: str | os.PathLike[str]) -> str:
    return os.path.abspath(os.path.expanduser(path))
