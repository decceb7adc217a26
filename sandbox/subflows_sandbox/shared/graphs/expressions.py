"""CEL."""

from __future__ import annotations

import base64
import functools
import math
import operator
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

import celpy
from celpy import celtypes
from celpy.adapter import json_to_cel
from celpy.celparser import CELParseError
from celpy.evaluation import CELEvalError, base_functions

from subflows_sandbox.shared.graphs.scopes import BadCode, lookup, truthy

_MACROS = {"all", "exists", "exists_one", "filter", "map"}


def _plain(value: Any) -> Any:
    """A CEL value as JSON."""
    if isinstance(value, CELEvalError):
        raise value
    if value is None or isinstance(value, celtypes.NullType):
        return None
    if isinstance(value, celtypes.BoolType | bool):
        return bool(value)
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        if not math.isfinite(value):
            raise ValueError(f"{float(value)} is not a JSON number")
        return float(value)
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {str(_plain(key)): _plain(item) for key, item in value.items()}
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    return isinstance(a, bool) == isinstance(b, bool) and bool(a == b)


def _ordering(name: str, compare: Callable[[Any, Any], bool]) -> Callable[[Any, Any], Any]:
    def ordering(a: Any, b: Any) -> Any:
        if all(isinstance(each, int | float) and not isinstance(each, celtypes.BoolType) for each in (a, b)):
            return celtypes.BoolType(compare(_plain(a), _plain(b)))
        return base_functions[name](a, b)

    return ordering


def _add(a: Any, b: Any) -> Any:
    """The library gives back a plain `str`, on which its own string functions fail."""
    total = base_functions["_+_"](a, b)
    return celtypes.StringType(total) if type(total) is str else total


def _on_json(function: Callable[..., Any]) -> Callable[..., Any]:
    def adapted(*arguments: Any) -> Any:
        try:
            return json_to_cel(function(*map(_plain, arguments)))
        except CELEvalError as error:  # as a value, so that `false && ...` can still absorb it
            return error

    return adapted


# The library refuses to compare values of different types. The CEL specification allows it, and JSON needs it:
# a model writes 1 or 1.0 as it pleases.
_ORDERINGS = {"_<_": operator.lt, "_<=_": operator.le, "_>_": operator.gt, "_>=_": operator.ge}
_FUNCTIONS: dict[str, Any] = {
    **{name: _ordering(name, compare) for name, compare in _ORDERINGS.items()},
    "_+_": _add,
    "_==_": _on_json(_same),
    "_!=_": _on_json(lambda a, b: not _same(a, b)),
    "truthy": _on_json(truthy),
    "trim": _on_json(str.strip),
    "lowerAscii": _on_json(str.lower),
    "upperAscii": _on_json(str.upper),
    "split": _on_json(str.split),
    "join": _on_json(lambda items, separator="": separator.join(items)),
}
_CALLABLE = {*base_functions, *_FUNCTIONS, *_MACROS, "has", "dyn", "lookup"}
_TYPES = {"bool", "bytes", "double", "int", "list", "map", "null_type", "string", "type", "uint"}


@functools.cache
def _environment() -> celpy.Environment:
    limit = sys.getrecursionlimit()
    environment = celpy.Environment()
    sys.setrecursionlimit(limit)  # the library sets it, and it is the host's to choose
    return environment


class Expression:
    def __init__(self, source: str) -> None:
        try:
            self._tree = _environment().compile(source)
        except CELParseError as error:
            hint = "It is CEL, with no {{ }}." if "{{" in source else "It is CEL: write &&, || and !, and quote text."
            place = f" at column {error.column}" if error.column else ""
            raise BadCode(f"bad expression {source[:100]!r}{place}. {hint}") from None
        names, bound = set(), set()
        for part in self._tree.iter_subtrees():
            if part.data == "ident":
                names.add(str(part.children[0]))
            elif part.data in ("ident_arg", "member_dot_arg"):
                called = str(part.children[part.data == "member_dot_arg"])
                if called not in _CALLABLE:
                    raise BadCode(f"bad expression: there is no function {called[:100]!r}.")
                if called in _MACROS and len(part.children) > 2:
                    variable: Any = part.children[2]
                    bound |= {str(each.children[0]) for each in variable.children[0].find_data("ident")}
                names |= {called} & {"lookup"}
        self.names = sorted(names)
        self.optional = sorted(names & (bound | _TYPES))
        """The names that may be the expression's own, and not the state's."""

    def evaluate(self, state: Mapping[str, Any], local: Mapping[str, Any]) -> Any:
        values = {"state": state, **state, **local}
        functions = {**_FUNCTIONS, "lookup": _on_json(functools.partial(lookup, state))}
        try:
            given = {name: json_to_cel(values[name]) for name in self.names if name in values}
            return _plain(_environment().program(self._tree, functions).evaluate(given))
        except MemoryError:
            raise
        except Exception as error:
            absent = [name for name in self.names if name not in {*values, *self.optional, "lookup"}]
            if absent:
                raise BadCode(f"{absent[0]!r} has no value here. lookup({absent[0]!r}) gives null then.") from None
            # The library's message goes on to list every value in scope.
            why = str(error.args[0] if error.args else type(error).__name__).partition(" (in activation")[0]
            why = re.sub(r"<class '(?:[\w.]+\.)?(\w+?)(?:Type)?'>", r"\1", why)
            raise BadCode(f"the expression failed: {why[:300]}") from None
