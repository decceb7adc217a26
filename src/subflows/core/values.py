"""Python values as JSON and as text."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import json
import reprlib
import typing
from collections.abc import Callable, Iterator
from types import MethodType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pydantic


def as_text(value: Any) -> str:
    """A string as it is, anything else as compact JSON. Never fails, and never changes the value."""
    if isinstance(value, str):
        return value
    try:
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=_plain)
    except Exception:
        with contextlib.suppress(Exception):  # an int can be too long even for `repr`
            return reprlib.repr(value)
        return f"<{type(value).__name__}>"


def _plain(value: Any) -> Any:
    from pydantic_core import to_jsonable_python

    return repr(value) if isinstance(value, Iterator) else to_jsonable_python(value, fallback=repr)


def unbound(function: object) -> object:
    """What is left of a partial or a method without the values that are bound to it."""
    while isinstance(function, functools.partial | MethodType):
        function = function.func if isinstance(function, functools.partial) else function.__func__
    return function


def annotation_of(function: Callable[..., Any], name: str) -> Any:
    """The type of a parameter, or of `"return"`. `Any` if there is none, or if it can't be resolved."""
    while isinstance(function, functools.partial):
        function = function.func
    if inspect.isclass(function) and name == "return":
        return function
    function = inspect.unwrap(function if inspect.isroutine(function) else function.__call__)  # type: ignore[operator]
    try:
        annotation = getattr(function, "__annotations__", {}).get(name, Any)
        if isinstance(annotation, type):
            return annotation
        nearby = {}  # a class defined inside a function can be found only in the closure
        for variable, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                nearby[variable] = cell.cell_contents
        holder = type("Holder", (), {"__annotations__": {name: annotation}})
        return typing.get_type_hints(holder, function.__globals__, nearby, include_extras=True)[name]
    except Exception:
        return Any


def encode(value: Any, annotation: Any = Any, *, by_alias: bool = False) -> str:
    """JSON that `decode` turns back into the value. Raises `ValueError` if there is none."""
    for item in value if isinstance(value, tuple) else (value,):
        if isinstance(item, Iterator):  # pydantic would write it, and use it up
            raise ValueError(f"a {type(item).__name__} can be read only once; make it a list")
    return _adapter(annotation).dump_json(value, round_trip=True, by_alias=by_alias, warnings=False).decode()


def decode(text: str, annotation: Any = Any) -> Any:
    """Raises `ValueError` if the JSON does not fit the type."""
    return _adapter(annotation).validate_json(text, by_name=True)


def unpack(value: Any) -> Any:
    """One layer closer to JSON: a model as a dict that keeps its sets, a date as a string. Raises `ValueError`."""
    if dataclasses.is_dataclass(value) or hasattr(value, "__pydantic_serializer__"):
        unpacked = _adapter(Any).dump_python(value, by_alias=False, warnings=False)
        if type(unpacked) is not type(value):
            return unpacked
    return json.loads(encode(value))


def explain(error: ValueError) -> str:
    """One of pydantic's errors on one line."""
    import pydantic

    if not isinstance(error, pydantic.ValidationError):
        return str(error)
    problems = [(".".join(map(str, problem["loc"])), problem["msg"]) for problem in error.errors()[:5]]
    return "; ".join(f"{place}: {message}" if place else message for place, message in problems)


def _adapter(annotation: Any) -> pydantic.TypeAdapter[Any]:
    try:
        return _cached_adapter(annotation)
    except TypeError:  # unhashable
        return _cached_adapter.__wrapped__(annotation)


@functools.lru_cache(maxsize=256)
def _cached_adapter(annotation: Any) -> pydantic.TypeAdapter[Any]:
    import pydantic

    lossless = pydantic.ConfigDict(ser_json_inf_nan="constants")
    if annotation is bytes or bytes in typing.get_args(annotation):
        lossless.update({"ser_json_bytes": "base64", "val_json_bytes": "base64"})
    for config in (lossless, None):  # a model or dataclass takes no config but its own
        with contextlib.suppress(pydantic.PydanticUserError):
            return pydantic.TypeAdapter(annotation, config=config)
    return pydantic.TypeAdapter(Any, config=lossless)
