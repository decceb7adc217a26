"""What each provider refuses, by its docs or in a recording. Written apart from the code that must get past it."""

import functools
import itertools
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


GPT_EFFORTS = {
    r"gpt-6\.2-sol": {"low", "medium", "high", "xhigh", "max"},
    r"gpt-6-luna": {"none", "low", "medium", "high", "xhigh", "max"},
    r"gpt-5\.4": {"none", "low", "medium", "high", "xhigh"},
    r"gpt-5(-mini|-nano)?": {"minimal", "low", "medium", "high"},
}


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
    optional = sum(len(node.get("properties", ())) - len(node.get("required", ())) for node in every)
    unions = sum(len(node.get("anyOf", ())) > 1 or isinstance(node.get("type"), list) for node in every)
    if optional > 24:
        yield "Schemas contains too many optional parameters"
    if unions > 16:
        yield "Schemas contains too many parameters with union types"
    if optional == 24 or unions == 16:
        yield "Schema is too complex for compilation"


def claude_tools(tools):
    own = [tool for tool in tools if tool.get("type", "custom") == "custom"]
    if sum(bool(tool.get("strict")) for tool in own) > 20:
        yield "Too many strict tools"
    for tool in own:
        schema = tool["input_schema"]
        if not isinstance(schema, dict):
            yield "input_schema: Input does not match the expected shape"
        elif tool.get("strict") and True in schema.get("properties", {}).values():
            yield "property 'properties' is not supported"
        else:
            yield from claude_tool(schema)
            yield from claude_output(schema) if tool.get("strict") else ()


def claude_version(body, version):
    if body.get("anthropic_version", version)[-10:] >= "2026-10-21":
        yield from (f"{option}: Extra inputs are not permitted" for option in body.keys() & SAMPLING)


def _temperature(body, highest):
    if not 0 <= (body.get("temperature") or 0) <= highest:
        yield f"temperature: range: 0..{highest}"


def _content_in(messages):
    return [part for message in messages if isinstance(message.get("content"), list) for part in message["content"]]


def _effort(model, effort):
    for names, efforts in GPT_EFFORTS.items():
        if re.fullmatch(names, model) and effort not in (None, *efforts):
            yield f"Unsupported value: '{effort}' is not supported with the '{model}' model"


def _deepseek_thinks(body):
    is_off = body.get("thinking", {}).get("type") == "disabled" or body.get("reasoning_effort") == "none"
    return body["model"].startswith(("deepseek-v4", "deepseek-reasoner")) and not is_off


def chat_request(body):
    model, content = body["model"], _content_in(body["messages"])
    yield from _temperature(body, 2)
    yield from _effort(model, body.get("reasoning_effort"))
    kinds = {"text"} if model == "deepseek-v4-flash" else {"text", "image_url", "file"}
    yield from (f"unknown variant `{part['type']}`" for part in content if part["type"] not in kinds)
    for url in (part["image_url"]["url"] for part in content if part["type"] == "image_url"):
        if url.startswith("data:") and not re.fullmatch(r"data:image/\w+;base64,[A-Za-z0-9+/]+=*", url):
            yield "Failed to load image"
    if _deepseek_thinks(body):
        if body.get("tool_choice", "auto") not in ("auto", "none"):
            yield "Thinking mode does not support this tool_choice"
        if any(message.get("tool_calls") and "reasoning_content" not in message for message in body["messages"]):
            yield "The `reasoning_content` in the thinking mode must be passed back to the API"
    if model == "o1-mini" and body["messages"][0]["role"] == "system":
        yield "'messages[0].role' does not support 'system' with this model"
    if "web_search_options" in body and model.startswith("gpt") and "search" not in model:
        yield "Web search options not supported with this model"
    if body.get("logprobs") and model.startswith("ministral"):
        yield "Logprobs are not enabled for this model"


def claude_request(body):
    model, thinking = body.get("model", ""), body.get("thinking", {}).get("type")
    yield from _temperature(body, 1)
    if "4-6" in model and body.get("output_config", {}).get("effort") == "xhigh":
        yield "This model does not support effort level 'xhigh'"
    if re.search("4-[156]", model) and body.keys() >= {"temperature", "top_p"}:
        yield "`temperature` and `top_p` cannot both be specified for this model"
    if thinking in ("enabled", "adaptive") and (body.get("temperature", 1) != 1 or "top_k" in body):
        yield "`temperature` may only be set to 1, and `top_k` must be unset, when thinking is enabled"
    is_on_bedrock = body.get("anthropic_version", "").startswith("bedrock")
    if is_on_bedrock and any(block.get("source", {}).get("type") == "url" for block in _content_in(body["messages"])):
        yield "URL sources are not supported"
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
    yield from _temperature(body, 2)
    yield from _effort(body["model"], body.get("reasoning", {}).get("effort"))
    if body.get("previous_response_id"):  # a stand-in stores none
        yield "Previous response not found"
    outputs = [part for item in body["input"] if isinstance(item.get("output"), list) for part in item["output"]]
    for part in [*_content_in(body["input"]), *outputs]:
        if re.search(r"^data:audio|\.mp3$", part.get("file_data") or part.get("file_url") or ""):
            yield "The file type you uploaded is not supported"
    kinds = [item.get("type") for item in body["input"]]
    if body["model"].startswith("deepseek"):
        if _deepseek_thinks(body) and body.get("tool_choice", "auto") not in ("auto", "none"):
            yield "Thinking mode does not support this tool_choice"
        if any(one == "function_call" and other in (None, "message") for one, other in itertools.pairwise(kinds)):
            yield "No tool output found for tool call"
    for place, item in enumerate(body["input"]):
        following = body["input"][place + 1 : place + 2]
        if item.get("type") == "reasoning" and not (following and _is_a_replys(following[0])):
            yield "an item of type reasoning was provided without its required following item"
    calls, outputs = (
        sorted(item["call_id"] for item, kind in zip(body["input"], kinds, strict=True) if kind == wanted)
        for wanted in ("function_call", "function_call_output")
    )
    if calls != outputs or any(len(id) > 64 for id in calls):
        yield "every function call needs one output, and a call_id of at most 64 characters"


def _is_a_replys(item):
    """A message that was written anew has no id, which is what ties it to its reasoning."""
    return "role" not in item or (item["role"] == "assistant" and "id" in item)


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
