"""What a session asks of its backend."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from subflows.agents.overrides import GivenOverrides
from subflows.core.jobs.replay import Reuse
from subflows.core.limits import Limits
from subflows.core.sessions.state import SessionState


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
    overrides: GivenOverrides | None = None
    """With `None`, a resume keeps the stored ones."""


@dataclass(frozen=True, slots=True)
class Adopter:
    """Where `recover` puts each owner's runs."""

    session_for: Callable[[str | None], Awaitable[SessionState]]
    deps_for: Callable[[str | None], Awaitable[Any]]
    takes_every_owner: bool
