"""An agent's side of a model call: its slot, its events, its attachments and its commits."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import anyio

from subflows.agents.conversation import conversations
from subflows.agents.conversation.assignments import Assignment
from subflows.agents.conversation.state import Conversation
from subflows.agents.costs.confirmation import Confirmation
from subflows.agents.costs.exposure import Exposure
from subflows.agents.loop.runners import call_runner
from subflows.core.errors import ProviderError, SetupError, error_text
from subflows.core.events.streams import Deltas
from subflows.core.jobs.messages import Inboxes
from subflows.core.jobs.states import Failure, JobState
from subflows.core.jobs.tree import Job
from subflows.core.scheduling.ledgers import NOTHING
from subflows.core.scheduling.open_batches import OpenBatches
from subflows.core.scheduling.slots import Lane, Slot
from subflows.core.scheduling.stakes import Stake
from subflows.core.scheduling.tasks import StrayCancellation
from subflows.core.sessions.state import session_of
from subflows.core.usage import NO_USAGE, Usage
from subflows.core.waiting.windows import ITEMS_PER_SLOT
from subflows.models.caching.prompt_cache import CachedCall
from subflows.models.client.callers import Caller, CallGroup
from subflows.models.client.calls import Outage
from subflows.models.client.endpoints import Endpoint
from subflows.models.client.reservations import BudgetExceeded, PriceUnknown, check_not_passed
from subflows.models.pricing.counts import Counts
from subflows.models.profiles.table import profile_of
from subflows.models.protocol import ModelInfo, Reply, Request

_QUEUED = JobState.QUEUED
_CUTS_NAMED = 5


class Outdated(Exception):
    """A message has reached the agent since its request was put together, so that request is not sent."""


class _UnfitFallback(ProviderError):
    """A fallback can't be shown the attachments whole, so the next one is tried."""


class JobCaller(Caller):
    """Makes one job's calls, one at a time. The job leaves QUEUED, and its timeout starts, with its first request."""

    __slots__ = (
        "_assignment", "_conversation", "_deltas", "_in_call", "_in_flight", "_is_summary", "_job", "_runner",
        "_settings", "cached", "cut_off_text", "inboxes", "retrying", "uses_cache",
    )  # fmt: skip

    def __init__(self, job: Job, assignment: Assignment, conversation: Conversation, has_slot: bool) -> None:
        flow, run = job.parent, job.run
        assert flow is not None
        slot = Slot(run.tasks, flow.gate, job.order, has_slot, assignment.settings.endpoint.lane)
        Caller.__init__(self, flow.limits, flow.ledgers, slot, run.local(CallGroup))
        self._job = job
        self._assignment = assignment
        self._settings = assignment.settings
        self._conversation = conversation
        self._runner = assignment.settings.runner
        self._deltas: dict[str, Deltas] | None = None
        self.inboxes = run.local(Inboxes)
        self.has_attachments = assignment.has_attachments
        self._in_call = self._in_flight = self.retrying = self.uses_cache = False
        self.cached: tuple[CachedCall, Endpoint] | None = None  # its latest call's use of a prompt cache
        self.cut_off_text: str | None = None  # of a reply that a limit or a cancel cut off, until a whole one has come

    @property
    def is_waiting_to_send(self) -> bool:
        return self._in_call and not self._in_flight

    def use_runner(self, runner: Callable[[Request], Any]) -> None:
        self._runner = runner

    async def ask(self, request: Request, *, is_summary: bool = False) -> Reply:
        """One reply, from the job's model or a fallback. Raises `Failure`. A summary's text is in no event."""
        settings, claim = self._settings, self._conversation.claim
        if not is_summary:
            request.stream = self.on_delta
        if len(request.messages) > 1 and not self.has_attachments:  # a tool may have given an image
            self.has_attachments = conversations.has_attachments(request.messages)
        if claim is not None and claim.is_summary != is_summary:  # that summary is no longer needed
            self._conversation.leave_batch()
        self._is_summary, self._in_call, self.cached, reply = is_summary, True, None, None
        if claim is not None and self.limits.confirm_cost is not None:
            self._confirmation.note_batched(self._job)
        try:
            reply = await settings.client.call(settings.endpoint, request, self)
            if reply.saved or (reply.usage and (reply.usage.cache_read_tokens or reply.usage.cache_write_tokens)):
                await self._count_savings(reply, request)
            was_streamed = self._deltas is not None and "text" in self._deltas
            if reply.text and not is_summary and not was_streamed:
                self._job.run.emit_text(self._job, reply.text)
            self.cut_off_text = None
            return reply
        except BaseException as error:
            if not isinstance(error, Exception):
                self._keep_streamed_text()
            if (failure := self._failure_for(error)) is None:
                raise
            raise failure from None
        finally:
            failure = None  # or its traceback and this frame would be a cycle
            self._in_call = self.retrying = False
            if self.limits.confirm_cost is not None:
                self._confirmation.release(self._job, is_answered=reply is not None)
            if self._deltas is not None:
                streams, self._deltas = self._deltas, None
                for deltas in streams.values():
                    deltas.close(complete=reply is not None)

    def _keep_streamed_text(self) -> None:
        if self._deltas is not None and "text" in self._deltas:
            self.cut_off_text = "".join(self._deltas["text"].stream.pieces) or self.cut_off_text

    def begin_agent(self) -> None:
        """Under a budget, an agent that has started goes before those that have not."""
        self.is_first = not conversations.has_reply(self._conversation.messages[self._conversation.prompt_at :])
        if self._settings.functions and self._runner is None:
            self.stake = Stake(self._job.run.tasks, self.ledgers)

    def end_agent(self, *, has_answer: bool) -> None:
        self.slot.release()
        if self.stake is None:
            return
        if has_answer and self.stake.billed != NOTHING and self._settings.functions:
            self.group.stats(self._settings.endpoint, has_price=True).learn_agent(self.stake.billed)
        self.stake.close()

    def keep_to_budgets(self, more: Usage) -> None:
        """Charge what the runner says it has spent since the last time. Raises once a budget has been passed."""
        if self.ledgers and more != NO_USAGE:
            self.charged_ahead = (self.charged_ahead or NO_USAGE) + more
            for ledger in self.ledgers:
                ledger.charge(more)
            self._job.commit_then(lambda: None)  # so that a crash does not forget it
        check_not_passed(self.ledgers)

    async def _count_savings(self, reply: Reply, request: Request) -> None:
        endpoint, usage = self._settings.endpoint, reply.usage
        activity = self._job.run.activity
        activity.begin_call(self._job)
        try:
            with anyio.CancelScope(shield=True):  # the reply is paid for
                await endpoint.info(request.resources)
        finally:
            activity.end_call(self._job)
        caching, price = 0.0, endpoint.usual_price
        if usage is not None and price is not None:
            read, written = usage.cache_read_tokens, usage.cache_write_tokens
            cached = Counts(read + written, 0, read, written, reply.cached_for_an_hour)
            caching = price.cost(cached.input, 0) - price.cost_of(cached)
        self._job.run.save(caching=caching, batches=reply.saved)

    def _failure_for(self, error: BaseException) -> Failure | None:
        """`None` for what passes through as it is, such as a cancellation."""
        if self._job.run.tasks.is_stray_cancellation(error):
            error = StrayCancellation()
        if isinstance(error, Failure | Outdated) or not isinstance(error, Exception):
            return None
        if isinstance(error, _UnfitFallback):
            return Failure("input", str(error))
        fails_a_test = isinstance(error, AssertionError) and self._settings.endpoint.traits.stands_in
        if fails_a_test or isinstance(error, PriceUnknown):  # no workflow may pass it over as a failed job
            self._job.run.fail(error)
        flow = self._job.parent
        assert flow is not None
        if isinstance(error, BudgetExceeded):
            self._job.stop_maps(error, flow.depth_of(error.ledger))
        elif isinstance(error, Outage):
            self._job.stop_maps(error)
        if isinstance(error, BudgetExceeded | PriceUnknown):
            return Failure.of(error, "budget")
        if self._settings.runner is not None and not isinstance(error, ProviderError):
            return Failure.of(error, "exception")
        return Failure.of(error, "provider")

    # What the client calls

    def concurrency(self) -> int:
        run = self._job.run
        if self._settings.endpoint.traits.is_batched:
            return max(run.activity.working, 1)
        slots = run.activity.working if self.slot.width == math.inf else int(self.slot.width)
        shares_with_other_runs = bool(run.ledgers)
        if shares_with_other_runs:
            return slots
        return min(slots, run.activity.working)

    def hold(self, endpoint: Endpoint, request: Request) -> Awaitable[None] | None:
        run = self._job.run
        if self.ledgers and (batches := run.local(OpenBatches)).unreached and self._is_room_parked():
            return batches.wait_for_returns()
        if self.limits.confirm_cost is None:
            return None
        run.local(Exposure).bound(self._job, endpoint, request)
        return self._confirmation.hold(self._job, endpoint, request.resources)

    def _is_room_parked(self) -> bool:
        return any(ledger.is_mostly_parked for ledger in self.ledgers)

    @property
    def _confirmation(self) -> Confirmation:
        return self._job.run.local(Confirmation, self._job.run)

    @property
    def claimed_model(self) -> str | None:
        claim = self._conversation.claim
        return None if claim is None else claim.intent.model

    def call_in_batch(self, endpoint: Endpoint, request: Request, has_fallback: bool) -> Awaitable[Reply] | None:
        if not (endpoint.traits.is_batched and self._settings.may_batch) and self._conversation.claim is None:
            return None
        from subflows.agents.batches.calls import BatchCall

        return BatchCall(endpoint, request, self, has_fallback, self._job, self._conversation, self._is_summary).run()

    def runners_model(self) -> Endpoint | None:
        return None if self._settings.model_name is None else self._settings.model

    def check_stop(self) -> None:
        self._job.check_stop()

    async def expand_attachments(self, request: Request, endpoint: Endpoint) -> Request:
        if not self.has_attachments or endpoint.traits.play_back is not None:
            return request
        from subflows.agents.attachments.parts import expand

        settings, run = self._settings, self._job.run
        if settings.real_model is None:
            expanded, cuts = await expand(request, run, await endpoint.info(request.resources), settings.allow_cuts)
        else:  # a dry run counts the text, and fails where the real run would
            expanded, _ = await expand(request, run, ModelInfo(), settings.allow_cuts)
            real = await _info_for_dry_run(settings.real_model, request)
            _, cuts = await expand(request, run, real, settings.allow_cuts)
        if cuts and not settings.allow_cuts:
            if endpoint is settings.endpoint:
                raise Failure("input", _refusal(cuts, "the model"))
            raise _UnfitFallback(_refusal(cuts, f"the fallback {endpoint.traits.name}"), billed=False)
        for name, note in cuts:
            if self._conversation.note_cut(f"{name}: {note}"):
                run.emit("attachment.cut", self._job, None, {"name": name, "note": note})
        return expanded

    async def estimate(self, request: Request, endpoint: Endpoint) -> int:
        text_tokens = await super().estimate(request, endpoint)
        if not self.has_attachments:
            return text_tokens
        from subflows.agents.attachments.parts import tokens

        reader = self._job.run if self.ledgers else None
        return text_tokens + await tokens(request.messages, endpoint.traits.name, reader)

    def cached_call(self, request: Request, endpoint: Endpoint) -> CachedCall | None:
        job = self._job
        self.uses_cache = True
        cache = self._settings.client.prompt_cache(session_of(job.run))
        if request.withheld is not None and profile_of(endpoint.traits.name or "").family != "claude":
            request = request.as_defined()  # only Claude's cache is missed when tools are forbidden
        call = cache.call(job, endpoint.traits, request, self._settings.hosts_until)
        if call is not None:
            is_last = self.prospects is not None and self.prospects.stage != "working"
            call.may_go_on = not self._is_summary and not is_last
            self.cached = call, endpoint
        return call

    async def commit(self) -> None:
        activity = self._job.run.activity
        activity.begin_call(self._job)  # a run that was parked now would be charged for a request that it never sent
        try:
            await self._job.commit()
        finally:
            activity.end_call(self._job)

    def on_turn(self) -> None:
        job = self._job
        job.check_stop()
        if self.inboxes and self._has_unread_message():
            raise Outdated
        if job.state is _QUEUED:
            job.begin(self._assignment.timeout)
            job.check_stop()  # an `on_event` may have cancelled it

    def _has_unread_message(self) -> bool:
        """One that the request should have. A summary needs none, and a request in a batch must stay as it is."""
        if self._is_summary or self._conversation.claim is not None:
            return False
        return bool(self._conversation.unread(self._job))

    def on_width(self, lane: Lane) -> None:
        """A map's default window grows only if it leaves slots idle."""
        item = self._job.item
        if item is None or lane is not self.slot.lane:
            return
        widen = partial(item.widen_windows, self._job.size(), ITEMS_PER_SLOT * int(self.slot.width))
        if lane.on_room is None:
            widen()
        else:
            lane.on_idle = widen

    def on_sent(self, endpoint: Endpoint, request: Request) -> None:
        run = self._job.run
        self._in_flight = True
        if self._job.item is not None:
            self._job.item.note_sent()
        if run.journal is not None:  # only a stored run is ever suspended
            run.activity.begin_call(self._job)
        if run.tracers:
            call = {"model": endpoint.traits.name, "provider": endpoint.traits.served_by, "request": request}
            run.trace("call.started", self._job, call)

    def send(self, endpoint: Endpoint, request: Request) -> Awaitable[Reply]:
        self.on_sent(endpoint, request)
        if endpoint.traits.play_back is not None:
            return endpoint.traits.play_back(request, self._job.fingerprint())
        if self._runner is not None:
            return call_runner(self._job, self._runner, request)
        return endpoint.model.complete(request)

    def on_delta(self, kind: str, piece: str) -> None:
        if piece and self._in_flight:
            self._deltas = self._deltas or {}
            if kind not in self._deltas:
                self._deltas[kind] = Deltas(self._job, kind)
            self._deltas[kind].add(piece)

    def on_outcome(self, outcome: Reply | BaseException) -> None:
        run = self._job.run
        self._in_flight = False
        if run.journal is not None:
            run.activity.end_call(self._job)
        if run.tracers:
            if isinstance(outcome, Reply):
                run.trace("call.ended", self._job, {"reply": outcome, "error": None})
            else:
                run.trace("call.ended", self._job, {"reply": None, "error": outcome})

    def on_usage(self, usage: Usage) -> None:
        self._job.spend(usage)

    def on_cut_off(self, reply: Reply) -> None:
        self.cut_off_text = reply.text

    def on_retry(self, error: Exception, seconds: float, fallback: str | None) -> None:
        self.retrying = True
        for deltas in (self._deltas or {}).values():
            deltas.rewind()
        data = {"error": error_text(error), "seconds": round(seconds, 3)}
        if fallback:
            data["model"] = fallback
        self._job.run.emit("job.retrying", self._job, None, data)


async def _info_for_dry_run(real: Endpoint, request: Request) -> ModelInfo:
    try:
        return await real.info(request.resources)
    except SetupError:  # a dry run needs no key, so what is not known fails nothing
        return ModelInfo(images=True, pdfs=True)


def _refusal(cuts: list[tuple[str, str]], model: str) -> str:
    from subflows.agents.attachments.parts import UNSEEN_IMAGE

    notes = " ".join(f"{name}: {note}" for name, note in cuts[:_CUTS_NAMED])
    if any(note == UNSEEN_IMAGE for _, note in cuts):
        notes += ' If it does take images, give it model_info={"supports_vision": True}.'
    return (
        f"{model} can't be shown all that is attached. {notes} Give it the missing part in another form, or use a "
        "model that takes it. To go on without it, pass allow_cuts=True, or --allow-cuts."
    )
