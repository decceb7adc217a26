"""A child that checks a script's schemas, reads answers against them, and invents answers from them."""

from __future__ import annotations

import json
import unicodedata  # noqa: F401  `re` imports it for a pattern with \N{...}
from collections.abc import Callable
from functools import cache

from subflows_sandbox.child.walls import Walls
from subflows_sandbox.shared.channel import Channel, frame
from subflows_sandbox.shared.schemas.answers import OutputError, Schema, read_answer
from subflows_sandbox.shared.schemas.invent import CannotInvent, invent
from subflows_sandbox.shared.schemas.json_schemas import BadSchema, Checker
from subflows_sandbox.shared.schemas.shapes import Shape
from subflows_sandbox.shared.schemas.strict_json import dumps

# This imports all that a later one will.
Checker('{"$ref": "#/$defs/a", "$defs": {"a": {"pattern": "a", "format": "email"}}}').validate('"a@example.com"')


@cache
def _compiled(text: str) -> Schema[object]:
    return Schema(json.loads(text), Checker(text).validate, Shape(json.loads(text)))


_OPERATIONS: dict[str, Callable[..., str]] = {
    "check": lambda schema: "",
    "read": lambda schema, reply: read_answer(reply, schema).json,
    "invent": lambda schema: dumps(invent(schema.json_schema)),
}


def serve(channel: Channel, walls: Walls) -> None:
    walls.lock()
    replies: list[bytes] = []
    while True:
        operation, text, *arguments = channel.receive()
        try:
            replies.append(frame(["ok", _OPERATIONS[operation](_compiled(text), *arguments)]))
        except (BadSchema, OutputError, CannotInvent) as error:
            replies.append(frame(["refused", str(error)]))
        if not channel.has_more:
            channel.write(b"".join(replies))
            replies.clear()
