"""All that is behind a `Graph`: its plan, its compiled code, and what the host granted it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from subflows.agents.internal import Registry, registry_of
from subflows.core import internal
from subflows.core.context import Context
from subflows.core.errors import GraphError, UsageError
from subflows.core.limits import Limits
from subflows.core.scheduling.tasks import current_tasks
from subflows.graphs import formats
from subflows.graphs.documents import MAX_NESTING, check_length
from subflows.graphs.engine import Engine
from subflows.graphs.interpreter import Interpreter, TrustedCode
from subflows.graphs.offers import Grants, check_session
from subflows.graphs.plans import Plan
from subflows.graphs.problems import Problems
from subflows.scripts import messages
from subflows.scripts.values import checked_input


class CompiledGraph:
    """A valid graph, which its runs share. Making one raises `GraphError`, with every problem and its place.

    Args:
        origin: The file or name that errors give. A definition that a model wrote has none.
        sandbox: Run it under a script's limits, whatever its definition says.
        check_grants: False for a graph that is only drawn or converted.
    """

    def __init__(self, definition: Any, grants: Grants, origin: str | None, sandbox: bool, check_grants: bool) -> None:
        self.origin = origin or "graph"
        self.grants = grants
        self.saved_id: str | None = None
        """For a graph that was restored from a store, the saved workflow that its run started as."""
        problems = Problems(self.origin)
        document = _as_plain_json(definition, self.origin)
        # An importer compiles what it translates, so a model's graph, which is native, must not reach one.
        is_from_model = (sandbox and origin is None) or document.get("sandbox")
        if not is_from_model:
            document = formats.native(document, problems)
        if sandbox:
            document = {**document, "sandbox": True}
        self.plan = Plan(document, problems)
        self._trusted_code = TrustedCode(self.plan, problems)
        if check_grants:
            grants.check(self.plan, problems)
        problems.check()

    async def run(self, ctx: Context, input: Any) -> Any:
        input = checked_input(input)
        interpreter = self._interpreter(ctx.limits, internal.Busy(ctx))
        internal.on_workflow_settled(ctx, interpreter.close)  # jobs that outlive this function still need their schemas
        await self._check(interpreter, registry_of(ctx), ctx.limits)
        return await Engine(ctx, self.origin, self.plan, self.grants, interpreter, input).run()

    async def check(self, registry: Registry, limits: Limits) -> None:
        """Check all that a run checks before its first node."""
        interpreter = self._interpreter(limits, nullcontext())
        try:
            await self._check(interpreter, registry, limits)
        finally:
            interpreter.close()

    def _interpreter(self, limits: Limits, busy: AbstractContextManager[None]) -> Interpreter:
        return Interpreter(self._trusted_code, self.plan.settings.strict, current_tasks(), limits, busy)

    async def _check(self, interpreter: Interpreter, registry: Registry, limits: Limits) -> None:
        problems = Problems(self.origin)
        if self.plan.settings.sandbox:
            check_length(self.plan.document(), limits)
        check_session(self.plan, self.plan, registry, problems)
        await interpreter.check(self.plan, problems)
        problems.check()


def _as_plain_json(definition: Any, origin: str) -> dict[str, Any]:
    if not isinstance(definition, Mapping):
        hint = " For a file, use subflows.load(path)." if isinstance(definition, str) else ""
        raise GraphError(f"{origin}: a graph has `nodes` and `edges`; got {type(definition).__name__}.{hint}")
    try:
        plain: dict[str, Any] = messages.load(json.dumps(checked_input(definition)), MAX_NESTING)
    except (UsageError, messages.BadMessage) as error:
        raise GraphError(f"{origin}: a graph must be plain JSON: {str(error).rpartition('hold: ')[2]}") from None
    return plain
