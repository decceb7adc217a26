"""Reading what a child sends. It may be running anything, so nothing about a message is taken on trust."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

Signature = Sequence[type | tuple[type, ...]]
"""The type of each argument of a message. `object` admits any JSON."""


class BadMessage(Exception):
    """A message that breaks the protocol. A child that runs only our code never sends one."""


class TooDeep(BadMessage):
    pass


class Lines:
    """Cuts a stream into lines, and never holds much more than one.

    Args:
        limit: The most bytes in a line.
        long_kinds: A higher limit for each kind of message that may be longer.
    """

    def __init__(self, limit: int, long_kinds: Mapping[str, int] | None = None) -> None:
        self._limit = limit
        self._limits_by_start = {f'["{kind}",'.encode(): size for kind, size in (long_kinds or {}).items()}
        self._partial = bytearray()

    def feed(self, chunk: bytes) -> list[bytes]:
        *lines, rest = chunk.split(b"\n")
        if lines and self._partial:
            lines[0] = bytes(self._partial) + lines[0]
            self._partial.clear()
        self._partial += rest
        for line in lines:
            if len(line) > self._limit:
                self._check_long(line)
        if len(self._partial) > self._limit:
            self._check_long(self._partial)
        return lines

    def _check_long(self, line: bytes | bytearray) -> None:
        limit = self._limit
        for start, higher_limit in self._limits_by_start.items():
            if line.startswith(start):
                limit = max(limit, higher_limit)
        if len(line) > limit:
            raise BadMessage(f"a message is longer than {limit:,} bytes")


def parse(line: bytes, max_nesting: int | None) -> tuple[str, list[Any]]:
    """A message's kind and arguments."""
    try:
        text = line.decode()
    except UnicodeDecodeError:
        raise BadMessage("a message is not UTF-8") from None
    # The message is one level itself, and a call's options take up to three more.
    message = load(text, None if max_nesting is None else max_nesting + 4)
    if type(message) is not list or not message or type(message[0]) is not str:
        raise BadMessage("a message does not start with its kind")
    return message[0], message[1:]


def load(text: str, max_nesting: int | None) -> Any:
    """JSON that can be written out again: finite numbers, whole characters and bounded depth."""
    try:
        value, end = _decode(text)
        if end != len(text):
            raise ValueError("more follows the value")
        if "\\ud" in text or "\\uD" in text:  # half of a surrogate pair can't be encoded
            json.dumps(value, ensure_ascii=False).encode()
    except RecursionError:
        raise TooDeep("a value is nested too deeply") from None
    except ValueError as error:
        raise BadMessage(f"not JSON ({str(error)[:100]})") from None
    if max_nesting is not None and text.count("[") + text.count("{") > max_nesting:
        check_nesting(value, max_nesting)
    return value


def check_nesting(value: Any, max_nesting: int) -> None:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(max_nesting):
        members = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for children in members for child in children if isinstance(child, (dict, list))]
        if not level:
            return
    raise TooDeep("a value is nested too deeply")


def check(kind: str, arguments: list[Any], signature: Signature) -> None:
    if len(arguments) != len(signature):
        raise BadMessage(f"{kind!r} takes {len(signature)} arguments")
    for index, wanted in enumerate(signature):
        if wanted is object or (found := type(arguments[index])) is wanted:
            continue
        if not isinstance(wanted, tuple) or found not in wanted:
            raise BadMessage(f"{kind!r} has an argument of the wrong type")


def _refuse(text: str) -> NoReturn:
    raise ValueError(f"{text} is not a JSON number")


def _finite(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        _refuse(text)
    return number


_decode = json.JSONDecoder(parse_float=_finite, parse_constant=_refuse).raw_decode
