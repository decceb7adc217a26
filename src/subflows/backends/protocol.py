"""The seam between a session and the place where its runs are run and kept."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from subflows.core.events.readers import Event
from subflows.core.jobs.replay import Replay, Reuse
from subflows.core.jobs.tree import Job
from subflows.core.limits import Limits
from subflows.core.records import WorkflowRecord
from subflows.core.scheduling.budgets import Budget, NamedLedger
from subflows.core.scheduling.tasks import Tasks
from subflows.core.sessions.state import SessionRun, SessionState
from subflows.core.usage import Usage

if TYPE_CHECKING:
    from subflows.store.async_store import AsyncStore


@dataclass(frozen=True, slots=True)
class RunRequest:
    """The arguments of `run`, `start` or `resume`."""

    workflow: Any
    input: Any = None
    limits: Limits | None = None
    deps: Any = None
    reuse: str | None = None
    rerun: tuple[str, ...] = ()
    tool_call_id: str | None = None
    detach: bool = False
    background: bool = True
    untrusted: bool = False
    """A model wrote the input."""
    origins: tuple[str, ...] = ()
    """The keys of the workflow's `Origin`."""
    recovers: int | None = None
    """For `recover`: the attempt in which the run was left."""
    reuse_kind: Reuse | None = None
    """With `"latest"`, `reuse` has become the id of the workflow's newest run, or `None`."""
    families: tuple[str, ...] = ()
    """For `"latest"`: the store's families that are of this workflow."""
    sees_store: bool = True
    """Else `"latest"` looks only among the session's own runs."""


@dataclass(frozen=True, slots=True)
class Adopter:
    """Where `recover` puts each owner's runs."""

    session_for: Callable[[str | None], Awaitable[SessionState]]
    deps_for: Callable[[str | None], Awaitable[Any]]
    takes_every_owner: bool


class Backend(Protocol):
    """One serves a root session and its children, so each method is told whose call it is.

    A run of another owner is unknown to a session, in every method.
    """

    @property
    def store(self) -> AsyncStore | None:
        """Known once it is open."""

    # Its life

    async def open(self, tasks: Tasks) -> None:
        """Called before any other method."""

    def admit(self, session: SessionState) -> None:
        """A session has opened. Raises if this backend can't keep its promises."""

    async def leave(self, session: SessionState) -> None:
        """A session is closing, with its children."""

    async def aclose(self) -> None:
        """Called after the root has left, or `open` has failed. It may be called twice."""

    # Starting

    def check(self, request: RunRequest) -> None:
        """Raises for an argument that this backend can't honour."""

    async def start(self, session: SessionState, request: RunRequest) -> SessionRun:
        """Returns before the run's first line. If the caller is cancelled instead, no run is left behind."""

    async def dry_replay(self, session: SessionState, request: RunRequest) -> Replay[Job]:
        """What a run with this `reuse` would be served."""

    async def value(self, run: SessionRun, request: RunRequest) -> Any:
        """Wait for a foreground run's value. The run ends before the caller leaves."""

    async def resume(self, session: SessionState, id: str, request: RunRequest) -> None: ...

    async def recover(self, session: SessionState, adopter: Adopter) -> list[str]: ...

    # Budgets

    def ledger_named(self, name: str) -> NamedLedger: ...

    async def spent(self, budget: Budget) -> Usage: ...

    # Following

    async def wait(self, session: SessionState, id: str, paused: bool) -> WorkflowRecord: ...

    async def inspect(self, session: SessionState, id: str) -> WorkflowRecord: ...

    async def runs(self, session: SessionState, status: str | None, limit: int | None) -> list[WorkflowRecord]: ...

    async def artifact(self, session: SessionState, id: str, name: str) -> bytes: ...

    def events(self, session: SessionState, id: str, after: int) -> AsyncIterator[Event]: ...

    # Steering

    async def answer(self, session: SessionState, id: str, name: str, value: Any, reason: str | None) -> None: ...

    async def send(self, session: SessionState, id: str, path: str, text: str, is_from_model: bool) -> list[str]: ...

    async def cancel(self, session: SessionState, id: str) -> None: ...

    async def cancel_all(self, session: SessionState) -> None: ...

    async def cancel_stored(self, session: SessionState, suppress_notification: bool) -> None:
        """Cancel all of the owner's runs that have not ended, wherever they are."""
