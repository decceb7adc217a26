"""Stored runs as the JSON that the API serves. Each is a function of a snapshot, and blocks."""

from __future__ import annotations

import dataclasses
import json
import re
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from subflows.core.details import AgentDetails, BatchClaim, CallDetails, FlowDetails, QuestionDetails, TimerDetails
from subflows.core.errors import UsageError
from subflows.core.kinds import KINDS
from subflows.core.limits import given
from subflows.core.rows import JobRow
from subflows.core.usage import usage_json
from subflows.store.reading.snapshots import RunSnapshot, caseless, questions_in
from subflows.store.rows import ENDED, Definition, JobHeading, StoredEvent, StoredGraph, id_of
from subflows.store.store import Store
from subflows.tools.worktrees import diffs
from subflows.web import drawings
from subflows.web.outline import STATES, STATUSES, outline, state_of, status_of

Json = dict[str, Any]

_PREVIEW = 300
_RUNS_AT_ONCE = 500


class NotFound(UsageError):
    pass


def listing(store: Store, owner: str | None, status: str | None, name: str, before: str | None, limit: int) -> Json:
    found: list[RunSnapshot] = []
    step = _RUNS_AT_ONCE if name else limit + 1
    while len(found) <= limit:
        page = store.runs(owner, status, step, before)
        found += [run for run in page if caseless(name) in caseless(f"{run.summary.name}\0{run.id}")]
        if len(page) < step:
            break
        before = page[-1].id
    return {
        "runs": list(map(summary, found[:limit])),
        "next": found[limit - 1].id if len(found) > limit else None,
        "now": time.time(),
    }


def summary(run: RunSnapshot, most_questions: int | None = None) -> Json:
    run, stored = run.with_earlier_jobs(), run.summary
    endings = {"all": stored.jobs} | {status: stored.endings.get(status, 0) for status in ENDED}
    progress = stored.overview.counts.progress() | {"failures": run.counts.failures}
    if run.has_earlier_jobs:
        states = Counter(line.state for line in outline(run))
        endings = {"all": states.total()} | {status: states[status] for status in ENDED}
        progress = endings | {"failures": states["failed"]}
    rows, answered = run.question_rows(most_questions), run.answered(most_questions)
    taken = {row.path for row, _ in answered}  # an answer may arrive between the two reads, and no question is both
    rows = [row for row in rows if row.path not in taken]
    is_cut = most_questions is not None and len(rows) + len(taken) >= most_questions
    return {
        "id": run.id,
        "name": stored.name,
        "status": run.status,
        "live": run.live,
        "attempt": run.attempt,
        "started_at": stored.started_at,
        "ended_at": stored.ended_at,
        "error": stored.error,
        "error_kind": stored.error_kind,
        "usage": usage_json(stored.usage),
        "jobs": endings,
        "progress": progress,
        "items": dataclasses.asdict(run.counts.items) if run.counts.items.started else None,
        "events": stored.events,
        "questions": list(map(dataclasses.asdict, questions_in(rows).values())),
        "open_questions": run.count_questions() if is_cut else len(rows),
        "fingerprints": {row.path: row.fingerprint for row in rows},
        "refused": {row.path: _refusal(*why) for row in rows if (why := QuestionDetails.of(row).refused)},
        "answered": [
            {"name": row.path, "text": QuestionDetails.of(row).question, "json": answer.json, "reason": answer.reason}
            for row, answer in answered
        ],
        "waits_for_batch": stored.poll_seconds is not None and run.status not in ENDED,
    }


def _refusal(given: str, why: str) -> Json:
    return {"json": given, "why": why}


def _job_counts(run: RunSnapshot) -> list[tuple[bool, str, int]]:
    """By whether they only wait, and by their stored status."""
    if run.has_earlier_jobs:
        groups = Counter((KINDS[each.kind].only_waits, each.status) for each in _latest_headings(run))
        return [(*group, count) for group, count in groups.items()]
    stored, overview = run.summary, run.summary.overview
    queued = max(stored.jobs - sum(stored.endings.values()) - overview.running - overview.waits, 0)
    unsettled = [(False, "queued", queued), (False, "running", overview.running), (True, "running", overview.waits)]
    return [*unsettled, *((False, status, count) for status, count in stored.endings.items())]


def _latest_headings(run: RunSnapshot) -> Iterable[JobHeading]:
    return {heading.path: heading for heading in run.headings()}.values()


def _counts(run: RunSnapshot) -> tuple[Json, Json]:
    """By status, and by the page's states."""
    statuses, states = dict.fromkeys(("all", "agents", *STATUSES), 0), dict.fromkeys(STATES, 0)
    for only_waits, status, count in _job_counts(run):
        statuses["all"] += count
        statuses[status_of(run, status, only_waits=only_waits)] += count
        states[state_of(run, status, only_waits=only_waits)] += count
    states["answered"] = min(run.count_answered(), states["waiting"])
    states["waiting"] -= states["answered"]
    if run.has_earlier_jobs:
        statuses["agents"] = sum(KINDS[each.kind].calls_model for each in _latest_headings(run))
    else:
        overview = run.summary.overview
        statuses["agents"] = overview.agents.total()
        states.update(reused=overview.reused, again=overview.run_again)
        if run.lineage.parent is not None:
            states["new"] = run.count_new()
    return statuses, states


def _batches(run: RunSnapshot) -> list[Json]:
    """Those that the run's first waiting agents are in."""
    if run.summary.poll_seconds is None or run.status in ENDED:
        return []
    rows = run.jobs_at(run.find_positions(0, None, ["running"], limit=500)).values()
    claims = filter(None, (AgentDetails.of(row).claim for row in rows))
    return list({claim.intent.token: _batch(claim) for claim in claims}.values())


def _batch(claim: BatchClaim) -> Json:
    intent = claim.intent
    return {"id": intent.id, "model": intent.model, "requests": intent.size, "submitted_at": intent.at}


def details(run: RunSnapshot, most_questions: int | None = None) -> Json:
    definition, shown = run.definition, run.with_earlier_jobs()
    counts, states = _counts(shown)
    first = run.jobs_at([0]) if run.attempt > 1 and not shown.has_earlier_jobs else {}
    line = re.match(r"(?:\w+: )?line (\d+)", run.summary.error or "")
    return summary(run, most_questions) | {
        "jobs": counts,
        "states": states,
        "has_earlier_jobs": shown.has_earlier_jobs,
        "cancelling": run.is_being_cancelled(),
        "error_line": line and int(line[1]),
        "savings": dataclasses.asdict(run.savings),
        "forecast": run.forecast and dataclasses.asdict(run.forecast),
        "batches": _batches(run),
        "reuses": None if run.lineage.parent is None else id_of(run.lineage.parent),
        "kind": definition.workflow.kind,
        "model": definition.model.name,
        "limits": given(definition.limits),
        "limited_by": run.limited_by,
        "is_evaluation": definition.is_evaluation,
        "overrides": list(definition.overrides),
        "resumable": run.is_resumable and _resumed_with(definition) is None,
        "resumed_with": _resumed_with(definition),
        "artifacts": list(run.artifacts.values()),
        "resumed_at": first[0].created_at if first else None,
        "updated_at": run.updated_at,
        "now": time.time(),
    }


def _resumed_with(stored: Definition) -> str | None:
    """What a resume needs that the server lacks: the `command` line, `session.evaluate`, or the workflow's `code`."""
    if stored.is_evaluation:
        return "command" if "command" in json.loads(stored.input) else "evaluate"
    if stored.is_table_map:
        return "command"
    return "code" if stored.needs_code else None


def values(run: RunSnapshot) -> Json:
    return {"input": json.loads(run.definition.input), "result": run.result}


def value_texts(run: RunSnapshot) -> Json:
    """The same as JSON text, since a browser would reorder keys and drop a `.0`."""
    result, overrides = (json.dumps(each, ensure_ascii=False) for each in (run.result, run.definition.overrides))
    return {"input": run.definition.input, "result": result, "overrides": overrides}


def workflow(run: RunSnapshot) -> Json:
    stored = run.definition.workflow
    if isinstance(stored, StoredGraph):
        lines = [] if run.has_earlier_jobs else outline(run)
        return drawings.graph(run, stored.document, run.find_events(drawings.EVENTS), lines)
    return {"kind": stored.kind, **dataclasses.asdict(stored)}


def row_at(run: RunSnapshot, index: int) -> JobRow:
    row = run.jobs_at([index], conversations=True).get(index)
    if row is None:
        raise NotFound(f"{run.id} has no job {index}. Jobs are numbered from 0, in start order.")
    return row


def job(run: RunSnapshot, index: int) -> Json:
    row = row_at(run, index)
    return in_full(run, row, [event for event in run.find_events(["job.retrying"]) if event.path == row.path])


def events(run: RunSnapshot, after: int, types: Sequence[str], limit: int | None = None) -> Json:
    """`next` is how far it has looked."""
    found = run.find_events(types, after, limit)
    reached = found[-1].number if found else after
    if len(found) != limit:
        reached = max(reached, run.summary.events)
    return {"events": list(map(dataclasses.asdict, found)), "next": reached}


def artifact(run: RunSnapshot, store: Store, sha256: str) -> bytes:
    is_its_own = any(reference["sha256"] == sha256 for reference in run.artifacts.values())
    content = store.blob(run.owner, sha256) if is_its_own else None
    if content is None:
        raise NotFound(f"{run.id} has no such artifact. Give the sha256 of one of its references.")
    return content


def brief(run: RunSnapshot, row: JobRow) -> Json:
    view, kind = run.view_of(row), KINDS[row.kind]
    status = status_of(run, row.status, only_waits=kind.only_waits)
    state = state_of(run, row.status, only_waits=kind.only_waits, path=row.path)
    return {
        "index": row.position,
        "name": row.name,
        "path": row.path,
        "kind": row.kind,
        "has_jobs": kind.has_jobs,
        "calls_model": kind.calls_model,
        "status": status,
        "state": state,
        "in_batch": state in ("running", "waiting") and AgentDetails.of(row).claim is not None,
        "reused": row.reused,
        "retrying": status in ("queued", "running") and AgentDetails.of(row).retrying,
        "reason": row.reason,
        "cuts": list(row.details.cuts),
        "limited": view.limited,
        "error": view.error and view.error[:_PREVIEW],
        "error_kind": view.error_kind,
        "usage": usage_json(row.usage),
        "created_at": row.created_at,
        "started_at": row.started_at,
        "ended_at": row.ended_at,
    }


def in_full(run: RunSnapshot, row: JobRow, retries: Sequence[StoredEvent]) -> Json:
    """Of the retries at its path, those from before it was made are an earlier attempt's."""
    is_open = row.status not in ENDED
    answered = run.untaken_answers.get(row.path) if KINDS[row.kind].only_waits else None
    agent, call, tree = AgentDetails.of(row), CallDetails.of(row), FlowDetails.of(row).tree
    return brief(run, row) | {
        "answer": answered and answered.json,
        "arguments": call.arguments,
        "traceback": call.traceback,
        "files": None if tree is None or tree.diff is None else _changed_files(tree.diff),
        "batch": _batch(agent.claim) if agent.claim is not None and is_open else None,
        "draft": run.draft_of(row.path) if KINDS[row.kind].calls_model and is_open and run.live else {},
        "takes_messages": KINDS[row.kind].calls_model and agent.takes_messages and is_open and run.status not in ENDED,
        "error": run.view_of(row).error,
        "system": agent.system,
        "model": agent.model,
        "reasoning": agent.reasoning,
        "runner": agent.is_runner,
        "messages": list(map(_message, agent.messages or ())),
        "unread": run.unread_messages(row),
        "retries": [{"time": event.time, **event.data} for event in retries if event.time >= row.created_at],
        "output": row.output,
        "citations": [{"url": each.url, "title": each.title, "text": each.text} for each in agent.citations],
        "question": QuestionDetails.of(row).question,
        "schema": QuestionDetails.of(row).schema,
        "deadline": TimerDetails.of(row).deadline,
    }


def _changed_files(diff: str) -> list[Json]:
    return [
        {
            "old": change.old,
            "new": change.new,
            "is_binary": change.is_binary,
            "modes": [change.old_mode, change.new_mode],
            "lines": [line.decode().rstrip("\r\n") for hunk in change.hunks for line in hunk.written],
        }
        for change in diffs.parse(diff)
    ]


def _message(message: Json) -> Json:
    """Without the fields that providers add, such as signatures, and with attachments only named."""
    shown = ("role", "content", "tool_calls", "tool_call_id", "provider_calls")
    kept: Json = {name: message[name] for name in shown if name in message}
    if isinstance(parts := kept.get("content"), list):
        kept["content"] = "\n".join(part.get("text") or f"[{part.get('type')}]" for part in parts)
    if "attachments" in message:
        kept["attachments"] = [{"name": each["name"], "size": each["size"]} for each in message["attachments"]]
    return kept


def encode(value: Any) -> str:
    """JSON that a browser takes: ASCII, so that half a surrogate pair survives, and with NaN as text."""
    try:
        return json.dumps(value, allow_nan=False, separators=(",", ":"))
    except ValueError:
        return encode(json.loads(json.dumps(value), parse_constant=str))
