"""What differs between a job in one stored run and in another, part by part. Reading artifacts blocks."""

from __future__ import annotations

import functools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from subflows.core.counts import own_error
from subflows.core.details import AgentDetails, FlowDetails, QuestionDetails
from subflows.core.fingerprints import changed_parts, digest
from subflows.core.rows import JobRow
from subflows.exports.differences import changed_lines, changed_words
from subflows.exports.jobs import output_of, prompt_of, prompt_place
from subflows.store.reading.snapshots import RunSnapshot
from subflows.store.store import Store

OUTCOME, PRESENCE, WORK, REQUEST = range(4)
"""What a difference is about, in the order in which they matter."""

_LARGEST_TEXT = 2**20  # bytes of an artifact whose lines are compared

_References = Mapping[str, Mapping[str, Any]]


class Difference(NamedTuple):
    part: str
    rank: int
    lines: list[str]
    """A part of which only a digest is stored has none."""
    key: str
    """The same for each job that has this change."""


class Differ:
    def __init__(self, store: Store, old: RunSnapshot, new: RunSnapshot) -> None:
        self._store, self._old, self._new = store, old, new
        self._request_difference = functools.lru_cache(8)(_request_difference)  # as of one long system prompt
        self._unclaimed = set(_changed_names(old.artifacts, new.artifacts))  # by any job so far
        self._by_subflow = defaultdict(list)
        for name in self._unclaimed:
            self._by_subflow[name.rpartition("/")[0]].append(name)

    def of_job(self, before: JobRow, after: JobRow) -> list[Difference]:
        """The rows need their conversations."""
        return [
            *_differences(OUTCOME, _outcome(self._old, before), _outcome(self._new, after)),
            *self._of_artifacts(self._kept_by(self._old, before), self._kept_by(self._new, after)),
            *_differences(WORK, _work(before), _work(after)),
            *self._of_request(before, after),
        ]

    def of_run(self) -> list[Difference]:
        """What no job accounts for, so it is asked last."""
        old, new = self._old, self._new
        endings = [{"result": run.result, "error": run.root.error} for run in (old, new)]
        artifacts = [_among(run.artifacts, self._unclaimed) for run in (old, new)]
        return [*_differences(OUTCOME, *endings), *self._of_artifacts(*artifacts)]

    def _kept_by(self, run: RunSnapshot, row: JobRow) -> _References:
        kept = _among(run.artifacts, self._by_subflow.get(row.path, ()))
        kept.update((reference["artifact"], reference) for reference in row.artifacts)
        self._unclaimed.difference_update(kept)
        return kept

    def _of_artifacts(self, before: _References, after: _References) -> Iterator[Difference]:
        lines = []
        for name in _changed_names(before, after):
            lines.append(f"  {name}:")
            lines += changed_lines(self._content(before.get(name)), self._content(after.get(name)))
        if lines:
            yield _difference("artifacts", OUTCOME, lines)

    def _content(self, reference: Mapping[str, Any] | None) -> str:
        if reference is None:
            return ""
        about = f"{reference['size']:,} bytes of {reference['media_type']}, sha256 {reference['sha256'][:12]}"
        if reference["size"] > _LARGEST_TEXT:
            return about
        try:
            return (self._store.blob(self._new.owner, reference["sha256"]) or b"").decode() or about
        except UnicodeDecodeError:
            return about

    def _of_request(self, before: JobRow, after: JobRow) -> Iterator[Difference]:
        if before.kind != after.kind:
            yield self._request_difference("kind", before.kind, after.kind)
        elif before.fingerprint != after.fingerprint:
            old, new = _request(self._old, before), _request(self._new, after)
            for part in changed_parts(before.fingerprint, after.fingerprint):
                if part in old and part in new:
                    yield self._request_difference(part, old[part], new[part])
                else:
                    yield _difference(part, REQUEST, [])


def _among(references: _References, names: Iterable[str]) -> dict[str, Mapping[str, Any]]:
    return {name: references[name] for name in names if name in references}


def _changed_names(before: _References, after: _References) -> list[str]:
    old, new = ({(name, each["sha256"]) for name, each in references.items()} for references in (before, after))
    return sorted({name for name, _ in old ^ new})


def _request(run: RunSnapshot, row: JobRow) -> dict[str, str]:
    """The parts of its request that are stored as text."""
    agent, question = AgentDetails.of(row), QuestionDetails.of(row).question
    texts = {
        "model": agent.model or run.definition.model.name or "(the run's model)",
        "system": agent.system or "",
        "reasoning": agent.reasoning or "",
    }
    if question is not None:
        texts["question"] = question
    if row.details.messages:
        texts["prompt"] = prompt_of(row) or ""
        texts["attachments"] = "\n".join(_attached(row.details.messages[prompt_place(row)]))
    return texts


def _attached(message: Mapping[str, Any]) -> list[str]:
    return [f"{each['name']} {each['sha256'][:12]}" for each in message.get("attachments", ())]


def _outcome(run: RunSnapshot, row: JobRow) -> dict[str, Any]:
    job, tree = run.view_of(row), FlowDetails.of(row).tree
    return {
        "status": job.status,
        "output": output_of(row),
        "error": job.error and own_error(job.error),
        "patch": tree and tree.diff,
        "limited": job.limited,
        "citations": "\n".join(f"{each.url} {each.title} {each.text}".rstrip() for each in job.citations),
    }


def _work(row: JobRow) -> dict[str, Any]:
    """What happened on its way to the answer, without the ids that differ each time."""
    calls, results, told = [], [], []
    for message in (row.details.messages or ())[prompt_place(row) + 1 :]:
        calls += [
            f"{each['function']['name']} {each['function']['arguments']}" for each in message.get("tool_calls", ())
        ]
        calls += [f"{each['name']} {each['arguments']}" for each in message.get("provider_calls", ())]
        if message["role"] == "tool":
            results += [_text(message["content"]), *_attached(message)]
        elif message["role"] == "user":
            told += [_text(message["content"]), *_attached(message)]
    return {
        "tool calls": "\n".join(calls),
        "tool results": "\n".join(results),
        "later messages": "\n".join(told),
        "cuts": "\n".join(row.details.cuts),
    }


def _differences(rank: int, before: dict[str, Any], after: dict[str, Any]) -> Iterator[Difference]:
    for part in before:
        if (old := _text(before[part])) != (new := _text(after[part])):
            yield _difference(part, rank, changed_lines(old, new))


def _difference(part: str, rank: int, lines: list[str]) -> Difference:
    return Difference(part, rank, lines, _key(part, [line for line in lines if not line.startswith(" ")]))


def _request_difference(part: str, before: str, after: str) -> Difference:
    """Requests are mostly filled in from templates, so the same words changed are the same change."""
    return Difference(part, REQUEST, changed_lines(before, after), _key(part, changed_words(before, after)))


def _key(part: str, change: object) -> str:
    return digest(json.dumps([part, change]))


def _text(value: Any) -> str:
    """A field a line, whatever order the model wrote them in."""
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, indent=1, sort_keys=True, ensure_ascii=False)
