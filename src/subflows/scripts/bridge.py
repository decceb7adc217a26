"""One run of a script: its process, its functions that are running, and the jobs that it has started."""

from __future__ import annotations

import contextvars
import copy
import itertools
from collections.abc import Awaitable, Callable
from typing import Any

import anyio

from subflows.core.context import Context
from subflows.core.errors import LimitError, SubflowsError, UsageError, error_text
from subflows.core.handles import Handle
from subflows.core.jobs import Job
from subflows.core.pauses import Wakeup
from subflows.scripts import messages, values
from subflows.scripts.children import Child, Fatal, passed
from subflows.scripts.messages import BadMessage
from subflows.scripts.operations import OPERATIONS, ROOT, Operation
from subflows.scripts.schemas import BYTES_PER_CHARACTER, Schemas
from subflows.scripts.warm_pool import SCRIPT, WarmPool

_WAIT_BYTES = 4000
_HANDLE_BYTES = 100
_UNSEEN = 65536  # a thread may have written this much that the loop has not yet heard of

_nested: contextvars.ContextVar[tuple[object, itertools.count[int]]] = contextvars.ContextVar("subflows_scripts")
"""A run's token, and a count of the scripts under its outermost one."""


class Function:
    """The script's main function, or one that it runs as a subflow."""

    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
        self.ended = Wakeup(ctx._flow.run.tasks)
        self.value: Any = None
        self.error: SubflowsError | None = None


class Bridge:
    """Turns the child's messages into calls of the real `ctx`, and tells the child what comes of them.

    The process lasts until the last of the script's functions has ended, which may be a subflow after `main`.
    """

    def __init__(self, ctx: Context, name: str) -> None:
        self.flow = flow = ctx._flow
        self.name = name
        self.limits = ctx.limits
        self.functions = {ROOT: Function(ctx)}
        self.handles: list[Handle[Any]] = []
        self.logged = 0
        self.credits: dict[int, anyio.Semaphore] = {}
        """For each `as_completed` that must not look ahead, the results that the script has asked for."""
        self._tasks = flow.run.tasks
        self._numbers: dict[Job, int] = {}
        self._unended = {ROOT}
        self._waits: dict[int, anyio.CancelScope] = {}
        self._replied = 0
        self._kept = 0
        self._working = False
        self._count_nested()
        flow.confine()
        self._warm_pool = WarmPool.of(flow.run.session)
        self.schemas = Schemas(self._tasks, self.limits, self._warm_pool)
        self.child = Child(self._tasks, SCRIPT, "the script", self.limits, self._receive, self._ended, self._warm_pool)
        flow.watch(self._close)

    def _count_nested(self) -> None:
        """Each script takes a process, so those under one script are capped as its agents are."""
        token, count = _nested.get((None, None))
        cap = self.limits.max_script_jobs
        if count is None or token is not self.flow.run.token or not self._under_a_script():
            _nested.set((self.flow.run.token, itertools.count(1)))
        elif cap is not None and next(count) > cap:
            raise LimitError(f"a script can start {cap} other scripts; the host sets max_script_jobs.")

    def _under_a_script(self) -> bool:
        return any(flow.confined for flow in self.flow.lineage() if flow is not self.flow)

    async def run(self, source: str, input: Any) -> Any:
        self.send("run", source, self.limits.max_script_nesting, values.limits_json(self.limits), input)
        return await self._outcome(ROOT)

    def subflow(self) -> Callable[[Context], Awaitable[Any]]:
        """The workflow that stands for the script's function in the next job."""
        number = len(self.handles)

        async def subflow(ctx: Context) -> Any:
            ctx._flow.confine()
            self.functions[number] = Function(ctx)
            self.send("enter", number, values.limits_json(ctx.limits))
            return await self._outcome(number)

        return subflow

    async def _outcome(self, number: int) -> Any:
        function = self.functions[number]
        try:
            if self.child.ending is None:
                await function.ended.wait(function.ctx._flow)
            else:
                function.error = copy.copy(self.child.ending)
        finally:
            if not function.ended.is_set():
                self.send("halt", number)
            self._forget(number)
        if function.error is not None:
            raise function.error
        return function.value

    def _forget(self, number: int) -> None:
        self._unended.discard(number)
        if not self._unended:
            self.child.kill()

    def adopt(self, handle: Handle[Any], line: int | None, *, own: bool = False) -> list[Any]:
        """Follow a job that the script has started. Returns what the child needs for its handle."""
        number, job = len(self.handles), handle._job
        self.handles.append(handle)
        self._numbers[job] = number
        job.site = None if line is None else (self.name, line)
        if job.result is None:
            job.watch(self._settled)
            if own:
                self._unended.add(number)
        replay = job.run.replay
        return [number, job.path, replay is not None and job in replay.held, _result_of(job, own)]

    def _settled(self, job: Job) -> None:
        if self.child.ending is None:
            number = self._numbers[job]
            self.send("settled", number, _result_of(job, number in self.functions))
            self._forget(number)

    def send(self, *message: Any, now: bool = False) -> None:
        self._work(self.child.ending is None)
        self.child.send(*message, now=now)

    def rest(self, received: int) -> None:
        """The script waits, having read this many messages."""
        self.release()
        self._warm_pool.replenish()
        if received == self.child.sent:
            self._work(False)

    def _work(self, working: bool) -> None:
        """A run is not paused while its script is deciding what to do next."""
        if working != self._working:
            self._working = working
            self.flow.run.activity.add(1 if working else -1)

    def hold(self) -> None:
        """Send no model request until the script next waits, just as a workflow in the host holds the loop.

        So a job that is cancelled at once costs nothing, and nor do those started just before a mistake.
        """
        self.flow.gate.suspend()

    def release(self) -> None:
        self.flow.gate.resume()

    def keep(self, size: int) -> None:
        """Count bytes that the host holds on the script's behalf."""
        self._kept += size
        if self.limits.max_script_memory is not None and self._kept > self.limits.max_script_memory:
            raise Fatal(passed("max_script_memory", self.limits))

    def function(self, number: int) -> Function:
        if number not in self.functions:
            raise BadMessage("there is no such function")
        return self.functions[number]

    def handle(self, number: object) -> Handle[Any]:
        if type(number) is not int or not 0 <= number < len(self.handles):
            raise BadMessage("there is no such job")
        return self.handles[number]

    def begin_wait(self, number: int, handles: int, wait: Callable[[], Awaitable[None]]) -> None:
        """Run `wait` in a task of its own, until it ends or the child drops it."""
        if number in self._waits:
            raise BadMessage("that wait has begun already")
        size = _WAIT_BYTES + _HANDLE_BYTES * handles
        self.keep(size)
        scope = self._waits[number] = anyio.CancelScope()

        def over() -> None:
            del self._waits[number]
            self.credits.pop(number, None)
            self._kept -= size

        async def body() -> None:
            try:
                with scope:
                    await wait()
            except self._tasks.cancelled:  # the loop is closing
                pass
            except Exception as error:
                self.child.kill(error if isinstance(error, SubflowsError) else UsageError(error_text(error)))
            finally:
                over()

        self._tasks.spawn(body, contextvars.copy_context(), over)

    def drop_wait(self, number: int) -> None:
        if number in self._waits:
            self._waits[number].cancel()

    def _receive(self, kind: str, arguments: list[Any]) -> Awaitable[None] | None:
        if (operation := OPERATIONS.get(kind)) is None:
            raise BadMessage(f"there is no operation {kind[:40]!r}")
        messages.check(kind, arguments, operation.signature)
        if operation.replies and self.child.written < self._replied - _UNSEEN:
            raise BadMessage("it does not read its replies")
        text = None if operation.schema is None else arguments[operation.schema]
        if text is not None and text not in self.schemas.checked:
            return self._check_then_perform(text, operation, arguments)
        self._perform(operation, arguments)
        return None

    async def _check_then_perform(self, text: str, operation: Operation, arguments: list[Any]) -> None:
        try:
            await self.schemas.check(text)
        except UsageError as error:
            self._reply("error", "UsageError", str(error))
        else:
            self.keep(BYTES_PER_CHARACTER * len(text))
            self._perform(operation, arguments)

    def _perform(self, operation: Operation, arguments: list[Any]) -> None:
        try:
            value = operation.perform(self, *arguments)
        except (Fatal, BadMessage):
            raise
        except Exception as error:
            if not operation.replies:
                raise BadMessage(error_text(error)[:200]) from error
            self._reply("error", "LimitError" if isinstance(error, LimitError) else "UsageError", error_text(error))
        else:
            if operation.replies:
                self._reply("reply", value)

    def _reply(self, *message: Any) -> None:
        self.send(*message, now=True)
        self._replied = self.child.queued

    def _ended(self, reason: SubflowsError) -> None:
        self.release()
        self._work(False)
        for scope in self._waits.values():
            scope.cancel()
        for function in self.functions.values():
            if not function.ended.is_set():
                function.error = copy.copy(reason)
                function.ended.set()

    def _close(self, flow: Job) -> None:
        self.child.close()
        self.schemas.close()
        self._warm_pool.replenish()


def _result_of(job: Job, own: bool) -> dict[str, Any] | None:
    """The child has the output of a function of its `own` already."""
    if job.result is None:
        return None
    return values.result_json(job.result, None if own else job.result.output, is_json=job.kind == "agent")
