"""Reading all the jobs of a stored run, a page at a time, and what a row says of its request and output."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from subflows.agents.conversation.conversations import essence
from subflows.core.details import CallDetails, QuestionDetails
from subflows.core.fingerprints import digest, digest_value, parts_of
from subflows.core.jobs import paths
from subflows.core.kinds import KINDS
from subflows.core.records import distinct_failures
from subflows.core.rows import JobRow
from subflows.core.usage import usage_json
from subflows.store.reading.snapshots import RunSnapshot

_PAGE = 100  # rows in memory at once; each may hold a long conversation


def pages(run: RunSnapshot, *, conversations: bool = False) -> Iterator[list[JobRow]]:
    """The jobs of the latest attempt, in start order."""
    for start in range(0, run.next_position(), _PAGE):
        rows = run.jobs_at(range(start, start + _PAGE), conversations=conversations)
        yield [rows[position] for position in sorted(rows)]


def rows_at(run: RunSnapshot, positions: Sequence[int], *, conversations: bool = False) -> Iterator[JobRow]:
    for start in range(0, len(positions), _PAGE):
        yield from run.jobs_at(positions[start : start + _PAGE], conversations=conversations).values()


def fits(path: str, glob: str | None) -> bool:
    return glob is None or paths.fits(path, glob)


def failures(run: RunSnapshot, is_wanted: Callable[[str], bool]) -> list[int]:
    """The positions of the failed jobs with such paths, with each failure once."""
    positions, jobs = {}, []
    for row in rows_at(run, run.find_positions(0, None, ["failed"])):
        if is_wanted(row.path):
            positions[row.path] = row.position
            jobs.append(run.view_of(row))
    return [positions[job.path] for job in distinct_failures(jobs)]


def matching(run: RunSnapshot, glob: str | None) -> Iterator[JobRow]:
    """With their conversations."""
    for page in pages(run, conversations=glob is None):
        if glob is None:
            yield from page
        else:
            wanted = [row.position for row in page if fits(row.path, glob)]
            yield from rows_at(run, wanted, conversations=True)


def prompt_place(row: JobRow) -> int:
    """Where an agent's own prompt stands among its messages. Those before it are the conversation that it continued."""
    parts, messages = parts_of(row.fingerprint), row.details.messages or ()
    if not parts.get("conversation"):
        return 0
    for place, message in enumerate(messages):
        has_same_text = message["role"] == "user" and digest(message["content"]) == parts["prompt"]
        if has_same_text and digest_value(essence(messages[:place])) == parts["conversation"]:
            return place
    return 0


def prompt_of(row: JobRow) -> str | None:
    """A question's text counts as its prompt. An agent that never began has none stored."""
    if not row.details.messages:
        return QuestionDetails.of(row).question
    prompt: str = row.details.messages[prompt_place(row)]["content"]
    return prompt


def output_of(row: JobRow) -> Any:
    """Text, or the JSON value of a structured output."""
    if row.output is None or not _is_structured(row, row.output):
        return row.output
    try:
        return json.loads(row.output, parse_constant=str, parse_float=_finite)
    except (ValueError, RecursionError):
        return row.output


def _is_structured(row: JobRow, output: str) -> bool:
    if "schema" in KINDS[row.kind].parts:
        return bool(parts_of(row.fingerprint)["schema"])
    if KINDS[row.kind].has_jobs:  # its row does not say, and the text "7" must not become a number
        return output.startswith(("{", "[")) or output == "null"
    return not CallDetails.of(row).returns_text


def _finite(text: str) -> float | str:
    return float(text) if math.isfinite(float(text)) else text


def outcome_of(run: RunSnapshot, row: JobRow) -> dict[str, Any]:
    """How a job ended, and what that took, as JSON."""
    job = run.view_of(row)
    return {
        "status": job.status,
        "output": output_of(row),
        "error": job.error,
        "reused": job.reused,
        "usage": usage_json(job.usage),
        "seconds": seconds_between(job.started_at, job.ended_at),
    }


def seconds_between(start: float | None, end: float | None) -> float | None:
    return None if start is None or end is None else round(end - start, 3)
