"""`copy` and `deepcopy` without the pickle protocol.

Through `__reduce__`, the originals set any attribute on any object, and their memo collects private state. These copy
containers and the script's own objects by their structure. Everything else is read-only to a script, and is shared.
"""

from __future__ import annotations

import collections
import enum
from collections.abc import Callable
from types import MemberDescriptorType
from typing import Any

from .ownership import claims_script, inherited, is_own_function, mro_of, vars_of

_WRAPPERS = (collections.ChainMap, collections.UserDict, collections.UserList)
_MAPPINGS = (collections.OrderedDict, collections.defaultdict, dict)
_STORAGE = (*_MAPPINGS, list, set, collections.deque, bytearray, tuple, frozenset, BaseException)
_CONTAINERS = frozenset(map(id, (*_STORAGE, *_WRAPPERS, collections.Counter)))
_SHARED = (type, enum.Enum, str, bytes, int, float, complex)


def copy(x: Any) -> Any:
    if hook := _hook(x, "__copy__"):
        return hook(x)
    if any(type(x) is kind for kind in _WRAPPERS):
        return x.copy()
    made = _rebuild(x, lambda part: part, {})
    if made is not x and issubclass(type(x), _WRAPPERS[1:]):
        made.data = x.data.copy()
    return made


def deepcopy(x: Any, memo: dict[int, Any] | None = None) -> Any:
    seen = {} if memo is None else memo
    if id(x) in seen:
        return seen[id(x)]
    hook = _hook(x, "__deepcopy__")
    made = hook(x, seen) if hook else _rebuild(x, lambda part: deepcopy(part, seen), seen)
    if made is not x:
        seen[id(x)] = made
        seen.setdefault(id(seen), []).append(x)  # so that its id is not used again
    return made


def _hook(value: object, name: str) -> Any:
    hook = getattr(type(value), name, None)
    return hook if is_own_function(hook) else None


def _rebuild(value: Any, part: Callable[[Any], Any], seen: dict[int, Any]) -> Any:
    cls = type(value)
    if (id(cls) not in _CONTAINERS and inherited(cls) is None) or issubclass(cls, _SHARED):
        return value
    storage: Any = next((kind for kind in _STORAGE if issubclass(cls, kind)), object)
    if storage is tuple or storage is frozenset:
        items = [part(item) for item in value]
        if id(value) in seen:  # it contains itself, by way of something mutable
            return seen[id(value)]
        made = storage.__new__(cls, items)
    else:
        try:
            made = storage.__new__(cls)
        except TypeError:  # built on an immutable class, such as `date`
            return value
    seen[id(value)] = made
    _copy_attributes(value, made, part)
    if storage is collections.defaultdict:
        storage.__init__(made, value.default_factory)
    if storage in _MAPPINGS:
        for key, item in storage.items(value):
            storage.__setitem__(made, part(key), part(item))
    elif storage is collections.deque:
        storage.__init__(made, map(part, value), value.maxlen)
    elif storage in (list, set, bytearray):
        storage.__init__(made, [part(item) for item in value])
    elif storage is BaseException:
        storage.__init__(made, *part(value.args))
    return made


def _copy_attributes(value: object, made: object, part: Callable[[Any], Any]) -> None:
    if hasattr(value, "__dict__"):
        vars(made).update({name: part(item) for name, item in vars(value).items()})
    for base in filter(claims_script, mro_of(type(value))):
        for slot in vars_of(base).values():
            if type(slot) is MemberDescriptorType and slot.__objclass__ is base:
                try:
                    item = slot.__get__(value)
                except AttributeError:
                    continue
                slot.__set__(made, part(item))
