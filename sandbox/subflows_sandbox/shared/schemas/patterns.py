"""Guesses strings that match a regular expression. The caller checks them: lookarounds and the like are ignored."""

from __future__ import annotations

import importlib
import re
import string
from collections.abc import Iterator
from typing import Any

_ALPHABET = string.ascii_lowercase + "1234567890" + string.ascii_uppercase + string.punctuation + " \t\n"
_CATEGORIES = {"DIGIT": r"\d", "NOT_DIGIT": r"\D", "SPACE": r"\s", "NOT_SPACE": r"\S", "WORD": r"\w", "NOT_WORD": r"\W"}
_MAX_LENGTH = 100_000


def strings_matching(pattern: str, variant: int, min_length: int) -> Iterator[str]:
    """Guesses of several lengths. Each `variant` picks other characters and alternatives."""
    try:
        # The parser of `re` is private, but has kept this form for decades; without it there are just no guesses.
        tree = importlib.import_module("re._parser").parse(pattern)
    except (ImportError, re.error):
        return
    for repeats in dict.fromkeys([3, 1, 0, min_length, *range(2, min(min_length, 100))]):
        for choice in (variant, variant + 1):
            text = _Writer(repeats, choice).write(tree)
            yield f"{text}{variant + 1}" if variant and not pattern.endswith("$") else text
            yield text
            yield text.ljust(min_length, "x")


class _Writer:
    def __init__(self, repeats: int, variant: int) -> None:
        self._repeats = repeats
        self._variant = variant
        self._groups: dict[int, str] = {}

    def write(self, tree: Any) -> str:
        return "".join([self._node(str(operator), argument) for operator, argument in tree])

    def _node(self, operator: str, argument: Any) -> str:
        match operator:
            case "LITERAL":
                return chr(argument)
            case "ANY":
                return self._one_of([("CATEGORY", "CATEGORY_WORD")])
            case "NOT_LITERAL":
                return self._one_of([("NEGATE", None), ("LITERAL", argument)])
            case "IN":
                return self._one_of([(str(kind), value) for kind, value in argument])
            case "BRANCH":
                return self.write(argument[1][self._variant % len(argument[1])])
            case "SUBPATTERN":
                self._groups[argument[0]] = text = self.write(argument[-1])
                return text
            case "ATOMIC_GROUP":
                return self.write(argument)
            case "GROUPREF":
                return self._groups.get(argument, "")
            case "MAX_REPEAT" | "MIN_REPEAT" | "POSSESSIVE_REPEAT":
                least, most, body = argument
                text = self.write(body)
                times: int = min(max(least, self._repeats), most, _MAX_LENGTH // max(len(text), 1))
                return text * times
        return ""

    def _one_of(self, members: list[tuple[str, Any]]) -> str:
        negated = members[0][0] == "NEGATE"
        named = "".join(chr(v if kind == "LITERAL" else v[0]) for kind, v in members if kind in ("LITERAL", "RANGE"))
        fitting = [c for c in dict.fromkeys(_ALPHABET + named) if negated != any(_has(*m, c) for m in members)]
        return fitting[self._variant % len(fitting)] if fitting else ""


def _has(kind: str, value: Any, character: str) -> bool:
    if kind == "CATEGORY":
        return re.match(_CATEGORIES[str(value).removeprefix("CATEGORY_")], character) is not None
    if kind == "RANGE":
        return bool(value[0] <= ord(character) <= value[1])
    return kind == "LITERAL" and value == ord(character)
