"""The items of one map that are under way: their names, their results, and the limits that stop them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from subflows.core.counts import ItemCount, MapCount
from subflows.core.errors import LimitError, UsageError
from subflows.core.fingerprints import digest, item_digest, short_digest
from subflows.core.jobs.functions import Workflow
from subflows.core.jobs.items import Item
from subflows.core.jobs.tree import Flow, Job
from subflows.core.limits import fixed_concurrency
from subflows.core.results import Result
from subflows.core.scheduling.pauses import Wakeup
from subflows.core.tables.keys import key_text, repeated_key
from subflows.core.values import explain
from subflows.core.waiting.eviction import Eviction
from subflows.core.waiting.failures import MaxFailures, tolerance_for
from subflows.core.waiting.handles import want

SMALLEST_DEFAULT_WINDOW = 128
"""A larger one saved no CPU time with a store, and held the loop longer when all its items ended at once."""
ITEMS_PER_SLOT = 4
SLOTS_IF_UNLIMITED = 256

BATCH_WINDOW_BYTES = 512 * 2**20
"""About how much memory a default window may take to fill a batch."""
_BYTES_OF_AN_ITEM = 20_000  # its flow and its agent, with their tasks
_COPIES_OF_A_REQUEST = 4  # the item, the prompt, the body, and the upload

_COUNTED_REPEATS = 8
"""An item that has come this often gets a counter. Rarer repeats are counted by trying names, and take no memory."""


class Window:
    """A map without its iterable. Whoever reads that calls `name_item`, `fetch` and `start` while there is `room`.

    An item takes room from its naming until `take` has given its result.

    Args:
        size: The most items at once. `None` is enough to keep the slots and the store busy.
        total: How many items there will be, if that is known.
        on_change: Called when an item has settled or there is more room, before the run can pause.
    """

    def __init__(
        self,
        flow: Flow,
        name: str,
        size: int | None,
        ordered: bool,
        total: int | None,
        on_change: Callable[[], object],
        max_failures: MaxFailures = None,
    ) -> None:
        if size is not None and (type(size) is not int or size < 1):
            raise UsageError(f"the window of map {name!r} must be a whole number above 0, or None; got {size!r}.")
        self._tolerance = tolerance_for(name, max_failures, total)
        self.flow = flow
        self.name = name
        self.path = flow.prefix + name
        self.depth = flow.quota.depth
        self._eviction = flow.run.local(Eviction, flow.run)
        self.size = size or _default_size(flow)
        self._is_default = size is None
        self.most_costly = max(SMALLEST_DEFAULT_WINDOW, size or fixed_concurrency(flow.limits) or 0)
        """How many items may have a process, or a worktree, at once."""
        self._requests = self._request_bytes = 0  # that it has been widened for
        self._wanted = 0
        self.max_bytes = BATCH_WINDOW_BYTES
        self.running = 0
        self._unstarted = total or 0
        self.limit: Exception | None = None
        """What has stopped it, if anything."""
        self._ordered = ordered
        self._on_change = on_change
        self._named: set[str] = set()  # and not yet started
        self._repeats: dict[str, int] = {}
        self._results: deque[Item[Job]] = deque()  # settled items; if ordered, every started one
        position = flow.run.job_table.count
        self.count = MapCount(self.path, ItemCount(total), flow.run.tasks.time(), position, position)
        self._announce(total)

    def _announce(self, total: int | None) -> None:
        flow = self.flow
        flow.check(self.name)
        flow.quota.check_depth()
        flow.run.job_table.taken.add(self.path)
        if flow.item is None:
            flow.run.job_table.counter.list_map(self.count)
        flow.run.emit("map.started", flow, None, {"name": self.path, "total": total})

    @property
    def room(self) -> int:
        if self.limit is not None:
            return 0
        return self.allowed - self._held - len(self._named)

    @property
    def allowed(self) -> int:
        """Its size, or less while `max_failures` holds items back."""
        return int(min(self.size, self._held + self._tolerance.room))

    @property
    def _held(self) -> int:
        return len(self._results) if self._ordered else len(self._results) + self.running

    @property
    def is_full(self) -> bool:
        return self.limit is None and self.running > 0 and self.room <= 0

    @property
    def unread(self) -> int:
        """How many more items it is known to have. A `break` shows only once its workflow's function has ended."""
        is_over = self.limit is not None or self.flow.function is None
        return 0 if is_over else max(self._unstarted, 0)

    def widen(self, request_bytes: int, max_requests: int) -> None:
        """A batch or an endpoint has room for so many. A default window grows to fill it, as far as memory allows."""
        if not self._is_default:
            return
        self._requests += 1
        self._wanted = max(self._wanted, max_requests)
        self._request_bytes += request_bytes
        each = _BYTES_OF_AN_ITEM + _COPIES_OF_A_REQUEST * self._request_bytes // self._requests
        before, self.size = self.size, max(_default_size(self.flow), min(self._wanted, self.max_bytes // each))
        if self.size > before:
            self._on_change()

    def name_item(self, item: object) -> str:
        """The name of an item that has no key."""
        try:
            first = f"{self.name}/{item_digest(item)}"
        except ValueError as error:
            raise UsageError(
                f"an item of map {self.name!r} can't be written as JSON ({explain(error)}), so it has no default key. "
                "Pass key=, a function that gives each item's own text or number."
            ) from None
        return self._name_nth(first)

    def name_text(self, text: str) -> str:
        """The same for an item in another process, which has written `[item]` as `digest_value` would."""
        return self._name_nth(f"{self.name}/{short_digest(digest(text))}")

    def _name_nth(self, first: str) -> str:
        name, count = first, self._repeats.get(first, 1)
        while self._is_used(name):
            count += 1
            name = f"{first}#{count}"
        if count >= _COUNTED_REPEATS:
            self._repeats[first] = count
        self._named.add(name)
        return name

    def name_key(self, key: object) -> str:
        """The name of the item that has this key."""
        what = f"map {self.name!r}"
        name = f"{self.name}/{key_text(what, key)}"
        if self._is_used(name):
            raise repeated_key(what, key)
        self._named.add(name)
        return name

    def _is_used(self, name: str) -> bool:
        return name in self._named or self.flow.run.has_path(self.flow.prefix + name)

    async def fetch(self, names: Sequence[str]) -> None:
        """Read what earlier runs have of these items, in one query. It must come before their `start`."""
        await self._eviction.wait_for_room()
        if (replay := self.flow.run.replay) is not None:
            await replay.fetch([self.flow.prefix + name for name in names])

    def start(self, name: str, workflow: Workflow, input: Any, value: Any, untrusted: bool = False) -> Flow | None:
        """Start a named item, unless a limit has stopped the map. `take` gives `value` back with its result."""
        self._named.discard(name)
        if self.limit is not None:
            return None
        flow = self.flow.make_subflow(name, workflow, input, None, untrusted)
        try:
            self.flow.check_room(flow)
        except LimitError as error:
            self.stop(error)
            return None
        item = Item(self, self.flow.item, flow.path, value)
        flow.join_item(item)
        self.running += 1
        self._unstarted -= 1
        if self._ordered:
            self._results.append(item)
        self._tolerance.start(item)
        flow.watch(self._settled)
        self.flow.admit(flow)
        want(flow.run, (flow,))
        return flow

    def note(self, item: Item[Job]) -> None:
        """The item has sent its first request, or has begun or ceased to wait."""
        before = self._tolerance.room
        self._tolerance.note(item)
        if self._tolerance.room > before:
            self._on_change()

    def stop(self, limit: Exception | None) -> None:
        self.limit = self.limit or limit

    def retire(self, item: Item[Job]) -> None:
        """The item has settled, and its last event is in the log."""
        self._eviction.add(item)

    def check_limit(self) -> None:
        """Raise if a limit has stopped the map. Call it once nothing is `running`, and `take` gives no more."""
        if self.limit is not None:
            raise LimitError(f"map {self.name!r} stopped before its end: {self.limit}") from self.limit
        if (limit := self._tolerance.finish()) is not None:
            raise LimitError(f"map {self.name!r} failed: {limit}") from limit

    def _settled(self, job: Job) -> None:
        item = job.item
        assert item is not None
        assert job.result is not None
        self.running -= 1
        self.stop(self._tolerance.settle(item, job.result))
        item.settle(job.result)
        if not self._ordered and not item.met_limit:
            self._results.append(item)
        if job.run.replay is not None:
            job.run.replay.forget(item.path)
        self._on_change()

    @property
    def has_result(self) -> bool:
        """An item that met a limit has none, so an ordered map gives none after it either."""
        if not self._results:
            return False
        first = self._results[0]
        return first.result is not None and not first.met_limit

    def take(self) -> tuple[Any, Result[Any]]:
        """The next item's value and result. Call it only if `has_result`."""
        return self._results.popleft().take()


class InlineWindow(Window):
    """A map that is all of its flow's work, and whose items are no subflows. A graph's are such.

    An item is a task of that flow, with jobs whose paths are the item's, or begin with that and a `#`.
    """

    def __init__(self, flow: Flow, size: int | None, total: int) -> None:
        self._wakeup = Wakeup(flow.run.tasks)
        super().__init__(flow, flow.name, size, False, total, lambda: self._wakeup.set())

    def _announce(self, total: int | None) -> None:
        """Its flow stands for it."""
        self.count.path, self.count.is_subflow = self.flow.path, True

    async def wait_for_room(self) -> int:
        """How many items may begin. It waits until they are enough to be worth a query of the store."""
        while self.size - self.running < min(max(self.size // 4, 1), self._unstarted):
            self._wakeup = Wakeup(self.flow.run.tasks)
            await self._wakeup.wait(self.flow)
        return min(self.size - self.running, self._unstarted)

    def begin(self, name: str) -> Item[Job]:
        self.running += 1
        self._unstarted -= 1
        return Item(self, self.flow.item, self.flow.prefix + name, None)

    def retire(self, item: Item[Job]) -> None:
        """One of its jobs has settled, and more may follow."""

    def finish(self, item: Item[Job]) -> None:
        """Its task has had the result of its last job."""
        self.running -= 1
        if item.jobs:
            self._eviction.add(item)
        if (replay := self.flow.run.replay) is not None:
            replay.forget(item.path)
        self._on_change()


def _default_size(flow: Flow) -> int:
    if flow.limits.max_concurrency == "auto":
        return SMALLEST_DEFAULT_WINDOW
    slots = flow.limits.max_concurrency or SLOTS_IF_UNLIMITED
    return max(SMALLEST_DEFAULT_WINDOW, ITEMS_PER_SLOT * slots)
