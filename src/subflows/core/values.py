"""Python values as JSON and as text."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import decimal
import functools
import inspect
import json
import math
import operator
import typing
from collections.abc import Callable, Collection, Iterable, Iterator
from types import MethodType
from typing import TYPE_CHECKING, Any, NoReturn

from subflows.core.errors import error_text

if TYPE_CHECKING:
    import pydantic

MOST_ITEMS = 100_000
"""That are read from a collection of an unknown kind, which may make them up as it goes."""
_SCALARS = frozenset({str, int, float, bool, type(None)})
_MISSING = ("NAType", "NaTType")
"""pandas' missing values. They are known by name, so that nothing has to be imported."""


def _refuse(value: object) -> NoReturn:
    if isinstance(value, Iterator):
        raise ValueError(f"a {type(value).__name__} can be read only once; make it a list")
    raise ValueError(f"it has a {type(value).__name__}, which is neither text nor data")


def as_json(value: Any, unknown: Callable[[Any], Any] = _refuse) -> str:
    """Compact JSON. `unknown` gives what stands for an iterator, or for an object that is neither text nor data.

    An object's `repr` is never taken for its data: it may be cut short, and it may hold a key. Raises `ValueError`.
    """
    try:
        try:
            return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=_refuse)
        except (TypeError, ValueError):
            return json.dumps(_plain(value, unknown), ensure_ascii=False, separators=(",", ":"))
    except RecursionError:
        raise ValueError("it contains itself or is nested too deeply") from None
    except TypeError as error:
        raise ValueError(str(error)) from None


def as_data(value: Any) -> str:
    """A string as it is, anything else as compact JSON. Raises `ValueError` if it is no data."""
    return value if isinstance(value, str) else as_json(value)


def as_text(value: Any) -> str:
    """The same, only to be shown. It never fails: what is no data appears as its type, such as `<Client>`."""
    try:
        return value if isinstance(value, str) else as_json(value, _type_of)
    except Exception:
        return _type_of(value)


def _type_of(value: object) -> str:
    return f"<{type(value).__name__}>"


def _plain(value: Any, unknown: Callable[[Any], Any]) -> Any:
    from pydantic_core import to_jsonable_python

    def convert(part: Any) -> Any:
        return _plain(_contents(part, unknown), unknown)

    return to_jsonable_python(_screened(value, unknown), fallback=convert)


def _screened(value: Any, on_iterator: Callable[[Any], Any]) -> Any:
    """Without what pydantic gets wrong: it uses an iterator up, and takes a missing time for a real one."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if isinstance(value, list | tuple):
        items = [_screened(item, on_iterator) for item in value]
        return value if all(map(operator.is_, items, value)) else items
    if isinstance(value, dict):
        members = {_present(key): _screened(item, on_iterator) for key, item in value.items()}
        is_same = all(map(operator.is_, members.values(), value.values())) and all(map(operator.is_, members, value))
        return value if is_same else members
    if isinstance(value, Iterator):
        return _screened(on_iterator(value), on_iterator)
    if dataclasses.is_dataclass(kind) and not hasattr(kind, "__pydantic_serializer__"):
        fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(kind)}
        members = _screened(fields, on_iterator)
        return value if members is fields else members
    if isinstance(value, set | frozenset) and any(map(_is_missing, value)):
        return set(map(_present, value))
    if hasattr(kind, "model_copy") and (gaps := [name for name, field in vars(value).items() if _is_missing(field)]):
        return value.model_copy(update=dict.fromkeys(gaps))
    return _present(value)


def _is_missing(value: Any) -> bool:
    return type(value).__name__ in _MISSING


def _present(value: Any) -> Any:
    return None if _is_missing(value) else value


def _contents(value: Any, unknown: Callable[[Any], Any]) -> Any:
    """The data in an object that pydantic doesn't know."""
    kind: Any = type(value)
    if isinstance(value, BaseException):
        return error_text(value)
    if hasattr(kind, "keys") and hasattr(kind, "__getitem__"):  # such as a database's row, or pandas' table
        if kind.__module__.startswith("pandas") and getattr(value, "ndim", None) == 1:
            value = value.astype(object).where(value.notna(), None)  # JSON has no NaN
        keys = list(value.keys())
        if len(set(keys)) < len(keys) and hasattr(kind, "items"):
            return list(value.items())
        if kind.__module__.startswith("pandas"):  # a look-up is slow, and misses a label that has a gap
            return dict(value.items())
        return {key: value[key] for key in keys}
    if kind.__module__.startswith("numpy") and hasattr(kind, "tolist"):
        return _from_numpy(value)
    for method in ("tolist", "to_dicts", "to_pylist", "as_py"):
        if hasattr(kind, method):
            return getattr(value, method)()
    if isinstance(value, Collection) and len(value) <= MOST_ITEMS:
        return list(value)
    if kind.__name__ in _MISSING:
        return None
    has_text = kind.__str__ not in (object.__str__, kind.__repr__) and not isinstance(value, Iterable)
    return str(value) if has_text else unknown(value)


def _from_numpy(value: Any) -> Any:
    if value.dtype.kind == "f":  # a long double has no Python type
        value = value.astype(float)
    elif value.dtype.kind in "mM" and value.dtype.name.endswith("[ns]"):  # or it would become a bare count
        value = value.astype(f"{value.dtype.kind}8[us]")
    return value.tolist()


def plain(value: Any) -> Any:
    """A table's cell in Python's own types, with `None` for whatever stands for a missing value."""
    kind: Any = type(value)
    if isinstance(value, float):
        return None if math.isnan(value) else float(value)
    if kind in _SCALARS:
        return value
    if kind is list or kind is tuple:
        return kind(map(plain, value))
    if kind is dict:
        return {name: plain(member) for name, member in value.items()}
    if kind.__name__ in _MISSING or (kind is decimal.Decimal and value.is_nan()):
        return None
    if kind.__module__.startswith("numpy") and hasattr(kind, "tolist"):
        if value.ndim == 0 and value.dtype.names:
            return {name: plain(value[name]) for name in value.dtype.names}
        return plain(_from_numpy(value))
    if isinstance(value, datetime.datetime) and hasattr(kind, "to_pydatetime"):
        return value.to_pydatetime(warn=False)  # type: ignore[attr-defined]
    if isinstance(value, datetime.timedelta) and hasattr(kind, "to_pytimedelta"):
        return value.to_pytimedelta()  # type: ignore[attr-defined]
    if kind.__name__ in ("Period", "Interval") and kind.__module__.startswith("pandas"):
        return str(value)
    return value


def _scalar(value: Any) -> Any:
    """NumPy's numbers mean the same as Python's. An array or a table would come back as something else."""
    kind = type(value)
    if kind.__module__.startswith("numpy") and getattr(value, "ndim", None) == 0:
        return _from_numpy(value)
    if _is_missing(value):
        return None
    if kind.__module__.startswith("pyarrow") and hasattr(kind, "as_py"):
        return value.as_py()
    if hasattr(kind, "tolist"):
        raise ValueError(f"a {kind.__name__} would come back as a list; convert it with .tolist()")
    raise ValueError(f"JSON can't hold a {kind.__name__}")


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
    try:
        value = _screened(value, _refuse)
    except RecursionError:
        raise ValueError("it contains itself or is nested too deeply") from None
    adapter = _adapter(annotation)
    return adapter.dump_json(value, round_trip=True, by_alias=by_alias, warnings=False, fallback=_scalar).decode()


def decode(text: str, annotation: Any = Any) -> Any:
    """Raises `ValueError` if the JSON does not fit the type. NaN is a missing value where the type takes no NaN."""
    adapter = _adapter(annotation)
    try:
        return adapter.validate_json(text, by_name=True)
    except ValueError:
        if "NaN" in text:
            with contextlib.suppress(ValueError):
                return adapter.validate_json(json.dumps(plain(json.loads(text))), by_name=True)
        raise


def from_shown(value: Any, annotation: Any) -> Any:
    """As `decode`, for what `as_json` wrote. That has bytes as text, and not in base64."""
    return _adapter(annotation, base64=False).validate_json(json.dumps(value), by_name=True)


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


def _adapter(annotation: Any, base64: bool = True) -> pydantic.TypeAdapter[Any]:
    try:
        return _cached_adapter(annotation, base64)
    except TypeError:  # unhashable
        return _cached_adapter.__wrapped__(annotation, base64)


@functools.lru_cache(maxsize=256)
def _cached_adapter(annotation: Any, base64: bool) -> pydantic.TypeAdapter[Any]:
    import pydantic

    lossless = pydantic.ConfigDict(ser_json_inf_nan="constants")
    if base64 and (annotation is bytes or bytes in typing.get_args(annotation)):
        lossless.update({"ser_json_bytes": "base64", "val_json_bytes": "base64"})
    for config in (lossless, None):  # a model or dataclass takes no config but its own
        with contextlib.suppress(pydantic.PydanticUserError):
            return pydantic.TypeAdapter(annotation, config=config)
    return pydantic.TypeAdapter(Any, config=lossless)
