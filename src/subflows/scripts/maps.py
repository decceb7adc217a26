"""The host's half of a script's `ctx.map`. The script reads the items, and has each named, fetched and started here."""

from __future__ import annotations

from typing import Any

from subflows.core import internal
from subflows.core.context import Context
from subflows.core.errors import SubflowsError, UsageError
from subflows.scripts import values
from subflows.scripts.bridge import Bridge
from subflows.scripts.calls import MAX_NAME
from subflows.scripts.messages import BadMessage
from subflows_sandbox.shared.channel import MAP_GROUP

_MAP_BYTES = 2000
_RECORD_BYTES = 200  # its name and its event, which outlast it
_NAME_BYTES = 200
_SHARE_OF_MEMORY = 4  # a window grows until it takes about this part of the script's


class ScriptMap:
    """Results are taken from the window as soon as it has them. It is the script that counts them against the size.

    Args:
        saved: A saved workflow and its name, or `None` for a function of the script's own.
    """

    def __init__(
        self,
        bridge: Bridge,
        ctx: Context,
        line: int | None,
        name: str,
        saved: tuple[internal.Workflow, str] | None,
        size: int | None,
        ordered: bool,
        total: int | None,
        max_failures: Any,
    ) -> None:
        self.window = internal.open_window(
            ctx, name, self._report, size=size, ordered=ordered, total=total, max_failures=values.argument(max_failures)
        )
        self.number = bridge.new_map_number()
        self._bridge = bridge
        self._line = line
        self._saved = saved
        self._named: list[str] = []  # those that have not started
        self._named_bytes = 0
        self._error: SubflowsError | None = None  # why the next item has no name
        self._told_size = self.window.allowed
        if (memory := bridge.limits.max_script_memory) is not None:
            self.window.max_bytes = min(self.window.max_bytes, memory // _SHARE_OF_MEMORY)
        bridge.keep(_MAP_BYTES + _RECORD_BYTES + values.weight(name))

    def name(self, labels: list[Any], *, are_keys: bool) -> None:
        """Name the next items, each by its key or its text, up to the first that is refused."""
        if self._named or len(labels) > MAP_GROUP:
            raise BadMessage("those are too many items")
        try:
            for label in labels:
                self._named.append(self._name_key(label) if are_keys else self.window.name_text(label))
        except SubflowsError as error:
            self._error = error
        self._named_bytes = sum(_NAME_BYTES + values.weight(name) for name in self._named)
        self._bridge.keep(self._named_bytes)

    def _name_key(self, key: Any) -> str:
        if len(str(key)) > MAX_NAME:
            raise UsageError(
                f"a map's key can have {MAX_NAME:,} characters. Leave key= out to use a digest of the item."
            )
        return self.window.name_key(values.argument(key))

    async def fetch(self) -> None:
        await self.window.fetch(self._named)

    def start(self, inputs: list[Any]) -> tuple[list[Any], SubflowsError | None]:
        """What the child needs for each job, up to an item that is refused or a limit that stops the map."""
        started = []
        try:
            for name, input in zip(self._take_names(), inputs, strict=False):
                if (job := self._start(name, input)) is not None:
                    started.append(job)
        except SubflowsError as error:
            return started, error
        return started, self._error

    def _take_names(self) -> list[str]:
        names, self._named = self._named, []
        self._bridge.give_back(self._named_bytes)
        self._named_bytes = 0
        return names

    def _start(self, name: str, input: Any) -> list[Any] | None:
        bridge = self._bridge
        bridge.suspend_requests()
        if self._saved is None:
            handle = internal.start_item(self.window, name, bridge.subflow(), None, bridge.next_number)
        else:
            bridge.check_nesting(input)
            typed = values.input_for(*self._saved, input)
            handle = internal.start_item(self.window, name, self._saved[0], typed, bridge.next_number, untrusted=True)
        if handle is None:
            return None
        return bridge.adopt(handle, self._line, item=handle, size=values.weight(input), own=self._saved is None)

    def close(self) -> None:
        self._bridge.give_back(_MAP_BYTES)
        self._take_names()

    def _report(self) -> None:
        ready = []
        while self.window.has_result:
            ready.append(self.window.take()[0])
        is_stopped = self.window.limit is not None
        if ready or is_stopped or self.window.allowed != self._told_size:
            self._told_size = self.window.allowed
            self._bridge.send("items", self.number, ready, is_stopped, self._told_size)
