"""What a reply cost: by the price that the user gave, the cost that the server reported, or the list price."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from decimal import Decimal
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import anyio

from subflows.core.errors import UsageError, unknown
from subflows.core.imports import load
from subflows.core.limits import check_number
from subflows.core.scheduling.tasks import current_tasks
from subflows.core.usage import UnpricedUsage, Usage, make_usage
from subflows.models.pricing.billing import BATCH_SHARE, REGIONAL, SHORT_PROMPT, Billing
from subflows.models.profiles.table import profile_of

GivenPrice = tuple[float, float] | Mapping[str, float]

_RATES = ("input", "output", "cache_read", "cache_write")
_PAST_EVERY_TIER = 10**8  # tokens
_ORDINARY_PROMPT = 1000
_REGIONAL_HOST = re.compile(r"[a-z]+\.api\.openai\.com")


@dataclass(frozen=True, slots=True)
class Counts:
    """What a provider says that a reply used, in any API."""

    input: int
    output: int = 0
    cache_read: int = 0
    """Part of `input`, as `cache_write` is."""
    cache_write: int = 0
    cache_write_1h: int = 0
    """Part of `cache_write`."""
    reasoning: int = 0
    """Part of `output`."""
    cost: float | None = None
    """In US dollars, if the server states it."""
    service_tier: str | None = None
    speed: str | None = None
    region: str | None = None
    batch: bool = False


ListPrice = Callable[[Counts], float]
"""The US dollars that a price list asks for these counts."""


@dataclass(frozen=True, slots=True)
class Price:
    """US dollars for each token."""

    input: float
    output: float
    cache_read: float
    cache_write: float

    @staticmethod
    def of(given: object) -> Price | None:
        """From the option `price`. A cache rate that is left out is the input's."""
        if given is None:
            return None
        if isinstance(given, tuple | list) and len(given) == 2:
            given = dict(zip(_RATES, given, strict=False))
        if not isinstance(given, Mapping) or given.get("input") is None or given.get("output") is None:
            raise UsageError(
                "price is dollars per input and per output token, such as (3e-6, 15e-6), or a dict of input, output, "
                f"cache_read and cache_write; not {given!r}."
            )
        for name, rate in given.items():
            if name not in _RATES:
                raise unknown("part of a price", name, _RATES)
            check_number("price", rate, zero=True)
        rates = [given.get(name) for name in _RATES]
        return Price(*(given["input"] if rate is None else rate for rate in rates))

    @property
    def highest(self) -> tuple[float, float]:
        return max(self.input, self.cache_read, self.cache_write), self.output

    def cost(self, input_tokens: int, output_tokens: int, cache_read: int = 0, cache_write: int = 0) -> float:
        uncached = input_tokens - cache_read - cache_write
        cached_cost = cache_read * self.cache_read + cache_write * self.cache_write
        return uncached * self.input + cached_cost + output_tokens * self.output

    def cost_of(self, counts: Counts) -> float:
        cost = self.cost(counts.input, counts.output, counts.cache_read, counts.cache_write)
        return cost * BATCH_SHARE if counts.batch else cost


class Prices:
    """One model's. The list is genai-prices', which is loaded in a thread when it is first needed and never fetched.

    Args:
        provider: Its id in that list. Without one, the list knows it by `address` or not at all.
        options: What is in each request. A service tier, fast mode, a region and a long-lived cache cost more.
        otherwise: Its list price if genai-prices has none.
    """

    def __init__(
        self,
        model: str,
        *,
        provider: str | None = None,
        address: str | None = None,
        given: Price | None = None,
        options: Mapping[str, Any] | None = None,
        otherwise: ListPrice | None = None,
    ) -> None:
        self._model = model
        self._profile = profile_of(model)
        self._options = options or {}
        self._given = given
        url = urlsplit(address or "")
        is_regional_host = bool(_REGIONAL_HOST.fullmatch(url.hostname or ""))
        self._is_regional = is_regional_host and self._profile.is_dearer_in_a_region
        self._provider = "openai" if is_regional_host else provider
        self._address = f"https://{url.hostname}{url.path}" if url.scheme == "https" else None
        self._is_looked_up = not (self._provider or self._address)
        self._list_price = otherwise
        self._context_tokens: int | None = None

    async def highest(self) -> tuple[float, float] | None:
        """The most that an input token and an output token can cost."""
        if self._given is not None:
            return self._given.highest
        if not await self._is_listed():
            return None
        return self._dearest_rates(_PAST_EVERY_TIER)

    async def usual(self) -> Price | None:
        """The rates for a prompt of ordinary length."""
        if self._given is not None or not await self._is_listed():
            return self._given
        size = _ORDINARY_PROMPT
        plain = self._listed_cost(Counts(size))
        output = self._listed_cost(Counts(size, output=size)) - plain
        read = self._listed_cost(Counts(size, cache_read=size))
        written = self._listed_cost(Counts(size, cache_write=size))
        return Price(plain / size, output / size, read / size, written / size)

    async def billing(self, served_by: str) -> Billing:
        if self._given is not None or not await self._is_listed():
            return Billing.of(self._model, served_by, self._options)
        return Billing.of(self._model, served_by, self._options, self._dearest_rates(SHORT_PROMPT))

    async def context_tokens(self) -> int | None:
        await self._is_listed()
        return self._context_tokens

    async def usage(self, counts: Counts) -> Usage:
        cache_read = min(counts.cache_read, counts.input)
        cache_write = min(counts.cache_write, counts.input - cache_read)
        if (cache_read, cache_write) != (counts.cache_read, counts.cache_write):
            counts = replace(counts, cache_read=cache_read, cache_write=cache_write)
        parts = (cache_read, cache_write, min(counts.reasoning, counts.output))
        if self._given is not None:
            cost = self._given.cost_of(counts)
        elif counts.cost is not None:
            cost = counts.cost
        elif await self._is_listed():
            cost = self._listed_cost(counts) + self._profile.search_fee
        else:
            return UnpricedUsage(counts.input, counts.output, 0.0, *parts)
        return make_usage(counts.input, counts.output, cost, *parts)

    def _dearest_rates(self, size: int) -> tuple[float, float]:
        """For a prompt of so many tokens."""
        keeps_for_hours = re.search(r"'ttl': '\d+h", repr(dict(self._options)))  # at any depth
        plain = self._listed_cost(Counts(size))
        written = self._listed_cost(Counts(size, cache_write=size, cache_write_1h=size if keeps_for_hours else 0))
        output = self._listed_cost(Counts(size, output=size)) - plain
        return _rounded(max(plain, written) / size), _rounded(output / size)

    def _listed_cost(self, counts: Counts) -> float:
        """What the reply doesn't say of its tier, speed and region is as the request asked."""
        assert self._list_price is not None
        tier = counts.service_tier or self._options.get("service_tier")
        speed = counts.speed or self._options.get("speed")
        if (tier, speed) != (counts.service_tier, counts.speed):
            counts = replace(counts, service_tier=tier, speed=speed)
        cost = self._list_price(counts)
        if self._is_regional or (counts.region or self._options.get("inference_geo")) == "us":
            return cost * REGIONAL
        return cost

    async def _is_listed(self) -> bool:
        if not self._is_looked_up:
            with anyio.CancelScope(shield=True):  # a reply that has been paid for may be waiting
                await current_tasks().in_thread(self._look_up)
        return self._list_price is not None

    def _look_up(self) -> None:
        genai_prices = load("genai_prices")
        where = {"provider_id": self._provider} if self._provider else {"provider_api_url": self._address}
        with suppress(LookupError):
            found = genai_prices.calc_price(genai_prices.Usage(), self._model, **where)
            self._list_price = partial(_genai_cost, found)
            self._context_tokens = found.model.context_window
        self._is_looked_up = True


def _genai_cost(found: Any, counts: Counts) -> float:
    """Adds up the list's rates. Its own `calc_price` checks them all again each time, for a tenth of a call's CPU."""
    context = {}
    if counts.batch:
        context["processing"] = "batch"
    elif counts.service_tier:
        context["service_tier"] = counts.service_tier
    if counts.speed == "fast" and not counts.batch:
        context["speed"] = "fast"
    if not any(model is found.model for model in found.provider.models):
        context = {}  # its prices are another provider's, whose tiers are not this one's
    listed = vars(found.model.get_prices(datetime.fromtimestamp(current_tasks().time(), UTC), context))

    def rate(*keys: str) -> float:
        """The first that is listed."""
        for key in keys:
            if (price := listed.get(key)) is not None:
                return _rate_for(price, counts.input)
        return 0.0

    kept_an_hour = min(counts.cache_write_1h, counts.cache_write)
    per_million = (
        (counts.input - counts.cache_read - counts.cache_write) * rate("input_mtok")
        + counts.cache_read * rate("cache_read_mtok", "input_mtok")
        + (counts.cache_write - kept_an_hour) * rate("cache_write_mtok", "input_mtok")
        + kept_an_hour * rate("cache_write_1h_mtok", "cache_write_mtok", "input_mtok")
        + counts.output * rate("output_mtok")
    )
    return per_million / 1e6 + rate("requests_kcount") / 1e3


def _rate_for(price: Any, input_tokens: int) -> float:
    """A price with tiers has a dearer rate, for all of the tokens, once the prompt is past a tier's start."""
    if isinstance(price, Decimal):
        return float(price)
    passed = [tier.price for tier in price.tiers if input_tokens > tier.start]
    return float(passed[-1] if passed else price.base)


def _rounded(rate: float) -> float:
    return float(f"{rate:.6g}")
