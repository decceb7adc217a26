"""Who gets the next model request.

Gates form a tree: the root session, its child sessions, their runs, and subflows. A slot counts against every gate on
its way down, so each level can have a cap of its own. A gate is listed with its parent only while it may have a taker,
so a grant costs one step a level, however many runs are idle or full. Nothing is ever searched for and removed: a
cancelled job or an empty gate is dropped when its turn comes.
"""

from __future__ import annotations

import math
from collections import deque
from heapq import heappop, heappush
from typing import Protocol

from subflows.core.scheduling.tasks import Signal, Tasks


class Taker(Protocol):
    order: int

    @property
    def wants_slot(self) -> bool:
        """False once it has stopped waiting."""

    def granted(self) -> None:
        """It has a slot now, and must release it."""


class Slot:
    """One job's slot, which it gives back whenever it has to wait for something else."""

    __slots__ = ("_gate", "_granted", "_tasks", "is_held", "order")

    def __init__(self, tasks: Tasks, gate: FlowGate, order: int, is_held: bool = False) -> None:
        self._tasks = tasks
        self._gate = gate
        self._granted: Signal | None = None  # exists while it is wanted
        self.order = order
        self.is_held = is_held

    @property
    def wants_slot(self) -> bool:
        return self._granted is not None

    async def acquire(self) -> None:
        granted = self._granted = self._tasks.signal()
        self._gate.request(self)
        try:
            await granted.wait()
        finally:
            self._granted = None

    def granted(self) -> None:
        assert self._granted is not None
        self.is_held = True
        self._granted.set()

    def release(self) -> None:
        if self.is_held:
            self.is_held = False
            self._gate.refresh(freed=1)


class Gate:
    __slots__ = ("cap", "listed", "order", "parent", "used")

    def __init__(self, parent: Gate | None, cap: int | None, order: int = 0) -> None:
        self.parent = parent
        self.cap = math.inf if cap is None else cap
        self.order = order
        self.used = 0
        self.listed = False

    def add(self, gate: Gate) -> None:
        raise NotImplementedError

    def take(self) -> Taker | None:
        """Count one slot against this gate and those below it, and say whose it is."""
        raise NotImplementedError

    def refresh(self, freed: int = 0) -> None:
        """There may be a taker here now, or so many slots have been given back."""
        gate = self
        while (parent := gate.parent) is not None:
            gate.used -= freed
            if not gate.listed:
                gate.listed = True
                parent.add(gate)
            gate = parent
        gate.refresh(freed)  # the root's own


_NOBODY: deque[Taker] = deque(maxlen=0)


class FlowGate(Gate):
    """Serves the earliest-started work, a subflow as a whole."""

    __slots__ = ("fresh", "is_suspended", "waiting")

    def __init__(self, parent: Gate, cap: int | None, order: int) -> None:
        super().__init__(parent, cap, order)
        # New jobs arrive in order, so they need no heap, and a fan-out of any size costs the same for each.
        self.fresh: deque[Taker] = deque()
        self.waiting: list[tuple[int, Taker | FlowGate]] = []
        self.is_suspended = False

    def suspend(self) -> None:
        """Grant no slot until `resume`."""
        self.is_suspended = True

    def close(self) -> None:
        """Grant no slot ever again."""
        self.cap = 0

    def resume(self) -> None:
        if self.is_suspended:
            self.is_suspended = False
            self.refresh()

    def request(self, taker: Taker) -> None:
        if not self.fresh or self.fresh[-1].order < taker.order:
            self.fresh.append(taker)
        else:
            heappush(self.waiting, (taker.order, taker))
        self.refresh()

    def add(self, gate: Gate) -> None:
        assert isinstance(gate, FlowGate)
        heappush(self.waiting, (gate.order, gate))

    def take(self) -> Taker | None:
        path = [self]  # a loop, since subflows may be nested deeper than the stack allows
        while True:
            found = path[-1].next_in_turn()
            if isinstance(found, FlowGate):
                path.append(found)
            elif found is not None:
                for gate in path:
                    gate.used += 1
                return found
            elif len(path) == 1:
                return None
            else:
                path.pop().listed = False
                heappop(path[-1].waiting)

    def next_in_turn(self) -> Taker | FlowGate | None:
        """Whose turn it is. A taker leaves the queue, and a subflow's gate stays until it is found empty."""
        fresh, waiting = self.fresh, self.waiting
        while self.used < self.cap and not self.is_suspended:
            if fresh and (not waiting or fresh[0].order < waiting[0][0]):
                taker = fresh.popleft()
            elif not waiting:
                break
            elif isinstance(first := waiting[0][1], FlowGate):
                return first
            else:
                heappop(waiting)
                taker = first
            if taker.wants_slot:
                return taker
        return None

    def clear(self) -> None:
        self.fresh = _NOBODY  # even an empty deque takes 760 bytes, and a record keeps its flows
        self.waiting.clear()


class SessionGate(Gate):
    """Serves its runs and child sessions in turn."""

    __slots__ = ("served", "waiting")

    def __init__(self, parent: Gate | None, cap: int | None) -> None:
        super().__init__(parent, cap)
        self.waiting: deque[Gate] = deque()
        self.served = False

    def add(self, gate: Gate) -> None:
        self.waiting.append(gate)

    def take(self) -> Taker | None:
        while self.waiting and self.used < self.cap:
            if self.served:  # only now does it go to the back, behind all who arrived since
                self.served = False
                self.waiting.rotate(-1)
            taker = self.waiting[0].take()
            if taker is not None:
                self.served = True
                self.used += 1
                return taker
            self.waiting.popleft().listed = False
        return None


class RootGate(SessionGate):
    """Hands out slots a moment after they are asked for or freed, and in batches.

    In that moment a workflow that was woken by a result starts its next job, which then goes ahead of later work,
    and a job that is cancelled straight after it was started costs nothing.
    """

    __slots__ = ("due", "tasks")

    def __init__(self, tasks: Tasks, cap: int | None) -> None:
        super().__init__(None, cap)
        self.tasks = tasks
        self.due = False

    def refresh(self, freed: int = 0) -> None:
        self.used -= freed
        if not self.due:
            self.due = True
            self.tasks.later(self._dispatch)

    def _dispatch(self) -> None:
        self.due = False
        while (taker := self.take()) is not None:
            taker.granted()
