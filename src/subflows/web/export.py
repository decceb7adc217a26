"""One run as a file that needs no server."""

from __future__ import annotations

import base64
import os
from collections import defaultdict
from pathlib import Path

from subflows.core.errors import UsageError
from subflows.store.reading.snapshots import RunSnapshot
from subflows.store.store import Store, is_part_of_a_store
from subflows.web import bills, logs, reports, rows, scores
from subflows.web.outline import outline
from subflows.web.page import assemble

ARTIFACT_BYTES = 10 * 2**20
"""Of all the artifacts in a file. The rest are only listed."""
_JOBS_AT_ONCE = 500


def save(store: Store, run: RunSnapshot, file: str) -> None:
    html, _ = assemble(reports.encode(_everything(store, run)))
    path = Path(os.path.expanduser(file))
    try:
        if is_part_of_a_store(path):
            raise UsageError(f"{file!r} is part of a store, and was left as it is. Name a file such as run.html.")
        _write_private(path, html.encode())
    except OSError as error:
        raise UsageError(f"{file!r} can't be written ({error.strerror}). Name a file such as run.html.") from None


def _write_private(path: Path, content: bytes) -> None:
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        if path.is_file():  # it may have been there with another mode; a pipe or a terminal keeps its own
            path.chmod(0o600)
        file.write(content)


def _everything(store: Store, run: RunSnapshot) -> reports.Json:
    details, run = reports.details(run), run.with_earlier_jobs()
    evaluation = scores.evaluation(run)
    return {
        "run": details,
        "costs": bills.every_level(run),
        "models": bills.models(run),
        "evaluation": evaluation,
        "wrong": [scores.wrong_cases(run, each["name"], limit=each["wrong"]) for each in evaluation["variants"]],
        "jobs": _jobs(run),
        "workflow": reports.workflow(run),
        "values": reports.value_texts(run),
        "logs": logs.whole(run),
        "contents": _contents(store, run),
    }


def _jobs(run: RunSnapshot) -> list[reports.Json]:
    retries = defaultdict(list)
    for event in run.find_events(["job.retrying"]):
        retries[event.path].append(event)
    lines, jobs = outline(run, maps=rows.maps_of(run)), []
    for start in range(0, len(lines), _JOBS_AT_ONCE):
        chunk = lines[start : start + _JOBS_AT_ONCE]
        found = run.jobs_at([line.position for line in chunk], conversations=True)
        for shown in rows.described(run, chunk):
            row = found.get(shown["index"])
            if row is None:
                jobs.append(shown | {"opens": False})
            else:
                jobs.append(
                    reports.in_full(run, row, retries[row.path]) | {key: shown[key] for key in ("name", "depth")}
                )
    return jobs


def _contents(store: Store, run: RunSnapshot) -> dict[str, str]:
    """The smallest artifacts that fit, in base64, by their sha256."""
    contents, room = {}, ARTIFACT_BYTES
    for reference in sorted(run.artifacts.values(), key=lambda reference: reference["size"]):
        sha256 = reference["sha256"]
        if sha256 not in contents and reference["size"] <= room:
            room -= reference["size"]
            contents[sha256] = base64.b64encode(reports.artifact(run, store, sha256)).decode()
    return contents
