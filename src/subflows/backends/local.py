"""Runs that are driven here and kept in memory. The other backends change what they must of this one."""

from __future__ import annotations

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from anyio.lowlevel import checkpoint_if_cancelled

from subflows.agents.registry import Registry
from subflows.core.errors import UsageError, unknown
from subflows.core.events import Event, EventReader
from subflows.core.limits import Limits
from subflows.core.records import WorkflowRecord
from subflows.core.replay import Replay
from subflows.core.runs import Run
from subflows.core.session_state import SessionState
from subflows.core.tasks import Tasks

if TYPE_CHECKING:
    from subflows.store.async_store import AsyncStore


@dataclass(frozen=True, slots=True)
class RunRequest:
    """The arguments of `run`, `start` or `resume`."""

    workflow: Any
    input: Any
    limits: Limits | None
    deps: Any
    reuse: str | None
    rerun: list[str]
    tool_call_id: str | None = None
    detach: bool = False


class LocalBackend:
    """One serves a root session and its children, so each method is told whose call it is."""

    keeper: AsyncStore | None = None

    def __init__(self, registry: Registry) -> None:
        self.registry = registry

    async def open(self, tasks: Tasks) -> None:
        """Before any other call."""

    def admit(self, session: SessionState) -> None:
        """A session has opened."""

    async def leave(self, session: SessionState) -> None:
        """A session is closing, with its children."""
        await session.aclose()

    async def aclose(self) -> None:
        """After the root has left, or `open` has failed. May be called twice."""

    def check(self, call: RunRequest) -> None:
        if call.detach:
            raise UsageError("detach hands a run to a cluster, and this session has none. Give Session(cluster=...).")

    async def run(self, session: SessionState, call: RunRequest) -> Any:
        return await (await self._launch(session, call, background=False)).value()

    async def start(self, session: SessionState, call: RunRequest) -> str:
        return (await self._launch(session, call, background=True)).id

    async def _launch(self, session: SessionState, call: RunRequest, background: bool) -> Run:
        await checkpoint_if_cancelled()
        run = session.prepare(call.workflow, call.input, call.limits, call.deps, call.tool_call_id)
        await self._enter(run, call)
        session.launch(run, background=background)
        return run

    async def _enter(self, run: Run, call: RunRequest) -> None:
        if call.reuse is not None:
            earlier = run.session.find(call.reuse)
            run.replay = Replay.of_run(earlier, call.rerun)
            run.artifacts, run.blobs = dict(earlier.artifacts), dict(earlier.blobs)

    async def resume(self, session: SessionState, id: str, call: RunRequest) -> None:
        raise UsageError("resume needs a store. Give Session(store=...) one, or start a new run with reuse=.")

    async def wait(self, session: SessionState, id: str, paused: bool) -> WorkflowRecord:
        run = session.find(id)
        while paused and not run.done.is_set():
            if run.status == "paused" and self.keeper is not None:
                await self.keeper.catch_up(run)
            if run.status == "paused":
                return WorkflowRecord(run)
            if not run.done.is_set():
                await run.changed()
        await run.done.wait()
        return WorkflowRecord(run)

    async def answer(self, session: SessionState, id: str, name: str, value: Any) -> None:
        from subflows.backends.answering import answer

        await answer(session, self.keeper, id, name, value)

    async def inspect(self, session: SessionState, id: str) -> WorkflowRecord:
        return WorkflowRecord(session.find(id))

    async def runs(self, session: SessionState, status: str | None, limit: int | None) -> list[WorkflowRecord]:
        return [WorkflowRecord(run) for run in reversed(session.runs.values()) if status in (None, run.status)][:limit]

    async def artifact(self, session: SessionState, id: str, name: str) -> bytes:
        run = session.find(id)
        if name not in run.artifacts:
            raise unknown("artifact", name, run.artifacts)
        return run.blobs[run.artifacts[name]["sha256"]]

    async def cancel(self, session: SessionState, id: str) -> None:
        await session.cancel([session.find(id)])

    async def cancel_all(self, session: SessionState) -> None:
        await session.cancel(list(session.live.values()))

    def events(self, session: SessionState, id: str) -> AsyncIterator[Event]:
        return EventReader(session.find(id))
