"""Which earlier runs a run may be served from, and finding a request among them. All of it blocks.

A *family* is one owner's runs of one workflow. A job's row has a `mark`, which is a hash of its run's family, its path
and its fingerprint. So the newest row of a request is one step in an index, however many runs there are.

`lineages` has each run's family, the run that it reuses, and its *reach*. It outlasts a pruned run while rows of that
one are kept. `origins` leads from the keys of a workflow's `Origin` to the families whose runs had them.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from subflows.core.fingerprints import digest
from subflows.core.jobs.replay import is_decisive
from subflows.core.kinds import KINDS
from subflows.store.database import Transaction, chunks, marks

SERIALS = 1 << 32
"""A row's id is its run's number times this, and a serial."""

_ANCESTORS = """
WITH RECURSIVE chain (run) AS (
    SELECT CAST(? AS BIGINT) UNION ALL
    SELECT parent FROM lineages JOIN chain ON lineages.run = chain.run WHERE parent IS NOT NULL AND chain.run >= ?
) SELECT run FROM chain
"""


@dataclass(frozen=True, slots=True)
class Lineage:
    run: int
    family: str
    parent: int | None
    """The run that it reuses."""
    reach: Mapping[str, int]
    """The families to search. Of each, its ancestors count, and so do all runs under this number."""


class Hit(NamedTuple):
    id: int
    """Of a full row."""
    is_completed: bool


def family_of(owner: str | None, origins: Sequence[str]) -> str:
    """By the most lasting key. Workflows that have none share a family, which `"latest"` never searches."""
    return digest(json.dumps([owner, *origins[:1]]))


def mark_of(family: str, stored_path: str, fingerprint: str, *, decisive: bool) -> int:
    """Six bytes. A request's two marks are neighbours, so a job that ends stays on its page of the index."""
    hashed = hashlib.blake2b(f"{family}{fingerprint} {stored_path}".encode(), digest_size=6).digest()
    return int.from_bytes(hashed) >> 2 << 1 | decisive


def mark_for(family: str, stored_path: str, fingerprint: str, kind: str, status: str, reason: str | None) -> int | None:
    if not KINDS[kind].is_reusable:
        return None
    return mark_of(family, stored_path, fingerprint, decisive=is_decisive(status, reason))


def read_lineage(db: Transaction, run: int) -> Lineage:
    found = db.execute("SELECT family, parent, reach FROM lineages WHERE run = ?", (run,)).fetchall()
    family, parent, reach = found[0] if found else ("", None, "{}")  # it has just been pruned
    return Lineage(run, family, parent, json.loads(reach))


def sources_of(db: Transaction, run: int) -> list[int]:
    """The numbers of the other runs whose rows it may refer to."""
    return [source for (source,) in db.execute("SELECT source FROM sources WHERE run = ?", (run,)).fetchall()]


def descend(run: int, family: str, parent: Lineage | None, latest: Iterable[str] = ()) -> Lineage:
    """What the parent could have been served is passed on. `latest` are families whose every earlier run counts."""
    if parent is None:
        return Lineage(run, family, None, {})
    reach = {family: 0, parent.family: 0, **parent.reach, **dict.fromkeys(latest, run)}
    return Lineage(run, family, parent.run, reach)


def write_lineage(db: Transaction, lineage: Lineage, owner: str | None, origins: Iterable[str]) -> None:
    columns = (lineage.run, lineage.family, lineage.parent, json.dumps(lineage.reach))
    db.execute("INSERT INTO lineages VALUES (?, ?, ?, ?)", columns)
    for key in sorted(origins):  # every process locks them in one order
        db.execute(
            "INSERT INTO origins VALUES (?, ?) ON CONFLICT DO NOTHING", (family_of(owner, [key]), lineage.family)
        )


def delete_lineage(db: Transaction, run: int) -> None:
    """Its children get its parent. With the last of a family, the ways to that go too."""
    lineage = read_lineage(db, run)
    db.execute("UPDATE lineages SET parent = ? WHERE parent = ?", (lineage.parent, run))
    db.execute("DELETE FROM lineages WHERE run = ?", (run,))
    if not db.execute("SELECT 1 FROM lineages WHERE family = ? LIMIT 1", (lineage.family,)).fetchall():
        db.execute("DELETE FROM origins WHERE family = ?", (lineage.family,))


def newest_runs(db: Transaction, owner: str | None, origins: Sequence[str]) -> dict[str, int]:
    """The number of the newest run of each family that has had one of these keys."""
    newest = (
        "SELECT run FROM lineages JOIN runs ON number = run WHERE family = origins.family ORDER BY run DESC LIMIT 1"
    )
    sql = f"SELECT family, ({newest}) FROM origins WHERE key IN ({marks(len(origins))})"
    found = db.execute(sql, [family_of(owner, [key]) for key in origins]).fetchall()
    return {family: run for family, run in found if run is not None}


class Finder:
    """Finds requests among the runs that one run may be served from, and its own."""

    def __init__(self, lineage: Lineage) -> None:
        self._lineage = lineage
        self._ancestors = {lineage.run}
        self._lowest = lineage.run  # none above it is missing from `_ancestors`

    def find(self, db: Transaction, requests: Sequence[tuple[str, Sequence[str]]]) -> list[Hit | None]:
        """For each stored path with its fingerprints: the newest decisive row if that completed, else the newest."""
        decisive = self._newest(db, requests, decisive=True)
        unsettled = [index for index, found in enumerate(decisive) if not (found and found[1].is_completed)]
        others = dict(zip(unsettled, self._newest(db, [requests[i] for i in unsettled], decisive=False), strict=True))
        newest = [max(filter(None, [found, others.get(index)]), default=None) for index, found in enumerate(decisive)]
        return [None if found is None else found[1] for found in newest]

    def _newest(
        self, db: Transaction, requests: Sequence[tuple[str, Sequence[str]]], *, decisive: bool
    ) -> list[tuple[int, Hit] | None]:
        """Each with the id of the marked row, which may be a reference."""
        newest: list[tuple[int, Hit] | None] = [None] * len(requests)
        for family in self._lineage.reach:
            asked = [
                (index, mark_of(family, path, fingerprint, decisive=decisive))
                for index, (path, fingerprints) in enumerate(requests)
                for fingerprint in fingerprints
            ]
            found = self._marked(db, family, [mark for _, mark in asked])
            for index, mark in asked:
                newest[index] = max(filter(None, [newest[index], found.get(mark)]), default=None)
        return newest

    def _marked(self, db: Transaction, family: str, wanted: Sequence[int]) -> dict[int, tuple[int, Hit]]:
        """A row of a run that doesn't count is followed by a step straight to the next run that does."""
        found = {}
        bounds = dict.fromkeys(wanted, self._lineage.run)
        while bounds:
            rows, bounds = _newest_marked(db, list(bounds.items())), {}
            for mark, id, source, status, its_family in rows:
                run = self._highest_counted(db, family, id // SERIALS)
                if run != id // SERIALS:
                    bounds[mark] = run
                elif its_family == family:  # else it only has the same hash
                    found[mark] = (id, Hit(source or id, status == "completed"))
        return found

    def _highest_counted(self, db: Transaction, family: str, at_most: int) -> int:
        last_open = self._lineage.reach[family] - 1
        if at_most <= last_open:
            return at_most
        if at_most < self._lowest:
            self._ancestors.update(run for (run,) in db.execute(_ANCESTORS, (self._lowest, at_most)).fetchall())
            self._lowest = min(self._ancestors)
        if at_most in self._ancestors:
            return at_most
        return max([last_open, *(run for run in self._ancestors if run < at_most)])


def _newest_marked(db: Transaction, bounds: Sequence[tuple[int, int]]) -> list[tuple[int, int, int | None, str, str]]:
    """For each mark, its newest row up to that run."""
    newest = "SELECT id FROM jobs WHERE mark = asked.column1 AND id < asked.column2 ORDER BY id DESC LIMIT 1"
    rows = []
    for some in chunks(bounds, 250):
        asked = ",".join(["(?,?)"] * len(some))
        sql = (
            "SELECT mark, id, source, status, (SELECT family FROM lineages WHERE lineages.run = jobs.run) "
            f"FROM jobs WHERE id IN (SELECT ({newest}) FROM (VALUES {asked}) AS asked)"
        )
        rows += db.execute(sql, [value for mark, run in some for value in (mark, (run + 1) * SERIALS)]).fetchall()
    return rows
