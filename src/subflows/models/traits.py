"""All that a model may say of itself besides `complete`. No other module looks for an attribute on a model."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from subflows.core.errors import UsageError
from subflows.models.pricing.prices import Price
from subflows.models.profiles.cache_marks import CacheRules
from subflows.models.protocol import Model, Reply, Request, Resources
from subflows.models.recipes import NoRecipe, Recipe

if TYPE_CHECKING:
    from subflows.models.wire.batch_apis import BatchApi


@dataclass(frozen=True, slots=True)
class ModelTraits:
    # Any model may have these.
    name: str | None
    requests_per_minute: float | None
    tokens_per_minute: float | None
    fallbacks: Sequence[str | Model]
    reports_cost: bool
    """Its replies have their cost, or say that it is unknown. Any other model may report tokens alone."""
    price: Price | None
    """The one that it states, if any."""

    # Our own classes have these too, and a wrapper around one may pass them on.
    identity: object
    """What shapes its answers, for fingerprints."""
    account: Hashable | None
    """Equal for models that draw on one quota at one address. It holds no key."""
    served_by: str | None
    """Its provider, if its name does not begin with that."""
    own_server: bool
    """Its name alone would lead somewhere else. That is so for any class that does not say."""
    stands_in: bool
    """It is a fake, which answers for every model that is named."""
    play_back: Callable[[Request, str], Awaitable[Reply]] | None
    """A recording has this in place of `complete`. It takes the job's fingerprint, and attachments as references."""
    recipe: Callable[[], Recipe | None]
    """How to make it again; `None` if its name does. Raises `NoRecipe` if nothing that may be stored does."""
    batch_api: Callable[[Resources], BatchApi] | None
    """Its provider's, also if it is not batched: it may have to collect what an earlier attempt submitted."""
    is_batched: bool
    cache_rules: CacheRules | None
    """`None` if its requests get no marks for a prompt cache."""

    is_runner: bool = False
    """It is a profile's runner: a function that stands for a whole agent."""

    @staticmethod
    def of(model: object, *, is_runner: bool = False) -> ModelTraits:
        name = getattr(model, "name", None)
        stands_in = bool(getattr(model, "stands_in", False))
        reports_cost = stands_in or is_runner or hasattr(model, "info")
        batch_api = getattr(model, "batch_api", None)
        is_batched = batch_api is not None and bool(getattr(model, "batch", False))
        return ModelTraits(
            name=name,
            requests_per_minute=getattr(model, "requests_per_minute", None),
            tokens_per_minute=getattr(model, "tokens_per_minute", None),
            fallbacks=getattr(model, "fallbacks", None) or (),
            reports_cost=reports_cost,
            price=_own_price(model),
            identity=getattr(model, "identity", None) or name,
            account=getattr(model, "quota_id", None),
            served_by=getattr(model, "served_by", None),
            own_server=bool(getattr(model, "own_server", not stands_in)),
            stands_in=stands_in,
            play_back=getattr(model, "play_back", None) if stands_in else None,
            recipe=partial(_recipe_of, model),
            batch_api=batch_api,
            is_batched=is_batched,
            cache_rules=None if is_batched else getattr(model, "cache_rules", None),
            is_runner=is_runner,
        )

    @property
    def is_retried(self) -> bool:
        """A fake's failure is a test's doing, and a runner may have had effects."""
        return not (self.stands_in or self.is_runner)


def _own_price(model: object) -> Price | None:
    try:
        return getattr(model, "given_price", None) or Price.of(getattr(model, "price", None))
    except UsageError:  # the attribute may mean something else in a class of the user's
        return None


def _recipe_of(model: object) -> Recipe | None:
    kind = type(model)
    if not kind.__module__.startswith("subflows.") and not getattr(model, "stands_in", False):
        raise NoRecipe(f"its class {kind.__name__} is not one of ours")
    recipe: Callable[[], Recipe] | None = getattr(model, "recipe", None)
    return None if recipe is None else recipe()
