"""The journal: what a live run has done since its last commit."""

from __future__ import annotations

import contextlib
import copy
import itertools
import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

from subflows.core import values
from subflows.core.bills import Forecast
from subflows.core.errors import StoreError, UsageError
from subflows.core.events.readers import flatten
from subflows.core.jobs import messages
from subflows.core.jobs.log import DELTAS, Stream
from subflows.core.jobs.messages import SentMessage
from subflows.core.jobs.states import JobState
from subflows.core.jobs.tree import Job, Run
from subflows.core.jobs.waits import Wait
from subflows.core.kinds import KINDS
from subflows.core.results import Result, cause_of
from subflows.core.rows import JobRow, Stamp
from subflows.core.scheduling.open_batches import OpenBatches
from subflows.core.scheduling.tasks import Callback
from subflows.core.sessions.notifications import NOTIFIED
from subflows.core.sessions.state import session_of
from subflows.core.usage import Usage
from subflows.store.coordination.messages import Outcome
from subflows.store.format import codec
from subflows.store.format.drafts import DRAFT_SECONDS, DraftWriter
from subflows.store.format.job_rows import JobWriter, JobWriting, ids_of, origin_of
from subflows.store.format.tables import Batch
from subflows.store.overviews import Overview, OverviewBuilder
from subflows.store.reading.snapshots import RunSnapshot
from subflows.store.rows import Raised

FORECAST_SECONDS = 1
JOBS_AT_ONCE = 1000
"""Of those that nobody waits for, in one batch. Packing them holds the event loop for some tens of milliseconds."""

_NO_WRITER = JobWriter(0, "")  # for a journal that has closed
_NO_BUILDER = OverviewBuilder(Overview())


class _Committer(Protocol):
    """The group commit, in `commits.py`."""

    dirty: dict[RunJournal, None]

    def add(self, journal: RunJournal, urgent: bool) -> None: ...
    def abandon(self, journal: RunJournal) -> None: ...


class RunJournal:
    """The `Journal` of one attempt of one run."""

    def __init__(self, committer: _Committer, run: Run, stored: RunSnapshot) -> None:
        self.committer = committer
        self.run = run
        self._stored = stored
        self.number = stored.number
        self.attempt = stored.attempt
        overview = copy.deepcopy(stored.summary.overview)
        self.summary = replace(stored.summary, forecast=None, overview=overview)  # as of the last batch
        self._overview_builder = OverviewBuilder(overview)
        self.entries = 0  # of this attempt's log, read so far
        self._signals = 0  # from other processes, whose answers and messages have been read
        self.jobs: dict[Job, None] = {}  # that have changed
        self._unfinished: dict[Job, JobWriting | None] = {}  # whose rows are not final
        self.races: dict[str, str] = {}
        self.artifacts: list[tuple[dict[str, Any], bytes | None]] = []
        self.waiting: list[tuple[Job | None, Callback]] = []
        self.sent: list[tuple[Job | None, Callback]] = []
        self.last: Batch | None = None  # made when the run was parked
        self.closed = False
        self.error: StoreError | None = None
        self._first_id = ids_of(self.number)[0] + stored.summary.first_serial
        self._writer = JobWriter(self.number, stored.lineage.family)
        self._drafts: DraftWriter | None = None
        self._cancel_drafts_timer: Callback | None = None
        self._decided: set[int] = set()  # the numbers of the messages that have an outcome
        self._outcomes: list[tuple[str, int]] = []  # those that are not yet written
        self._is_setback = False
        run.root.carry(stored.summary.usage, stored.summary.charged)
        self._open_batches = run.local(OpenBatches)
        self._open_batches.carry(stored.summary.batches, stored.summary.batched_requests)
        savings = replace(stored.summary.savings, reuse=0.0)  # each attempt is served again
        run.store_in(stored.id, self, stored.summary.events, savings)
        self._forecast_due = run.tasks.now() + FORECAST_SECONDS
        self._forecast_of: tuple[int, Usage] | None = None  # the run's jobs and usage at the last forecast
        run.root.watch(self._drop_requests)

    def _drop_requests(self, root: Job) -> None:
        """A session keeps its ended runs for their records, and the store has the rest."""
        self._writer, self._drafts, self._overview_builder = _NO_WRITER, None, _NO_BUILDER
        self._unfinished = {}
        if self._cancel_drafts_timer is not None:
            self._cancel_drafts_timer()
        if self.error is None:
            for job in (root, *self.run.jobs.values()):
                if not self.run.parked or job.status == "completed":
                    job.drop_request(self._first_id + job.order)

    def note(self, job: Job) -> None:
        if not self.closed:
            if job.ending is None and job not in self._unfinished:
                self._unfinished[job] = None
            if job in self._unfinished:
                self.jobs[job] = None
            if self not in self.committer.dirty:
                self.committer.add(self, False)

    def commit(self, job: Job | None, then: Callable[[], object]) -> None:
        if self.error is not None:
            if job is not None:
                job.commit_failed(self.error)
            then()
            return
        self.waiting.append((job, then))
        if job is not None and not self.closed:
            self.jobs[job] = None
        self.committer.add(self, True)

    def note_source(self, job: Job, row: JobRow, *, is_foreign: bool) -> None:
        self._unfinished[job] = JobWriting(origin_of(row, is_foreign=is_foreign))

    def snapshot(self) -> RunSnapshot:
        return self._stored

    @property
    def seen(self) -> Stamp:
        """Up to which it needs no answer again."""
        return self.attempt, self._signals

    def is_behind(self, signals: int) -> bool:
        return self._signals != signals

    def caught_up(self, signals: int) -> None:
        self._signals = signals

    def choose(self, race: str, winner: str) -> None:
        self.races[race] = winner
        self.note(self.run.root)

    def keep(self, reference: dict[str, Any], data: bytes | None) -> None:
        self.artifacts.append((reference, data))

    def draft(self, stream: Stream[Job]) -> None:
        if self.closed:
            return
        if self._drafts is None:
            self._drafts = DraftWriter(self.attempt)
        self._drafts.note(stream)
        if self._cancel_drafts_timer is None:
            self._cancel_drafts_timer = self.run.tasks.timer(DRAFT_SECONDS, self._write_drafts)

    def _write_drafts(self) -> None:
        self._cancel_drafts_timer = None
        if not self.closed and self._drafts is not None and self._drafts.gather():
            self.committer.add(self, True)

    def receive(self, stored: list[tuple[SentMessage, Outcome | None]]) -> None:
        """Pass stored messages on to the run, and decide whom the new ones reach."""
        for message, outcome in stored:
            if self.closed or message.number in self._decided:
                continue
            self._decided.add(message.number)
            if outcome is None:
                try:
                    outcome = messages.deliver(self.run, message)
                except UsageError as refusal:
                    outcome = str(refusal)
                self._outcomes.append((codec.dumps(outcome), message.number))
                self.committer.add(self, True)
            elif isinstance(outcome, list) and not message.cancels:
                self.run.local(messages.Inboxes).put(message, outcome)

    def park(self, *, is_setback: bool = False) -> None:
        """Leave the run in the store as it is now, with no driver. A setback counts among its tries."""
        if self.closed:
            return
        run, status = self.run, "paused" if self.run.activity.still else "running"
        if status == "paused" and not run.activity.paused:
            run.emit("run.paused", run.root)
        self.jobs.update((job, None) for job in run.jobs.values() if job.has_task and KINDS[job.kind].calls_model)
        self._is_setback = is_setback
        self.last = self._batch(status, release=True)
        self.closed = True
        run.leave_as("paused" if status == "paused" else "interrupted")
        self.committer.add(self, True)

    def take(self) -> Batch | None:
        if len(self.jobs) > JOBS_AT_ONCE and not self.closed:
            return self._take_some()
        self.sent, self.waiting = self.waiting, []
        if self.closed:
            last, self.last = self.last, None
            return last
        ending = self.run.root.ending
        self.closed = ending is not None
        return self._batch(self.run.status if ending is None else ending.status, release=self.closed)

    def _take_some(self) -> Batch:
        """The oldest of a burst of changes, and the results that are waited for. All else waits for the last batch."""
        waiting, self.waiting, self.sent = self.waiting, [], []
        jobs = dict.fromkeys(itertools.islice(self.jobs, JOBS_AT_ONCE))
        for job, then in waiting:
            if job is not None and KINDS[job.kind].calls_model:
                jobs[job] = None
                self.sent.append((job, then))
            else:
                self.waiting.append((job, then))
        for job in jobs:
            self.jobs.pop(job, None)
        self.jobs[self.run.root] = None  # so that there is a next batch
        self.committer.add(self, True)
        batch = self._rows(jobs, "running", release=False)
        self._update_summary(batch, 0, None)
        batch.summary = codec.pack_summary(self.summary)
        return batch

    def _rows(self, jobs: dict[Job, None], status: str, release: bool) -> Batch:
        batch = Batch(self.number, self.attempt, status, "", release)
        spenders = [job for job in jobs if not KINDS[job.kind].has_jobs]
        for parent in dict.fromkeys(job.parent for job in spenders):  # their usage counts in every flow above
            jobs.update(dict.fromkeys(parent.lineage() if parent else ()))
        jobs.pop(self.run.root, None)
        for job in jobs:
            if job in self._unfinished and job.state is not JobState.LOADING:
                self._pack(job, batch)
        batch.jobs = self._writer.take()
        batch.races = [(self.number, race, codec.dumps(winner)) for race, winner in self.races.items()]
        batch.artifacts, self.artifacts, self.races = self.artifacts, [], {}
        batch.message_outcomes, self._outcomes = self._outcomes, []
        return batch

    def _batch(self, status: str, release: bool) -> Batch:
        run, root = self.run, self.run.root
        jobs, self.jobs = self.jobs, {}
        batch = self._rows(jobs, status, release)
        entries = list(run.events.since(self.entries))
        self.entries += len(entries)
        self._overview_builder.read(entries, run.job_table.counter.counts)
        events = [flatten(entry) for entry in entries if entry[0] not in DELTAS]  # the conversation has that
        if root.ending is not None:
            events.append(flatten(("run.ended", root, root.ended_at or 0, None)))
            batch.result = _as_json(root.ending.output) if root.ending.ok else None
            is_wanted = session_of(run).outbox.expects(run.id) or self.summary.lease is not None  # a worker can't know
            if is_wanted and status in NOTIFIED:
                self._notify(batch, None)
        batch.drafts = None if self._drafts is None else self._drafts.take()
        self._update_summary(batch, len(events), root.ending)
        batch.events = codec.pack_events(self.summary.events, events)
        batch.summary = codec.pack_summary(self.summary)
        return batch

    def _notify(self, batch: Batch, question: str | None) -> None:
        if self.summary.notifier is not None:
            batch.notifications.append((self.number, question, self.summary.notifier))

    def _tries(self, batch: Batch) -> int:
        if batch.status == "paused" or (batch.release and not self._is_setback):
            return 0
        if self.run.endings["completed"] > self.summary.most_completed:
            return 1
        return max(self.summary.tries, 1)

    def _update_summary(self, batch: Batch, new_events: int, ending: Result[Any] | None) -> None:
        run, root = self.run, self.run.root
        self.summary = replace(
            self.summary,
            is_open=not batch.release,
            tries=self._tries(batch),
            most_completed=max(self.summary.most_completed, run.endings["completed"]),
            usage=root.usage,
            charged=self.summary.charged if root.ledger is None else root.ledger.charged,
            events=self.summary.events + new_events,
            jobs=run.job_table.count,
            endings=dict(run.endings),
            last_rank=run.job_table.last_rank,
            savings=run.savings,
            forecast=self._forecast(),
            limited_by=run.limited_by,
            poll_seconds=min(run.activity.polls.values(), default=None),
            batches=tuple(self._open_batches.intents.values()),
            batched_requests=self._open_batches.awaited + self._open_batches.unreached,
        )
        if ending is not None:
            self.summary = replace(
                self.summary,
                ended_at=root.ended_at,
                error=ending.error,
                error_kind=ending.error_kind,
                raised=Raised.of(cause_of(ending)),
            )

    def _forecast(self) -> Forecast | None:
        """For other processes. Making one reads every job in memory, so it gets a hundredth of the time at most."""
        now, progress = self.run.tasks.now(), (self.run.job_table.count, self.run.root.usage)
        may_pause_without_one = self.run.questions and self.summary.forecast is None and progress != self._forecast_of
        if now < self._forecast_due and not may_pause_without_one:
            return self.summary.forecast
        self._forecast_of = progress
        forecast = self.run.forecast
        self._forecast_due = now + max(FORECAST_SECONDS, 100 * (self.run.tasks.now() - now))
        return forecast

    def _pack(self, job: Job, batch: Batch) -> None:
        row, id = job.row(self.attempt), self._first_id + job.order
        if isinstance(job, Wait) and job.void_answer is not None:
            batch.unanswered.append((self.number, codec.key(row.path), row.fingerprint, *job.void_answer))
        if isinstance(job, Wait) and job.is_newly_asked:
            self._notify(batch, row.path)
        writing = self._unfinished[job]
        if writing is None and job.ending is None and row.details.messages is not None:
            writing = self._unfinished[job] = JobWriting()
        try:
            self._writer.add(id, row, writing, is_served=job.reused)
        except ValueError as reason:
            error = StoreError(f"job {job.path!r} can't be stored: {reason}.")
            job.commit_failed(error)
            bare = JobRow(
                row.path, row.fingerprint, row.attempt, row.position, row.kind, "failed", row.name,
                row.created_at, row.started_at, row.ended_at, row.details.essentials(),
                error=str(error), error_kind="exception", item=row.item,
            )  # fmt: skip
            self._writer.add(id, bare, None)
        if job.ending is not None:
            del self._unfinished[job]

    def written(self, error: StoreError | None) -> None:
        done, self.sent = self.sent, []
        if error is not None and self.error is None:
            # Nothing more may be paid for that can't be kept.
            self.error, self.closed = error, True
            self.committer.abandon(self)
            done, self.waiting = done + self.waiting, []
            self.run.fail(error)
            for job, _ in done:
                if job is not None:
                    job.commit_failed(error)
        for _, then in done:
            then()


def _as_json(value: Any) -> str:
    """A run's result is only shown, never served, so one that isn't JSON is kept as it prints."""
    text = values.as_text(value)
    if not isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return codec.dumps(json.loads(text))
    return codec.dumps(text)
