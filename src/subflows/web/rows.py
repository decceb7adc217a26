"""The rows of the page's timeline. A small run is one tree. A large one shows each map as one row, and pages."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence

from subflows.core.counts import ItemCount, MapCount
from subflows.core.usage import usage_json
from subflows.store.reading.snapshots import LOADED_JOBS, ORIGINS, RunSnapshot, caseless
from subflows.store.rows import ENDED
from subflows.web.outline import Line, folding, matching, outline, state_of
from subflows.web.reports import Json, NotFound, brief

OPEN_ITEMS = 50
"""A map with more starts folded."""
PAGE = 200


@dataclasses.dataclass(frozen=True, slots=True)
class Query:
    offset: int = 0
    limit: int = 100
    state: str | None = None
    """One of `STATES`, or of `ORIGINS`."""
    path: str = ""
    toggled: Collection[int] = ()
    """The subflows and maps that are not folded or unfolded as they are at first."""
    map: str | None = None
    start: int = 0
    """The position at which a page begins."""
    status: str | None = None
    """One of `STATUSES`."""
    only_jobs: bool = False
    """The tree has every job however large the run is, and no row for a map."""

    @property
    def is_filtered(self) -> bool:
        return bool(self.state or self.status or self.path)


def maps_of(run: RunSnapshot) -> list[MapCount]:
    return [] if run.has_earlier_jobs else run.summary.overview.maps


def top_lines(run: RunSnapshot) -> list[Line] | None:
    """The tree, with what lies in a large run's maps left out. `None` if even that is too much."""
    if not run.is_large:
        return outline(run, maps=maps_of(run))
    spans = run.summary.overview.spans
    if spans is None or sum(end - first for first, end in spans) > LOADED_JOBS:
        return None
    return outline(run, [heading for span in spans for heading in run.headings(*span)], maps_of(run))


def rows(run: RunSnapshot, query: Query) -> Json:
    is_paged = run.is_large and not query.only_jobs
    if not (query.is_filtered or is_paged or run.has_earlier_jobs or run.has_subflows()):
        total = run.next_position()  # nothing is nested, so only the rows in view are read
        found = run.jobs_at(range(total)[query.offset : query.offset + query.limit]).values()
        shown = [brief(run, row) | {"depth": 0, "folded": False} for row in found]
        return {"total": total, "offset": query.offset, "jobs": shown, "paged": False, "next": None}
    if query.map is not None or (is_paged and query.is_filtered):
        return _page(run, query)
    lines = outline(run) if query.only_jobs else top_lines(run)
    if lines is None:
        return _page(run, query)
    folded = set(query.toggled)
    if query.is_filtered:
        lines = _filtered(run, lines, query)
    else:
        folded ^= {-number for number, each in enumerate(maps_of(run), 1) if each.items.started > OPEN_ITEMS}
    lines = folding(lines, folded)
    shown = described(run, lines[query.offset : query.offset + query.limit])
    for row in shown:
        row["folded"] = row["index"] in folded or (row["kind"] == "map" and run.is_large)
    return {"total": len(lines), "offset": query.offset, "jobs": shown, "paged": False, "next": None}


def _filtered(run: RunSnapshot, lines: list[Line], query: Query) -> list[Line]:
    part, served = caseless(query.path), None
    if query.state in ORIGINS:
        served = set(run.find_positions(0, None, origin=query.state))

    def is_wanted(line: Line) -> bool:
        fits_state = query.state in (None, line.state) if served is None else line.position in served
        return fits_state and query.status in (None, line.status) and part in caseless(line.path)

    return matching(lines, is_wanted)


def _page(run: RunSnapshot, query: Query) -> Json:
    """Jobs in start order, under their whole paths."""
    start, end, prefix = query.start, None, ""
    if query.map is not None:
        found = next((each for each in maps_of(run) if each.path == query.map), None)
        if found is None:
            raise NotFound(f"{run.id} has no map {query.map!r}.")
        start, end, prefix = max(start, found.first), found.end, f"{found.path}/"
    origin = query.state if query.state in ORIGINS else None
    statuses: Sequence[str] = ()
    if query.state is not None and origin is None:
        statuses = [query.state] if query.state in ENDED else ["queued", "running"]
    positions = run.find_positions(start, end, statuses, origin, prefix, query.path, PAGE + 1)
    jobs = [brief(run, row) for row in run.jobs_at(positions[:PAGE]).values()]
    jobs = [job for job in jobs if not statuses or job["state"] == query.state]
    for job in jobs:
        job.update(name=job["path"].removeprefix(prefix), depth=0, folded=None)
    following = positions[PAGE] if len(positions) > PAGE else None
    return {"total": len(jobs), "offset": 0, "jobs": jobs, "paged": True, "next": following}


def described(run: RunSnapshot, lines: Sequence[Line]) -> list[Json]:
    found, maps = run.jobs_at([line.position for line in lines]), maps_of(run)
    shown = []
    for line in lines:
        if line.kind == "map":
            shown.append(map_row(run, maps[-line.position - 1], line.position) | {"depth": line.depth})
        elif line.position in found:
            row = brief(run, found[line.position]) | {"depth": line.depth}
            if line.parent is not None and line.parent < 0:
                row["name"] = line.path.removeprefix(f"{maps[-line.parent - 1].path}/")
            shown.append(row)
    return shown


def map_state(run: RunSnapshot, items: ItemCount) -> str:
    has_unread = items.total is not None and items.started < items.total
    if items.ended < items.started or (has_unread and run.status not in ENDED):
        return state_of(run, "running")
    if items.failed:
        return "failed"
    return "cancelled" if items.cancelled else "completed"


def map_row(run: RunSnapshot, counted: MapCount, index: int) -> Json:
    state = map_state(run, counted.items)
    return {
        "index": index,
        "name": counted.path.rpartition("/")[2],
        "path": counted.path,
        "kind": "map",
        "has_jobs": True,
        "status": state,
        "state": state,
        "items": dataclasses.asdict(counted.items),
        "opens": run.is_large,
        "usage": usage_json(counted.spent.total()),
        "created_at": counted.began_at,
        "started_at": counted.began_at,
        "ended_at": (counted.ended_at or counted.began_at) if state in ENDED else None,
    }
