"""One item of a map, as the jobs under it know it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Generic, Protocol, TypeVar

from subflows.core.counts import MapCount
from subflows.core.results import Result

J = TypeVar("J")
"""A job."""


class ItemSource(Protocol):
    """The map. `core/waiting/windows.py` describes each member."""

    path: str
    depth: int
    most_costly: int
    count: MapCount

    @property
    def is_full(self) -> bool: ...
    @property
    def unread(self) -> int: ...
    def widen(self, request_bytes: int, max_requests: int) -> None: ...
    def note(self, item: Item[Any]) -> None: ...
    def stop(self, limit: Exception) -> None: ...
    def retire(self, item: Item[Any]) -> None: ...


class Item(Generic[J]):
    """One item's subflow, and all that lies under it. The items of a map inside it are items of their own."""

    __slots__ = (
        "_releases", "_value", "has_sent", "jobs", "met_limit", "outer", "path", "result", "waits", "was_served",
        "window",
    )  # fmt: skip

    def __init__(self, window: ItemSource, outer: Item[J] | None, path: str, value: Any) -> None:
        self.window = window
        self.outer = outer
        self.path = path
        self.met_limit = False
        # These three take in the items under it.
        self.has_sent = False  # a request to a model
        self.was_served = False  # a model's answer, from the store
        self.waits = 0  # its open questions and timers, and its requests in batches
        self.result: Result[Any] | None = None
        self.jobs: list[J] = []  # until they leave memory
        self._value = value
        self._releases: list[Callable[[], object]] = []

    @property
    def outermost(self) -> Item[J]:
        return self if self.outer is None else self.outer.outermost

    def lineage(self) -> Iterator[Item[J]]:
        item: Item[J] | None = self
        while item is not None:
            yield item
            item = item.outer

    def widen_windows(self, request_bytes: int, max_requests: int) -> None:
        for item in self.lineage():
            item.window.widen(request_bytes, max_requests)

    def note_sent(self) -> None:
        if self.has_sent:
            return
        for item in self.lineage():
            item.has_sent = True
            item.window.note(item)

    def note_served(self) -> None:
        for item in self.lineage():
            item.was_served = True

    def count_waits(self, change: int) -> None:
        for item in self.lineage():
            item.waits += change
            item.window.note(item)

    def meet_limit(self, error: Exception) -> None:
        """A limit that the whole map shares has refused some of this item's work."""
        self.met_limit = True
        self.window.stop(error)

    def settle(self, result: Result[Any] | None) -> None:
        self.result = result

    def take(self) -> tuple[Any, Result[Any]]:
        """Its value and its result, which it then lets go of."""
        value, result = self._value, self.result
        assert result is not None
        self._value = self.result = None
        return value, result

    def drop_value(self) -> None:
        self._value = None

    def on_release(self, callback: Callable[[], object]) -> None:
        """Call back when what was kept for the item may go: as it settles, or with no store as it leaves memory."""
        self._releases.append(callback)

    def release(self) -> None:
        while self._releases:
            self._releases.pop()()
