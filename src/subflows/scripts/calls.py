"""The host's handlers for the table of operations: they read a script's arguments, guard them, and call `ctx`."""

from __future__ import annotations

import base64
import datetime
import json
import math
from collections.abc import Callable
from types import NoneType
from typing import Any

from subflows.agents.internal import registry_of, turn_cap
from subflows.core.context import Context
from subflows.core.errors import UsageError, unknown
from subflows.scripts import values
from subflows.scripts.bridge import Bridge
from subflows.scripts.values import argument
from subflows_sandbox.shared.operations import Operation, Sent

MAX_NAME = 1000
ARTIFACT_BYTES = 4000
"""What an artifact takes beyond its content."""

_WHY_REFUSED = {"validate": "a script can't give `validate`. Check the result, and go on with resume=result.id."}


class Call:
    """One operation's handler. Its message has the calling function, the script's line, and then the arguments."""

    def __init__(self, name: str, operation: Operation) -> None:
        self._name = name
        self._starts_job = operation.starts_job
        self._perform = _GUARDED.get(name) or self._unguarded
        self._readers = {option: _READERS[sent] for option, sent in operation.options.items()}
        self._parameters = [(each, _READERS[sent]) for each, sent in operation.parameters.items()]
        self.signature: list[Any] = [int, (int, NoneType)]
        self.schema: int | None = None
        """Which argument is a schema's text."""
        self._schema_parameter = ""
        self._kept: list[int] = []  # the arguments that a job holds in memory, besides its name and a shared schema
        for index, (parameter, sent) in enumerate(operation.parameters.items()):
            if sent is Sent.SCHEMA:
                self.schema, self._schema_parameter = len(self.signature), parameter
                self.signature.append((str, NoneType))
                continue
            self.signature.append(object)
            if sent is not Sent.JOB_NAME:
                self._kept.append(index)
        if operation.options:
            self._kept.append(len(operation.parameters))
            self.signature.append(dict)

    def perform(self, bridge: Bridge, caller: int, line: int | None, *given: Any) -> Any:
        ctx = bridge.function(caller).ctx
        if not self._starts_job:
            return self._perform(bridge, ctx, line, self._read(bridge, given))
        bridge.suspend_requests()
        handle = self._perform(bridge, ctx, line, self._read(bridge, given))
        size = 0
        for index in self._kept:
            if given[index]:
                size += values.weight(given[index])
        return bridge.adopt(handle, line, item=bridge.item_of(caller), size=size)

    def _read(self, bridge: Bridge, given: tuple[Any, ...]) -> dict[str, Any]:
        """The arguments by name."""
        arguments = {}
        for (parameter, read), value in zip(self._parameters, given):  # noqa: B905 - the options may follow
            arguments[parameter] = None if value is None else read(value)
        if self.schema is not None and (text := arguments[self._schema_parameter]) is not None:
            arguments[self._schema_parameter] = bridge.schemas.checked[text]
        if self._readers:
            for option, value in given[-1].items():
                if option not in self._readers:
                    raise self._refusal(option)
                arguments[option] = self._readers[option](value)
        return arguments

    def _refusal(self, option: str) -> UsageError:
        if option in _WHY_REFUSED:
            return UsageError(_WHY_REFUSED[option])
        return unknown(f"{self._name} option", option, sorted(self._readers))

    def _unguarded(self, bridge: Bridge, ctx: Context, line: int | None, arguments: dict[str, Any]) -> Any:
        if not self._starts_job:  # nothing else would count what the host keeps of it
            bridge.keep(values.weight(arguments))
        return getattr(ctx, self._name)(**arguments)


# Reading an argument


def job_name(name: Any) -> Any:
    if type(name) is not str:
        return argument(name)
    if name.startswith("#cost-"):
        raise UsageError(f"the name {name[:40]!r} is kept for the host's question about cost. Choose another.")
    if len(name) > MAX_NAME:
        raise UsageError(f"a job's name can have {MAX_NAME:,} characters; got {len(name):,}. The prompt comes second.")
    return name


def _as_it_is(value: Any) -> Any:
    return value


def _time(value: Any) -> Any:
    if type(value) is dict and type(value.get("timestamp")) is float:
        return datetime.datetime.fromtimestamp(value["timestamp"], datetime.UTC)
    return argument(value)


def _content(value: Any) -> Any:
    if type(value) is dict and "base64" in value:
        return base64.b64decode(value["base64"])
    return argument(value)


_READERS: dict[Sent, Callable[[Any], Any]] = {
    Sent.JOB_NAME: job_name,
    Sent.SCHEMA: _as_it_is,  # the script's `Schemas` has it by its text
    Sent.PLAIN: argument,
    Sent.NAMES: argument,
    Sent.JSON: _as_it_is,
    Sent.TIME: _time,
    Sent.CONTENT: _content,
    Sent.ATTACHMENTS: _as_it_is,
}


# Operations that allow a script less than they allow the host's own code


def _agent(bridge: Bridge, ctx: Context, line: int | None, arguments: dict[str, Any]) -> Any:
    if (model := arguments.get("model")) is not None:
        offered = sorted(registry_of(ctx).model_names)
        if model not in offered:
            raise unknown("model", model, offered, "Leave `model` out to use the session's.")
    if type(arguments.get("max_turns")) is int:
        arguments["max_turns"] = min(arguments["max_turns"], turn_cap(ctx, arguments.get("profile")) or math.inf)
    return ctx.agent(**arguments)


def _artifact(bridge: Bridge, ctx: Context, line: int | None, arguments: dict[str, Any]) -> Any:
    if any(isinstance(text, str) and len(text) > MAX_NAME for text in (arguments["name"], arguments["media_type"])):
        raise UsageError(f"an artifact's name and media type can have {MAX_NAME:,} characters. The data comes second.")
    reference = ctx.artifact(**arguments)
    bridge.keep(ARTIFACT_BYTES + reference["size"])
    return reference


def _emit(bridge: Bridge, ctx: Context, line: int | None, arguments: dict[str, Any]) -> None:
    name, value = arguments["name"], arguments["value"]
    bridge.check_nesting(value)
    bridge.count_log(len(str(name)) + len(json.dumps(value, ensure_ascii=False)), line)
    ctx.emit(name, value)


_GUARDED: dict[str, Callable[[Bridge, Context, int | None, dict[str, Any]], Any]] = {
    "agent": _agent,
    "artifact": _artifact,
    "emit": _emit,
}
