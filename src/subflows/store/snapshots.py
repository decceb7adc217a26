"""Stored runs in the shape that records show."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

from subflows.core.journal import JobRow
from subflows.core.records import Question, RunStatus
from subflows.core.results import Usage
from subflows.store.rows import ENDED, RunRow, id_of
from subflows.store.tables import Tables


@dataclass(frozen=True, slots=True, eq=False)
class StoredJob:
    name: str
    path: str
    kind: str
    status: str
    usage: Usage
    error: str | None
    error_kind: str | None
    created_at: float
    started_at: float | None
    ended_at: float | None
    id: str | None = None
    shown: str | None = None
    reused: bool = False
    reason: str | None = None


def stored_job(run: RunRow, row: JobRow) -> StoredJob:
    status, error, error_kind = row.status, row.error, row.error_kind
    waits = row.kind in ("ask", "sleep") and run.status not in ENDED
    if status not in ENDED and not waits and run.status not in ("running", "paused"):
        status, error, error_kind = "cancelled", f"its run was {run.status}", "cancelled"
    id = f"{id_of(run.number)}:{row.path}" if row.kind == "agent" and not row.is_runner else None
    return StoredJob(
        row.name, row.path, row.kind, status, row.usage, error, error_kind, row.created_at, row.started_at,
        row.ended_at, id, row.output, row.reused, row.reason,
    )  # fmt: skip


class StoredRun:
    """Reads each part when it is first asked for, so that listing runs costs nothing for their jobs."""

    def __init__(self, tables: Tables, row: RunRow) -> None:
        self.tables = tables
        self.row = row
        self.id = id_of(row.number)
        self.status = cast(RunStatus, row.status)
        data = row.data
        self.root = StoredJob(
            data["name"], data["name"], "workflow", row.status, Usage(*data["usage"]), data.get("error"),
            data.get("error_kind"), data["started_at"], data["started_at"], data.get("ended_at"),
        )  # fmt: skip

    def load(self, *parts: str) -> StoredRun:
        for part in parts or ("jobs", "result", "questions", "artifacts"):
            getattr(self, part)
        return self

    @cached_property
    def started(self) -> list[StoredJob]:
        return [stored_job(self.row, row) for row in self.tables.jobs(self.row)]

    @cached_property
    def jobs(self) -> dict[str, StoredJob]:
        return {job.path: job for job in self.started}

    @cached_property
    def agents(self) -> list[StoredJob]:
        return [job for job in self.started if job.kind == "agent"]

    @cached_property
    def result(self) -> Any:
        return self.tables.result(self.row.number) if self.status == "completed" else None

    @cached_property
    def questions(self) -> dict[str, Question]:
        rows = self.tables.questions(self.row)
        return {row.path: Question(row.path, row.question or "", row.schema) for row in rows}

    @cached_property
    def artifacts(self) -> dict[str, dict[str, Any]]:
        return self.tables.artifacts(self.row.number)
