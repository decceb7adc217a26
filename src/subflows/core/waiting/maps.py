"""`ctx.map`: reading an iterable as a window has room, and giving back each item with its result."""

from __future__ import annotations

import contextlib
import contextvars
import inspect
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator, Sized
from typing import Any, Generic, Protocol, Self, TypeVar

from anyio.lowlevel import checkpoint, checkpoint_if_cancelled

from subflows.core.errors import UsageError
from subflows.core.jobs.functions import Workflow, arguments_for
from subflows.core.jobs.tree import Flow, calling_flow
from subflows.core.results import Result, Settled
from subflows.core.scheduling.pauses import Wakeup
from subflows.core.scheduling.tasks import StrayCancellation
from subflows.core.tables import frames
from subflows.core.tables.columns import fields_of, result_columns
from subflows.core.tables.keys import check_keys
from subflows.core.tables.reading import Table, key_function, read_items
from subflows.core.waiting.failures import MaxFailures
from subflows.core.waiting.windows import Window

ItemT = TypeVar("ItemT")
T = TypeVar("T")
ItemT_co = TypeVar("ItemT_co", covariant=True)
T_co = TypeVar("T_co", covariant=True)
FrameT_co = TypeVar("FrameT_co", covariant=True)

GROUP = 64
"""The most items that start in one turn of the event loop, and that one query of the store is made for."""
TURN_SECONDS = 0.005
"""How long a map holds the event loop before it lets other tasks run."""


class Frame(Protocol):
    """To a type checker, a table of pandas, polars or Arrow."""

    @property
    def columns(self) -> Any: ...
    @property
    def shape(self) -> Any: ...


class MapResults(Protocol[ItemT_co, T_co, FrameT_co]):
    """To a type checker, a `Map`."""

    def __aiter__(self) -> Self: ...
    async def __anext__(self) -> tuple[ItemT_co, Settled[T_co]]: ...
    async def aclose(self) -> None: ...
    async def to_frame(self) -> FrameT_co: ...


class Map(Generic[ItemT, T]):
    """Items start only while a task is in `__anext__`. It is not a generator, so `break` needs no clean-up.

    Whatever ends the reading early is raised only after the items before it have had their results.

    Args:
        site: The line that started the map.
    """

    def __init__(
        self,
        flow: Flow,
        name: str,
        workflow: Workflow,
        items: Iterable[ItemT] | AsyncIterable[ItemT],
        key: Callable[[ItemT], object] | str | None,
        window: int | None,
        ordered: bool,
        site: tuple[str, int] | None = None,
        max_failures: MaxFailures = "auto",
    ) -> None:
        arguments_for(workflow, ...)
        self._what = what = f"map {name!r}"
        items = read_items(what, items)
        self._table = items if isinstance(items, Table) else None
        self._key = None if key is None else key_function(what, key, items)
        if key is not None and self._table is not None:
            check_keys(what, key, self._table)
        source = _iterator_of(name, items)
        self._window = Window(flow, name, window, ordered, _length_of(items), self._wake, max_failures)
        self._run = flow.run
        self._workflow = workflow
        self._site = site
        self._source = source if isinstance(source, Iterator) else _Reader(self, flow, source)
        self._unstarted: deque[tuple[str, ItemT]] = deque()
        self._wakeups: list[Wakeup] = []
        self._has_read_all = False
        self._error: BaseException | None = None
        self._is_closed = False
        self._turn_ends = 0.0
        self._started_in_turn = 0
        self._has_begun = False
        self._on_read: Callable[[str, ItemT], object] | None = None
        self.callers = 0  # tasks in `__anext__`

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[ItemT, Result[T]]:
        window = self._window
        self._has_begun = True
        self.callers += 1
        try:
            self._run.activity.note_move()
            await checkpoint_if_cancelled()
            while not self._is_closed:
                if self._started_in_turn >= GROUP or self._run.tasks.now() > self._turn_ends:
                    await checkpoint()
                    self._begin_turn()
                await self._refill()
                if window.has_result:
                    return window.take()
                if self._unstarted or (self.wants_item and isinstance(self._source, Iterator)):
                    continue
                if not window.running and (self._has_read_all or window.limit is not None):
                    await self._end()
                else:
                    await self._wait()
        finally:
            self.callers -= 1
        raise StopAsyncIteration

    async def to_frame(self) -> Any:
        """Run every item, and give the rows in their order, with the columns of their results."""
        if self._has_begun or self._is_closed:
            raise UsageError(f"{self._what} has been read already. Use either `async for` or one to_frame().")
        self._has_begun = True
        if self._table is None:
            await self._run.tasks.in_thread(frames.load_pandas, self._what)
        results: dict[str, Any] = {}  # by the items' names, in their order
        rows: list[frames.Row] = []

        def note(name: str, item: ItemT) -> None:
            results[name] = None
            if self._table is None:
                rows.append(fields_of(item, "item"))  # now, since its workflow may change it

        def build() -> Any:
            table = frames.table_of(rows) if self._table is None else self._table
            return frames.extended(table, [result_columns(result, table.columns) for result in results.values()])

        self._on_read = note
        async for _, result in self:
            results[result.name] = result
        if not self._has_read_all or None in results.values():
            raise UsageError(f"{self._what} was closed or read elsewhere, so to_frame() lacks some of its rows.")
        return await self._run.tasks.in_thread(build)

    async def aclose(self) -> None:
        """Read and start no more. Items that have started finish."""
        self._is_closed = True
        self._wake()
        if isinstance(self._source, _Reader):
            await self._source.aclose()

    async def _end(self) -> None:
        error = self._error
        await self.aclose()
        self._window.check_limit()
        if error is not None:
            raise error

    # Reading

    @property
    def wants_item(self) -> bool:
        return not self._has_read_all and not self._is_closed and self._window.room > 0

    def add(self, item: ItemT) -> None:
        window = self._window
        name = window.name_item(item) if self._key is None else window.name_key(self._key(item))
        if self._on_read is not None:
            self._on_read(name, item)
        self._unstarted.append((name, item))
        self._wake()

    def end_reading(self, error: BaseException | None = None) -> None:
        if isinstance(error, StopIteration | StopAsyncIteration):  # from `key`; it would end the loop as if all is well
            cause, error = error, RuntimeError(f"the key of map {self._window.name!r} raised {type(error).__name__}")
            error.__cause__ = cause
        self._has_read_all = True
        self._error = error
        self._wake()

    def _read_group(self, source: Iterator[ItemT]) -> None:
        try:
            for item in source:
                self.add(item)
                is_turn_over = len(self._unstarted) >= GROUP or self._run.tasks.now() > self._turn_ends
                if is_turn_over or not self.wants_item:
                    return
        except Exception as error:
            self.end_reading(error)
        else:
            self.end_reading()

    # Starting

    async def _refill(self) -> None:
        window = self._window
        is_worth_a_query = window.room + len(self._unstarted) >= min(GROUP, window.size // 4)
        if self._run.replay is not None and window.has_result and not is_worth_a_query:
            return
        if self.wants_item and isinstance(self._source, Iterator):
            self._read_group(self._source)
        elif self.wants_item and isinstance(self._source, _Reader):
            self._source.ask()
        if self._unstarted:
            await self._start_group()

    async def _start_group(self) -> None:
        unstarted = self._unstarted
        names = [unstarted[index][0] for index in range(min(GROUP, len(unstarted)))]
        await self._window.fetch(names)
        for name in names:
            if self._is_closed or not unstarted or unstarted[0][0] != name:  # another task was here meanwhile
                continue
            _, item = unstarted.popleft()
            if (flow := self._window.start(name, self._workflow, item, item)) is not None:
                flow.note_site(self._site)
        self._started_in_turn += len(names)

    # Waiting

    async def _wait(self) -> None:
        """While the iterable is being read, it is the iterable that works or waits, and so decides about a pause."""
        is_reading = isinstance(self._source, _Reader) and self._source.is_reading
        wakeup = Wakeup(self._run.tasks)
        self._wakeups.append(wakeup)
        await wakeup.wait(None if is_reading else calling_flow(self._run))
        self._begin_turn()

    def _wake(self) -> None:
        while self._wakeups:
            self._wakeups.pop().set()

    def _begin_turn(self) -> None:
        self._turn_ends = self._run.tasks.now() + TURN_SECONDS
        self._started_in_turn = 0


class _Reader(Generic[ItemT]):
    """Reads an async iterable in a task of its own, so that results still arrive while the next item is slow to come.

    It is one task throughout, since a generator may hold a cancel scope. It ends with the workflow's function.
    """

    def __init__(self, map: Map[ItemT, Any], flow: Flow, source: AsyncIterator[ItemT]) -> None:
        self._map = map
        self._flow = flow
        self._tasks = tasks = flow.run.tasks
        self._source = source
        self._asked = tasks.signal()
        self._done = tasks.signal()
        self._scope = tasks.scope()
        self._has_task = False
        self._is_closed = False

    @property
    def is_reading(self) -> bool:
        return self._asked.is_set() and not self._done.is_set()

    def ask(self) -> None:
        """Read one item, and go on for as long as the map has room and a caller."""
        if not self._has_task:
            self._flow.add_closer(self.aclose)
            self._has_task = True
            self._tasks.spawn(self._run, contextvars.copy_context(), self._done.set)
        self._asked.set()

    async def aclose(self) -> None:
        if not self._has_task:
            return
        if self.is_reading and not self._is_closed:
            self._scope.cancel()
        self._is_closed = True
        self._asked.set()
        await self._tasks.outlast(self._done)
        self._flow.remove_closer(self.aclose)

    async def _run(self) -> None:
        error: BaseException | None = None
        try:
            with self._scope:
                await self._read()
        except self._tasks.cancelled:
            error = StrayCancellation()
        except KeyboardInterrupt as interrupt:
            self._flow.run.interrupted(interrupt)
        except GeneratorExit:
            raise
        except BaseException as raised:
            error = raised
        if self._is_closed:
            error = error or UsageError("can't read a map's items: its workflow has ended.")
        self._done.set()
        self._map.end_reading(error)

    async def _read(self) -> None:
        map, source = self._map, self._source
        turn_ends = self._tasks.now() + TURN_SECONDS
        try:
            async for item in source:
                map.add(item)
                if self._tasks.now() > turn_ends or not (map.callers and map.wants_item):
                    self._asked = self._tasks.signal()
                    if not self._is_closed:
                        await self._asked.wait()
                    turn_ends = self._tasks.now() + TURN_SECONDS
                if self._is_closed:
                    return
        finally:
            if inspect.isasyncgen(source):
                await source.aclose()


def _iterator_of(name: str, items: Iterable[ItemT] | AsyncIterable[ItemT]) -> Iterator[ItemT] | AsyncIterator[ItemT]:
    if isinstance(items, AsyncIterable):
        return aiter(items)
    if isinstance(items, Iterable) or hasattr(items, "__getitem__"):
        return iter(items)
    raise UsageError(f"map {name!r} needs a workflow and then an iterable of items; got {type(items).__name__}.")


def _length_of(items: object) -> int | None:
    if isinstance(items, Sized):
        with contextlib.suppress(TypeError, OverflowError):  # some have a `__len__` that may not know
            return len(items)
    return None
