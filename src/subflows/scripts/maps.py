"""The host's half of a script's `ctx.map`. The script reads the items, and has each named, fetched and started here."""

from __future__ import annotations

from typing import Any

from subflows.core import internal
from subflows.core.context import Context
from subflows.scripts import values
from subflows.scripts.bridge import Bridge
from subflows.scripts.messages import BadMessage

_MAP_BYTES = 2000
_RECORD_BYTES = 200  # its name and its event, which outlast it
_NAME_BYTES = 200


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
    ) -> None:
        self.window = internal.open_window(ctx, name, self._report, size=size, ordered=ordered, total=total)
        self.number = bridge.new_map_number()
        self._bridge = bridge
        self._line = line
        self._saved = saved
        self._named: dict[str, int] = {}  # those that have not started, with the bytes that each is counted as
        bridge.keep(_MAP_BYTES + _RECORD_BYTES + values.weight(name))

    def add(self, name: str) -> str:
        size = self._named[name] = _NAME_BYTES + values.weight(name)
        self._bridge.keep(size)
        return name

    async def fetch(self) -> None:
        await self.window.fetch(list(self._named))

    def start(self, name: str, input: Any) -> list[Any] | None:
        """What the child needs for the item's job, or `None` if a limit has stopped the map."""
        bridge = self._bridge
        if name not in self._named:
            raise BadMessage("there is no such item")
        bridge.give_back(self._named.pop(name))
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
        self._bridge.give_back(_MAP_BYTES + sum(self._named.values()))
        self._named.clear()

    def _report(self) -> None:
        ready = []
        while self.window.has_result:
            ready.append(self.window.take()[0])
        is_stopped = self.window.limit is not None
        if ready or is_stopped:
            self._bridge.send("items", self.number, ready, is_stopped)
