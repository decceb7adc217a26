"""Children that are started before they are needed, so that a script does not wait for an interpreter."""

from __future__ import annotations

import contextlib
import subprocess
from collections.abc import Callable

from subflows.agents.internal import RootSession, SessionState
from subflows.scripts import processes

SCRIPT, SCHEMAS = "script.program", "schema_worker"

DELAY = 0.05
"""Seconds before a taken process is replaced. The start would slow the first jobs, and a session may end sooner."""


class WarmPool:
    """Keeps one warm process for each role that a root session has used.

    A warm process is an ordinary child that has not had its first message. It knows nothing of any run, and it gets its
    limits and its walls as any other does. It is handed out once, and never comes back.
    """

    def __init__(self) -> None:
        self.root: RootSession | None = None
        self._warm: dict[str, subprocess.Popen[bytes]] = {}
        self._missing: set[str] = set()
        self._cancel_timer: Callable[[], object] | None = None

    @classmethod
    def of(cls, root: RootSession) -> WarmPool:
        warm_pool = root.resource(cls)
        warm_pool.root = root
        return warm_pool

    def take(self, role: str) -> subprocess.Popen[bytes]:
        """The warm process, or else a new child."""
        self._missing.add(role)
        if (process := self._warm.pop(role, None)) is not None:
            if process.poll() is None:
                return process
            _discard(process)
        return processes.spawn(role)

    def replenish(self, *roles: str) -> None:
        """Soon, start a process for each of these roles, and for each that was taken."""
        self._missing.update(roles)
        if self._missing and self._cancel_timer is None and self.root is not None and not self.root.closed:
            self._cancel_timer = self.root.tasks.timer(DELAY, self._start)

    def _start(self) -> None:
        roles = self._missing - self._warm.keys()
        self._missing = set()
        self._cancel_timer = None
        if self.root is not None and not self.root.closed:
            for role in sorted(roles, reverse=True):
                with contextlib.suppress(OSError):  # the script that needs one will try again, and report it
                    self._warm[role] = processes.spawn(role)

    async def aclose(self) -> None:
        self.root = None
        if self._cancel_timer is not None:
            self._cancel_timer()
        while self._warm:
            _discard(self._warm.popitem()[1])


def keep_warm(session: SessionState | None) -> None:
    """Warm the pool for a session's first script. Does nothing unless the session is open. Any thread may call it."""

    def start() -> None:
        if session is not None and not session.closed:
            WarmPool.of(RootSession(session)).replenish(SCRIPT, SCHEMAS)

    if session is not None:
        session.tasks.on_loop(start)


def _discard(process: subprocess.Popen[bytes]) -> None:
    with process:  # closes its pipes and reaps it
        process.kill()
