"""A script's side of `ctx.wait(handles, "first")`.

The host remembers what remains of a race. So a loop sends each job's number once, and not once for each result.
"""

from __future__ import annotations

from itertools import count

from subflows_sandbox.child.script.link import link

_SMALLEST_KEPT = 16
_MOST_KEPT = 16

_numbers = count()
_kept: dict[int, Race] = {}
"""The races that may go on, by the id of their first handle."""


class Race:
    """`handles` are the same as the host has under `number`."""

    def __init__(self) -> None:
        self.number = next(_numbers)
        self.handles: list[object] = []
        self._by_path: dict[str, list[object]] = {}  # a handle may be given twice

    def add(self, handle: object, path: str) -> None:
        self.handles.append(handle)
        self._by_path.setdefault(path, []).append(handle)

    def remove(self, path: str) -> object:
        copies = self._by_path.pop(path)
        for handle in copies:
            self.handles.remove(handle)
        return copies[0]

    def close(self) -> None:
        link.note("end_race", self.number)


def take(given: list[object]) -> Race:
    """The race that these handles continue, perhaps with more at the end, or else a new one."""
    race = _kept.pop(id(given[0]), None)
    if race is None:
        return Race()
    start = given[: len(race.handles)] if len(given) > len(race.handles) else given
    if start == race.handles:
        return race
    race.close()
    return Race()


def put_back(race: Race) -> None:
    if len(race.handles) < _SMALLEST_KEPT or id(race.handles[0]) in _kept:
        race.close()
        return
    _kept[id(race.handles[0])] = race
    if len(_kept) > _MOST_KEPT:
        _kept.pop(next(iter(_kept))).close()
