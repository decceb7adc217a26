"""`subflows check`."""

from __future__ import annotations

import argparse
import contextlib
import re
import sys
from collections.abc import Iterator
from typing import Any

from subflows.cli import FAILED, INTERRUPTED
from subflows.cli.commands.check_model import check_model
from subflows.cli.commands.run import reusing
from subflows.cli.display import terminal
from subflows.cli.sessions import build_session, run_in, with_flags
from subflows.cli.stores import has_store, project
from subflows.cli.targets import load_target, read_input
from subflows.cli.trust import ask_about, names_in
from subflows.core.errors import GraphError, ScriptError
from subflows.graphs.graph import Graph, check_graph, settings_of
from subflows.scripts import Script, walls
from subflows.session import parts_of
from subflows.toolkit.dry_runs import dry_run
from subflows.workflows.loading import is_graph, split_target
from subflows.workflows.saved import locate

_IMPORTS_US = re.compile(r"^(import .*|from )\bsubflows\b", re.MULTILINE)


def check(args: argparse.Namespace) -> int:
    if args.file is None:
        return check_model(args)
    report: dict[str, Any] = {"ok": False, "sandboxed": True, "refused": None, "dry_run": None, "walls": []}
    with contextlib.redirect_stdout(sys.stderr):
        is_data = is_graph(split_target(locate(args.file, project(args), args.encoding))[0])
        try:
            workflow = load_target(args, sandbox=not args.trusted and not is_data)
        except GraphError as error:
            report.update(sandboxed=False, refused=str(error))
            workflow = None
    if workflow is None:
        if report["refused"] is not None:
            _print(args, report, is_graph=True)
        return FAILED
    with contextlib.redirect_stdout(sys.stderr):
        input = read_input(args, workflow)
        # Only an earlier run needs the store, and its model.
        settings = reusing(args, workflow) if args.reuse else args
        if settings.reuse is None or not has_store(args):
            settings = with_flags(settings, store="none")
        session = build_session(settings, workflow)

        async def examine() -> None:
            await ask_about(session, names_in(workflow))
            try:
                if isinstance(workflow, Script):
                    await workflow.check(parts_of(session).limits)
                elif isinstance(workflow, Graph):
                    await check_graph(workflow, parts_of(session).registry, parts_of(session).limits)
            except (ScriptError, GraphError) as error:
                report["refused"] = str(error)
            else:
                report["dry_run"] = dry = await dry_run(session, workflow, input, reuse=settings.reuse)
                del dry["dry_run"]
                report["ok"] = dry["status"] == "completed" and not dry["failed_jobs"]

        run_in(session, examine)
    if report["refused"] is None and report["dry_run"] is None:
        return INTERRUPTED
    if isinstance(workflow, Graph):
        report["sandboxed"] = settings_of(workflow).sandbox
    else:
        report["sandboxed"] = isinstance(workflow, Script)
    if report["sandboxed"]:
        report["walls"] = [{"name": wall, "stands": stands, "about": line} for wall, stands, line in walls()]
    _print(args, report, is_graph=is_data and not isinstance(workflow, Script))
    if not report["ok"] and isinstance(workflow, Script) and _IMPORTS_US.search(workflow.source):
        terminal.say("The file was checked as a script. If you trust it as ordinary Python, add --trusted.")
    elif report["dry_run"] and not report["ok"] and input is None:
        terminal.say("The dry run had no input. If the workflow needs one, give it after the file.")
    return 0 if report["ok"] else FAILED


def _print(args: argparse.Namespace, report: dict[str, Any], is_graph: bool) -> None:
    if args.json:
        terminal.output_json(report)
    else:
        terminal.output("\n".join(_lines(report, is_graph)))


def _lines(report: dict[str, Any], is_graph: bool) -> Iterator[str]:
    if report["refused"] is not None:
        yield f"source: refused, {report['refused']}"
    elif is_graph:
        yield "source: a valid graph"
    elif report["sandboxed"]:
        yield "source: syntax and policy pass"
    else:
        yield "source: trusted Python, with no sandbox"
    if dry := report["dry_run"]:
        yield f"dry run: {dry['status']}; jobs: {dry['jobs']}, agents among them: {dry['agents']}"
        if dry["agents"]:
            yield _input_line(dry)
        for line in (*dry["failed_jobs"], *(dry["error"] or "").splitlines()):
            yield f"  {line}"
    if report["walls"]:
        yield "walls:"
    for wall in report["walls"]:
        state = "stands" if wall["stands"] else "MISSING"
        yield f"  {state:<7}  {wall['name']}: {wall['about']}"


def _input_line(dry: dict[str, Any]) -> str:
    cost = "cost unknown (see --price)" if dry["input_cost"] is None else f"${dry['input_cost']:.4f} before caching"
    served = f"; {dry['reused']:,} jobs would be reused" if dry["reused"] else ""
    return f"input: about {dry['input_tokens']:,} tokens, {cost}; answers and tool turns come on top{served}"
