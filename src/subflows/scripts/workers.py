"""A child that answers requests in order, for work that is code in disguise, such as applying a schema."""

from __future__ import annotations

import copy
from collections import deque
from typing import Any

from subflows.core.errors import SubflowsError
from subflows.core.limits import Limits
from subflows.core.scheduling.tasks import Signal, Tasks
from subflows.scripts import messages
from subflows.scripts.children import Child
from subflows.scripts.warm_pool import WarmPool


class Refused(Exception):
    """The child's answer to one request was no. It can take others."""


class Worker:
    """Its limits cover all its requests together. Once one is passed, every request raises that error.

    The role answers each message with `["ok", text]` or `["refused", why]`.
    """

    def __init__(
        self, tasks: Tasks, role: str, subject: str, limits: Limits, warm_pool: WarmPool | None = None
    ) -> None:
        self._tasks = tasks
        self._waiting: deque[tuple[Signal, list[str]]] = deque()
        self._child = Child(tasks, role, subject, limits, self._answered, self._ended, warm_pool)

    async def ask(self, *request: Any) -> str:
        answer: list[str] = []
        if self._child.ending is None:
            answered = self._tasks.signal()
            self._waiting.append((answered, answer))
            self._child.send(*request)
            await answered.wait()
        if not answer:
            assert self._child.ending is not None
            raise copy.copy(self._child.ending)
        if answer[0] == "refused":
            raise Refused(answer[1])
        return answer[1]

    def close(self) -> None:
        self._child.close()

    def _answered(self, kind: str, arguments: list[Any]) -> None:
        if kind not in ("ok", "refused") or not self._waiting:
            raise messages.BadMessage("it answers no request")
        messages.check(kind, arguments, [str])
        answered, answer = self._waiting.popleft()
        answer += kind, arguments[0]
        answered.set()

    def _ended(self, reason: SubflowsError) -> None:
        while self._waiting:
            self._waiting.popleft()[0].set()
