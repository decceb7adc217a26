"""Checking that the host offers all that a graph names."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from subflows.agents.internal import Registry
from subflows.core.errors import UsageError
from subflows.graphs.definition import Agent, Call, Http, Node, Tool
from subflows.graphs.http import Hosts
from subflows.graphs.plans import Plan
from subflows.graphs.problems import Problems


@dataclass(frozen=True)
class Grants:
    """What the host gave with the graph. It is never stored."""

    functions: Mapping[str, Callable[..., Any]]
    hosts: Hosts

    def check(self, plan: Plan, problems: Problems) -> None:
        for place, prefix, node in plan.nested():
            config = node.config
            own = config.name if node.type == "function" and isinstance(config, Call) else None
            called = {f"{prefix}name": own, "before": node.before and node.before.name, "after": node.after}
            for field, name in called.items():
                if name is not None and name not in self.functions:
                    fix = "The host gives them, as functions={name: function}."
                    problems.unknown(place, field, "function", name, self.functions, fix)
            if isinstance(config, Http):
                try:
                    self.hosts.check_template(config.url)
                except UsageError as error:
                    problems.add(place, f"{prefix}url", str(error))


def profile_for(config: Agent, registry: Registry) -> str | None:
    """`None` if it wants none, or if none has the capabilities."""
    if not config.capabilities:
        return config.profile
    wanted = {each.casefold() for each in config.capabilities}
    for name, profile in registry.profiles.items():
        if config.profile in (None, name) and wanted <= {each.casefold() for each in profile.capabilities}:
            return name
    return None


def tools_of(node: Node, registry: Registry) -> list[str]:
    if isinstance(node.config, Tool):
        return [node.config.name]
    if not isinstance(node.config, Agent):
        return []
    if node.config.tools is not None:
        return node.config.tools
    settings = registry.settings.get(profile_for(node.config, registry) or "")
    return list(settings.tools) if settings else []


def named_models(plan: Plan) -> set[str]:
    configs = [node.config for _, _, node in plan.nested()]
    return {config.model for config in configs if isinstance(config, Agent) and config.model}


def check_session(plan: Plan, original: Plan, registry: Registry, problems: Problems) -> None:
    """Check a plan against what the session offers. `original` is the plan as it was before any patch.

    What a model wrote may name no file, and only the models of the session and of the host's own nodes.
    """
    host_wrote_original = not original.settings.sandbox
    may_attach = host_wrote_original and plan is original
    own_models = named_models(original) if host_wrote_original else set()
    models = sorted(registry.model_names | own_models)
    saved: dict[str, str | None] = {}
    for place, prefix, node in plan.nested():
        config = node.config
        if node.type == "workflow" and isinstance(config, Call):
            if config.name not in saved:
                saved[config.name] = _why_not_saved(config.name, registry)
            if (why := saved[config.name]) is not None:
                problems.add(place, f"{prefix}name", why)
        if isinstance(config, Tool) and config.name not in registry.tools:
            fix = "The host gives them to Session(tools=...)."
            problems.unknown(place, f"{prefix}name", "tool", config.name, registry.tools, fix)
        if not isinstance(config, Agent):
            continue
        if config.profile is not None and config.profile not in registry.profiles:
            fix = "The host gives them to Session(profiles=...)."
            problems.unknown(place, f"{prefix}profile", "profile", config.profile, registry.profiles, fix)
        elif config.capabilities and profile_for(config, registry) is None:
            problems.add(place, f"{prefix}capabilities", f"no profile has all of {config.capabilities}.")
        for tool in config.tools or ():
            if tool not in registry.tools:
                fix = "The host gives them to Session(tools=...)."
                problems.unknown(place, f"{prefix}tools", "tool", tool, registry.tools, fix)
        if config.model is not None and config.model not in models:
            problems.unknown(place, f"{prefix}model", "model", config.model, models, "Or leave `model` out.")
        # Even the host's own expression could be made to give another path, by a node that sets what it reads.
        if config.attachments is not None and not may_attach:
            problems.add(place, f"{prefix}attachments", "a graph that a model writes or changes can't attach files.")


def _why_not_saved(name: str, registry: Registry) -> str | None:
    try:
        registry.saved.find(name)
    except UsageError as error:
        return str(error)
    return None
