"""Reading a structured answer out of a reply. It lives in the sandbox package, since children need it too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from subflows_sandbox.shared.schemas.answers import OutputError, Schema, decode_strings, read_answer
from subflows_sandbox.shared.schemas.shapes import Shape
from subflows_sandbox.shared.schemas.strict_json import Answer, Invalid, parse

__all__ = ["OutputError", "read_answer", "recover_arguments"]


def recover_arguments(text: str, parameters: dict[str, Any], fits: Callable[[str], bool]) -> str | None:
    """The one reading of a tool's arguments that `fits`, as JSON. It is found as an answer's is."""
    shape = Shape(parameters)

    def validate(candidate: str) -> Answer[Any]:
        value, compact = parse(candidate)
        if not isinstance(value, dict) or decode_strings(value, shape) != value or not fits(compact):
            raise Invalid("arguments: they don't fit")
        return Answer(value, compact)

    try:
        return read_answer(text, Schema(parameters, validate, shape)).json
    except OutputError:
        return None
