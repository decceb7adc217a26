"""Runs, jobs and amounts as the command line prints them, in words or as JSON."""

from __future__ import annotations

import dataclasses
import json
import sys
import time
from collections.abc import Iterable
from typing import Any

from subflows.cli.display import terminal
from subflows.core.bills import cost_text
from subflows.core.counts import Errors
from subflows.core.records import JobRecord, WorkflowRecord, run_of
from subflows.core.usage import Usage, usage_json
from subflows.core.values import as_text
from subflows.store.rows import ENDED


def when(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))


def plain(value: Any) -> Any:
    if isinstance(value, str):
        return value
    text = as_text(value)
    try:
        return json.loads(text, parse_constant=str)
    except ValueError:
        return text


def result_text(result: Any) -> str:
    value = plain(result)
    narrow = (sys.stdout.encoding or "utf-8").lower() != "utf-8"  # the stream's own escapes are not JSON's
    return value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=narrow)


def outline(record: WorkflowRecord) -> dict[str, Any]:
    """What is known of a stored run without reading its jobs."""
    paused = record.status == "paused"  # in memory, a parked run looks cancelled
    items = run_of(record).counts.items
    return {
        "id": record.id,
        "name": record.name,
        "status": record.status,
        "error": None if paused else record.error,
        "usage": usage_json(record.usage),
        "items": dataclasses.asdict(items) if items.started else None,
        "started_at": record.started_at,
        "ended_at": None if paused else record.ended_at,
    }


def describe(record: WorkflowRecord, jobs: Iterable[JobRecord] | None = None) -> dict[str, Any]:
    """With these jobs, or else with all."""
    if jobs is None:
        jobs = record.jobs.values()
    questions = () if record.status in ENDED else record.questions.values()
    forecast = record.forecast
    return outline(record) | {
        "result": plain(record.result),
        "saved": dataclasses.asdict(run_of(record).savings),
        "forecast": None if forecast is None else dataclasses.asdict(forecast),
        "questions": list(map(dataclasses.asdict, questions)),
        "artifacts": list(record.artifacts.values()),
        "jobs": list(map(describe_job, jobs)),
    }


def describe_job(job: JobRecord) -> dict[str, Any]:
    return {
        "path": job.path,
        "kind": job.kind,
        "status": job.status,
        "error": job.error,
        "usage": usage_json(job.usage),
        "reused": job.reused,
        "reason": job.reason,
        "cuts": list(job.cuts),
        "citations": list(map(dataclasses.asdict, job.citations)),
        "limited": job.limited,
    }


def error_lines(errors: Errors, failures: int) -> list[str]:
    """The commonest errors of so many failures."""
    commonest = errors.commonest()
    lines = [f"  {count:,} x {terminal.one_line(error)}" for error, count in commonest.items()]
    if commonest and (rest := failures - sum(commonest.values())):
        lines.append(f"  {rest:,} with other errors")
    return lines


def usage_text(usage: Usage) -> str:
    counts = {
        "read from cache": usage.cache_read_tokens,
        "written to cache": usage.cache_write_tokens,
        "reasoning": usage.reasoning_tokens,
    }
    tokens = f"{usage.input_tokens + usage.output_tokens:,} tokens"
    if parts := [f"{count:,} {name}" for name, count in counts.items() if count]:
        tokens += f" ({', '.join(parts)})"
    if usage.cost_known:
        return f"{tokens} | {cost_text(usage)}"
    return f"{tokens} | cost {cost_text(usage)} (see --price)"
