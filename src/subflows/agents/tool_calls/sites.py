"""One call of one tool, by an agent or by `ctx.tool`: its approval, its turn, its time limit, and what it can reach."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import Any

import anyio

from subflows.agents.questions import Ask
from subflows.agents.tool_calls.images import ToolImages
from subflows.core.jobs.functions import Workflow
from subflows.core.jobs.states import STOPPED, Failure
from subflows.core.jobs.tree import Flow, Job
from subflows.core.jobs.waits import Wait
from subflows.core.results import JobError
from subflows.core.scheduling.pauses import Countdown, Waiter
from subflows.core.sessions.state import session_of
from subflows.core.waiting.handles import result_of
from subflows.tools.functions import BadArguments, TimedOut, Tool, ToolContext
from subflows.tools.job_files import JobFiles
from subflows.tools.outputs import call_for_value
from subflows.tools.work_folders import WorkFolder


class JobWaiter:
    """The `Waiter` of a job that is idle whenever it waits for another."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._waits = 0

    def count_waits(self, change: int) -> None:
        self._waits += change
        self._job.set_idle(self._waits > 0)


class _Awaited(dict[Job, list[Job]]):
    """For each job of a run, the questions and subflows that its calls wait for."""


class SideJobs:
    """The questions and subflows that belong to one step of a job. The job holds no slot meanwhile.

    Args:
        number: The step's place in its job, which is the same after a resume.
    """

    def __init__(self, job: Job, waiter: Waiter, number: int) -> None:
        assert job.parent is not None
        self._job = job
        self._flow = job.parent
        self._waiter = waiter
        self._number = number

    async def approve(self, what: str) -> None:
        """Raises `BadArguments` unless a person allows it."""
        question = self._question("approve", f"May {self._job.path!r} {what}?", bool)
        if not await self._see_through(question):
            advice = "Don't try it again."
            if isinstance(question, Ask) and question.given and question.given.reason:
                advice = f"Their reason: {question.given.reason}"
            raise BadArguments(f"the user did not allow this call. {advice}")
        self._job.check_stop()

    async def ask(self, what: str, question: str, schema: Any) -> Any:
        return await self._see_through(self._question(what, question, schema))

    def _question(self, what: str, text: str, schema: Any) -> Job:
        job = session_of(self._flow.run).services.factory.make_question(self._flow, self._job_name(what), text, schema)
        if isinstance(job, Wait):
            job.outlast_function()
        return job

    def _job_name(self, what: str) -> str:
        name = f"{self._job.name}/{what}-{self._number}"
        self._job.check_stop()
        self._flow.check_name(name)
        return name

    async def _see_through(self, job: Job) -> Any:
        self._flow.admit(job)
        awaited = self._job.run.local(_Awaited)
        siblings = awaited.setdefault(self._job, [])
        siblings.append(job)
        try:
            result = await result_of(job, self._waiter)
        finally:
            job.cancel()
            siblings.remove(job)
            if not siblings:
                del awaited[self._job]
        if result.status == "cancelled":
            raise self._withdraw(siblings, job)
        if not result.ok:
            raise BadArguments(result.error) from JobError(str(result.error), result)
        return result.output

    def _withdraw(self, siblings: list[Job], cancelled: Job) -> Failure:
        """The job can't go on, so nobody may be left to answer a question whose answer it won't use."""
        if self._job.interruption is not None:
            return Failure("cancelled", STOPPED)
        why = f"cancelled because {cancelled.path!r} was {cancelled.error}"
        for sibling in list(siblings):
            sibling.cancel(why)
        return Failure("cancelled", why)


class ToolSite(SideJobs):
    """The `CallSite` behind a tool's `ToolContext`."""

    def __init__(
        self,
        job: Job,
        waiter: Waiter,
        number: int,
        tool: Tool,
        folder: WorkFolder,
        files: JobFiles,
        call_id: str | None = None,
    ) -> None:
        super().__init__(job, waiter, number)
        self._tool = tool
        self._folder = folder
        self.files = files
        self.tool_name = tool.name
        self.call_id = call_id
        self.images = ToolImages(job, tool.name)
        self.wants_whole_values = job.kind == "tool"
        self.max_output = tool.max_output or self._flow.limits.max_tool_output

    async def call(self, arguments: str, timeout: float | None = None) -> Any:
        """Gives a workflow the value, and a model its text.

        The caller notes the outcome with no `await` after this, as `JobFiles.changing` needs.
        """
        job, run, tool = self._job, self._job.run, self._tool
        context = ToolContext(run.id, job.path, session_of(run).owner, run.deps, self)
        if tool.is_ready_made:  # it would take a slip as it stands
            arguments = tool.recover(arguments)
        try:
            args, kwargs = tool.bind(arguments, context)
        except BadArguments:
            arguments = tool.recover(arguments)
            args, kwargs = tool.bind(arguments, context)
        if tool.approval:
            shown = json.dumps(json.loads(arguments.strip() or "{}"), ensure_ascii=False)
            await self.approve(f"call {tool.name} with {shown}")
        is_writer = tool.access is not None and tool.access.writes
        async with contextlib.AsyncExitStack() as stack:
            if tool.turns is not None:
                await tool.turns.acquire()
                stack.callback(tool.turns.release)
                job.check_stop()
            if run.activity.is_draining:
                await anyio.sleep_forever()
            run.activity.begin_call(job)
            stack.callback(run.activity.end_call, job)
            await stack.enter_async_context(self.files.changing(alone=is_writer))
            value = await self._within(timeout or tool.timeout or self._flow.limits.tool_timeout, args, kwargs)
            if self.wants_whole_values:
                return self.images.for_workflow(value)
            return await self.images.for_model(value)

    async def _within(self, seconds: float | None, args: list[Any], kwargs: dict[str, Any]) -> Any:
        job, tool = self._job, self._tool
        if seconds is None:
            return await call_for_value(job, tool.function, args, kwargs)
        with anyio.CancelScope() as scope:
            countdown = Countdown(job.run.activity, seconds, scope.cancel)
            try:
                return await call_for_value(job, tool.function, args, kwargs)
            finally:
                countdown.cancel()
        raise TimedOut(f"{tool.name} timed out after {seconds:g} s.")

    @property
    def folder(self) -> Path:
        return self._folder.path

    async def run_subflow(self, workflow: Workflow, input: Any) -> Any:
        flow = self._flow
        flow.quota.check_depth()
        self.files.hand_out(self.tool_name)
        self.files.footprint.has_subflows |= self.files.worktree is not None
        subflow = Flow(flow.run, flow, self._job_name(self._tool.name), workflow, input, flow.limits, untrusted=True)
        return await self._see_through(subflow)
