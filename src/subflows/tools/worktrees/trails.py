"""Which finished jobs a resume may still serve, given what this attempt has done to the files."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from subflows.core.jobs.tree import Job
from subflows.tools.files.footprints import Footprint

FILES_CHANGED = "files changed"


class Step(NamedTuple):
    """One change of a worktree, between two of git's ids."""

    before: str
    after: str
    patch: str


@dataclass(slots=True, eq=False)
class Offer:
    """What a job did to a worktree in an earlier attempt."""

    steps: list[Step]
    """Those that have not been taken again."""
    ends: set[str]
    """The trees in which it began and ended."""
    since: int
    """How far the trail had got when the job was started again."""


class Trail:
    """The trees that a worktree has been in this attempt.

    A resume starts from the base. A job is served if its own steps can be taken again, between the trees that it
    began and ended in. Jobs that worked side by side took turns, so they are taken again together, or not at all.
    It compares ids alone, so a subflow whose jobs are all served needs no folder.
    """

    def __init__(self) -> None:
        self.trees: list[str] = []
        self._offers: list[Offer] = []

    def offer(self, footprint: Footprint) -> Offer | None:
        """`None` for a job whose steps are not all known."""
        if not footprint.span or footprint.has_subflows:
            return None
        steps, at = [], 0
        for before, after, length in footprint.steps:
            steps.append(Step(before, after, footprint.edits[at : at + length]))
            at += length
        self._offers.append(offer := Offer(steps, set(footprint.span), len(self.trees) - 1))
        return offer

    def withdraw(self, offer: Offer) -> None:
        self._offers.remove(offer)

    def way_through(self, offer: Offer) -> list[Step] | None:
        """The steps that are still needed to serve it, or `None` if there is no way. It is then withdrawn."""
        self.withdraw(offer)
        last_seen = {tree: place for place, tree in enumerate(self.trees)}
        now, way = self.trees[-1], []
        taken, under_way = Counter[Offer](), [offer]

        def is_through(each: Offer) -> bool:
            has_seen_its_ends = all(last_seen.get(tree, -1) >= each.since for tree in each.ends)
            return taken[each] == len(each.steps) and has_seen_its_ends

        def goes_on(each: Offer) -> bool:
            return taken[each] < len(each.steps) and each.steps[taken[each]].before == now

        while under_way := [each for each in under_way if not is_through(each)]:
            if (mover := next(filter(goes_on, chain(under_way, self._offers)), None)) is None:
                return None
            way.append(mover.steps[taken[mover]])
            now = way[-1].after
            last_seen[now] = len(self.trees)
            taken[mover] += 1
            if mover not in under_way:
                under_way.append(mover)
        for each in taken:
            each.steps.clear()
        return way


class WorkspaceWrites:
    """One run's: in which attempts the jobs that it has passed so far wrote to the workspace itself.

    What finished in an earlier attempt than such a write, and comes after it, saw files that are gone. The items of one
    map don't come after each other.
    """

    def __init__(self) -> None:
        self._by_map: dict[object, float] = {}
        self._by_item: dict[str, float] = {}

    def note(self, job: Job, attempt: float = math.inf) -> None:
        if job.run.replay is not None and attempt > 1:
            window, item = _place_of(job)
            self._by_map[window] = max(attempt, self._by_map.get(window, 0))
            self._by_item[item] = max(attempt, self._by_item.get(item, 0))

    def outdate(self, job: Job, attempt: int) -> bool:
        if not self._by_map:
            return False
        window, item = _place_of(job)
        elsewhere = (latest for each, latest in self._by_map.items() if each is not window)
        return max([self._by_item.get(item, 0), *elsewhere]) > attempt


def _place_of(job: Job) -> tuple[object, str]:
    """The outermost map that it lies under, and its item there."""
    if job.item is None:
        return None, ""
    *_, outermost = job.item.lineage()
    return outermost.window, outermost.path
