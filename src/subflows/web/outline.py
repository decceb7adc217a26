"""A run's jobs in the order of their tree, and the state that each is shown in."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from subflows.core.counts import MapCount
from subflows.core.kinds import KINDS
from subflows.store.reading.snapshots import RunSnapshot
from subflows.store.rows import ENDED, JobHeading

STATUSES = ("queued", "running", "waiting", *ENDED)
STATES = (*STATUSES, "answered", "interrupted")


class Line(NamedTuple):
    position: int
    """A map has a negative one: -1 for the first."""
    path: str
    kind: str
    status: str
    state: str
    depth: int
    parent: int | None

    @property
    def has_jobs(self) -> bool:
        return self.kind == "map" or KINDS[self.kind].has_jobs


def status_of(run: RunSnapshot, stored: str, *, only_waits: bool = False) -> str:
    """As in a record, except that a job which only waits for a person or a timer is not called running."""
    if stored in ENDED:
        return stored
    if run.status == "paused" or (only_waits and run.status not in ENDED):
        return "waiting"
    return stored if run.status == "running" else "cancelled"


def state_of(run: RunSnapshot, stored: str, *, only_waits: bool = False, path: str | None = None) -> str:
    """Finer than the status: a job that lost its process is `interrupted`, and a question may be `answered`."""
    status = status_of(run, stored, only_waits=only_waits)
    if status == "cancelled" and stored != status:
        return "interrupted"
    if status == "waiting" and only_waits and path is not None and path in run.untaken_answers:
        return "answered"
    return status


def outline(
    run: RunSnapshot, headings: Iterable[JobHeading] | None = None, maps: Sequence[MapCount] = ()
) -> list[Line]:
    """Each subflow or map is followed by its jobs, in start order. Of a path that comes twice, the later job counts."""
    latest = {heading.path: heading for heading in (run.headings() if headings is None else headings)}
    entries: list[tuple[int, str, str, str]] = list(latest.values())
    if maps:
        starts = {-number: each.first - 0.5 for number, each in enumerate(maps, 1)}
        entries += [(-number, each.path, "map", "") for number, each in enumerate(maps, 1)]
        entries.sort(key=lambda entry: starts.get(entry[0], entry[0]))
    parents: dict[str, Line] = {}
    children: dict[int | None, list[Line]] = {None: []}
    for position, path, kind, stored in entries:
        above = path.rpartition("/")[0]
        while above and above not in parents:  # names may hold slashes too
            above = above.rpartition("/")[0]
        flow = parents.get(above)
        depth, parent = (0, None) if flow is None else (flow.depth + 1, flow.position)
        status = state = ""
        if kind != "map":
            only_waits = KINDS[kind].only_waits
            status = status_of(run, stored, only_waits=only_waits)
            state = state_of(run, stored, only_waits=only_waits, path=path)
        line = Line(position, path, kind, status, state, depth, parent)
        children[parent].append(line)
        if line.has_jobs:
            parents[path], children[position] = line, []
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
