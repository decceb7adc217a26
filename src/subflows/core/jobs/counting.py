"""Keeping a run's `Counts` up to date. It remembers nothing of a job that has ended."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, Protocol

from subflows.core.counts import Counts, Errors, ItemCount, MapCount
from subflows.core.jobs.items import Item
from subflows.core.kinds import KINDS
from subflows.core.records import JobView, was_served

MOST_MAPS = 20


class _Job(JobView, Protocol):
    @property
    def order(self) -> int: ...
    @property
    def item(self) -> Item[Any] | None: ...
    @property
    def parent(self) -> Any: ...


class JobCounter:
    def __init__(self) -> None:
        self.counts = Counts()
        self._running: dict[_Job, str] = {}  # outside maps, with their statuses
        self._inside: defaultdict[_Job, Errors] = defaultdict(Errors)  # the failures so far in each open subflow

    def list_map(self, counted: MapCount) -> None:
        if sum(each.is_subflow == counted.is_subflow for each in self.counts.maps) < MOST_MAPS:
            self.counts.maps.append(counted)

    def note(self, type: str, job: _Job) -> None:
        """An event of the run."""
        if type == "job.queued":
            self._queued(job)
        elif type == "job.started":
            self._started(job)
        elif type == "job.ended":
            self._ended(job)

    def _queued(self, job: _Job) -> None:
        if job.item is None:
            self.counts.jobs["queued"] += 1
            return
        counted = job.item.outermost.window.count
        counted.end = job.order + 1
        if not _is_item(job, job.item):
            return
        if (earlier := _earlier_try(job, job.item)) is not None:
            self._take_back(earlier, job.item)
        elif job.item.outer is None:
            self._start_item(counted)

    def _start_item(self, counted: MapCount) -> None:
        own, items = counted.items, self.counts.items
        if not own.started:  # only now, since the items of a graph's map need not be jobs
            items.total = None if items.total is None or own.total is None else items.total + own.total
            if counted.is_subflow:
                self.list_map(counted)
        own.started += 1
        items.started += 1

    def _take_back(self, earlier: _Job, item: Item[Any]) -> None:
        """Only an item's last try counts."""
        errors = Errors.of(earlier.error) if earlier.status == "failed" else Errors()
        self._inside[earlier.parent].take_back(errors)
        if item.outer is None:
            counted = item.window.count
            for items in (counted.items, self.counts.items):
                _add(items, earlier.status, -1)
            counted.errors.take_back(errors)
            self.counts.errors.take_back(errors)

    def _started(self, job: _Job) -> None:
        if job.item is None and job not in self._running:
            self._running[job] = status = "waiting" if KINDS[job.kind].only_waits else "running"
            self.counts.jobs["queued"] -= 1
            self.counts.jobs[status] += 1

    def _ended(self, job: _Job) -> None:
        item, status = job.item, job.status
        is_item = item is not None and _is_item(job, item)
        errors = self._inside.pop(job, None)
        is_new_failure = status == "failed" and (is_item or errors is None or not errors.total())
        if is_new_failure:
            errors = Errors.of(job.error)
        if errors and job.parent.parent is not None:
            self._inside[job.parent].add(errors)
        if item is None:
            self._end_job(job, status, errors if is_new_failure else None)
            return
        self.counts.reused_in_items += was_served(job)
        if is_item and item.outer is None:
            self._end_item(job, status, item.window.count, errors)

    def _end_job(self, job: _Job, status: str, own_error: Errors | None) -> None:
        counts = self.counts
        counts.jobs[self._running.pop(job, "queued")] -= 1
        counts.reused += was_served(job)
        if own_error is not None:
            counts.errors.add(own_error)
        elif status == "failed":
            return
        counts.jobs[status] += 1

    def _end_item(self, job: _Job, status: str, counted: MapCount, errors: Errors | None) -> None:
        counted.spent.add(job.usage)
        counted.ended_at = job.ended_at
        for items in (counted.items, self.counts.items):
            _add(items, status, 1)
            if errors and status != "failed":
                items.failed_jobs += errors.total()
        if errors:
            counted.errors.add(errors)
            self.counts.errors.add(errors)


def _add(items: ItemCount, status: str, change: int) -> None:
    setattr(items, status, getattr(items, status) + change)


def _is_item(job: _Job, item: Item[Any]) -> bool:
    """Whether it is the item's subflow, or in a graph one of its tries."""
    return item is not job.parent.item and item.path in (job.path, job.path.rpartition("#")[0])


def _earlier_try(job: _Job, item: Item[Any]) -> _Job | None:
    if job.path == item.path:
        return None
    tries = [each for each in item.jobs if each.result is not None and _is_item(each, item)]
    return tries[-1] if tries else None
