"""The classes of asyncio by which tasks take turns and hand things over."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from heapq import heappop, heappush
from types import GenericAlias
from typing import Any

from subflows_sandbox.child.language.sealing import sealed
from subflows_sandbox.child.script.scheduler import CancelledError, Future, Waiters


@sealed
class Semaphore:
    def __init__(self, value: int = 1) -> None:
        if value < 0:
            raise ValueError("Semaphore initial value must be >= 0")
        self._value = value
        self._waiting: deque[Future] = deque()

    def locked(self) -> bool:
        return self._value <= 0

    async def acquire(self) -> bool:
        if self._value > 0:
            self._value -= 1
            return True
        self._waiting.append(turn := Future())
        try:
            await turn
        except CancelledError:
            if not turn.cancelled():  # its turn had come, so the next one has it
                self.release()
            raise
        return True

    def release(self) -> None:
        while self._waiting:
            if not (turn := self._waiting.popleft()).done():
                turn.set_result(None)
                return
        self._value += 1

    async def __aenter__(self) -> None:
        await self.acquire()

    async def __aexit__(self, *exception: object) -> None:
        self.release()


@sealed
class BoundedSemaphore(Semaphore):
    def __init__(self, value: int = 1) -> None:
        super().__init__(value)
        self._bound = value

    def release(self) -> None:
        if self._value >= self._bound:
            raise ValueError("BoundedSemaphore released too many times")
        super().release()


@sealed
class Lock(Semaphore):
    def __init__(self) -> None:
        super().__init__(1)

    def release(self) -> None:
        if not self.locked():
            raise RuntimeError("Lock is not acquired.")
        super().release()


@sealed
class Event:
    def __init__(self) -> None:
        self._set = False
        self._waiters = Waiters()

    def is_set(self) -> bool:
        return self._set

    def set(self) -> None:
        self._set = True
        self._waiters.wake()

    def clear(self) -> None:
        self._set = False

    async def wait(self) -> bool:
        if not self._set:
            await self._waiters.wait()
        return True


@sealed
class Condition:
    def __init__(self, lock: Lock | None = None) -> None:
        self._lock = lock or Lock()
        self._waiting: deque[Future] = deque()

    def locked(self) -> bool:
        return self._lock.locked()

    async def acquire(self) -> bool:
        return await self._lock.acquire()

    def release(self) -> None:
        self._lock.release()

    async def __aenter__(self) -> None:
        await self.acquire()

    async def __aexit__(self, *exception: object) -> None:
        self.release()

    async def wait(self) -> bool:
        self.release()
        self._waiting.append(turn := Future())
        try:
            await turn
        finally:
            cancelled = None
            while True:  # its caller will release the lock, even if it is cancelled
                try:
                    await self.acquire()
                    break
                except CancelledError as error:
                    cancelled = error
            if cancelled is not None:
                raise cancelled
        return True

    async def wait_for(self, predicate: Callable[[], Any]) -> Any:
        while not (result := predicate()):
            await self.wait()
        return result

    def notify(self, n: int = 1) -> None:
        if not self.locked():
            raise RuntimeError("cannot notify on un-acquired lock")
        while self._waiting and n > 0:
            if not (turn := self._waiting.popleft()).done():
                turn.set_result(None)
                n -= 1

    def notify_all(self) -> None:
        self.notify(len(self._waiting))


class QueueEmpty(Exception):
    pass


class QueueFull(Exception):
    pass


@sealed
class Queue:
    def __init__(self, maxsize: int = 0) -> None:
        self.maxsize = maxsize
        self._items: Any = self._empty()
        self._unfinished = 0
        self._changed = Waiters()

    def __class_getitem__(cls, item: Any) -> GenericAlias:
        return GenericAlias(cls, item)

    def _empty(self) -> Any:
        return deque()

    def _put(self, item: Any) -> None:
        self._items.append(item)

    def _get(self) -> Any:
        return self._items.popleft()

    def qsize(self) -> int:
        return len(self._items)

    def empty(self) -> bool:
        return not self._items

    def full(self) -> bool:
        return 0 < self.maxsize <= len(self._items)

    def put_nowait(self, item: Any) -> None:
        if self.full():
            raise QueueFull
        self._put(item)
        self._unfinished += 1
        self._changed.wake()

    def get_nowait(self) -> Any:
        if self.empty():
            raise QueueEmpty
        self._changed.wake()
        return self._get()

    async def put(self, item: Any) -> None:
        while self.full():
            await self._changed.wait()
        self.put_nowait(item)

    async def get(self) -> Any:
        while self.empty():
            await self._changed.wait()
        return self.get_nowait()

    def task_done(self) -> None:
        if not self._unfinished:
            raise ValueError("task_done() called too many times")
        self._unfinished -= 1
        self._changed.wake()

    async def join(self) -> None:
        while self._unfinished:
            await self._changed.wait()


@sealed
class LifoQueue(Queue):
    def _get(self) -> Any:
        return self._items.pop()


@sealed
class PriorityQueue(Queue):
    def _empty(self) -> Any:
        return []

    def _put(self, item: Any) -> None:
        heappush(self._items, item)

    def _get(self) -> Any:
        return heappop(self._items)
