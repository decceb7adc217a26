"""`Graph`: a definition as a workflow."""

from __future__ import annotations

import importlib.util
import json
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from subflows.core.errors import GraphError, UsageError

if TYPE_CHECKING:
    from subflows.agents.registry import Registry
    from subflows.core.context import Context
    from subflows.core.limits import Limits
    from subflows.graphs.interpreter import Interpreter

MAX_NESTING = 100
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
        require_packages()
        from subflows.graphs import formats
        from subflows.graphs.http import Hosts
        from subflows.graphs.interpreter import Trusted
        from subflows.graphs.offers import Grants
        from subflows.graphs.plans import Plan
        from subflows.graphs.problems import Problems

        self._grants = Grants(_by_name(functions), Hosts(allow_hosts))
        problems = Problems(_origin or "graph")
        document = _plain(definition, problems.origin)
        # An importer compiles what it translates, so a model's graph, which is native, must not reach one.
        if not (_sandbox and _origin is None) and not document.get("sandbox"):
            document = formats.native(document, problems)
        self._plan = Plan({**document, "sandbox": True} if _sandbox else document, problems)
        self._trusted = Trusted(self._plan, problems)
        if _granted:  # otherwise it is only drawn or converted
            self._grants.check(self._plan, problems)
        problems.check()
        self._origin = problems.origin
        self._saved_as: str | None = None
        settings = self._plan.settings
        self.name = settings.name or settings.id or "graph"

    @property
    def definition(self) -> dict[str, Any]:
        """A copy of it, in the native form."""
        return self._plan.document()

    @property
    def source(self) -> str:
        """The same as JSON text."""
        return json.dumps(self.definition, ensure_ascii=False, indent=2)

    async def __call__(self, ctx: Context, input: Any = None) -> Any:
        from subflows.agents.factory import factory_of
        from subflows.graphs.engine import Engine
        from subflows.scripts.values import checked_input

        flow = ctx._flow
        registry = factory_of(flow.run.session).registry
        input = checked_input(input)
        interpreter = self._interpreter(ctx.limits)
        flow.watch(lambda _: interpreter.close())  # jobs that outlive this function still need their schemas
        await self._check(interpreter, registry, ctx.limits)
        return await Engine(ctx, self._origin, self._plan, self._grants, registry, interpreter, input).run()

    async def _check_for(self, registry: Registry, limits: Limits) -> None:
        """What a run checks before its first node."""
        interpreter = self._interpreter(limits)
        try:
            await self._check(interpreter, registry, limits)
        finally:
            interpreter.close()

    def _interpreter(self, limits: Limits) -> Interpreter:
        from subflows.core.tasks import current_tasks
        from subflows.graphs.interpreter import Interpreter

        return Interpreter(self._trusted, self._plan.settings.strict, current_tasks(), limits)

    async def _check(self, interpreter: Interpreter, registry: Registry, limits: Limits) -> None:
        from subflows.graphs.offers import check_session
        from subflows.graphs.problems import Problems

        plan, problems = self._plan, Problems(self._origin)
        if plan.settings.sandbox:
            check_length(self.definition, limits)
        check_session(plan, None if plan.settings.sandbox else plan, registry, problems)
        await interpreter.check(plan, problems)
        problems.check()

    def __repr__(self) -> str:
        return f"<Graph {self.name!r}>"


def require_packages() -> None:
    if not all(map(importlib.util.find_spec, _PACKAGES)):
        raise UsageError("graphs need more packages: pip install 'subflows[graphs]'.")


def check_length(definition: Any, limits: Limits) -> None:
    if (cap := limits.max_script_source) is not None and len(json.dumps(definition, ensure_ascii=False)) > cap:
        raise GraphError(f"the graph is longer than {cap:,} characters (max_script_source). Pass data as its input.")


def _plain(definition: Any, origin: str) -> dict[str, Any]:
    from subflows.scripts import messages, values

    if not isinstance(definition, Mapping):
        hint = " For a file, use subflows.load(path)." if isinstance(definition, str) else ""
        raise GraphError(f"{origin}: a graph has `nodes` and `edges`; got {type(definition).__name__}.{hint}")
    try:
        plain: dict[str, Any] = messages.load(json.dumps(values.checked_input(definition)), MAX_NESTING)
    except (UsageError, messages.BadMessage) as error:
        raise GraphError(f"{origin}: a graph must be plain JSON: {str(error).rpartition('hold: ')[2]}") from None
    return plain


def _by_name(functions: Any) -> dict[str, Callable[..., Any]]:
    if not isinstance(functions := functions or {}, Mapping):
        raise UsageError(f"`functions` maps names to functions; got {type(functions).__name__}. Pass a dict.")
    for name, function in functions.items():
        if not isinstance(name, str) or not callable(function):
            raise UsageError(f"`functions` maps names to functions; it holds {name!r}: {function!r}.")
    return dict(functions)
