"""Budgets that hold under any concurrency: a request reserves the most that it can cost before it is sent."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from subflows.core.errors import LimitError, UsageError
from subflows.core.scheduling.ledgers import NOTHING, Amount, Hold, Ledger
from subflows.core.scheduling.slots import FIRST_WIDTH
from subflows.core.scheduling.stakes import Stake
from subflows.core.usage import NO_USAGE, Usage, unpriced
from subflows.models.client.prospects import Prospects, amount_of, rest_of_agent
from subflows.models.pricing.billing import Billing
from subflows.models.receipts import Receipt

FIRST_GUESS = 512
"""The smallest output cap worth sending while nothing is known of a run's answers, and others could make room."""
ROOMY = 16384
"""The largest cap that a request gets unasked, since one that is lost in a crash keeps its whole reservation."""
THINKING_ROOM = 4096
"""The smallest cap worth waiting for if the model thinks. Until it has answered once, that is `ROOMY`."""
KEPT_FROM_BATCHES = 0.25
"""The share of what a budget has left that batches leave to its other runs, since they hold theirs for hours."""
_REPLIES_REMEMBERED = 32
_MOSTLY_FRAMING = 1000  # tokens; what a shorter prompt was billed on top is taken to come with every request


class BudgetExceeded(LimitError):
    """No wait could make room for the request."""

    def __init__(self, message: str, ledger: Ledger | None = None) -> None:
        super().__init__(message)
        self.ledger = ledger


class PriceUnknown(UsageError):
    """A cost budget can't be kept with this model."""


class _Extra(NamedTuple):
    """What is billed beyond a request's estimated input and its capped output."""

    input_tokens: int = 0
    cost: float = 0.0
    """Beyond the price of the tokens."""
    reasoning_tokens: int = 0


_NO_EXTRA = _Extra()


@dataclass(slots=True)
class UsageStats:
    """What a run's calls to one model have shown so far."""

    shortest: int | None = None
    longest: int | None = None
    answers: int = 0
    thinks: bool = False
    reasons_past_cap: bool = False
    surprises: deque[tuple[int, _Extra]] = field(default_factory=lambda: deque(maxlen=_REPLIES_REMEMBERED))
    """For each of the latest bills, the request's input estimate and what came on top."""
    was_surprised: bool = False
    needs_probe: bool = False
    """The model has no price and has not answered yet, so under a cost budget its calls go one at a time."""
    probe: Reservation | None = None
    """That one call."""
    is_unpriced: bool = False
    """It has reported something that has no price, so no cost budget can hold it."""
    costliest_agent: Amount | None = None
    """Of those with tools that have answered."""

    def learn_agent(self, billed: Amount) -> None:
        self.costliest_agent = billed.at_least(self.costliest_agent or NOTHING)

    def learn_length(self, usage: Usage, *, answered: bool) -> None:
        self.thinks |= usage.reasoning_tokens > 0
        if answered:
            capped = usage.output_tokens - usage.reasoning_tokens * self.reasons_past_cap
            self.shortest = capped if self.shortest is None else min(self.shortest, capped)
            self.longest = max(self.longest or 0, capped)
            self.answers += 1

    def learn(self, usage: Usage, needs: Needs, cap: int, *, answered: bool) -> None:
        output, reasoning = usage.output_tokens, usage.reasoning_tokens
        self.is_unpriced |= not usage.cost_known and any(needs.price)
        self.reasons_past_cap |= needs.billing.reasons_past_cap or (reasoning > 0 and output > cap)
        uncapped = reasoning if self.reasons_past_cap else 0
        self.learn_length(usage, answered=answered)
        listed = usage.input_tokens * needs.price[0] + output * needs.price[1] + needs.fees
        extra = _NO_EXTRA
        if usage.input_tokens > needs.input_tokens or usage.cost > listed or uncapped:
            extra = _Extra(max(0, usage.input_tokens - needs.input_tokens), max(0.0, usage.cost - listed), uncapped)
            self.was_surprised = True
        self.surprises.append((needs.input_tokens, extra))

    def _scaled_surprises(self, needs: Needs) -> list[_Extra]:
        return [_scaled(extra, size, needs.input_tokens) for size, extra in self.surprises if extra != _NO_EXTRA]

    def extras(self, needs: Needs) -> tuple[_Extra, _Extra]:
        """What a request must have room for, and what it holds beside others.

        The first leaves out the largest of several surprises, so one odd request gets no other refused.
        """
        likely = most = _NO_EXTRA
        if self.was_surprised and (seen := self._scaled_surprises(needs)):
            tokens, cost, reasoning = map(sorted, zip(_NO_EXTRA, *seen, strict=True))
            rank = -2 if len(self.surprises) > 1 else -1
            likely = _Extra(tokens[rank], cost[rank], reasoning[-1])
            most = _Extra(tokens[-1], cost[-1], reasoning[-1])
        if self.reasons_past_cap or needs.billing.reasons_past_cap:
            likely = likely._replace(reasoning_tokens=likely.reasoning_tokens if self.surprises else THINKING_ROOM)
            most = most._replace(reasoning_tokens=max(ROOMY, 2 * most.reasoning_tokens))
        return likely, most


def _scaled(extra: _Extra, size: int, new_size: int) -> _Extra:
    """What came on top of a long prompt, in proportion to another prompt. It grows to that prompt's size at most."""
    if size < _MOSTLY_FRAMING:
        return extra
    ratio = new_size / size
    tokens = min(math.ceil(extra.input_tokens * ratio), max(extra.input_tokens, new_size))
    return _Extra(tokens, extra.cost * min(ratio, 1), extra.reasoning_tokens)


@dataclass(slots=True)
class Needs:
    """What is known of a request before it is sent."""

    input_tokens: int
    """A high estimate."""
    price: tuple[float, float]
    max_output: int
    reasoning: str | None
    """The effort that it asks for."""
    cut_at: int
    """A cap that proved too small for this very request, or 0."""
    concurrency: int
    """How many requests should be able to fly together."""
    billing: Billing = field(default_factory=Billing)
    searches: int = 0
    """The most that the provider may run for it. `input_tokens` has what they add."""
    is_batched: bool = False
    shared: Sequence[Ledger] = ()
    """Of a request for a batch: the budgets in which it leaves `KEPT_FROM_BATCHES` free."""
    prompt_tokens: int = 0
    """`input_tokens`, without what searches find."""
    is_first: bool = False
    """Its agent has not started, and so lets those that have finish first."""
    stake: Stake | None = None
    """Its agent's, if more requests may follow."""
    prospects: Prospects | None = None

    @property
    def fees(self) -> float:
        return self.billing.fee + self.billing.fees_for(self.searches)


class Reservation:
    """Picks a request's output cap, and takes a `Hold` on its cost in every ledger above the job.

    The cap is a fair share of what is left. It is never under twice the longest answer so far while waiting for other
    requests could make that room, and only the last calls get the crumbs. A reply that it cuts off gets all that
    is left for its second try.
    """

    def __init__(self, ledgers: Sequence[Ledger], stats: UsageStats, needs: Needs, wake: Callable[[], object]) -> None:
        """Holds the room at once if it can. `wake` is called when it is held or refused."""
        self.ledgers = ledgers
        self.cap = 0
        self._stats = stats
        self._needs = needs
        self._wake = wake
        self.is_waiting = True
        self._held: Hold | None = None  # from when it has room until it is closed
        self._refusal: tuple[str, Ledger] | None = None
        self._extra = _NO_EXTRA
        self.is_batched = needs.is_batched
        self.is_first = needs.is_first
        self._to_keep: Amount | None = None  # for its agent's last request
        if needs.prospects is not None:
            self._plan_last_request(needs.prospects)
        queued = (ledger for ledger in ledgers if ledger.has_any_before(self))
        blocker = next(queued, None) or self.attempt()
        if blocker is not None:
            blocker.enqueue(self)

    @property
    def hold(self) -> Hold:
        assert self._held is not None
        return self._held

    def check(self) -> None:
        """Raise if it was refused."""
        if self._refusal is not None:
            why, ledger = self._refusal
            cut = "the answer was cut off; " if self._needs.cut_at else ""
            if searches := self._needs.searches:
                why += f" That is with room for {searches} web searches, and a lower max_uses needs less."
            raise BudgetExceeded(f"budget exceeded: {cut}{why}", ledger)

    def attempt(self) -> Ledger | None:
        """Hold the room or refuse the request, or else return the ledger to wait for."""
        if not self.is_waiting:
            return None
        needs, stats = self._needs, self._stats
        least, bare, enough = self._caps()
        likely, most = stats.extras(needs)
        cap = min(needs.max_output, max(ROOMY, enough))
        shares = 2 * needs.concurrency + 2
        self._extra = most
        if self.is_first and (busy := self._wanted_by_others(bare)) is not None:
            return busy
        if stats.probe is None and not needs.shared and self._has_plenty(cap, shares):
            self._hold(cap)
            return None
        self._extra = likely
        for ledger in self.ledgers:
            ledger.renew()
            if (refusal := self._refusal_by(ledger, least)) is not None:
                if ledger.may_be_stale or self._may_get_room_back(ledger, least) or self._may_be_left(ledger, least):
                    return ledger
                self.is_waiting, self._refusal = False, (refusal, ledger)
                self._wake()
                return None
        self._extra = most
        if most != likely and (short := self._short_of(enough)):
            if busy := next(filter(self._is_worth_waiting_for, short), None):
                return busy
            self._extra = likely  # no wait could make room for more
        if needs.concurrency > FIRST_WIDTH and not needs.is_batched:  # a wider run shares a budget no more thinly
            enough = max(enough, self._cap_at_usual_width(cap))
        for ledger in self.ledgers:
            tokens, cost = self._free_in(ledger)
            free = allowed = self._affords(tokens, cost)
            if ledger in needs.shared:
                allowed = self._affords(*_free_for_batches_in(ledger))
            if (allowed < enough and self._is_worth_waiting_for(ledger)) or (free < bare and ledger.held.count):
                return ledger
            if stats.probe is not None and ledger.max_cost < math.inf and ledger in stats.probe.ledgers:
                return ledger
            share = self._affords(tokens / shares, cost / shares)
            cap = int(min(cap, free, max(allowed, bare), max(share, enough)))
        self._hold(cap)
        return None

    def _caps(self) -> tuple[int, int, int]:
        """The least that it is sent with, what it waits for any request for, and what it would like."""
        needs, stats = self._needs, self._stats
        usual = FIRST_GUESS if stats.longest is None else 2 * stats.longest + 32
        if needs.stake is not None:  # calls of tools say little of the answer's length
            usual = max(usual, FIRST_GUESS)
        least = max(stats.shortest or 1, needs.cut_at + 1)
        if needs.prospects is not None and needs.prospects.stage != "crumbs":
            answer = needs.prospects.answer_tokens
            least = max(least, answer if needs.prospects.stage == "last" else answer // 2)
            usual = max(usual, answer)
        bare = max(usual, 4 * needs.cut_at)
        enough = max(bare, self._room_to_think())
        if needs.cut_at and not needs.is_batched:
            enough = needs.max_output
        most = needs.max_output
        return min(most, least), min(most, bare), min(most, enough)

    # What agents have a stake in

    def _plan_last_request(self, prospects: Prospects) -> None:
        needs, stake = self._needs, self._needs.stake
        if prospects.stage == "working" or stake is None or stake.kept is None:
            thinks = self._room_to_think() > 0
            prospects.plan_answer(needs.price, self._stats.longest or 0, needs.max_output, thinks=thinks)
        if prospects.stage == "working":
            fee = Amount(0, needs.billing.fee)
            self._to_keep = prospects.last_request(needs.prompt_tokens, needs.price).plus(fee)

    def _set_aside(self, ledger: Ledger) -> Amount:
        """What the request must leave of a budget: for last requests, and for the rest of its workflow."""
        needs = self._needs
        if needs.prospects is None or needs.stake is None:
            return ledger.kept.amount
        own = needs.stake.kept or NOTHING
        aside = ledger.kept.amount.minus(own).plus(needs.prospects.spared(ledger, needs.price))
        if self._to_keep is not None:
            return aside.plus(self._to_keep)
        return aside.at_most(ledger.left.minus(own)).at_least(NOTHING)

    def _free_in(self, ledger: Ledger) -> tuple[float, float]:
        """The tokens and the dollars that are neither spent, held nor set aside."""
        spent, held = ledger.spent, ledger.held
        tokens, cost = ledger.max_tokens - (spent.tokens + held.tokens), ledger.max_cost - (spent.cost + held.cost)
        if not ledger.kept.count and self._needs.prospects is None:
            return tokens, cost
        aside = self._set_aside(ledger)
        return tokens - aside.tokens, cost - aside.cost

    def _wanted(self) -> Amount | None:
        """What its agent is likely to need beside this request and what it keeps. Nobody waits for a batch's."""
        needs = self._needs
        if needs.stake is None or needs.is_batched:
            return None
        if needs.prospects is None:
            return rest_of_agent(needs.stake, self._stats.costliest_agent, needs.prompt_tokens, needs.price)
        return amount_of(needs.input_tokens - needs.prompt_tokens, 0, needs.price)  # a paused search's results

    def _wanted_by_others(self, cap: int) -> Ledger | None:
        """A budget that can't see both this agent and those that have started to their ends."""
        for ledger in self.ledgers:
            if ledger.wanted.count:
                wanted = ledger.wanted.amount.plus(self._wanted() or NOTHING)
                tokens, cost = self._free_in(ledger)
                if self._affords(tokens - wanted.tokens, cost - wanted.cost) < cap:
                    return ledger
        return None

    def _may_be_left(self, ledger: Ledger, least: int) -> bool:
        """Whether a new agent lacks only what others keep, who may well end without using it."""
        if not (self.is_first and ledger.kept.count and self._is_worth_waiting_for(ledger)):
            return False
        return self._affords(*ledger.left.minus(self._set_aside(ledger)).plus(ledger.kept.amount)) >= least

    # Its cap

    def _is_worth_waiting_for(self, ledger: Ledger) -> bool:
        """For a roomier cap. A request that is sent by itself waits for a batch only if it can't go at all."""
        if self.is_batched:
            return ledger.held.count > 0
        return ledger.has_calls

    def _may_get_room_back(self, ledger: Ledger, least: int) -> bool:
        """Whether only parked requests are in its way. They may be of the batch that others already wait for."""
        if not (self.is_batched and ledger.held.count):
            return False
        spent = ledger.spent.amount.minus(ledger.parked)
        return self._affords(ledger.max_tokens - spent.tokens, ledger.max_cost - spent.cost) >= least

    def _cap_at_usual_width(self, most: int) -> int:
        """0 once the lengths are known. The first answers are the shortest, so that takes more than are in flight."""
        shares = 2 * FIRST_WIDTH + 2
        extra_in_flight = min(ledger.held.count for ledger in self.ledgers) - shares
        if self._stats.answers >= 2 * max(FIRST_WIDTH, extra_in_flight):
            return 0
        left = ((each.max_tokens - each.spent.tokens, each.max_cost - each.spent.cost) for each in self.ledgers)
        return int(min(most, *(self._affords(tokens / shares, cost / shares) for tokens, cost in left)))

    def _has_plenty(self, cap: int, shares: int) -> bool:
        """Whether a fair share of each ledger pays for this cap, as it does until a budget is nearly spent."""
        tokens = (self._fixed_tokens + cap) * shares
        cost = (self._fixed_cost + cap * self._needs.price[1]) * shares
        for ledger in self.ledgers:
            free_tokens, free_cost = self._free_in(ledger)
            if free_tokens < tokens or free_cost < cost:
                return False
        return True

    def _room_to_think(self) -> int:
        needs, stats = self._needs, self._stats
        thinks = needs.reasoning not in (None, "none") or needs.billing.thinks or stats.thinks
        if not thinks or needs.billing.reasons_past_cap:
            return 0
        if stats.longest is None:
            return ROOMY
        if needs.is_batched:  # a wait takes as long as a second try, and a whole batch has shown its lengths
            return min(THINKING_ROOM, max(4 * stats.longest, FIRST_GUESS))
        return THINKING_ROOM

    def _short_of(self, output_tokens: int) -> list[Ledger]:
        return [ledger for ledger in self.ledgers if self._affords(*self._free_in(ledger)) < output_tokens]

    def _refusal_by(self, ledger: Ledger, least: int) -> str | None:
        """Why the ledger could not pay for so many output tokens even with nothing else in flight, if so."""
        aside = self._set_aside(ledger)
        tokens, cost = ledger.left.minus(aside)
        others = "" if aside == NOTHING else " beside what is kept for last answers"
        if self._affords(tokens, math.inf) < least:
            return (
                f"it needs {self._fixed_tokens + least:,} tokens or more, and {max(tokens, 0):,.0f} of "
                f"{ledger.max_tokens:,} are left{others}. {ledger.advice('token_budget')}"
            )
        if self._affords(tokens, cost) < least:
            return (
                f"it needs ${self._fixed_cost + least * self._needs.price[1]:.4g} or more, and "
                f"${max(cost, 0):.4g} of ${ledger.max_cost:g} is left{others}. {ledger.advice('cost_budget')}"
            )
        return None

    def _hold(self, cap: int) -> None:
        self.is_waiting, self.cap = False, cap
        amount = Amount(self._fixed_tokens + cap, self._fixed_cost + cap * self._needs.price[1])
        self._held = Hold(self.ledgers, amount)
        if (stake := self._needs.stake) is not None:
            stake.claim(self._to_keep or stake.kept, self._wanted())  # a last request may have to be sent again
        if self._stats.needs_probe and self._stats.probe is None:
            self._stats.probe = self
        self._wake()

    @property
    def _fixed_tokens(self) -> int:
        """All that the cap does not bound."""
        return self._needs.input_tokens + self._extra.input_tokens + self._extra.reasoning_tokens

    @property
    def _fixed_cost(self) -> float:
        needs, extra = self._needs, self._extra
        input_cost = (needs.input_tokens + extra.input_tokens) * needs.price[0]
        return input_cost + extra.reasoning_tokens * needs.price[1] + needs.fees + extra.cost

    def _affords(self, tokens: float, cost: float) -> float:
        """The output tokens that so much pays for, beside the input."""
        tokens -= self._fixed_tokens
        cost -= self._fixed_cost
        if output_price := self._needs.price[1]:
            return min(tokens, cost / output_price)
        return tokens if cost >= 0 else -1

    def close_unfinished(self, receipt: Receipt, now: float) -> None:
        """Its streamed reply was stopped or broke off. It is charged its input, and the most that was written."""
        needs, reported = self._needs, receipt.reported
        reasoning, output_price = self._extra.reasoning_tokens, needs.price[1]
        tokens, cost = self._fixed_tokens - reasoning, self._fixed_cost - reasoning * output_price
        # Searches add input and fees that are reported only at the end.
        if reported is not None and reported.input_tokens and not needs.searches:
            tokens = reported.input_tokens
            if reported.cost_known:
                cost = reported.cost
        output = min(self.cap + reasoning, receipt.most_output(now))
        self._end_probe()
        hold, self._held = self.hold, None
        self._bill(hold, Amount(tokens + output, cost + output * output_price).as_usage())

    def park(self) -> None:
        """Its request stays in a batch."""
        hold, self._held = self.hold, None
        self._end_probe()
        hold.park()

    def close(
        self, usage: Usage | None = NO_USAGE, *, answered: bool = False, charged_ahead: Usage | None = None
    ) -> None:
        """Swap the reservation for what was spent. `None`, for a call that reported nothing, keeps all of it.

        A call that reported its spend as it went, `charged_ahead`, is charged no more.
        """
        hold, self._held, self.is_waiting = self._held, None, False
        if hold is None:
            return
        if answered:
            self._stats.needs_probe = False
        self._end_probe()
        if charged_ahead is not None:
            self._stats.learn(charged_ahead, self._needs, self.cap, answered=answered)
            usage = NO_USAGE if charged_ahead.cost else unpriced(NO_USAGE)
        elif usage is not None and (usage.input_tokens or usage.output_tokens or usage.cost):
            self._stats.learn(usage, self._needs, self.cap, answered=answered)
        self._bill(hold, usage)

    def _bill(self, hold: Hold, usage: Usage | None) -> None:
        if self._needs.stake is not None:
            self._needs.stake.end_request(hold.amount if usage is None else Amount.of(usage))
        hold.close(usage)

    def _end_probe(self) -> None:
        if self._stats.probe is self:
            self._stats.probe = None


def check_not_passed(ledgers: Sequence[Ledger]) -> None:
    """For a call that no cap bounds, such as a coding agent's. Raises `BudgetExceeded`."""
    for ledger in ledgers:
        ledger.renew()
        spent = ledger.spent
        if spent.tokens > ledger.max_tokens:
            said = f"{spent.tokens:,} of {ledger.max_tokens:,} tokens are spent. {ledger.advice('token_budget')}"
        elif spent.cost > ledger.max_cost and not math.isclose(spent.cost, ledger.max_cost):
            said = f"${spent.cost:.4g} of ${ledger.max_cost:g} is spent. {ledger.advice('cost_budget')}"
        else:
            continue
        raise BudgetExceeded(f"budget exceeded: {said}", ledger)


def _free_for_batches_in(ledger: Ledger) -> tuple[float, float]:
    """A parked batch may never be collected, so however much it takes, later ones get a part of the rest."""

    def free(limit: float, spent: float, held: float, parked: float) -> float:
        beside_parked = (limit - spent + parked) * (1 - KEPT_FROM_BATCHES) - parked
        return max(beside_parked, (limit - spent) * KEPT_FROM_BATCHES) - held

    spent, held, parked = ledger.spent, ledger.held, ledger.parked
    return (
        free(ledger.max_tokens, spent.tokens, held.tokens, parked.tokens),
        free(ledger.max_cost, spent.cost, held.cost, parked.cost),
    )
