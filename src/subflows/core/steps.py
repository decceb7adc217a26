"""A step: a plain function as a job."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from subflows.core import values
from subflows.core.calls import call
from subflows.core.errors import UsageError
from subflows.core.flows import Flow
from subflows.core.jobs import Job


class Step(Job):
    """Its arguments and result must be JSON even in memory, so that adding a store changes no workflow."""

    kind = "step"

    __slots__ = ("args", "function")

    def __init__(self, flow: Flow, name: str, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        if not callable(function):
            raise UsageError(f"step {name!r} needs a function and then its arguments; got {type(function).__name__}.")
        try:
            values.encode(args)
        except ValueError as error:
            raise UsageError(
                f"the arguments of step {name!r} can't be written as JSON ({values.explain(error)}). "
                "Pass plain data, and reach clients and connections through a closure or ctx.deps."
            ) from None
        super().__init__(flow.run, flow, name)
        self.function = function
        self.args = args

    async def work(self) -> Any:
        returns = values.annotation_of(self.function, "return")
        invent = self.run.host.services.invent
        value = invent(returns) if invent else await call(self, self.function, *self.args)
        try:
            text = values.encode(value, returns)
            value = values.decode(text, returns)
        except ValueError as error:
            raise UsageError(
                f"the result of step {self.name!r} can't be kept as JSON ({values.explain(error)}). "
                "Return plain data or a pydantic type that fits the function's return annotation."
            ) from error
        self.shown = value if isinstance(value, str) else text
        return value

    def settle(self) -> None:
        self.args = ()
        self.function = _spent
        super().settle()


def _spent() -> None:
    """Stands in for a settled step's function, so that its record keeps no closure alive."""
