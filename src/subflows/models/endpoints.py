"""What a root session knows of one model: its pace, its facts, and whether it is out of order."""

from __future__ import annotations

import time
import weakref
from typing import TYPE_CHECKING

from subflows.core.errors import ProviderError
from subflows.core.tasks import Tasks
from subflows.models.protocol import Model, ModelInfo, Resources, info_of
from subflows.models.rate_limiter import RateLimiter

if TYPE_CHECKING:
    from subflows.core.jobs import Job
    from subflows.core.runs import Run
    from subflows.models.names import Models


class Endpoint:
    def __init__(self, model: Model, models: Models, limiter: RateLimiter) -> None:
        self.model = model
        self.name: str | None = getattr(model, "name", None)
        self.is_fake: bool = getattr(model, "stands_in", False)
        self.limiter = limiter
        self.fallbacks = [models.resolve(each)[0] for each in getattr(model, "fallbacks", None) or ()]
        self.fault: ProviderError | None = None
        self._fault_at = 0.0
        self._faulted: weakref.WeakSet[Run] = weakref.WeakSet()
        self.known: ModelInfo | None = None
        self.price: tuple[float, float] | None = None if self.is_fake or hasattr(model, "info") else _price(model)
        """For a model of the user's own, which may report tokens alone."""

    async def info(self, resources: Resources) -> ModelInfo:
        if self.known is None:
            self.known = await info_of(self.model, resources)
        return self.known

    def break_down(self, error: ProviderError, run: Run) -> None:
        self.fault, self._fault_at = error, time.time()
        self._faulted.add(run)

    def check(self, job: Job) -> None:
        """A bad key fails its run's jobs, and all that were queued, unsent. A later run tries afresh."""
        if self.fault is not None and (job.created_at <= self._fault_at or job.run in self._faulted):
            raise self.fault.with_traceback(None)


class Endpoints:
    """By model object, for as long as an agent's settings hold it. Objects that name the same endpoint share a pace."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._lines: weakref.WeakValueDictionary[int, Endpoint] = weakref.WeakValueDictionary()
        self._kept: dict[object, Endpoint] = {}

    def get(self, model: Model, tasks: Tasks) -> Endpoint:
        endpoint = self._lines.get(id(model))
        if endpoint is None:
            rates = getattr(model, "requests_per_minute", None), getattr(model, "tokens_per_minute", None)
            key = (getattr(model, "endpoint", None) or getattr(model, "name", None) or id(model), *rates)
            known = self._kept.get(key)
            endpoint = Endpoint(model, self._models, known.limiter if known else RateLimiter(tasks, *rates))
            self._lines[id(model)] = endpoint
            if key[0] != id(model):  # one without a name can't be met again as another object
                self._kept[key] = endpoint
        return endpoint


def _price(model: Model) -> tuple[float, float] | None:
    price = getattr(model, "price", None)
    return (price[0], price[1]) if isinstance(price, tuple | list) and len(price) == 2 else None
