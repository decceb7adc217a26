"""Children that are started before they are needed, so that a script does not wait for an interpreter."""

from __future__ import annotations

import contextlib
import subprocess
from collections.abc import Callable

from subflows.agents.factory import factory_of
from subflows.core.session_state import SessionState
from subflows.scripts import processes

SCRIPT, SCHEMAS = "script.program", "schema_worker"

DELAY = 0.05
"""Seconds before a spare is replaced. Its start would slow the first jobs, and a session may end sooner."""


class WarmPool:
    """A root session's: one child of each role that it has used.

    A spare is an ordinary child that has not had its first message. It knows nothing of any run, and it gets its
    limits and its walls as any other does. It is handed out once, and never comes back.
    """

    def __init__(self) -> None:
        self._root: SessionState | None = None
        self._waiting: dict[str, subprocess.Popen[bytes]] = {}
        self._missing: set[str] = set()
        self._call_off: Callable[[], object] | None = None

    @classmethod
    def of(cls, session: SessionState) -> WarmPool:
        while session.parent is not None:
            session = session.parent
        warm_pool = factory_of(session).client.resources.get(cls)
        warm_pool._root = session
        return warm_pool

    def take(self, role: str) -> subprocess.Popen[bytes]:
        """The spare, or else a new child."""
        self._missing.add(role)
        if (process := self._waiting.pop(role, None)) is not None:
            if process.poll() is None:
                return process
            _discard(process)
        return processes.spawn(role)

    def replenish(self, *roles: str) -> None:
        """Soon, start a spare for each of these roles, and for each that was taken."""
        self._missing.update(roles)
        if self._missing and self._call_off is None and self._root is not None and not self._root.closed:
            self._call_off = self._root.tasks.timer(DELAY, self._start)

    def _start(self) -> None:
        roles, self._missing, self._call_off = self._missing - self._waiting.keys(), set(), None
        if self._root is not None and not self._root.closed:
            for role in sorted(roles, reverse=True):
                with contextlib.suppress(OSError):  # the script that needs one will try again, and report it
                    self._waiting[role] = processes.spawn(role)

    async def aclose(self) -> None:
        self._root = None
        if self._call_off is not None:
            self._call_off()
        while self._waiting:
            _discard(self._waiting.popitem()[1])


def keep_warm(session: SessionState | None) -> None:
    """Have spares ready for a session's first script. Does nothing unless the session is open. Any thread may call."""

    def start() -> None:
        if session is not None and not session.closed:
            WarmPool.of(session).replenish(SCRIPT, SCHEMAS)

    if session is not None:
        session.tasks.on_loop(start)


def _discard(process: subprocess.Popen[bytes]) -> None:
    with process:  # closes its pipes and reaps it
        process.kill()
