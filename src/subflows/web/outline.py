"""A run's jobs in the order of their tree."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from subflows.store.rows import ENDED
from subflows.store.snapshots import RunSnapshot

STATUSES = ("queued", "running", "waiting", *ENDED)


class Line(NamedTuple):
    position: int
    path: str
    status: str
    depth: int
    parent: int | None


def status_of(run: RunSnapshot, kind: str, stored: str) -> str:
    """As in a record, except that a job which only waits for a person or a timer is not called running."""
    if stored in ENDED:
        return stored
    if run.status == "paused" or (kind in ("ask", "sleep") and run.status not in ENDED):
        return "waiting"
    return stored if run.status == "running" else "cancelled"


def outline(run: RunSnapshot) -> list[Line]:
    """Each subflow is followed by its jobs, in start order."""
    subflows: dict[str, Line] = {}
    children: dict[int | None, list[Line]] = {None: []}
    for position, path, kind, stored in run.headings():
        above = path.rpartition("/")[0]
        while above and above not in subflows:  # names may hold slashes too
            above = above.rpartition("/")[0]
        flow = subflows.get(above)
        depth, parent = (0, None) if flow is None else (flow.depth + 1, flow.position)
        line = Line(position, path, status_of(run, kind, stored), depth, parent)
        children[parent].append(line)
        if kind == "workflow":
            subflows[path], children[position] = line, []
    lines, pending = [], children[None][::-1]
    while pending:
        lines.append(line := pending.pop())
        if line.position in children:
            pending += reversed(children[line.position])
    return lines


def matching(lines: list[Line], wanted: Callable[[Line], bool]) -> list[Line]:
    """The wanted lines and the subflows above them."""
    kept: list[Line] = []
    needed: set[int | None] = set()
    for line in reversed(lines):
        if line.position in needed or wanted(line):
            kept.append(line)
            needed.add(line.parent)
    return kept[::-1]


def folding(lines: Iterable[Line], subflows: Collection[int]) -> list[Line]:
    """Without what lies under these subflows."""
    kept, shut = [], set(subflows)
    for line in lines:
        if line.parent in shut:
            shut.add(line.position)
        else:
            kept.append(line)
    return kept
