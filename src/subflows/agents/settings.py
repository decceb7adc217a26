"""How an agent is set up."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from subflows.agents.tools import Tool
from subflows.core.requests import digest, digest_value
from subflows.models.protocol import Model, Request, Resources


@dataclass(frozen=True)
class Settings:
    """What the call, its profile and the session add up to. Jobs that set nothing themselves share one."""

    model: Model
    model_name: str | None
    system: str | None
    reasoning: str | None
    tools: Mapping[str, Tool]
    definitions: Sequence[Mapping[str, Any]]
    runner: Callable[[Request], Any] | None
    resources: Resources
    profile: str | None = None

    @cached_property
    def digests(self) -> tuple[str, str, str, str]:
        """Of the model, the system prompt, the reasoning effort and the tools."""
        model = getattr(self.model, "identity", None) or getattr(self.model, "name", None) or self.model_name
        return (
            digest_value(["runner", self.profile, self.model_name] if self.runner else model),
            digest(self.system),
            digest(self.reasoning),
            digest_value({name: tool.definition for name, tool in self.tools.items()} or None),
        )
