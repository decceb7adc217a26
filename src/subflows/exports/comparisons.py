"""Two stored runs, job by job and change by change, with what matters most first. All of it blocks.

Each run is read once, a page at a time. Pairing, sorting and grouping are left to a temporary SQLite database, which
spills to disk, so memory does not grow with the runs.
"""

from __future__ import annotations

import json
import sqlite3
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, Self

from subflows.core.rows import JobRow
from subflows.exports.parts import PRESENCE, Differ, Difference
from subflows.store.reading.snapshots import RunSnapshot
from subflows.store.store import Store

Change = Literal["added", "removed", "changed"]
PathFilter = Callable[[str], bool]

_PAGE = 100  # rows in memory at once; each may hold a long conversation
_PATHS_AT_ONCE = 10_000
_TABLES = f"""
CREATE TABLE unpaired (path TEXT PRIMARY KEY, position INTEGER) WITHOUT ROWID;
CREATE TABLE jobs (id INTEGER PRIMARY KEY, path BLOB, change TEXT, rank INTEGER, before INTEGER, after INTEGER);
CREATE TABLE parts (job INTEGER, path BLOB, part TEXT, rank INTEGER, key TEXT, lines TEXT, repeats BLOB);
CREATE INDEX parts_by_job ON parts (job);
CREATE INDEX parts_by_key ON parts (key);
CREATE INDEX outcomes ON parts (path, key) WHERE rank <= {PRESENCE};
"""


@dataclass(frozen=True, slots=True)
class JobChange:
    path: str
    change: Change
    before: JobRow | None
    after: JobRow | None
    differences: dict[str, list[str]]
    """Each part that changed, with its lines. A part of which only a digest is stored has none."""


@dataclass(frozen=True, slots=True)
class Group:
    """One change, and how many jobs have it. A job whose subflow has the same outcome, or came or went, is left out."""

    key: str
    change: Change
    part: str | None
    """`None` for the jobs that were added, and for those that were removed."""
    lines: list[str]
    """As in the first of its jobs."""
    count: int


class Comparison:
    """From `old` to `new`. Use it in a `with` block.

    Args:
        at_once: If false, nothing is compared but by `advance`. What has been found so far can be read meanwhile.
    """

    def __init__(self, store: Store, old: RunSnapshot, new: RunSnapshot, *, at_once: bool = True) -> None:
        self._old, self._new = old, new
        self._db = sqlite3.connect("", check_same_thread=False)
        self._filters = weakref.WeakValueDictionary[int, PathFilter]()  # by the ids that queries give
        self._steps = self._compare(store)
        self.counts = dict.fromkeys(("added", "removed", "changed", "same"), 0)
        self.differences: dict[str, list[str]] = {}
        """Of the runs themselves: their results, their errors, and the artifacts that no job has kept."""
        self.is_whole = False
        try:
            self._db.executescript(_TABLES)
            self._db.create_function("is_wanted", 2, self._is_wanted)
            while at_once and self.advance():
                pass
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._db.close()

    def advance(self) -> bool:
        """Compares a few more jobs, and returns whether any are left."""
        next(self._steps, None)
        return not self.is_whole

    # Reading

    def parts(self, wanted: PathFilter | None = None) -> dict[str, int]:
        """How many jobs have a change in each part, or were `added` or `removed`, in the order of `groups`."""
        sql = f"""
            SELECT coalesce(part, key) AS name, count(*) FROM parts WHERE {self._fits(wanted)}
            AND NOT {self._is_repeat(wanted)} GROUP BY name ORDER BY min(rank), min(rowid)
        """
        return dict(self._db.execute(sql))

    def groups(
        self,
        wanted: PathFilter | None = None,
        offset: int = 0,
        limit: int = -1,
        *,
        part: str | None = None,
        key: str | None = None,
    ) -> Iterator[Group]:
        """Changed outcomes, then added and removed jobs, then changed work, then changed requests.

        Args:
            part: Only those of this one of `parts`.
            key: Only the one that has it.
        """
        sql = f"""
            SELECT key, part, lines, count(*), min(rowid) AS first FROM parts WHERE {self._fits(wanted)}
            AND NOT {self._is_repeat(wanted)} AND key = coalesce(?, key) AND coalesce(? = coalesce(part, key), 1)
            GROUP BY key ORDER BY rank, first LIMIT ? OFFSET ?
        """
        for its_key, its_part, lines, count, _ in self._db.execute(sql, (key, part, limit, offset)):
            yield Group(its_key, "changed" if its_part else its_key, its_part, json.loads(lines), count)

    def jobs(
        self, wanted: PathFilter | None = None, offset: int = 0, limit: int = -1, group: Group | None = None
    ) -> Iterator[JobChange]:
        """Those that differ, by the same order of what has changed. Or else those of one group, in start order."""
        sql = f"SELECT id, change, before, after FROM jobs WHERE {self._fits(wanted)} ORDER BY rank, id"
        values: list[object] = [limit, offset]
        if group is not None:
            sql = f"""
                SELECT id, change, before, after FROM parts JOIN jobs ON id = job WHERE key = ?
                AND {self._fits(wanted, "parts.path")} AND NOT {self._is_repeat(wanted)} ORDER BY parts.rowid
            """
            values.insert(0, group.key)
        found = self._db.execute(f"{sql} LIMIT ? OFFSET ?", values)
        while page := found.fetchmany(_PAGE):
            old = self._old.jobs_at([before for _, _, before, _ in page if before is not None])
            new = self._new.jobs_at([after for _, _, _, after in page if after is not None])
            for id, change, before, after in page:
                parts = self._db.execute("SELECT part, lines FROM parts WHERE job = ? ORDER BY rowid", (id,))
                differences = {part: json.loads(lines) for part, lines in parts if part}
                path = (new.get(after) or old[before]).path
                yield JobChange(path, change, old.get(before), new.get(after), differences)

    def _fits(self, wanted: PathFilter | None, column: str = "path") -> str:
        if wanted is None:
            return "1"
        self._filters[id(wanted)] = wanted
        return f"is_wanted({id(wanted)}, {column})"

    def _is_repeat(self, wanted: PathFilter | None) -> str:
        """Whether the job's subflow has the same change, and stands for it."""
        return f"(repeats IS NOT NULL AND {self._fits(wanted, 'repeats')})"

    def _is_wanted(self, filter: int, path: bytes | None) -> bool:
        return path is not None and self._filters[filter](path.decode("utf-8", "surrogatepass"))

    # Comparing

    def _compare(self, store: Store) -> Iterator[None]:
        differ = Differ(store, self._old, self._new)
        for start in range(0, self._old.next_position(), _PATHS_AT_ONCE):
            headings = self._old.headings(start, start + _PATHS_AT_ONCE)
            paths = [(each.path, each.position) for each in headings]
            self._db.executemany("INSERT OR REPLACE INTO unpaired VALUES (?, ?)", paths)
            yield
        for start in range(0, self._new.next_position(), _PAGE):
            self._compare_page(differ, start)
            yield
        removed = self._db.execute("SELECT position FROM unpaired ORDER BY position")
        while page := removed.fetchmany(_PAGE):
            for row in self._old.jobs_at([position for (position,) in page]).values():
                self._add(row, "removed", row.position, None, [Difference("", PRESENCE, [], "removed")])
            yield
        self.differences = {each.part: each.lines for each in differ.of_run()}
        self.is_whole = True

    def _compare_page(self, differ: Differ, start: int) -> None:
        pairs = {each.position: self._take(each.path) for each in self._new.headings(start, start + _PAGE)}
        old = self._old.jobs_at([each for each in pairs.values() if each is not None], conversations=True)
        for position, after in self._new.jobs_at(list(pairs), conversations=True).items():
            earlier = pairs[position]
            if earlier is None or earlier not in old:
                self._add(after, "added", None, position, [Difference("", PRESENCE, [], "added")])
            elif differences := differ.of_job(old[earlier], after):
                self._add(after, "changed", earlier, position, differences)
            else:
                self.counts["same"] += 1

    def _take(self, path: str) -> int | None:
        """The position of the old run's job with this path."""
        found = self._db.execute("SELECT position FROM unpaired WHERE path = ?", (path,)).fetchone()
        self._db.execute("DELETE FROM unpaired WHERE path = ?", (path,))
        return None if found is None else int(found[0])

    def _add(
        self, row: JobRow, change: Change, before: int | None, after: int | None, differences: list[Difference]
    ) -> None:
        self.counts[change] += 1
        path, subflow = _stored(row.path), _stored(row.path.removesuffix(row.name).removesuffix("/"))
        job = (path, change, min(each.rank for each in differences), before, after)
        id = self._db.execute("INSERT INTO jobs VALUES (NULL, ?, ?, ?, ?, ?)", job).lastrowid
        for part, rank, lines, key in differences:
            repeats = subflow if rank <= PRESENCE and self._has(subflow, key) else None
            values = (id, path, part or None, rank, key, json.dumps(lines), repeats)
            self._db.execute("INSERT INTO parts VALUES (?, ?, ?, ?, ?, ?, ?)", values)

    def _has(self, path: bytes, key: str) -> bool:
        sql = f"SELECT 1 FROM parts INDEXED BY outcomes WHERE path = ? AND key = ? AND rank <= {PRESENCE}"
        return bool(path and self._db.execute(sql, (path, key)).fetchall())


def _stored(path: str) -> bytes:
    return path.encode("utf-8", "surrogatepass")
