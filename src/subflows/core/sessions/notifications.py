"""What a host is told when a background run ends, or a run asks a question."""

from __future__ import annotations

from dataclasses import dataclass

from subflows.core.bills import cost_text
from subflows.core.counts import Counts, plural
from subflows.core.records import Question, RunView, first_failures
from subflows.core.values import as_text

NOTIFIED = ("completed", "failed")

_PREVIEW = 500
_FAILURES = 3


@dataclass(frozen=True, slots=True)
class Notification:
    """Tells the host that a background run has ended, or that a run asks a question.

    With a store, one may come again after a crash. A repeat has the same `id`, `status`, `question` and `ended_at`.
    """

    id: str
    """The run's id."""
    status: str
    """The run's status."""
    tool_call_id: str | None
    """What `session.start` was given."""
    text: str
    """For a person or a model to read: the status, the job counts, failures, and the start of the result or error."""
    question: str | None = None
    """The name to answer, if this is about a new question."""
    ended_at: float | None = None
    """When the run ended, if this is about that. A run that is resumed ends again."""


def question_notification(run: RunView, question: Question) -> Notification:
    text = f"{run.id} is waiting for an answer to {question.name!r}: {question.text}"
    return Notification(run.id, run.status, run.tool_call_id, text, question.name)


def retry_advice(id: str, *, is_stored: bool) -> str:
    how = f"resume {id}" if is_stored else f"start it again with reuse={id!r}"
    return f"To retry only the failed jobs, {how}."


def _counted(counts: Counts) -> str:
    jobs = counts.jobs
    endings = ", ".join(f"{jobs[ending]} {ending}" for ending in ("completed", "failed", "cancelled"))
    if not counts.items.started:
        return f"{plural(jobs.total(), 'job')}: {endings}."
    if not jobs.total():
        return f"{counts.items}."
    return f"{counts.items}. {plural(jobs.total(), 'other job')}: {endings}."


def ending_notification(run: RunView, *, is_stored: bool) -> Notification:
    root, is_ok = run.root, run.status == "completed"
    detail = as_text(run.result) if is_ok else str(root.error)
    if len(detail) > _PREVIEW:
        detail = f"{detail[:_PREVIEW]}... ({len(detail):,} characters in all)"
    lines = [f"{run.id} {run.status}. {_counted(run.counts)}"]
    lines += [f"Failed: {job.path[:200]!r}: {str(job.error)[:200]}" for job in first_failures(run, _FAILURES)]
    if root.usage.input_tokens or str(run.savings):
        lines.append("Cost: " + "; ".join(filter(None, [cost_text(root.usage), str(run.savings)])) + ".")
    if is_ok and run.endings["failed"]:
        lines.append(retry_advice(run.id, is_stored=is_stored))
    lines.append(f"{'Result' if is_ok else 'Error'}: {detail}")
    return Notification(run.id, run.status, run.tool_call_id, "\n".join(lines), ended_at=root.ended_at)
