"""A run's log in memory. Writing to it is cheap, since most entries are never read. `core/events/` reads it."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, Generic, TypeVar

from subflows.core.scheduling.tasks import Signal, Tasks

J = TypeVar("J")
"""A job."""

DELTAS = ("text", "reasoning")
"""The types of entry that hold a model's words. They have no number, and no store keeps them as events."""
LOGS_KEPT = 10

_WIDTH = 4


class Stream(Generic[J]):
    """A reply as it arrives. It is one entry, however many pieces it has, and each reader takes what is new to it.

    So a reader that keeps up gets every piece, a slow one gets fewer and longer ones, and none loses any text.
    """

    __slots__ = ("closed_at", "job", "kind", "open", "pieces", "reset")

    def __init__(self, job: J, kind: str, reset: bool) -> None:
        self.job = job
        self.kind = kind
        self.reset = reset
        self.pieces: list[str] = []
        self.open = True
        self.closed_at = 0  # the number of the run's latest event by then

    def add(self, piece: str) -> None:
        self.pieces.append(piece)

    def close(self, last_number: int) -> None:
        self.open = False
        self.closed_at = last_number
        self.pieces = ["".join(self.pieces)]


Entry = tuple[str, J, float, Mapping[str, Any] | str | Stream[J] | None]
"""An event's type, job and time, and the data that the job doesn't hold."""


class EventLog(Generic[J]):
    """An entry's position counts from the start of this attempt, also once earlier ones have been trimmed."""

    __slots__ = ("_deltas", "_fields", "_news", "_tasks", "_trimmed_logs", "earlier", "trimmed", "trimmed_deltas")

    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self._fields: list[Any] = []  # entries laid end to end: a tuple each would burden the garbage collector
        self._deltas = 0
        self._news: Signal | None = None  # exists while a reader waits
        self._trimmed_logs: list[str] = []
        self.earlier = 0  # the numbers of this attempt's events come after this
        self.trimmed = 0
        self.trimmed_deltas = 0  # a store has all the others

    def __len__(self) -> int:
        """How many entries it has ever had."""
        return self.trimmed + len(self._fields) // _WIDTH

    @property
    def last_number(self) -> int:
        return self.earlier + len(self) - self._deltas

    def continue_after(self, number: int) -> None:
        self.earlier = number

    def add(self, entry: Entry[J]) -> None:
        self._fields += entry
        if self._news is not None:
            self.wake_readers()

    def add_delta(self, entry: Entry[J]) -> None:
        self._deltas += 1
        self.add(entry)

    def at(self, position: int) -> Entry[J]:
        start = (position - self.trimmed) * _WIDTH
        return tuple(self._fields[start : start + _WIDTH])

    def since(self, position: int) -> Iterator[Entry[J]]:
        fields = iter(self._fields[(position - self.trimmed) * _WIDTH :])
        return zip(fields, fields, fields, fields, strict=True)

    def last_logs(self) -> list[str]:
        """The latest messages of `ctx.log`, trimmed or not."""
        return list(deque([*self._trimmed_logs, *_logs_in(self._fields)], LOGS_KEPT))

    def trim(self, position: int) -> None:
        """Drop the entries before this one."""
        end = max(position - self.trimmed, 0) * _WIDTH
        dropped = self._fields[:end]
        del self._fields[:end]
        types = dropped[::_WIDTH]
        self.trimmed += len(types)
        self.trimmed_deltas += sum(map(types.count, DELTAS))
        if "log" in types:
            self._trimmed_logs = [*self._trimmed_logs, *_logs_in(dropped)][-LOGS_KEPT:]

    async def changed(self) -> None:
        if self._news is None:
            self._news = self._tasks.signal()
        await self._news.wait()

    def wake_readers(self) -> None:
        if self._news is not None:
            self._news.set()
            self._news = None


def _logs_in(fields: list[Any]) -> Iterator[str]:
    types, data = fields[::_WIDTH], fields[_WIDTH - 1 :: _WIDTH]
    return (each["message"] for type, each in zip(types, data, strict=True) if type == "log")
