"""The models and tools that a flow names, as far as the session has them."""

from __future__ import annotations

import json
import logging
from typing import Any

from subflows.agents.internal import Registry
from subflows.graphs.visualflow.values import Pins, listed, text_of

logger = logging.getLogger("subflows")


class Offers:
    """One run's, which warns once of each thing that is lacking.

    Args:
        source: The flow's files as JSON. A model that is not written there may have been named by another model.
    """

    def __init__(self, registry: Registry, origin: str, source: str) -> None:
        self._registry = registry
        self._origin = origin
        self._source = source
        self._warned: set[str] = set()

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning("%s: %s", self._origin, message)

    def model(self, provider: Any, model: Any) -> str | None:
        """`None` stands for the session's."""
        provider, model = text_of(provider).strip().lower(), text_of(model).strip()
        names, full = self._registry.model_names, f"{provider}/{model}"
        if not provider and not model:
            return None
        if known := next((name for name in (full, model) if name in names), None):
            return known
        is_public = not self._registry.default.model.traits.own_server
        has_provider = is_public and any(name.startswith(f"{provider}/") for name in names)
        if has_provider and model and json.dumps(model) in self._source:
            return full
        what = f"provider {provider!r}" if provider and not has_provider else f"model {model!r}"
        self._warn(f"the session has no {what}, so its own model is used.")
        return None

    def tools(self, wanted: Any) -> list[str]:
        names = [each.get("name") if isinstance(each, dict) else each for each in listed(wanted)]
        return [name for name in dict.fromkeys(map(text_of, names)) if name and self.has_tool(name)]

    def has_tool(self, name: str) -> bool:
        if name not in self._registry.tools:
            self._warn(f"the session has no tool {name!r}, so it is left out.")
        return name in self._registry.tools

    def arguments(self, name: str, given: Pins) -> Pins:
        """Our file tools say `path` where a flow says `file_path`, and always write a file anew."""
        if self._registry.tools[name].access is None:
            return given
        kept = {key: value for key, value in given.items() if (key, value) != ("mode", "w")}
        return {"path" if key == "file_path" else key: value for key, value in kept.items()}
