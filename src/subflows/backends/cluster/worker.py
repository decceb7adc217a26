"""A worker: takes runs from a Temporal queue until it is told to stop. It needs asyncio."""

from __future__ import annotations

import asyncio
import logging
from datetime import timedelta

from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from subflows.backends.cluster.addresses import Address, queue_of
from subflows.backends.cluster.attempts import Attempts, logger
from subflows.backends.cluster.audits import audit
from subflows.backends.cluster.tickets import WAKE, Ticket
from subflows.core.errors import StoreError, error_text

WAKE_SECONDS = 0.2


async def serve(address: Address, attempts: Attempts, max_runs: int, drain: float, stop: asyncio.Event) -> None:
    """After `stop`, take no new run, and give those here `drain` seconds before letting other workers have them."""
    client = await address.connect()
    worker = Worker(
        client,
        task_queue=address.queue,
        workflows=[Ticket],
        activities=[attempts.attempt],
        workflow_runner=UnsandboxedWorkflowRunner(),
        max_concurrent_activities=max_runs,
        max_concurrent_workflow_tasks=8,
        max_cached_workflows=0,  # or each step of a dead worker's tickets would first be offered to it
        disable_eager_activity_execution=True,  # so that the queue spreads the runs
        max_heartbeat_throttle_interval=timedelta(seconds=0.2),
        graceful_shutdown_timeout=timedelta(seconds=drain),
    )
    logging.getLogger("temporalio.activity").setLevel(logging.ERROR)  # an attempt logs its own failure
    working = asyncio.create_task(worker.run())
    upkeep = _pass_on_wakes(client, address, attempts), audit(client, queue_of(client, address), attempts.store)
    others = [asyncio.create_task(each) for each in (stop.wait(), *upkeep)]
    try:
        while not worker.is_running and not working.done():  # it checks the namespace first
            await asyncio.wait([working], timeout=0.02)
        if not working.done():
            logger.info("ready for runs from %s in the namespace %s", address, client.namespace)
        await asyncio.wait([working, *others], return_when=asyncio.FIRST_COMPLETED)
    finally:
        if not working.done():
            logger.info("draining: the runs here have %g s to end", drain)
            await worker.shutdown()
        for task in others:
            task.cancel()
        await asyncio.wait([working, *others])
    if isinstance(error := working.exception(), Exception):
        raise address.unreachable(error) from None
    for task in others:
        if not task.cancelled():
            task.result()


async def _pass_on_wakes(client: Client, address: Address, attempts: Attempts) -> None:
    """An answer is committed with the wish to wake its run. So none is lost, and who answers needs no cluster."""
    store, leases, queue = attempts.store, attempts.leases, queue_of(client, address)
    while True:
        try:
            if wakes := await store.read(leases.wakes, queue):
                for ticket in {ticket for _, ticket in wakes}:
                    await _wake(client, ticket)
                await store.write(leases.woken, [number for number, _ in wakes])
                continue
        except (StoreError, RPCError) as error:
            logger.warning("parked runs can't be woken for now: %s", error_text(error))
            await asyncio.sleep(5)
        await asyncio.sleep(WAKE_SECONDS)


async def _wake(client: Client, ticket: str) -> None:
    try:
        await client.get_workflow_handle(ticket).signal(WAKE, rpc_timeout=timedelta(seconds=10))
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:  # it has ended meanwhile
            raise
