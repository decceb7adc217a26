"""JSON that has one meaning and can be stored: no NaN, no conflicting keys, no lone surrogates, bounded depth."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any, Generic, NoReturn, TypeVar

T = TypeVar("T")

MAX_DEPTH = 100
MAX_PROBLEMS = 5
TOO_DEEP = f"output: nested more than {MAX_DEPTH} levels deep"


@dataclass(slots=True)
class Answer(Generic[T]):
    """A valid answer."""

    value: T
    json: str
    """What was validated, as compact JSON. Not a dump of `value`, which aliases and validators can make invalid."""


class Invalid(Exception):
    """An answer was refused. The message is short and starts with a path, such as `output.items[2].id: `."""


class NotJson(Invalid):
    """An answer was refused for its syntax."""


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) != len(pairs):
        for key, value in pairs:
            if value is not members[key] and canonical(value) != canonical(members[key]):
                raise Invalid(f"output: the key {show(key)} appears twice, with different values")
    return members


def _constant(name: str) -> NoReturn:
    raise Invalid(f"output: {name} is not a JSON number")


def _unwritable(value: object) -> NoReturn:
    raise TypeError(f"{clip(repr(value))} is not JSON")


def _compact_writer() -> Callable[[Any], str]:
    # `JSONEncoder.encode` builds a new C encoder on each call, which costs more than writing a small answer.
    make = getattr(json.encoder, "c_make_encoder", None)
    if make is None:
        return json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_unwritable).encode
    chunks = make(None, _unwritable, json.encoder.encode_basestring, None, ":", ",", False, False, False)
    return lambda value: "".join(chunks(value, 0))


dumps = _compact_writer()
_decode = json.JSONDecoder(object_pairs_hook=_object, parse_constant=_constant).raw_decode


def parse(text: str) -> tuple[Any, str]:
    """The value in `text` and its compact form. Raises `Invalid`."""
    text = text.strip(" \t\r\n")
    try:
        value, end = _decode(text)
        if end != len(text):
            raise json.JSONDecodeError("Extra data", text, end)
        compact = dumps(value)
        if not compact.isascii():
            compact.encode()
    except json.JSONDecodeError as error:
        near = text[max(error.pos - 20, 0) : error.pos + 20]
        raise NotJson(f"output: not valid JSON ({error.msg.removesuffix(' at')}) near {near!r}") from None
    except RecursionError:
        raise Invalid(TOO_DEEP) from None
    except UnicodeEncodeError:
        raise Invalid("output: a string holds half of a surrogate pair") from None
    except ValueError:
        raise Invalid("output: a number is too large") from None
    if len(compact) > 2 * MAX_DEPTH and compact.count("[") + compact.count("{") > MAX_DEPTH:
        _check_depth(value)
    return value, compact


def _check_depth(value: Any) -> None:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_DEPTH):
        members = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for children in members for child in children if isinstance(child, (dict, list))]
        if not level:
            return
    raise Invalid(TOO_DEEP)


def canonical(value: Any) -> str:
    """A text that two values share exactly when JSON calls them equal: `1` is `1.0` and is not `true`."""
    if isinstance(value, dict):
        return "{" + ",".join([f"{key!r}:{canonical(value[key])}" for key in sorted(value)]) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(canonical, value)) + "]"
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


def clip(text: str, limit: int = 60) -> str:
    return text if len(text) <= limit else f"{text[: limit * 2 // 3]}...{text[-(limit // 3) :]}"


def show(value: Any, limit: int = 60) -> str:
    """A JSON value, short enough for a message."""
    return clip(json.dumps(value, ensure_ascii=False), limit).encode(errors="replace").decode()


def format_path(steps: Iterable[str | int], root: str = "output") -> str:
    parts = [f".{step}" if re.fullmatch(r"(?!\d)[\w$]+", str(step)) else f"[{show(step)}]" for step in steps]
    return clip(root + "".join(parts), 150)


def invalid(problems: Iterable[tuple[Iterable[str | int], str]]) -> Invalid:
    """The error for the first few `(path, message)` pairs. Several at once save repair turns."""
    lines = [f"{format_path(path)}: {clip(message, 300)}" for path, message in islice(problems, MAX_PROBLEMS + 1)]
    if len(lines) > MAX_PROBLEMS:
        lines[-1] = "and more"
    return Invalid("; ".join(dict.fromkeys(lines)))
