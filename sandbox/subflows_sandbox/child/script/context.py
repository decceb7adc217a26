"""A script's `ctx`. The host's own `ctx` checks each call and decides each race; this one only asks."""

from __future__ import annotations

import binascii
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable
from types import FunctionType, GenericAlias
from typing import Any, Self

from subflows_sandbox.child.language.sealing import is_genuine, sealed
from subflows_sandbox.child.script.errors import UsageError
from subflows_sandbox.child.script.link import link, plain
from subflows_sandbox.child.script.scheduler import Checkpoint, Task, Waiters
from subflows_sandbox.child.script.schemas import schema_text
from subflows_sandbox.child.script.values import Limits, Result, Usage

ROOT = -1
"""Stands for the script's main function, where a subflow has its job's number."""


class Subflow:
    """A function of the script's own that runs as a job. Its input and output never leave this process."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...], timed: bool) -> None:
        self.function = function
        self.arguments = arguments
        self.timed = timed
        self.task: Task | None = None
        self.output: Any = None
        self.halted = False


class Jobs:
    """All that the script has started."""

    def __init__(self) -> None:
        self.open: dict[int, Handle] = {}
        self.subflows: dict[int, Subflow] = {}
        """The unsettled ones."""
        self.awaited: dict[object, Callable[[], bool]] = {}
        """For each race that the host is to decide, whether it can now."""

    def settle(self, number: int, fields: dict[str, Any]) -> None:
        handle, subflow = self.open.pop(number), self.subflows.pop(number, None)
        if subflow is not None and fields["status"] == "completed":
            fields["output"] = subflow.output
        fields["usage"] = Usage(*fields["usage"])
        handle._result = Result(**fields)
        if handle._waiters is not None:
            handle._waiters.wake()

    def expect_news(self) -> bool:
        """Whether the host will send anything more unasked."""
        if link.timers or len(self.open) > len(self.subflows) or any(ready() for ready in self.awaited.values()):
            return True
        parents = {handle._parent for handle in self.open.values()}
        for number, subflow in self.subflows.items():
            task = subflow.task
            if task is None or subflow.timed or subflow.halted or (task.done() and number not in parents):
                return True
        return False


jobs = Jobs()


@sealed
class Handle:
    __slots__ = ("_held", "_name", "_number", "_parent", "_path", "_result", "_waiters")

    def __init__(self, number: int, parent: int, name: str, path: str, held: bool) -> None:
        self._held = held  # a resumed run starts it only once someone waits for it
        self._number = number
        self._parent = parent
        self._name = name
        self._path = path
        self._result: Result | None = None
        self._waiters: Waiters | None = None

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
        if self._result is None:
            link.call("poll")
        return self._result

    def cancel(self) -> None:
        if self._result is None:
            if self._number in jobs.subflows:
                jobs.subflows[self._number].halted = True
            link.call("cancel", self._number)

    def __await__(self) -> Generator[Any, None, Result | None]:
        if self._result is None:
            _want([self])
            self._waiters = self._waiters or Waiters()
            yield from self._waiters.wait().__await__()
        else:
            yield
        return self._result

    def __repr__(self) -> str:
        return f"<Handle {self._path!r} {self._result.status if self._result else 'running'}>"


@sealed
class Completions:
    def __init__(self, given: Any) -> None:
        handles = _handles(given)
        self._coming = {handle._number: handle for handle in handles}
        self._ready: deque[Handle] = deque()
        self._lazy = any(handle._held for handle in handles)  # looking ahead would start those
        self._waiters = Waiters()
        self._due = not self._lazy
        if self._coming:
            self._number = link.subscribe(self._arrive, "as_completed", list(self._coming), self._lazy)
            jobs.awaited[self] = lambda: self._due and any(handle._result for handle in self._coming.values())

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
            await self._waiters.wait()
        if not self._ready:
            raise StopAsyncIteration
        return self._ready.popleft()._result

    async def aclose(self) -> None:
        self._ready.clear()
        if self._coming:
            self._coming.clear()
            del link.waits[self._number], jobs.awaited[self]
            link.note("drop", self._number)


@sealed
class Context:
    __slots__ = ("_limits", "_number")

    def __init__(self, number: int, limits: dict[str, Any]) -> None:
        self._number = number
        self._limits = Limits(**limits)

    def agent(self, name: str, prompt: str, output_schema: Any = None, **options: Any) -> Handle:
        if (tools := options.get("tools")) and isinstance(tools, Iterable) and not isinstance(tools, str):
            options["tools"] = list(tools)
        given = {option: _OPTIONS.get(option, plain)(value) for option, value in options.items()}
        return self._start("agent", name, plain(prompt), schema_text(output_schema), given)

    def workflow(self, name: str, workflow: Any, input: Any = None, *, limits: Any = None) -> Handle:
        if is_genuine(limits, Limits) or isinstance(limits, dict):
            fields = limits if isinstance(limits, dict) else vars(limits)
            limits = {str(field): plain(value) for field, value in fields.items()}
        elif limits is not None:
            raise UsageError(f"limits must be a subflows.Limits, such as Limits(max_jobs=10); got {limits!r}.")
        if isinstance(workflow, str):
            return self._start("saved", name, workflow, input, limits)
        timed = limits is not None and limits.get("timeout") is not None
        return self._start("subflow", name, limits, subflow=Subflow(workflow, _arguments(workflow, input), timed))

    def ask(self, name: str, question: str, output_schema: Any = None) -> Handle:
        return self._start("ask", name, plain(question), schema_text(output_schema))

    def sleep(self, name: str, seconds: float | None = None, *, until: Any = None) -> Handle:
        datetime = sys.modules.get("datetime")  # only a script that has imported it can have one
        if datetime is not None and isinstance(until, datetime.datetime):
            return self._start("sleep", name, plain(seconds), until.timestamp(), None)
        return self._start("sleep", name, plain(seconds), None, plain(until))

    def artifact(self, name: str, data: str | bytes, media_type: str | None = None) -> Any:
        if isinstance(data, bytes | bytearray | memoryview):
            content, binary = binascii.b2a_base64(data, newline=False).decode(), True
        else:
            content, binary = plain(data), False
        return link.call("artifact", self._number, plain(name), content, binary, plain(media_type))

    def _start(self, operation: str, name: str, *arguments: Any, subflow: Subflow | None = None) -> Handle:
        link.holding = True
        number, path, held, result = link.call(operation, self._number, link.line(), plain(name), *arguments)
        handle = jobs.open[number] = Handle(number, self._number, name, path, held)
        if subflow is not None:
            jobs.subflows[number] = subflow
        if result is not None:
            jobs.settle(number, result)
        return handle

    async def wait(self, handles: Any, mode: str = "all") -> Any:
        if mode not in ("all", "first"):
            raise UsageError(f"unknown wait mode {mode!r}. Choose from 'all', 'first'.")
        found = _handles(handles)
        if mode == "first" and found:
            jobs.awaited[key := object()] = lambda: any(handle._result for handle in found)
            try:
                number = await link.wait("first", [handle._number for handle in found])
            finally:
                del jobs.awaited[key]
            winner = next(handle for handle in found if handle._number == number)
            return winner._result, [handle for handle in found if handle is not winner]
        _want(found)
        await Checkpoint()
        for handle in reversed(found):
            if handle._result is None:
                await handle
        return [handle._result for handle in found] if mode == "all" else (None, [])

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
    def limits(self) -> Limits:
        return self._limits

    def __repr__(self) -> str:
        return "<Context>"


def _attachments(given: Any) -> Any:
    """References go whole. The host refuses all else, and says why."""
    if isinstance(given, Iterable) and not isinstance(given, str | bytes | bytearray | memoryview | dict):
        return [item if isinstance(item, dict) else repr(item)[:200] for item in given]
    return given if given is None or isinstance(given, dict) else repr(given)[:200]


_OPTIONS: dict[str, Callable[[Any], Any]] = {"attachments": _attachments, "key": lambda key: key}


def _want(handles: list[Handle]) -> None:
    if held := [handle for handle in handles if handle._held]:
        link.note("want", [handle._number for handle in held])
        for handle in held:
            handle._held = False


def _handles(handles: Any) -> list[Handle]:
    found = list(handles) if isinstance(handles, Iterable) and not isinstance(handles, str) else [handles]
    for handle in found:
        if not is_genuine(handle, Handle):
            hint = " For a dict of handles, pass its .values()." if isinstance(handles, dict) else ""
            raise UsageError(f"expected handles, as ctx.agent returns them; got {type(handle).__name__}.{hint}")
    return found


def _arguments(workflow: Any, input: Any) -> tuple[Any, ...]:
    """What follows `ctx` in the call. `inspect` would know more callables, but it is slow to import."""
    if not callable(workflow):
        hint = " Pass the function without calling it." if hasattr(workflow, "cr_code") else ""
        raise UsageError(f"a workflow is an `async def name(ctx, input)`; got {type(workflow).__name__}.{hint}")
    function, bound, named = workflow, 0, set[str]()
    while not isinstance(function, FunctionType):
        if hasattr(function, "func") and hasattr(function, "keywords"):
            function, bound, named = function.func, bound + len(function.args), named | set(function.keywords)
        elif hasattr(function, "__func__"):
            function, bound = function.__func__, bound + 1
        elif isinstance(type(function).__call__, FunctionType):
            function, bound = type(function).__call__, bound + 1
        else:
            return (input,)
    code = function.__code__
    if code.co_flags & 0x04:  # *args
        if hasattr(function, "__wrapped__") and not bound:
            return _arguments(function.__wrapped__, input)
        return () if input is None and code.co_argcount - bound < 2 else (input,)
    names = code.co_varnames[bound : code.co_argcount]
    most = len([name for name in names if name not in named])
    least = len([name for name in names[: len(names) - len(function.__defaults__ or ())] if name not in named])
    for arguments in ((), (None,)) if input is None else ((input,),):
        if least <= 1 + len(arguments) <= most:
            return arguments
    if most == 1:
        raise UsageError(f"workflow {function.__name__!r} takes no input. Add a parameter after ctx, or pass none.")
    raise UsageError(f"workflow {function.__name__!r} must take (ctx) or (ctx, input), not ({', '.join(names)}).")
