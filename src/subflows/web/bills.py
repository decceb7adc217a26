"""What a run cost, by model and by its parts. All of it blocks.

A part is all the jobs whose paths share their next name. So a map is one, though a run's summary lists only its first
maps, and so is a folder among a map's keys.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from subflows.core.kinds import KINDS
from subflows.core.usage import NO_USAGE, Tally, usage_json
from subflows.store.reading.snapshots import RunSnapshot
from subflows.store.rows import ENDED, JobHeading
from subflows.web.reports import Json
from subflows.web.rows import maps_of

PARTS = 50
"""On a page."""
_HEADINGS_AT_ONCE = 20_000
_ROWS_AT_ONCE = 500
_END_OF_A_NAME = re.compile(r"(?<=[^/])/")  # a name may begin with a slash


def costs(run: RunSnapshot, under: str = "", offset: int = 0) -> Json:
    """A page of the parts directly under a path, dearest first."""
    prefix = f"{under}/" if under else ""
    level = _level(run, _by_part(_headings(run, prefix), prefix))
    return level | {"parts": level["parts"][offset : offset + PARTS], "models": models(run)}


def models(run: RunSnapshot) -> list[Json]:
    spent = [{"name": name, "usage": usage_json(tally.total())} for name, tally in run.summary.overview.models.items()]
    return sorted(spent, key=_dearest_first)


def every_level(run: RunSnapshot) -> dict[str, Json]:
    """By the path that each is under."""
    levels, pending = {}, [("", run.headings())]
    while pending:
        prefix, headings = pending.pop()
        parts = _by_part(headings, prefix)
        levels[prefix.removesuffix("/")] = level = _level(run, parts)
        pending += [(f"{part['path']}/", parts[part["path"]]) for part in level["parts"] if part["opens"]]
    return levels


def _has_every_map(run: RunSnapshot) -> bool:
    """Whether the summary can stand for all the items of a run that is too large to be read each time."""
    return run.is_large and sum(each.items.started for each in maps_of(run)) == run.counts.items.started


def _headings(run: RunSnapshot, prefix: str) -> Iterator[JobHeading]:
    """Among them are all that the cost under this prefix comes from. A map has a negative position."""
    maps = maps_of(run)
    is_in_a_map = any(prefix.startswith(f"{each.path}/") for each in maps)
    if not is_in_a_map and _has_every_map(run):
        yield from run.headings_outside_maps()
        for number, each in enumerate(maps, 1):  # in the place of a graph's subflow, if it has one
            yield JobHeading(-number, each.path, "workflow", "completed")
        return
    for start in range(0, run.next_position(), _HEADINGS_AT_ONCE):
        yield from run.headings(start, start + _HEADINGS_AT_ONCE)


def _by_part(headings: Iterable[JobHeading], prefix: str) -> dict[str, list[JobHeading]]:
    """Of a path that comes twice, the later job counts."""
    latest = {each.path: each for each in headings if each.path.startswith(prefix)}
    parts = defaultdict(list)
    for path, heading in latest.items():
        parts[prefix + _END_OF_A_NAME.split(path.removeprefix(prefix), 1)[0]].append(heading)
    return parts


def _level(run: RunSnapshot, parts: Mapping[str, Sequence[JobHeading]]) -> Json:
    tallies = {path: Tally(NO_USAGE) for path in parts}
    payers = [(each.position, tallies[path]) for path, headings in parts.items() for each in _payers(headings)]
    maps, whole = maps_of(run), Tally(NO_USAGE)
    for start in range(0, len(payers), _ROWS_AT_ONCE):
        some = dict(payers[start : start + _ROWS_AT_ONCE])
        usages = {position: row.usage for position, row in run.jobs_at(list(some)).items()}
        usages |= {position: maps[-position - 1].spent.total() for position in some if position < 0}
        for position, usage in usages.items():
            some[position].add(usage)
            whole.add(usage)
    described = [_part(path, headings, tallies[path]) for path, headings in parts.items()]
    shown = [part for part in described if part["opens"] or any(_dearest_first(part))]
    return {"parts": sorted(shown, key=_dearest_first), "total": len(shown), "usage": usage_json(whole.total())}


def _payers(headings: Sequence[JobHeading]) -> Iterator[JobHeading]:
    """Those whose usage adds up to that of all. A subflow's row has its jobs' usage only once it has ended."""
    summed = {each.path for each in headings if KINDS[each.kind].has_jobs and each.status in ENDED}
    for each in headings:
        above = each.path.rpartition("/")[0]
        while above and above not in summed:
            above = above.rpartition("/")[0]
        if not above and (each.path in summed or not KINDS[each.kind].has_jobs):
            yield each


def _part(path: str, headings: Sequence[JobHeading], spent: Tally) -> Json:
    """`index` is that of the job with this very path, if there is one."""
    own = next((each for each in headings if each.path == path and each.position >= 0), None)
    return {
        "path": path,
        "index": None if own is None else own.position,
        "opens": own is None or len(headings) > 1,
        "usage": usage_json(spent.total()),
    }


def _dearest_first(part: Json) -> tuple[float, int]:
    usage = part["usage"]
    return -usage["cost"], -usage["input_tokens"] - usage["output_tokens"]
