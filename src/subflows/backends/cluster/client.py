"""The backend of a session whose runs are run by workers."""

from __future__ import annotations

import contextlib
import contextvars
import logging
import secrets
from collections.abc import AsyncIterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from subflows.agents.registry import Registry
from subflows.backends.cluster.addresses import CONNECT_SECONDS, address_of, check_store, queue_of
from subflows.backends.cluster.following import FollowedEvents, Follower
from subflows.backends.cluster.remote_runs import RemoteRun
from subflows.backends.requests import RunRequest
from subflows.backends.stored import NextAttempt, StoredBackend
from subflows.core import values
from subflows.core.errors import StoreError, SubflowsError, UsageError
from subflows.core.events.readers import Event
from subflows.core.records import WorkflowRecord
from subflows.core.scheduling.tasks import Signal, Tasks
from subflows.core.sessions.state import SessionRun, SessionState
from subflows.models.traits import is_model
from subflows.models.wire.loop import LoopThread
from subflows.store.async_store import POLL_SECONDS
from subflows.store.rows import Lease, id_of
from subflows.store.store import Store

if TYPE_CHECKING:
    from temporalio.client import Client

logger = logging.getLogger("subflows")

LEAVING_SECONDS = 30
"""How long a caller that is leaving waits for a worker to act on a cancel, which is stored and holds anyway."""


class ClusterBackend(StoredBackend):
    has_workers = True

    def __init__(self, registry: Registry, store: Any, url: str) -> None:
        self.address = address_of(url)
        check_store(store)
        super().__init__(registry, Store(store))
        self.starting: set[Signal] = set()
        self.opened = contextlib.AsyncExitStack()

    async def open(self, tasks: Tasks) -> None:
        await super().open(tasks)
        self.opened.push_async_callback(super().aclose)
        self.thread = LoopThread()  # temporalio needs asyncio
        self.opened.push_async_callback(self.thread.aclose)
        self.follower = Follower(self.store)
        self.opened.push_async_callback(self.follower.aclose)
        self.client: Client = await self.thread.run(lambda _: self.address.connect(), _ignore)

    def admit(self, session: SessionState) -> None:
        if any(ledger.name is None for ledger in session.ledgers):
            raise UsageError(
                "a child session's budget can't cover runs on several workers. Give each run its own, in limits=, "
                "or give the child a budget=subflows.Budget(...)."
            )

    async def aclose(self) -> None:
        await self.opened.aclose()

    # Starting

    def check(self, request: RunRequest) -> None:
        if request.deps is not None:
            raise UsageError("deps can't travel to a worker. Give them in the worker's --app, and data as the input.")
        if any(is_model(options.get("model")) for options in (request.overrides or {}).values()):
            raise UsageError(
                "a model can't travel to a worker. Override with its name, and give the object in the worker's --app."
            )

    async def value(self, run: SessionRun, request: RunRequest) -> Any:
        assert isinstance(run, RemoteRun)
        value = await run.value(lambda: self._cancel_and_leave([run]))
        try:
            return values.from_shown(value, values.annotation_of(request.workflow, "return"))
        except ValueError:  # a workflow is not held to its annotation
            return value

    async def resume(self, session: SessionState, id: str, request: RunRequest) -> None:
        if earlier := _remote_run(session, id):  # it may have ended since the last look
            await self.follower.refresh(earlier)
        await self._check_ticket(session, id)
        await super().resume(session, id, request)

    async def _check_ticket(self, session: SessionState, id: str) -> None:
        """Workers do this too, in their own time."""
        run = await self.store.run(session.owner, id)
        lease = run.summary.lease
        if not run.live or lease is None or not lease.sent or lease.queue != queue_of(self.client, self.address):
            return
        from subflows.backends.cluster.audits import is_lost

        if await self.thread.run(lambda _: is_lost(self.client, lease.ticket), _ignore):
            await self.store.write(self.store.blocking.leases.orphan, run.number, lease.ticket)
            if remote := _remote_run(session, id):
                await self.follower.refresh(remote)

    async def _begin(self, attempt: NextAttempt) -> RemoteRun:
        """Hand it over in a task of its own, which no cancellation of the caller stops half way."""
        session = attempt.session
        await checkpoint_if_cancelled()
        session.check_open()
        finished = session.tasks.signal()
        self.starting.add(finished)
        outcome: list[RemoteRun | Exception] = []

        async def body() -> None:
            try:
                outcome.append(await self._hand_over(attempt))
            except Exception as error:
                outcome.append(error)
            finally:
                finish()

        def finish() -> None:
            self.starting.discard(finished)
            finished.set()

        session.tasks.spawn(body, contextvars.copy_context(), finish)
        try:
            await session.tasks.outlast(finished)
        except BaseException:
            await self._cancel_and_leave([remote for remote in outcome if isinstance(remote, RemoteRun)])
            raise
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]

    async def _hand_over(self, attempt: NextAttempt) -> RemoteRun:
        """Store the run as this process's, then tell Temporal. A crash in between leaves it `interrupted`."""
        store, request, earlier = self.store, attempt.request, attempt.earlier
        asked = {} if earlier is None else await store.read(lambda: earlier.questions)
        await store.look_at(attempt.definition.budgets)
        lease = Lease(queue_of(self.client, self.address), f"subflows-{secrets.token_hex(12)}", request.rerun)
        stored = await store.write(attempt.take, store.blocking, lease)
        error = await self.thread.run(lambda _: self._send(stored.number, lease.ticket), _ignore)
        is_the_clusters = await store.write(store.blocking.leases.settle, stored.number, lease.ticket, error)
        if error is not None and not is_the_clusters:
            raise error
        remote = RemoteRun(attempt.session, stored, request, asked)
        self.follower.add(remote)
        return remote

    async def _send(self, number: int, ticket: str) -> SubflowsError | None:
        from subflows.backends.cluster.tickets import WORKFLOW, Order

        try:
            await self.client.start_workflow(
                WORKFLOW,
                Order(number, self.address.heartbeat_timeout),
                id=ticket,
                task_queue=self.address.queue,
                static_summary=id_of(number),
                task_timeout=timedelta(seconds=min(self.address.heartbeat_timeout, 10)),
                rpc_timeout=timedelta(seconds=CONNECT_SECONDS),
            )
        except Exception as error:
            return self.address.unreachable(error)
        return None

    # Following

    async def wait(self, session: SessionState, id: str, paused: bool) -> WorkflowRecord:
        if (remote := _remote_run(session, id)) is None:
            return await super().wait(session, id, paused)
        if paused:
            await self.follower.refresh(remote)
        while not remote.done.is_set() and not (paused and remote.status == "paused"):
            await remote.changed()
        return WorkflowRecord(remote)

    async def inspect(self, session: SessionState, id: str) -> WorkflowRecord:
        await self._check_ticket(session, id)
        return await super().inspect(session, id)

    async def answer(self, session: SessionState, id: str, name: str, value: Any, reason: str | None) -> None:
        try:
            await super().answer(session, id, name, value, reason)
        finally:
            if remote := _remote_run(session, id):
                await self.follower.refresh(remote)

    def events(self, session: SessionState, id: str, after: int) -> AsyncIterator[Event]:
        remote = _remote_run(session, id)
        return super().events(session, id, after) if remote is None else FollowedEvents(self.follower, remote, after)

    # Ending

    async def cancel(self, session: SessionState, id: str) -> None:
        await self.store.cancel(session.owner, id)
        if remote := _remote_run(session, id):
            await self.follower.refresh(remote)

    async def cancel_all(self, session: SessionState) -> None:
        await self._cancel([remote for remote in _live(session) if not remote.detached])

    async def _cancel(self, remotes: list[RemoteRun]) -> None:
        """Asks again and again, because a run whose worker dies meanwhile is then ended from here."""
        while remotes := [remote for remote in remotes if not remote.done.is_set()]:
            for remote in remotes:
                await self.store.write(self.store.blocking.cancel, remote.session.owner, remote.id)
            await self.follower.refresh(*remotes)
            if not all(remote.done.is_set() for remote in remotes):
                await anyio.sleep(POLL_SECONDS)

    async def _cancel_and_leave(self, remotes: list[RemoteRun]) -> None:
        with anyio.move_on_after(LEAVING_SECONDS, shield=True):
            try:
                await self._cancel(remotes)
            except StoreError as error:
                logger.warning("runs may go on in the cluster, since they could not be cancelled: %s", error)

    async def leave(self, session: SessionState) -> None:
        family = list(session.family())
        session.refuse_runs()
        try:
            await self._stop_recovering(session)
            for finished in list(self.starting):
                await session.tasks.outlast(finished)
            remotes = [remote for each in family for remote in _live(each)]
            for remote in remotes:
                remote.session.outbox.abandon(remote.id)
            with anyio.CancelScope(shield=True), contextlib.suppress(StoreError):
                await self.follower.refresh(*remotes)
            if not session.services.suspends:  # else they simply go on
                attached = [each for each in remotes if not each.detached and each.status != "paused"]
                await self._cancel_and_leave(attached)
        finally:
            for remote in [remote for each in family for remote in _live(each)]:
                remote.drop()
            await session.aclose()


def _ignore(piece: None) -> None:
    """No call to Temporal streams."""


def _remote_run(session: SessionState, id: object) -> RemoteRun | None:
    run = session.runs.get(id) if isinstance(id, str) else None
    return run if isinstance(run, RemoteRun) else None


def _live(session: SessionState) -> list[RemoteRun]:
    return [remote for id in session.live if (remote := _remote_run(session, id))]
