"""What `ctx.agent` needs from the store: a conversation to continue, or an artifact to attach.

`ctx.agent` is synchronous, and the event loop never waits for the store. So a job that needs a read is made LOADING,
and an id that the store doesn't know becomes its failure.
"""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from subflows.core.jobs.tree import Run
from subflows.core.rows import JobRow
from subflows.core.sessions.state import session_of

T = TypeVar("T")


class NotReadYet(Exception):
    def __init__(self, read: Future[Any]) -> None:
        self.read = read


class StoreReads:
    """The reads of one call. Each is made once, and raises `NotReadYet` until it has been answered."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._archive = session_of(run).services.archive
        self._owner = session_of(run).owner
        self._reads: dict[tuple[object, ...], Future[Any]] = {}

    def job(self, run_id: str, path: str) -> JobRow | None:
        return None if self._archive is None else self._read(self._archive.find_job, self._owner, run_id, path)

    def conversation(self, row_id: int) -> JobRow | None:
        return None if self._archive is None else self._read(self._archive.find_conversation, row_id)

    def content(self, sha256: str) -> bytes | None:
        """The bytes of an artifact or attachment that the run's owner has."""
        held = held_content(self._run, sha256)
        if held is not None or self._archive is None:
            return held
        return self._read(self._archive.find_blob, self._owner, sha256)

    def _read(self, find: Callable[..., Future[T]], *key: object) -> T:
        if key not in self._reads:
            self._reads[key] = find(*key)
            raise NotReadYet(self._reads[key])  # even if it is done, so that no race decides what the call does
        read: Future[T] = self._reads[key]
        if not read.done():
            raise NotReadYet(read)
        return read.result()


def held_content(run: Run, sha256: str) -> bytes | None:
    """Bytes that this run or another of its session has in memory."""
    if sha256 in run.artifacts.blobs:
        return run.artifacts.blobs[sha256]
    return session_of(run).held_content(sha256)


async def read_content(run: Run, sha256: str) -> bytes | None:
    """As `StoreReads.content`, for a job that has a task to wait in."""
    held, archive = held_content(run, sha256), session_of(run).services.archive
    if held is not None or archive is None:
        return held
    return await run.tasks.result_of(archive.find_blob(session_of(run).owner, sha256))
