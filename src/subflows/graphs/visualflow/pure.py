"""The nodes that only compute: a small function for each type. None of them changes what it is given."""

from __future__ import annotations

import json
import operator
import re
import string
from collections.abc import Callable
from typing import Any, NamedTuple

from subflows.graphs.visualflow.values import (
    MISSING,
    Pins,
    as_object,
    at_path,
    compact,
    fresh,
    listed,
    parsed,
    parsed_if_text,
    text_of,
    unescaped,
    with_path,
)


class Given(NamedTuple):
    pins: Pins
    """In the node's order."""
    data: dict[str, Any]
    """The node's settings."""
    variables: Pins


_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq, "!=": operator.ne, "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge,
}  # fmt: skip
_TYPES: dict[str, tuple[type | tuple[type, ...], Any]] = {
    "boolean": (bool, False), "number": ((int, float), 0), "string": (str, ""), "array": (list, []),
    "object": (dict, {}), "tools": (list, []),
}  # fmt: skip
_FILTERS: dict[str, Callable[[Any, str], Any]] = {
    "json": lambda value, _: json.dumps(value, ensure_ascii=False, sort_keys=True),
    "join": lambda value, separator: (separator or ", ").join(map(text_of, listed(value))),
    "trim": lambda value, _: text_of(value).strip(),
    "lower": lambda value, _: text_of(value).lower(),
    "upper": lambda value, _: text_of(value).upper(),
}
_LONGEST_PADDING = 10_000


def _at(whole: Any, path: Any, default: Any = None) -> Any:
    value = at_path(whole, path)
    return default if value is MISSING else value


def _result(function: Callable[[Pins], Any]) -> Callable[[Given], Pins]:
    return lambda given: {"result": function(given.pins)}


def _arithmetic(operation: Callable[[float, float], float]) -> Callable[[Given], Pins]:
    return _result(lambda pins: operation(float(pins.get("a", 0)), float(pins.get("b", 0))))


def _literal(given: Given) -> Pins:
    return {"value": fresh(given.data.get("literalValue"))}


def _declared(given: Given, type: str | None = None) -> Pins:
    declared = given.data.get("literalValue")
    if not isinstance(declared, dict):
        declared = {"name": declared}
    kind, empty = _TYPES.get(type or declared.get("type") or "", (object, None))
    for value in (at_path(given.variables, declared.get("name")), declared.get("default", MISSING)):
        if value is not MISSING and isinstance(value, kind) and (kind in (bool, object) or not isinstance(value, bool)):
            return {"name": declared.get("name"), "value": fresh(value)}
    return {"name": declared.get("name"), "value": fresh(empty)}


def context_of(variables: Pins) -> Pins:
    context = as_object(variables.get("context"))
    return {"context": context, "task": context.get("task") or "", "messages": listed(context.get("messages"))}


def _concat(given: Given) -> Pins:
    separator = (given.data.get("concatConfig") or {}).get("separator", " ")
    return {"result": unescaped(separator).join(map(text_of, given.pins.values()))}


def _break_object(given: Given) -> Pins:
    whole = parsed_if_text(given.pins.get("object"))
    paths = (given.data.get("breakConfig") or {}).get("selectedPaths") or ()
    return {path: _at(whole, path) for path in paths}


def _get(given: Given) -> Pins:
    value = _at(given.pins.get("object"), given.pins.get("key"))
    return {"value": given.pins.get("default") if value is None else value}


def _parse_json(pins: Pins) -> Any:
    text = pins.get("text")
    value = parsed(text) if isinstance(text, str) else text
    if value is MISSING or text is None:
        raise ValueError(f"there is no JSON in {text!r:.80}")
    return value if isinstance(value, dict | list) else {"value": value}


def _stringify(pins: Pins) -> str:
    value, mode = parsed_if_text(pins.get("value")), text_of(pins.get("mode")).strip().lower()
    if mode == "minified":
        return compact(value)
    indent = None if mode == "none" else 2
    return json.dumps(value, ensure_ascii=False, indent=indent)


def _compare(pins: Pins) -> bool:
    sign = text_of(pins.get("op")).strip() or "=="
    if sign not in _COMPARISONS:
        raise ValueError(f"{sign!r} is not one of {', '.join(_COMPARISONS)}")
    try:
        return bool(_COMPARISONS[sign](pins.get("a"), pins.get("b")))
    except TypeError:
        return False


def _set(pins: Pins) -> Pins:
    target = pins.get("object", {})
    if not isinstance(target, dict):
        raise ValueError(f"it needs an object; got {target!r:.80}")
    return with_path(target, text_of(pins.get("key")), pins.get("value"))


def _fill_template(given: Given) -> Pins:
    def filled(found: re.Match[str]) -> str:
        path, *filters = (each.strip() for each in found[1].split("|"))
        value = _at(given.pins.get("vars"), path, _at(given.variables, path))
        for each in filters:
            name, _, argument = each.removesuffix(")").partition("(")
            if name in _FILTERS:
                value = _FILTERS[name](value, unescaped(argument.strip().strip("\"'")))
        if isinstance(value, dict | list):
            return json.dumps(value, ensure_ascii=False)
        return text_of(value)

    return {"result": re.sub(r"\{\{([^{}]*)\}\}", filled, text_of(given.pins.get("template")))}


class _Formatter(string.Formatter):
    """`str.format` without attributes, which would lead from a value into the host."""

    def get_field(self, field_name: str, args: Any, kwargs: Any) -> tuple[Any, str]:
        if (value := at_path(kwargs, field_name)) is MISSING:
            raise ValueError(f"the template's {{{field_name:.80}}} has no value")
        return value, field_name

    def format_field(self, value: Any, format_spec: str) -> Any:
        if any(len(digits) > 5 or int(digits) > _LONGEST_PADDING for digits in re.findall(r"\d+", format_spec)):
            raise ValueError("the template pads a value too widely")
        return super().format_field(value, format_spec)


def _format(pins: Pins) -> str:
    return _Formatter().vformat(text_of(pins.get("template")), (), as_object(pins.get("values")))


def _split(pins: Pins) -> list[str]:
    text, delimiter = text_of(pins.get("text")), unescaped(pins.get("delimiter", ","))
    return [part.strip() for part in text.split(delimiter or None) if part.strip()]


def _replace(pins: Pins) -> str:
    text, pattern, replacement = (text_of(pins.get(name)) for name in ("text", "pattern", "replacement"))
    count = 1 if pins.get("mode") == "first" else -1
    return text.replace(pattern, replacement, count) if pattern else text


def _contains(pins: Pins) -> bool:
    pattern = text_of(pins.get("pattern"))
    return bool(pattern) and pattern in text_of(pins.get("text"))


def _array(pins: Pins) -> list[Any]:
    array = pins.get("array")
    return array if isinstance(array, list) else []


def element(pins: Pins, index: Any) -> Pins:
    try:
        return {"result": _array(pins)[int(float(index))], "found": True}
    except (IndexError, TypeError, ValueError):
        return {"result": pins.get("default"), "found": False}


def _array_map(pins: Pins) -> list[Any]:
    key = pins.get("key")
    return [item.get(key) if isinstance(item, dict) else item for item in listed(pins.get("items"))]


def _make_context(given: Given) -> Pins:
    pins, extra = given.pins, given.pins.get("context_extra")
    own = {"task": text_of(pins.get("task")), "messages": listed(pins.get("messages"))}
    return {"context": as_object(extra) | own}


def _make_meta(given: Given) -> Pins:
    known = {name: value for name, value in given.pins.items() if value is not None}
    return {"meta": {"schema": "abstractcode.agent.v1.meta", "version": 1} | known}


def _tool_lines(results: Any) -> str:
    lines = []
    for each in (each for each in listed(results) if isinstance(each, dict)):
        outcome, said = ("ok", each.get("output")) if each.get("success") else ("failed", each.get("error"))
        lines.append(f"- {each.get('name')} ({outcome}): {text_of(said)[:1000]}")
    return "\n".join(lines)


def _trace_report(pins: Pins) -> str:
    steps = _at(pins.get("scratchpad"), "steps")
    return f"# What the agent did\n\n{_tool_lines(steps) or 'It called no tool.'}"


PURE: dict[str, Callable[[Given], Any]] = {
    **dict.fromkeys((f"literal_{kind}" for kind in ("string", "number", "boolean", "json", "array")), _literal),
    "json_schema": _literal,
    "tools_allowlist": lambda given: {"tools": listed(given.data.get("literalValue"))},
    "var_decl": _declared,
    "bool_var": lambda given: _declared(given, "boolean"),
    "get_var": lambda given: {"value": _at(given.variables, given.pins.get("name"), given.pins.get("default"))},
    "get_context": lambda given: context_of(given.variables),
    "make_context": _make_context,
    "make_meta": _make_meta,
    # Text
    "concat": _concat,
    "join": _result(lambda pins: unescaped(pins.get("delimiter", ",")).join(map(text_of, listed(pins.get("items"))))),
    "split": _result(_split),
    "trim": _result(lambda pins: str(pins.get("text", "")).strip()),
    "lowercase": _result(lambda pins: str(pins.get("text", "")).lower()),
    "length": _result(lambda pins: len(str(pins.get("text", "")))),
    "contains": _result(_contains),
    "replace": _result(_replace),
    "format": _result(_format),
    "string_template": _fill_template,
    "agent_trace_report": _result(_trace_report),
    "format_tool_results": _result(lambda pins: _tool_lines(pins.get("tool_results"))),
    # JSON and objects
    "parse_json": lambda given: _parse_json(given.pins),
    "stringify_json": _result(_stringify),
    "break_object": _break_object,
    "get": _get,
    "set": _result(_set),
    "merge": _result(lambda pins: {**(pins.get("a") or {}), **(pins.get("b") or {})}),
    "make_object": _result(dict),
    "coalesce": _result(lambda pins: next((value for value in pins.values() if value is not None), None)),
    # Lists
    "make_array": _result(lambda pins: [value for value in pins.values() if value is not None]),
    "array_append": _result(lambda pins: [*listed(pins.get("array")), pins.get("item")]),
    "array_length": _result(lambda pins: len(_array(pins))),
    "array_map": _result(_array_map),
    "has_tools": _result(lambda pins: bool(_array(pins))),
    "get_element": lambda given: element(given.pins, given.pins.get("index", 0)),
    # Numbers and truth
    "add": _arithmetic(operator.add),
    "subtract": _arithmetic(operator.sub),
    "multiply": _arithmetic(operator.mul),
    "compare": _result(_compare),
    "not": _result(lambda pins: not pins.get("value")),
    "and": _result(lambda pins: bool(pins.get("a") and pins.get("b"))),
    "or": _result(lambda pins: bool(pins.get("a") or pins.get("b"))),
}
