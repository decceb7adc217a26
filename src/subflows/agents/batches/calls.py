"""One call's way through a batch: its budgets, its claim, and its retries."""

from __future__ import annotations

import dataclasses
from collections.abc import Awaitable, Callable
from functools import partial

import anyio

from subflows.agents.batches.batches import Batches, Entry, Uncollected, Unsent, encode
from subflows.agents.batches.endings import Route
from subflows.agents.batches.queues import AccountQueue
from subflows.agents.conversation.state import Conversation
from subflows.core.details import BatchClaim, BatchIntent
from subflows.core.errors import LimitError, ProviderError, SubflowsError, UsageError
from subflows.core.jobs.tree import Job
from subflows.core.scheduling.ledgers import Hold
from subflows.core.scheduling.open_batches import OpenBatches
from subflows.core.usage import NO_USAGE, Usage
from subflows.models.client.callers import Caller
from subflows.models.client.calls import ModelCall
from subflows.models.client.endpoints import Endpoint
from subflows.models.client.reservations import Needs, Reservation, UsageStats
from subflows.models.client.wrappers import complete_with
from subflows.models.pricing.billing import BATCH_SHARE
from subflows.models.protocol import Reply, Request
from subflows.models.search import WEB_SEARCH
from subflows.models.wire.batch_apis import Json, Outcome


class _SendAgain(Exception):
    """The request is to join the next batch."""


class BatchCall(ModelCall):
    """Passes no rate limiter or circuit breaker, and holds a slot only to read its attachments.

    Invariant: from the dropping of the conversation's claim until the reply is in it, there is no `await`,
    except in a `WrapperModel`'s own code.
    """

    _price_share = BATCH_SHARE

    def __init__(
        self,
        endpoint: Endpoint,
        request: Request,
        caller: Caller,
        has_fallback: bool,
        job: Job,
        conversation: Conversation,
        is_summary: bool,
    ) -> None:
        super().__init__(endpoint, request, caller, has_fallback)
        if self._cached is not None:
            self._cached.for_batch()
        self._job = job
        self._conversation = conversation
        self._is_summary = is_summary
        self._tries = 0
        self._was_sent = False  # in this try
        self._rejoined: Hold | None = None  # in place of a reservation, if an earlier attempt has sent the request

    async def run(self) -> Reply:
        claim, batch_api = self._conversation.claim, self._endpoint.traits.batch_api
        if claim is not None and (batch_api is None or claim.intent.model != self._name):
            raise Uncollected(
                f"its request is in a batch of {claim.intent.model}, which {self._name} can't collect. "
                "Resume with the model that submitted it, or use rerun to pay for it again."
            )
        assert batch_api is not None
        run, resources = self._job.run, self._request.resources
        route = Route(batch_api(resources), self._endpoint, self._name, resources)
        queue = run.local(Batches).queue(run, route)
        item = self._job.item
        while True:
            if item is not None:
                item.count_waits(1)
            try:
                if (reply := await self._try(route, queue)) is not None:
                    return reply
            finally:
                if item is not None:
                    item.count_waits(-1)
                self._caller.slot.release()
                if self._conversation.claim is None:
                    self._close(NO_USAGE)
                else:
                    self._park()
                queue.leave(self._job)

    async def _try(self, route: Route, queue: AccountQueue) -> Reply | None:
        """`None` if the request is to join the next batch."""
        claim = self._conversation.claim
        if claim is not None:
            self._tries = claim.tries
            self._rejoined = Hold.rejoin(self._caller.ledgers, claim)
            queue.admit(self._job)
            self._job.run.local(OpenBatches).note_return()
        request = await self._prepared(claim, queue)
        if self._cached is not None and claim is None:
            request = self._cached.marked(request)
        self._was_sent = False
        try:
            reply = await complete_with(self._endpoint.model, request, partial(self._send, route))
        except _SendAgain:
            return None
        if not self._was_sent:  # a wrapper answered by itself
            self._caller.on_sent(self._endpoint, request)
            self._drop_claim(reply, reply.usage and self._with_cost(reply.usage))
        return reply

    async def _send(self, route: Route, request: Request) -> Reply:
        if self._was_sent:  # a job has one claim, so a resume could not tell which request it is for
            raise UsageError(
                f"a wrapper sent {self._name} a second request in one `complete`, which a batch can't take."
            )
        self._was_sent = True
        job, caller, claim = self._job, self._caller, self._conversation.claim
        body, read = route.api.write(request)
        data = encode(body)
        entry = Entry(job, self._conversation, len(data))
        del body
        if job.item is not None:
            job.item.widen_windows(len(data), route.api.max_requests)
        batches = job.run.local(Batches)
        if claim is None:
            entry.offer(data, partial(self._claim, request))
            batches.add(entry, route)
        else:
            caller.on_sent(self._endpoint, request)
            batches.rejoin(entry, route)
        del data
        try:
            reply = await self._take(await entry.outcome(), entry.claim, read)
        except BaseException as error:
            if self._conversation.claim is not None:
                caller.on_outcome(error)
            raise
        finally:
            entry.leave()
        if reply is None:
            raise _SendAgain
        return reply

    async def _prepared(self, claim: BatchClaim | None, queue: AccountQueue) -> Request:
        caller = self._caller
        while claim is None and (held := caller.hold(self._endpoint, self._request)) is not None:
            caller.slot.release()
            await held
        if claim is None and queue.known_room is not None:
            caller.slot.release()
            await self._job.run.local(OpenBatches).wait_for_returns()
        if (admitted := queue.enter(self._job)) is not None:
            await admitted
        if caller.has_attachments and not caller.slot.is_held:
            await caller.slot.acquire()
        request = await caller.expand_attachments(self._request, self._endpoint)
        caller.slot.release()
        caller.on_turn()
        if claim is not None:
            return dataclasses.replace(request, max_output_tokens=claim.cap)
        if not caller.ledgers:
            return request
        self._input_tokens = await caller.estimate(request, self._endpoint)
        while True:
            reservation = await self._wait_for_room()
            if await reservation.hold.is_granted():
                return dataclasses.replace(request, max_output_tokens=reservation.cap)
            self._close_reservation(NO_USAGE)

    async def _wait_for_room(self) -> Reservation:
        decided = self._job.run.tasks.signal()

        def wake() -> None:
            self._job.set_idle(False)
            decided.set()

        reservation = self._reservation = await self._reserve(wake)
        if not decided.is_set():
            self._job.set_idle(True)  # only the end of another request makes room
            batches = self._job.run.local(Batches)
            batches.over_budget += 1
            try:
                await decided.wait()
            finally:
                batches.over_budget -= 1
        reservation.check()
        self._caller.is_first = False
        reservation.hold.commit(only_named=True)  # the store may refuse that, and a batch takes no request back
        return reservation

    def _claim(self, request: Request, intent: BatchIntent, index: int) -> None:
        hold = None if self._reservation is None else self._reservation.hold
        reserved = (0, 0.0) if hold is None else (hold.amount.tokens, hold.amount.cost)
        budgets = tuple(ledger.name for ledger in self._caller.ledgers if ledger.name is not None)
        cap = request.max_output_tokens
        claim = BatchClaim(intent, index, self._is_summary, cap, reserved, self._tries, budgets)
        self._conversation.join_batch(claim)
        if hold is not None:
            hold.join_batch(claim)
        self._caller.on_sent(self._endpoint, request)

    async def _take(
        self, outcome: Outcome | SubflowsError, claim: BatchClaim, read: Callable[[Json], Awaitable[Reply]]
    ) -> Reply | None:
        if isinstance(outcome, ProviderError):
            return self._retry_or_raise(outcome)
        if isinstance(outcome, Exception):
            raise Uncollected(str(outcome))
        try:
            with anyio.CancelScope(shield=True):
                reply = await read(outcome)
                fees = await self._search_fees(reply)
        except ProviderError as error:
            return self._retry_or_raise(error)
        if self._cached is not None:
            self._cached.answered(reply)
        if reply.usage is not None:
            reply.usage = self._with_cost(reply.usage)
            for_tokens = max(reply.usage.cost - fees, 0)
            reply.saved = for_tokens / BATCH_SHARE - for_tokens
            if self._rejoined is not None:  # before its room is given to the next
                has_price = reply.usage.cost_known
                self._caller.group.stats(self._endpoint, has_price=has_price).learn_length(reply.usage, answered=True)
        cap, had_budget = claim.cap, any(claim.reserved)
        self._drop_claim(reply, reply.usage)
        if cap is None or not had_budget or not self._was_cut_by_budget(reply, cap):
            return reply
        self._cut_at = cap
        self._caller.on_cut_off(reply)
        self._caller.on_retry(LimitError(f"cut off at the {cap:,} tokens that the budget allowed"), 0, None)
        return None

    async def _search_fees(self, reply: Reply) -> float:
        """A batch doesn't lower them."""
        searches = sum(call.name == WEB_SEARCH for call in reply.provider_calls)
        if not searches:
            return 0
        return (await self._endpoint.info(self._request.resources)).billing.fees_for(searches)

    def _retry_or_raise(self, error: ProviderError) -> Reply | None:
        usage = error.usage
        if usage is None and not error.billed:
            usage = NO_USAGE
        self._drop_claim(error, usage)
        if not isinstance(error, Unsent):
            self._tries += 1
            allowed = self._caller.limits.max_retries
            is_last_try = allowed is not None and self._tries > allowed
            if is_last_try or not error.retry or self._has_fallback:
                raise error.with_traceback(None)
        self._caller.check_stop()
        self._caller.on_retry(error, 0, None)
        return None

    def _drop_claim(self, outcome: Reply | ProviderError, usage: Usage | None) -> None:
        job = self._job
        self._conversation.leave_batch()
        if job.run.journal is not None:
            job.run.journal.note(job)
        self._caller.on_outcome(outcome)
        if usage is not None:
            self._caller.on_usage(usage)
        self._close(usage, answered=isinstance(outcome, Reply))

    # Budgets

    def _make_reservation(self, stats: UsageStats, needs: Needs, on_decided: Callable[[], object]) -> Reservation:
        needs.is_batched, needs.shared = True, self._job.run.ledgers
        return super()._make_reservation(stats, needs, on_decided)

    def _close(self, usage: Usage | None, *, answered: bool = False) -> None:
        """Swap the request's room for what was spent. `None` keeps all of it."""
        self._close_reservation(usage, answered=answered)
        rejoined, self._rejoined = self._rejoined, None
        if rejoined is not None:
            rejoined.close(usage)

    def _park(self) -> None:
        room = self._rejoined or self._reservation
        self._rejoined = self._reservation = None
        if room is not None:
            room.park()
