"""A job's way to a model: a slot, a reservation and a turn in the model's pace, with the one retry layer."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable

from subflows.agents.settings import Settings
from subflows.core.budgets import Reservation, UsageStats
from subflows.core.calls import call
from subflows.core.errors import LimitError, ProviderError, UsageError, error_text
from subflows.core.flows import Flow
from subflows.core.jobs import STOPPED, Failure, Job
from subflows.core.results import NO_USAGE, Usage
from subflows.core.streams import Voice
from subflows.core.tasks import Signal
from subflows.core.values import as_text
from subflows.models.endpoints import Endpoint
from subflows.models.estimates import request_tokens
from subflows.models.protocol import ModelInfo, Reply, Request
from subflows.models.rate_limiter import Waiter, back_off

MAX_RETRY_AFTER = 900
RETRIES_BEFORE_FALLBACK = 2
UNKNOWN_MODEL_CAP = 4096
REASONING_CAP = 4096


class Caller(Job):
    """Has no task until its first slot, and is `queued` until its first request goes out.

    It holds the slot only for a request: before it waits for anything else, it gives the slot back.
    """

    parent: Flow

    __slots__ = ("has_slot", "retrying", "settings", "text", "timeout", "voices", "waits", "wants_slot", "woken")

    def __init__(self, flow: Flow, name: str, settings: Settings, timeout: float | None) -> None:
        super().__init__(flow.run, flow, name)
        self.settings = settings
        self.timeout = timeout
        self.text: str | None = None  # None until the model has answered once
        self.wants_slot = False
        self.has_slot = False
        self.waits = False  # for something other than a slot, with nothing in flight
        self.retrying = False
        self.woken: Signal | None = None
        self.voices: dict[str, Voice] | None = None

    def launch(self) -> None:
        self.parent.gate.request(self)

    def granted(self) -> None:
        self.has_slot = True
        if self.woken is None:
            self.spawn()
        else:
            self.woken.set()

    def release(self) -> None:
        self.wants_slot = False
        if self.has_slot:
            self.has_slot = False
            self.parent.gate.release()

    def on_task_done(self) -> None:
        if self.has_slot or self.wants_slot:
            self.release()
        self.settle()

    def halt(self) -> None:
        self.wants_slot = False
        super().halt()

    def stop(self) -> None:
        super().stop()
        if self.wants_slot or self.waits:
            self.cancel(STOPPED)

    async def ask(self, request: Request, quiet: bool = False) -> Reply:
        """One reply, from the job's model or a fallback. Raises `Failure`."""
        endpoint = self.settings.endpoint(self.run.tasks)
        fallbacks = endpoint.fallbacks
        complete = False
        if not quiet:
            request.stream = self.hear
        try:
            while True:
                try:
                    reply = await self._ask(endpoint, request, bool(fallbacks))
                    break
                except Failure:
                    raise
                except Exception as error:
                    if not fallbacks or not isinstance(error, ProviderError):
                        raise Failure(
                            "exception" if self.settings.runner else "provider", error_text(error), error
                        ) from None
                    endpoint, fallbacks = self.settings.endpoints.get(fallbacks[0], self.run.tasks), fallbacks[1:]
                    self._announce_retry(error, 0, endpoint.name)
            complete = True
            if reply.text and not quiet and not (self.voices and "text" in self.voices):
                self.run.say(self, reply.text)
            return reply
        finally:
            self.retrying = False
            if self.voices is not None:
                voices, self.voices = self.voices, None
                for voice in voices.values():
                    voice.close(complete)

    async def _ask(self, endpoint: Endpoint, plain: Request, has_fallback: bool) -> Reply:
        request = await self.expand_attachments(plain, endpoint) if self.has_attachments else plain
        tries = cut_at = 0
        answers = endpoint.limiter.answers
        while True:
            reservation = await self._reservation(endpoint, request, cut_at) if self.parent.ledgers else None
            sending = request
            spent: Usage | None = NO_USAGE
            ticket: list[float] | None = None
            try:
                if reservation is not None:
                    await self._reserve(reservation)
                    sending = dataclasses.replace(request, max_output_tokens=reservation.cap)
                if not self.has_slot or endpoint.limiter.limited:
                    ticket = await self._turn(endpoint, sending, first=tries > 0)
                if self.interruption is not None or endpoint.fault is not None:
                    self.check_stop()
                    endpoint.check(self)
                ticket = ticket or endpoint.limiter.take(0)
                if self.started_at is None:
                    self.begin(self.timeout)
                    self.check_stop()  # an `on_event` may have cancelled it
                reply = await self._send(endpoint, sending)
                spent = reply.usage
                if reservation is not None:
                    reservation.experience.blind = False
            except ProviderError as error:
                spent = None if error.billed and ticket else NO_USAGE
                if ticket is None or endpoint.is_fake or self.settings.runner:
                    raise
                fault: ProviderError | None = error
            except BaseException as error:
                spent = NO_USAGE if ticket is None or isinstance(error, Failure) else None
                raise
            else:
                fault = None
            finally:
                self.release()
                if reservation is not None:
                    reservation.close(spent)
            assert ticket is not None

            if fault is None:
                endpoint.limiter.answered(ticket, None if spent is None else spent.input_tokens + spent.output_tokens)
                if reservation is None or not self._cut_by_budget(reply, reservation, request, endpoint):
                    return reply
                cut_at, self.text = reservation.cap, reply.text
                self._announce_retry(LimitError(f"cut off at the {cut_at:,} tokens that the budget allowed"), 0, None)
                continue
            # A 429 is the queue's doing, not this job's, for as long as other jobs get answers.
            tries += fault.status != 429 or endpoint.limiter.answers == answers or has_fallback
            answers = endpoint.limiter.answers
            await self._recover(endpoint, ticket, fault, tries, has_fallback)

    @property
    def has_attachments(self) -> bool:
        return False

    async def expand_attachments(self, request: Request, endpoint: Endpoint) -> Request:
        """The request with its attachments in the form that this model takes."""
        raise NotImplementedError

    def estimate(self, request: Request, endpoint: Endpoint) -> int:
        return request_tokens(request, preamble=not endpoint.is_fake)

    async def _send(self, endpoint: Endpoint, request: Request) -> Reply:
        traces = self.run.session.traces
        if traces is not None:
            self.run.trace("call.started", self, {"model": endpoint.name or request.model, "request": request})
        reply = None
        try:
            if self.settings.runner is None:
                reply = await endpoint.model.complete(request)
            else:
                reply = await call(self, self.settings.runner, request)
                reply = reply if isinstance(reply, Reply) else Reply(as_text(reply))
            if not isinstance(reply, Reply):
                raise TypeError(f"a model's `complete` must return a subflows.Reply, not {type(reply).__name__}")
        finally:
            if traces is not None:
                answered = isinstance(reply, Reply)
                error = None if answered else sys.exception()
                self.run.trace("call.ended", self, {"reply": reply if answered else None, "error": error})
        if reply.usage is not None:
            if endpoint.price is not None and not reply.usage.cost:
                reply = dataclasses.replace(reply, usage=_priced(reply.usage, endpoint.price))
            self.spend(reply.usage or NO_USAGE)
        return reply

    def hear(self, kind: str, piece: str) -> None:
        """Takes a request's stream."""
        if piece and self.has_slot:
            self.voices = self.voices or {}
            if kind not in self.voices:
                self.voices[kind] = Voice(self, kind)
            self.voices[kind].say(piece)

    async def _wait(self, begin: Callable[[Callable[[], object]], object]) -> None:
        """Without a slot, until what `begin` arranges calls back."""
        self.check_stop()
        self.release()
        done = self.run.tasks.signal()
        begin(done.set)
        self.waits = True
        try:
            await done.wait()
        finally:
            self.waits = False

    async def _turn(self, endpoint: Endpoint, request: Request, first: bool) -> list[float] | None:
        """Get a slot at a moment when the model's pace allows a request. Returns the ticket, if it took one."""
        limiter, offered = endpoint.limiter, False
        tokens = self.estimate(request, endpoint) + (request.max_output_tokens or 0) if limiter.token_limit else 0
        while True:
            self.check_stop()
            endpoint.check(self)
            blocked = limiter.limited and ((limiter.queued and not offered) or limiter.delay(tokens) > 0)
            if blocked:
                waiter = Waiter(lambda: None, tokens)

                def join(wake: Callable[[], object], waiter: Waiter = waiter, first: bool = first or offered) -> None:
                    waiter.wake = wake
                    limiter.join(self.run, waiter, first)

                try:
                    await self._wait(join)
                finally:
                    limiter.leave(self.run, waiter)
                offered = True
            elif self.has_slot:
                return limiter.take(tokens)
            else:
                self.woken = self.run.tasks.signal()
                self.parent.gate.request(self)
                await self.woken.wait()

    async def _recover(
        self, endpoint: Endpoint, ticket: list[float], fault: ProviderError, tries: int, hasty: bool
    ) -> None:
        """Wait until the request may be tried again, or raise the fault."""
        allowed = self.parent.limits.max_retries
        if hasty:
            allowed = RETRIES_BEFORE_FALLBACK if allowed is None else min(allowed, RETRIES_BEFORE_FALLBACK)
        if fault.lasting:
            endpoint.break_down(fault, self.run)
        if not fault.retry or (fault.retry_after or 0) > MAX_RETRY_AFTER:
            raise fault
        shared = fault.status == 429
        seconds = (
            endpoint.limiter.refused(ticket, fault.retry_after)
            if shared
            else max(fault.retry_after or 0, back_off(tries))
        )
        if allowed is not None and tries > allowed:
            raise fault
        self.check_stop()
        self._announce_retry(fault, seconds, None)
        if not shared:
            call_off: list[Callable[[], object]] = []
            try:
                await self._wait(lambda wake: call_off.append(self.run.tasks.timer(seconds, wake)))
            finally:
                for each in call_off:
                    each()

    def _announce_retry(self, error: Exception, seconds: float, fallback: str | None) -> None:
        self.retrying = True
        for voice in (self.voices or {}).values():
            voice.rewind()
        data = {"error": error_text(error), "seconds": round(seconds, 3)}
        self.run.emit("job.retrying", self, None, data | {"model": fallback} if fallback else data)

    async def _reservation(self, endpoint: Endpoint, request: Request, cut_at: int) -> Reservation:
        flow, run = self.parent, self.run
        info = await endpoint.info(request.resources)
        if info.price is None and not self.settings.runner and any(p.max_cost < float("inf") for p in flow.ledgers):
            error = UsageError(
                f"cost_budget needs the price of {endpoint.name or type(endpoint.model).__name__}, which is unknown. "
                "Give the model price=(dollars per input token, per output token), or use token_budget."
            )
            run.fail(error)
            raise Failure("budget", str(error), error)
        known = run.experience.setdefault(endpoint.limiter, UsageStats(blind=info.price is None))
        ceiling = _ceiling(request, info) or max(UNKNOWN_MODEL_CAP, 4 * cut_at, known.longest or 0)
        slots = flow.limits.max_concurrency or run.activity.working
        ways = slots if run.session.ledgers else min(slots, run.activity.working)
        wanted = REASONING_CAP if request.reasoning else 0
        estimate = self.estimate(request, endpoint)
        return Reservation(flow.ledgers, known, estimate, info.price or (0, 0), ceiling, ways, cut_at, wanted)

    async def _reserve(self, reservation: Reservation) -> None:
        if not reservation.begin():
            await self._wait(lambda wake: setattr(reservation, "wake", wake))
        if reservation.refusal is not None:
            cut = "the answer was cut off; " if reservation.cut_at else ""
            error = LimitError(f"budget exceeded: {cut}{reservation.refusal}")
            raise Failure("budget", str(error), error)
        await self.commit()

    def _cut_by_budget(self, reply: Reply, reservation: Reservation, request: Request, endpoint: Endpoint) -> bool:
        if reply.finish != "length" or self.settings.runner is not None:
            return False
        reached = reply.usage is None or reply.usage.output_tokens >= 0.9 * reservation.cap
        return reached and reservation.cap < (_ceiling(request, endpoint.known) or sys.maxsize)


def _ceiling(request: Request, info: ModelInfo | None) -> int | None:
    return min(filter(None, (request.max_output_tokens, info.max_output_tokens if info else None)), default=None)


def _priced(usage: Usage, price: tuple[float, float]) -> Usage:
    return dataclasses.replace(usage, cost=usage.input_tokens * price[0] + usage.output_tokens * price[1])
