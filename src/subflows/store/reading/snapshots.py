"""Reading one stored run. Records, the command line and the inspector all show a `RunSnapshot`."""

from __future__ import annotations

import copy
import unicodedata
from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, Self, cast

from subflows.core.details import AgentDetails, QuestionDetails
from subflows.core.events.readers import Event
from subflows.core.jobs.messages import SentMessage, is_glob
from subflows.core.jobs.paths import fits
from subflows.core.jobs.table import FAILURES_AT_HAND, LoadedJobs
from subflows.core.kinds import KINDS
from subflows.core.records import PAGE, JobSnapshot, Question
from subflows.core.results import JobStatus
from subflows.core.rows import GivenAnswer, JobRow
from subflows.store.database import Transaction, chunks, marks, repeated
from subflows.store.format.codec import ORIGIN_PATTERNS, events_pattern, key, loads, unpack_definition, unpack_events
from subflows.store.format.drafts import Piece, read_drafts
from subflows.store.format.job_rows import (
    IS_AGENT,
    IS_OUTSIDE_MAPS,
    IS_SUBFLOW,
    JOINED,
    PATH,
    ids_of,
    latest_ids,
)
from subflows.store.format.lineages import SERIALS, Lineage, read_lineage, sources_of
from subflows.store.format.tables import ANSWERED_QUESTIONS, IS_OPEN_QUESTION, Tables, is_answered
from subflows.store.rows import ENDED, Definition, JobHeading, RunRow, StoredEvent, id_of, is_final, unknown_run

PRELOADED_ROWS = 5000
"""Runs and jobs that a listing reads ahead. It bounds the listing's time and memory, however large the store is."""

LOADED_JOBS = 20_000
"""A run with more is read a page at a time, whenever its jobs are used."""

_LATEST = "jobs.id BETWEEN ? AND ?"
_IS_OPEN = f"jobs.run = ? AND jobs.id + 0 >= ? AND {IS_OPEN_QUESTION}"  # the sum keeps it to the questions' indexes
ORIGINS = ("reused", "again", "new")
"""Of a job that is no subflow: it was served, it ran again for a reason, or it began with no earlier result."""

_IDS_AT_ONCE = 50_000
_COMMITS_AT_ONCE = 8
_COMMITS_SEARCHED_AT_ONCE = 32


class RunSnapshot:
    """A run as one look at the store found it. It is the `RunView` of a stored run.

    The attributes come from that look, so listing runs costs nothing for their jobs. Each cached property reads the
    store when it is first used, and each method whenever it is called. Both block, so code on an event loop has them
    read through `AsyncStore.read`. Jobs are those of the latest attempt, unless a method says otherwise.
    """

    def __init__(self, tables: Tables, row: RunRow) -> None:
        self._tables = tables
        self._row = row
        self.id = id_of(row.number)
        self.number = row.number
        self.owner = row.owner
        self.status = row.status
        self.attempt = row.attempt
        self.live = row.live
        self.updated_at = row.updated_at
        self.summary = summary = row.summary
        lowest, highest = ids_of(row.number)
        self._first = lowest + summary.first_serial
        self._latest = (self._first, highest)
        self.tool_call_id = summary.tool_call_id
        self.endings = Counter(summary.endings)
        self.counts = summary.overview.counts.when(row.status)
        self.has_earlier_jobs = False
        self.savings = summary.savings
        self.forecast = summary.forecast if self.is_at_work else None
        self.limited_by = summary.limited_by if self.is_at_work else None
        self.root = JobSnapshot(
            summary.name, summary.name, "workflow", cast(JobStatus, row.status), summary.usage,
            summary.error, summary.error_kind, summary.started_at, summary.started_at, summary.ended_at,
        )  # fmt: skip

    @property
    def is_at_work(self) -> bool:
        return self.status in ("running", "paused")

    @property
    def is_resumable(self) -> bool:
        return not self.live and not is_final(self.status, self.endings)

    def check_resumable(self) -> None:
        self._row.check_resumable()

    def with_earlier_jobs(self) -> RunSnapshot:
        """If its latest attempt stopped short of what earlier ones had done, a snapshot that has those jobs too."""
        summary = self.summary
        fell_short = summary.jobs < max(summary.most_completed, 1) and self.status not in ("completed", "running")
        if not fell_short or self.status == "paused" or not 0 < summary.first_serial <= LOADED_JOBS:
            return self
        whole = copy.copy(self)
        whole.has_earlier_jobs = True
        whole._latest = ids_of(self.number)  # noqa: SLF001 - a copy of itself
        whole._first = whole._latest[0]  # noqa: SLF001
        return whole

    # What a record shows

    def load(self) -> Self:
        """Read these parts now, so that a record never has to."""
        _ = self.result, self.questions, self.artifacts
        self.job_table.failed()
        return self

    @property
    def is_large(self) -> bool:
        return self.summary.jobs > LOADED_JOBS

    @cached_property
    def job_table(self) -> LoadedJobs | PagedJobs:
        if self.is_large:
            return PagedJobs(self)
        return LoadedJobs(map(self.view_of, self._tables.jobs(_LATEST, *self._latest, first=self._first)))

    @cached_property
    def result(self) -> Any:
        return _read_results(self._tables, [self]).get(self.number)

    @cached_property
    def questions(self) -> dict[str, Question]:
        return questions_in(self.question_rows())

    @cached_property
    def artifacts(self) -> dict[str, dict[str, Any]]:
        return self.read_artifacts()

    def read_artifacts(self) -> dict[str, dict[str, Any]]:
        return _read_artifacts(self._tables, [self])[self.number]

    @cached_property
    def definition(self) -> Definition:
        rows = self._tables.all("SELECT document FROM definitions WHERE run = ?", self.number)
        if not rows:
            raise unknown_run(self.id)
        return unpack_definition(rows[0][0])

    def view_of(self, row: JobRow) -> JobSnapshot:
        """A job that was left unsettled counts as cancelled, but for a question or timer that a resume would find."""
        status, error, error_kind = row.status, row.error, row.error_kind
        still_waits = KINDS[row.kind].only_waits and self.status not in ENDED
        is_unsettled = status not in ENDED or (status == "cancelled" and error is None)  # if withdrawn from outside
        if is_unsettled and not still_waits and not self.is_at_work:
            status, error, error_kind = "cancelled", f"its run was {self.status}", "cancelled"
        id = f"{self.id}:{row.path}" if row.details.has_conversation else None
        limited = row.details.limited if status == "completed" else None
        return JobSnapshot(
            row.name, row.path, row.kind, cast(JobStatus, status), row.usage, error, error_kind,
            row.created_at, row.started_at, row.ended_at, id, row.reused, row.reason, row.details.cuts,
            row.details.citations, limited, row.output,
        )  # fmt: skip

    # Some of its jobs

    def job(self, path: str) -> JobRow | None:
        """The latest row of any attempt, with its conversation."""
        ids = self._latest_ids([path])
        return next(iter(self._jobs_with(ids, conversations=True)), None)

    def jobs_named(self, paths: Iterable[str]) -> list[JobRow]:
        """The latest row of each, of any attempt, in start order and without its conversation."""
        return self._jobs_with(self._latest_ids(list(paths)))

    @repeated
    def _latest_ids(self, paths: Collection[str]) -> list[int]:
        sources = self.sources
        with self._tables.database.read() as db:
            return latest_ids(db, self.number, sources, paths)

    def _jobs_with(self, ids: Sequence[int], *, conversations: bool = False) -> list[JobRow]:
        rows = []
        for some in chunks(ids):
            where = f"jobs.id IN ({marks(len(some))})"
            rows += self._tables.jobs(where, *some, first=self._first, conversations=conversations)
        return rows

    def jobs_at(self, positions: Sequence[int], *, conversations: bool = False) -> dict[int, JobRow]:
        ids = [self._first + position for position in positions if 0 <= position <= self._latest[1] - self._first]
        return {row.position: row for row in self._jobs_with(ids, conversations=conversations)}

    def positions(self, *, only_agents: bool) -> Sequence[int]:
        count = self.next_position()
        if not only_agents and count == self.summary.jobs == self.endings.total():  # so none is missing
            return range(count)
        found = array("q")
        sql = f"SELECT id FROM jobs WHERE {_LATEST} AND {IS_AGENT if only_agents else '1 = 1'} ORDER BY id"
        for start in range(self._first, self._first + count, _IDS_AT_ONCE):
            found.extend(id - self._first for (id,) in self._tables.all(sql, start, start + _IDS_AT_ONCE - 1))
        return found

    # Its questions

    def question_rows(self, limit: int | None = None) -> list[JobRow]:
        """Those of the first open questions, or of all."""
        return self._open_questions("ORDER BY jobs.id" + _limit(limit))

    def questions_named(self, paths: Iterable[str]) -> dict[str, JobRow]:
        """Those of these that are open."""
        rows = []
        for some in chunks(list(map(key, paths))):
            rows += self._open_questions(f"AND jobs.path IN ({marks(len(some))})", *some)
        return {row.path: row for row in rows}

    def count_questions(self) -> int:
        """The open ones. It reads only indexes."""
        if self.status in ENDED:
            return 0
        sql = f"SELECT count(*) FROM jobs WHERE {_IS_OPEN}"
        return int(self._tables.all(sql, self.number, _first_open_id(self))[0][0])

    def _open_questions(self, more: str, *values: Any) -> list[JobRow]:
        if self.status in ENDED:
            return []
        return self._tables.jobs(f"{_IS_OPEN} {more}", self.number, _first_open_id(self), *values, first=self._first)

    def answered(self, limit: int | None = None) -> list[tuple[JobRow, GivenAnswer]]:
        """The first questions whose answer is stored, and which no driver has got back to."""
        if self.status in ENDED:
            return []
        sql = f"SELECT jobs.id, value FROM {ANSWERED_QUESTIONS} ORDER BY jobs.id{_limit(limit)}"
        answers = {id: GivenAnswer(*loads(value)[1:]) for id, value in self._tables.all(sql, self.number)}
        return [(row, answers[self._first + row.position]) for row in self._jobs_with(list(answers))]

    def count_answered(self) -> int:
        if self.status in ENDED:
            return 0
        return int(self._tables.all(f"SELECT count(*) FROM {ANSWERED_QUESTIONS}", self.number)[0][0])

    @cached_property
    def untaken_answers(self) -> dict[str, GivenAnswer]:
        """The answers of all those, by path."""
        sql = f"SELECT value FROM {ANSWERED_QUESTIONS}"
        stored = [] if self.status in ENDED else [loads(value) for (value,) in self._tables.all(sql, self.number)]
        return {path: GivenAnswer(*answer) for path, *answer in stored}

    # How it stands

    def is_being_cancelled(self) -> bool:
        sql = "SELECT 1 FROM runs WHERE number = ? AND cancel = 1"
        return self.live and bool(self._tables.all(sql, self.number))

    def draft_of(self, path: str) -> dict[str, str]:
        """The `text` and `reasoning` of a job's reply, as far as it has arrived."""
        draft: dict[str, str] = {}
        for piece in self.news_after(2**62, 0)[1] or ():
            if piece.path == path:
                draft[piece.kind] = ("" if piece.is_first else draft.get(piece.kind, "")) + piece.data["text"]
        return draft

    @repeated
    def is_pause_over(self) -> bool:
        """Whether an answer is waiting for the run's driver, or may have been taken since this snapshot."""
        with self._tables.database.read() as db:
            if is_answered(db, self._row):
                return True
        return self.is_outdated()  # asked second, so an answer that is taken between the two is not missed

    def is_outdated(self) -> bool:
        """Whether the run has been written since this snapshot."""
        return self._tables.all("SELECT updated FROM runs WHERE number = ?", self.number) != [(self._row.updated_at,)]

    # All its jobs, without reading their JSON

    def next_position(self) -> int:
        ((last,),) = self._tables.all(f"SELECT max(id) FROM jobs WHERE {_LATEST}", *self._latest)
        return 0 if last is None else int(last + 1 - self._first)

    def has_subflows(self) -> bool:
        return bool(self._tables.all(f"SELECT 1 FROM jobs WHERE {_LATEST} AND {IS_SUBFLOW} LIMIT 1", *self._latest))

    def headings(self, first: int = 0, end: int | None = None) -> list[JobHeading]:
        """Those at these positions, in start order."""
        return self._headings(_LATEST, first, end)

    def headings_outside_maps(self) -> list[JobHeading]:
        spans, where = self.summary.overview.spans, f"{_LATEST} AND {IS_OUTSIDE_MAPS}"
        if spans is None or self.has_earlier_jobs:
            return self._headings(where, 0, None)
        return [heading for first, end in spans for heading in self._headings(where, first, end)]

    def _headings(self, where: str, first: int, end: int | None) -> list[JobHeading]:
        sql = f"SELECT jobs.id - ?, {PATH}, jobs.kind, jobs.status FROM {JOINED} WHERE {where} ORDER BY jobs.id"
        return list(map(JobHeading._make, self._tables.all(sql, self._first, *self._ids_at(first, end))))

    def find_positions(
        self,
        first: int,
        end: int | None,
        statuses: Sequence[str] = (),
        origin: str | None = None,
        prefix: str = "",
        part: str = "",
        limit: int = 2**31 - 1,
    ) -> list[int]:
        """Of the jobs that fit, in start order.

        Args:
            origin: One of `ORIGINS`.
            prefix: Of their paths.
            part: Of their paths, in any letter case.
        """
        conditions: list[str] = [_LATEST]
        parameters: list[Any] = []
        if statuses:
            conditions.append(f"jobs.status IN ({marks(len(statuses))})")
            parameters += statuses
        if origin is not None:
            condition, patterns = _has_origin(origin)
            conditions.append(condition)
            parameters += patterns
        if prefix:
            conditions.append(f"substr({PATH}, 1, {len(key(prefix)):d}) = ?")
            parameters.append(key(prefix))
        jobs = f"FROM {JOINED} WHERE {' AND '.join(conditions)} ORDER BY jobs.id"
        if not part:
            found = self._tables.all(f"SELECT jobs.id {jobs} LIMIT ?", *self._ids_at(first, end), *parameters, limit)
            return [id - self._first for (id,) in found]

        # A database knows the letter case of ASCII alone, or of its own locale.
        wanted, end = caseless(key(part)), self.next_position() if end is None else end
        spans = (self._ids_at(start, min(start + _IDS_AT_ONCE, end)) for start in range(first, end, _IDS_AT_ONCE))
        rows = (row for span in spans for row in self._tables.all(f"SELECT jobs.id, {PATH} {jobs}", *span, *parameters))
        return list(islice((id - self._first for id, path in rows if wanted in caseless(path)), limit))

    def count_new(self) -> int:
        condition, patterns = _has_origin("new")
        sql = f"SELECT count(*) FROM {JOINED} WHERE {_LATEST} AND {condition}"
        return int(self._tables.all(sql, *self._latest, *patterns)[0][0])

    def _ids_at(self, first: int, end: int | None) -> tuple[int, int]:
        highest = self._latest[1]
        return self._first + first, highest if end is None else min(self._first + end - 1, highest)

    # What the next attempt is served from

    @cached_property
    @repeated
    def sources(self) -> list[int]:
        with self._tables.database.read() as db:
            return sources_of(db, self.number)

    @cached_property
    @repeated
    def lineage(self) -> Lineage:
        with self._tables.database.read() as db:
            return read_lineage(db, self.number)

    # Events

    def as_event(self, stored: StoredEvent) -> Event:
        return Event(stored.type, self.id, stored.path, stored.time, stored.data, self.tool_call_id, stored.number)

    def live_event(self, type: str, path: str, data: dict[str, Any]) -> Event:
        """One that is not stored, so it has no number, and its time is now."""
        return Event(type, self.id, path, self._tables.time(), data, self.tool_call_id)

    @repeated
    def events_after(self, after: int) -> list[StoredEvent]:
        """Those of the next few commits. There are none only at the end."""
        with self._tables.database.read() as db:
            return self._next_events(db, after)[0]

    @repeated
    def news_after(self, event: int, draft: int) -> tuple[list[StoredEvent], list[Piece] | None]:
        """The same, and the new pieces of the replies that are arriving. Those are `None` until the last events."""
        with self._tables.database.read() as db:
            events, are_last = self._next_events(db, event)
            if not are_last:
                return events, None
            return events, read_drafts(db, self.number, draft) if self._row.has_driver else []

    def _next_events(self, db: Transaction, after: int) -> tuple[list[StoredEvent], bool]:
        sql = "SELECT upto, data FROM events WHERE run = ? AND upto > ? ORDER BY upto LIMIT ?"
        commits = db.execute(sql, (self.number, after, _COMMITS_AT_ONCE)).fetchall()
        events = [event for commit in commits for event in unpack_events(*commit) if event.number > after]
        return events, len(commits) < _COMMITS_AT_ONCE

    def find_events(self, types: Sequence[str], after: int = 0, limit: int | None = None) -> list[StoredEvent]:
        """Those of these types, or of any type if none is given."""
        return list(islice(self.scan_events(types, after), limit))

    def scan_events(self, types: Sequence[str], after: int = 0) -> Iterator[StoredEvent]:
        """The same, read as they are needed."""
        while commits := self._commits(types, "upto > ? ORDER BY upto", after):
            for commit in commits:
                yield from (event for event in _events_in(commit, types) if event.number > after)
            after = commits[-1][0]

    def scan_events_back(self, types: Sequence[str], before: int) -> Iterator[StoredEvent]:
        """Newest first."""
        sql = "SELECT min(upto) FROM events WHERE run = ? AND upto >= ?"
        upto = self._tables.all(sql, self.number, before)[0][0] or before
        while commits := self._commits(types, "upto <= ? ORDER BY upto DESC", upto):
            for commit in commits:
                yield from (event for event in reversed(_events_in(commit, types)) if event.number < before)
            upto = commits[-1][0] - 1

    def _commits(self, types: Sequence[str], rest: str, number: int) -> list[Any]:
        # The patterns only spare the parsing of commits that can't hold one.
        may_hold_one = " OR ".join(["types LIKE ?"] * len(types)) or "1 = 1"
        sql = f"SELECT upto, data FROM events WHERE run = ? AND ({may_hold_one}) AND {rest} LIMIT ?"
        return self._tables.all(sql, self.number, *map(events_pattern, types), number, _COMMITS_SEARCHED_AT_ONCE)

    # Messages

    def unread_messages(self, row: JobRow) -> list[str]:
        """What was sent to this agent and is not in its conversation, oldest first."""
        if row.reused or not KINDS[row.kind].calls_model:
            return []
        agent, unread = AgentDetails.of(row), []
        is_listening = row.status not in ENDED and agent.takes_messages
        for message, reached in self._messages:
            may_come = is_listening and (agent.is_by_model or not message.is_from_model)
            is_pending = reached is None or (is_glob(message.pattern) and message.pattern not in reached)
            is_its = row.path in (reached or ()) or (may_come and is_pending and fits(row.path, message.pattern))
            if is_its and message.number not in agent.messages_read:
                unread.append(message.text)
        return unread

    @cached_property
    def _messages(self) -> list[tuple[SentMessage, set[str] | None]]:
        """Those that were not refused, with the paths that each has reached, if the run's driver has decided."""
        stored = self._tables.messages(self.number, only_undecided=False)
        kept = [(each, outcome) for each, outcome in stored if not each.cancels and not isinstance(outcome, str)]
        return [(each, None if outcome is None else set(outcome)) for each, outcome in kept]


class PagedJobs:
    """The `JobSource` of a large run. It reads the store whenever it is used."""

    def __init__(self, run: RunSnapshot) -> None:
        self._run = run
        self._positions: dict[bool, Sequence[int]] = {}
        self._ahead: dict[str, JobSnapshot] = {}
        self._next = 0

    def positions(self, *, only_agents: bool) -> Sequence[int]:
        if only_agents not in self._positions:
            self._positions[only_agents] = self._run.positions(only_agents=only_agents)
        return self._positions[only_agents]

    def read(self, positions: Sequence[int]) -> list[JobSnapshot]:
        return list(map(self._run.view_of, self._run.jobs_at(positions).values()))

    def find(self, path: str) -> JobSnapshot | None:
        """It reads ahead while paths are asked for in start order."""
        if path not in self._ahead:
            rows = [row for row in self._run.jobs_named([path]) if row.position >= 0]
            if not rows:
                return None
            position = rows[0].position
            if 0 <= position - self._next < PAGE:
                jobs = self.read(range(position, position + PAGE))
            else:
                jobs = [self._run.view_of(rows[0])]
            self._ahead, self._next = {job.path: job for job in jobs}, position + len(jobs)
        return self._ahead.get(path)

    def counts(self) -> tuple[Counter[str], int]:
        overview, agents = self._run.summary.overview, Counter[str]()
        for status, count in overview.agents.items():
            agents[status if status in ENDED or self._run.is_at_work else "cancelled"] += count
        return agents, overview.reused

    def failed(self) -> Iterator[JobSnapshot]:
        return iter(self._failures)

    @cached_property
    def _failures(self) -> list[JobSnapshot]:
        if not self._run.endings["failed"]:
            return []
        return self.read(self._run.find_positions(0, None, ["failed"], limit=FAILURES_AT_HAND))


def preload(tables: Tables, runs: Sequence[RunSnapshot]) -> None:
    """Read every run's questions, and all the rest of each run in turn that still fits in `PRELOADED_ROWS`."""
    questions = _read_questions(tables, runs)
    room, small = PRELOADED_ROWS, []
    for run in runs:
        run.questions = questions_in(questions[run.number])
        if (size := 1 + run.summary.jobs) <= room:
            room -= size
            small.append(run)
    results, artifacts, jobs = _read_results(tables, small), _read_artifacts(tables, small), _read_jobs(tables, small)
    for run in small:
        run.result = results.get(run.number)
        run.artifacts = artifacts[run.number]
        run.job_table = LoadedJobs(map(run.view_of, jobs[run.number]))


# Each of these reads one part of several runs, and gives it by the run's number.


def _read_results(tables: Tables, runs: Sequence[RunSnapshot]) -> dict[int, Any]:
    completed = [run.number for run in runs if run.status == "completed"]
    sql = "SELECT run, result FROM definitions WHERE result IS NOT NULL AND run IN ({})"
    return {number: loads(result) for number, result in tables.all_among(sql, completed)}


def _read_artifacts(tables: Tables, runs: Sequence[RunSnapshot]) -> defaultdict[int, dict[str, dict[str, Any]]]:
    rows = tables.all_among("SELECT run, name, data FROM artifacts WHERE run IN ({})", [run.number for run in runs])
    found: defaultdict[int, dict[str, dict[str, Any]]] = defaultdict(dict)
    for number, _, data in sorted(rows):
        reference = loads(data)
        if not reference.get("attachment"):
            found[number][reference["artifact"]] = reference
    return found


def _read_jobs(tables: Tables, runs: Sequence[RunSnapshot]) -> defaultdict[int, list[JobRow]]:
    found: defaultdict[int, list[JobRow]] = defaultdict(list)
    for some in chunks([run for run in runs if run.summary.jobs], 50):
        where = " OR ".join([f"({_LATEST})"] * len(some))
        bounds = [bound for run in some for bound in (_first_id(run), ids_of(run.number)[1])]
        for row in tables.jobs(where, *bounds):
            found[row.position // SERIALS].append(row)
    return found


def _first_id(run: RunSnapshot) -> int:
    return ids_of(run.number)[0] + run.summary.first_serial


def _first_open_id(run: RunSnapshot) -> int:
    """An earlier attempt's questions count as open until the latest has got as far as a pause."""
    return _first_id(run) if run.status == "paused" else 0


def _read_questions(tables: Tables, runs: Sequence[RunSnapshot]) -> defaultdict[int, list[JobRow]]:
    unended = {run.number: run for run in runs if run.status not in ENDED}
    found: defaultdict[int, list[JobRow]] = defaultdict(list)
    for numbers in chunks(list(unended)):
        for row in tables.jobs(f"{IS_OPEN_QUESTION} AND jobs.run IN ({marks(len(numbers))})", *numbers):
            run = unended[row.position // SERIALS]
            if row.position >= _first_open_id(run):
                found[run.number].append(row)
    return found


def questions_in(rows: Iterable[JobRow]) -> dict[str, Question]:
    asked = {row.path: QuestionDetails.of(row) for row in rows}
    return {path: Question(path, each.question or "", each.schema) for path, each in asked.items()}


def caseless(text: str) -> str:
    """For a search that minds neither letter case nor how an accent is encoded."""
    return unicodedata.normalize("NFC", text.casefold())


def _has_origin(origin: str) -> tuple[str, list[str]]:
    """A condition, and its parameters."""
    if origin == "new":  # while a job is queued, an older run may yet serve it
        has_begun = f"NOT {IS_SUBFLOW} AND jobs.source IS NULL AND jobs.status <> 'queued'"
        return f"{has_begun} AND jobs.data NOT LIKE ? AND jobs.data NOT LIKE ?", list(ORIGIN_PATTERNS.values())
    was_served = "jobs.source IS NOT NULL OR" if origin == "reused" else ""
    return f"NOT {IS_SUBFLOW} AND ({was_served} jobs.data LIKE ?)", [ORIGIN_PATTERNS[origin]]


def _events_in(commit: tuple[int, Any], types: Sequence[str]) -> list[StoredEvent]:
    return [event for event in unpack_events(*commit) if not types or event.type in types]


def _limit(rows: int | None) -> str:
    return "" if rows is None else f" LIMIT {rows:d}"
