"""A root session's way to its store: threads for the blocking calls, and an ear for other processes."""

from __future__ import annotations

import contextlib
import os
import re
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import anyio

from subflows.core.errors import StoreError, UsageError
from subflows.core.jobs import Job
from subflows.core.journal import JobRow
from subflows.core.records import WorkflowRecord
from subflows.core.replay import Replay
from subflows.core.runs import Run
from subflows.core.tasks import Signal, Tasks
from subflows.store.database import Database, repeated
from subflows.store.journal import Committer, RunJournal
from subflows.store.rows import ENDED, RunRow, id_of, number_of
from subflows.store.snapshots import StoredRun
from subflows.store.tables import Tables

T = TypeVar("T")

POLL_SECONDS = 0.1


def database_at(place: str | os.PathLike[str]) -> Database:
    if not isinstance(place, str | os.PathLike) or os.fspath(place).strip() in ("", ":memory:"):
        raise UsageError(f"store must be a file's path, a postgresql:// URL, or None for memory; got {place!r}.")
    scheme, marked, _ = os.fspath(place).partition("://")
    if not marked and re.match(r"postgres(ql)?:/", scheme, re.IGNORECASE):
        raise UsageError(
            "the store's URL has lost a slash. Give it as a string, not a Path: postgresql://host/database."
        )
    if not marked:
        from subflows.store.sqlite import SQLite

        return SQLite(place)
    if scheme.strip().lower() not in ("postgresql", "postgres"):
        raise UsageError(f"a store can't be a {scheme}:// address. Give a file's path, or a postgresql:// URL.")
    try:
        from subflows.store.postgres import PostgreSQL
    except ImportError as error:
        raise UsageError("a PostgreSQL store needs psycopg. Run: pip install 'subflows[postgres]'") from error
    return PostgreSQL(os.fspath(place))


def new_summary(name: str, tool_call_id: str | None) -> dict[str, Any]:
    return {
        "name": name, "tool_call_id": tool_call_id, "started_at": time.time(), "usage": (0, 0, 0.0), "events": 0,
        "jobs": {"all": 0},
    }  # fmt: skip


class _Rerun(Replay):
    """A cluster drives a run many times over. `rerun` forces each job once, whichever drive comes to it."""

    def __init__(self, rows: list[JobRow], winners: dict[str, str], rerun: Sequence[str], since: int | None) -> None:
        super().__init__(rows, winners, rerun)
        self.redone = {row.path for row in rows if since and row.attempt >= since and row.kind != "workflow"}

    def forces(self, job: Job) -> bool:
        return job.path not in self.redone and super().forces(job)


class AsyncStore:
    def __init__(self, database: Database, tasks: Tasks, work_home: Path | None = None) -> None:
        self.work_home = work_home
        self.tables = Tables(database)
        self.tasks = tasks
        self.writer = ThreadPoolExecutor(1, "subflows-store")
        self.reader = ThreadPoolExecutor(1, "subflows-store")  # so that no long read delays a commit
        self.committer = Committer(self.tables, tasks, self.writer)
        self.journals: weakref.WeakValueDictionary[int, RunJournal] = weakref.WeakValueDictionary()
        self.closed = threading.Event()
        self.listener: threading.Thread | None = None

    def _submit(self, thread: Executor, function: Callable[..., T], *args: Any) -> tuple[Future[T], Signal]:
        if self.closed.is_set():
            raise UsageError("the session is closed. Use its store inside its `async with` block.")
        done = self.tasks.signal()
        future = thread.submit(function, *args)
        future.add_done_callback(lambda _: self.tasks.from_thread(done.set))
        return future, done

    async def read(self, function: Callable[..., T], *args: Any) -> T:
        future, done = self._submit(self.reader, repeated(function), *args)
        await done.wait()
        return future.result()

    async def write(self, function: Callable[..., T], *args: Any) -> T:
        future, done = self._submit(self.writer, function, *args)
        await self.tasks.outlast(done)
        return future.result()

    async def open(self) -> None:
        try:
            await self.write(self.tables.database.open)
        except BaseException:
            await self.aclose()
            raise

    async def aclose(self) -> None:
        if self.closed.is_set():
            return

        def close() -> None:
            self.closed.wait()
            if self.listener is not None:
                self.listener.join()
            self.reader.shutdown()
            self.tables.database.close()

        future, done = self._submit(self.writer, close)
        self.closed.set()
        try:
            await self.tasks.outlast(done)
        finally:
            self.writer.shutdown()
        future.result()

    async def create(self, run: Run, definition: str, reuse: str | None, rerun: Sequence[str]) -> None:
        summary = new_summary(run.root.name, run.tool_call_id)
        source = None if reuse is None else number_of(reuse)
        if reuse is not None:
            await self.flush(reuse)
        await self._drive(run, lambda: self.tables.create(run.session.owner, definition, summary, source), reuse, rerun)

    async def claim(self, run: Run, id: str, definition: str, rerun: Sequence[str]) -> None:
        await self._drive(run, lambda: self.tables.claim(run.session.owner, number_of(id), definition), id, rerun)

    async def adopt(self, run: Run, row: RunRow) -> None:
        """Drive a cluster's run, which this process has taken up."""
        await self._drive(run, lambda: row, id_of(row.number), row.data["cluster"]["rerun"])

    async def _drive(self, run: Run, take: Callable[[], RunRow], earlier: str | None, rerun: Sequence[str]) -> None:
        """Take the run's row and load what it may be served from. The caller launches it without another `await`."""
        taken: list[RunRow] = []

        def load() -> None:
            taken.append(take())
            if earlier is not None:
                since = taken[0].data.get("cluster", {}).get("since")
                run.replay = _Rerun(*self.tables.history(taken[0].number), rerun, since)
                run.answers = self.tables.answers(taken[0].number)
                run.artifacts = self.tables.artifacts(taken[0].number)

        if self.listener is None and not self.closed.is_set():  # first, since it also hands back abandoned drives
            self.listener = threading.Thread(target=self._listen, name="subflows-store", daemon=True)
            self.listener.start()
        try:
            await self.write(load)
            run.session.check_open()
        except BaseException:
            self.tables.abandoned.update((row.number, row.attempt) for row in taken)
            raise
        run.id = id_of(taken[0].number)
        run.journal = self.journals[taken[0].number] = RunJournal(self.committer, run, taken[0])

    def _listen(self) -> None:
        while not self.closed.wait(POLL_SECONDS):
            with contextlib.suppress(StoreError):  # the next commit will meet it too, and has someone to tell
                for number, signals, cancel in self.tables.signals():
                    journal = self.journals.get(number)
                    if journal is not None and journal.signals != signals:
                        self._pass_on(journal.run, self.tables.answers(number), bool(cancel))
                        journal.signals = signals

    def _pass_on(self, run: Run, answers: dict[tuple[str, str], str], cancel: bool) -> None:
        self.tasks.from_thread(run.root.cancel if cancel else lambda: run.receive(answers))

    async def flush(self, id: str) -> None:
        """If the run is driven here, wait until the store shows all that it has done."""
        journal = self.journals.get(number_of(id))
        if journal is not None and not journal.run.done.is_set():
            done = self.tasks.signal()
            journal.commit(None, done.set)
            await done.wait()

    async def catch_up(self, run: Run) -> None:
        """Make a pause real: other processes can see it, and none of them has answered yet."""
        await self.flush(run.id)
        run.receive(await self.read(self.tables.answers, number_of(run.id)))

    async def run(self, owner: str | None, id: str) -> RunRow:
        await self.flush(id)
        return await self.read(self.tables.run, owner, number_of(id))

    async def record(self, row: RunRow) -> WorkflowRecord:
        return WorkflowRecord(await self.read(StoredRun(self.tables, row).load))

    async def records(self, owner: str | None, status: str | None, limit: int | None) -> list[WorkflowRecord]:
        if self.committer.dirty:
            await self.flush(next(iter(self.committer.dirty)).run.id)  # and with it every other
        found = await self.read(self.tables.runs, owner, status, limit, None)
        return [WorkflowRecord(StoredRun(self.tables, row)) for row in found]

    async def wait(self, owner: str | None, id: str, paused: bool) -> WorkflowRecord:
        while True:
            row = await self.run(owner, id)
            if row.status in (*ENDED, "interrupted"):
                return await self.record(row)
            # A pause whose answer is stored is as good as over.
            if paused and row.status == "paused" and not (row.live and await self.read(self.tables.answered, row)):
                return await self.record(row)
            await anyio.sleep(POLL_SECONDS)

    async def cancel(self, owner: str | None, id: str) -> None:
        while not await self.write(self.tables.cancel, owner, number_of(id)):  # noqa: ASYNC110 - another process
            await anyio.sleep(POLL_SECONDS)

    def live(self, owner: str | None, id: str) -> Run | None:
        """The run, if it is this owner's and any session of this root drives it."""
        journal = self.journals.get(number_of(id))
        return journal.run if journal and not journal.closed and journal.run.session.owner == owner else None

    async def answer(self, owner: str | None, id: str, path: str, request: str, text: str) -> None:
        await self.write(self.tables.answer, owner, number_of(id), path, request, text)

    # The `Archive` of a session's jobs

    def find_job(self, owner: str | None, run_id: str, path: str) -> Future[JobRow | None]:
        def find() -> JobRow | None:
            try:
                return self.tables.job(self.tables.run(owner, number_of(run_id)).number, path)
            except UsageError:
                return None

        return self._submit(self.reader, find)[0]

    def find_blob(self, owner: str | None, sha256: str) -> Future[bytes | None]:
        return self._submit(self.reader, self.tables.blob, owner, sha256)[0]
