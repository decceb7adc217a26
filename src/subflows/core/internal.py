"""What a workflow language, such as scripts or graphs, may do beyond `ctx`.

An interpreter starts jobs and waits for them through `ctx`, as any workflow does. For the rest it passes its `ctx` or
a handle to a function here, or in `agents.internal`. It never holds a job, a flow or a run. None of this is public.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from anyio.lowlevel import checkpoint

from subflows.core.context import Context, ItemContext, flow_of, make_subflow
from subflows.core.jobs import steps
from subflows.core.jobs.functions import Workflow, arguments_for, input_type, typed_input
from subflows.core.jobs.messages import BY_A_PERSON
from subflows.core.jobs.quotas import OTHERS
from subflows.core.jobs.states import Failure
from subflows.core.limits import Limits
from subflows.core.records import WorkflowRecords
from subflows.core.rows import JobRow
from subflows.core.scheduling.tasks import Tasks
from subflows.core.sessions.state import session_of
from subflows.core.waiting import handles
from subflows.core.waiting.crowds import Scripts
from subflows.core.waiting.failures import MaxFailures
from subflows.core.waiting.handles import Handle, job_of
from subflows.core.waiting.maps import GROUP, Map
from subflows.core.waiting.windows import InlineWindow, Window

__all__ = [
    "Failure",
    "ItemContext",
    "JobRow",
    "Map",
    "Window",
    "Workflow",
    "arguments_for",
    "input_type",
    "typed_input",
]
"""What it passes on from other modules."""


# The workflow and its jobs


def tasks_of(ctx: Context) -> Tasks:
    return flow_of(ctx).run.tasks


def run_id_of(ctx: Context) -> str:
    return flow_of(ctx).run.id


def once_of(ctx: Context, name: str, function: object, once: bool | None) -> bool | None:
    """What a step with no `key` says of `reuse`. Raises if the run needs its word and it has none."""
    return steps.once_of(flow_of(ctx), name, function, once)


def records_of(ctx: Context) -> WorkflowRecords:
    """The records of the runs of this workflow's session."""
    return WorkflowRecords(session_of(flow_of(ctx).run).runs)


def path_of(ctx: Context, name: str) -> str:
    """The path that a job of this name has in this workflow."""
    return flow_of(ctx).prefix + name


def emit(ctx: Context, type: str, data: Mapping[str, Any]) -> None:
    """Add an event of the language's own to the run."""
    flow = flow_of(ctx)
    flow.run.emit(type, flow, None, data)


def record_failure(ctx: Context, name: str, message: str) -> Handle[Any]:
    """Add a failed job, for a failure in the language's own work that no other job shows."""
    if flow_of(ctx).run.has_path(path_of(ctx, name)):
        name += "#error"
    handle = ctx.step(name, str, key="#error", once=False)
    job_of(handle).fail(Failure("exception", message))
    return handle


def on_workflow_settled(ctx: Context, callback: Callable[[], object]) -> None:
    """Call back when the workflow's function has ended and its last job has settled."""
    flow_of(ctx).watch(lambda flow: callback())


def on_job_settled(handle: Handle[Any], callback: Callable[[], object]) -> None:
    """Call back when this unsettled job has its result, before the run can pause."""
    job_of(handle).watch(lambda job: callback())


def kind_of(handle: Handle[Any]) -> str:
    return job_of(handle).kind


def artifact_bytes(handle: Handle[Any]) -> int:
    """Of those that the job itself has kept."""
    job = job_of(handle)
    return sum(reference["size"] for reference in job.run.artifacts.by_job.get(job.path, {}).values())


def set_site(handle: Handle[Any], source_name: str, line: int | None) -> None:
    """Say which line of the language's source started a job, for errors."""
    job_of(handle).note_site(None if line is None else (source_name, line))


def suspend_requests(ctx: Context) -> None:
    """Give no agent under this workflow a slot until `resume_requests`."""
    flow_of(ctx).gate.suspend()


def resume_requests(ctx: Context) -> None:
    flow_of(ctx).gate.resume()


# Maps


def open_window(
    ctx: Context,
    name: str,
    on_change: Callable[[], object],
    *,
    size: int | None,
    ordered: bool,
    total: int | None,
    max_failures: MaxFailures,
) -> Window:
    """A map whose items the language reads itself, as it must if they are in another process."""
    return Window(flow_of(ctx), name, size, ordered, total, on_change, max_failures)


def start_item(
    window: Window, name: str, workflow: Workflow, input: Any, value: Any, *, untrusted: bool = False
) -> Handle[Any] | None:
    """Start an item that the window has named and fetched. Returns `None` if a limit has stopped the map."""
    flow = window.start(name, workflow, input, value, untrusted)
    return None if flow is None else Handle(flow)


class InlineMap:
    """`ctx.map` for a workflow that is nothing but the map, and that runs each item in a task of its own.

    It has the same window, lets finished items leave memory, and reads stored results as their items come.
    """

    def __init__(self, ctx: Context, total: int, size: int | None) -> None:
        self._ctx = ctx
        self._total = total
        self._window = InlineWindow(flow_of(ctx), size, total)

    async def feed(self, name_of: Callable[[int], str], start: Callable[[ItemContext, int], object]) -> None:
        """Start each item by its index, as there is room. The caller passes its `ctx` to `finish` in the end."""
        window, first = self._window, 0
        while first < self._total:
            count = min(await window.wait_for_room(), GROUP)
            names = {index: name_of(index) for index in range(first, first + count)}
            with Busy(self._ctx):
                await window.fetch(list(names.values()))
                for index, name in names.items():
                    start(ItemContext(window.flow, window.begin(name)), index)
                await checkpoint()
            first += count

    def finish(self, ctx: ItemContext) -> None:
        self._window.finish(ctx.item)


# Pauses


class Busy:
    """Keeps the run from pausing while the interpreter does work of its own, such as asking another process.

    A workflow counts as waiting as soon as one of its tasks waits for a job, whatever its other tasks do.
    Each `begin` needs one `end`. As a context manager, it makes both calls.
    """

    def __init__(self, ctx: Context) -> None:
        self._activity = flow_of(ctx).run.activity

    def begin(self) -> None:
        self._activity.add(1)

    def end(self) -> None:
        self._activity.add(-1)

    def __enter__(self) -> None:
        self.begin()

    def __exit__(self, *error: object) -> None:
        self.end()


def count_waits(ctx: Context, change: int) -> None:
    """So many more of the workflow's tasks wait for jobs. It is for tasks in another process, which `ctx` can't see."""
    flow_of(ctx).count_waits(change)


# Code that a model wrote


def confine(ctx: Context, host_jobs: int | None = None) -> int | None:
    """Put the workflow under a script's limits. Returns its cap on jobs that are not agents.

    Args:
        host_jobs: For the host's workflow that a model has just changed, how many jobs the host wrote. Those, and the
            jobs that have started already, come on top of `max_script_jobs`.
    """
    flow = flow_of(ctx)
    flow.confine(host_jobs)
    return flow.quota.caps[OTHERS]


def max_unbudgeted(ctx: Context) -> int | None:
    """How many saved scripts, runners and open worktrees a script may have here."""
    return flow_of(ctx).quota.max_unbudgeted


def start_saved(
    ctx: Context, name: str, workflow: Workflow, input: Any, limits: Limits | None = None, *, worktree: bool = False
) -> Handle[Any]:
    """Like `ctx.workflow`, for a saved workflow whose input a model's code wrote. That limits what it may attach."""
    flow = flow_of(ctx)
    subflow = make_subflow(flow, name, workflow, input, limits, untrusted=True, worktree=worktree)
    if isinstance(ctx, ItemContext):
        subflow.join_item(ctx.item)
    flow.admit(subflow)
    return Handle(subflow)


class LiteralPath(str):
    """A path that stands in the host's own graph, so it can be attached whoever wrote the input."""


async def wait_for_room_for_script(ctx: Context) -> None:
    """Only so many items of a run's maps have a script's process at once."""
    flow = flow_of(ctx)
    await flow.run.local(Scripts).enter(flow)


def count_script(ctx: Context) -> None:
    """This workflow is about to start a script's process. Raises `LimitError` if a script above has too many."""
    flow_of(ctx).count_script()


# Resumed runs


def was_served(handle: Handle[Any]) -> bool:
    """Whether the job's result comes from the store."""
    return job_of(handle).reused


def is_held(handle: Handle[Any]) -> bool:
    """Whether the job was unfinished before, and is held back until someone waits for it."""
    job = job_of(handle)
    return job.run.replay is not None and job in job.run.replay.held


def release_held(ctx: Context, wanted: Iterable[Handle[Any]]) -> None:
    """Start those of these jobs that are held back. Waiting through `ctx` does this too."""
    handles.want(flow_of(ctx).run, map(job_of, wanted))


def earlier_row(ctx: Context, name: str) -> JobRow | None:
    """The latest stored row of a job that this attempt has not started yet."""
    replay = flow_of(ctx).run.replay
    return None if replay is None else replay.latest_row(path_of(ctx, name))


def earlier_rows(ctx: Context) -> Iterator[JobRow]:
    """The same for every job under this workflow."""
    flow = flow_of(ctx)
    replay = flow.run.replay
    if replay is None:
        return
    for path in replay.rows:
        if path.startswith(flow.prefix) and (row := replay.latest_row(path)) is not None:
            yield row


def was_cancelled_by_a_person(row: JobRow) -> bool:
    """Whether a person cancelled this job, or one that it needed. Any other cancel came with the end of its run."""
    return row.error_kind == "cancelled" and (row.error or "").endswith(BY_A_PERSON)


def repeat_failure(handle: Handle[Any], row: JobRow) -> bool:
    """Make a job that has just been started fail as its `earlier_row` did, instead of running again.

    Returns False, and does nothing, if the job's request has changed or `rerun` names it.
    """
    job = job_of(handle)
    replay = job.run.replay
    return replay is not None and replay.repeat_failure(job, row)
