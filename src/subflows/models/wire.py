"""A request as the body of an OpenAI chat completion, and the answer back from the shape it travelled in."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal

from subflows.models.protocol import EMIT_RESULT, JsonSchema, Message, Reply, Request

Mode = Literal["native", "tool", "instruction"]
"""How a structured answer is asked for: in JSON Schema mode, as a call to `emit_result`, or in words."""

_ENVELOPE_START = re.compile(r'\s*\{\s*"result"\s*:\s*')
_NOT_AT_THE_ROOT = ("$ref", "allOf", "anyOf", "oneOf", "not", "enum", "const")
_DEFINITIONS = ("$defs", "definitions")
_SCHEMAS_BY_NAME = {*_DEFINITIONS, "properties", "patternProperties", "dependentSchemas", "dependencies"}
_DATA = {"const", "default", "enum", "examples"}


def body(request: Request, mode: Mode, *, show_schema: bool = False) -> dict[str, Any]:
    """`messages`, `tools` and `response_format`. `show_schema` is for servers that enforce a schema unseen."""
    fields: dict[str, Any] = {}
    system = [request.system] if request.system else []
    tools = list(request.tools)
    schema = request.output_schema
    wrapped = _is_wrapped(request, mode)
    if schema is not None:
        if wrapped:
            schema = _wrap(schema)
        if mode == "native":
            # Strict mode refuses optional fields and open objects. The agent loop validates either way.
            described = {"name": "result", "schema": schema, "strict": False}
            fields["response_format"] = {"type": "json_schema", "json_schema": described}
        if mode == "tool":
            function = {"name": EMIT_RESULT, "description": "Give your final answer.", "parameters": schema}
            tools.append({"type": "function", "function": function})
            system.append(f"Give your final answer by calling {EMIT_RESULT}, once.")
        if mode == "instruction" or (mode == "native" and show_schema):
            shown = json.dumps(schema, ensure_ascii=False)
            system.append(f"Give your final answer as JSON alone, fitting this JSON Schema:\n{shown}")
    opening = [{"role": "system", "content": "\n\n".join(system)}] if system else []
    fields["messages"] = opening + [_with_object_arguments(message, wrapped) for message in request.messages]
    if tools:
        fields["tools"] = tools
    return fields


def unwrap(reply: Reply, request: Request, mode: Mode) -> Reply:
    """The reply with its answer in the shape of the request's own schema."""
    if not _is_wrapped(request, mode):
        return reply
    calls = [replace(c, arguments=_open(c.arguments)) if c.name == EMIT_RESULT else c for c in reply.tool_calls]
    return replace(reply, text=_open(reply.text), tool_calls=calls)


def is_closed(schema: JsonSchema) -> bool:
    """Whether a schema spells its values out: no recursion, no free-form object, nothing left untyped."""
    verdicts: dict[str, bool] = {}

    def closed(node: Any) -> bool:
        if not isinstance(node, dict):
            return node is False
        if isinstance(ref := node.get("$ref"), str):
            if ref not in verdicts:
                verdicts[ref] = False  # what a cycle finds
                verdicts[ref] = closed(_follow(schema, ref))
            return verdicts[ref]
        kind = node.get("type", [])
        kinds = [kind] if isinstance(kind, str) else kind
        if "object" in kinds and (not node.get("properties") or node.get("additionalProperties", False) is not False):
            return False
        if "array" in kinds and "items" not in node:
            return False
        parts = list(_parts(node))
        return bool(kinds or parts or "enum" in node or "const" in node) and all(map(closed, parts))

    return closed(schema)


def _parts(schema: Mapping[str, Any]) -> Iterator[Any]:
    yield from schema.get("properties", {}).values()
    for keyword in ("allOf", "anyOf", "oneOf", "prefixItems"):
        yield from schema.get(keyword, ())
    if "items" in schema:
        yield schema["items"]


def _follow(root: Any, ref: str) -> Any:
    start, *steps = ref.split("/")
    for step in steps:
        root = root.get(step) if isinstance(root, dict) else None
    return root if start == "#" else None


def _is_wrapped(request: Request, mode: Mode) -> bool:
    """Providers take only a plain object as a schema's root, so any other travels as `{"result": ...}`."""
    schema = request.output_schema
    if schema is None or mode == "instruction":
        return False
    return isinstance(schema, bool) or schema.get("type") != "object" or any(k in schema for k in _NOT_AT_THE_ROOT)


def _wrap(schema: JsonSchema) -> dict[str, Any]:
    envelope: dict[str, Any] = {"type": "object", "required": ["result"], "additionalProperties": False}
    if isinstance(schema, bool):
        return {**envelope, "properties": {"result": {} if schema else {"not": {}}}}

    # Providers follow references only into the root's definitions, so a root that refers to itself moves there.
    home = "result"
    while home in schema.get("$defs", {}):
        home += "_"
    refers_to_root = False

    def moved(node: Any) -> Any:
        nonlocal refers_to_root
        if isinstance(node, list):
            return [moved(item) for item in node]
        if not isinstance(node, dict) or (node is not schema and "$id" in node):  # an `$id` is a root of its own
            return node
        copy: dict[str, Any] = {}
        for key, value in node.items():
            if key == "$ref" and _points_into_root(value):
                refers_to_root = True
                copy[key] = f"#/$defs/{home}{value[1:]}"
            elif key in _SCHEMAS_BY_NAME and isinstance(value, dict):
                copy[key] = {name: moved(part) for name, part in value.items()}
            else:
                copy[key] = value if key in _DATA else moved(value)
        return copy

    result = moved(schema)
    envelope |= {key: result.pop(key) for key in (*_DEFINITIONS, "$schema", "$id") if key in result}
    if refers_to_root:
        envelope["$defs"] = {**envelope.get("$defs", {}), home: result}
        result = {"$ref": f"#/$defs/{home}"}
    return {**envelope, "properties": {"result": result}}


def _points_into_root(ref: object) -> bool:
    return isinstance(ref, str) and (ref == "#" or (ref.startswith("#/") and ref.split("/")[1] not in _DEFINITIONS))


def _open(text: str) -> str:
    """The text inside an envelope, cut out rather than parsed so that no number is rounded. Other text is kept."""
    if start := _ENVELOPE_START.match(text):
        try:
            _, end = json.JSONDecoder().raw_decode(text, start.end())
        except (ValueError, RecursionError):
            return text
        if text[end:].strip() == "}":
            return text[start.end() : end]
    return text


def _with_object_arguments(message: Message, wrapped: bool) -> Message:
    """Providers refuse a past call whose arguments are no object, as an unwrapped answer or a model's slip is."""
    if not message.get("tool_calls"):
        return message
    calls = []
    for call in message["tool_calls"]:
        function = call["function"]
        arguments = function["arguments"].strip() or "{}"
        try:
            is_object = isinstance(json.loads(arguments), dict)
        except (ValueError, RecursionError):
            arguments = json.dumps({"invalid_json": arguments})
        else:
            if not is_object or (wrapped and function["name"] == EMIT_RESULT):
                arguments = f'{{"result": {arguments}}}'
        calls.append({**call, "function": {**function, "arguments": arguments}})
    return {**message, "tool_calls": calls}
