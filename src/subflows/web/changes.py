"""How one run differs from another, a page at a time. A comparison is kept for its later pages. All of it blocks."""

from __future__ import annotations

import dataclasses
import math
import threading
import time
from collections.abc import Callable
from typing import Any

from subflows.exports.comparisons import Comparison, Group, JobChange, PathFilter
from subflows.exports.differences import shortened
from subflows.store.reading.snapshots import RunSnapshot, caseless
from subflows.store.store import Store
from subflows.web.reports import Json, brief, summary

STEP_SECONDS = 0.7
"""How long a page waits before it is given what has been found so far."""
_KEPT = 3
_GROUPS = 20  # on a page
_JOBS = 100  # on a page
_JOBS_NAMED = 10  # of each group
_LINES = 400


@dataclasses.dataclass(frozen=True, slots=True)
class Query:
    offset: int = 0
    path: str = ""
    """Part of one, in any letter case."""
    part: str | None = None
    group: str | None = None
    """A key. The page is then one of that group's jobs."""
    anew: bool = False

    @property
    def wanted(self) -> PathFilter | None:
        if not self.path:
            return None
        folded = caseless(self.path)
        return lambda path: folded in caseless(path)


class _Kept:
    """It is carried on only by those who ask for it, so one that nobody waits for costs nothing."""

    def __init__(self, store: Store, old: RunSnapshot, new: RunSnapshot) -> None:
        self.old, self.new = old, new
        self.found = Comparison(store, old, new, at_once=False)
        self._steps = 0

    def work(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        if not self.found.is_whole:
            self._steps += 1
        while self.found.advance() and time.monotonic() < deadline:
            pass

    def is_behind(self, old: RunSnapshot, new: RunSnapshot) -> bool:
        return (self.old.updated_at, self.new.updated_at) != (old.updated_at, new.updated_at)

    @property
    def was_quick(self) -> bool:
        return self.found.is_whole and self._steps == 1


class Comparisons:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._kept: dict[tuple[str, str], _Kept] = {}  # the one that was used last comes last

    def close(self) -> None:
        with self._lock:
            while self._kept:
                self._kept.popitem()[1].found.close()

    def jobs(self, old: RunSnapshot, new: RunSnapshot, query: Query) -> Json:
        """Job by job, however long that takes."""
        return self._answer(old, new, dataclasses.replace(query, anew=True), math.inf, _page_of_jobs)

    def groups(self, old: RunSnapshot, new: RunSnapshot, query: Query) -> Json:
        """Change by change, as far as it has got. Until it is `whole`, each call takes it further."""
        return self._answer(old, new, query, STEP_SECONDS, _page_of_groups)

    def _answer(
        self, old: RunSnapshot, new: RunSnapshot, query: Query, seconds: float, page: Callable[[_Kept, Query], Json]
    ) -> Json:
        with self._lock:
            kept = self._take(old, new, query.anew)
            try:
                kept.work(seconds)
            except BaseException:  # it can't go on from the middle of a step
                kept.found.close()
                raise
            self._kept[old.id, new.id] = kept
            if len(self._kept) > _KEPT:
                self._kept.pop(next(iter(self._kept))).found.close()
            runs = {"before": summary(kept.old, 0), "after": summary(kept.new, 0), "behind": kept.is_behind(old, new)}
            return runs | {"counts": dict(kept.found.counts), "whole": kept.found.is_whole} | page(kept, query)

    def _take(self, old: RunSnapshot, new: RunSnapshot, anew: bool) -> _Kept:
        """A slow comparison of a live run would never be finished if each of the run's commits began it again."""
        kept = self._kept.pop((old.id, new.id), None)
        if kept is not None:
            has_same_statuses = (kept.old.status, kept.new.status) == (old.status, new.status)
            may_lag = (old.is_at_work or new.is_at_work) and not (anew or kept.was_quick)
            if has_same_statuses and (may_lag or not kept.is_behind(old, new)):
                return kept
            kept.found.close()
        return _Kept(self._store, old, new)


def _page_of_jobs(kept: _Kept, query: Query) -> Json:
    jobs = list(kept.found.jobs(query.wanted, query.offset, _JOBS + 1))
    changes = [_job(kept, each) | {"differences": _differences(each.differences)} for each in jobs[:_JOBS]]
    return {"changes": changes, "next": _next(query, jobs, _JOBS)}


def _page_of_groups(kept: _Kept, query: Query) -> Json:
    found, wanted = kept.found, query.wanted

    def described(group: Group, jobs: list[JobChange]) -> Json:
        named = [_job(kept, each) for each in jobs]
        return dataclasses.asdict(group) | {"lines": shortened(group.lines, _LINES), "jobs": named}

    page = {"parts": list(found.parts(wanted).items()), "differences": _differences(found.differences)}
    if query.group is not None:
        group = next(found.groups(wanted, key=query.group), None)
        if group is None:
            return page | {"groups": [], "next": None}
        jobs = list(found.jobs(wanted, query.offset, _JOBS + 1, group))
        return page | {"groups": [described(group, jobs[:_JOBS])], "next": _next(query, jobs, _JOBS)}
    groups = list(found.groups(wanted, query.offset, _GROUPS + 1, part=query.part))
    shown = [described(each, list(found.jobs(wanted, limit=_JOBS_NAMED, group=each))) for each in groups[:_GROUPS]]
    return page | {"groups": shown, "next": _next(query, groups, _GROUPS)}


def _next(query: Query, found: list[Any], size: int) -> int | None:
    return query.offset + size if len(found) > size else None


def _job(kept: _Kept, job: JobChange) -> Json:
    before, after = job.before and brief(kept.old, job.before), job.after and brief(kept.new, job.after)
    return {"path": job.path, "change": job.change, "before": before, "after": after}


def _differences(parts: dict[str, list[str]]) -> list[Json]:
    return [{"part": part, "lines": shortened(lines, _LINES)} for part, lines in parts.items()]
