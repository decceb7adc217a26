"""Safe versions of the helpers in `operator`, `functools` and `typing` that touch attributes."""

from __future__ import annotations

import functools
import typing
from collections.abc import Callable
from typing import Any

from .attributes import exact, read
from .ownership import is_own, writable

_LABELS = ("__name__", "__qualname__", "__doc__")


def attrgetter(first: str, /, *others: str) -> Callable[[object], Any]:
    paths = [exact(path).split(".") for path in (first, *others)]

    def get(value: object) -> Any:
        found = tuple(functools.reduce(read, path, value) for path in paths)
        return found if others else found[0]

    return get


def methodcaller(name: str, /, *args: object, **kwargs: object) -> Callable[[object], Any]:
    name = exact(name)
    return lambda value: read(value, name)(*args, **kwargs)


def update_wrapper(wrapper: Any, wrapped: object) -> Any:
    writable(wrapper)
    for name in _LABELS:
        if hasattr(wrapped, name):
            setattr(wrapper, name, getattr(wrapped, name))
    if is_own(wrapped):
        vars(wrapper).update(read(wrapped, "__dict__"))
    wrapper.__wrapped__ = wrapped
    return wrapper


def wraps(wrapped: object) -> Callable[[Any], Any]:
    return lambda wrapper: update_wrapper(wrapper, wrapped)


def singledispatch(function: Callable[..., Any]) -> Callable[..., Any]:
    """The original evaluates annotations that are text. This one always tells it the class."""
    dispatcher = functools.singledispatch(function)

    def register(kind: Any, implementation: Any = None) -> Any:
        if implementation is not None:
            return dispatcher.register(kind, implementation)
        if isinstance(kind, type) or typing.get_origin(kind):
            return lambda implementation: dispatcher.register(kind, implementation)
        annotation = next(iter(read(kind, "__annotations__").values()), "")
        if isinstance(annotation, str):
            raise TypeError("name the class to dispatch on, as in `@function.register(int)`")
        return dispatcher.register(annotation, kind)

    def call(*args: Any, **kwargs: Any) -> Any:
        return dispatcher(*args, **kwargs)

    call.__name__ = getattr(function, "__name__", "function")
    vars(call).update(register=register, dispatch=dispatcher.dispatch)
    return call


def _on_own(decorator: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: decorator(writable(value))


def _unmarked(value: object) -> object:
    """Stands for decorators that only leave a mark for type checkers."""
    return value


REPLACEMENTS: dict[str, dict[str, object]] = {
    "operator": {"attrgetter": attrgetter, "methodcaller": methodcaller},
    "functools": {
        "singledispatch": singledispatch,
        "total_ordering": _on_own(functools.total_ordering),
        "update_wrapper": update_wrapper,
        "wraps": wraps,
    },
    "typing": {
        "runtime_checkable": _on_own(typing.runtime_checkable),
        **dict.fromkeys(("final", "no_type_check", "overload", "override"), _unmarked),
    },
}
