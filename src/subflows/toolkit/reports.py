"""Runs as a model reads them: never more than a page at a time."""

from __future__ import annotations

import difflib
import itertools
import json
from collections import deque
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from subflows.core.errors import UsageError
from subflows.core.jobs.log import LOGS_KEPT
from subflows.core.jobs.tree import Run
from subflows.core.records import JobRecord, Question, WorkflowRecord, first_failures, run_of
from subflows.core.usage import Usage, usage_json
from subflows.core.values import as_text
from subflows.session import Session

if TYPE_CHECKING:
    from subflows.store.reading.snapshots import RunSnapshot

PAGE_CHARACTERS = 12_000
PAGE_LINES = 50
_QUESTIONS = 5
_FAILURES = 10


def clip(text: str, width: int) -> str:
    return _cut(" ".join(text[: width * 4].split()), width)


def _cut(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[:width]}..."


def run_report(record: WorkflowRecord, offset: int, agents_offset: int) -> dict[str, Any]:
    report: dict[str, Any] = {"id": record.id, "status": record.status}
    run = run_of(record)
    counts = run.counts
    if counts.failures and not offset:
        failed = [job_line(JobRecord(job)) for job in first_failures(run, _FAILURES)]
        report |= {"failed_count": counts.failures, "failed": failed}
    if counts.items.started and not offset:
        report["items"] = str(counts.items)
    report |= {"result": None, "error": None}
    if record.status == "completed":
        report |= _page("result", record.result, offset)
    elif record.error is not None:
        report |= _page("error", record.error, offset)
    if offset and not agents_offset:  # the first page had the rest
        return report
    if agents_offset:
        report = {"id": record.id, "status": record.status}
    agents, end = run.job_table.positions(only_agents=True), agents_offset + PAGE_LINES
    report["usage"] = _usage(record.usage)
    if (forecast := record.forecast) is not None:
        report["forecast_cost"] = round(forecast.cost, 4)
    if (limited_by := record.limited_by) is not None:
        report["limited_by"] = limited_by
    report["counts"], reused = run.job_table.counts()
    if reused:
        report["reused"] = reused
    if record.ended_at is None and (questions := list(record.questions.values())):
        report["questions"] = list(map(_question, questions[:_QUESTIONS]))
        if len(questions) > _QUESTIONS:
            report["more_questions"] = len(questions) - _QUESTIONS
    if artifacts := list(itertools.islice(record.artifacts, PAGE_LINES)):
        report["artifacts"] = [name[:200] for name in artifacts]
    report["agents"] = [job_line(JobRecord(job)) for job in run.job_table.read(agents[agents_offset:end])]
    if end < len(agents):
        report["next_agents_offset"] = end
    return report


def _question(question: Question) -> dict[str, Any]:
    schema = json.dumps(question.schema, ensure_ascii=False)
    return {
        "name": question.name[:200],
        "text": _cut(question.text, 1500),
        "schema": question.schema if len(schema) <= 700 else clip(schema, 700),
    }


def agent_report(record: WorkflowRecord, path: str, offset: int) -> dict[str, Any]:
    if path not in record.jobs:
        close = difflib.get_close_matches(path[:200], list(itertools.islice(record.jobs, 1000)), 3)
        fix = f"Did you mean {', '.join(map(repr, close))}?" if close else "Leave out `agent` to list them."
        raise UsageError(f"{record.id} has no agent {path!r}. {fix}")
    job = record.jobs[path]
    report = {"id": record.id, "agent": job.path, "status": job.status, "output": None, "error": None}
    report |= _page("output", job.output, offset) if job.error is None else _page("error", job.error, offset)
    if job.limited:
        report["limited"] = job.limited
    return report | {"usage": _usage(job.usage)}


async def artifact_report(session: Session, id: str, name: str, offset: int) -> dict[str, Any]:
    content = await session.artifact(id, name)
    try:
        return {"id": id, "artifact": name} | _page("text", content.decode(), offset)
    except UnicodeDecodeError:
        raise UsageError(f"{name!r} has {len(content):,} bytes that are no text, so it can't be shown.") from None


def script_report(id: str, source: str | None, offset: int) -> dict[str, Any]:
    if source is None:
        raise UsageError(f"{id} ran no script, but a graph or the host's own code. Leave out `script`.")
    return {"id": id} | _page("script", source, offset)


async def last_logs(session: Session, id: str) -> list[str]:
    """The end of an ended run's log."""
    run = run_of(session.workflows[id]) if id in session.workflows else None
    if isinstance(run, Run) and run.events.trimmed:  # it may have millions of events
        return [clip(line, 200) for line in run.events.last_logs()]
    lines: deque[str] = deque(maxlen=LOGS_KEPT)
    async for event in session.events(id):
        if event.type == "log":
            lines.append(event.data["message"])
    return [clip(line, 200) for line in lines]


def stored_logs(run: RunSnapshot) -> list[str]:
    """The same from a store. It blocks."""
    return [clip(event.data["message"], 200) for event in run.find_events(["log"])[-LOGS_KEPT:]]


def listing(
    runs: Sequence[WorkflowRecord], has_more: bool, offers: Mapping[str, Mapping[str, str]], offset: int
) -> dict[str, Any]:
    """`runs` are those of this page."""
    end = offset + PAGE_LINES
    report: dict[str, Any] = {
        "runs": [{"id": run.id, "name": run.name, "status": run.status, "agents": len(run.agents)} for run in runs]
    }
    for kind, named in offers.items():
        report[kind] = {name: clip(about, 200) for name, about in list(named.items())[offset:end]}
    if has_more or any(end < len(each) for each in offers.values()):
        report["next_offset"] = end
    return report


def job_line(job: JobRecord) -> str:
    line = f"{_cut(job.path, 200)}: {job.status}"
    if job.reused:
        line += " (reused)"
    elif job.reason:
        line += f" (ran again: {job.reason})"
    if job.limited:
        line += f" (limited: {job.limited})"
    if job.cuts:
        line += f" ({clip(' '.join(job.cuts), 200)})"
    if job.status == "failed" and job.error:
        line += f": {clip(job.error, 300)}"
    elif job.output:
        line += f": {clip(job.output, 60)}"
    return line


def _page(key: str, value: Any, offset: int) -> dict[str, Any]:
    """The value itself if it fits on a page, else a slice of its text."""
    text, end = as_text(value), offset + PAGE_CHARACTERS
    if offset == 0 and len(text) <= end:
        if isinstance(value, str):
            return {key: value}
        try:
            return {key: json.loads(text, parse_constant=str)}
        except (ValueError, RecursionError):
            return {key: text}
    page = {key: text[offset:end], "length": len(text)}
    if end < len(text):
        page["next_offset"] = end
    return page


def _usage(usage: Usage) -> dict[str, Any]:
    return usage_json(usage, short=True) | {"cost": round(usage.cost, 6)}
