"""What a reply cost: by the price that the user gave, the cost that the server reported, or genai-prices' table."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import anyio

from subflows.core.errors import UsageError, unknown
from subflows.core.limits import check_number
from subflows.core.scheduling.tasks import current_tasks
from subflows.core.usage import UnpricedUsage, Usage
from subflows.models.pricing.billing import (
    REGIONAL,
    SHORT_PROMPT,
    Billing,
    asks_for_long_cache,
    is_regional,
    search_fee,
)

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider

GivenPrice = tuple[float, float] | Mapping[str, float]

_RATES = ("input", "output", "cache_read", "cache_write")
_PAST_EVERY_TIER = 10**8  # tokens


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


class Prices:
    """One model's. The table is loaded in a thread when it is first needed, and nothing is ever fetched.

    Args:
        provider: Its id in the table. Without one, the table knows it by `base_url` or not at all.
        service_tier: The tier that requests ask for.
        options: What else is in each request. Fast mode, a region and a long-lived cache cost more.
        address: Where requests go, if `provider` is given too.
    """

    def __init__(
        self,
        name: str,
        *,
        provider: str | None = None,
        base_url: str | None = None,
        given: Price | None = None,
        service_tier: str | None = None,
        options: Mapping[str, Any] | None = None,
        address: str | None = None,
    ) -> None:
        self._name = name
        self._options = options or {}
        self._is_regional = is_regional(name, urlsplit(address or base_url or "").hostname)
        self._provider = provider = provider or ("openai" if self._is_regional else None)
        self._base_url = None if provider else base_url
        self._given = given
        self._service_tier = service_tier
        self._row: tuple[Provider, ModelInfo] | None = None
        self._may_be_listed = bool(provider) or (base_url or "").startswith("https:")

    async def highest(self) -> tuple[float, float] | None:
        """The most that an input token and an output token can cost."""
        if self._given is not None:
            return self._given.highest
        if await self._find() is None:
            return None
        return self._rates_at(_PAST_EVERY_TIER)

    async def billing(self) -> Billing:
        if self._given is not None or (row := await self._find()) is None:
            return Billing.of(self._name, "", self._options)
        return Billing.of(self._name, row[0].id, self._options, self._rates_at(SHORT_PROMPT))

    def _rates_at(self, size: int) -> tuple[float, float]:
        """The dearest rates for a prompt of so many tokens."""
        for_an_hour = size if asks_for_long_cache(self._options) else 0
        plain = self._listed_cost({"input_tokens": size})
        written = self._listed_cost(
            {"input_tokens": size, "cache_write_tokens": size, "cache_write_1h_tokens": for_an_hour}
        )
        with_output = self._listed_cost({"input_tokens": size, "output_tokens": size})
        uplift = self._uplift(self._options.get("inference_geo"))
        return _per_token(uplift * max(plain, written), size), _per_token(uplift * (with_output - plain), size)

    def _uplift(self, region: object) -> float:
        return REGIONAL if self._is_regional or region == "us" else 1.0

    async def usual(self) -> Price | None:
        """The rates for a prompt of ordinary length."""
        if self._given is not None or await self._find() is None:
            return self._given
        few = 1000
        plain = self._listed_cost({"input_tokens": few})
        output = self._listed_cost({"input_tokens": few, "output_tokens": few}) - plain
        read = self._listed_cost({"input_tokens": few, "cache_read_tokens": few})
        written = self._listed_cost({"input_tokens": few, "cache_write_tokens": few})
        return Price(plain / few, output / few, read / few, written / few)

    async def context_tokens(self) -> int | None:
        row = await self._find()
        return None if row is None else row[1].context_window

    async def usage(
        self,
        input_tokens: int,
        output_tokens: int,
        *,
        cache_read: int = 0,
        cache_write: int = 0,
        cache_write_1h: int = 0,
        reasoning: int = 0,
        reported_cost: float | None = None,
        service_tier: str | None = None,
        speed: str | None = None,
        region: str | None = None,
        batch: bool = False,
    ) -> Usage:
        """The cached tokens are part of `input_tokens`, and `cache_write_1h` is part of `cache_write`.

        Args:
            service_tier: The tier that the reply says it was served in. `speed` and `region` are the reply's too.
            batch: It came from a batch. A price that was given is halved then, as every provider's is.
        """
        cache_read = min(cache_read, input_tokens)
        cache_write = min(cache_write, input_tokens - cache_read)
        parts = (cache_read, cache_write, min(reasoning, output_tokens))
        if self._given is not None:
            cost = self._given.cost(input_tokens, output_tokens, cache_read, cache_write)
            return Usage(input_tokens, output_tokens, cost / 2 if batch else cost, *parts)
        if reported_cost is not None:
            return Usage(input_tokens, output_tokens, reported_cost, *parts)
        if await self._find() is None:
            return UnpricedUsage(input_tokens, output_tokens, 0.0, *parts)
        counts = {
            "input_tokens": input_tokens,
            "output_tokens": output_tokens,
            "cache_read_tokens": cache_read,
            "cache_write_tokens": cache_write,
            "cache_write_1h_tokens": min(cache_write_1h, cache_write),
        }
        uplift = self._uplift(region or self._options.get("inference_geo"))
        cost = uplift * self._listed_cost(counts, service_tier, batch, speed) + search_fee(self._name)
        return Usage(input_tokens, output_tokens, cost, *parts)

    async def _find(self) -> tuple[Provider, ModelInfo] | None:
        if self._row is None and self._may_be_listed:
            with anyio.CancelScope(shield=True):  # a reply that has been paid for may be waiting
                self._row = await current_tasks().in_thread(self._look_up)
            self._may_be_listed = self._row is not None
        return self._row

    def _look_up(self) -> tuple[Provider, ModelInfo] | None:
        import genai_prices

        nothing = genai_prices.Usage()
        try:
            if self._provider is None:
                found = genai_prices.calc_price(nothing, self._name, provider_api_url=self._base_url)
            else:
                found = genai_prices.calc_price(nothing, self._name, provider_id=self._provider)
        except LookupError:
            return None
        return found.provider, found.model

    def _listed_cost(
        self, counts: dict[str, int], service_tier: str | None = None, batch: bool = False, speed: str | None = None
    ) -> float:
        import genai_prices

        assert self._row is not None
        provider, model = self._row
        context = {}
        if batch:
            context["processing"] = "batch"
        elif tier := service_tier or self._service_tier:
            context["service_tier"] = tier
        if not batch and (speed or self._options.get("speed")) == "fast":
            context["speed"] = "fast"
        return float(model.calc_price(genai_prices.Usage(**counts), provider, price_context=context).total_price)


def _per_token(cost: float, tokens: int = _PAST_EVERY_TIER) -> float:
    return float(f"{cost / tokens:.6g}")
