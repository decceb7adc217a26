"""`Graph` and `Interpreted`: data as a workflow. The rest of this package is imported only when one is made."""

from __future__ import annotations

import copy
import importlib.util
import json
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from subflows.core.context import Context
from subflows.core.errors import GraphError, UsageError, how_to_install
from subflows.graphs.http_secrets import lacks_secrets, put_secrets_back

if TYPE_CHECKING:
    from subflows.agents.internal import Registry
    from subflows.core.limits import Limits
    from subflows.graphs.compiled import CompiledGraph
    from subflows.graphs.definition import Settings

_PACKAGES = ("celpy", "jinja2", "jsonpatch")


class Graph:
    """A workflow written as data. Raises `GraphError`, with every problem and its place, if it is not valid.

    Args:
        definition: Its `nodes`, `edges` and settings, as plain JSON.
        functions: What its `function` nodes may call, by name.
        allow_hosts: What its `http` nodes may reach: `"name"` for any port, or `"name:port"`.
    """

    def __init__(
        self,
        definition: Mapping[str, Any],
        *,
        functions: Mapping[str, Callable[..., Any]] | None = None,
        allow_hosts: Iterable[str] = (),
        _origin: str | None = None,
        _granted: bool = True,
        _sandbox: bool = False,
    ) -> None:
        if not all(map(importlib.util.find_spec, _PACKAGES)):
            raise UsageError(f"for graphs the host needs more packages. {how_to_install('graphs')}")
        from subflows.graphs.compiled import CompiledGraph
        from subflows.graphs.http import Hosts
        from subflows.graphs.offers import Grants

        grants = Grants(_by_name(functions), Hosts(allow_hosts))
        self._compiled = CompiledGraph(definition, grants, _origin, sandbox=_sandbox, check_grants=_granted)
        settings = self._compiled.plan.settings
        self.name = settings.name or settings.id or "graph"

    @property
    def definition(self) -> dict[str, Any]:
        """A copy of it, in the native form."""
        return self._compiled.plan.document()

    @property
    def source(self) -> str:
        """The same as JSON text."""
        return json.dumps(self.definition, ensure_ascii=False, indent=2)

    async def __call__(self, ctx: Context, input: Any = None) -> Any:
        return await self._compiled.run(ctx, input)

    def __repr__(self) -> str:
        return f"<Graph {self.name!r}>"


def _compiled_of(graph: Graph) -> CompiledGraph:
    return graph._compiled  # noqa: SLF001 - `Graph` is exported, so a public member would be a promise to users


def settings_of(graph: Graph) -> Settings:
    return _compiled_of(graph).plan.settings


def saved_id_of(graph: Graph) -> str | None:
    """The `saved_id` that `restore_graph` was given."""
    return _compiled_of(graph).saved_id


async def check_graph(graph: Graph, registry: Registry, limits: Limits) -> None:
    """Raise the `GraphError` that a run in this session would raise before its first node."""
    await _compiled_of(graph).check(registry, limits)


def restore_graph(definition: Mapping[str, Any], name: str, saved_id: str | None, saved: object) -> Graph:
    """The graph of a stored run. If what is `saved` today is a graph, it lends its functions, hosts and secrets."""
    if isinstance(saved, Graph):
        grants = _compiled_of(saved).grants
        whole = copy.deepcopy(dict(definition))
        put_secrets_back(whole, saved.definition)
        if lacks_secrets(whole):
            raise GraphError(f"{name}: an http node's secrets are not stored, and the saved graph no longer has them.")
        graph = Graph(whole, functions=grants.functions, allow_hosts=grants.hosts.names, _origin=name)
    else:
        graph = Graph(definition, _origin=name)
    graph.name = name
    _compiled_of(graph).saved_id = saved_id
    return graph


def _by_name(functions: Any) -> dict[str, Callable[..., Any]]:
    functions = functions or {}
    if not isinstance(functions, Mapping):
        raise UsageError(f"`functions` maps names to functions; got {type(functions).__name__}. Pass a dict.")
    for name, function in functions.items():
        if not isinstance(name, str) or not callable(function):
            raise UsageError(f"`functions` maps names to functions; it holds {name!r}: {function!r}.")
    return dict(functions)


class Interpreted:
    """A file in another system's format that is run as it is, and not translated to a `Graph`."""

    name: str
    description: str
    is_agent: bool
    """It takes a prompt, and gives a reply."""

    @property
    def definition(self) -> dict[str, Any]:
        """All that a store needs to run it again, with `nodes` and `edges` to draw."""
        raise NotImplementedError

    async def __call__(self, ctx: Context, input: Any = None) -> Any:
        raise NotImplementedError

    def reply_in(self, result: Any) -> str:
        """What it says to a person or a model."""
        raise NotImplementedError
