"""Finding the runs that Temporal no longer answers for: an operator ended their ticket, or restored an old store."""

from __future__ import annotations

import asyncio
import logging
from datetime import timedelta

from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.service import RPCError, RPCStatusCode

from subflows.core.errors import StoreError
from subflows.store.async_store import AsyncStore
from subflows.store.rows import id_of

logger = logging.getLogger("subflows.worker")

AUDIT_SECONDS = 2
RUNS_IN_AN_AUDIT = 50
"""So a worker asks Temporal 25 times a second at most, however many runs are parked."""

_ALIVE = (WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.CONTINUED_AS_NEW, None)


async def is_lost(client: Client, ticket: str) -> bool:
    """False also if Temporal can't say."""
    try:
        found = await client.get_workflow_handle(ticket).describe(rpc_timeout=timedelta(seconds=2))
    except RPCError as error:
        return error.status == RPCStatusCode.NOT_FOUND
    return found.status not in _ALIVE


async def audit(client: Client, queue: str, store: AsyncStore) -> None:
    """Go round the queue's unended runs for ever."""
    leases, after = store.blocking.leases, 0
    while True:
        await asyncio.sleep(AUDIT_SECONDS)
        try:
            tickets, after = await store.read(leases.tickets, queue, after, RUNS_IN_AN_AUDIT)
            for number, ticket in tickets:
                if await is_lost(client, ticket) and await store.write(leases.orphan, number, ticket):
                    logger.warning("%s is interrupted: Temporal has ended or lost its workflow", id_of(number))
        except StoreError:  # whoever wakes parked runs meets it too, and logs it
            continue
