"""The backend of a session whose runs are driven by workers."""

from __future__ import annotations

import contextlib
import contextvars
import json
import logging
import secrets
from collections.abc import AsyncIterator, Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from subflows import definitions
from subflows.agents.roster import Roster
from subflows.backends.memory import Call
from subflows.backends.stored import Stored
from subflows.cluster.addresses import CONNECT_SECONDS, address_of, check_store, queue_of
from subflows.cluster.following import FollowedEvents, Follower
from subflows.cluster.mirrors import Mirror
from subflows.core import values
from subflows.core.errors import StoreError, SubflowsError, UsageError
from subflows.core.events import Event
from subflows.core.flows import arguments_for, name_of
from subflows.core.hosts import Host
from subflows.core.limits import given, override
from subflows.core.records import WorkflowRecord
from subflows.core.tasks import Signal
from subflows.models.loop import LoopThread
from subflows.store.handovers import Handovers
from subflows.store.keeper import POLL_SECONDS, database_at, new_summary
from subflows.store.rows import RunRow, id_of, number_of
from subflows.store.snapshots import StoredRun
from subflows.store.tables import check_resumable

if TYPE_CHECKING:
    from temporalio.client import Client

logger = logging.getLogger("subflows")

LEAVING_SECONDS = 30
"""How long a caller that is leaving waits for a worker to act on a cancel, which is stored and holds anyway."""


class Cluster(Stored):
    def __init__(self, roster: Roster, store: Any, url: str) -> None:
        self.address = address_of(url)
        check_store(store)
        super().__init__(roster, database_at(store))
        self.starting: set[Signal] = set()
        self.opened = contextlib.AsyncExitStack()

    async def open(self, host: Host) -> None:
        await super().open(host)
        self.opened.push_async_callback(super().aclose)
        self.thread = LoopThread()  # temporalio needs asyncio
        self.opened.push_async_callback(self.thread.aclose)
        self.follower = Follower(self.keeper)
        self.opened.push_async_callback(self.follower.aclose)
        self.client: Client = await self.thread.run(lambda _: self.address.connect(), _ignore)

    def admit(self, host: Host) -> None:
        if host.purses:
            raise UsageError(
                "a child session's budget can't cover runs on several workers. Give each run its own, in limits=."
            )
        if host.on_event is not None:
            host.on_event.prepare = lambda event: event  # mirrors send them ready made

    async def aclose(self) -> None:
        await self.opened.aclose()

    # Starting

    def check(self, call: Call) -> None:
        if call.deps is not None:
            raise UsageError("deps can't travel to a worker. Give them in the worker's --app, and data as the input.")

    async def run(self, host: Host, call: Call) -> Any:
        mirror = await self._start(host, call, background=False)
        value = await mirror.value(lambda: self._cancel_and_leave([mirror]))
        try:
            return values.decode(json.dumps(value), values.annotation_of(call.workflow, "return"))
        except ValueError:  # a workflow is not held to its annotation
            return value

    async def start(self, host: Host, call: Call) -> str:
        return (await self._start(host, call, background=True)).id

    async def _start(self, host: Host, call: Call, background: bool) -> Mirror:
        arguments_for(call.workflow, call.input)
        definition = definitions.define(call.workflow, call.input, override(host.limits, call.limits), self.roster)
        definition.update(model=None, own_server=False)  # the worker's
        source = None if call.reuse is None else number_of(call.reuse)

        def create(place: dict[str, Any]) -> RunRow:
            summary = new_summary(name_of(call.workflow), call.tool_call_id) | {"cluster": place}
            return self.keeper.tables.create(host.owner, json.dumps(definition), summary, source)

        return await self._hand_over(host, call, create, background)

    async def resume(self, host: Host, id: str, call: Call) -> None:
        keeper = self.keeper
        row = await keeper.run(host.owner, id)
        check_resumable(row)
        if earlier := _mirror(host, id):
            await self.follower.refresh(earlier)
        stored = await keeper.read(keeper.tables.definition, row.number)
        stored["limits"] = given(host.limits) | stored["limits"] | given(call.limits)
        if call.workflow is not None:
            stored["workflow"] = definitions.describe(call.workflow, self.roster)
        asked = await keeper.read(lambda: StoredRun(keeper.tables, row).questions)

        def claim(place: dict[str, Any]) -> RunRow:
            return keeper.tables.claim(host.owner, row.number, json.dumps(stored), place)

        (await self._hand_over(host, call, claim, background=True)).asked.update(asked)

    async def _hand_over(
        self, host: Host, call: Call, take: Callable[[dict[str, Any]], RunRow], background: bool
    ) -> Mirror:
        """Store the run as this process's, then tell Temporal. A crash in between leaves it `interrupted`."""
        await checkpoint_if_cancelled()
        host.check_open()
        keeper, ticket = self.keeper, f"subflows-{secrets.token_hex(12)}"
        place = {"queue": queue_of(self.client, self.address), "ticket": ticket, "sent": False, "rerun": call.rerun}
        finished = host.tasks.signal()
        self.starting.add(finished)

        async def hand_over() -> Mirror:
            row = await keeper.write(take, place)
            error = await self.thread.run(lambda _: self._send(row.number, ticket), _ignore)
            if not await keeper.write(Handovers(keeper.tables).settle, row.number, ticket, error) and error:
                raise error
            mirror = Mirror(host, StoredRun(keeper.tables, row), background, call.detach)
            self.follower.add(mirror)
            return mirror

        # In a task of its own, which no cancellation of the caller stops half way.
        outcome: list[Mirror | Exception] = []

        async def body() -> None:
            try:
                outcome.append(await hand_over())
            except Exception as error:
                outcome.append(error)
            finally:
                finish()

        def finish() -> None:
            self.starting.discard(finished)
            finished.set()

        host.tasks.spawn(body, contextvars.copy_context(), finish)
        try:
            await host.tasks.outlast(finished)
        except BaseException:
            await self._cancel_and_leave([mirror for mirror in outcome if isinstance(mirror, Mirror)])
            raise
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]

    async def _send(self, number: int, ticket: str) -> SubflowsError | None:
        from subflows.cluster.tickets import WORKFLOW, Order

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

    async def wait(self, host: Host, id: str, paused: bool) -> WorkflowRecord:
        if (mirror := _mirror(host, id)) is None:
            return await super().wait(host, id, paused)
        if paused:
            await self.follower.refresh(mirror)
        while not mirror.done.is_set() and not (paused and mirror.status == "paused"):
            await mirror.changed()
        return WorkflowRecord(mirror)

    async def answer(self, host: Host, id: str, name: str, value: Any) -> None:
        try:
            await super().answer(host, id, name, value)
        finally:
            if mirror := _mirror(host, id):
                await self.follower.refresh(mirror)

    def events(self, host: Host, id: str) -> AsyncIterator[Event]:
        mirror = _mirror(host, id)
        return super().events(host, id) if mirror is None else FollowedEvents(self.follower, mirror)

    # Ending

    async def cancel(self, host: Host, id: str) -> None:
        await self.keeper.cancel(host.owner, id)
        if mirror := _mirror(host, id):
            await self.follower.refresh(mirror)

    async def cancel_all(self, host: Host) -> None:
        await self._cancel([mirror for mirror in _live(host) if not mirror.detached])

    async def _cancel(self, mirrors: list[Mirror]) -> None:
        """Asks again and again, because a run whose worker dies meanwhile is then ended from here."""
        tables = self.keeper.tables
        while mirrors := [mirror for mirror in mirrors if not mirror.done.is_set()]:
            for mirror in mirrors:
                await self.keeper.write(tables.cancel, mirror.host.owner, mirror.bookmark.number)
            await self.follower.refresh(*mirrors)
            if not all(mirror.done.is_set() for mirror in mirrors):
                await anyio.sleep(POLL_SECONDS)

    async def _cancel_and_leave(self, mirrors: list[Mirror]) -> None:
        with anyio.move_on_after(LEAVING_SECONDS, shield=True):
            try:
                await self._cancel(mirrors)
            except StoreError as error:
                logger.warning("runs may go on in the cluster, since they could not be cancelled: %s", error)

    async def leave(self, host: Host) -> None:
        family = list(host.family())
        for each in family:
            each.closed = True
        try:
            for finished in list(self.starting):
                await host.tasks.outlast(finished)
            mirrors = [mirror for each in family for mirror in _live(each)]
            for mirror in mirrors:
                mirror.unannounced = False
            with anyio.CancelScope(shield=True), contextlib.suppress(StoreError):
                await self.follower.refresh(*mirrors)
            await self._cancel_and_leave([each for each in mirrors if not each.detached and each.status != "paused"])
        finally:
            for mirror in [mirror for each in family for mirror in _live(each)]:
                mirror.drop()
            await host.aclose()


def _ignore(piece: None) -> None:
    """No call to Temporal streams."""


def _mirror(host: Host, id: object) -> Mirror | None:
    run: object = host.runs.get(id) if isinstance(id, str) else None
    return run if isinstance(run, Mirror) else None


def _live(host: Host) -> list[Mirror]:
    return [mirror for id in host.live if (mirror := _mirror(host, id))]
