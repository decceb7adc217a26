"""What is stored of a model, so that the command line can make it again. It holds no key and no address."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from subflows.core.secrets.values import Secrets, may_be_secret_name

_CONNECTION = re.compile("client|url|_base$|endpoint|proxy|host", re.IGNORECASE)
_OF_A_MODELS_TOKENS = re.compile("token(?=.)", re.IGNORECASE)  # as in `max_tokens` and `stop_token_ids`


@dataclass(frozen=True, slots=True)
class ModelConfig:
    kind: str
    """The name of one of our classes. No other class is ever found by it."""
    name: str
    options: dict[str, Any] = field(default_factory=dict)
    """As JSON. Each of `fallbacks` is a name, or the fields of a `ModelConfig`."""


class NotStorable(Exception):
    """The model can't be made again from what may be stored. The text says why."""


def storable(options: Mapping[str, Any], shaping: tuple[str, ...]) -> dict[str, Any]:
    """The options without keys and addresses. Raises `NotStorable` if the model would then answer differently."""
    kept = {}
    for name, value in options.items():
        try:
            plain = json.loads(json.dumps(value))
        except (TypeError, ValueError, RecursionError):
            if name in shaping:
                raise NotStorable(f"its option {name!r} is not JSON") from None
            continue
        if name == "stop" or not (_is_private({name: plain}) or Secrets({name: plain})):
            kept[name] = plain
        elif name in shaping:
            raise NotStorable(f"its option {name!r} may hold a key or an address")
    return kept


def _is_private(value: Any) -> bool:
    if isinstance(value, dict):
        return any(_is_private_name(name) or _is_private(part) for name, part in value.items())
    if isinstance(value, list):
        return any(map(_is_private, value))
    return isinstance(value, str) and "://" in value


def _is_private_name(name: str) -> bool:
    return bool(_CONNECTION.search(name)) or may_be_secret_name(_OF_A_MODELS_TOKENS.sub("", name))
