"""`overrides`: the options that the host sets for the agents whose paths fit, over what their calls gave."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import partial
from typing import Any, TypeAlias, cast

from subflows.agents.profiles.options import checked_sampling
from subflows.agents.registry import Registry
from subflows.core.context import AgentOptions
from subflows.core.errors import UsageError, unknown
from subflows.core.jobs.paths import fits
from subflows.core.jobs.tree import Flow, Run
from subflows.models.client.endpoints import Endpoint
from subflows.models.traits import is_model

GivenOverrides: TypeAlias = Mapping[str, Mapping[str, Any]]

OPTIONS = ("model", "reasoning", "system", "sampling", "profile")

_EXAMPLE = '{"*/label": {"model": "anthropic/claude-haiku-5-5"}}'
_REPEAT = re.compile(r"#\d+(?=/|$)")  # a later lap of a graph's loop, or an item that came again


def checked_overrides(given: object) -> dict[str, dict[str, Any]]:
    """A copy. The names of models and profiles are checked where the run runs, which may be on a worker."""
    if not isinstance(given, Mapping):
        raise UsageError(f"overrides maps globs of agents' paths to options, such as {_EXAMPLE}; got {given!r:.100}.")
    checked = {}
    for glob, options in given.items():
        if not isinstance(glob, str) or not glob.strip() or not isinstance(options, Mapping):
            raise UsageError(
                f"an override is a glob of agents' paths and its options, such as {_EXAMPLE}; "
                f"got {glob!r:.100}: {options!r:.100}."
            )
        checked[glob] = {option: _checked(option, value) for option, value in options.items()}
    return checked


def _checked(option: object, value: Any) -> Any:
    if option not in OPTIONS:
        raise unknown("option to override", option, OPTIONS)
    if value is None:
        return None
    if option == "sampling":
        return checked_sampling(value)
    if not isinstance(value, str) and not (option == "model" and is_model(value)):
        raise UsageError(f"an override's {option} must be a string; got {type(value).__name__}.")
    return value


class Overrides:
    """Checked against what a session offers. It remembers which globs have fitted, over all the flows that it is under.

    Where globs overlap, the later one wins. `None` takes back what the call gave.
    """

    def __init__(self, given: GivenOverrides, registry: Registry) -> None:
        self.given = checked_overrides(given)
        self.unfitted = dict.fromkeys(self.given)
        self.models: list[Endpoint] = []
        self.example: str | None = None
        """The path of the first agent that it has met."""
        for options in self.given.values():
            if options.get("profile") is not None:
                registry.profile_settings(options["profile"])
            if options.get("model") is not None:
                self.models.append(registry.client.names.resolve(options["model"])[0])

    def applied(self, path: str, options: AgentOptions) -> AgentOptions:
        self.example = self.example or path
        first_lap = _REPEAT.sub("", path)
        for glob, changes in self.given.items():
            if fits(path, glob) or fits(first_lap, glob):
                self.unfitted.pop(glob, None)
                options = _changed(options, changes)
        return options

    def complaint(self, glob: str) -> str:
        if self.example is None:
            return f"the override {glob!r} fitted no agent, since there was none."
        return f"the override {glob!r} fitted no agent. A glob must fit a whole path, such as {self.example!r}."


def _changed(options: AgentOptions, changes: Mapping[str, Any]) -> AgentOptions:
    changed = {**options, **changes}
    if changes.get("sampling") is not None and options.get("sampling") is not None:
        changed["sampling"] = checked_sampling(options["sampling"]) | changes["sampling"]
    return cast(AgentOptions, changed)


class InForce:
    """A run's overrides, by the flow at which their globs start. Those of an inner flow win."""

    def __init__(self) -> None:
        self._by_flow: dict[Flow, Overrides] = {}
        self._warned: set[str] = set()

    def add(self, flow: Flow, overrides: Overrides) -> None:
        """For the agents that start under this flow from now on."""
        self._by_flow[flow] = overrides
        flow.watch(lambda _: self._by_flow.pop(flow))

    def applied(self, flow: Flow, name: str, options: AgentOptions) -> AgentOptions:
        if not self._by_flow:
            return options
        path = flow.prefix + name
        for each in reversed(list(flow.lineage())):
            if (overrides := self._by_flow.get(each)) is not None:
                options = overrides.applied(path.removeprefix(each.prefix), options)
                if each.parent is None and overrides.unfitted:
                    self._warn_of_near_misses(each, overrides, path)
        return options

    def has_model(self, model: Endpoint) -> bool:
        return any(model in overrides.models for overrides in self._by_flow.values())

    def _warn_of_near_misses(self, root: Flow, overrides: Overrides, path: str) -> None:
        """At once, since a long map would be paid for by the time that the run ends."""
        for glob in overrides.unfitted.keys() - self._warned:
            if fits(path, f"*/{glob}"):
                self._warned.add(glob)
                root.run.warn(root, f"the override {glob!r} does not fit the agent {path!r}. '*/{glob}' would.")

    def warn_of_unfitted(self, root: Flow) -> None:
        overrides = self._by_flow[root]
        for glob in overrides.unfitted:
            root.run.warn(root, overrides.complaint(glob))


def put_in_force(run: Run, given: GivenOverrides | None, registry: Registry) -> None:
    """For a whole run that has not been launched."""
    if given:
        in_force = run.local(InForce)
        in_force.add(run.root, Overrides(given, registry))
        run.before_completing(partial(in_force.warn_of_unfitted, run.root))
