"""What each provider documents that it refuses in a schema. Written apart from the code that must get past it."""

import functools
import json
import re

from jsonschema import Draft202012Validator

OPENAI_KEYWORDS = {
    "type", "description", "title", "enum", "const", "anyOf", "$ref", "$defs", "properties", "required", "items",
    "additionalProperties", "pattern", "format", "multipleOf", "minimum", "maximum", "exclusiveMinimum",
    "exclusiveMaximum", "minItems", "maxItems",
}  # fmt: skip
CLAUDE_KEYWORDS = {
    "type", "description", "title", "enum", "const", "anyOf", "allOf", "$ref", "$defs", "properties", "required",
    "items", "additionalProperties", "pattern", "format", "default", "minItems",
}  # fmt: skip
GEMINI_KEYWORDS = {
    "$id", "$defs", "$ref", "$anchor", "type", "format", "title", "description", "enum", "items", "prefixItems",
    "minItems", "maxItems", "minimum", "maximum", "anyOf", "oneOf", "properties", "additionalProperties", "required",
    "propertyOrdering",
}  # fmt: skip
FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}


def parts(node, only_required=False):
    properties = node.get("properties", {})
    yield from (part for name, part in properties.items() if not only_required or name in node.get("required", ()))
    for keyword in ("anyOf", "oneOf", "allOf", "prefixItems"):
        yield from node.get(keyword, ())
    yield from (node[key] for key in ("items", "additionalProperties") if isinstance(node.get(key), dict))


def nodes(node, depth=1):
    yield node, depth
    for part in parts(node):
        yield from nodes(part, depth + ("type" in node))
    for part in node.get("$defs", {}).values():
        yield from nodes(part)


def has_cycle(root, node, only_required=False, path=()):
    if ref := node.get("$ref"):
        return ref in path or has_cycle(root, root["$defs"][ref.split("/")[2]], only_required, (*path, ref))
    return any(has_cycle(root, part, only_required, path) for part in parts(node, only_required))


def anywhere(schema):
    if schema.get("type") != "object" or schema.keys() & {"anyOf", "oneOf", "allOf", "enum", "not"}:
        yield "the root must be of type object, and no union"
    for node, _ in nodes(schema):
        if not set(node.get("required", ())) <= node.get("properties", {}).keys():
            yield "a required property is not defined"
        if "$ref" in node and node["$ref"].removeprefix("#/$defs/") not in schema.get("$defs", {}):
            yield "a reference must name a definition of the root"


def constrained(schema, keywords):
    for node, _ in nodes(schema):
        yield from (f"{keyword} is not permitted" for keyword in node.keys() - keywords)
        if not node.keys() & {"type", "anyOf", "$ref"}:
            yield "a schema must have a type"
        if node.get("type") == "object" and node.get("additionalProperties") is not False:
            yield "additionalProperties must be false"
        if node.get("format", "date") not in FORMATS or "(?" in node.get("pattern", ""):
            yield "unsupported format or pattern"
        if any(isinstance(value, dict | list) for value in node.get("enum", ())):
            yield "an enum holds only plain values"


def openai(schema, strict):
    yield from anywhere(schema)
    every = [node for node, _ in nodes(schema)]
    if "properties" not in schema or any(node.get("type") == "array" and "items" not in node for node in every):
        yield "object schema missing properties, or array schema missing items"
    if not strict:
        return
    yield from constrained(schema, OPENAI_KEYWORDS)
    for node, depth in nodes(schema):
        if set(node.get("required", ())) != set(node.get("properties", ())):
            yield "required must list every property"
        if "$ref" in node and len(node) > 1:
            yield "$ref cannot have keywords"
        if depth > 10:
            yield "more than 10 levels of nesting"
    values = [str(value) for node in every for value in node.get("enum", ())]
    if len(values) > 1000 or sum(len(node.get("properties", ())) for node in every) > 5000:
        yield "too many enum values or properties"
    if set("".join(values)) & set('"\n'):
        yield "not allowed in string literals"


def claude_tool(schema):
    yield from anywhere(schema)
    if not all(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", name) for name in schema.get("properties", ())):
        yield "property keys should match the pattern"
    if not _is_schema(json.dumps(schema)):
        yield "it must match JSON Schema draft 2020-12"


def claude_output(schema):
    yield from anywhere(schema)
    yield from constrained(schema, CLAUDE_KEYWORDS)
    every = [node for node, _ in nodes(schema)]
    if has_cycle(schema, schema):
        yield "recursive schemas are not supported"
    if any(node.get("minItems", 0) > 1 for node in every):
        yield "minItems is 0 or 1"
    if sum(len(node.get("properties", ())) - len(node.get("required", ())) for node in every) > 24:
        yield "too many optional parameters"
    if sum(len(node.get("anyOf", ())) > 1 for node in every) > 16:
        yield "too many parameters with union types"


def gemini(schema):
    """Gemini ignores some keywords that it doesn't list. That loses a rule unsaid, so it counts as a refusal here."""
    yield from anywhere(schema)
    for node, _ in nodes(schema):
        yield from (f"{keyword} is not supported" for keyword in node.keys() - GEMINI_KEYWORDS)
        if "$ref" in node and any(not key.startswith("$") for key in node):
            yield "nothing may be set beside $ref"
        if any(type(value) not in (str, int, float) for value in node.get("enum", ())):
            yield "an enum holds strings or numbers"
    if any(has_cycle(schema, node, only_required=True) for node in schema.get("$defs", {}).values()):
        yield "cyclic references may only be used within non-required properties"


@functools.cache
def _is_schema(text):
    return Draft202012Validator(Draft202012Validator.META_SCHEMA).is_valid(json.loads(text))
