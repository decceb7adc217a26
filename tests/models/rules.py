"""What each provider documents that it refuses. Written apart from the code that must get past it."""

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

LATEST_CLAUDE = r"claude-(opus|sonnet)-(5-[5-9]|[6-9])|claude-(fable|mythos)-(5-[1-9]|[6-9])"
ADAPTIVE_CLAUDE = r"claude-opus-4-[78]|claude-[a-z]+-[5-9]"
SAMPLING = {"temperature", "top_p", "top_k"}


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


def claude_request(body):
    model, thinking = body["model"], body.get("thinking", {}).get("type")
    if re.search(ADAPTIVE_CLAUDE, model):
        yield from (f"`{option}` is deprecated for this model" for option in body.keys() & SAMPLING)
        if thinking == "enabled":
            yield "thinking.type.enabled is not supported for this model"
    elif "4-5" in model and thinking == "adaptive":
        yield "adaptive thinking is not supported on this model"
    if re.search(LATEST_CLAUDE, model):
        if thinking == "disabled":
            yield "thinking.type.disabled is not supported for this model"
        if body.get("tool_choice", {}).get("type") in ("any", "tool"):
            yield "tool_choice: type any and tool are not supported for this model"
    if body["max_tokens"] > 128_000:
        yield "max_tokens is more than the model's maximum"


def claude_server_tools(body):
    names = [tool.get("name") for tool in body.get("tools", ())]
    if len(set(names)) < len(names):
        yield "tools: Tool names must be unique"
    waiting = {}
    for message in body["messages"]:
        for block in message["content"] if isinstance(message["content"], list) else [{"type": "text"}]:
            if block["type"] == "server_tool_use":
                waiting[block["id"]] = block["name"]
            elif block["type"] == "web_search_tool_result" and not waiting.pop(block["tool_use_id"], None):
                yield "unexpected `tool_use_id` found in `web_search_tool_result` blocks"
            elif message["role"] == "user" and block["type"] != "tool_result" and waiting:
                yield "`web_search` tool use was found without a corresponding `web_search_tool_result` block"
    if set(waiting.values()) - set(names):
        yield "`web_search` tool use was found, but no `web_search` tool was provided"


def responses_request(body):
    reasons = re.match(r"o\d|gpt-[5-9]", body["model"])
    if reasons and body.get("reasoning", {}).get("effort") != "none":
        yield from (f"Unsupported parameter: {option}" for option in body.keys() & SAMPLING)
    if body["model"].startswith("gpt-4") and body.keys() & {"reasoning", "include"}:
        yield "reasoning and encrypted content are not supported with this model"
    if body.get("max_output_tokens", 16) < 16:
        yield "max_output_tokens: integer below minimum value"
    if not body.get("tools") and body.get("tool_choice", "auto") != "auto":
        yield "tool_choice must be specified with tools"
    kinds = [item.get("type") for item in body["input"]]
    for place, item in enumerate(body["input"]):
        following = body["input"][place + 1 : place + 2]
        if item.get("type") == "reasoning" and (not following or following[0].get("role") == "user"):
            yield "an item of type reasoning was provided without its required following item"
    calls, outputs = (
        sorted(item["call_id"] for item, kind in zip(body["input"], kinds, strict=True) if kind == wanted)
        for wanted in ("function_call", "function_call_output")
    )
    if calls != outputs or any(len(id) > 64 for id in calls):
        yield "every function call needs one output, and a call_id of at most 64 characters"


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
