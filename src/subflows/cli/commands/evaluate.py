"""`subflows evaluate`, and `subflows resume` for one of its runs."""

from __future__ import annotations

import argparse
import os
import shlex
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import IO, Any

from subflows.backends.requests import RunRequest
from subflows.cli import FAILED, hints
from subflows.cli.display import terminal
from subflows.cli.display.progress import Progress
from subflows.cli.driving import json_only, see_through
from subflows.cli.sessions import build_session, cluster_of, limits_of, model_of, overrides_of, with_flags
from subflows.cli.tables.cases import Cases
from subflows.cli.tables.formats import read_table
from subflows.cli.tables.inputs import taking_rows
from subflows.cli.tables.table import Layout
from subflows.cli.targets import load_target
from subflows.cli.trust import ask_about, names_in
from subflows.core.errors import UsageError
from subflows.core.jobs.functions import Workflow, name_of
from subflows.evaluations.plans import Plan, checked_bar
from subflows.evaluations.reports import is_cut_short, report_lines, under_a_map
from subflows.models.traits import ModelTraits, is_model
from subflows.scripts import Script
from subflows.session import parts_of

_STORED_FLAGS = ("tries", "expected", "at_least", "override", "sandbox", "batch", "encoding", "sheet", "header_row")


def evaluate(args: argparse.Namespace) -> int:
    names_stages = any(_split(tried)[0] != "*" for tried in args.tries)
    if names_stages and args.base_url is not None:
        raise UsageError("a run calls only one model at --base-url, so give --try each MODEL without a glob.")
    if args.model is None and not names_stages and (args.base_url or args.batch):
        args = with_flags(args, model=_split(args.tries[0])[1])  # those flags need one, and no agent is left to it
    return _see_through(args, None)


def resume_evaluation(args: argparse.Namespace, described: Mapping[str, Any]) -> int:
    """`args` has the run's stored limits and model."""
    if "command" not in described:
        raise UsageError(f"{args.id} is an evaluation from Python. Use session.evaluate(..., resume={args.id!r}).")
    if args.file is None:
        command = hints.command(args, "resume", [args.id, "FILE"], hints.SESSION_FLAGS)
        raise UsageError(f"{args.id} is an evaluation, whose workflow is not stored. Give its file: {command}")
    if args.override:
        raise UsageError(f"{args.id} is an evaluation, whose variants can't change. Leave --override out.")
    return _see_through(with_flags(args, **described["command"]), args.id)


def _see_through(args: argparse.Namespace, resume: str | None) -> int:
    if cluster_of(args):
        raise UsageError("an evaluation reads this machine's table, so it runs here. Give --cluster none.")
    with json_only(args):
        workflow = load_target(args, args.sandbox)
    if workflow is None:
        return FAILED
    args = with_flags(args, sandbox=args.sandbox or isinstance(workflow, Script))
    progress = Progress(args.stream)
    with tempfile.TemporaryFile() as waiting:
        plan = _plan(args, workflow, waiting)
        with json_only(args):
            session = build_session(args, workflow, on_event=progress.on_event)

        async def start() -> str:
            await ask_about(session, names_in(workflow))
            request = RunRequest(None, limits=limits_of(args), rerun=tuple(args.rerun))
            return (await parts_of(session).evaluate(plan, request, resume)).id

        status = see_through(args, session, start, progress, partial(_in_words, args), is_cut_short)
    if status == 0 and any(_has_failed(record.result) for record in session.workflows.values()):
        return FAILED
    return status


def _has_failed(result: Mapping[str, Any]) -> bool:
    return is_cut_short(result) or all(entry["failed"] == entry["cases"] for entry in result["variants"].values())


def _plan(args: argparse.Namespace, workflow: Workflow, waiting: IO[bytes]) -> Plan:
    variants = {tried: {**(overrides_of(args) or {}), **_overrides_for(args, tried)} for tried in args.tries}
    if args.expected is None and len(variants) == 1:
        raise UsageError("one model has no other to agree with. Give --expected COLUMN, or --try a second.")
    at_least, taking = checked_bar(args.at_least), taking_rows(workflow)
    table = read_table(Path(args.table).expanduser(), Layout(args.encoding, args.sheet, args.header_row))
    terminal.say(terminal.one_line(table.describe(), 2000))
    cases = Cases(table, args.expected, workflow, waiting)
    if left_out := len(table) - len(cases.usable):
        terminal.say(f"Leaving out the {left_out:,} with nothing under {args.expected!r}.")
    command = {flag: getattr(args, flag) for flag in _STORED_FLAGS} | {"table": os.path.abspath(table.path)}
    score = None if args.expected is None else cases.score
    return Plan(name_of(workflow), taking, cases, cases.usable, variants, score, at_least, cases.input_of, command)


def _overrides_for(args: argparse.Namespace, tried: str) -> dict[str, dict[str, Any]]:
    """With `--base-url` or `--batch`, a name alone would send the rows elsewhere, or at full price."""
    glob, name = _split(tried)
    own = ModelTraits.of(args.model).name if is_model(args.model) else args.model
    if name == own or (args.base_url is None and not args.batch):
        return {glob: {"model": name}}
    return {glob: {"model": model_of(with_flags(args, model=name, price=None))}}


def _split(tried: str) -> tuple[str, str]:
    glob, _, name = (part.strip() for part in tried.rpartition("="))
    return glob or "*", name


def _in_words(args: argparse.Namespace, result: Mapping[str, Any]) -> str:
    lines = report_lines(result)
    if result["best"] is not None:
        lines.append(f"Apply it with: {_map_command(args, result['best'])}")
    return "\n".join(lines)


def _map_command(args: argparse.Namespace, best: str) -> str:
    glob, name = _split(best)
    if args.base_url is not None and name != args.model:  # a map calls only its own model there
        args = with_flags(args, model=name, price=None)
    overrides = under_a_map({**(overrides_of(args) or {}), glob: {"model": name}})
    flags = ["--out", "OUT"]
    for glob, options in overrides.items():
        flags += ["--override", f"{glob}={options['model']}"]
    if args.header_row is not None:
        flags += ["--header-row", str(args.header_row)]
    return f"{hints.command(args, 'map', [args.file, args.table], (*hints.SESSION_FLAGS, 'sheet'))} {shlex.join(flags)}"
