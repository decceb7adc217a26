"""One run as a file that needs no server."""

from __future__ import annotations

import base64
import os
from collections import defaultdict
from pathlib import Path

from subflows.core.errors import UsageError
from subflows.store.rows import RunRow
from subflows.store.sqlite import is_part_of_a_store
from subflows.store.tables import Tables
from subflows.web.outline import outline
from subflows.web.page import assemble
from subflows.web.reports import EVERY, Json, Reports, encode, in_full

ARTIFACT_BYTES = 10 * 2**20
"""Of all the artifacts in a file. The rest are only listed."""
_JOBS_AT_ONCE = 500


def save(tables: Tables, owner: str | None, row: RunRow, file: str) -> None:
    html, _ = assemble(encode(_snapshot(Reports(tables, owner), row)))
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


def _snapshot(reports: Reports, row: RunRow) -> Json:
    run, retries = reports.run(row), defaultdict(list)
    for event in reports.events(row, 0, ["job.retrying"], EVERY)["events"]:
        retries[event["path"]].append(event)
    lines, jobs = outline(reports.views, row), []
    for start in range(0, len(lines), _JOBS_AT_ONCE):
        depths = {line.position: line.depth for line in lines[start : start + _JOBS_AT_ONCE]}
        found = reports.views.jobs_at(row, list(depths), conversations=True)
        jobs += [
            in_full(row, found[at], retries[found[at].path]) | {"depth": depths[at]} for at in depths if at in found
        ]
    contents, room = {}, ARTIFACT_BYTES
    for reference in sorted(run["artifacts"], key=lambda reference: reference["size"]):
        if reference["sha256"] not in contents and (room := room - reference["size"]) >= 0:
            contents[reference["sha256"]] = base64.b64encode(reports.artifact(row, reference["sha256"])).decode()
    return {
        "run": run,
        "jobs": jobs,
        "workflow": reports.workflow(row),
        "values": reports.values(row),
        "logs": reports.events(row, 0, ["log"], EVERY)["events"],
        "contents": contents,
    }
