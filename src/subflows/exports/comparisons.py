"""Two stored runs, job by job."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from subflows.core.details import AgentDetails, QuestionDetails
from subflows.core.fingerprints import changed_parts
from subflows.core.rows import JobRow
from subflows.exports.differences import changed_lines
from subflows.exports.jobs import output_of, pages, prompt_of, prompt_place
from subflows.store.reading.snapshots import RunSnapshot

# Many jobs in a row often have the same change to one long system prompt.
_changed_lines = functools.lru_cache(maxsize=8)(changed_lines)


@dataclass(frozen=True, slots=True)
class Comparison:
    path: str
    change: Literal["added", "removed", "changed", "same"]
    before: JobRow | None
    after: JobRow | None
    differences: dict[str, list[str]] = field(default_factory=dict)
    """Each part that changed, with its lines. A part of which only a digest is stored has none."""


def compare(old: RunSnapshot, new: RunSnapshot) -> Iterator[Comparison]:
    """The new run's jobs in start order, then those that it no longer has."""
    for page in pages(new):
        earlier = _same_paths(old, page)
        asked_anew = [row for row in page if row.path in earlier and earlier[row.path].fingerprint != row.fingerprint]
        whole_before = old.jobs_at([earlier[row.path].position for row in asked_anew], conversations=True)
        whole_after = new.jobs_at([row.position for row in asked_anew], conversations=True)
        for after in page:
            if (before := earlier.get(after.path)) is None:
                yield Comparison(after.path, "added", None, after)
                continue
            differences = _request_differences(
                whole_before.get(before.position, before), whole_after.get(after.position, after)
            )
            differences |= _differences(_ending(old, before), _ending(new, after))
            yield Comparison(after.path, "changed" if differences else "same", before, after, differences)
    for page in pages(old):
        later = _same_paths(new, page)
        yield from (Comparison(row.path, "removed", row, None) for row in page if row.path not in later)


def _same_paths(run: RunSnapshot, rows: list[JobRow]) -> dict[str, JobRow]:
    """A run also keeps rows of earlier attempts, and of the run that it reused. Those are not its jobs."""
    return {row.path: row for row in run.jobs_named([row.path for row in rows]) if row.attempt == run.attempt}


def _request_differences(before: JobRow, after: JobRow) -> dict[str, list[str]]:
    if before.fingerprint == after.fingerprint:
        return {}
    if before.kind != after.kind:
        return {"kind": changed_lines(before.kind, after.kind)}
    texts = _differences(_request(before), _request(after))
    return {part: texts.get(part, []) for part in changed_parts(before.fingerprint, after.fingerprint)}


def _request(row: JobRow) -> dict[str, str]:
    """The parts of its request that are stored as text."""
    agent, question = AgentDetails.of(row), QuestionDetails.of(row).question
    texts = {
        "model": agent.model or "(the run's model)",
        "system": agent.system or "",
        "reasoning": agent.reasoning or "",
    }
    if question is not None:
        texts["question"] = question
    if row.details.messages:
        attached = row.details.messages[prompt_place(row)].get("attachments", ())
        texts["prompt"] = prompt_of(row) or ""
        texts["attachments"] = "\n".join(f"{each['name']} {each['sha256'][:12]}" for each in attached)
    return texts


def _ending(run: RunSnapshot, row: JobRow) -> dict[str, Any]:
    job = run.view_of(row)
    return {"status": job.status, "output": output_of(row), "error": job.error}


def _differences(before: dict[str, Any], after: dict[str, Any]) -> dict[str, list[str]]:
    found = {}
    for part in (part for part in before if part in after):
        old, new = _text(before[part]), _text(after[part])
        if old != new:
            lines = _changed_lines(old, new)
            found[part] = lines if old and new else [line for line in lines if line not in ("- ", "+ ")]
    return found


def _text(value: Any) -> str:
    """A field a line, whatever order the model wrote them in."""
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, indent=1, sort_keys=True, ensure_ascii=False)
