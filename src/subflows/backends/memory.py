"""Runs that are driven here and kept in memory. The other backends change what they must of this one."""

from __future__ import annotations

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from anyio.lowlevel import checkpoint_if_cancelled

from subflows.agents.roster import Roster
from subflows.core.errors import UsageError, unknown
from subflows.core.events import Event, EventReader
from subflows.core.hosts import Host
from subflows.core.limits import Limits
from subflows.core.records import WorkflowRecord
from subflows.core.replay import Replay
from subflows.core.runs import Run

if TYPE_CHECKING:
    from subflows.store.keeper import Keeper


@dataclass(frozen=True, slots=True)
class Call:
    """The arguments of `run`, `start` or `resume`."""

    workflow: Any
    input: Any
    limits: Limits | None
    deps: Any
    reuse: str | None
    rerun: list[str]
    tool_call_id: str | None = None
    detach: bool = False


class Memory:
    """One serves a root session and its children, so each method is told whose call it is."""

    keeper: Keeper | None = None

    def __init__(self, roster: Roster) -> None:
        self.roster = roster

    async def open(self, host: Host) -> None:
        """Before any other call."""

    def admit(self, host: Host) -> None:
        """A session has opened."""

    async def leave(self, host: Host) -> None:
        """A session is closing, with its children."""
        await host.aclose()

    async def aclose(self) -> None:
        """After the root has left, or `open` has failed. May be called twice."""

    def check(self, call: Call) -> None:
        if call.detach:
            raise UsageError("detach hands a run to a cluster, and this session has none. Give Session(cluster=...).")

    async def run(self, host: Host, call: Call) -> Any:
        return await (await self._launch(host, call, background=False)).value()

    async def start(self, host: Host, call: Call) -> str:
        return (await self._launch(host, call, background=True)).id

    async def _launch(self, host: Host, call: Call, background: bool) -> Run:
        await checkpoint_if_cancelled()
        run = host.prepare(call.workflow, call.input, call.limits, call.deps, call.tool_call_id)
        await self._enter(run, call)
        host.launch(run, background=background)
        return run

    async def _enter(self, run: Run, call: Call) -> None:
        if call.reuse is not None:
            earlier = run.host.find(call.reuse)
            run.replay = Replay.of_run(earlier, call.rerun)
            run.artifacts, run.blobs = dict(earlier.artifacts), dict(earlier.blobs)

    async def resume(self, host: Host, id: str, call: Call) -> None:
        raise UsageError("resume needs a store. Give Session(store=...) one, or start a new run with reuse=.")

    async def wait(self, host: Host, id: str, paused: bool) -> WorkflowRecord:
        run = host.find(id)
        while paused and not run.done.is_set():
            if run.status == "paused" and self.keeper is not None:
                await self.keeper.catch_up(run)
            if run.status == "paused":
                return WorkflowRecord(run)
            if not run.done.is_set():
                await run.changed()
        await run.done.wait()
        return WorkflowRecord(run)

    async def answer(self, host: Host, id: str, name: str, value: Any) -> None:
        from subflows.answering import answer

        await answer(host, self.keeper, id, name, value)

    async def inspect(self, host: Host, id: str) -> WorkflowRecord:
        return WorkflowRecord(host.find(id))

    async def runs(self, host: Host, status: str | None, limit: int | None) -> list[WorkflowRecord]:
        return [WorkflowRecord(run) for run in reversed(host.runs.values()) if status in (None, run.status)][:limit]

    async def artifact(self, host: Host, id: str, name: str) -> bytes:
        run = host.find(id)
        if name not in run.artifacts:
            raise unknown("artifact", name, run.artifacts)
        return run.blobs[run.artifacts[name]["sha256"]]

    async def cancel(self, host: Host, id: str) -> None:
        await host.cancel([host.find(id)])

    async def cancel_all(self, host: Host) -> None:
        await host.cancel(list(host.live.values()))

    def events(self, host: Host, id: str) -> AsyncIterator[Event]:
        return EventReader(host.find(id))
