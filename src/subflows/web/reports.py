"""One owner's stored runs as the JSON that the API serves. All of it blocks."""

from __future__ import annotations

import dataclasses
import json
import time
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from subflows.core.errors import UsageError
from subflows.core.journal import JobRow
from subflows.store.rows import ENDED, RunRow, id_of, number_of
from subflows.store.snapshots import stored_job
from subflows.store.tables import Tables
from subflows.store.views import Views
from subflows.web import drawings
from subflows.web.outline import STATUSES, folding, matching, outline, status_of

Json = dict[str, Any]

EVERY = 2**62
_PREVIEW = 300
_RUNS_AT_ONCE = 500


class NotFound(UsageError):
    pass


class Reports:
    def __init__(self, tables: Tables, owner: str | None) -> None:
        self.tables = tables
        self.views = Views(tables.database)
        self.owner = owner

    def find(self, id: str) -> RunRow:
        try:
            return self.tables.run(self.owner, number_of(id))
        except UsageError as error:
            raise NotFound(str(error)) from None

    def runs(self, status: str | None, name: str, before: int | None, limit: int) -> Json:
        found: list[RunRow] = []
        step = _RUNS_AT_ONCE if name else limit + 1
        while len(found) <= limit:
            rows = self.tables.runs(self.owner, status, step, before)
            found += [row for row in rows if name.casefold() in f"{row.data['name']}\0{id_of(row.number)}".casefold()]
            if len(rows) < step:
                break
            before = rows[-1].number
        return {
            "runs": [self.summary(row) for row in found[:limit]],
            "next": id_of(found[limit - 1].number) if len(found) > limit else None,
            "now": time.time(),
        }

    def summary(self, row: RunRow) -> Json:
        data = row.data
        return {
            "id": id_of(row.number),
            "name": data["name"],
            "status": row.status,
            "live": row.live,
            "attempt": row.attempt,
            "started_at": data["started_at"],
            "ended_at": data.get("ended_at"),
            "error": data.get("error"),
            "error_kind": data.get("error_kind"),
            "usage": _usage(data["usage"]),
            "jobs": {name: data["jobs"].get(name, 0) for name in ("all", *ENDED)},
            "events": data["events"],
            "questions": [
                {"name": job.path, "text": job.question, "schema": job.schema} for job in self.tables.questions(row)
            ],
        }

    def run(self, row: RunRow) -> Json:
        definition = self.tables.definition(row.number)
        jobs = Counter(dict.fromkeys(("all", "agents", *STATUSES), 0))
        for kind, status, count in self.views.counts(row):
            jobs.update({"all": count, "agents": count * (kind == "agent"), status_of(row, kind, status): count})
        first = self.views.jobs_at(row, [0]) if row.attempt > 1 else {}
        return self.summary(row) | {
            "jobs": dict(jobs),
            "kind": definition["workflow"]["kind"],
            "model": definition.get("model"),
            "limits": definition["limits"],
            "resumable": not row.live and row.status != "completed" and has_code(definition["workflow"]),
            "artifacts": list(self.tables.artifacts(row.number).values()),
            "resumed_at": first[0].created_at if first else None,
            "updated_at": self.views.updated(row),
            "now": time.time(),
        }

    def values(self, row: RunRow) -> Json:
        input = json.loads(self.tables.definition(row.number)["input"])
        return {"input": input, "result": self.tables.result(row.number) if row.status == "completed" else None}

    def workflow(self, row: RunRow) -> Json:
        workflow = self.tables.definition(row.number)["workflow"]
        if workflow["kind"] == "graph":
            events = self.events(row, 0, drawings.EVENTS, EVERY)["events"]
            return drawings.graph(row, workflow["definition"], events, outline(self.views, row))
        return {name: workflow[name] for name in ("kind", "name", "saved", "source") if name in workflow}

    def jobs(
        self, row: RunRow, offset: int, limit: int, status: str | None, path: str, folded: Collection[int]
    ) -> Json:
        if status or path or self.views.is_nested(row):
            lines, part = outline(self.views, row), path.casefold()
            if status or path:
                lines = matching(lines, lambda line: status in (None, line.status) and part in line.path.casefold())
            if folded:
                lines = folding(lines, folded)
            total, depths = len(lines), {line.position: line.depth for line in lines[offset : offset + limit]}
        else:
            total = self.views.length(row)
            depths = dict.fromkeys(range(total)[offset : offset + limit], 0)
        found = self.views.jobs_at(row, list(depths))
        jobs = [brief(row, found[at]) | {"depth": depth} for at, depth in depths.items() if at in found]
        return {"total": total, "offset": offset, "jobs": jobs}

    def job(self, row: RunRow, index: int) -> Json:
        found = self.views.jobs_at(row, [index], conversations=True)
        if not found:
            raise NotFound(f"{id_of(row.number)} has no job {index}. Jobs are numbered from 0, in start order.")
        retries = self.events(row, 0, ["job.retrying"], EVERY)["events"]
        return in_full(row, found[index], [event for event in retries if event["path"] == found[index].path])

    def events(self, row: RunRow, after: int, types: Sequence[str], limit: int) -> Json:
        events, reached = self.views.events(row, after, types, limit)
        fields = ("number", "type", "path", "time", "data")
        return {"events": [dict(zip(fields, event, strict=True)) for event in events], "next": reached}

    def artifact(self, row: RunRow, sha256: str) -> bytes:
        kept = any(reference["sha256"] == sha256 for reference in self.tables.artifacts(row.number).values())
        content = self.tables.blob(self.owner, sha256) if kept else None
        if content is None:
            raise NotFound(f"{id_of(row.number)} has no such artifact. Give the sha256 of one of its references.")
        return content


def has_code(workflow: Json) -> bool:
    """Whether the store or the project's saved workflows hold what a resume needs."""
    return workflow["kind"] != "python" or workflow.get("saved") is not None


def brief(run: RunRow, row: JobRow) -> Json:
    job, status = stored_job(run, row), status_of(run, row.kind, row.status)
    return {
        "index": row.position,
        "name": job.name,
        "path": job.path,
        "kind": job.kind,
        "status": status,
        "reused": job.reused,
        "retrying": status in ("queued", "running") and row.retrying,
        "reason": job.reason,
        "error": job.error and job.error[:_PREVIEW],
        "error_kind": job.error_kind,
        "usage": dataclasses.asdict(row.usage),
        "created_at": job.created_at,
        "started_at": job.started_at,
        "ended_at": job.ended_at,
    }


def in_full(run: RunRow, row: JobRow, retries: Sequence[Json]) -> Json:
    return brief(run, row) | {
        "error": stored_job(run, row).error,
        "system": row.system,
        "model": row.model,
        "reasoning": row.reasoning,
        "runner": row.is_runner,
        "messages": list(map(_message, row.messages or ())),
        "retries": [{"time": event["time"], **event["data"]} for event in retries],
        "output": row.output,
        "question": row.question,
        "schema": row.schema,
        "deadline": row.deadline,
    }


def _message(message: Json) -> Json:
    """Without the fields that providers add, such as signatures, and with attachments only named."""
    kept: Json = {name: message[name] for name in ("role", "content", "tool_calls", "tool_call_id") if name in message}
    if isinstance(parts := kept.get("content"), list):
        kept["content"] = "\n".join(part.get("text") or f"[{part.get('type')}]" for part in parts)
    return kept


def encode(value: Any) -> str:
    """JSON that a browser takes: ASCII, so that half a surrogate pair survives, and with NaN as text."""
    try:
        return json.dumps(value, allow_nan=False, separators=(",", ":"))
    except ValueError:
        return encode(json.loads(json.dumps(value), parse_constant=str))


def _usage(usage: Sequence[float]) -> Json:
    return dict(zip(("input_tokens", "output_tokens", "cost"), usage, strict=False))
