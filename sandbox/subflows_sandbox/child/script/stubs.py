"""The methods of a script's `ctx` that are made from the table of operations."""

from __future__ import annotations

import binascii
import sys
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from subflows_sandbox.child.script.link import plain
from subflows_sandbox.child.script.schemas import schema_text
from subflows_sandbox.shared.operations import OPERATIONS, Operation, Sent

T = TypeVar("T")


def with_stubs(cls: type[T]) -> type[T]:
    """Add a method for each operation. It passes what it has written to the class's `_start` or `_call`."""
    for name, operation in OPERATIONS.items():
        stub = _stub(name, operation)
        stub.__qualname__ = f"{cls.__name__}.{name}"
        setattr(cls, name, stub)
    return cls


def _stub(name: str, operation: Operation) -> Any:
    """It is compiled, as a dataclass's methods are, so that Python itself binds a call and explains a wrong one."""
    parameters = [*operation.required, *(f"{each}=None" for each in operation.optional)]
    if operation.keyword_only:
        parameters += ["*", *(f"{each}=None" for each in operation.keyword_only)]
    writers, arguments = {}, []
    for each, sent in operation.parameters.items():
        writers[f"write_{each}"] = _WRITERS[sent]
        arguments.append(each if _WRITERS[sent] is _as_it_is else f"write_{each}({each})")
    if operation.options:
        parameters.append("**options")
        writers["write_options"] = _options_writer(operation)
        arguments.append("options and write_options(options)")
    send = "_start" if operation.starts_job else "_call"
    source = f"def {name}(self, {', '.join(parameters)}): return self.{send}({name!r}, {', '.join(arguments)})"
    namespace: dict[str, Any] = {"__name__": __name__, **writers}
    exec(source, namespace)
    return namespace[name]


def _options_writer(operation: Operation) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """An unknown option is sent too, for the host to refuse."""
    writers = {option: _WRITERS[sent] for option, sent in operation.options.items()}
    return lambda options: {option: writers.get(option, plain)(value) for option, value in options.items()}


def _as_it_is(value: Any) -> Any:
    return value


def _names(given: Any) -> Any:
    if given and isinstance(given, Iterable) and not isinstance(given, str):
        given = list(given)
    return plain(given)


def _time(given: Any) -> Any:
    datetime = sys.modules.get("datetime")  # only a script that has imported it can have one
    if datetime is not None and isinstance(given, datetime.datetime):
        return {"timestamp": given.timestamp()}
    return plain(given)


def _content(given: Any) -> Any:
    if isinstance(given, bytes | bytearray | memoryview):
        return {"base64": binascii.b2a_base64(given, newline=False).decode()}
    return plain(given)


def _attachments(given: Any) -> Any:
    """Send an artifact's reference as it is, and anything else as its repr, for the host to refuse."""
    if given is None:
        return None
    if isinstance(given, Iterable) and not isinstance(given, str | bytes | bytearray | memoryview | dict):
        return list(map(_attachment, given))
    return _attachment(given)


def _attachment(given: Any) -> Any:
    return given if isinstance(given, dict) else repr(given)[:200]


_WRITERS: dict[Sent, Callable[[Any], Any]] = {
    Sent.JOB_NAME: _as_it_is,  # `_start` keeps it for the handle, and writes it
    Sent.PLAIN: plain,
    Sent.NAMES: _names,
    Sent.JSON: _as_it_is,
    Sent.SCHEMA: schema_text,
    Sent.TIME: _time,
    Sent.CONTENT: _content,
    Sent.ATTACHMENTS: _attachments,
}
