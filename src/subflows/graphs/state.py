"""The state of a run, as each node sees it.

A node sees what was written by the runs of nodes that it waited for, directly or not, and never what a node beside it
happened to write first. So its request does not depend on timing, and a resumed run finds every stored result.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Stamp = tuple[int, int, str]
"""Orders writes the same way in every attempt: the longest way from the start, then the node's place and id."""

HIDDEN = "#"
"""Starts the keys that the engine keeps for itself. No key of a graph holds it."""


class Moment(NamedTuple):
    """One run of one node."""

    stamp: Stamp
    number: int
    past: int
    """A bit for the number of each moment that led to it, and for its own. Merging 10,000 bits takes no time."""

    def saw(self, number: int) -> bool:
        return bool(self.past >> number & 1)


FINISHED = ("completed", "failed", "skipped")


@dataclass(slots=True)
class Progress:
    """How far one node has got."""

    place: int
    names: Iterator[str]
    """The names of its next jobs."""
    moment: Moment
    """The moment of its latest run or skip."""
    status: str = "pending"  # running, looping, or one of FINISHED
    waiting: int = 0  # incoming edges whose source has not finished
    runs: int = 0
    recalled_by: list[str] = field(default_factory=list)  # the sources of loop edges that were taken to it
    lap: list[Moment] = field(default_factory=list)  # the moments of the nodes on the way round those loops


class State:
    def __init__(self, input: Any) -> None:
        self.start = Moment((0, 0, ""), 0, 1)
        self._count = 1
        self._writes: dict[str, list[tuple[Stamp, int, Any]]] = {}
        self.write(self.start, "input", input)

    def after(self, moments: Iterable[Moment], place: int, id: str) -> Moment:
        number, depth, past = self._count, 0, 1
        self._count += 1
        for moment in moments:
            depth, past = max(depth, moment.stamp[0]), past | moment.past
        return Moment((depth + 1, place, id), number, past | 1 << number)

    def end(self) -> Moment:
        return Moment((self._count, 0, ""), self._count, (1 << self._count) - 1)

    def write(self, moment: Moment, key: str, value: Any) -> None:
        bisect.insort(self._writes.setdefault(key, []), (moment.stamp, moment.number, value), key=_stamp)

    def read(self, moment: Moment, keys: Iterable[str] | None = None) -> dict[str, Any]:
        """Those of the keys that have a value at that moment. Without `keys`, the graph's, in the order of writing."""
        if keys is None:
            keys = [key for key in self._writes if key[:1] != HIDDEN]
        found = []
        for key in keys:
            if (write := self._latest(moment, self._writes.get(key, []))) is not None:
                found.append((write[0], key, write[2]))
        return {key: value for _, key, value in sorted(found, key=lambda each: each[:2])}

    def _latest(self, moment: Moment, writes: list[tuple[Stamp, int, Any]]) -> tuple[Stamp, int, Any] | None:
        own = bisect.bisect_right(writes, moment.stamp, key=_stamp) - 1
        if own >= 0 and writes[own][1] == moment.number:
            return writes[own]
        earlier = bisect.bisect_left(writes, (moment.stamp[0],), key=_stamp)
        return next((writes[at] for at in reversed(range(earlier)) if moment.saw(writes[at][1])), None)


def _stamp(write: tuple[Stamp, int, Any]) -> tuple[Any, ...]:
    return write[0]
