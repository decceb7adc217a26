"""Read-only views of runs and jobs. They are live: a field read later gives the later state."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from subflows.core.jobs import Job, JobKind, JobStatus
from subflows.core.results import ErrorKind, Status, Usage
from subflows.core.runs import Run

RunStatus = Literal["running"] | Status


class _Record:
    __slots__ = ("_job",)

    def __init__(self, job: Job) -> None:
        self._job = job

    @property
    def name(self) -> str:
        return self._job.name

    @property
    def error(self) -> str | None:
        return None if self._job.result is None else self._job.result.error

    @property
    def error_kind(self) -> ErrorKind | None:
        return None if self._job.result is None else self._job.result.error_kind

    @property
    def usage(self) -> Usage:
        return self._job.usage

    @property
    def started_at(self) -> float | None:
        """Seconds since the epoch, as are the other times."""
        return self._job.started_at

    @property
    def ended_at(self) -> float | None:
        return self._job.ended_at

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Record) and other._job is self._job

    def __hash__(self) -> int:
        return hash(self._job)


class JobRecord(_Record):
    """One job of a run, from `record.jobs` or `record.agents`."""

    __slots__ = ()

    @property
    def path(self) -> str:
        return self._job.path

    @property
    def kind(self) -> JobKind:
        return self._job.kind

    @property
    def id(self) -> str | None:
        """An agent's conversation, as `resume=` takes it."""
        return self._job.id

    @property
    def status(self) -> JobStatus:
        return self._job.status

    @property
    def output(self) -> str | None:
        """A completed job's output as text; compact JSON when it is structured."""
        return self._job.shown if self._job.status == "completed" else None

    @property
    def created_at(self) -> float:
        return self._job.created_at

    def __repr__(self) -> str:
        return f"<JobRecord {self.path!r} {self.status}>"


class JobRecords(Mapping[str, JobRecord]):
    """Jobs by path, or by index from 0. Iterates over paths in start order."""

    __slots__ = ("_jobs", "_run")

    def __init__(self, run: Run, jobs: list[Job]) -> None:
        self._run = run
        self._jobs = jobs

    def __getitem__(self, key: str | int) -> JobRecord:
        if isinstance(key, int):
            if not -len(self._jobs) <= key < len(self._jobs):
                raise _NoSuchIndex(key)
            return JobRecord(self._jobs[key])
        job = self._run.jobs[key]
        if self._jobs is self._run.agents and job.kind != "agent":
            raise KeyError(key)
        return JobRecord(job)

    def __iter__(self) -> Iterator[str]:
        return iter([job.path for job in self._jobs])

    def __len__(self) -> int:
        return len(self._jobs)


class _NoSuchIndex(KeyError, IndexError):
    pass


class WorkflowRecord(_Record):
    """One run, from `session.workflows` or `session.wait`."""

    __slots__ = ()

    @property
    def id(self) -> str:
        return self._job.run.id

    @property
    def status(self) -> RunStatus:
        return "running" if self._job.result is None else self._job.result.status

    @property
    def result(self) -> Any:
        """A copy of what the workflow returned, once the run has completed."""
        value = None if self._job.result is None else self._job.result.output
        try:
            return copy.deepcopy(value)
        except Exception:  # a lock, a connection: there is only the one
            return value

    @property
    def agents(self) -> JobRecords:
        return JobRecords(self._job.run, self._job.run.agents)

    @property
    def jobs(self) -> JobRecords:
        return JobRecords(self._job.run, self._job.run.started)

    def __repr__(self) -> str:
        return f"<WorkflowRecord {self.id!r} {self.status}>"


class WorkflowRecords(Mapping[str, WorkflowRecord]):
    """A session's live runs and its last ended ones, by id, in start order."""

    __slots__ = ("_runs",)

    def __init__(self, runs: Mapping[str, Run]) -> None:
        self._runs = runs

    def __getitem__(self, id: str) -> WorkflowRecord:
        return WorkflowRecord(self._runs[id].root)

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._runs))

    def __len__(self) -> int:
        return len(self._runs)
