"""Reading the tool calls that a model meant, by the rule for answers: one valid reading, and nothing invented."""

from __future__ import annotations

import ast
import json
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from subflows.models.protocol import EMIT_RESULT, JsonSchema, Reply, ToolCall

_LONGEST_TEXT = 1_000_000
_NAMESPACE = re.compile(r"(to=)?((functions?|tools?|default_api)[.:/])?")
_NAME = re.compile(r"[\w-]+", re.ASCII)
_NOT_OF_A_NAME = re.compile(r"[^\w-]", re.ASCII)
_FENCED = re.compile(r"```\w*\s*\n(.*)```", re.DOTALL)

# What chat templates put before a call. A server that fails to parse one passes it on as text.
_OPENING = re.compile(
    r"^[ \t]*(<tool_calls?>|<function_calls?>|<function=|<invoke name=|\[TOOL_CALLS\]|\[TOOL_REQUEST\]|<\|python_tag\|>"
    r"|<\|tool_call|<\uff5ctool\u2581call|```tool_(code|call)|(<\|\w+\|>\w* ?)+to=functions\.)",
    re.MULTILINE,
)
_MARK = re.compile(r"</?(tool|function)_calls?>|</function>|\[(END_)?TOOL_(CALLS|REQUEST)\]|<\|\w+\|>|```\w*")
_BETWEEN_CALLS = re.compile(rf"{_MARK.pattern}|[\s;,]+")
_NAMED = re.compile(r"<function=([\w.-]+)>\s*|([\w-]+)(?:\[ARGS\])?(?=\{)")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_decode = json.JSONDecoder().raw_decode


def with_calls_as_meant(reply: Reply, tools: Collection[str], schema: JsonSchema | None) -> tuple[Reply, bool]:
    """The reply with the slips in its calls repaired, and whether its text is a call that can't be read."""
    names = list(tools) if schema is None else [*tools, EMIT_RESULT]
    if reply.tool_calls:
        return replace(reply, tool_calls=[_named_as_meant(call, names) for call in reply.tool_calls]), False
    found = _calls_in_text(reply.text or "", names) if reply.finish == "stop" else None
    if found is None or _asks_for_a_call(schema):
        return reply, False
    if not found.calls:
        return reply, True
    return Reply(found.before, found.calls, reply.usage), False  # the provider's own blocks don't have these calls


def _asks_for_a_call(schema: JsonSchema | None) -> bool:
    """Whether a right answer may itself look like a tool call."""
    text = json.dumps(schema)
    return '"name":' in text and any(f'"{key}":' in text for key in _ARGUMENT_KEYS)


def _named_as_meant(call: ToolCall, tools: Collection[str]) -> ToolCall:
    """The call under the one tool's name that it can mean. Else its name is only made fit to send back."""
    if call.name in tools:
        return call
    written = call.name.strip(" \t\n\"'`")
    namespace = _NAMESPACE.match(written)
    found = _NAME.match(written, namespace.end() if namespace else 0)
    if found is not None:
        meant = [name for name in tools if name == found[0]] or [
            name for name in tools if _spelling(name) == _spelling(found[0])
        ]
        rest = written[found.end() :]
        is_noise = not rest or rest.startswith(("<|", "</", "\n")) or re.fullmatch(r":\d+|\(\)", rest)
        if len(meant) == 1 and is_noise:
            return replace(call, name=meant[0])
        if len(meant) == 1 and rest.lstrip(" (").startswith("{") and call.arguments.strip() in ("", "{}"):
            return replace(call, name=meant[0], arguments=rest.strip(" ()"))
    name = _NOT_OF_A_NAME.sub("_", call.name)[:64] or "unnamed"
    return replace(call, name=f"_{name}"[:64] if name in tools else name)


def _spelling(name: str) -> str:
    return name.lower().replace("-", "").replace("_", "")


@dataclass(frozen=True, slots=True)
class _CallsInText:
    before: str
    """What the model said first."""
    calls: list[ToolCall]
    """Empty if it tried to call a tool, in a form that can't be read without guessing."""


def _calls_in_text(text: str, tools: Collection[str]) -> _CallsInText | None:
    """`None` unless the text is a call of one of these tools, or ends in one with a chat template's marks."""
    if len(text) > _LONGEST_TEXT or not any(name in text for name in tools):
        return None
    opening = _OPENING.search(text)
    is_quoted = opening is not None and text.count("```", 0, opening.start()) % 2 == 1
    if opening is not None and not is_quoted:
        marked = text[opening.start() :]
        if not any(name in marked[:300] for name in tools):
            return None
        return _CallsInText(text[: opening.start()].strip(), _read_calls(marked, tools))
    whole = text.strip()
    if fenced := _FENCED.fullmatch(whole):
        whole = fenced[1].strip()
    calls = _read_calls(whole, tools) if whole.startswith(("{", "[")) else []
    return _CallsInText("", calls) if calls else None


def _read_calls(text: str, tools: Collection[str]) -> list[ToolCall]:
    """All of the text as calls of these tools, or none."""
    try:
        calls = _json_calls(text)
    except (ValueError, RecursionError):
        try:
            calls = _python_calls(_without_outer_marks(text))
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return []
    calls = [_named_as_meant(call, tools) for call in calls]
    return calls if all(call.name in tools for call in calls) else []


def _json_calls(text: str) -> list[ToolCall]:
    calls: list[ToolCall] = []
    at, text = 0, text.strip()
    while at < len(text):
        if between := _BETWEEN_CALLS.match(text, at):
            at = between.end()
        elif named := _NAMED.match(text, at):
            _, at = _decode(text, named.end())
            calls.append(ToolCall(named[1] or named[2], text[named.end() : at]))
        else:
            value, at = _decode(text, at)
            calls += _as_calls(value)
    return calls


def _as_calls(value: Any) -> list[ToolCall]:
    if isinstance(value, dict) and value.keys() == {"tool_calls"}:
        value = value["tool_calls"]
    if isinstance(value, list):
        return [call for each in value for call in _as_calls(each)]
    if not isinstance(value, dict):
        raise ValueError("not a call")
    fields = {key: part for key, part in value.items() if key not in ("id", "type")}
    if fields.keys() == {"function"}:
        return _as_calls(fields["function"])
    name = fields.pop("name", None)
    if not isinstance(name, str) or len(fields) != 1 or next(iter(fields)) not in _ARGUMENT_KEYS:
        raise ValueError("not a call")
    (arguments,) = fields.values()
    return [ToolCall(name, arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False))]


def _without_outer_marks(text: str) -> str:
    text = text.strip()
    if opening := _MARK.match(text):
        text = text[opening.end() :]
    body, bracket, after = text.rpartition("]" if text.lstrip().startswith("[") else ")")
    return text if _BETWEEN_CALLS.sub("", after) else (body + bracket).strip()


def _python_calls(text: str) -> list[ToolCall]:
    """As in `[stock(item="bolts")]`. Nothing is evaluated but literals."""
    tree = ast.parse(text, mode="eval").body
    calls = []
    for node in tree.elts if isinstance(tree, ast.List) else [tree]:
        if not isinstance(node, ast.Call) or node.args or any(each.arg is None for each in node.keywords):
            raise ValueError("not a call")
        arguments = {each.arg: ast.literal_eval(each.value) for each in node.keywords}
        calls.append(ToolCall(ast.unparse(node.func), json.dumps(arguments, ensure_ascii=False)))
    return calls
