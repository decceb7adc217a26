"""A map over a table's file as a run: what is stored of it, its workflow, and seeing it through."""

from __future__ import annotations

import argparse
import json
import tempfile
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import anyio

from subflows.agents.overrides import GivenOverrides
from subflows.cli import FAILED, hints
from subflows.cli.display import terminal
from subflows.cli.display.progress import Progress
from subflows.cli.driving import json_only, see_through
from subflows.cli.sessions import build_session, cluster_of, flags_to_resume, limits_of, overrides_of, with_flags
from subflows.cli.tables.formats import check_out, read_table, write_table
from subflows.cli.tables.inputs import Rows, taking_rows
from subflows.cli.tables.results import Results
from subflows.cli.tables.table import Layout
from subflows.cli.targets import load_target
from subflows.cli.trust import ask_about, names_in
from subflows.core.context import Context, flow_of
from subflows.core.errors import LimitError, UsageError
from subflows.core.files import read_text
from subflows.core.jobs.functions import Workflow
from subflows.core.jobs.tree import Run
from subflows.core.records import WorkflowRecord
from subflows.session import Session
from subflows.store.reading.snapshots import RunSnapshot
from subflows.store.rows import Definition
from subflows.workflows.loading import is_python, split_target, stand_for

_MARK = "subflows map"


@dataclass(frozen=True, slots=True)
class Plan:
    """The run's input: what a resume must know besides the flags of any run. Its paths are absolute."""

    file: str
    sandbox: bool
    table: str
    out: str
    key: str | None = None
    limit: int | None = None
    max_failures: Any = "auto"
    encoding: str | None = None
    sheet: str | None = None
    header_row: int | None = None
    follows_trial: bool = False
    """It reuses a trial, which nobody asked it to."""

    def as_input(self) -> dict[str, Any]:
        return {_MARK: asdict(self)}

    @staticmethod
    def of(stored: Definition) -> Plan | None:
        if not stored.is_table_map:
            return None
        return Plan(**json.loads(stored.input)[_MARK])


class TableMap:
    """Making one checks the table and OUT. `workflow` is the run's own, and maps `each` over the rows."""

    def __init__(self, plan: Plan, each: Workflow) -> None:
        self.plan = plan
        self.each = each
        self._taking_rows = taking_rows(each)
        self._table = table = read_table(_near(plan.table), Layout(plan.encoding, plan.sheet, plan.header_row))
        terminal.say(terminal.one_line(table.describe(), 2000))
        self._out = _near(plan.out)
        self._rows = Rows(table, min(plan.limit or len(table), len(table)), each)
        check_out(self._out, table, len(self._rows))
        self._key = None
        if plan.key is not None:
            column = table.column(plan.key, "--key")
            table.check_key(column)
            self._key = self._rows.names[column]
        self._has_failures = False

        async def workflow(ctx: Context, input: Any) -> dict[str, Any]:
            return await self._run(ctx)

        workflow.__name__ = str(_near(plan.file))
        self.workflow = stand_for(each, workflow, "map")

    async def _run(self, ctx: Context) -> dict[str, Any]:
        """OUT is written inside the run, so a run that has completed has written it."""
        run = flow_of(ctx).run
        if run.replay is not None:
            run.replay.is_unasked = self.plan.follows_trial
        with tempfile.TemporaryFile() as waiting:
            results = Results(self._table, len(self._rows), waiting)
            try:
                rows = ctx.map(
                    "rows", self._taking_rows, self._rows, key=self._key, max_failures=self.plan.max_failures
                )
                async for row, result in rows:
                    results.add(row.rows_above, result)
            except LimitError:
                if results.completed:
                    await self._write(results)
                raise
            self._has_failures = results.failed > 0
            is_written = await self._write(results)
        return {
            "out": str(self._out) if is_written else None,
            "rows": results.count,
            "failed": results.failed,
            "table_rows": len(self._table),
            "table_cost": self._cost_of_table(run, results),
        }

    async def _write(self, results: Results) -> bool:
        if results.failed and not results.completed and self._out.exists():
            terminal.say(f"No row has completed, so {self._out} is left as it was.")
            return False
        await anyio.to_thread.run_sync(write_table, self._out, results)
        if unrun := results.count - results.completed - results.failed:
            terminal.say(f"{self._out} has the results so far. Its {unrun:,} other rows have the error 'not run'.")
        return True

    def _cost_of_table(self, run: Run, results: Results) -> float | None:
        """As if no row were reused. A row that failed may have done so before most of its cost."""
        usage = run.root.usage
        if not results.completed or not usage.cost_known:
            return None
        return (usage.cost + run.savings.reuse) / results.count * len(self._table)

    def see_through(
        self, args: argparse.Namespace, settings: argparse.Namespace, begin: Callable[[Session], Awaitable[str]]
    ) -> int:
        if cluster_of(args):
            raise UsageError("a map reads and writes this machine's files, so it runs here. Give --cluster none.")
        progress = Progress(args.stream)
        with json_only(args):
            session = build_session(settings, self.each, on_event=progress.on_event)

        async def start() -> str:
            await ask_about(session, names_in(self.each))
            return await begin(session)

        status = see_through(args, session, start, progress, show=_in_words)
        return status or (FAILED if self._has_failures else 0)


def overrides_of_rows(args: argparse.Namespace) -> GivenOverrides | None:
    """A glob may start at FILE's workflow, as in an evaluation."""
    if (given := overrides_of(args)) is None:
        return None
    return {glob if glob.startswith(("*", "rows/")) else f"*/{glob}": options for glob, options in given.items()}


def _in_words(outcome: dict[str, Any]) -> str:
    rows, all_rows = outcome["rows"], outcome["table_rows"]
    which = f"{rows:,} row{'s' * (rows != 1)}" if rows == all_rows else f"the first {rows:,} of {all_rows:,} rows"
    lines = [f"Wrote {which} to {outcome['out']}." if outcome["out"] else "Wrote nothing."]
    if outcome["failed"]:
        lines[0] += f" {outcome['failed']:,} failed."
    if rows < all_rows and outcome["failed"] < rows:
        cost = outcome["table_cost"]
        if cost is None:
            lines.append("The model's price is unknown. Give --price to learn what the whole table would cost.")
        else:
            lines.append(f"At this rate, the whole table costs about ${cost:,.{2 if cost >= 1 else 4}f}.")
        lines.append("Leave out --limit to run it all.")
    return "\n".join(lines)


def _near(path: str) -> Path:
    """As it would be typed here."""
    whole, here = Path(path), Path.cwd()
    return whole.relative_to(here) if whole.is_relative_to(here) else whole


def resume_map(args: argparse.Namespace, run: RunSnapshot, plan: Plan) -> int:
    sandbox, args = args.sandbox or plan.sandbox, with_flags(args, encoding=args.encoding or plan.encoding)
    with json_only(args):
        each = load_target(with_flags(args, file=args.file or _stored_file(args, run, plan)), sandbox)
    if each is None:
        return FAILED
    if "max_failures" in args:
        plan = replace(plan, max_failures=args.max_failures)
    map = TableMap(plan, each)

    async def begin(session: Session) -> str:
        return await session.resume(
            args.id, map.workflow, limits=limits_of(args), rerun=args.rerun, overrides=overrides_of_rows(args)
        )

    return map.see_through(args, flags_to_resume(args, run.definition), begin)


def _stored_file(args: argparse.Namespace, run: RunSnapshot, plan: Plan) -> str:
    """A script or a graph. No Python is run on the store's word."""
    file, _ = split_target(plan.file)
    if not plan.sandbox and is_python(file, read_text(file, args.encoding)):
        command = hints.resume_command(with_flags(args, file=str(_near(plan.file))), WorkflowRecord(run))
        raise UsageError(f"{args.id} ran Python, whose code is not stored. Give its file: {command}")
    return str(Path(plan.file).absolute())
