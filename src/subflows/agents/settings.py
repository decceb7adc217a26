"""How an agent is set up."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

from subflows.core.fingerprints import digest, digest_value
from subflows.core.tasks import Tasks
from subflows.models.endpoints import Endpoint, Endpoints
from subflows.models.protocol import Model, Request, Resources
from subflows.tools.functions import Tool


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
    endpoints: Endpoints
    profile: str | None = None
    compact: bool | int = False

    def endpoint(self, tasks: Tasks) -> Endpoint:
        if "_line" not in self.__dict__:  # a runner has no model, and shares no pace with one
            self.__dict__["_line"] = self.endpoints.get(
                self.model if self.runner is None else cast(Model, self.runner), tasks
            )
        endpoint: Endpoint = self.__dict__["_line"]
        return endpoint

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
