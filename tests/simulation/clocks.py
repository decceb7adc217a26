"""Virtual time on asyncio and trio: a clock that jumps ahead whenever every task waits, and `Tasks` with no threads."""

import asyncio
import contextvars
import functools
import random
import selectors
from collections import deque
from concurrent.futures import Executor, Future

import anyio
import trio.testing

from subflows.core.scheduling.tasks import AsyncioTasks, TrioTasks


class JumpingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        if timeout is None:
            return super().select()
        ready = super().select(0)
        if not ready:
            self.now += timeout
        return ready


class FakeClockLoop(asyncio.SelectorEventLoop):
    """asyncio's counterpart of trio's autojumping clock."""

    def __init__(self):
        self.clock = JumpingSelector()
        super().__init__(self.clock)

    def time(self):
        return self.clock.now


def fake_clock_options(backend):
    if backend == "trio":
        return {"clock": trio.testing.MockClock(autojump_threshold=0)}
    return {"loop_factory": FakeClockLoop}


class VirtualThread(Executor):
    """Makes its calls on the event loop, in order. Each begins, and is heard of, when its machine says."""

    def __init__(self, machine, name):
        self._machine = machine
        self._name = name
        self._calls = deque()

    def submit(self, function, /, *args):
        future = Future()
        self._calls.append((future, functools.partial(function, *args)))
        if len(self._calls) == 1:
            self._machine.before_call(self._name, self._begin)
        return future

    def _begin(self):
        future, call = self._calls[0]
        try:
            report = functools.partial(future.set_result, self._machine.call(self._name, call))
        except Exception as error:
            report = functools.partial(future.set_exception, error)
        self._machine.after_call(functools.partial(self._end, report))

    def _end(self, report):
        self._calls.popleft()
        if self._calls:
            self._machine.before_call(self._name, self._begin)
        report()


class VirtualTasks:
    """The loop's own `Tasks`, but for the date, chance and threads, which are `machine`'s."""

    def __init__(self, machine):
        super().__init__()
        self.random = machine.random
        self.timers = set()  # that have neither fired nor been cancelled
        self._machine = machine

    def time(self):
        return self._machine.epoch + self.now()

    def worker(self, name):
        return VirtualThread(self._machine, name)

    def from_thread(self, callback):
        callback()  # a virtual thread reports from a callback of the loop already

    async def in_thread(self, function, *args, abandon_on_cancel=False, limiter=None):
        call = self.worker("pool").submit(contextvars.copy_context().run, function, *args)
        with anyio.CancelScope(shield=not abandon_on_cancel):
            return await self.result_of(call)

    def timer(self, seconds, callback):
        def fire():
            self.timers.discard(fire)
            callback()

        def cancel():
            self.timers.discard(fire)
            stop()

        self.timers.add(fire)
        stop = super().timer(seconds, fire)
        return cancel


class VirtualAsyncioTasks(VirtualTasks, AsyncioTasks):
    pass


class VirtualTrioTasks(VirtualTasks, TrioTasks):
    pass


VIRTUAL_TASKS = {"asyncio": VirtualAsyncioTasks, "trio": VirtualTrioTasks}


class PromptMachine:
    """For a test with a fake clock and a store: the store's calls take no time."""

    epoch = 1_800_000_000
    random = random.Random(0)

    def __init__(self, backend):
        self.tasks = VIRTUAL_TASKS[backend](self)

    def before_call(self, thread, begin):
        self.tasks.later(begin)

    def call(self, thread, function):
        return function()

    def after_call(self, report):
        report()
