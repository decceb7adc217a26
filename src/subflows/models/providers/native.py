"""The base of the classes that write their API's requests themselves, without litellm."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, ClassVar
from urllib.parse import urlsplit

from subflows.core.errors import SetupError, UsageError
from subflows.core.fingerprints import digest
from subflows.models.pricing.prices import ListPrice, Prices
from subflows.models.profiles.table import Abilities
from subflows.models.protocol import ModelInfo, Request, Resources
from subflows.models.providers.remote import RemoteModel, lowest_cap
from subflows.models.wire.failures import Failures
from subflows.models.wire.requests import Exchange
from subflows.models.wire.streams import ReplyStream
from subflows.models.wire.transport import Transfer

_LITELLMS_OPTIONS = {
    "api_base": "base_url",
    "timeout": "stall_timeout",
    "input_cost_per_token": "price",
    "output_cost_per_token": "price",
}


class NativeModel(RemoteModel):
    provider: ClassVar[str]
    """The prefix of its models' names, and of the variables for its key and address. It is genai-prices' id too."""
    family: ClassVar[str | None] = None
    """That of its maker's own models, whose profiles say what they can do in this API."""
    _stream: ClassVar[type[ReplyStream]]
    """Reads its format."""
    _set_per_request: ClassVar[tuple[str, ...]] = ()

    def __init__(self, name: str, *, api_key: str | None = None, base_url: str | None = None, **options: Any) -> None:
        if not isinstance(api_key, str | None):
            raise UsageError(f"api_key must be text, not {type(api_key).__name__}.")
        if base_url is not None:
            check_address(base_url)
        self._api_key = api_key and api_key.strip()
        self._base_url = base_url
        super().__init__(name, **options)

    def _take_options(self) -> None:
        kind = type(self).__name__
        for option in self._options:
            if option in _LITELLMS_OPTIONS:
                raise UsageError(f"{kind} has no option {option!r}. Use {_LITELLMS_OPTIONS[option]}.")
            if option in self._set_per_request:
                raise UsageError(f"{kind} sets {option!r} itself for each request. Leave it out.")
        self._host, self._model, self.name = self._names(self.name)

        fields = {option: value for option, value in self._options.items() if value is not None}
        self._abilities = self._assumed_abilities().corrected(_pop_mapping(fields, "model_info"))
        self._headers = {str(key): str(value) for key, value in _pop_mapping(fields, "extra_headers").items()}
        check_headers(self._api_key or "", *self._headers, *self._headers.values())
        self._drops_params = bool(fields.pop("drop_params", False))
        fields |= _pop_mapping(fields, "extra_body")
        try:
            self._fields: dict[str, Any] = json.loads(json.dumps(fields))
        except (TypeError, ValueError) as error:
            raise UsageError(f"a model's options are sent as JSON, and one can't be: {error}.") from None
        self._prices = Prices(
            self._model,
            provider=self._price_list_id(),
            address=self._address(),
            given=self.given_price,
            options=self._fields,
            otherwise=self._list_price(),
        )

    @classmethod
    def serves(cls, model: str) -> bool:
        """Whether the name `provider/model` leads to this class. Otherwise it is litellm's."""
        return True

    @property
    def own_server(self) -> bool:
        return self._base_url is not None

    @property
    def quota_id(self) -> str:
        return digest(repr((self.name, self._api_key, self._base_url, sorted(self._headers.items()))))

    async def info(self, resources: Resources) -> ModelInfo:
        return await self._info(self._abilities, self._cap(), self._host)

    def _failures(self) -> Failures:
        return Failures(self._host, self._model, self._secrets())

    def _transfer(self, exchange: Exchange) -> Transfer:
        return Transfer(self._stream(exchange), self.stall_timeout)

    # What a provider may do in its own way

    def _names(self, name: str) -> tuple[str, str, str]:
        """Who serves it, its id there, and its `name`. That is litellm's too, so either finds what the other stored."""
        model = name.strip().removeprefix(f"{self.provider}/")
        return self.provider, model, f"{self.provider}/{model}"

    def _exchange(self, request: Request) -> Exchange:
        return Exchange(request, self.name, self._abilities)

    def _assumed_abilities(self) -> Abilities:
        return self.profile if self._is_makers_own else Abilities()

    def _price_list_id(self) -> str | None:
        return self.provider

    def _list_price(self) -> ListPrice | None:
        """For a model that genai-prices lacks."""
        return None

    def _address(self) -> str | None:
        """`None` stands for the provider's own."""
        address = self._base_url or os.environ.get(f"{self.provider.upper()}_BASE_URL", "")
        return address.strip().rstrip("/") or None

    def _secrets(self) -> dict[str, Any]:
        """What an error must not quote, besides the environment's."""
        return {**self._options, "api_key": self._api_key, "base_url": self._base_url}

    # For writing a request

    @property
    def _is_makers_own(self) -> bool:
        return self.family is not None and self.profile.family == self.family

    def _key(self) -> str:
        key = self._api_key or os.environ.get(f"{self.provider.upper()}_API_KEY", "").strip()
        if not key:
            raise self._missing_key()
        check_headers(key)
        return key

    def _missing_key(self) -> SetupError:
        variable, kind = f"{self.provider.upper()}_API_KEY", type(self).__name__
        return SetupError(f"{self.name} needs an API key: set {variable}, or pass api_key= to {kind}.")

    def _cap(self, request_cap: int | None = None) -> int | None:
        """The most output tokens that the options, the model and the request all allow."""
        own = self._fields.get("max_output_tokens")
        return lowest_cap(self._fields, own, request_cap, self._abilities.max_output_tokens)


def check_address(base_url: object) -> None:
    with suppress(ValueError):
        address = urlsplit(base_url.strip() if isinstance(base_url, str) else "")
        if address.scheme in ("http", "https") and address.hostname and address.port != 0:
            return
    # The value is not shown: it may hold a password.
    raise UsageError("base_url must be an http or https address, such as 'http://localhost:8000/v1'.")


def check_headers(*texts: str) -> None:
    if not all(text.isascii() and text.isprintable() for text in texts):
        raise UsageError("api_key and extra_headers must each be one line of ASCII. Copy the key again.")


def _pop_mapping(fields: dict[str, Any], option: str) -> Mapping[str, Any]:
    value = fields.pop(option, {})
    if not isinstance(value, Mapping):
        raise UsageError(f"{option} must be a dict, not {type(value).__name__}.")
    return value
