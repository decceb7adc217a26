"""`ctx`: a workflow's one way to reach the world."""

from __future__ import annotations

import datetime
import json
import sys
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Mapping
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Literal,
    Protocol,
    TypedDict,
    TypeVar,
    TypeVarTuple,
    Unpack,
    cast,
    overload,
)

from subflows.core import values
from subflows.core.errors import UsageError, unknown
from subflows.core.jobs import artifacts
from subflows.core.jobs.functions import Workflow
from subflows.core.jobs.items import Item
from subflows.core.jobs.steps import Step
from subflows.core.jobs.tree import Flow, Job
from subflows.core.jobs.waits import Timer
from subflows.core.limits import Limits, OnLimit, Remaining
from subflows.core.results import Settled
from subflows.core.sessions.state import session_of
from subflows.core.usage import Usage
from subflows.core.waiting.failures import MaxFailures
from subflows.core.waiting.handles import Completions, Handle, listed, wait_all
from subflows.core.waiting.maps import Frame, Map, MapResults
from subflows.core.waiting.races import wait_first

if TYPE_CHECKING:
    import typing_extensions
    from typing_extensions import TypeForm

    DepsT = typing_extensions.TypeVar("DepsT", covariant=True, default=Any)
else:
    DepsT = TypeVar("DepsT", covariant=True)

T = TypeVar("T")
ItemT = TypeVar("ItemT")
FrameT = TypeVar("FrameT", bound=Frame)
Args = TypeVarTuple("Args")


class ProviderTool(Protocol):
    """A `WebSearch`, which this layer can't name."""

    @property
    def max_uses(self) -> int: ...


class AgentOptions(TypedDict, total=False):
    profile: str | None
    system: str | None
    resume: str | None
    model: Any
    reasoning: str | None
    tools: Iterable[str | Callable[..., Any] | ProviderTool] | None
    attachments: Any
    timeout: float | None
    key: Any
    history: Iterable[Mapping[str, Any]] | None
    sampling: Mapping[str, Any] | None
    max_turns: int | None
    validate: Callable[[Any], object] | None
    allow_cuts: bool | None
    on_limit: OnLimit | None


class Context(Generic[DepsT]):
    """Made for each call of a workflow function. It takes no new jobs once that function has ended.

    Starting a job is synchronous and returns a `Handle` at once. Only a mistake in the call raises, and it uses up
    no name. A job's own failure arrives as its `Result`. Annotate it as `Context[Deps]` to type `ctx.deps`.
    """

    __slots__ = ("_flow",)

    def __init__(self, flow: Flow) -> None:
        self._flow = flow

    @overload
    def agent(
        self, name: str, prompt: str, output_schema: None = None, **options: Unpack[AgentOptions]
    ) -> Handle[str]: ...
    @overload
    def agent(self, name: str, prompt: str, output_schema: type[T], **options: Unpack[AgentOptions]) -> Handle[T]: ...
    @overload
    def agent(
        self, name: str, prompt: str, output_schema: Mapping[str, Any] | bool, **options: Unpack[AgentOptions]
    ) -> Handle[Any]: ...
    @overload
    def agent(
        self, name: str, prompt: str, output_schema: TypeForm[T], **options: Unpack[AgentOptions]
    ) -> Handle[T]: ...
    @overload
    def agent(self, name: str, prompt: str, output_schema: object, **options: Unpack[AgentOptions]) -> Handle[Any]: ...
    def agent(self, name: str, prompt: str, output_schema: Any = None, **options: Unpack[AgentOptions]) -> Handle[Any]:
        """Start a model in a loop with its tools. The arguments from `profile` on are its `**options`.

        Args:
            name: Unique in the run.
            prompt: The task.
            output_schema: A type that pydantic can validate, or a JSON Schema. Without one the output is text.
            profile: One of the session's profiles. It gives the settings that the call leaves out.
            system: The system prompt.
            resume: An earlier result's `id`. The agent continues a copy of that conversation.
            model: A model's name, or a `Model`.
            reasoning: The reasoning effort, such as `"low"` or `"high"`.
            tools: Which of the session's tools the agent may call.
            attachments: Paths, bytes, or references from `ctx.artifact`.
            timeout: Seconds, counted from the job's first slot.
            key: Anything else that shapes the answer, as JSON. A stored result is served only for the same key.
            history: Earlier turns, each `{"role": "user" or "assistant", "content": text}`.
            sampling: Any of `temperature`, `top_p`, `top_k`, `seed` and `stop`.
            max_turns: Its own cap on model requests, in place of `Limits.max_turns`.
            validate: Called with the output, sync or async. Its `ValueError` goes back to the model for repair.
            allow_cuts: Go on although part of an attachment can't reach the model. By default the job fails.
            on_limit: With `"answer"`, an agent that is about to reach a budget, a timeout or `max_turns` is told to
                answer from what it has, and its result is `limited`. The default is `"fail"`.
        """
        flow = self._flow
        flow.check(name)
        return self._admit(session_of(flow.run).services.factory.make_agent(flow, name, prompt, output_schema, options))

    @overload
    def workflow(
        self,
        name: str,
        workflow: Callable[[Context], Awaitable[T]] | Callable[[Context, None], Awaitable[T]],
        *,
        limits: Limits | None = None,
        worktree: bool = False,
    ) -> Handle[T]: ...
    @overload
    def workflow(
        self,
        name: str,
        workflow: Callable[[Context, ItemT], Awaitable[T]],
        input: ItemT,
        *,
        limits: Limits | None = None,
        worktree: bool = False,
    ) -> Handle[T]: ...
    def workflow(
        self,
        name: str,
        workflow: Callable[..., Awaitable[T]],
        input: Any = None,
        *,
        limits: Limits | None = None,
        worktree: bool = False,
    ) -> Handle[T]:
        """Start a subflow. Its jobs have the path `name/child`.

        Args:
            name: Unique in the run.
            workflow: Called with a `ctx` and the input.
            input: What it gets after `ctx`.
            limits: They can only narrow this workflow's.
            worktree: Give it a copy of this workflow's files to work in. Its result's `diff` is what it changed.
        """
        return self._admit(make_subflow(self._flow, name, workflow, input, limits, worktree=worktree))

    def tool(
        self,
        name: str,
        tool: str | Callable[..., Any],
        arguments: Mapping[str, Any] | None = None,
        *,
        key: Any = None,
        timeout: float | None = None,
    ) -> Handle[Any]:
        """Call one of the session's tools, with no model. The output is the tool's value.

        Args:
            name: Unique in the run.
            tool: The tool, or its name.
            arguments: By name, as JSON values.
            key: Anything else that shapes the value. A resume serves a stored one only for the same key.
            timeout: Seconds for the call, once it is approved and has its turn.
        """
        flow = self._flow
        flow.check(name)
        return self._admit(session_of(flow.run).services.factory.make_tool(flow, name, tool, arguments, key, timeout))

    def apply(self, name: str, diff: str | None) -> Handle[list[str]]:
        """Apply a patch to this workflow's files, whole or not at all. The output lists the paths in it.

        A conflict is a failed result. A patch that is already in place succeeds.

        Args:
            name: Unique in the run.
            diff: A patch in git's format, such as the `diff` of a result from a worktree.
        """
        flow = self._flow
        flow.check(name)
        return self._admit(session_of(flow.run).services.factory.make_apply(flow, name, diff))

    @overload
    def map(
        self,
        name: str,
        workflow: Callable[[Context, Any], Awaitable[T]],
        items: FrameT,
        *,
        key: Callable[[dict[str, Any]], object] | str | None = None,
        window: int | None = None,
        ordered: bool = False,
        max_failures: MaxFailures = "auto",
    ) -> MapResults[dict[str, Any], T, FrameT]: ...
    @overload
    def map(
        self,
        name: str,
        workflow: Callable[[Context, ItemT], Awaitable[T]],
        items: Iterable[ItemT] | AsyncIterable[ItemT],
        *,
        key: Callable[[ItemT], object] | str | None = None,
        window: int | None = None,
        ordered: bool = False,
        max_failures: MaxFailures = "auto",
    ) -> MapResults[ItemT, T, Any]: ...
    def map(
        self,
        name: str,
        workflow: Workflow,
        items: Any,
        *,
        key: Callable[[Any], object] | str | None = None,
        window: int | None = None,
        ordered: bool = False,
        max_failures: MaxFailures = "auto",
    ) -> Any:
        """Run a subflow `name/<key>` for each item, and give each item back with its result, to an `async for`.

        After `break`, the items that have started finish and no more start. Reaching a job cap, a budget,
        `outage_timeout` or `max_failures` raises `LimitError`, once the other started items have had their results.

        Or `await ctx.map(...).to_frame()` gives the rows in their order, in the same kind of table (pandas for other
        items), with the outputs' fields, `error` and `cost` as more columns. An item or an output that has no fields
        is the column `item` or `output`. Where a name is taken, a field gets `output_` before it, and `error` and
        `cost` get `map_`. `cost` is in dollars, and missing if a price is unknown. In polars and Arrow, outputs that
        share no type become JSON text.

        Args:
            name: Unique in the run.
            workflow: Called with a `ctx` and one item.
            items: Read only as the window has room. A pandas, polars or Arrow table gives its rows as dicts of plain
                values, with `None` for what is missing. A pandas index is among them if it has a name, and whole
                numbers that pandas made floats for a gap among them are whole again. Text, a mapping and a lazy
                table are refused.
            key: A column's name, or a function that gives each item's own text, number, date or UUID. The default is
                a digest of the item. A table's keys are all checked before its first row starts.
            window: The most items that have been read and not yet given back. The default keeps every slot busy.
            ordered: Give results in the order of `items`, and not as they settle.
            max_failures: How many items may fail: a count, a share such as `0.05`, or `None` for any number. A share
                is of all items, or of those so far if they have no length. With `"auto"`, the map stops if the first
                50 items that sent a request all fail, unless one has completed with answers from the store. Until an
                item has completed, at most 50 work at once, besides those that wait for a person, a timer or a batch.
        """
        caller = sys._getframe(1)  # noqa: SLF001 - as in `_admit`
        site = (caller.f_code.co_filename, caller.f_lineno)
        return Map(self._flow, name, workflow, items, key, window, ordered, site, max_failures)

    @overload
    def step(
        self, name: str, fn: Callable[[*Args], Awaitable[T]], *args: *Args, key: Any = None, once: bool | None = None
    ) -> Handle[T]: ...
    @overload
    def step(
        self, name: str, fn: Callable[[*Args], T], *args: *Args, key: Any = None, once: bool | None = None
    ) -> Handle[T]: ...
    def step(  # type: ignore[misc]
        self, name: str, fn: Callable[..., Any], *args: Any, key: Any = None, once: bool | None = None
    ) -> Handle[Any]:
        """Call a function as a job, so that a resume serves its result and does not call it again.

        Args:
            name: Unique in the run.
            fn: The function. A sync one runs in a thread. Its result must be writable as JSON.
            *args: Its arguments, which must be writable as JSON too.
            key: Anything else that shapes the result. A stored one is served only for the same key.
            once: For a run with `reuse`, which needs this or a `key`. `True` serves an earlier run's result, as for an
                effect or costly work. `False` calls the function in each new run, as for one that reads data.
        """
        flow = self._flow
        flow.check(name)
        return self._admit(Step(flow, name, fn, args, key, once))

    @overload
    def ask(self, name: str, question: str, output_schema: None = None) -> Handle[str]: ...
    @overload
    def ask(self, name: str, question: str, output_schema: type[T]) -> Handle[T]: ...
    @overload
    def ask(self, name: str, question: str, output_schema: object) -> Handle[Any]: ...
    def ask(self, name: str, question: str, output_schema: Any = None) -> Handle[Any]:
        """Ask a person. The handle settles when `session.answer` is given a value that fits the schema.

        Args:
            name: Unique in the run.
            question: What the person is shown.
            output_schema: A type or a JSON Schema, as for `agent`. Without one the answer is text.
        """
        flow = self._flow
        flow.check(name)
        return self._admit(session_of(flow.run).services.factory.make_question(flow, name, question, output_schema))

    def sleep(self, name: str, seconds: float | None = None, *, until: datetime.datetime | None = None) -> Handle[None]:
        """Start a timer whose deadline survives restarts.

        Args:
            name: Unique in the run.
            seconds: How long to wait.
            until: The time to wait for, in place of `seconds`. Without a time zone it is local time.
        """
        flow = self._flow
        flow.check(name)
        return self._admit(Timer(flow, name, seconds, until))

    def _admit(self, job: Job) -> Handle[Any]:
        caller = sys._getframe(2)  # noqa: SLF001 - it is documented, and `inspect` is slower
        job.note_site((caller.f_code.co_filename, caller.f_lineno))
        self._flow.admit(job)
        return Handle(job)

    @overload
    async def wait(
        self, handles: Handle[T] | Iterable[Handle[T]], mode: Literal["all"] = "all"
    ) -> list[Settled[T]]: ...
    @overload
    async def wait(
        self, handles: Handle[T] | Iterable[Handle[T]], mode: Literal["first"]
    ) -> tuple[Settled[T] | None, list[Handle[T]]]: ...
    async def wait(self, handles: Handle[T] | Iterable[Handle[T]], mode: str = "all") -> Any:
        """Wait for jobs.

        Args:
            handles: The jobs to wait for.
            mode: `"all"` gives every result, in input order. `"first"` gives one result and the remaining handles,
                which run on until you cancel them. Of jobs that have already settled, the first in input order wins.
        """
        if mode not in ("all", "first"):
            raise unknown("wait mode", mode, ("all", "first"))
        run = self._flow.run
        if mode == "first":
            return await wait_first(run, handles)
        return await wait_all(run, listed(run, handles))

    def as_completed(self, handles: Handle[T] | Iterable[Handle[T]]) -> AsyncIterator[Settled[T]]:
        """Iterate over the results of `handles`, in the order in which the jobs settle."""
        return cast("AsyncIterator[Settled[T]]", Completions(self._flow.run, listed(self._flow.run, handles)))

    def log(self, message: object) -> None:
        """Add `message` to the run as a `log` event. It is safe to call from a thread."""
        flow, text = self._flow, str(message)
        flow.run.tasks.on_loop(lambda: flow.run.log(flow, text))

    def emit(self, name: str, value: Any = None) -> None:
        """Report progress or a partial result as an `emit` event. It is safe to call from a thread.

        Args:
            name: What kind of report it is. The command line shows those that are named `"status"`.
            value: Any JSON value.
        """
        if not isinstance(name, str) or not name.strip():
            raise UsageError(f"an event's name must be a non-empty string; got {name!r:.100}.")
        try:
            data = {"name": name, "value": json.loads(values.encode(value))}
        except ValueError as error:
            raise UsageError(f"the value of the event {name!r} must be JSON ({values.explain(error)}).") from None
        flow = self._flow
        flow.run.tasks.on_loop(lambda: flow.run.report("emit", flow, data))

    def artifact(self, name: str, data: str | bytes, media_type: str | None = None) -> dict[str, Any]:
        """Keep a file with the run, and return a JSON reference to it. It is safe to call from a thread.

        Args:
            name: What `session.artifact` finds it by.
            data: Up to 100 MB of text or bytes.
            media_type: Such as `"text/csv"`.
        """
        return artifacts.keep(self._flow, name, data, media_type)

    @property
    def usage(self) -> Usage:
        """What this workflow and its subflows have spent so far."""
        return self._flow.usage

    @property
    def remaining(self) -> Remaining:
        """The `cost`, `tokens` and `seconds` that are left under the tightest limits above this workflow."""
        return self._flow.remaining()

    @property
    def limits(self) -> Limits:
        """The limits that hold for this workflow."""
        return self._flow.limits

    @property
    def deps(self) -> DepsT:
        """What the host passed as `deps`. Never stored, and never shown to a model."""
        return cast("DepsT", self._flow.run.deps)


class ItemContext(Context[Any]):
    """The `ctx` of an item that is no subflow."""

    __slots__ = ("item",)

    def __init__(self, flow: Flow, item: Item[Job]) -> None:
        super().__init__(flow)
        self.item = item

    def _admit(self, job: Job) -> Handle[Any]:
        job.join_item(self.item)
        return super()._admit(job)


def make_subflow(
    flow: Flow,
    name: str,
    workflow: Workflow,
    input: Any,
    limits: Limits | None,
    *,
    worktree: bool,
    untrusted: bool = False,
) -> Flow:
    if not worktree:
        return flow.make_subflow(name, workflow, input, limits, untrusted)
    merged = flow.limits_for_subflow(name, limits)
    return session_of(flow.run).services.factory.make_worktree(flow, name, workflow, input, merged, untrusted)


def flow_of(ctx: Context) -> Flow:
    """The flow behind a `ctx`. A workflow never sees it."""
    return ctx._flow  # noqa: SLF001 - `Context` is exported, so a public member would be a promise to users
