"""`subflows diff`."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator
from typing import Any

from subflows.cli.display import terminal
from subflows.cli.display.descriptions import outline, usage_text
from subflows.cli.stores import find_run, open_store
from subflows.core.bills import cost_text
from subflows.core.records import WorkflowRecord
from subflows.core.rows import JobRow
from subflows.exports.comparisons import Comparison, compare
from subflows.exports.jobs import outcome_of, seconds_between
from subflows.store.reading.snapshots import RunSnapshot


def diff(args: argparse.Namespace) -> int:
    with open_store(args) as store:
        old, new = find_run(store, args, args.a), find_run(store, args, args.b)
        if args.json:
            _print_json(old, new)
        else:
            for line in _lines(old, new):
                print(terminal.harmless(line))
    return 0


def _no_jobs() -> dict[str, int]:
    return dict.fromkeys(("added", "removed", "changed", "same"), 0)


def _differing(old: RunSnapshot, new: RunSnapshot, counts: dict[str, int]) -> Iterator[Comparison]:
    for job in compare(old, new):
        counts[job.change] += 1
        if job.change != "same":
            yield job


def _print_json(old: RunSnapshot, new: RunSnapshot) -> None:
    """One value, which is written a job at a time."""
    counts, separator = _no_jobs(), ""
    print(f'{{"a": {json.dumps(_run_json(old))},\n"b": {json.dumps(_run_json(new))},\n"jobs": [', end="")
    for job in _differing(old, new, counts):
        entry = {
            "path": job.path,
            "change": job.change,
            "differences": job.differences,
            "a": job.before and outcome_of(old, job.before),
            "b": job.after and outcome_of(new, job.after),
        }
        print(f"{separator}\n{json.dumps(entry)}", end="")
        separator = ","
    print(f'\n],\n"counts": {json.dumps(counts)}}}')


def _run_json(run: RunSnapshot) -> dict[str, Any]:
    return outline(WorkflowRecord(run)) | {"model": run.definition.model.name}


def _lines(old: RunSnapshot, new: RunSnapshot) -> Iterator[str]:
    counts = _no_jobs()
    shown: dict[str, list[str]] = {}  # the last lines of each part
    for job in _differing(old, new, counts):
        amounts = " -> ".join(_amounts(row) for row in (job.before, job.after) if row is not None)
        yield f"{job.change:<7} {terminal.one_line(job.path)} | {amounts}"
        for part, lines in job.differences.items():
            if len(lines) > 2 and shown.get(part) == lines:
                yield f"  {part} changed, as above"
                continue
            shown[part] = lines
            yield f"  {part} changed"
            yield from (f"    {line}" for line in lines)
    yield ", ".join(f"{count:,} {change}" for change, count in counts.items())
    for run in (old, new):
        time = _time(run.root.started_at, run.root.ended_at)
        usage = usage_text(run.summary.usage)
        yield terminal.joined(f"{run.id} {run.status}", run.definition.model.name, usage, time)


def _amounts(row: JobRow) -> str:
    if row.reused:
        return "reused"
    return ", ".join(filter(None, [cost_text(row.usage), _time(row.started_at, row.ended_at)]))


def _time(start: float | None, end: float | None) -> str | None:
    seconds = seconds_between(start, end)
    return None if seconds is None else f"{seconds:.1f} s"
