"""Plain typed functions as tools."""

from __future__ import annotations

import functools
import inspect
import re
import typing
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from subflows.core.errors import UsageError
from subflows.core.values import annotation_of, explain
from subflows.models.protocol import EMIT_RESULT

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


@dataclass(frozen=True, slots=True)
class ToolContext:
    """A tool gets one by having a parameter of this type. The model never sees that parameter."""

    run: str
    """The run's id."""
    job: str
    """The calling job's path."""
    owner: str | None
    deps: Any = field(repr=False)


class BadArguments(Exception):
    """The model's mistake, in words for the model."""


class Tool:
    def __init__(self, function: Callable[..., Any]) -> None:
        import docstring_parser
        import pydantic

        if not callable(function):
            raise UsageError(f"a session's tools are functions; got {function!r}.")
        described = function
        while isinstance(described, functools.partial) and not hasattr(described, "__name__"):
            described = described.func
        self.function = function
        self.name: str = getattr(described, "__name__", type(described).__name__)
        if not _NAME.fullmatch(self.name) or self.name == EMIT_RESULT:
            raise UsageError(
                f"{self.name!r} can't name a tool. Use a function whose name has at most 64 ASCII letters, digits "
                f"and underscores, and is not {EMIT_RESULT!r}."
            )
        doc = docstring_parser.parse(inspect.getdoc(described) or "")
        notes = {parameter.arg_name: parameter.description for parameter in doc.params}

        # What a partial has bound is the host's business: the model neither sees nor overrides it.
        bound = function.keywords if isinstance(function, functools.partial) else {}
        self.parameters = [
            parameter
            for parameter in inspect.signature(function).parameters.values()
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) and parameter.name not in bound
        ]
        fields: dict[str, Any] = {}
        for parameter in self.parameters:
            annotation = annotation_of(function, parameter.name)
            if annotation is Any and isinstance(parameter.annotation, str) and "Any" not in parameter.annotation:
                raise UsageError(
                    f"tool {self.name!r}: can't resolve the type {parameter.annotation!r} of {parameter.name!r}. "
                    "Define or import it at the top of the tool's module."
                )
            if annotation is ToolContext or ToolContext in typing.get_args(annotation):
                continue
            # Fields are aliased because pydantic reserves names that are fine for a parameter.
            described_as = pydantic.Field(alias=parameter.name)
            if notes.get(parameter.name):
                described_as = pydantic.Field(alias=parameter.name, description=notes[parameter.name])
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[f"p_{parameter.name}"] = (typing.Annotated[annotation, described_as], default)
        try:
            self.model = pydantic.create_model(self.name, __config__=pydantic.ConfigDict(extra="forbid"), **fields)
            schema = self.model.model_json_schema()
        except pydantic.PydanticUserError as error:
            raise UsageError(
                f"tool {self.name!r} has a parameter that a model can't write as JSON. Use types that pydantic knows, "
                f"and take other objects from a ToolContext's deps. ({error.message.split('. ')[0]})"
            ) from None
        for titled in (schema, *schema["properties"].values()):
            titled.pop("title", None)
        self.definition = {
            "type": "function",
            "function": {"name": self.name, "description": (doc.description or "").strip(), "parameters": schema},
        }

    def bind(self, arguments: str, context: ToolContext) -> tuple[list[Any], dict[str, Any]]:
        """The function's arguments, from the JSON that a model wrote."""
        try:
            parsed = self.model.model_validate_json("{}" if arguments.strip() in ("", "null") else arguments)
        except ValueError as error:
            raise BadArguments(f"invalid arguments for {self.name}: {explain(error)}") from None
        args, kwargs = [], {}
        for parameter in self.parameters:
            value = getattr(parsed, f"p_{parameter.name}", context)
            if parameter.kind is parameter.POSITIONAL_ONLY:
                args.append(value)
            else:
                kwargs[parameter.name] = value
        return args, kwargs
