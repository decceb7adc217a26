"""All that a script can ask of its host: one function for each kind of message."""

from __future__ import annotations

import base64
import datetime
import json
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from types import NoneType
from typing import Any, TypeVar, cast

import anyio

from subflows.agents.internal import registry_of, turn_cap
from subflows.core import internal
from subflows.core.context import Context
from subflows.core.errors import LimitError, ScriptError, SubflowsError, UsageError, error_text, unknown
from subflows.core.limits import Limits
from subflows.core.results import JobError, cause_of
from subflows.scripts import messages, records, values
from subflows.scripts.bridge import ROOT, Bridge
from subflows.scripts.children import Fatal, at, passed
from subflows.scripts.maps import ScriptMap
from subflows.scripts.messages import BadMessage, Signature
from subflows.scripts.schemas import BYTES_PER_CHARACTER
from subflows.scripts.values import argument

F = TypeVar("F", bound=Callable[..., Any])

MAX_NAME = 1000
MAX_ERROR = 2000
ARTIFACT_BYTES = 4000
"""What an artifact takes beyond its content."""
SHORTEST_LOG = 20
"""What a shorter line counts as, since its event takes room however short it is."""

AGENT_OPTIONS = {
    "allow_cuts", "attachments", "history", "key", "max_turns", "model", "profile", "reasoning", "resume", "sampling",
    "system", "timeout", "tools",
}  # fmt: skip
"""Listed here, so that an option that is new to `ctx.agent` reaches scripts only once it is known to be safe."""

_JSON_OPTIONS = ("attachments", "history", "key", "sampling")

_INT = (int, NoneType)
_STR = (str, NoneType)
_DICT = (dict, NoneType)
_START = (int, _INT, object)
"""The function whose `ctx` starts the job, the script's line, and the job's name."""

RAISED = (int, str, str, _INT, _INT, _STR, _STR)


@dataclass(frozen=True, slots=True)
class Operation:
    perform: Callable[..., Any]
    signature: Signature
    replies: bool
    schema: int | None
    """Which argument is a schema's text, to be checked before the operation is performed."""


OPERATIONS: dict[str, Operation] = {}


def receive(bridge: Bridge, kind: str, arguments: list[Any]) -> Awaitable[None] | None:
    """Check and perform one message. If its schema must be checked first, returns what remains to be awaited."""
    operation = OPERATIONS.get(kind)
    if operation is None:
        raise BadMessage(f"there is no operation {kind[:40]!r}")
    messages.check(kind, arguments, operation.signature)
    if operation.replies:
        bridge.check_replies_are_read()
    schema = None if operation.schema is None else arguments[operation.schema]
    if schema is not None and schema not in bridge.schemas.checked:
        return _check_then_perform(bridge, schema, operation, arguments)
    return _perform(bridge, operation, arguments)


async def _check_then_perform(bridge: Bridge, schema: str, operation: Operation, arguments: list[Any]) -> None:
    try:
        await bridge.schemas.check(schema)
    except UsageError as error:
        bridge.reply("error", "UsageError", str(error))
    else:
        bridge.keep(BYTES_PER_CHARACTER * len(schema))
        _perform(bridge, operation, arguments)


def _perform(bridge: Bridge, operation: Operation, arguments: list[Any]) -> Awaitable[None] | None:
    """An operation that has no reply may return something to await."""
    try:
        value = operation.perform(bridge, *arguments)
    except (Fatal, BadMessage):
        raise
    except Exception as error:
        if not operation.replies:
            raise BadMessage(error_text(error)[:200]) from error
        kind = "LimitError" if isinstance(error, LimitError) else "UsageError"
        bridge.reply("error", kind, error_text(error))
    else:
        if not operation.replies:
            return cast("Awaitable[None] | None", value)
        bridge.reply("reply", value)
    return None


def _operation(*signature: Any, replies: bool = False, schema: int | None = None) -> Callable[[F], F]:
    def register(perform: F) -> F:
        OPERATIONS[perform.__name__] = Operation(perform, signature, replies, schema)
        return perform

    return register


@_operation(*_START, object, _STR, dict, replies=True, schema=4)
def agent(
    bridge: Bridge, caller: int, line: int | None, name: Any, prompt: Any, schema: str | None, given: dict[str, Any]
) -> list[Any]:
    ctx = _starting(bridge, caller, name)
    options: Any = {option: value if option in _JSON_OPTIONS else argument(value) for option, value in given.items()}
    if "validate" in options:
        raise UsageError("a script can't give `validate`. Check the result, and go on with resume=result.id.")
    for option in options.keys() - AGENT_OPTIONS:
        raise unknown("agent option", option, sorted(AGENT_OPTIONS))
    if (model := options.get("model")) is not None:
        offered = sorted(registry_of(ctx).model_names)
        if model not in offered:
            raise unknown("model", model, offered, "Leave `model` out to use the session's.")
    if type(options.get("max_turns")) is int:
        options["max_turns"] = min(options["max_turns"], turn_cap(ctx, options.get("profile")) or math.inf)
    checked = None if schema is None else bridge.schemas.checked[schema]
    handle = ctx.agent(argument(name), argument(prompt), checked, **options)
    size = values.weight(prompt) + (values.weight(given) if given else 0)
    return bridge.adopt(handle, line, item=bridge.item_of(caller), size=size)


@_operation(*_START, object, object, object, object, replies=True)
def tool(
    bridge: Bridge, caller: int, line: int | None, name: Any, which: Any, arguments: Any, key: Any, timeout: Any
) -> list[Any]:
    ctx = _starting(bridge, caller, name)
    handle = ctx.tool(argument(name), argument(which), arguments, key=key, timeout=argument(timeout))
    return bridge.adopt(handle, line, item=bridge.item_of(caller), size=values.weight(arguments))


@_operation(*_START, object, replies=True)
def apply(bridge: Bridge, caller: int, line: int | None, name: Any, diff: Any) -> list[Any]:
    handle = _starting(bridge, caller, name).apply(argument(name), argument(diff))
    return bridge.adopt(handle, line, item=bridge.item_of(caller), size=values.weight(diff))


@_operation(*_START, _DICT, bool, replies=True)
def subflow(
    bridge: Bridge, caller: int, line: int | None, name: Any, limits: dict[str, Any] | None, worktree: bool
) -> list[Any]:
    ctx = _starting(bridge, caller, name)
    if worktree:
        bridge.count_worktree()
    handle = ctx.workflow(argument(name), bridge.subflow(), limits=_limits(limits), worktree=worktree)
    return bridge.adopt(handle, line, item=bridge.item_of(caller), own=True)


@_operation(*_START, str, object, _DICT, bool, replies=True)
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
    ctx = _starting(bridge, caller, name)
    if (cap := bridge.limits.max_script_nesting) is not None:
        messages.check_nesting(input, cap)
    found = registry_of(ctx).saved.find(workflow)
    typed = values.input_for(found, workflow, input)
    if worktree:
        bridge.count_worktree()
    handle = internal.start_saved(ctx, argument(name), found, typed, _limits(limits), worktree=worktree)
    return bridge.adopt(handle, line, item=bridge.item_of(caller), size=values.weight(input))


@_operation(*_START, _STR, object, bool, _INT, replies=True)
def open_map(
    bridge: Bridge, caller: int, line: int | None, name: Any, workflow: str | None, size: Any, *options: Any
) -> tuple[int, int]:
    _check_name(name)
    saved = None
    if workflow is not None:
        saved = registry_of(bridge.ctx).saved.find(workflow), workflow
        internal.arguments_for(saved[0], ...)
    opened = ScriptMap(bridge, bridge.function(caller).ctx, line, argument(name), saved, argument(size), *options)
    bridge.maps[opened.number] = opened
    return opened.number, opened.window.size


@_operation(int, str, replies=True)
def name_item(bridge: Bridge, number: int, text: str) -> str:
    found = _map(bridge, number)
    return found.add(found.window.name_text(text))


@_operation(int, object, replies=True)
def name_key(bridge: Bridge, number: int, key: Any) -> str:
    if len(str(key)) > MAX_NAME:
        raise UsageError(f"a map's key can have {MAX_NAME:,} characters. Leave key= out to use a digest of the item.")
    found = _map(bridge, number)
    return found.add(found.window.name_key(argument(key)))


@_operation(int)
def fetch_items(bridge: Bridge, number: int) -> Awaitable[None]:
    return _map(bridge, number).fetch()


@_operation(int, str, object, replies=True)
def start_item(bridge: Bridge, number: int, name: str, input: Any) -> list[Any] | None:
    return _map(bridge, number).start(name, input)


@_operation(int, bool, replies=True)
def close_map(bridge: Bridge, number: int, check_limit: bool) -> None:
    found = _map(bridge, number)
    del bridge.maps[number]
    found.close()
    if check_limit:
        found.window.check_limit()


@_operation(list)
def forget(bridge: Bridge, numbers: list[Any]) -> None:
    for number in numbers:
        bridge.drop_job(number)


def _map(bridge: Bridge, number: int) -> ScriptMap:
    found = bridge.maps.get(number)
    if not isinstance(found, ScriptMap):
        raise BadMessage("there is no such map")
    return found


@_operation(*_START, object, _STR, replies=True, schema=4)
def ask(bridge: Bridge, caller: int, line: int | None, name: Any, question: Any, schema: str | None) -> list[Any]:
    checked = None if schema is None else bridge.schemas.checked[schema]
    handle = _starting(bridge, caller, name).ask(argument(name), argument(question), checked)
    return bridge.adopt(handle, line, item=bridge.item_of(caller), size=values.weight(question))


@_operation(*_START, object, (float, NoneType), object, replies=True)
def sleep(
    bridge: Bridge, caller: int, line: int | None, name: Any, seconds: Any, timestamp: float | None, until: Any
) -> list[Any]:
    """`until` is what the script gave in place of a datetime, if it did."""
    until = argument(until) if timestamp is None else datetime.datetime.fromtimestamp(timestamp, datetime.UTC)
    handle = _starting(bridge, caller, name).sleep(argument(name), argument(seconds), until=until)
    return bridge.adopt(handle, line, item=bridge.item_of(caller))


@_operation(int, object, object, bool, object, replies=True)
def artifact(bridge: Bridge, caller: int, name: Any, content: Any, binary: bool, media_type: Any) -> dict[str, Any]:
    if any(isinstance(text, str) and len(text) > MAX_NAME for text in (name, media_type)):
        raise UsageError(f"an artifact's name and media type can have {MAX_NAME:,} characters. The data comes second.")
    data = base64.b64decode(content) if binary else argument(content)
    reference = bridge.function(caller).ctx.artifact(argument(name), data, argument(media_type))
    bridge.keep(ARTIFACT_BYTES + reference["size"])
    return reference


def _starting(bridge: Bridge, caller: int, name: Any) -> Context:
    bridge.suspend_requests()
    _check_name(name)
    return bridge.function(caller).ctx


def _check_name(name: Any) -> None:
    if isinstance(name, str) and name.startswith("#cost-"):
        raise UsageError(f"the name {name[:40]!r} is kept for the host's question about cost. Choose another.")
    if isinstance(name, str) and len(name) > MAX_NAME:
        raise UsageError(f"a job's name can have {MAX_NAME:,} characters; got {len(name):,}. The prompt comes second.")


def _limits(fields: dict[str, Any] | None) -> Limits | None:
    return None if fields is None else Limits(**{name: argument(value) for name, value in fields.items()})


@_operation(str)
def vouch(bridge: Bridge, schema: str) -> None:
    bridge.keep(BYTES_PER_CHARACTER * len(schema))
    bridge.schemas.accept(schema)


@_operation()
def release(bridge: Bridge) -> None:
    bridge.resume_requests()


@_operation(int, bool)
def idle(bridge: Bridge, received: int, waits_for_jobs: bool) -> None:
    bridge.set_idle(received, waits_for_jobs)


@_operation(list)
def want(bridge: Bridge, numbers: list[Any]) -> None:
    internal.release_held(bridge.ctx, [bridge.handle(number) for number in numbers])


@_operation(replies=True)
def poll(bridge: Bridge) -> None:
    """Does nothing, but the child has had all earlier news by the time it has the reply."""


@_operation(int, replies=True)
def cancel(bridge: Bridge, number: int) -> None:
    bridge.handle(number).cancel()


@_operation(int, int, list)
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


@_operation(int)
def end_race(bridge: Bridge, race: int) -> None:
    bridge.end_race(race)


@_operation(int, list, bool)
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


@_operation(int)
def more(bridge: Bridge, wait: int) -> None:
    if wait in bridge.credits:
        bridge.credits[wait].release()


@_operation(int, float)
def pause(bridge: Bridge, wait: int, seconds: float) -> None:
    async def timer() -> None:
        await anyio.sleep(max(seconds, 0))
        bridge.send("value", wait, None)

    bridge.begin_wait(wait, 0, timer)


@_operation(int)
def drop(bridge: Bridge, wait: int) -> None:
    bridge.drop_wait(wait)


@_operation(int, _INT, str)
def log(bridge: Bridge, caller: int, line: int | None, text: str) -> None:
    _count_log(bridge, len(text), line)
    bridge.function(caller).ctx.log(text)


@_operation(int, _INT, object, object, replies=True)
def emit(bridge: Bridge, caller: int, line: int | None, name: Any, value: Any) -> None:
    if (cap := bridge.limits.max_script_nesting) is not None:
        messages.check_nesting(value, cap)
    _count_log(bridge, len(str(name)) + len(json.dumps(value, ensure_ascii=False)), line)
    bridge.function(caller).ctx.emit(argument(name), value)


def _count_log(bridge: Bridge, characters: int, line: int | None) -> None:
    bridge.logged += max(characters, SHORTEST_LOG)
    if (cap := bridge.limits.max_script_logs) is not None and bridge.logged > cap:
        raise Fatal(passed("max_script_logs", bridge.limits, line))


@_operation(int, replies=True)
def usage(bridge: Bridge, caller: int) -> list[float]:
    return values.usage_json(bridge.function(caller).ctx.usage)


@_operation(list, (str, int), replies=True)
def record(bridge: Bridge, steps: list[Any], step: str | int) -> tuple[str, Any]:
    return records.read(internal.records_of(bridge.ctx), steps, step)


@_operation(list, replies=True)
def keys(bridge: Bridge, steps: list[Any]) -> list[str]:
    return records.keys(internal.records_of(bridge.ctx), steps)


@_operation(int, str)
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


@_operation(*RAISED)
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


@_operation(_INT)
def stuck(bridge: Bridge, line: int | None) -> None:
    hint = "No job or timer is left that could wake it. Look for an event, lock or queue that nothing releases."
    raise Fatal(ScriptError("the script waits for something that can never happen", line, None, hint))
