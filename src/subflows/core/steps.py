"""A step: a plain function as a job."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable
from typing import Any

from subflows.core import values
from subflows.core.calls import call
from subflows.core.errors import UsageError
from subflows.core.fingerprints import digest_value, join_digests
from subflows.core.flows import Flow
from subflows.core.jobs import Job
from subflows.core.journal import JobRow
from subflows.core.replay import INVALID


class Step(Job):
    """Its arguments and result must be JSON even in memory, so that adding a store changes no workflow."""

    kind = "step"

    __slots__ = ("_failed_arguments", "_fingerprint", "args", "function", "returns_text")

    def __init__(self, flow: Flow, name: str, function: Callable[..., Any], args: tuple[Any, ...], key: Any) -> None:
        if not callable(function):
            raise UsageError(f"step {name!r} needs a function and then its arguments; got {type(function).__name__}.")
        try:
            values.encode(args)
            self._fingerprint = join_digests("step", digest_value(args), digest_value(key))
        except ValueError as error:
            raise UsageError(
                f"the arguments or key of step {name!r} can't be written as JSON ({values.explain(error)}). "
                "Pass plain data, and reach clients and connections through a closure or ctx.deps."
            ) from None
        super().__init__(flow.run, flow, name)
        self.function = function
        self.args = args
        self.returns_text = False
        self._failed_arguments: str | None = None

    def fingerprint(self) -> str:
        return self._fingerprint

    def drop_request(self, row_id: int) -> None:
        self.args = ()

    def row(self, attempt: int) -> JobRow:
        row = super().row(attempt)
        row.returns_text = self.returns_text
        if row.status == "failed":
            self.note_failure(row, self._failed_arguments)
        return row

    def restore(self, row: JobRow) -> bool:
        if row.status != "completed" or row.output is None:
            return False
        text = json.dumps(row.output) if row.returns_text else row.output
        try:
            value = values.decode(text, values.annotation_of(self.function, "return"))
        except Exception:
            self.reason = INVALID
            return False
        self.returns_text = row.returns_text
        self.serve(row, value)
        return True

    async def compute(self, returns: Any) -> Any:
        """The value, which should be of the type `returns`."""
        return await call(self, self.function, *self.args)

    async def work(self) -> Any:
        returns = values.annotation_of(self.function, "return")
        value = await self.compute(returns)
        try:
            text = values.encode(value, returns)
            value = values.decode(text, returns)
        except ValueError as error:
            raise UsageError(
                f"the result of step {self.name!r} can't be kept as JSON ({values.explain(error)}). "
                "Return plain data or a pydantic type that fits the function's return annotation."
            ) from error
        self.returns_text = text.startswith('"')
        self.shown = json.loads(text) if self.returns_text else text
        return value

    def settle(self) -> None:
        if self.failure is not None and self.args:
            with contextlib.suppress(ValueError):  # the function may have changed them
                self._failed_arguments = values.encode(self.args)
        self.args = ()
        self.function = _spent
        super().settle()


def _spent() -> None:
    """Stands in for a settled step's function, so that its record keeps no closure alive."""
