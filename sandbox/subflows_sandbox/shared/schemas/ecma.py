"""JSON Schema's patterns are ECMA-262. This respells the few parts that Python's `re` writes differently."""

from __future__ import annotations

import re
from typing import Any

_PART = re.compile(r"\\k<(\w+)>|\\u\{([0-9A-Fa-f]{1,6})\}|\\c([A-Za-z])|\\.|\(\?<(?=\w)|\[\^\]|.", re.DOTALL)
_VALUES = ("const", "enum", "default", "examples")
_BY_NAME = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")


def python_pattern(pattern: str) -> str:
    """A pattern that Python takes is kept as it is."""
    try:
        re.compile(pattern)
    except re.error:
        return _PART.sub(_respelled, pattern)
    return pattern


def _respelled(part: re.Match[str]) -> str:
    group, code, control = part.groups()
    if group:
        return f"(?P={group})"
    if code:
        return f"\\U{int(code, 16):08x}"
    if control:
        return f"\\x{ord(control) % 32:02x}"
    return {"(?<": "(?P<", "[^]": r"[\s\S]"}.get(part[0], part[0])


def with_python_patterns(schema: Any) -> Any:
    if isinstance(schema, list):
        return [with_python_patterns(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    respelled = {}
    for key, value in schema.items():
        if key == "pattern" and isinstance(value, str):
            value = python_pattern(value)
        elif key in _BY_NAME and isinstance(value, dict):
            rename = python_pattern if key == "patternProperties" else str
            value = {rename(name): with_python_patterns(part) for name, part in value.items()}
        elif key not in _VALUES:
            value = with_python_patterns(value)
        respelled[key] = value
    return respelled
