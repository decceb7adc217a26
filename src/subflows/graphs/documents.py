"""YAML, JSON and TOML as plain JSON that means what it looks like."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from subflows.core.errors import GraphError
from subflows.core.files import read_text
from subflows.core.limits import Limits

SUFFIXES = (".yaml", ".yml", ".json", ".toml")
MAX_NESTING = 100
MAX_ALIASED = 5_000_000
"""Characters that YAML aliases may stand for, in all."""

_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_NUMBER = re.compile(r"[-+]?\d{1,100}(\.\d+)?([eE][-+]?\d{1,2})?", re.ASCII)
_NUMERIC_KEYS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_NO_KEY = object()


def read(path: Path, encoding: str | None = None) -> Any:
    return parse(read_text(path, encoding), path.suffix.lower(), str(path))


def parse(text: str, suffix: str, origin: str) -> Any:
    import tomllib

    try:
        if suffix == ".json":
            return json.loads(text, object_pairs_hook=_unique)
        return tomllib.loads(text) if suffix == ".toml" else _yaml(text)
    except RecursionError:
        raise GraphError(f"{origin}: it is nested too deeply.") from None
    except ValueError as error:
        raise GraphError(f"{origin}: not valid {suffix[1:].upper()}: {error}") from None


def check_length(definition: Any, limits: Limits) -> None:
    """Refuse a model's graph that is longer than a script may be."""
    cap = limits.max_script_source
    if cap is not None and len(json.dumps(definition, ensure_ascii=False)) > cap:
        raise GraphError(f"the graph is longer than {cap:,} characters (max_script_source). Pass data as its input.")


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"duplicate key {key!r}. Remove one, or the first would be lost.")
        found[key] = value
    return found


@dataclass
class _Open:
    """A list or mapping that is being read."""

    value: Any
    anchor: str | None
    size_before: int
    key: Any = _NO_KEY


def _yaml(text: str) -> Any:
    """Built from the parser's events, since its loader follows YAML 1.1 and takes repeated keys and any alias."""
    import yaml

    stack = [_Open([], None, 0)]
    anchors: dict[str, tuple[Any, int]] = {}
    size = aliased = line = 0
    try:
        for event in yaml.parse(text, getattr(yaml, "CBaseLoader", yaml.BaseLoader)):
            if event.start_mark:
                line = event.start_mark.line + 1
            top, anchor = stack[-1], getattr(event, "anchor", None)
            is_key = isinstance(top.value, dict) and top.key is _NO_KEY
            if (tag := getattr(event, "tag", None)) and tag != "tag:yaml.org,2002:str":
                raise ValueError(f"{tag} is read as a tag. Put a value that starts with ! in quotes.")
            if isinstance(event, yaml.CollectionStartEvent):
                if is_key:
                    raise ValueError("a key must be text. Put a value that starts with {{ in quotes.")
                if len(stack) > MAX_NESTING:
                    raise ValueError(f"it is nested more than {MAX_NESTING} levels deep.")
                empty: Any = {} if isinstance(event, yaml.MappingStartEvent) else []
                stack.append(_Open(empty, anchor, size))
                size += 8
                continue
            if isinstance(event, yaml.CollectionEndEvent):
                stack.pop()
                value, anchor, weight = _merged(top.value), top.anchor, size - top.size_before
            elif isinstance(event, yaml.AliasEvent):
                if anchor not in anchors:
                    raise ValueError(f"the alias *{anchor} has no finished anchor. If it is text, put it in quotes.")
                (value, weight), anchor = anchors[anchor], None
                size, aliased = size + weight, aliased + weight
                if aliased > MAX_ALIASED:
                    raise ValueError(f"its aliases stand for more than {MAX_ALIASED:,} characters. Use fewer.")
            elif isinstance(event, yaml.ScalarEvent):
                value = event.value if is_key or event.style or tag else _scalar(event.value, top.key)
                weight = len(event.value) + 8
                size += weight
            else:
                continue
            if anchor is not None:
                anchors[anchor] = (value, weight)
            _place(stack[-1], value)
    except yaml.MarkedYAMLError as error:
        at = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise ValueError(f"{at}{error.problem}. Indent with spaces, and quote text that holds : or {{.") from None
    except yaml.YAMLError as error:
        raise ValueError(str(error).partition("\n")[0]) from None
    except ValueError as error:
        raise ValueError(f"line {line}: {error}") from None
    documents = [document for document in stack[0].value if document is not None]
    if len(documents) > 1:
        raise ValueError("it holds several documents. Keep one graph in a file.")
    return documents[0] if documents else None


def _scalar(text: str, key: Any) -> Any:
    """A number only if it would be written back the same, so 1.10 and 007 stay text. `no` and `on` are text too."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if number := _NUMBER.fullmatch(text):
        value = float(text) if number.lastindex else int(text)
        return value if str(value) == text or key in _NUMERIC_KEYS else text
    return text


def _place(into: _Open, value: Any) -> None:
    if isinstance(into.value, list):
        into.value.append(value)
    elif into.key is not _NO_KEY:
        into.value[into.key], into.key = value, _NO_KEY
    elif not isinstance(value, str):
        raise ValueError("a key must be text.")
    elif value in into.value:
        raise ValueError(f"duplicate key {value!r}. Remove one, or the first would be lost.")
    else:
        into.key = value


def _merged(value: Any) -> Any:
    if not isinstance(value, dict) or "<<" not in value:
        return value
    bases = value.pop("<<")
    if not isinstance(bases, list):
        bases = [bases]
    for base in bases:
        if not isinstance(base, dict):
            raise ValueError("<< takes an alias of keys and values.")
        value = base | value
    return value
