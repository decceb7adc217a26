"""Collecting all that is wrong with a graph, so that it can be put right in one go."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from subflows.core.errors import GraphError
from subflows.graphs import definition

M = TypeVar("M", bound=BaseModel)

_SHOWN = 50
_PARTS: dict[str, type[BaseModel]] = {"retry": definition.Retry, "cases": definition.Case}


class Problems:
    def __init__(self, origin: str) -> None:
        self.origin = origin
        self.found: list[str] = []

    def add(self, place: str, field: str, message: str) -> None:
        where = ", ".join(filter(None, (place, field)))
        self.found.append(": ".join(filter(None, (self.origin, where, message))))

    def unknown(
        self, place: str, field: str, what: str, value: object, choices: Collection[str], fix: str = ""
    ) -> None:
        text, hint = str(value)[:200], fix
        if choices and len(self.found) < _SHOWN:  # a search for each of thousands would take minutes
            if near := difflib.get_close_matches(text.lower(), choices, 1):
                hint = f"Did you mean {near[0]!r}?"
            elif len(choices) <= 20:
                hint = f"Choose from {', '.join(map(repr, choices))}. {fix}"
        self.add(place, field, f"unknown {what} {text!r}. {hint}".rstrip())

    def read(self, model: type[M], given: Any, place: str) -> M | None:
        """The model, if it can be had by leaving out what is wrong, so that the rest is checked as well."""
        if not isinstance(given, dict):
            self.add(place, "", f"expected keys and values; got {str(given)[:50]!r}.")
            return None
        try:
            return model.model_validate(given)
        except ValidationError as error:
            for each in error.errors():
                self._explain(model, each, place)
                given = _without(given, each["loc"])
        try:
            return model.model_validate(given)
        except ValidationError:
            return None

    def _explain(self, model: type[BaseModel], error: Mapping[str, Any], place: str) -> None:
        field = ""
        owner: Any = model
        steps = list(error["loc"])
        while steps:
            step = steps.pop(0)
            if isinstance(step, int):
                field += f"[{step}]"
            elif "[" not in step or not (steps or error["type"] != "extra_forbidden"):  # not a member of a union
                field += f".{step}"
                if steps and step == "node" and steps[0] in definition.NODE_TYPES:
                    owner = definition.NODE_TYPES[steps.pop(0)]
                elif steps and step == "config" and step in owner.model_fields:
                    owner = owner.model_fields[step].annotation or owner
                elif steps:
                    owner = _PARTS.get(step, owner)
        field = field.lstrip(".")
        if error["type"] == "extra_forbidden":
            keys = [each.alias or name for name, each in owner.model_fields.items()]
            config = getattr(owner.model_fields.get("config"), "annotation", None)
            if error["loc"][-1] in getattr(config, "model_fields", ()):
                self.add(place, field, "this key belongs under `config`.")
            else:
                self.unknown(place, field, "key", error["loc"][-1], keys)
        elif error["type"] == "missing":
            self.add(place, field, "this key is required.")
        else:
            message = error["msg"].removeprefix("Value error, ").replace("Input should", "it should")
            got = "" if isinstance(error["input"], dict) else f"; got {repr(error['input'])[:50]}"
            self.add(place, field, f"{message}{got}.")

    def check(self) -> None:
        found = list(dict.fromkeys(self.found))
        if len(found) == 1:
            raise GraphError(found[0], found)
        if found:
            more = [f"and {len(found) - _SHOWN:,} more"] if len(found) > _SHOWN else []
            raise GraphError("\n  ".join([f"the graph has {len(found):,} problems:", *found[:_SHOWN], *more]), found)


def _without(given: Any, steps: tuple[Any, ...]) -> Any:
    if not steps or not isinstance(given, dict) or steps[0] not in given:
        return given
    if len(steps) > 1 and steps[0] == "config":
        return {**given, "config": _without(given["config"], steps[1:])}
    return {key: value for key, value in given.items() if key != steps[0]}
