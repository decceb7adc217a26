"""The methods of a dataclass that read its fields.

The generated ones read whatever object they are given, and trust its `__class__`: a class with a field `_secret`
could compare itself with `ctx`, and be handed the value. These go through the guards.
"""

from __future__ import annotations

import dataclasses
import operator
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

from .attributes import is_guarded, read
from .ownership import vars_of

_ORDER = ("__lt__", "__le__", "__gt__", "__ge__")


def add_methods(cls: Any, flags: Mapping[str, bool]) -> None:
    fields, own = dataclasses.fields(cls), set(vars_of(cls))
    eq, unsafe_hash = flags.get("eq", True), flags.get("unsafe_hash", False)
    has_hash = "__hash__" in own and not (cls.__hash__ is None and "__eq__" in own)
    if flags.get("order") and not eq:
        raise ValueError("eq must be true if order is true")
    if clashes := own & {*(_ORDER if flags.get("order") else ()), *(["__hash__"] if unsafe_hash and has_hash else ())}:
        raise TypeError(f"Cannot overwrite attribute {min(clashes)} in class {cls.__name__}")

    if flags.get("repr", True) and "__repr__" not in own:
        cls.__repr__ = _repr([field.name for field in fields if field.repr])
    compared = _values([field.name for field in fields if field.compare])
    for name in (*(["__eq__"] if eq else ()), *(_ORDER if flags.get("order") else ())):
        if name not in own:
            setattr(cls, name, _comparison(getattr(operator, name), compared))
    if unsafe_hash or (eq and not has_hash):
        hashed = _values([field.name for field in fields if (field.compare if field.hash is None else field.hash)])
        cls.__hash__ = (lambda self: hash(hashed(self))) if unsafe_hash or flags.get("frozen") else None


def _values(names: list[str]) -> Callable[[object], tuple[object, ...]]:
    if len(names) > 1 and not any(map(is_guarded, names)):
        return operator.attrgetter(*names)
    return lambda value: tuple([read(value, name) for name in names])


def _comparison(compare: Callable[[Any, Any], Any], values: Callable[[object], object]) -> Callable[[Any, Any], Any]:
    return lambda self, other: compare(values(self), values(other)) if type(other) is type(self) else NotImplemented


def _repr(names: list[str]) -> Callable[[object], str]:
    def show(self: object) -> str:
        return f"{type(self).__qualname__}({', '.join(f'{name}={read(self, name)!r}' for name in names)})"

    return reprlib.recursive_repr()(show)
