"""`subflows diff`."""

from __future__ import annotations

import argparse
import functools
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

from subflows.cli.display import terminal
from subflows.cli.display.descriptions import outline, usage_text
from subflows.cli.stores import find_run, open_store
from subflows.core.bills import cost_text
from subflows.core.records import WorkflowRecord
from subflows.core.rows import JobRow
from subflows.exports.comparisons import Comparison, Group, JobChange, PathFilter
from subflows.exports.differences import shortened
from subflows.exports.jobs import fits, outcome_of, seconds_between
from subflows.store.reading.snapshots import RunSnapshot

_JOBS_NAMED = 10  # of a group
_LINES_SHOWN = 400  # of a change


def diff(args: argparse.Namespace) -> int:
    wanted = None if args.glob is None else functools.partial(fits, glob=args.glob)
    with open_store(args) as store:
        old, new = find_run(store, args, args.a), find_run(store, args, args.b)
        with Comparison(store, old, new) as comparison:
            if args.json:
                _print_json(old, new, comparison, wanted)
            else:
                for line in itertools.chain(_changes(comparison, wanted), _totals(old, new, comparison)):
                    print(terminal.harmless(line))
    return 0


def _print_json(old: RunSnapshot, new: RunSnapshot, comparison: Comparison, wanted: PathFilter | None) -> None:
    """One value, which is written a piece at a time."""

    def job_json(job: JobChange) -> dict[str, Any]:
        ends = {"a": job.before and outcome_of(old, job.before), "b": job.after and outcome_of(new, job.after)}
        return {"path": job.path, "change": job.change, "differences": job.differences, **ends}

    def group_json(group: Group) -> dict[str, Any]:
        paths = [job.path for job in comparison.jobs(wanted, limit=_JOBS_NAMED, group=group)]
        return {"change": group.change, "part": group.part, "lines": group.lines, "count": group.count, "paths": paths}

    print(f'{{"a": {json.dumps(_run_json(old))},\n"b": {json.dumps(_run_json(new))},')
    print(f'"differences": {json.dumps(comparison.differences)},')
    _print_list("groups", map(group_json, comparison.groups(wanted)))
    _print_list("jobs", map(job_json, comparison.jobs(wanted)))
    print(f'"counts": {json.dumps(comparison.counts)}}}')


def _print_list(key: str, values: Iterable[object]) -> None:
    print(f'"{key}": [', end="")
    separator = ""
    for value in values:
        print(f"{separator}\n{json.dumps(value)}", end="")
        separator = ","
    print("\n],")


def _run_json(run: RunSnapshot) -> dict[str, Any]:
    return outline(WorkflowRecord(run)) | {"model": run.definition.model.name}


def _changes(comparison: Comparison, wanted: PathFilter | None) -> Iterator[str]:
    named: list[str] = []
    for group in comparison.groups(wanted):
        jobs = list(map(_job_line, comparison.jobs(wanted, limit=_JOBS_NAMED, group=group)))
        if group.count > len(jobs):
            jobs.append(f"{group.change:<7} ... and {group.count - len(jobs):,} more")
        if jobs != named:
            named = jobs
            yield from jobs
        if group.part is not None:
            shared = f", in {group.count:,} jobs" if group.count > 1 else ""
            yield from _part(f"{group.part} changed{shared}", group.lines)
    if comparison.differences and wanted is None:
        yield "changed the run itself"
        for part, lines in comparison.differences.items():
            yield from _part(f"{part} changed", lines)


def _part(heading: str, lines: list[str]) -> Iterator[str]:
    yield f"  {heading}"
    yield from (f"    {line}" for line in shortened(lines, _LINES_SHOWN))


def _job_line(job: JobChange) -> str:
    amounts = " -> ".join(_amounts(row) for row in (job.before, job.after) if row is not None)
    return f"{job.change:<7} {terminal.one_line(job.path)} | {amounts}"


def _totals(old: RunSnapshot, new: RunSnapshot, comparison: Comparison) -> Iterator[str]:
    yield "jobs: " + ", ".join(f"{count:,} {change}" for change, count in comparison.counts.items())
    for run in (old, new):
        items = str(run.counts.items) if run.counts.items.started else None
        time = _time(run.root.started_at, run.root.ended_at)
        usage = usage_text(run.summary.usage)
        yield terminal.joined(f"{run.id} {run.status}", run.definition.model.name, items, usage, time)


def _amounts(row: JobRow) -> str:
    if row.reused:
        return "reused"
    return ", ".join(filter(None, [cost_text(row.usage), _time(row.started_at, row.ended_at)]))


def _time(start: float | None, end: float | None) -> str | None:
    seconds = seconds_between(start, end)
    return None if seconds is None else f"{seconds:.1f} s"
