"""What litellm knows of a name: who serves it, what it can do there, and at what price."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from subflows.core.errors import SetupError
from subflows.models.pricing.counts import Counts
from subflows.models.pricing.prices import ListPrice, Price
from subflows.models.profiles.table import Abilities
from subflows.models.search import WEB_SEARCH
from subflows.models.wire.servers import Server, server_of

OLLAMA = "ollama_chat"
_UPLIFT = "uplift"  # our own key in a row: what the route multiplies its rates by
_ONE_FEE_FOR_A_PROMPT = ("gemini", "vertex_ai-language", "perplexity")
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
    if provider.startswith("vertex_ai") and _is_in_a_region(litellm, options):
        row[_UPLIFT] = row.get("regional_endpoint_uplift_multiplier")
    is_unknown = "max_input_tokens" not in known  # its server will say so if it has no vision or tools
    is_ollama = provider == OLLAMA
    assumed = Abilities(images=is_ollama or is_unknown, pdfs=False, takes_schema=is_ollama, takes_tools=is_unknown)
    abilities = assumed.corrected(row)
    if "tools" not in (litellm.get_supported_openai_params(model, provider) or ()):
        abilities = abilities.corrected({"supports_function_calling": False})
    has_key = is_ollama or bool(key or options.get("api_key"))
    server = server_of(provider, urlsplit(address or "").hostname)
    return Route(target, provider, model, address, row, abilities, has_key, server)


def _is_in_a_region(litellm: Any, options: Mapping[str, Any]) -> bool:
    variable = os.environ.get("VERTEXAI_LOCATION") or os.environ.get("VERTEX_LOCATION")
    location = options.get("vertex_location") or litellm.vertex_location or variable or "global"
    return str(location).lower() != "global"


def _row_of(litellm: Any, provider: str, model: str, base_model: str) -> Mapping[str, Any]:
    """`base_model` is the one behind a deployment's name."""
    if provider == OLLAMA:
        # For a model with no row, litellm blocks the loop to ask the default address about it, whatever `api_base` is.
        row = {"litellm_provider": provider, "mode": "chat", "input_cost_per_token": 0, "output_cost_per_token": 0}
        litellm.model_cost.setdefault(f"{provider}/{model}", row | {"supports_function_calling": True})
    if provider == "bedrock":
        model = re.sub(r"^(converse|invoke)/", "", model)  # which only picks its API
    names = (base_model, f"{provider}/{base_model}", base_model.partition("/")[2], f"{provider}/{model}", model)
    return next(filter(None, map(litellm.model_cost.get, names)), {})


def list_price_in(row: Mapping[str, Any]) -> ListPrice | None:
    """For the many providers and regions that genai-prices lacks."""
    if _price_in(row, Counts(0)) is None:
        return None
    return _RowPrice(row)


@dataclass(frozen=True, slots=True, repr=False)
class _RowPrice:
    row: Mapping[str, Any]

    def has_rates_for(self, counts: Counts) -> bool:
        if "litellm_provider" not in self.row:  # they are the user's own
            return True
        needed = []
        if (tier := _tier_of(counts)) not in ("", "flex"):
            needed.append(f"input_cost_per_token_{tier}")
        if counts.cache_write_1h:
            needed.append("cache_creation_input_token_cost_above_1hr")
        if counts.cache_write_12h:
            needed.append("cache_creation_input_token_cost_above_12hr")
        has_speed = counts.speed in (None, "standard", *self._surcharges)
        return has_speed and all(self.row.get(name) is not None for name in needed)

    def cost_of(self, counts: Counts) -> float:
        price = _price_in(self.row, counts)
        assert price is not None
        return price.cost_of(counts) * float(self._surcharges.get(counts.speed, 1)) * float(self.row.get(_UPLIFT) or 1)

    def fee(self, tool: str, uses: int) -> float | None:
        if tool == WEB_SEARCH:
            fee = max((self.row.get("search_context_cost_per_query") or {}).values(), default=None)
        else:
            fee = self.row.get(f"{tool}_grounding_cost_per_query")
        if fee is None:
            return None
        may_bill_once = str(self.row.get("litellm_provider")).startswith(_ONE_FEE_FOR_A_PROMPT)
        if may_bill_once and self.row.get("web_search_billing_unit") != "per_query":  # as from Gemini 3 on
            return float(fee)
        return float(fee) * uses

    @property
    def _surcharges(self) -> Mapping[str | None, float]:
        return self.row.get("provider_specific_entry") or {}


def _tier_of(counts: Counts) -> str:
    return "priority" if counts.special_tier == "fast" else counts.special_tier or ""


def _price_in(row: Mapping[str, Any], counts: Counts) -> Price | None:
    """The rates of a request's service tier, or else the usual ones. Of those, the dearest that its length meets."""
    tier = _tier_of(counts)
    bands = [band for band in row.get("tiered_pricing") or () if band.get("range", [0])[0] <= counts.input]

    def rate(names: str) -> float | None:
        in_tier = dearest(names, f"_{tier}") if tier else None
        usual = dearest(names, "")
        if in_tier is None or usual is None:
            return usual
        return in_tier if tier == "flex" else max(in_tier, usual)

    def dearest(names: str, ending: str) -> float | None:
        pattern = re.compile(rf"(?:{names})(?:_above_(\d+)k_tokens)?{re.escape(ending)}")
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
    written = rate("cache_creation_input_token_cost") or input
    for hours, tokens in ((1, counts.cache_write_1h), (12, counts.cache_write_12h)):
        if tokens and (dearer := rate(f"cache_creation_input_token_cost_above_{hours}hr")):
            written += (dearer - written) * tokens / max(tokens, counts.cache_write)
    return Price(input, output, input if read is None else read, written)
