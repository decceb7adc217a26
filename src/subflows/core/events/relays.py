"""Delivering events and notifications to the host's callbacks."""

from __future__ import annotations

import contextvars
import inspect
import itertools
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

import anyio

from subflows.core.scheduling.tasks import Signal, Tasks

T = TypeVar("T")

logger = logging.getLogger("subflows")

delivering: contextvars.ContextVar[object] = contextvars.ContextVar("subflows_relay", default=None)
"""The relay whose async callback the calling code is part of."""


class Relay(Generic[T]):
    """Calls one callback with each item, in order and one at a time.

    A sync callback is called on the spot. An async one is awaited in a task of its own while later items wait here,
    as references to what the run holds anyway, so no run ever waits for it.
    """

    def __init__(
        self,
        tasks: Tasks,
        name: str,
        callback: Callable[[Any], object],
        prepare: Callable[[T], Any],
        on_done: Callable[[T, bool], object] | None = None,
    ) -> None:
        """`on_done` is called once for each item, with whether the callback has had it and returned."""
        self.tasks = tasks
        self.name = name
        self.callback = callback
        self.prepare = prepare
        self.on_done = on_done
        self.current: T | None = None  # the item that the callback has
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
            self._finish(False)
            self.tasks.interrupt()
        if pending is None:
            self.busy = False
        else:
            self.idle = self.tasks.signal()
            self.tasks.spawn(lambda: self._follow(pending), self.context.copy(), self._set_idle)

    def discard(self, is_unwanted: Callable[[T], bool]) -> list[T]:
        """Take these out of those that wait."""
        unwanted = list(filter(is_unwanted, self.waiting))
        self.waiting = deque(itertools.filterfalse(is_unwanted, self.waiting))
        return unwanted

    def _deliver(self) -> Awaitable[object] | None:
        """Deliver until the callback has to be awaited."""
        while self.waiting:
            self.current = item = self.waiting.popleft()
            try:
                returned = self.callback(self.prepare(item))
            except (Exception, SystemExit, self.tasks.cancelled):
                logger.exception("%s raised", self.name)
                self._finish(False)
                continue
            if returned is not None and inspect.isawaitable(returned):
                return returned
            self._finish(True)
        return None

    async def _follow(self, pending: Awaitable[object] | None) -> None:
        delivering.set(self)
        with anyio.CancelScope() as self.scope:
            while pending is not None:
                try:
                    await pending
                    self._finish(True)
                except KeyboardInterrupt:
                    self.tasks.interrupt()
                except (Exception, SystemExit):
                    logger.exception("%s raised", self.name)
                except self.tasks.cancelled:
                    if self.scope.cancel_called:
                        raise
                self._finish(False)
                pending = self._deliver()
        self._set_idle()

    def _finish(self, was_delivered: bool) -> None:
        item, self.current = self.current, None
        if item is not None and self.on_done is not None:
            self.on_done(item, was_delivered)

    def _set_idle(self) -> None:
        self.busy = False
        self.scope = None
        self._finish(False)
        if self.idle is not None:
            self.idle.set()
            self.idle = None

    async def aclose(self, grace: float | None) -> None:
        """Give the callback `grace` seconds to catch up, then cancel it."""
        if self.idle is None:
            return
        tasks = self.tasks
        cancel_timer = None if grace is None else tasks.timer(grace, self._give_up)
        try:
            await tasks.outlast(self.idle)
        finally:
            if cancel_timer is not None:
                cancel_timer()

    def _give_up(self) -> None:
        if self.scope is not None:
            logger.warning("%s was still running when its session closed, and was cancelled", self.name)
            dropped, self.waiting = self.waiting, deque()
            for item in dropped:
                if self.on_done is not None:
                    self.on_done(item, False)
            self.scope.cancel()
