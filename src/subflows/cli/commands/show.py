"""`subflows show`."""

from __future__ import annotations

import argparse
import dataclasses
import difflib
import glob
import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from subflows.cli import hints
from subflows.cli.display import terminal
from subflows.cli.display.descriptions import describe, describe_job, error_lines, result_text, usage_text, when
from subflows.cli.stores import find_run, open_store
from subflows.core.bills import cost_text
from subflows.core.counts import MapCount, plural
from subflows.core.details import AgentDetails, QuestionDetails, TimerDetails
from subflows.core.errors import UsageError
from subflows.core.kinds import KINDS
from subflows.core.records import JobRecord, WorkflowRecord
from subflows.core.rows import JobRow
from subflows.core.values import as_text
from subflows.evaluations.reports import report_lines
from subflows.exports.jobs import failures, rows_at
from subflows.store.reading.snapshots import RunSnapshot
from subflows.store.store import Store
from subflows.web.rows import map_state

_LISTED = 100
_RESULT_LINES = 40
_RESULT_CHARACTERS = 10_000


class _Cells(NamedTuple):
    path: str
    kind: str
    status: str
    cost: str
    note: str


def show(args: argparse.Namespace) -> int:
    with open_store(args) as store:
        run = find_run(store, args, args.id)
        if args.html is not None:
            _write_html(args, store, run)
        elif args.failed:
            _show_failures(args, run)
        elif args.job is not None:
            _show_job(args, run)
        else:
            _show_run(args, run)
    return 0


def _write_html(args: argparse.Namespace, store: Store, run: RunSnapshot) -> None:
    from subflows.web.export import save

    if args.job is not None or args.json or args.failed:
        raise UsageError("--html writes the whole run as a page. Leave out JOB, --failed and --json.")
    save(store, run, args.html)
    terminal.say(
        f"Wrote {args.html}. It holds the run's prompts, answers and artifacts, so read it before you share it."
    )


def _show_run(args: argparse.Namespace, run: RunSnapshot) -> None:
    record, definition = WorkflowRecord(run), run.definition
    if args.json:
        terminal.output_json(describe(record) | {"model": definition.model.name})
        return
    terminal.output(terminal.harmless("\n".join(_run_lines(run))))
    _say_ways_down(args, run)
    if run.live:
        hints.say_questions(args, record)
    else:
        hints.say_next(args, record, definition.needs_code)


def _say_ways_down(args: argparse.Namespace, run: RunSnapshot) -> None:
    if run.counts.maps:
        terminal.say(f"List a map's jobs with: {hints.command(args, 'show', [run.id, run.counts.maps[0].path])}")
    if run.counts.maps and run.counts.failures:
        terminal.say(f"List what failed with: {hints.command(args, 'show', [run.id])} --failed")


def _show_failures(args: argparse.Namespace, run: RunSnapshot) -> None:
    if args.job is not None and run.job(args.job) is None and not _under(run, args.job, 1):
        raise _no_such_job(args, run)
    positions = failures(run, lambda path: args.job is None or f"{path}/".startswith(f"{args.job}/"))
    if args.json:
        more = {"model": run.definition.model.name}
        terminal.output_json(describe(WorkflowRecord(run), _jobs_at(run, positions)) | more)
    elif positions:
        terminal.output(f"{_heading(run)}\n\n{_table(map(_cells, _jobs_at(run, positions)))}")
        _say_way_to_job(args, run, positions[0])
    else:
        terminal.output(f"{_heading(run)}\n\nNo job failed.")


def _say_way_to_job(args: argparse.Namespace, run: RunSnapshot, position: int) -> None:
    for job in _jobs_at(run, [position]):
        terminal.say(f"See one with: {hints.command(args, 'show', [run.id, job.path])}")


def _heading(run: RunSnapshot) -> str:
    record = WorkflowRecord(run)
    about = [f"{run.id} {run.status}", record.name, run.definition.model.name, when(record.started_at or 0)]
    if run.counts.items.started:
        about.append(str(run.counts.items))
    about.append(usage_text(record.usage))
    about.append(str(run.savings))
    if (forecast := record.forecast) is not None:
        about.append(f"forecast ${forecast.cost:,.2f} to ${forecast.cost_high:,.2f}")
    return terminal.joined(*about)


def _run_lines(run: RunSnapshot) -> Iterator[str]:
    record = WorkflowRecord(run)
    yield _heading(run)
    for pattern, options in run.definition.overrides.items():
        yield terminal.one_line(f"override {pattern}: {as_text(options)}")
    if rows := _outline(run):
        yield "\n" + _table(rows)
    if unlisted := max(run.counts.items.started - sum(each.items.started for each in run.counts.maps), 0):
        yield f"... and {plural(unlisted, 'item')} of further maps, which --failed and `export` also cover"
    for counted in run.counts.maps:
        yield from _errors_of(counted)
    if record.artifacts:
        yield "\nartifacts: " + ", ".join(map(terminal.one_line, itertools.islice(record.artifacts, _LISTED)))
    if len(record.artifacts) > _LISTED:
        yield f"... and {len(record.artifacts) - _LISTED:,} more, which --json lists"
    if record.status == "failed":
        yield from _section("error", record.error)
    elif record.result is not None and run.definition.is_evaluation:
        yield from _section("result", "\n".join(report_lines(record.result)))
    elif record.result is not None:
        yield from _result(result_text(record.result), is_of_a_map=bool(run.counts.maps))


def _result(text: str, *, is_of_a_map: bool) -> Iterator[str]:
    """What a map has led to is often as long as the map."""
    if not is_of_a_map:
        yield from _section("result", text)
        return
    start = "\n".join(text[:_RESULT_CHARACTERS].split("\n")[:_RESULT_LINES])
    yield from _section("result", start)
    if start != text:
        yield f"... and {len(text) - len(start):,} more characters, which --json has"


def _outline(run: RunSnapshot) -> list[_Cells]:
    """The jobs outside maps, and a row for each map, in start order."""
    subflows = {each.path: each for each in run.counts.maps if each.is_subflow}
    placed = [(each.first, _map_cells(run, each)) for each in run.summary.overview.maps]
    for row in rows_at(run, [heading.position for heading in run.headings_outside_maps()]):
        cells = _cells(JobRecord(run.view_of(row)))
        if row.path in subflows:
            cells = cells._replace(kind="map", note=terminal.joined(str(subflows[row.path].items), cells.note))
        placed.append((row.position, cells))
    return [cells for _, cells in sorted(placed, key=lambda pair: pair[0])]


def _errors_of(counted: MapCount) -> Iterator[str]:
    if lines := error_lines(counted.errors, counted.items.failed + counted.items.failed_jobs):
        yield f"\nerrors in {terminal.one_line(counted.path)}:"
        yield from lines


def _jobs_at(run: RunSnapshot, positions: Sequence[int]) -> Iterator[JobRecord]:
    return (JobRecord(run.view_of(row)) for row in rows_at(run, positions))


def _table(rows: Iterable[_Cells]) -> str:
    return terminal.table([("JOB", "KIND", "STATUS", "COST", "NOTE"), *rows])


def _cells(job: JobRecord) -> _Cells:
    return _Cells(job.path, job.kind, _status(job), cost_text(job.usage), _note(job))


def _map_cells(run: RunSnapshot, counted: MapCount) -> _Cells:
    items = counted.items
    return _Cells(counted.path, "map", map_state(run, items), cost_text(counted.spent.total()), str(items))


def _status(job: JobRecord) -> str:
    return "waiting" if KINDS[job.kind].only_waits and job.status == "running" else job.status


def _note(job: JobRecord) -> str:
    notes = []
    if job.reused:
        notes.append("reused")
    elif job.reason:
        notes.append(f"ran again: {job.reason}")
    if job.limited:
        notes.append(f"limited: {job.limited}")
    if job.status == "failed" and job.error:
        notes.append(job.error)
    return "; ".join([*notes, *job.cuts])


def _no_such_job(args: argparse.Namespace, run: RunSnapshot) -> UsageError:
    paths = [each.path for each in run.counts.maps] + [each.path for each in run.headings(0, 1000)]
    close = difflib.get_close_matches(args.job[:200], paths, 3)
    fix = f"Did you mean {', '.join(map(repr, close))}?" if close else "Leave out JOB to list them."
    return UsageError(f"{run.id} has no job {args.job!r}. {fix}")


def _under(run: RunSnapshot, path: str, most: int) -> list[int]:
    """The positions of the first jobs in a map or a subflow."""
    return run.find_positions(0, None, prefix=f"{path}/", limit=most)


def _list_under(args: argparse.Namespace, run: RunSnapshot, positions: list[int]) -> None:
    if not positions:
        return
    terminal.output("\n" + _table(map(_cells, _jobs_at(run, positions[:_LISTED]))))
    if len(positions) > _LISTED:
        everything = hints.command(args, "export", [run.id, f"{glob.escape(args.job)}/*"])
        terminal.say(f"Those are the first {_LISTED}. Get all with: {everything}")
    _say_way_to_job(args, run, positions[0])


def _show_map(args: argparse.Namespace, run: RunSnapshot) -> None:
    """Of a map inside another, or any other start of paths, there are no counts."""
    counted = next((each for each in run.counts.maps if each.path == args.job), None)
    positions = _under(run, args.job, sys.maxsize if args.json else _LISTED + 1)
    if counted is None and not positions:
        raise _no_such_job(args, run)
    if args.json:
        items = counted and dataclasses.asdict(counted.items)
        jobs = list(map(describe_job, _jobs_at(run, positions)))
        terminal.output_json({"path": args.job, "kind": "map", "items": items, "jobs": jobs})
        return
    if counted is not None:
        heading = terminal.joined(counted.path, str(counted.items), usage_text(counted.spent.total()))
        terminal.output("\n".join([heading, *_errors_of(counted)]))
    _list_under(args, run, positions)


def _show_job(args: argparse.Namespace, run: RunSnapshot) -> None:
    row = run.job(args.job)
    if row is None:
        _show_map(args, run)
        return
    job = JobRecord(run.view_of(row))
    system = AgentDetails.of(row).system
    if args.json:
        more = {
            "output": job.output,
            "system": system,
            "messages": row.details.messages,
            "question": QuestionDetails.of(row).question,
        }
        terminal.output_json(describe_job(job) | more)
    else:
        terminal.output(terminal.harmless("\n".join(_job_lines(job, row, system))))
        if KINDS[row.kind].has_jobs:
            _list_under(args, run, _under(run, row.path, _LISTED + 1))


def _job_lines(job: JobRecord, row: JobRow, system: str | None) -> Iterator[str]:
    yield terminal.joined(job.path, f"{job.kind} {_status(job)}", usage_text(job.usage), _note(job))
    yield from _section("not shown to the model", "\n".join(job.cuts))
    yield from _section("question", QuestionDetails.of(row).question)
    if (deadline := TimerDetails.of(row).deadline) is not None:
        yield from _section("deadline", when(deadline))
    yield from _section("system", system)
    said = None
    for message in row.details.messages or ():
        said = _content(message.get("content"))
        for used in message.get("provider_calls", ()):
            yield from _section(f"the provider runs {used['name']}", terminal.joined(used["arguments"], used["error"]))
        yield from _section(message["role"], said)
        yield from _section("attached", "\n".join(each["name"] for each in message.get("attachments", ())))
        for call in message.get("tool_calls", ()):
            yield from _section(f"assistant calls {call['function']['name']}", call["function"]["arguments"])
    if job.output != said:
        yield from _section("output", job.output)
    sources = dict.fromkeys(terminal.joined(each.url, each.title) for each in job.citations)
    yield from _section("sources", "\n".join(sources))
    yield from _section("error", job.error)


def _content(content: Any) -> str | None:
    if isinstance(content, list):  # text among attachments
        return "\n".join(part.get("text") or f"[{part.get('type')}]" for part in content)
    return None if content is None else as_text(content)


def _section(heading: str, text: str | None) -> Iterator[str]:
    if text:
        yield f"\n{terminal.one_line(heading)}:\n{terminal.quoted(text)}"
