"""Runs a graph's code where it belongs: the host's own here, and what a model wrote in a walled child."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import anyio

from subflows.agents.internal import Form
from subflows.core.errors import ScriptError, UsageError
from subflows.core.limits import Limits
from subflows.core.scheduling.tasks import Tasks
from subflows.graphs.definition import Code, Set
from subflows.graphs.literal_paths import literal_paths
from subflows.graphs.plans import Plan
from subflows.graphs.problems import Problems
from subflows.graphs.state import Moment, State
from subflows.schemas.compiler import compile_schema
from subflows.scripts import Script, messages
from subflows.scripts.children import passed
from subflows.scripts.schemas import BYTES_PER_CHARACTER, Schemas
from subflows.scripts.workers import Refused, Worker
from subflows_sandbox.shared.graphs.evaluator import Evaluator
from subflows_sandbox.shared.graphs.scopes import BadCode

_SUBJECT = "the graph's code"
_LOOKUP = re.compile(r"""\blookup\b(?:\(\s*(?:'([^'\\]*)'|"([^"\\]*)")\s*[,)])?""")
_GUARDED = re.compile(r"\b(?:default|d\(|defined\b|undefined\b|has\()")

Names = Sequence[Sequence[str]]
"""What some code reads, and which of those names the state need not have."""


@dataclass(frozen=True)
class Scope:
    """What one node's code can read."""

    state: State
    moment: Moment
    local: Mapping[str, Any] = field(default_factory=dict)
    """Names such as `item`, which are not in the state."""
    written: Mapping[str, Any] = field(default_factory=dict)
    """What the node has set so far."""
    overs: tuple[str, ...] = ()
    """The `over` of each map around the code, the innermost last."""

    def read(self, keys: Sequence[str] | None = None) -> dict[str, Any]:
        return {**self.state.read(self.moment, keys), **self.written}

    def plus(self, **local: Any) -> Scope:
        return replace(self, local={**self.local, **local})


class TrustedCode:
    """The code that the host wrote, compiled when the graph is made and shared by its runs."""

    def __init__(self, plan: Plan, problems: Problems) -> None:
        self.evaluator = Evaluator(plan.settings.strict)
        self.names: dict[tuple[str, str], Names] = {}
        self.schemas: dict[str, Form] = {}
        self.assigned: dict[str, list[str]] = {}
        """For each key of the state, the expressions that `set` nodes give it."""
        if plan.settings.sandbox:
            return
        for node in plan.nodes.values():
            if isinstance(node.config, Set):
                for key, source in node.config.pairs():
                    self.assigned.setdefault(key, []).append(source)
        for place, code in plan.code():
            try:
                if code.kind == "schema":
                    self.schemas[code.source] = compile_schema(json.loads(code.source))
                elif code.kind != "script" and not _is_literal(code.kind, code.source):
                    names = self.names[code.kind, code.source] = self.evaluator.names(code.kind, code.source)
                    _check_names(plan, place, code, names, problems)
            except (BadCode, UsageError) as error:
                problems.add(place, code.field, str(error))


class Interpreter:
    """Evaluates the code of one run. Its children start when first needed, and their limits cover the whole run.

    Args:
        busy: Entered while a child is working, so that the run does not pause meanwhile.
    """

    def __init__(
        self, trusted: TrustedCode, strict: bool, tasks: Tasks, limits: Limits, busy: AbstractContextManager[None]
    ) -> None:
        self._busy = busy
        self._trusted = trusted
        self._strict = strict
        self._tasks = tasks
        self._limits = limits
        self._names: dict[tuple[str, str], Names] = {}
        self._scripts: set[str] = set()
        self._schemas = Schemas(tasks, limits)
        self._worker: Worker | None = None
        self._turn = anyio.Lock()  # or a wide map would queue a copy of the state for each item
        self._kept = 0

    async def check(self, plan: Plan, problems: Problems) -> None:
        """Compile all that was not compiled when the graph was made."""
        with self._busy:
            for place, code in plan.code():
                try:
                    if code.kind == "script":
                        await self._check_script(code.source)
                    elif code.kind == "schema":
                        await self._check_schema(code.source)
                    elif not self._is_compiled(code):
                        _check_names(plan, place, code, await self._names_in(code), problems)
                except (BadCode, UsageError, ScriptError) as error:
                    problems.add(place, code.field, str(error))

    async def _check_script(self, source: str) -> None:
        if source not in self._scripts:
            await Script(source).check(self._limits)
            self._scripts.add(source)

    async def _check_schema(self, source: str) -> None:
        if source not in self._trusted.schemas and source not in self._schemas.checked:
            await self._schemas.check(source)

    def _is_compiled(self, code: Code) -> bool:
        return (code.kind, code.source) in self._trusted.names or _is_literal(code.kind, code.source)

    async def _names_in(self, code: Code) -> Names:
        key = (code.kind, code.source)
        if key not in self._names:
            self._names[key] = await self._ask("names", *key)
        return self._names[key]

    def is_constant(self, expression: str) -> bool:
        """Whether the host wrote it, and it reads nothing."""
        names = self._trusted.names.get(("expression", expression))
        return names is not None and not names[0]

    def literal_paths(self, expression: str, scope: Scope) -> set[str]:
        if ("expression", expression) not in self._trusted.names:
            return set()
        return literal_paths(expression, scope.overs, self._trusted.assigned)

    def schema(self, document: dict[str, Any] | None) -> Form:
        if document is None:
            return None
        text = json.dumps(document)
        return self._trusted.schemas.get(text) or self._schemas.checked[text]

    async def evaluate(self, kind: str, source: str, scope: Scope) -> Any:
        """Raises `BadCode`, or another error if a limit was passed."""
        if _is_literal(kind, source):
            return source.removesuffix("\n")  # as Jinja would
        if (names := self._trusted.names.get((kind, source))) is not None:
            return self._trusted.evaluator.evaluate(kind, source, scope.read(_keys(source, names[0])), scope.local)
        read = self._names[kind, source][0]
        local = {name: scope.local[name] for name in read if name in scope.local}
        with self._busy:
            return await self._ask("evaluate", kind, source, scope.read(_keys(source, read)), local)

    async def holds(self, source: str, scope: Scope) -> bool:
        try:
            value = await self.evaluate("expression", source, scope)
        except BadCode:
            if self._strict:
                raise
            return False
        if self._strict and not isinstance(value, bool):
            raise BadCode(
                f"a condition must be true or false; got {json.dumps(value)[:50]}. Compare it, or use truthy()."
            )
        return bool(value)

    async def _ask(self, operation: str, *arguments: Any) -> Any:
        limits = self._limits
        async with self._turn:
            if self._worker is None:
                import subflows_sandbox.shared.graphs.expressions  # noqa: F401  if a package is missing, say so here

                self._worker = Worker(self._tasks, "graph_worker", _SUBJECT, limits)
            try:
                text = await self._worker.ask(operation, self._strict, limits.max_script_result, *arguments)
            except Refused as refusal:
                raise BadCode(str(refusal)) from None
        self._kept += BYTES_PER_CHARACTER * len(text)
        if limits.max_script_memory is not None and self._kept > limits.max_script_memory:
            raise passed("max_script_memory", limits, None, _SUBJECT)
        try:
            return messages.load(text, limits.max_script_nesting)
        except messages.BadMessage as error:
            raise BadCode(str(error)) from None

    def close(self) -> None:
        self._schemas.close()
        if self._worker is not None:
            self._worker.close()


def _is_literal(kind: str, source: str) -> bool:
    return kind != "expression" and "{" not in source


def _keys(source: str, names: Sequence[str]) -> list[str] | None:
    """The keys that the code may read, or `None` for all. Passing only these keeps the cost of a node flat."""
    if "state" in names:
        return None
    keys = list(names)
    if "lookup" not in names:
        return keys
    for call in _LOOKUP.finditer(source):
        if call.lastindex is None:
            return None
        keys += {call[call.lastindex], call[call.lastindex].partition(".")[0]}
    return keys


def _check_names(plan: Plan, place: str, code: Code, names: Names, problems: Problems) -> None:
    if not plan.settings.strict or plan.can_grow or _GUARDED.search(code.source):
        return
    for name in names[0]:
        if name not in plan.keys and name not in (*names[1], *code.local, "state", "lookup"):
            if odd := [word for word in re.findall(r"[\w-]+", code.source) if "-" in word and word in plan.keys]:
                problems.add(place, code.field, f"{odd[0]} reads as a subtraction. Write lookup({odd[0]!r}).")
            else:
                problems.unknown(place, code.field, "name", name, plan.keys, "No node writes it.")
