"""`dataclasses`, which pastes field names into source that it runs, and reads fields without asking the guards."""

from __future__ import annotations

import collections
import dataclasses
import inspect
import keyword
import sys
import typing
import unicodedata
from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from .attributes import is_dunder, is_plain, read
from .copies import deepcopy
from .data_methods import add_methods
from .ownership import SCRIPT, is_class, mro_of, vars_of, writable

_FIELDS = "__dataclass_fields__"

# Field tables made here, by id. One that a script wrote itself could hold any text as a name.
_genuine: dict[int, object] = {}

# `dataclasses` looks in a class's module to learn what an annotation written as text refers to.
sys.modules[SCRIPT] = ModuleType(SCRIPT)
vars(sys.modules[SCRIPT]).update(
    typing=typing,
    dataclasses=dataclasses,
    ClassVar=typing.ClassVar,
    InitVar=dataclasses.InitVar,
    KW_ONLY=dataclasses.KW_ONLY,
)


def _get_field(cls: type, name: Any, *rest: object) -> object:
    if not _is_field_name(name) or not is_plain(cls, name):
        raise TypeError(f"{name!r} can't be the name of a field")
    field = vars(dataclasses)["_get_field"](cls, name, *rest)
    if type(field) is not dataclasses.Field:
        raise TypeError(f"field {name!r} must be made by dataclasses.field()")
    return field


def _checking_dataclass() -> Callable[..., Any]:
    """`dataclasses.dataclass`, with each field checked as it is taken in.

    A check beforehand would not do: defaults and annotations can run the script's code halfway through, and change
    the class. The signature, wanted only for a docstring, is left out because `inspect` evaluates text to find it.
    """
    scope = dict(vars(dataclasses), _get_field=_get_field)
    scope["inspect"] = SimpleNamespace(**vars(inspect) | {"signature": lambda *args, **kwargs: ""})
    for name in ("_process_class", "dataclass"):
        original = scope[name]
        scope[name] = FunctionType(original.__code__, scope, name, original.__defaults__)
        scope[name].__kwdefaults__ = original.__kwdefaults__
    return typing.cast("Callable[..., Any]", scope["dataclass"])


_dataclass = _checking_dataclass()


def dataclass(cls: Any = None, /, **options: object) -> Any:
    if cls is None:
        return lambda cls: dataclass(cls, **options)
    if not is_class(writable(cls)) or _has_custom_metaclass(cls):
        raise TypeError("a dataclass must be a class without a metaclass of its own")
    for namespace in map(vars_of, mro_of(cls)):
        forged = _FIELDS in namespace and id(namespace[_FIELDS]) not in _genuine
        if forged or any(type(name) is not str for name in namespace):
            raise TypeError(f"{_FIELDS} can't be written by hand")
    flags = {name: bool(value) for name, value in options.items()}
    made = _dataclass(cls, **flags | dict.fromkeys(("repr", "eq", "order", "unsafe_hash"), False))
    fields = vars_of(made)[_FIELDS]
    _genuine[id(fields)] = fields
    add_methods(made, flags)
    return made


def _has_custom_metaclass(cls: type) -> bool:
    """It could show one set of fields to the checks here and another to `dataclasses`."""
    meta = type(cls)
    return not any(meta is known for known in (type, type(Iterable), type(typing.Protocol)))


def _is_field_name(name: object) -> bool:
    if type(name) is not str or not name.isidentifier():
        return False
    return not keyword.iskeyword(name) and not is_dunder(name) and unicodedata.is_normalized("NFKC", name)


def make_dataclass(
    name: str, fields: Iterable[Any], *, bases: tuple[type, ...] = (), namespace: Any = None, **options: object
) -> Any:
    specs = [(spec, Any) if isinstance(spec, str) else tuple(spec) for spec in fields]
    body = {spec[0]: spec[2] for spec in specs if len(spec) > 2}
    body |= {"__module__": SCRIPT, "__annotations__": {spec[0]: spec[1] for spec in specs}}
    return dataclass(type(name, bases, {**(namespace or {}), **body}), **options)


def _is_instance(value: object) -> bool:
    return hasattr(type(value), _FIELDS)


def _items(value: Any) -> list[tuple[str, Any]]:
    if not _is_instance(value):
        raise TypeError("expected an instance of a dataclass")
    names = [str.__str__(field.name) for field in dataclasses.fields(value)]
    return [(name, read(value, name)) for name in names]


def _unpacked(value: Any, build: Callable[[list[tuple[str, Any]]], Any]) -> Any:
    if _is_instance(value):
        return build([(name, _unpacked(item, build)) for name, item in _items(value)])
    kind: Any = type(value)
    if isinstance(value, list | tuple):
        items = [_unpacked(item, build) for item in value]
        return kind(*items) if hasattr(value, "_fields") else kind(items)
    if isinstance(value, dict):
        pairs = {_unpacked(key, build): _unpacked(item, build) for key, item in value.items()}
        return kind(value.default_factory, pairs) if isinstance(value, collections.defaultdict) else kind(pairs)
    return deepcopy(value)


def asdict(obj: object, *, dict_factory: Callable[[Any], Any] = dict) -> Any:
    return dict_factory([(name, _unpacked(item, dict_factory)) for name, item in _items(obj)])


def astuple(obj: object, *, tuple_factory: Callable[[Any], Any] = tuple) -> Any:
    def build(pairs: list[tuple[str, Any]]) -> Any:
        return tuple_factory([item for _, item in pairs])

    return build([(name, _unpacked(item, build)) for name, item in _items(obj)])


def replace(obj: Any, /, **changes: object) -> Any:
    fixed = {field.name for field in dataclasses.fields(obj) if not field.init}
    if refused := fixed & changes.keys():
        raise ValueError(f"field {min(refused)} is declared with init=False, it cannot be specified with replace()")
    return type(obj)(**{name: item for name, item in _items(obj) if name not in fixed} | changes)


REPLACEMENTS = {function.__name__: function for function in (dataclass, make_dataclass, asdict, astuple, replace)}
