"""A step: a plain function as a job."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable
from typing import Any

from subflows.core import values
from subflows.core.details import CallDetails
from subflows.core.errors import UsageError
from subflows.core.fingerprints import digest_value, join_digests
from subflows.core.jobs.calls import call
from subflows.core.jobs.tree import Flow, Job
from subflows.core.limits import check_flag
from subflows.core.rows import EACH_RUN, INVALID, JobRow


class Step(Job):
    """Its arguments and result must be JSON even in memory, so that adding a store changes no workflow."""

    kind = "step"

    __slots__ = ("_failed_arguments", "_fingerprint", "_given", "args", "function", "once", "returns_text")

    def __init__(
        self, flow: Flow, name: str, function: Callable[..., Any], args: tuple[Any, ...], key: Any, once: bool | None
    ) -> None:
        if not callable(function):
            raise UsageError(f"step {name!r} needs a function and then its arguments; got {type(function).__name__}.")
        try:
            self._given = hash(values.encode(args))
            self._fingerprint = join_digests("step", digest_value(args), digest_value(key))
        except ValueError as error:
            raise UsageError(
                f"the arguments or key of step {name!r} can't be written as JSON ({values.explain(error)}). "
                "Pass plain data, and reach clients and connections through a closure or ctx.deps."
            ) from None
        self.once = once_of(flow, name, function, once, has_key=key is not None)
        super().__init__(flow.run, flow, name)
        self.function = function
        self.args = args
        self.returns_text = False
        self._failed_arguments: str | None = None

    def fingerprint(self) -> str:
        return self._fingerprint

    @property
    def may_repeat(self) -> bool:
        return self.once is False

    def drop_request(self, row_id: int) -> None:
        self.args = ()

    def details(self) -> CallDetails:
        details = CallDetails(self.returns_text)
        self.note_failure(details, self._failed_arguments)
        return details

    def restore(self, row: JobRow) -> bool:
        if row.status != "completed" or row.output is None:
            return False
        if self.once is False and not row.attempt:
            self.reason = EACH_RUN
            return False
        returns_text = CallDetails.of(row).returns_text
        text = json.dumps(row.output) if returns_text else row.output
        try:
            value = values.decode(text, values.annotation_of(self.function, "return"))
        except Exception:
            self.reason = INVALID
            return False
        self.returns_text = returns_text
        self.serve(row, value)
        return True

    async def work(self) -> Any:
        if self.args and hash(values.encode(self.args)) != self._given:  # its result would be kept for the old ones
            raise UsageError(f"the arguments of step {self.name!r} were changed before it began. Pass it a copy.")
        returns = values.annotation_of(self.function, "return")
        if (invent := self.run.session.invent) is not None:
            value = invent(returns)
        else:
            value = await call(self, self.function, *self.args)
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


def once_of(flow: Flow, name: str, function: object, once: bool | None, *, has_key: bool = False) -> bool | None:
    """Whether an earlier run's result may be served. Only the user can know, so a run with `reuse` needs their word."""
    check_flag("once", once)
    if once is None and isinstance(function, functools.partial):  # as `subflows.tool` makes it
        once = getattr(function, "once", None)
    if once is None and has_key:
        return True
    if once is None and flow.run.replay is not None and flow.run.replay.reuse is not None:
        if flow.run.replay.is_unasked:
            return False
        raise UsageError(
            f"this run has reuse, so step {name!r} must say whether an earlier run's result may be served. Give it "
            "once=True if so (an effect, a snapshot, costly work), or once=False to call it in each new run (it reads "
            "data that can change). In a graph, set `once` in the node's config, or grant subflows.tool(fn, once=...)."
        )
    return once


def _spent() -> None:
    """Stands in for a settled step's function, so that its record keeps no closure alive."""
