"""A script's `ctx`. The host's own `ctx` checks each call and decides each race; this one only asks."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterable
from types import GenericAlias
from typing import Any, Self

from subflows_sandbox.child.language.sealing import is_genuine, sealed
from subflows_sandbox.child.script import races
from subflows_sandbox.child.script.errors import UsageError
from subflows_sandbox.child.script.jobs import ROOT, Job, Subflow, Waiting, arguments_for, jobs
from subflows_sandbox.child.script.link import link, plain
from subflows_sandbox.child.script.maps import Items, Map
from subflows_sandbox.child.script.scheduler import Checkpoint, Waiters
from subflows_sandbox.child.script.stubs import with_stubs
from subflows_sandbox.child.script.values import Limits, Remaining, Result, Usage


@sealed
class Handle:
    __slots__ = ("_job", "_name", "_path")

    def __init__(self, job: Job, name: str, path: str) -> None:
        self._job = job
        self._name = name
        self._path = path

    def __class_getitem__(cls, item: Any) -> GenericAlias:
        return GenericAlias(cls, item)

    @property
    def name(self) -> str:
        return self._name

    @property
    def path(self) -> str:
        return self._path

    @property
    def result(self) -> Result | None:
        if self._job.result is None:
            link.call("poll")
        return self._job.result

    def cancel(self) -> None:
        job = self._job
        if job.result is None:
            if job.number in jobs.subflows:
                jobs.subflows[job.number].halted = True
            link.call("cancel", job.number)

    def __await__(self) -> Generator[Any, None, Result | None]:
        job = self._job
        if job.result is None:
            _want([job])
            job.waiters = job.waiters or Waiters()
            with Waiting():
                yield from job.waiters.wait().__await__()
        else:
            yield
        return job.result

    def __repr__(self) -> str:
        result = self._job.result
        return f"<Handle {self._path!r} {result.status if result else 'running'}>"


def _job_of(handle: Handle) -> Job:
    """A function, since a script could call a public method too."""
    return handle._job  # noqa: SLF001


@sealed
class Completions:
    def __init__(self, given: Any) -> None:
        self._coming = {job.number: job for job in map(_job_of, _handles(given))}
        self._ready: deque[Job] = deque()
        self._lazy = any(job.held for job in self._coming.values())  # looking ahead would start those
        self._waiters = Waiters()
        self._due = not self._lazy
        if self._coming:
            self._number = link.subscribe(self._arrive, "as_completed", list(self._coming), self._lazy)
            jobs.awaited[self] = lambda: self._due and any(job.result for job in self._coming.values())

    def _arrive(self, number: int) -> None:
        self._ready.append(self._coming.pop(number))
        self._due = not self._lazy
        self._waiters.wake()
        if not self._coming:
            del link.waits[self._number], jobs.awaited[self]

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Result | None:
        if self._ready:
            await Checkpoint()
        while self._coming and not self._ready:
            if not self._due:
                self._due = True
                link.note("more", self._number)
            with Waiting():
                await self._waiters.wait()
        if not self._ready:
            raise StopAsyncIteration
        return self._ready.popleft().result

    async def aclose(self) -> None:
        self._ready.clear()
        if self._coming:
            self._coming.clear()
            del link.waits[self._number], jobs.awaited[self]
            link.note("drop", self._number)


@sealed
@with_stubs
class Context:
    __slots__ = ("_job", "_limits", "_number")

    def __init__(self, job: Job | None, limits: Limits) -> None:
        self._job = job
        self._number = ROOT if job is None else job.number
        self._limits = limits

    def workflow(
        self, name: str, workflow: Any, input: Any = None, *, limits: Any = None, worktree: bool = False
    ) -> Handle:
        if is_genuine(limits, Limits) or isinstance(limits, dict):
            fields = limits if isinstance(limits, dict) else vars(limits)
            limits = {str(field): plain(value) for field, value in fields.items()}
        elif limits is not None:
            raise UsageError(f"limits must be a subflows.Limits, such as Limits(max_jobs=10); got {limits!r}.")
        if isinstance(workflow, str):
            return self._start("saved", name, workflow, input, limits, bool(worktree))
        timed = limits is not None and limits.get("timeout") is not None
        subflow = Subflow(workflow, arguments_for(workflow, input), timed)
        return self._start("subflow", name, limits, bool(worktree), subflow=subflow)

    def map(
        self,
        name: str,
        workflow: Any,
        items: Any,
        *,
        key: Any = None,
        window: int | None = None,
        ordered: bool = False,
        max_failures: Any = "auto",
    ) -> Map:
        return Map(Items(self._number, name, workflow, items, key, window, bool(ordered), max_failures))

    def _call(self, operation: str, *arguments: Any) -> Any:
        return link.call(operation, self._number, link.line(), *arguments)

    def _start(self, operation: str, name: str, *arguments: Any, subflow: Subflow | None = None) -> Handle:
        link.holding = True
        number, path, held, result = link.call(operation, self._number, link.line(), plain(name), *arguments)
        job = Job(number, self._number, held, None if self._job is None else self._job.item)
        jobs.add(job, subflow, result)
        return Handle(job, name, path)

    async def wait(self, handles: Any, mode: str = "all") -> Any:
        if mode not in ("all", "first"):
            raise UsageError(f"unknown wait mode {mode!r}. Choose from 'all', 'first'.")
        if mode == "first":
            return await _wait_for_first(handles)
        found = _handles(handles)
        awaited = [_job_of(handle) for handle in found]
        _want(awaited)
        await Checkpoint()
        for handle in reversed(found):
            if _job_of(handle).result is None:
                await handle
        return [job.result for job in awaited]

    def as_completed(self, handles: Any) -> Completions:
        return Completions(handles)

    def log(self, message: object) -> None:
        text, cap = str(message), vars(self._limits)["max_script_logs"]
        # One character over the cap is enough for the host to end the script.
        link.note("log", self._number, link.line(), text if cap is None else text[: cap + 1])

    @property
    def usage(self) -> Usage:
        return Usage(*link.call("usage", self._number))

    @property
    def remaining(self) -> Remaining:
        return Remaining(**link.call("remaining", self._number))

    @property
    def limits(self) -> Limits:
        return self._limits

    def __repr__(self) -> str:
        return "<Context>"


async def _wait_for_first(given: Any) -> tuple[Result | None, list[object]]:
    """The result that the host says came first, and the other handles."""
    handles: list[Any] = given if type(given) is list else _handles(given)
    if not handles:
        await Checkpoint()
        return None, []
    race = races.take(handles)
    racing: list[Any] = race.handles
    try:
        added = _handles(handles[len(racing) :])
        for handle in added:
            race.add(handle, handle.path)
        jobs.awaited[race] = lambda: any(_job_of(handle).result for handle in racing)
        with Waiting():
            path = await link.wait("first", race.number, [_job_of(handle).number for handle in added])
    except BaseException:
        race.close()
        raise
    finally:
        jobs.awaited.pop(race, None)
    winner: Any = race.remove(path)
    races.put_back(race)
    return _job_of(winner).result, racing.copy()


def _want(awaited: list[Job]) -> None:
    """Tell the host to start those of these jobs that a resumed run holds back."""
    if held := [job for job in awaited if job.held]:
        link.note("want", [job.number for job in held])
        for job in held:
            job.held = False


def _handles(handles: Any) -> list[Handle]:
    found = list(handles) if isinstance(handles, Iterable) and not isinstance(handles, str) else [handles]
    for handle in found:
        if not is_genuine(handle, Handle):
            hint = " For a dict of handles, pass its .values()." if isinstance(handles, dict) else ""
            raise UsageError(f"expected handles, as ctx.agent returns them; got {type(handle).__name__}.{hint}")
    return found
