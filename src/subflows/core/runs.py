"""A run: the tree of jobs under one call of a workflow, and the log of what they did."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from subflows.core.errors import RunCancelled
from subflows.core.flows import Flow, Workflow, name_of
from subflows.core.jobs import Job
from subflows.core.limits import Limits

if TYPE_CHECKING:
    from subflows.core.hosts import Host
    from subflows.core.tasks import Signal


class Run:
    def __init__(
        self, host: Host, workflow: Workflow, input: Any, limits: Limits, deps: Any, tool_call_id: str | None
    ) -> None:
        self.host = host
        self.tasks = host.tasks
        self.id = ""
        self.token = object()  # stands for the run in contexts, which may outlive it
        self.deps = deps
        self.tool_call_id = tool_call_id
        self.background = False
        self.unannounced = False
        self.listeners = 0
        self.jobs: dict[str, Job] = {}
        self.started: list[Job] = []
        self.agents: list[Job] = []
        self.settled = 0
        self.endings: Counter[str] = Counter()
        self.entries: list[Any] = []  # laid end to end: a tuple each would burden the garbage collector
        self.news: Signal | None = None  # exists while a reader waits
        self.done = self.tasks.signal()
        self.interrupt: KeyboardInterrupt | None = None
        self.root = Flow(self, None, name_of(workflow), workflow, input, limits)

    def add(self, job: Job) -> None:
        self.jobs[job.path] = job
        self.started.append(job)
        if job.kind == "agent":
            self.agents.append(job)
        self.emit("job.queued", job, job.created_at)

    def count_settled(self, job: Job) -> int:
        if job.parent is not None:
            self.endings[job.status] += 1
        self.settled += 1
        return self.settled

    def emit(self, type: str, job: Job, at: float | None = None, data: Mapping[str, Any] | None = None) -> None:
        if job.parent is None and type == "job.started":
            type, data = "run.started", {"name": job.name}
        entry = (type, job, at or time.time(), data)
        self.entries += entry
        if self.news is not None:
            self.news.set()
            self.news = None
        if self.host.on_event is not None:
            self.host.on_event.send(entry)

    def log(self, job: Job, message: str) -> None:
        if self.root.result is None:
            self.emit("log", job, None, {"message": message})

    def interrupted(self, interrupt: KeyboardInterrupt) -> None:
        """Ctrl-C landed in one of this run's tasks."""
        self.root.cancel("interrupted")
        if self.background:
            self.tasks.interrupt()
        else:
            self.interrupt = interrupt

    def end(self) -> None:
        self.deps = None
        self.done.set()
        self.host.retire(self)
        self.emit("run.ended", self.root, self.root.ended_at)
        self.host.announce(self)

    async def value(self) -> Any:
        """Wait in the foreground: return the workflow's value or raise. The run ends before the caller leaves."""
        try:
            await self.done.wait()
        except GeneratorExit:
            raise
        except BaseException:
            self.root.cancel()
            await self.tasks.outlast(self.done)
            raise
        result = self.root.result
        assert result is not None
        if self.interrupt is not None:
            raise self.interrupt
        if result.status == "cancelled":
            raise RunCancelled(f"{self.id} was cancelled")
        if result._cause is not None:
            result._cause.add_note(f"in subflows run {self.id}")
            raise result._cause
        return result.output
