"""One graph's templates and expressions, each compiled once."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from subflows_sandbox.shared.graphs.expressions import Expression
    from subflows_sandbox.shared.graphs.templates import Template


class Evaluator:
    """A kind is `expression`, `template`, or `query` for a template whose values are percent-encoded.

    Both methods raise `BadCode`.
    """

    def __init__(self, strict: bool) -> None:
        self._strict = strict
        self._compiled: dict[tuple[str, str], Expression | Template] = {}

    def names(self, kind: str, source: str) -> tuple[list[str], list[str]]:
        """The names that it reads, and those of them that the state need not have."""
        compiled = self._compile(kind, source)
        return compiled.names, getattr(compiled, "optional", [])

    def evaluate(self, kind: str, source: str, state: Mapping[str, Any], local: Mapping[str, Any]) -> Any:
        return self._compile(kind, source).evaluate(state, local)

    def _compile(self, kind: str, source: str) -> Expression | Template:
        if (kind, source) not in self._compiled:
            if kind == "expression":
                from subflows_sandbox.shared.graphs.expressions import Expression

                self._compiled[kind, source] = Expression(source)
            else:
                from subflows_sandbox.shared.graphs.templates import Template

                self._compiled[kind, source] = Template(source, self._strict, kind == "query")
        return self._compiled[kind, source]
