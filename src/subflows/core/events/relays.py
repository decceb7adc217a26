"""Delivering events and notifications to the host's callbacks."""

from __future__ import annotations

import contextvars
import inspect
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import anyio

if TYPE_CHECKING:
    from subflows.core.scheduling.tasks import Signal
    from subflows.core.sessions.state import SessionState

T = TypeVar("T")

logger = logging.getLogger("subflows")

delivering: contextvars.ContextVar[object] = contextvars.ContextVar("subflows_relay", default=None)
"""The session whose async callback the calling code is part of."""


class Relay(Generic[T]):
    """Calls one callback with each item, in order and one at a time.

    A sync callback is called on the spot. An async one is awaited in a task of its own while later items wait here,
    as references to what the run holds anyway, so no run ever waits for it.
    """

    def __init__(
        self,
        session: SessionState,
        name: str,
        callback: Callable[[Any], object],
        prepare: Callable[[T], Any],
        on_delivered: Callable[[T], object] | None = None,
    ) -> None:
        """`on_delivered` is called for each item whose callback has returned, and not raised."""
        self.session = session
        self.name = name
        self.callback = callback
        self.prepare = prepare
        self.on_delivered = on_delivered
        self.current: T | None = None  # the item whose callback is being awaited
        self.context = contextvars.copy_context()
        self.waiting: deque[T] = deque()
        self.busy = False
        self.scope: anyio.CancelScope | None = None
        self.idle: Signal | None = None

    def send(self, item: T) -> None:
        self.waiting.append(item)
        if self.busy:
            return
        self.busy = True
        try:
            pending = self.context.run(self._deliver)
        except KeyboardInterrupt:
            pending = None
            self.session.tasks.interrupt()
        if pending is None:
            self.busy = False
        else:
            self.idle = self.session.tasks.signal()
            self.session.tasks.spawn(lambda: self._follow(pending), self.context.copy(), self._set_idle)

    def _deliver(self) -> Awaitable[object] | None:
        """Deliver until the callback has to be awaited."""
        while self.waiting:
            item = self.waiting.popleft()
            try:
                returned = self.callback(self.prepare(item))
            except (Exception, SystemExit, self.session.tasks.cancelled):
                logger.exception("%s raised", self.name)
            else:
                if returned is not None and inspect.isawaitable(returned):
                    self.current = item
                    return returned
                if self.on_delivered is not None:
                    self.on_delivered(item)
        return None

    async def _follow(self, pending: Awaitable[object] | None) -> None:
        delivering.set(self.session)
        with anyio.CancelScope() as self.scope:
            while pending is not None:
                try:
                    await pending
                except KeyboardInterrupt:
                    self.session.tasks.interrupt()
                except (Exception, SystemExit):
                    logger.exception("%s raised", self.name)
                except self.session.tasks.cancelled:
                    if self.scope.cancel_called:
                        raise
                else:
                    if self.on_delivered is not None and self.current is not None:
                        self.on_delivered(self.current)
                self.current = None
                pending = self._deliver()
        self._set_idle()

    def _set_idle(self) -> None:
        self.busy = False
        self.scope = self.current = None
        if self.idle is not None:
            self.idle.set()
            self.idle = None

    async def aclose(self, grace: float | None) -> None:
        """Give the callback `grace` seconds to catch up, then cancel it."""
        if self.idle is None:
            return
        tasks = self.session.tasks
        cancel_timer = None if grace is None else tasks.timer(grace, self._give_up)
        try:
            await tasks.outlast(self.idle)
        finally:
            if cancel_timer is not None:
                cancel_timer()

    def _give_up(self) -> None:
        if self.scope is not None:
            logger.warning("%s was still running when its session closed, and was cancelled", self.name)
            self.waiting.clear()
            self.scope.cancel()
