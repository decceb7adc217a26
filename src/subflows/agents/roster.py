"""A session's models, profiles and tools, and how a call to `ctx.agent` picks among them."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from subflows.agents import conversations
from subflows.agents.loop import Agent, Settings
from subflows.agents.profiles import Profile
from subflows.agents.schemas import RemoteSchema, compile_schema
from subflows.agents.tools import Tool
from subflows.core.context import AgentOptions
from subflows.core.errors import UsageError, unknown
from subflows.core.flows import Flow, Workflow
from subflows.core.limits import check_number
from subflows.models.names import Models
from subflows.models.protocol import Message, Model, Resources

_OPTIONS = AgentOptions.__optional_keys__


class Shelf(Protocol):
    """The session's saved workflows."""

    def find(self, name: str) -> Workflow:
        """Raises `UsageError` for a name that fits none, or several."""

    def describe(self) -> dict[str, str]:
        """Each one's name, and a line on what it does."""


class Roster:
    def __init__(
        self, model: str | Model | None, profiles: Iterable[Profile], tools: Iterable[Callable[..., Any]], saved: Shelf
    ) -> None:
        self.saved = saved
        self.invent: Callable[[Any], Any] | None = None
        self.models = Models(model)
        self.resources = Resources()
        self.tools: dict[str, Tool] = {}
        for tool in map(Tool, [tools] if callable(tools) else tools):
            if self.tools.setdefault(tool.name, tool).function != tool.function:
                raise UsageError(f"duplicate tool name {tool.name!r}. Rename one of the functions.")
        self.model_names = {getattr(self.models.default, "name", None)} - {None}
        """The models that the host has named, which are all that a script may."""
        self.default = Settings(self.models.default, None, None, None, {}, (), None, self.resources)
        self.profiles: dict[str, Profile] = {}
        self.settings: dict[str, Settings] = {}
        for profile in [profiles] if isinstance(profiles, Profile) else profiles:
            if not isinstance(profile, Profile):
                raise UsageError(f"profiles must be a list of subflows.Profile; it holds {profile!r}.")
            if profile.name in self.profiles:
                raise UsageError(f"duplicate profile name {profile.name!r}. Rename one of them.")
            self.profiles[profile.name] = profile
            base = dataclasses.replace(self.default, runner=profile.runner)
            self.settings[profile.name] = self._apply(
                base, profile.system, profile.model, profile.reasoning, profile.tools
            )
            self.model_names |= {self.settings[profile.name].model_name} - {None}

    def rehearsal(self, stand_in: Model, invent: Callable[[Any], Any]) -> Roster:
        """The same offer for a dry run, in which no model, runner or step is called."""
        dry = copy.copy(self)
        dry.invent = invent
        dry.resources = Resources()
        dry.models = Models(stand_in, only=True)
        changes: dict[str, Any] = {"model": stand_in, "runner": None, "resources": dry.resources}
        dry.default = dataclasses.replace(self.default, **changes)
        dry.settings = {name: dataclasses.replace(each, **changes) for name, each in self.settings.items()}
        return dry

    def make_agent(self, flow: Flow, name: str, prompt: str, output_schema: Any, options: AgentOptions) -> Agent:
        if not isinstance(prompt, str):
            raise UsageError(f"the prompt of job {name!r} must be a string; got {type(prompt).__name__}.")
        ready = output_schema is None or isinstance(output_schema, RemoteSchema)
        schema = output_schema if ready else compile_schema(output_schema)
        if not options:
            return Agent(flow, name, prompt, schema, self.default, (), None)

        for option in options.keys() - _OPTIONS:
            raise unknown("agent option", option, sorted(_OPTIONS))
        check_number("timeout", options.get("timeout"))
        settings = self.default
        history: Sequence[Message] = ()
        if (resume := options.get("resume")) is not None:
            earlier = _conversation(flow, resume)
            history = conversations.continued(earlier.messages)
            settings = dataclasses.replace(earlier.settings, tools={}, definitions=())
        if (profile := options.get("profile")) is not None:
            if not isinstance(profile, str) or profile not in self.settings:
                raise unknown("profile", profile, self.settings, "Give some to Session(profiles=...).")
            settings = self.settings[profile]
        settings = self._apply(
            settings, options.get("system"), options.get("model"), options.get("reasoning"), options.get("tools")
        )
        return Agent(flow, name, prompt, schema, settings, history, options.get("timeout"))

    def _apply(
        self,
        base: Settings,
        system: str | None,
        model: str | Model | None,
        reasoning: str | None,
        tools: Iterable[str | Callable[..., Any]] | None,
    ) -> Settings:
        changes: dict[str, Any] = {}
        for name, text in (("system", system), ("reasoning", reasoning)):
            if text is not None:
                if not isinstance(text, str):
                    raise UsageError(f"{name} must be a string; got {type(text).__name__}.")
                changes[name] = text
        if model is not None:
            changes["model"], changes["model_name"] = self.models.resolve(model)
        if tools is not None:
            picked = [self._tool(tool) for tool in ([tools] if isinstance(tools, str) or callable(tools) else tools)]
            changes["tools"] = {tool.name: tool for tool in picked}
            changes["definitions"] = [tool.definition for tool in changes["tools"].values()]
        return dataclasses.replace(base, **changes) if changes else base

    def _tool(self, wanted: object) -> Tool:
        if isinstance(wanted, str) and wanted in self.tools:
            return self.tools[wanted]
        for tool in self.tools.values():
            if tool.function == wanted:
                return tool
        raise unknown("tool", getattr(wanted, "__qualname__", wanted), self.tools, "Give some to Session(tools=...).")


def _conversation(flow: Flow, id: str) -> Agent:
    run_id, _, path = id.partition(":") if isinstance(id, str) else ("", "", "")
    run = flow.run.host.runs.get(run_id)
    job = run.jobs.get(path) if run else None
    if not isinstance(job, Agent):
        raise UsageError(f"unknown conversation {id!r}. `resume` takes the `id` of an agent's result in this session.")
    if job.result is None or not job.result.resumable:
        why = "it has not settled" if job.result is None else "its model never answered"
        raise UsageError(f"job {job.path!r} is not resumable: {why}. Check `result.resumable` first.")
    return job
