"""Giving the runs of format 3 their lineages, and their rows their marks, in the migration's one transaction."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable

from subflows.store.database import Transaction
from subflows.store.format import codec
from subflows.store.format.job_rows import ids_of
from subflows.store.format.lineages import UNKNOWN_ORIGIN, Lineage, descend, family_of, mark_for, write_lineage


def add_lineages(db: Transaction, is_alive: Callable[[str], bool]) -> None:
    parents: dict[int, int] = {}
    heirs: dict[int, int] = {}  # a pruned run no longer says what it was, so it joins the family of one that reuses it
    listed = [number for (number,) in db.execute("SELECT number FROM runs ORDER BY number DESC").fetchall()]
    for number in listed:
        if number not in heirs:  # `sources` has all of a run's ancestors
            sources = db.execute("SELECT source FROM sources WHERE run = ? ORDER BY source DESC", (number,)).fetchall()
            parents.update(itertools.pairwise([number, *(source for (source,) in sources)]))
            heirs.update((source, number) for (source,) in sources)
    heirs.update((number, number) for number in listed)
    lineages: dict[int, Lineage] = {}
    for number, heir in sorted(heirs.items()):
        owner, family, origins = _origin_of(db, heir)
        lineages[number] = descend(number, family, lineages.get(parents.get(number, 0)))
        write_lineage(db, lineages[number], owner, origins)
        _mark_rows(db, number, family)


def _origin_of(db: Transaction, number: int) -> tuple[str | None, str, tuple[str, ...]]:
    stored_owner, data = db.execute("SELECT owner, data FROM runs WHERE number = ?", (number,)).fetchone()
    owner, summary = json.loads(stored_owner), codec.unpack_summary(data)
    if summary.origins is not None:
        return owner, family_of(owner, summary.origins), summary.origins
    (document,) = db.execute("SELECT document FROM definitions WHERE run = ?", (number,)).fetchone()
    definition = codec.unpack_definition(document)
    workflow = definition.workflow
    known = [summary.name, workflow.kind, getattr(workflow, "saved", None), definition.is_sandboxed]
    return owner, family_of(owner, [json.dumps(known)]), (UNKNOWN_ORIGIN,)


def _mark_rows(db: Transaction, run: int, family: str) -> None:
    sql = (
        "SELECT id, path, request, kind, status, CASE WHEN status <> 'completed' THEN data END FROM jobs "
        "WHERE id BETWEEN ? AND ? AND source IS NULL ORDER BY id LIMIT 1000"
    )
    lowest, highest = ids_of(run)
    while rows := db.execute(sql, (lowest, highest)).fetchall():
        for id, path, fingerprint, kind, status, data in rows:
            reason = None if data is None else json.loads(data).get("reason")
            if (mark := mark_for(family, path, fingerprint, kind, status, reason)) is not None:
                db.execute("UPDATE jobs SET mark = ? WHERE id = ?", (mark, id))
        lowest = rows[-1][0] + 1
