"""What every model behind HTTP has: a name, a price, rates, fallbacks, and options for the provider."""

from __future__ import annotations

import asyncio
import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any, Self

from subflows.core.errors import UsageError
from subflows.core.limits import check_number
from subflows.core.values import as_json
from subflows.models.configs import ModelConfig, NotStorable, storable
from subflows.models.pricing.prices import GivenPrice, Price
from subflows.models.profiles.cache_marks import CacheRules, has_own_marks
from subflows.models.protocol import Model
from subflows.models.traits import ModelTraits

STALL_TIMEOUT = 600.0
"""Some reasoning models send nothing at all while they think."""

_SET_PER_REQUEST = ("model", "messages", "tools", "response_format", "stream", "n")
CAPS = ("max_tokens", "max_completion_tokens")
SHAPING = (
    "extra_body", "frequency_penalty", "logit_bias", "presence_penalty", "reasoning_effort", "seed", "stop",
    "temperature", "thinking", "top_k", "top_p", "verbosity", "web_search_options",
)  # fmt: skip


class RemoteModel:
    def __init__(
        self,
        name: str,
        *,
        price: GivenPrice | None = None,
        requests_per_minute: float | None = None,
        tokens_per_minute: float | None = None,
        fallbacks: Sequence[str | Model] = (),
        stall_timeout: float | None = STALL_TIMEOUT,
        prompt_cache: bool = True,
        **options: Any,
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise UsageError(f"a model's name is non-empty text, such as 'openai/gpt-6-luna', not {name!r}.")
        for option in _SET_PER_REQUEST:
            if option in options:
                raise UsageError(f"{type(self).__name__} sets {option!r} itself for each request. Leave it out.")
        for option in ("max_retries", "num_retries"):
            if options.pop(option, None):
                raise UsageError(f"subflows retries calls itself, within the run's budgets. Leave {option!r} out.")
        if options.pop("batch", False):
            raise no_batches(name)
        check_number("requests_per_minute", requests_per_minute)
        check_number("tokens_per_minute", tokens_per_minute)
        check_number("stall_timeout", stall_timeout)
        if not isinstance(prompt_cache, bool):
            raise UsageError(f"prompt_cache must be True or False, not {prompt_cache!r}.")
        self.name = name
        self.prompt_cache = prompt_cache
        self.given_price = Price.of(price)
        self.price = None if self.given_price is None else self.given_price.highest
        self.requests_per_minute = requests_per_minute
        self.tokens_per_minute = tokens_per_minute
        self.fallbacks = _fallbacks(fallbacks)
        self.stall_timeout = stall_timeout
        self._options = options

    @property
    def identity(self) -> object:
        """What shapes its answers, for finding stored ones: the name and these options, never a key or an address."""
        shaping = {name: self._options[name] for name in SHAPING if name in self._options}
        return [self.name, json.loads(as_json(shaping, repr))] if shaping else self.name

    @property
    def cache_rules(self) -> CacheRules | None:
        if not self.prompt_cache or has_own_marks(self._options):
            return None
        return self._cache_rules()

    def _cache_rules(self) -> CacheRules | None:
        """`None` unless its server is known to take marks."""
        return None

    @property
    def own_server(self) -> bool:
        """Whether its name alone would lead to another server."""
        raise NotImplementedError

    @property
    def quota_id(self) -> str:
        """A digest that is equal for models that have the same name, address and account."""
        raise NotImplementedError

    def config(self) -> ModelConfig:
        """Raises `NotStorable` if it can't be made again. Fallbacks that can't be are left out."""
        options = storable(self._options, SHAPING)
        if self.given_price is not None:
            options["price"] = dataclasses.asdict(self.given_price)
        for name in ("requests_per_minute", "tokens_per_minute"):
            if getattr(self, name) is not None:
                options[name] = getattr(self, name)
        if self.stall_timeout != STALL_TIMEOUT:
            options["stall_timeout"] = self.stall_timeout
        if not self.prompt_cache:
            options["prompt_cache"] = False
        if fallbacks := list(filter(None, map(_stored_fallback, self.fallbacks))):
            options["fallbacks"] = fallbacks
        return ModelConfig(type(self).__name__, self.name, options)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}{''.join(f', {option}=...' for option in self._options)})"


class Watch:
    """On asyncio, raises `TimeoutError` from its block when `heard` has not been called for `seconds`."""

    def __init__(self, seconds: float | None) -> None:
        self._seconds = seconds
        self._timeout = asyncio.timeout(seconds)

    async def __aenter__(self) -> Self:
        await self._timeout.__aenter__()
        return self

    async def __aexit__(self, *exc_info: Any) -> None:
        await self._timeout.__aexit__(*exc_info)

    def heard(self) -> None:
        if self._seconds is not None and not self._timeout.expired():
            self._timeout.reschedule(asyncio.get_running_loop().time() + self._seconds)


def no_batches(name: str) -> UsageError:
    return UsageError(
        f"{name} can't be sent in batches. Only Anthropic and OpenAI can, on their makers' own APIs. "
        "Leave batch out, or choose one of those."
    )


def lowest_cap(options: Mapping[str, Any], *caps: int | None) -> int | None:
    own = map(options.get, CAPS)
    return min((cap for cap in (*own, *caps) if cap), default=None)


def _stored_fallback(model: str | Model) -> str | dict[str, Any] | None:
    if isinstance(model, str):
        return model
    traits = ModelTraits.of(model)
    if traits.own_server or traits.stands_in:
        return None
    try:
        config = traits.config()
    except NotStorable:
        return None
    return traits.name if config is None else dataclasses.asdict(config)


def _fallbacks(fallbacks: object) -> tuple[str | Model, ...]:
    def is_model(model: object) -> bool:
        if isinstance(model, str):
            return bool(model.strip())
        return not isinstance(model, type) and callable(getattr(model, "complete", None))

    if fallbacks is None:
        return ()
    if not isinstance(fallbacks, tuple | list) or not all(map(is_model, fallbacks)):
        # The value is not shown: litellm's own form of this option holds keys.
        raise UsageError("fallbacks is a list of models or their names, such as ['openai/gpt-6-luna'].")
    return tuple(fallbacks)
