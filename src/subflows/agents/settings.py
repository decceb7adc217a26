"""How an agent is set up."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from subflows.agents.profiles.guidance import Guidance, split_system
from subflows.agents.profiles.skills import SkillReader
from subflows.core.fingerprints import digest, digest_value
from subflows.core.limits import OnLimit
from subflows.models.client.client import ModelClient
from subflows.models.client.endpoints import Endpoint
from subflows.models.profiles.cache_marks import SYSTEM, TOOLS
from subflows.models.protocol import Request
from subflows.models.search import WebSearch
from subflows.tools.files.folders import Folder
from subflows.tools.functions import ADDED_FILE_TOOLS, BuiltIn, SearchTool, Tool
from subflows.tools.worktrees.worktrees import Workspace


@dataclass(frozen=True)
class Settings:
    """What the call, its profile and the session add up to. Jobs that set nothing themselves share one."""

    client: ModelClient
    model: Endpoint
    model_name: str | None = None
    """The name that the call or its profile gave, if any."""
    system: str | None = None
    reasoning: str | None = None
    tools: Mapping[str, Tool] = field(default_factory=dict)
    profile: str | None = None
    runner: Callable[[Request], Any] | None = None
    runner_endpoint: Endpoint | None = None
    compact: bool | int = False
    sampling: Mapping[str, Any] | None = None
    max_turns: int | None = None
    validate: Callable[[Any], object] | None = None
    allow_cuts: bool = False
    on_limit: OnLimit = "fail"
    once: bool | None = None
    """Its runner's."""
    doubts_tools: bool = False
    """A tool that doesn't say `once` is called again before another job's answer is served, as with `once=False`."""
    guidance: Guidance | None = None
    """Its profile's instructions and skills, until they are added to `system` and `tools`."""
    workspace: Workspace | None = None
    may_batch: bool = True
    """False where a person waits for the reply."""
    real_model: Endpoint | None = None
    """In a dry run, the model that `model` stands in for."""
    hosts_system: str | None = None
    hosts_reasoning: str | None = None
    """Both are those of its profile, whatever the call has set."""

    @cached_property
    def hosts_until(self) -> int | None:
        """The last place in its requests up to which no call has given any text. Child sessions share that much."""
        if self.reasoning != self.hosts_reasoning or not all(tool.is_hosts for tool in self.tools.values()):
            return None
        return SYSTEM if self.system == self.hosts_system else TOOLS

    @cached_property
    def endpoint(self) -> Endpoint:
        """Where its requests go. A runner calls no model of ours, so it shares no rate with one."""
        return self.runner_endpoint or self.model

    @cached_property
    def functions(self) -> Mapping[str, Tool]:
        """The tools that it calls, as against those that its provider runs."""
        return {name: tool for name, tool in self.tools.items() if not isinstance(tool, SearchTool)}

    @cached_property
    def web_search(self) -> WebSearch | None:
        return next((tool.search for tool in self.tools.values() if isinstance(tool, SearchTool)), None)

    @property
    def searches_again(self) -> bool:
        """Whether each new run searches again. Nothing of an earlier run's conversation then stands."""
        return self.web_search is not None and self.web_search.once is False

    @cached_property
    def definitions(self) -> Sequence[Mapping[str, Any]]:
        return [tool.definition for tool in self.functions.values()] or ()

    @cached_property
    def folders(self) -> Mapping[str, Folder]:
        """The first name for a folder is its label in footprints."""
        tools = sorted(self.tools.values(), key=lambda tool: (tool.is_added, tool.name))
        return {tool.name: tool.access.folder for tool in tools if tool.access}

    @cached_property
    def _added_tools(self) -> dict[str, Any]:
        """The definitions that are a later part of its fingerprint, so that rows of format 3 are still served."""
        added = (tool for tool in self.tools.values() if tool.is_added)
        return {tool.name: tool.definition for tool in added if ADDED_FILE_TOOLS[tool.name] in self.tools}

    @cached_property
    def _skills(self) -> dict[str, str]:
        return {name: tool.version for name, tool in self.tools.items() if isinstance(tool, SkillReader)}

    @cached_property
    def has_own_tools(self) -> bool:
        return any(isinstance(tool, BuiltIn) for tool in self.tools.values())

    @cached_property
    def without_request(self) -> Settings:
        """For an agent whose run has ended. Its stored row has the system prompt."""
        return replace(self, system=None, validate=None)

    @cached_property
    def private_model(self) -> str | None:
        """As `AgentDetails.private_model`."""
        traits = self.model.traits
        if self.runner is not None or not traits.own_server:
            return None
        return traits.name or ""

    @cached_property
    def digests(self) -> tuple[str, str, str, str]:
        """Of the model, the system prompt, the reasoning effort and the tools."""
        model = self.model.traits.identity or self.model_name
        if self.runner is not None:
            model = ["runner", self.profile, self.model_name]
        later = self._added_tools | self._skills
        tools = {name: tool.definition for name, tool in self.tools.items() if name not in later}
        system, _ = split_system(self.system)
        return digest_value(model), digest(system), digest(self.reasoning), digest_value(tools or None)

    @cached_property
    def later_digests(self) -> tuple[str, ...]:
        """Of its commands, its model's class, its runner, its added file tools, its project's text, and its skills."""
        programs = {name: tool.program for name, tool in self.tools.items() if tool.program}
        endpoint = self.real_model or self.model
        kind: list[str] = []
        if self.runner is None:
            for model in endpoint.traits.answered_by:
                kind += _known_as(type(model).__qualname__, model.complete)
        runner = self.runner and (getattr(self.runner, "identity", None) or _runner_known_as(self.runner))
        _, project = split_system(self.system)
        parts = (programs, kind, runner, self._added_tools, project, self._skills)
        return tuple(digest_value(part or None) for part in parts)

    @cached_property
    def calls_again(self) -> bool:
        """Whether each new run calls one of its tools again."""
        return any(map(self.repeats, self.tools.values()))

    def repeats(self, tool: Tool) -> bool:
        if tool.once is None:
            return self.doubts_tools and not tool.works_on_files
        return not tool.once


def _runner_known_as(runner: Any) -> list[str]:
    while isinstance(runner, partial):
        runner = runner.func
    if inspect.ismethod(runner):
        return _known_as(f"{type(runner.__self__).__qualname__}.{runner.__name__}", runner)
    if inspect.isfunction(runner):
        return _known_as(runner.__qualname__, runner)
    return _known_as(type(runner).__qualname__, type(runner).__call__)


def _known_as(name: str, function: Callable[..., Any]) -> list[str]:
    """By its file's name and not its module's, which depends on how the program was started."""
    file = Path(getattr(inspect.unwrap(function), "__globals__", {}).get("__file__") or "")
    return [file.parent.name if file.stem == "__init__" else file.stem, name]


class RecentSettings:
    """A run's. Calls with the same options share their settings, so a long system prompt is held and digested once."""

    def __init__(self) -> None:
        self._recent: deque[tuple[Settings, dict[str, Any], Settings]] = deque(maxlen=8)

    def changed(self, base: Settings, changes: dict[str, Any]) -> Settings:
        for its_base, its_changes, settings in self._recent:
            if its_base is base and its_changes == changes and _same_order(its_changes, changes):
                return settings
        settings = replace(base, **changes)
        self._recent.appendleft((base, changes, settings))
        return settings


def _same_order(one: dict[str, Any], other: dict[str, Any]) -> bool:
    return "tools" not in one or list(one["tools"]) == list(other["tools"])
