"""Which model a name stands for."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Callable
from typing import Any

from subflows.core.errors import UsageError
from subflows.models.client.endpoints import Endpoint, Endpoints
from subflows.models.configs import ModelConfig
from subflows.models.protocol import Model
from subflows.models.traits import is_model

logger = logging.getLogger("subflows")


class ModelNames:
    """Only the session's model and its profiles' can give a name another meaning than `by_name` does.

    A model object that is passed to one call serves that call alone: it may hold another user's key or address.
    """

    def __init__(self, model: str | Model | None, endpoints: Endpoints) -> None:
        self._endpoints = endpoints
        self._notice: str | None = None
        if model is None:
            model, self._notice = _default_model()
        self.default = endpoints.get(as_model(model))
        self._named: dict[str | None, Endpoint] = {self.default.traits.name: self.default}

    def define(self, model: str | Model) -> None:
        """Let a profile's model be found by its name, unless that name is taken."""
        endpoint, name = self.resolve(model)
        if name is not None:
            self._named.setdefault(name, endpoint)

    def resolve(self, model: str | Model) -> tuple[Endpoint, str | None]:
        """The endpoint to call, and the name to put in its requests."""
        is_faked = self.default.traits.stands_in  # under a fake, no name leads to a real model
        if not isinstance(model, str):
            endpoint = self._endpoints.get(as_model(model))
            name = endpoint.traits.name
            is_replayed = self.default.traits.play_back is not None  # a recording holds every model's replies
            if is_replayed or (is_faked and name and not endpoint.traits.stands_in):
                return self.default, name
            return endpoint, name
        if is_faked and model:
            return self.default, model
        if model not in self._named:
            self._named[model] = self._endpoints.get(by_name(model))
        return self._named[model], model

    def announce_default(self) -> None:
        """A session that named no model says which it has, when that is first called."""
        if self._notice is not None:
            logger.warning("%s", self._notice)
            self._notice = None


def by_name(name: str, **options: Any) -> Model:
    """The options are for a remote model. The embedded one takes none."""
    name = name.strip()
    if not name:
        raise UsageError('a model\'s name must be non-empty, such as "local" or "anthropic/claude-sonnet-5-5".')
    kind, _, source = name.partition(":")
    if kind.lower() == "local":
        from subflows.models.providers.local.model import Local
        from subflows.models.providers.remote import no_batches

        if options.get("batch"):
            raise no_batches(name)
        return Local(source or None)
    if native := _native_class(name):
        return native(name, **options)
    from subflows.models.providers.litellm.model import LiteLLM

    return LiteLLM(name, **options)


def _native_class(name: str) -> Callable[..., Model] | None:
    """Our class for the maker's own API, if the name leads there."""
    provider, _, model = name.partition("/")
    if provider not in ("anthropic", "openai") or not model or _is_litellm_set_up(provider):
        return None
    if provider == "anthropic":
        from subflows.models.providers.anthropic.model import Anthropic

        return Anthropic
    from subflows.models.providers.openai.model import OpenAI

    # Few of the servers that stand in for OpenAI have its Responses API.
    return OpenAI if OpenAI.serves(model) and not OpenAI.address_in_environment() else None


def _is_litellm_set_up(provider: str) -> bool:
    """Whether the program gave litellm itself an address or a key, which only litellm would use."""
    settings = vars(sys.modules["litellm"]) if "litellm" in sys.modules else {}
    return any(settings.get(setting) for setting in ("api_base", "api_key", f"{provider}_key"))


def by_config(config: ModelConfig, base_url: str | None = None) -> Model:
    """With `base_url`, it is the model of that name on a server that speaks OpenAI's chat completions."""
    options = dict(config.options)
    if "fallbacks" in options:
        options["fallbacks"] = list(map(_stored_fallback, options["fallbacks"]))
    if base_url is not None:
        from subflows.models.providers.chat.model import OpenAICompatible

        options.pop("timeout", None)  # litellm's own
        return OpenAICompatible(config.name, base_url=base_url, **options)
    if config.kind == "Anthropic":
        from subflows.models.providers.anthropic.model import Anthropic

        return Anthropic(config.name, **options)
    if config.kind == "OpenAI":
        from subflows.models.providers.openai.model import OpenAI

        return OpenAI(config.name, **options)
    if config.kind in ("LiteLLM", "OpenAICompatible"):  # without its address, the name is litellm's
        from subflows.models.providers.litellm.model import LiteLLM

        return LiteLLM(config.name, **options)
    raise UsageError(f"this version of subflows can't make a {config.kind} from a stored run. Name a --model.")


def _stored_fallback(stored: str | dict[str, Any]) -> str | Model:
    return stored if isinstance(stored, str) else by_config(ModelConfig(**stored))


def as_model(model: str | Model) -> Model:
    if isinstance(model, str):
        return by_name(model)
    if not is_model(model):
        raise UsageError(f"a model is a name, or an object with `async def complete(request)`; got {model!r}.")
    return model


def _default_model() -> tuple[str, str]:
    """Its name, and how the log says so."""
    if name := os.environ.get("SUBFLOWS_MODEL", "").strip():
        return name, f"Using the model {name} (from SUBFLOWS_MODEL)."
    return "local", "Using the small embedded model (local). Name another with model=, --model or SUBFLOWS_MODEL."
