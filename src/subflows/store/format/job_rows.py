"""The tables `jobs` and `turns`: writing a job's row as it changes, and reading rows back. Reading blocks.

A row's id is its run's number and a serial that counts on through the run's attempts. So an attempt is a range of ids
in start order, and a later row of the same request has a higher id. A row never changes once its attempt has ended.

A job that was served has only a *reference*: its times, and in `source` the id of the full row that it repeats.

A conversation is a series of *segments*, each `[start, messages]`, which replaces all from `start` on. The last is in
the job's row. An agent that goes on moves it to `turns`, so each message is written about once.
"""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from subflows.core.details import AgentDetails, TimerDetails
from subflows.core.kinds import KINDS, Kind
from subflows.core.rows import JobRow
from subflows.core.usage import NO_USAGE, Usage
from subflows.store.database import Transaction, chunks, select_among
from subflows.store.format import codec
from subflows.store.format.lineages import SERIALS, mark_for
from subflows.store.format.texts import MARK, SHORTEST, TextReader, TextWriter

MAX_VALUE = 200_000_000
"""Characters that one job may write at once. They must fit a row, which databases cap at a gigabyte."""

KEYS = 1 << 30
"""A full row is found by its `key`: a hash under this, of its item's path, or else of its own path and negated."""

COLUMNS = (
    "id", "run", "attempt", "key", "kind", "status", "source", "created", "path", "request", "data", "messages", "mark",
)  # fmt: skip
JOINED = "jobs LEFT JOIN jobs AS source ON source.id = jobs.source"
IN_LINEAGE = "(jobs.run = ? OR jobs.run IN (SELECT source FROM sources WHERE sources.run = ?))"
"""Given a run's number twice: it, or one whose rows it may refer to."""
PATH = "coalesce(jobs.path, source.path)"
IS_OUTSIDE_MAPS = "coalesce(source.key, jobs.key) < 0"
_SELECT = (
    f"SELECT jobs.id, jobs.attempt, jobs.kind, jobs.status, jobs.source, jobs.created, {PATH}, "
    "coalesce(jobs.request, source.request), jobs.data, source.data"
)
_LONG_HISTORY = 8  # messages
_AS_THE_TEXT = {MARK: 0}


def _kind_is(fits: Callable[[Kind], bool]) -> str:
    names = ", ".join(f"'{name}'" for name, kind in KINDS.items() if fits(kind))
    return f"jobs.kind IN ({names})"


IS_AGENT = _kind_is(lambda kind: kind.calls_model)
IS_SUBFLOW = _kind_is(lambda kind: kind.has_jobs)
IS_TIMER = _kind_is(lambda kind: issubclass(kind.details, TimerDetails))


def has_key(key: str, value: str) -> str:
    """`key = value`, for the index of negative keys. Given `=` or `IN`, SQLite would go through all of a run's."""
    return f"{key} BETWEEN {value} AND {value} AND {key} < 0"


def ids_of(run: int) -> tuple[int, int]:
    """The lowest and the highest that a run's rows can have."""
    return run * SERIALS, (run + 1) * SERIALS - 1


def hash_of(path: str) -> int:
    return zlib.crc32(path.encode("utf-8", "surrogatepass")) % (KEYS - 1) + 1


def reference_key(source: int) -> int:
    """Below every full row's, so that a replay never meets it. Jobs are mostly served in order, so these are too."""
    return -2 * KEYS + source % KEYS


def item_paths_of(path: str) -> Iterator[str]:
    """The paths that the item which this job is, or lies in, may have. The innermost comes first."""
    while "/" in path:
        yield path
        above, _, name = path.rpartition("/")
        while "#" in name:  # a later try in an item that is no subflow
            name = name.rpartition("#")[0]
            yield f"{above}/{name}"
        path = above


# Writing


class Origin(NamedTuple):
    """The stored row with a job's path and fingerprint."""

    id: int
    carried: Usage
    """What a subflow starts from."""
    is_foreign: bool = False
    """It is of another family, so a reference to it is marked, for the later runs of this one."""
    footprint: int = 0
    """A hash of its own. A job that is served on other files gets a new one, and so a full row."""


@dataclass(slots=True)
class JobWriting:
    """What the writer knows of one job's row."""

    origin: Origin | None = None
    moved: list[dict[str, Any]] = field(default_factory=list)
    """The messages that are in `turns`. A message is never changed in place, so they are compared by identity."""
    segments: int = 0


@dataclass(slots=True)
class JobColumns:
    """Rows that are ready for the database."""

    jobs: list[tuple[Any, ...]] = field(default_factory=list)
    turns: list[tuple[Any, ...]] = field(default_factory=list)
    replaced: list[int] = field(default_factory=list)
    """Questions and timers of earlier attempts, each of which has only one row."""
    texts: dict[str, bytes] = field(default_factory=dict)


class JobWriter:
    """Packs the rows of one run."""

    def __init__(self, run: int, family: str) -> None:
        self._run = run
        self._family = family
        self._texts = TextWriter()
        self._columns = JobColumns()

    def take(self) -> JobColumns:
        columns, self._columns = self._columns, JobColumns()
        columns.texts, self._texts.new = self._texts.new, {}
        return columns

    def add(self, id: int, row: JobRow, writing: JobWriting | None, *, is_served: bool = False) -> None:
        """Raises `ValueError` with the reason, for a row that can't be stored.

        Args:
            writing: `None` if the row will not be written again, and has not been before.
        """
        origin = writing and writing.origin
        if origin and is_served and _repeats(row, origin, self._run):
            key = reference_key(origin.id)
            mark = self._mark(row, codec.key(row.path)) if origin.is_foreign else None
            reference = (origin.id, row.created_at, None, None, codec.pack_reference(row), None, mark)
            self._columns.jobs.append((id, self._run, row.attempt, key, row.kind, row.status, *reference))
            return
        if writing and origin and KINDS[row.kind].only_waits:
            self._columns.replaced.append(origin.id)
            writing.origin = None
        path, before = codec.key(row.path), self._texts.characters
        try:
            messages = None if row.details.messages is None else self._segment(id, row, writing)
            fields = codec.job_fields(row, self._texts.shorten)
            if writing and writing.segments:
                fields["turns"] = writing.segments
            if path != row.path:
                fields["path"] = row.path
            data = codec.dumps(fields)
        except (TypeError, RecursionError) as error:
            raise ValueError(str(error)) from None
        if max(self._texts.characters - before, len(data) + len(messages or "")) > MAX_VALUE:
            self._texts.new = {id: text for id, text in self._texts.new.items() if len(text) <= MAX_VALUE}
            raise ValueError(f"it is over {MAX_VALUE:,} characters; keep so much data in a file")
        key = -hash_of(row.path) if row.item is None else hash_of(row.item)
        full = (None, None, path, row.fingerprint, data, messages, self._mark(row, path))
        self._columns.jobs.append((id, self._run, row.attempt, key, row.kind, row.status, *full))

    def _mark(self, row: JobRow, stored_path: str) -> int | None:
        return mark_for(self._family, stored_path, row.fingerprint, row.kind, row.status, row.reason)

    def _segment(self, id: int, row: JobRow, writing: JobWriting | None) -> str:
        """The last segment of its conversation. Any before it goes to `turns`."""
        assert row.details.messages is not None
        messages, start = row.details.messages, 0
        if writing is not None:
            most = min(len(messages), len(writing.moved))
            while start < most and messages[start] is writing.moved[start]:
                start += 1
        goes_on = writing is not None and row.ended_at is None and len(messages) - start > 1
        if writing is None or not goes_on:
            return codec.dumps([start, self._shortened_all(messages[start:], row.details.text)])
        segment = codec.dumps([start, self._shortened_all(messages[start:], None)])
        self._columns.turns.append((id, writing.segments, segment))
        writing.moved = list(messages)
        writing.segments += 1
        return f"[{len(messages)},[]]"

    def _shortened_all(self, messages: list[dict[str, Any]], text: str | None) -> Any:
        """Many messages are mostly an earlier job's conversation, so they are shared as the start of one text."""
        if len(messages) >= _LONG_HISTORY:
            return self._texts.shorten(codec.dumps(messages))
        return [_shortened(message, text, self._texts.shorten) for message in messages]


def _repeats(row: JobRow, origin: Origin, run: int) -> bool:
    """Whether the origin says all that the row does, but for its times."""
    details, kind = row.details, KINDS[row.kind]
    has_the_same_files = origin.id // SERIALS == run and hash(details.footprint) == origin.footprint
    if details.is_of_one_attempt or (details.footprint is not None and not has_the_same_files):
        return False
    if kind.has_jobs:
        return row.status in ("running", "completed") and row.usage == origin.carried
    return not kind.only_waits and row.status == "completed"


def _shortened(value: Any, text: str | None, shorten: Callable[[str], Any]) -> Any:
    """A copy with its long strings shortened, and a mark in place of the text that the row has already."""
    if isinstance(value, str):
        if len(value) > 16 and value == text:
            return _AS_THE_TEXT
        return shorten(value) if len(value) >= SHORTEST else value
    if isinstance(value, dict):
        return {name: _shortened(part, text, shorten) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return [_shortened(part, text, shorten) for part in value]
    return value


# Reading


def read_jobs(
    db: Transaction, where: str, parameters: Sequence[Any], first: int = 0, *, conversations: bool = False
) -> list[JobRow]:
    """Rows in the order of their ids, with positions that count from the id `first`."""
    messages = "coalesce(jobs.messages, source.messages)" if conversations else "NULL"
    found = db.execute(f"{_SELECT}, {messages} FROM {JOINED} WHERE {where}", parameters).fetchall()
    found.sort(key=lambda columns: columns[0])
    turns = _read_turns(db, [columns[4] or columns[0] for columns in found if columns[10] and columns[10][1] != "0"])
    stored = [column for columns in found for column in columns[8:]]
    texts = TextReader(db, [*stored, *(segment for segments in turns.values() for segment in segments)])
    rows = []
    for id, attempt, kind, status, source, created, path, fingerprint, data, source_data, last in found:
        fields = codec.loads(data if source is None else source_data, texts)
        row = codec.job_from(fields, path, fingerprint, attempt, id - first, kind, status)
        row.id = source or id
        if source is not None:
            codec.apply_reference(row, created, data)
        if last is not None:
            AgentDetails.of(row).messages = _conversation([*turns.get(row.id, ()), last], texts, row.details.text)
        rows.append(row)
    return rows


def latest_ids(db: Transaction, run: int, sources: Sequence[int], paths: Iterable[str]) -> list[int]:
    """Of each path's latest row in any attempt of the run, in start order."""
    wanted = {codec.key(path): path for path in paths}
    own = [-hash_of(path) for path in wanted.values()]
    items = list({hash_of(item) for path in wanted.values() for item in item_paths_of(path)})
    found = [row for each in [run, *sources] for row in _with_negative_keys(db, "path", each, own)]
    sql = f"SELECT id, path FROM jobs WHERE {IN_LINEAGE} AND key > 0 AND key IN ({{}})"
    found += select_among(db, sql, items, run, run)
    full = {id: path for id, path in found if path in wanted}
    references = _with_negative_keys(db, "source", run, map(reference_key, full))
    rows = [(id, path) for id, path in full.items() if id // SERIALS == run]
    rows += [(id, full[source]) for id, source in references if source in full]
    return sorted({path: id for id, path in sorted(rows)}.values())


def _with_negative_keys(db: Transaction, column: str, run: int, keys: Iterable[int]) -> list[Any]:
    """Each such row's id and this column."""
    found = []
    for some in chunks(list(set(keys))):
        wanted = f"(VALUES {', '.join(['(?)'] * len(some))}) AS wanted"
        sql = f"SELECT id, {column} FROM {wanted} CROSS JOIN jobs WHERE run = ? AND {has_key('key', 'column1')}"
        found += db.execute(sql, (*some, run)).fetchall()
    return found


def _read_turns(db: Transaction, ids: list[int]) -> dict[int, list[str]]:
    turns = defaultdict(list)
    sql = "SELECT job, data FROM turns WHERE job IN ({}) ORDER BY job, number"
    for id, data in select_among(db, sql, list(set(ids))):
        turns[id].append(data)
    return turns


def _conversation(segments: list[str], texts: TextReader, text: str | None) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = []
    for segment in segments:
        start, part = codec.loads(segment, texts, text)
        messages[start:] = codec.loads(part) if isinstance(part, str) else part
    return messages


def origin_of(row: JobRow, *, is_foreign: bool) -> Origin:
    assert row.id is not None
    return Origin(row.id, row.usage if row.attempt else NO_USAGE, is_foreign, hash(row.details.footprint))
