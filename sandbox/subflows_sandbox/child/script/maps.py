"""A script's `ctx.map`. The items stay in this process; the host names and starts their subflows, and orders results.

It behaves as the host's own map does, in `subflows/core/waiting/maps.py`.
"""

from __future__ import annotations

import json
import sys
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator, Mapping, Sized
from types import AsyncGeneratorType
from typing import Any, Self

from subflows_sandbox.child.language.attributes import read
from subflows_sandbox.child.language.sealing import sealed
from subflows_sandbox.child.script.errors import ERRORS, UsageError
from subflows_sandbox.child.script.jobs import Job, Subflow, Waiting, arguments_for, jobs
from subflows_sandbox.child.script.link import framed, link, plain
from subflows_sandbox.child.script.scheduler import Checkpoint, Future, Task, Waiters
from subflows_sandbox.child.script.values import Result
from subflows_sandbox.shared.channel import MAP_GROUP

_GROUP_BYTES = 2**20

_open: dict[int, Items] = {}
_abandoned: list[Items] = []
"""Maps that the script has let go of, as after `break`. A `__del__` can't close them: it may run in mid-message."""


@sealed
class Map:
    """All that a script gets of `Items`."""

    __slots__ = ("_items",)

    def __init__(self, items: Items) -> None:
        self._items = items

    def __del__(self) -> None:
        _abandoned.append(self._items)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[Any, Result | None]:
        return await self._items.next()

    async def aclose(self) -> None:
        await self._items.close()


class Items:
    """Items start only while a task is in `next`. An error in the reading is raised after the results before it."""

    def __init__(
        self, caller: int, name: str, workflow: Any, items: Any, key: Any, window: Any, ordered: bool, max_failures: Any
    ) -> None:
        saved = workflow if isinstance(workflow, str) else None
        if saved is None:
            arguments_for(workflow, ...)
        if key is not None and not callable(key) and not isinstance(key, str):
            raise UsageError(
                f'the key of map {name!r} must be a column\'s name, or a function such as `lambda row: row["id"]`.'
            )
        self._source = _iterator_of(name, items)
        options = (saved, plain(window), ordered, _length_of(items), plain(max_failures))
        self._number, self._size = link.call("open_map", caller, link.line(), plain(name), *options)
        self._caller = caller
        self._name = name
        self._workflow = workflow
        self._key: Callable[[Any], object] | str | None = key
        self._unstarted: deque[tuple[Any, Any, int]] = deque()  # each with what names it, and its bytes
        self._started: dict[int, tuple[Any, Job]] = {}  # by job number, until the result has been given
        self._ready: deque[int] = deque()  # the host names a job here just before it sends the job's result
        self._running = 0
        self._callers = 0
        self._has_read_all = False
        self._error: BaseException | None = None
        self._waiters = Waiters()
        self._reader: Task | None = None
        self._asked: Future | None = None  # exists while the reader rests
        _open[self._number] = self

    async def next(self) -> tuple[Any, Result | None]:
        self._callers += 1
        try:
            await Checkpoint()
            while self._number in _open:
                self._refill()
                if self._has_result:
                    item, job = self._started.pop(self._ready.popleft())
                    return item, job.result
                if self._unstarted or (self._wants_item and isinstance(self._source, Iterator)):
                    await Checkpoint()
                elif self._running or not self._has_read_all:
                    await self._wait()
                else:
                    await self.close(check_limit=True)
                    if self._error is not None:
                        raise self._error
        finally:
            self._callers -= 1
        raise StopAsyncIteration

    async def close(self, check_limit: bool = False) -> None:
        try:
            self.stop(check_limit)
        finally:
            if self._reader is not None and not self._reader.done():
                self._reader.add_done_callback((ended := Waiters()).wake)
                await ended.wait()

    def stop(self, check_limit: bool = False) -> None:
        """Read and start no more. Items that have started finish."""
        if _open.pop(self._number, None) is None:
            return
        self._started.clear()
        self._unstarted.clear()
        self._waiters.wake()
        if self._reader is not None:
            self._reader.cancel()
        link.call("close_map", self._number, check_limit)

    def hear(self, ready: list[int], is_stopped: bool, size: int) -> None:
        if size > self._size:
            self._waiters.wake()
        self._size = size
        self._ready += ready
        self._has_read_all |= is_stopped

    @property
    def _has_result(self) -> bool:
        return bool(self._ready) and self._started[self._ready[0]][1].result is not None

    async def _wait(self) -> None:
        """While the iterable is being read, it is the iterable that works or waits, and so decides about a pause."""
        if self._reader is not None and self._asked is None and not self._reader.done():
            await self._waiters.wait()
            return
        with Waiting():
            await self._waiters.wait()

    # Reading

    @property
    def _room(self) -> int:
        size: int = self._size
        return size - len(self._started) - len(self._unstarted)

    @property
    def _wants_item(self) -> bool:
        return not self._has_read_all and self._number in _open and self._room > 0

    def _refill(self) -> None:
        if self._has_result and self._room + len(self._unstarted) < min(MAP_GROUP, self._size // 4):
            return
        if self._wants_item and isinstance(self._source, Iterator):
            self._read_group(self._source)
        elif self._wants_item and self._asked is not None:
            asked, self._asked = self._asked, None
            asked.set_result(None)
        elif self._wants_item and self._reader is None:
            self._reader = Task(self._read_on(self._source))
        if self._unstarted:
            self._start_group()

    def _read_group(self, source: Iterator[Any]) -> None:
        try:
            for item in source:
                self._add(item)
                if len(self._unstarted) >= MAP_GROUP or not self._wants_item:
                    return
        except Exception as error:
            self._end_reading(error)
        else:
            self._end_reading()

    async def _read_on(self, source: Any) -> None:
        """A task of its own, so that results still arrive while the next item is slow to come."""
        try:
            try:
                async for item in source:
                    self._add(item)
                    if len(self._unstarted) >= MAP_GROUP or not (self._callers and self._wants_item):
                        self._asked = Future()
                        await self._asked
            finally:
                if type(source) is AsyncGeneratorType:
                    await source.aclose()
        except BaseException as error:
            self._end_reading(error)
        else:
            self._end_reading()

    def _add(self, item: Any) -> None:
        label = self._text_of(item) if self._key is None else plain(_key_text(self._key_of(item)))
        size = len(framed([label]))
        if isinstance(self._workflow, str):
            size = max(size, len(framed([item])))
        self._unstarted.append((item, label, size))
        self._waiters.wake()

    def _key_of(self, item: Any) -> object:
        key, what = self._key, f"map {self._name!r}"
        if callable(key):
            return key(item)
        if not isinstance(item, Mapping):
            raise UsageError(
                f"the key of {what} must be a function: an item of type {type(item).__name__} has no column {key!r}."
            )
        if key not in item:
            raise UsageError(f"unknown key column of {what}: {key!r}. Choose from {', '.join(map(repr, item))}.")
        return item[key]

    def _text_of(self, item: Any) -> str:
        try:
            return _canonical([item])
        except (ValueError, RecursionError) as error:
            raise UsageError(
                f"an item of map {self._name!r} can't be written as JSON ({error}), so it has no default key. "
                "Pass key=, a function that gives each item's own text or number."
            ) from None

    def _end_reading(self, error: BaseException | None = None) -> None:
        if isinstance(error, MemoryError):
            raise error
        if isinstance(error, StopIteration | StopAsyncIteration):  # from `key`; it would end the loop as if all is well
            error = RuntimeError(f"the key of map {self._name!r} raised {type(error).__name__}")
        self._has_read_all = True
        self._error = self._error or error
        self._waiters.wake()

    # Starting

    def _start_group(self) -> None:
        while _abandoned:
            _abandoned.pop().stop()
        jobs.report_dropped()
        link.holding = True
        try:
            while self._unstarted:
                self._start(*self._take_unstarted())
        except Exception as error:
            self._unstarted.clear()
            self._error = None  # this item came before whatever ended the reading
            self._end_reading(error)

    def _take_unstarted(self) -> tuple[list[Any], list[Any]]:
        """As many items as one message should carry, and their labels."""
        items: list[Any] = []
        labels, room = [], _GROUP_BYTES
        while self._unstarted and (not items or self._unstarted[0][2] <= room):
            item, label, size = self._unstarted.popleft()
            items.append(item)
            labels.append(label)
            room -= size
        return items, labels

    def _start(self, items: list[Any], labels: list[Any]) -> None:
        is_saved = isinstance(self._workflow, str)
        link.note("name_items", self._number, self._key is not None, labels)
        started, error = link.call("start_items", self._number, items if is_saved else [None] * len(items))
        for item, (number, _, held, result) in zip(items, started, strict=False):
            subflow = None if is_saved else Subflow(self._workflow, self._arguments_for(item), False)
            job = Job(number, self._caller, held, [])
            job.on_item_settled = self._settled
            self._started[number] = item, job
            self._running += 1
            jobs.add(job, subflow, result)
        if error is not None:
            raise ERRORS[error[0]](error[1])
        if len(started) < len(items):  # a limit has stopped the map
            self._has_read_all = True

    def _arguments_for(self, item: Any) -> tuple[Any, ...]:
        """That the workflow takes an item was checked as the map opened, so only `None` can be left out."""
        return arguments_for(self._workflow, None) if item is None else (item,)

    def _settled(self) -> None:
        self._running -= 1
        self._waiters.wake()


def hear(number: int, ready: list[int], is_stopped: bool, size: int) -> None:
    if number in _open:
        _open[number].hear(ready, is_stopped, size)


def _iterator_of(name: str, items: Iterable[Any] | AsyncIterable[Any]) -> Iterator[Any] | AsyncIterator[Any]:
    if isinstance(items, str | bytes | bytearray):
        raise UsageError(
            f"map {name!r} was given text, whose items would be its characters. Pass a list, such as text.splitlines()."
        )
    if isinstance(items, Mapping):
        raise UsageError(
            f"map {name!r} was given a mapping, whose items would be its keys alone. "
            "Pass its .items(), .values() or .keys()."
        )
    if isinstance(items, AsyncIterable):
        return aiter(items)
    if isinstance(items, Iterable) or hasattr(items, "__getitem__"):
        return iter(items)
    raise UsageError(f"map {name!r} needs a workflow and then an iterable of items; got {type(items).__name__}.")


def _key_text(key: object) -> object:
    """A date or a decimal can't be sent as it is."""
    datetime, decimal = map(sys.modules.get, ("datetime", "decimal"))
    if datetime and isinstance(key, datetime.date | datetime.time):
        return key.isoformat()
    if decimal and isinstance(key, decimal.Decimal) and not key.is_nan():
        return str(key)
    return key


def _length_of(items: object) -> int | None:
    try:
        return len(items) if isinstance(items, Sized) else None
    except (TypeError, OverflowError):
        return None


def _canonical(value: Any) -> str:
    """The text that the host would digest for this value, so that a script and a function give an item one key."""
    if value is None or isinstance(value, str | int | float):
        return json.dumps(value)
    if isinstance(value, Mapping):
        return "{" + ",".join(sorted(f"{_canonical(key)}:{_canonical(item)}" for key, item in value.items())) + "}"
    if isinstance(value, list | tuple | deque):
        return "[" + ",".join(map(_canonical, value)) + "]"
    if isinstance(value, set | frozenset):
        return "[" + ",".join(sorted(map(_canonical, value))) + "]"
    if isinstance(value, bytes | bytearray):
        return f"b{value.hex()}"
    return _canonical(_unpacked(value))


def _unpacked(value: Any) -> Any:
    """Only a script that has imported one of these modules can have a value of its kind."""
    dataclasses, datetime, enum = map(sys.modules.get, ("dataclasses", "datetime", "enum"))
    if dataclasses and dataclasses.is_dataclass(value):
        return {field.name: read(value, str.__str__(field.name)) for field in dataclasses.fields(value)}
    if datetime and isinstance(value, datetime.date | datetime.time):
        return value.isoformat().replace("+00:00", "Z")
    if enum and isinstance(value, enum.Enum):
        return value.value
    raise ValueError(f"it holds a {type(value).__name__}")
