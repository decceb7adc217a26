"""Which model a name stands for."""

from __future__ import annotations

import logging
import os

from subflows.core.errors import UsageError
from subflows.models.protocol import Model, ModelInfo, Reply, Request, Resources, info_of

logger = logging.getLogger("subflows")


class Models:
    """A session's model, and one for each other name that its agents use."""

    def __init__(self, model: str | Model | None, only: bool = False) -> None:
        self._only = only
        self.default: Model
        if model is None:
            self.default = _Unchosen()
        else:
            self.default = by_name(model) if isinstance(model, str) else _checked(model)
        self._named: dict[object, Model] = {getattr(self.default, "name", None): self.default}

    def resolve(self, model: str | Model) -> tuple[Model, str | None]:
        """The model to call, and the name to put in its requests."""
        name = model if isinstance(model, str) else getattr(_checked(model), "name", None)
        faked = name and getattr(self.default, "stands_in", False) and not getattr(model, "stands_in", False)
        if faked or self._only:  # under a fake, no name leads to a real model
            return self.default, name
        if not isinstance(model, str):
            if name is not None:
                self._named.setdefault(name, model)  # a conversation that it holds is resumed by name
            return model, name
        if name not in self._named:
            self._named[name] = by_name(model)
        return self._named[name], name


def by_name(name: str) -> Model:
    name = name.strip()
    if not name:
        raise UsageError('a model\'s name must be non-empty, such as "local" or "anthropic/claude-sonnet-4-5".')
    kind, _, source = name.partition(":")
    if kind.lower() == "local":
        from subflows.models.local import Local

        return Local(source or None)
    from subflows.models.litellm import LiteLLM

    return LiteLLM(name)


def _checked(model: Model) -> Model:
    if isinstance(model, type) or not callable(getattr(model, "complete", None)):
        raise UsageError(f"a model is a name, or an object with `async def complete(request)`; got {model!r}.")
    return model


class _Unchosen:
    """The model of a session that named none. It says which it is when it is first needed."""

    def __init__(self) -> None:
        chosen = os.environ.get("SUBFLOWS_MODEL", "").strip()
        self.name = chosen or "local"
        self._model = by_name(self.name)
        self._notice = (
            f"Using the model {chosen} (from SUBFLOWS_MODEL)."
            if chosen
            else "Using the small embedded model (local). Name another with model=, --model or SUBFLOWS_MODEL."
        )

    async def info(self, resources: Resources) -> ModelInfo:
        return await info_of(self._model, resources)

    async def complete(self, request: Request) -> Reply:
        if self._notice:
            logger.warning("%s", self._notice)
            self._notice = ""
        return await self._model.complete(request)
