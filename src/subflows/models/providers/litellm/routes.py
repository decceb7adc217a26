"""What litellm knows of a name: who serves it, what it can do there, and at what price."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from subflows.core.errors import SetupError
from subflows.models.pricing.prices import Counts, ListPrice, Price
from subflows.models.profiles.table import Abilities
from subflows.models.wire.servers import Server, server_of

OLLAMA = "ollama_chat"
_WITH_OWN_CLIENT = ("aiohttp_openai", "text-completion-openai")


@dataclass(frozen=True, slots=True, repr=False)
class Route:
    target: str
    """The name to give litellm."""
    provider: str
    model: str
    address: str | None
    row: Mapping[str, Any]
    """Of litellm's table, with the option `model_info` over it. Empty for a model that neither knows."""
    abilities: Abilities
    has_key: bool
    server: Server

    @property
    def is_listed(self) -> bool:
        """Whether it is in litellm's own table. Giving a price adds a row too, but one that knows of no abilities."""
        return "supports_function_calling" in self.row and "litellm_provider" in self.row

    def require_key(self, litellm: Any) -> None:
        signs_in_otherwise = self.provider.startswith("azure")
        if self.has_key or signs_in_otherwise or litellm.api_key or getattr(litellm, f"{self.provider}_key", None):
            return
        name = f"{self.provider}/{self.model}"
        missing = litellm.validate_environment(name)["missing_keys"]
        if variables := [variable for variable in missing if variable.endswith("_API_KEY")]:
            raise SetupError(f"{name} needs an API key: set {' or '.join(variables)}, or pass api_key= to LiteLLM.")


def find_route(litellm: Any, name: str, options: Mapping[str, Any]) -> Route:
    target = name
    if name.startswith("ollama/"):  # which flattens the conversation into one prompt, and imitates tools
        target = f"{OLLAMA}/{name.removeprefix('ollama/')}"
    address = options.get("api_base") or options.get("base_url")
    try:
        model, provider, key, _ = litellm.get_llm_provider(target, options.get("custom_llm_provider"), address)
    except litellm.BadRequestError:
        provider = None
    if provider is None:
        raise SetupError(
            f"no provider is known for the model {name!r}: write it as provider/model, such as "
            "'anthropic/claude-sonnet-5-5' or 'ollama/llama3.2' (see https://docs.litellm.ai/docs/providers)."
        )
    if provider in _WITH_OWN_CLIENT:
        raise SetupError(
            f"litellm sends {name!r} through its own client, so a reply that broke off could pass for a whole one. "
            "Name a chat model as 'openai/...', or use OpenAICompatible."
        )
    if provider == "openai":
        address = address or os.environ.get("OPENAI_BASE_URL") or os.environ.get("OPENAI_API_BASE")

    known = _row_of(litellm, provider, model, options.get("base_model") or "")
    row = {**known, **(options.get("model_info") or {})}
    is_unknown = "max_input_tokens" not in known  # its server will say so if it has no vision or tools
    is_ollama = provider == OLLAMA
    assumed = Abilities(images=is_ollama or is_unknown, pdfs=False, takes_schema=is_ollama, takes_tools=is_unknown)
    abilities = assumed.corrected(row)
    if "tools" not in (litellm.get_supported_openai_params(model, provider) or ()):
        abilities = abilities.corrected({"supports_function_calling": False})
    has_key = is_ollama or bool(key or options.get("api_key"))
    server = server_of(provider, urlsplit(address or "").hostname)
    return Route(target, provider, model, address, row, abilities, has_key, server)


def _row_of(litellm: Any, provider: str, model: str, base_model: str) -> Mapping[str, Any]:
    """`base_model` is the one behind a deployment's name."""
    if provider == OLLAMA:
        # For a model with no row, litellm blocks the loop to ask the default address about it, whatever `api_base` is.
        row = {"litellm_provider": provider, "mode": "chat", "input_cost_per_token": 0, "output_cost_per_token": 0}
        litellm.model_cost.setdefault(f"{provider}/{model}", row | {"supports_function_calling": True})
    names = (base_model, f"{provider}/{base_model}", base_model.partition("/")[2], f"{provider}/{model}", model)
    return next(filter(None, map(litellm.model_cost.get, names)), {})


def list_price_in(row: Mapping[str, Any]) -> ListPrice | None:
    """For the many providers and regions that genai-prices lacks."""
    if _price_in(row, Counts(0)) is None:
        return None
    return partial(_cost_by, row)


def _cost_by(row: Mapping[str, Any], counts: Counts) -> float:
    price = _price_in(row, counts)
    assert price is not None
    surcharges = row.get("provider_specific_entry") or {}
    return price.cost_of(counts) * float(surcharges.get(counts.speed, 1))


def _price_in(row: Mapping[str, Any], counts: Counts) -> Price | None:
    """The dearest rates that a request meets, for its length and its service tier."""
    service_tier = "priority" if counts.service_tier == "fast" else counts.service_tier or ""
    bands = [band for band in row.get("tiered_pricing") or () if band.get("range", [0])[0] <= counts.input]

    def rate(names: str) -> float | None:
        pattern = re.compile(rf"(?:{names})(?:_above_(\d+)k_tokens)?(?:_{re.escape(service_tier)})?")
        rates = []
        for band in (row, *bands):
            for name, value in band.items():
                match = pattern.fullmatch(name)
                if match and value is not None and 1000 * int(match[1] or 0) <= counts.input:
                    rates.append(value)
        return max(rates, default=None)

    input, output = rate("input_cost_per_token"), rate("output_cost_per_(?:reasoning_)?token")
    if input is None or output is None:
        return None
    read = rate("cache_read_input_token_cost")
    for_hours = r"(?:_above_\d+hr)?" if counts.cache_write_1h else ""
    written = rate(f"cache_creation_input_token_cost{for_hours}")
    return Price(input, output, input if read is None else read, written or input)
