"""All that a script can ask of its host: one handler for each kind of message."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass
from types import NoneType
from typing import Any, TypeVar, cast

import anyio

from subflows.agents.internal import registry_of
from subflows.core import internal
from subflows.core.errors import LimitError, ScriptError, SubflowsError, UsageError, error_text
from subflows.core.limits import Limits
from subflows.core.results import JobError, cause_of
from subflows.scripts import messages, records, values
from subflows.scripts.bridge import ROOT, Bridge
from subflows.scripts.calls import Call, job_name
from subflows.scripts.children import Fatal, at, passed
from subflows.scripts.maps import ScriptMap
from subflows.scripts.messages import BadMessage, Signature
from subflows.scripts.schemas import BYTES_PER_CHARACTER
from subflows.scripts.values import argument
from subflows_sandbox.shared.operations import OPERATIONS

F = TypeVar("F", bound=Callable[..., Any])

MAX_ERROR = 2000

_INT = (int, NoneType)
_STR = (str, NoneType)
_DICT = (dict, NoneType)
_START = (int, _INT, object)
"""The function whose `ctx` starts the job, the script's line, and the job's name."""

RAISED = (int, str, str, _INT, _INT, _STR, _STR)


@dataclass(frozen=True, slots=True)
class Handler:
    perform: Callable[..., Any]
    signature: Signature
    replies: bool
    schema: int | None = None
    """Which argument is a schema's text, to be checked before the operation is performed."""


def _handler_for(call: Call) -> Handler:
    return Handler(call.perform, call.signature, replies=True, schema=call.schema)


HANDLERS = {name: _handler_for(Call(name, operation)) for name, operation in OPERATIONS.items()}
"""Those of the table of operations, and each function below."""


def receive(bridge: Bridge, kind: str, arguments: list[Any]) -> Awaitable[None] | None:
    """Check and perform one message. If its schema must be checked first, returns what remains to be awaited."""
    handler = HANDLERS.get(kind)
    if handler is None:
        raise BadMessage(f"there is no operation {kind[:40]!r}")
    messages.check(kind, arguments, handler.signature)
    if handler.replies:
        bridge.check_replies_are_read()
    schema = None if handler.schema is None else arguments[handler.schema]
    if schema is not None and schema not in bridge.schemas.checked:
        return _check_then_perform(bridge, schema, handler, arguments)
    return _perform(bridge, handler, arguments)


async def _check_then_perform(bridge: Bridge, schema: str, handler: Handler, arguments: list[Any]) -> None:
    try:
        await bridge.schemas.check(schema)
    except UsageError as error:
        bridge.reply("error", "UsageError", str(error))
    else:
        bridge.keep(BYTES_PER_CHARACTER * len(schema))
        _perform(bridge, handler, arguments)


def _perform(bridge: Bridge, handler: Handler, arguments: list[Any]) -> Awaitable[None] | None:
    """An operation that has no reply may return something to await."""
    try:
        value = handler.perform(bridge, *arguments)
    except (Fatal, BadMessage):
        raise
    except Exception as error:
        if not handler.replies:
            raise BadMessage(error_text(error)[:200]) from error
        bridge.reply("error", *_for_script(error))
    else:
        if not handler.replies:
            return cast("Awaitable[None] | None", value)
        bridge.reply("reply", value)
    return None


def _for_script(error: Exception) -> tuple[str, str]:
    return "LimitError" if isinstance(error, LimitError) else "UsageError", error_text(error)


def _handler(*signature: Any, replies: bool = False) -> Callable[[F], F]:
    def register(perform: F) -> F:
        HANDLERS[perform.__name__] = Handler(perform, signature, replies)
        return perform

    return register


@_handler(*_START, _DICT, bool, replies=True)
def subflow(
    bridge: Bridge, caller: int, line: int | None, name: Any, limits: dict[str, Any] | None, worktree: bool
) -> list[Any]:
    bridge.suspend_requests()
    ctx, name = bridge.function(caller).ctx, job_name(name)
    if worktree:
        bridge.check_room_for_worktree()
    handle = ctx.workflow(name, bridge.subflow(), limits=_limits(limits), worktree=worktree)
    if worktree:
        bridge.count_worktree(handle)
    return bridge.adopt(handle, line, item=bridge.item_of(caller), own=True)


@_handler(*_START, str, object, _DICT, bool, replies=True)
def saved(
    bridge: Bridge,
    caller: int,
    line: int | None,
    name: Any,
    workflow: str,
    input: Any,
    limits: dict[str, Any] | None,
    worktree: bool,
) -> list[Any]:
    bridge.suspend_requests()
    ctx, name = bridge.function(caller).ctx, job_name(name)
    bridge.check_nesting(input)
    found = registry_of(ctx).saved.find(workflow)
    typed = values.input_for(found, workflow, input)
    if worktree:
        bridge.check_room_for_worktree()
    handle = internal.start_saved(ctx, name, found, typed, _limits(limits), worktree=worktree)
    if worktree:
        bridge.count_worktree(handle)
    return bridge.adopt(handle, line, item=bridge.item_of(caller), size=values.weight(input))


@_handler(*_START, _STR, object, bool, _INT, object, replies=True)
def open_map(
    bridge: Bridge, caller: int, line: int | None, name: Any, workflow: str | None, size: Any, *options: Any
) -> tuple[int, int]:
    name = job_name(name)
    saved = None
    if workflow is not None:
        saved = registry_of(bridge.ctx).saved.find(workflow), workflow
        internal.arguments_for(saved[0], ...)
    opened = ScriptMap(bridge, bridge.function(caller).ctx, line, name, saved, argument(size), *options)
    bridge.maps[opened.number] = opened
    return opened.number, opened.window.allowed


@_handler(int, bool, list)
def name_items(bridge: Bridge, number: int, are_keys: bool, labels: list[Any]) -> Awaitable[None]:
    found = _map(bridge, number)
    found.name(labels, are_keys=are_keys)
    return found.fetch()


@_handler(int, list, replies=True)
def start_items(bridge: Bridge, number: int, inputs: list[Any]) -> tuple[list[Any], tuple[str, str] | None]:
    started, error = _map(bridge, number).start(inputs)
    return started, None if error is None else _for_script(error)


@_handler(int, bool, replies=True)
def close_map(bridge: Bridge, number: int, check_limit: bool) -> None:
    found = _map(bridge, number)
    del bridge.maps[number]
    found.close()
    if check_limit:
        found.window.check_limit()


@_handler(list)
def forget(bridge: Bridge, numbers: list[Any]) -> None:
    for number in numbers:
        bridge.drop_job(number)


def _map(bridge: Bridge, number: int) -> ScriptMap:
    found = bridge.maps.get(number)
    if not isinstance(found, ScriptMap):
        raise BadMessage("there is no such map")
    return found


def _limits(fields: dict[str, Any] | None) -> Limits | None:
    if fields is None:
        return None
    return Limits(**{name: argument(value) for name, value in fields.items()})


@_handler(str)
def vouch(bridge: Bridge, schema: str) -> None:
    bridge.keep(BYTES_PER_CHARACTER * len(schema))
    bridge.schemas.accept(schema)


@_handler()
def release(bridge: Bridge) -> None:
    bridge.resume_requests()


@_handler(int, bool)
def idle(bridge: Bridge, received: int, waits_for_jobs: bool) -> None:
    bridge.set_idle(received, waits_for_jobs)


@_handler(list)
def want(bridge: Bridge, numbers: list[Any]) -> None:
    internal.release_held(bridge.ctx, [bridge.handle(number) for number in numbers])


@_handler(replies=True)
def poll(bridge: Bridge) -> None:
    """Does nothing, but the child has had all earlier news by the time it has the reply."""


@_handler(int, replies=True)
def cancel(bridge: Bridge, number: int) -> None:
    bridge.handle(number).cancel()


@_handler(int, int, list)
def first(bridge: Bridge, wait: int, race: int, added: list[Any]) -> None:
    """Race these jobs, together with the losers of the last race under this number."""
    handles = bridge.races.get(race, [])
    if added:
        handles = handles + [bridge.handle(number) for number in added]
    bridge.set_race(race, handles)

    async def decide() -> None:
        winner, losers = await bridge.ctx.wait(handles, "first")
        if race in bridge.races:
            bridge.set_race(race, losers)
        bridge.send("value", wait, winner and winner.path)

    bridge.begin_wait(wait, len(handles), decide)


@_handler(int)
def end_race(bridge: Bridge, race: int) -> None:
    bridge.end_race(race)


@_handler(int, list, bool)
def as_completed(bridge: Bridge, wait: int, numbers: list[Any], lazy: bool) -> None:
    handles = {bridge.handle(number): number for number in numbers}
    by_path = {handle.path: number for handle, number in handles.items()}
    size = 50 * len(handles)
    bridge.keep(size)  # its watchers stay until the jobs settle, even if it is dropped
    results = bridge.ctx.as_completed(list(handles))

    async def follow() -> None:
        for _ in handles:
            if lazy:
                await bridge.credits[wait].acquire()
            bridge.send("value", wait, by_path[(await anext(results)).path])
        bridge.give_back(size)

    bridge.begin_wait(wait, len(handles), follow)
    if lazy:
        bridge.credits[wait] = anyio.Semaphore(0)


@_handler(int)
def more(bridge: Bridge, wait: int) -> None:
    if wait in bridge.credits:
        bridge.credits[wait].release()


@_handler(int, float)
def pause(bridge: Bridge, wait: int, seconds: float) -> None:
    async def timer() -> None:
        await anyio.sleep(max(seconds, 0))
        bridge.send("value", wait, None)

    bridge.begin_wait(wait, 0, timer)


@_handler(int)
def drop(bridge: Bridge, wait: int) -> None:
    bridge.drop_wait(wait)


@_handler(int, _INT, str)
def log(bridge: Bridge, caller: int, line: int | None, text: str) -> None:
    bridge.count_log(len(text), line)
    bridge.function(caller).ctx.log(text)


@_handler(int, replies=True)
def usage(bridge: Bridge, caller: int) -> list[float]:
    return values.usage_json(bridge.function(caller).ctx.usage)


@_handler(int, replies=True)
def remaining(bridge: Bridge, caller: int) -> dict[str, Any]:
    return asdict(bridge.function(caller).ctx.remaining)


@_handler(list, (str, int), replies=True)
def record(bridge: Bridge, steps: list[Any], step: str | int) -> tuple[str, Any]:
    return records.read(internal.records_of(bridge.ctx), steps, step)


@_handler(list, replies=True)
def keys(bridge: Bridge, steps: list[Any]) -> list[str]:
    return records.keys(internal.records_of(bridge.ctx), steps)


@_handler(int, str)
def returned(bridge: Bridge, number: int, text: str) -> None:
    """`text` is the main function's result as JSON, or what a subflow's record is to show."""
    function, limits = bridge.function(number), bridge.limits
    if function.ended.is_set():
        raise BadMessage("that function has ended already")
    too_long = limits.max_script_result is not None and len(text) > limits.max_script_result
    if number != ROOT:
        bridge.keep(values.weight(text), number)
        function.value = f"{text[:-1]}..." if too_long else text
    elif too_long:
        function.error = passed("max_script_result", limits)
    else:
        function.value = messages.load(text, limits.max_script_nesting)
        if function.value is None:
            raise BadMessage("the result is null")
    function.ended.set()


@_handler(*RAISED)
def raised(bridge: Bridge, number: int, kind: str, *details: Any) -> None:
    function = bridge.function(number)
    if function.ended.is_set():
        raise BadMessage("that function has ended already")
    message, line, column, hint, path = details
    error = function.error = error_from(kind, message, line, column, hint)
    if isinstance(error, JobError):
        error.result = next((job.handle.result for job in bridge.jobs.values() if job.handle.path == path), None)
        error.__cause__ = cause_of(error.result) if error.result else None
    function.ended.set()


def error_from(kind: str, message: str, line: int | None, column: int | None, hint: str | None) -> SubflowsError:
    for error in (UsageError, LimitError, JobError):
        if kind == error.__name__:
            return error(at(line) + message[:MAX_ERROR])
    return ScriptError(message[:MAX_ERROR], line, column, hint and hint[:MAX_ERROR])


@_handler(_INT)
def stuck(bridge: Bridge, line: int | None) -> None:
    hint = "No job or timer is left that could wake it. Look for an event, lock or queue that nothing releases."
    raise Fatal(ScriptError("the script waits for something that can never happen", line, None, hint))
