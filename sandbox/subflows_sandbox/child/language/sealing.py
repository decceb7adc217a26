"""Ties the methods of the classes that a script is handed to their own instances.

A method is a plain function that takes anything for `self`, and it runs outside the guards. A script could call it on
another of our objects, or inherit it into a class that forwards attributes to any object, as a generic alias does.
"""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeGuard, TypeVar

from .ownership import label_of

T = TypeVar("T")

# By id, since a metaclass decides how its classes hash and compare. Sealed classes are never freed.
_families: dict[int, set[int]] = {}


def sealed(cls: type[T]) -> type[T]:
    """Its methods and properties then work only on instances of it, and of subclasses that are sealed too."""
    family = _families[id(cls)] = set()
    for base in cls.__mro__:
        if id(base) in _families:
            _families[id(base)].add(id(cls))
    for name, member in list(vars(cls).items()):
        if type(member) is FunctionType:
            setattr(cls, name, _checked(member, cls, family))
        elif type(member) is property and member.fget is not None:
            setattr(cls, name, property(_checked(member.fget, cls, family)))
    return cls


def is_genuine(value: object, cls: type[T]) -> TypeGuard[T]:
    """`isinstance` for a sealed class, which neither a script's subclass nor a false `__class__` passes."""
    return id(type(value)) in _families[id(cls)]


def _checked(method: Callable[..., Any], cls: type, family: set[int]) -> Callable[..., Any]:
    def call(self: object, /, *args: Any, **kwargs: Any) -> Any:
        if id(type(self)) not in family:
            raise TypeError(
                f"{method.__qualname__} works only on a real {cls.__name__}; got a {label_of(self)}. "
                "Keep one in an attribute instead of inheriting from it."
            )
        return method(self, *args, **kwargs)

    call.__name__, call.__qualname__ = method.__name__, method.__qualname__
    return call
