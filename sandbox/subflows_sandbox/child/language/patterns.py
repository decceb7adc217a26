"""Class patterns in `match`, which read attributes without any attribute showing in the source."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .attributes import exact, forbidden, is_plain
from .ownership import is_class, name_of

_MATCH_THEMSELVES = (bytearray, bytes, dict, float, frozenset, int, list, set, str, tuple)

_stand_ins: dict[object, type] = {}


class _StandIn(type):
    """Matches what a class matches, once the attributes that the pattern is about to read have been checked."""

    original: type
    reads: tuple[str, ...]

    def __instancecheck__(cls, subject: object) -> bool:
        if not isinstance(subject, cls.original):
            return False
        for name in cls.reads:
            if not is_plain(subject, name):
                raise forbidden(subject, name)
        return True


class ClassPattern:
    """The grammar allows only a dotted name for a pattern's class, so the check hangs on a property."""

    __slots__ = ("_find", "_keywords", "_positional")

    def __init__(self, find: Callable[[], Any], positional: int, keywords: tuple[str, ...]) -> None:
        self._find = find
        self._positional = positional
        self._keywords = keywords

    @property
    def cls(self) -> type:
        original = self._find()
        if not is_class(original):
            raise TypeError("called match pattern must be a class")
        declared = getattr(original, "__match_args__", None)
        names = None if declared is None else tuple(map(exact, declared))
        reads = (names or ())[: self._positional] + self._keywords
        key = (id(original), names, reads)
        if key not in _stand_ins:
            namespace: dict[str, object] = {"original": original, "reads": reads}
            if names is not None:
                namespace["__match_args__"] = names
            bases = (int,) if names is None and issubclass(original, _MATCH_THEMSELVES) else ()
            _stand_ins[key] = _StandIn(name_of(original), bases, namespace)
        return _stand_ins[key]
