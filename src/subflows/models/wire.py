"""A request as the body of an OpenAI chat completion, and the reply back from the shape it travelled in."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from subflows.models.dialects import Dialect, Form, form
from subflows.models.protocol import EMIT_RESULT, Message, Reply, Request

Mode = Literal["native", "tool", "instruction"]
"""How a structured answer is asked for: in JSON Schema mode, as a call to `emit_result`, or in words."""

AUTHOR = "written_by"
"""On an assistant message: the one model that may get its reasoning, signatures and call ids back."""
CALL_EXTRAS = "call_extras"
"""On an assistant message: more fields for its tool calls, by their ids."""

FAILED = {
    "error", "abort", "network_error", "insufficient_system_resource", "MALFORMED_FUNCTION_CALL", "MALFORMED_RESPONSE",
    "UNEXPECTED_TOOL_CALL",
}  # fmt: skip
"""Finish reasons that say that there is no reply."""

_AS_JSON = "Give your final answer as JSON alone, fitting this JSON Schema:\n"
_NO_PARAMETERS = {"type": "object", "properties": {}}
_PUBLIC = ("role", "content", "tool_calls")


class Exchange:
    """One request to `model`. `dialect` is that of its JSON Schema mode, and `tool_dialect` that of its tools."""

    def __init__(self, request: Request, model: str, mode: Mode, dialect: Dialect, tool_dialect: Dialect) -> None:
        self.mode = mode
        self._request = request
        self._model = model
        self._says_strict = tool_dialect == "openai"
        self._answer: Form | None = None
        self._tools: dict[str, tuple[str, Form]] = {}
        for tool in request.tools:
            function = tool["function"]
            parameters = form(function.get("parameters") or _NO_PARAMETERS, tool_dialect)
            self._tools[function["name"]] = (function.get("description") or "", parameters)
        if request.output_schema is not None and mode != "instruction":
            self._answer = form(request.output_schema, dialect if mode == "native" else tool_dialect)
            if mode == "tool":
                self._tools[EMIT_RESULT] = ("Give your final answer.", self._answer)

    def body(self, *, show_schema: bool = False) -> dict[str, Any]:
        """`messages`, `tools` and `response_format`. `show_schema` is for servers that enforce a schema unseen."""
        request, answer = self._request, self._answer
        fields: dict[str, Any] = {}
        system = [request.system]
        if answer and self.mode == "native":
            described = {"name": "result", "schema": answer.schema, "strict": answer.strict}
            fields["response_format"] = {"type": "json_schema", "json_schema": described}
            system += [_AS_JSON + answer.text if show_schema else None, answer.footnote]
        elif answer:
            system.append(f"Give your final answer by calling {EMIT_RESULT}, once.")
        elif request.output_schema is not None:
            system.append(_AS_JSON + json.dumps(request.output_schema, ensure_ascii=False))
        opening = "\n\n".join(filter(None, system))
        fields["messages"] = ([{"role": "system", "content": opening}] if opening else []) + self._messages()
        if self._tools:
            fields["tools"] = [self._definition(name, *tool) for name, tool in self._tools.items()]
        return fields

    def restore(self, reply: Reply) -> Reply:
        """The reply with its answer and its calls in the shapes of the request's own schemas."""
        if self._answer:
            reply.text = self._answer.restore(reply.text)
        reply.tool_calls = [
            replace(call, arguments=tool[1].restore(call.arguments)) if (tool := self._tools.get(call.name)) else call
            for call in reply.tool_calls
        ]
        if reply.extra or reply.tool_calls:
            reply.extra = {**(reply.extra or {}), AUTHOR: self._model}
        return reply

    def _definition(self, name: str, description: str, parameters: Form) -> dict[str, Any]:
        function: dict[str, Any] = {"name": name, "parameters": parameters.schema}
        if description := "\n\n".join(filter(None, [description, parameters.footnote])):
            function["description"] = description
        if self._says_strict:
            function["strict"] = parameters.strict
        return {"type": "function", "function": function}

    def _messages(self) -> list[Message]:
        messages = []
        ids: dict[str, str] = {}
        for message in self._request.messages:
            if message["role"] == "assistant":
                message = self._assistant(message, ids)
            elif message["role"] == "tool":
                message = {**message, "tool_call_id": ids.get(message["tool_call_id"], message["tool_call_id"])}
            messages.append(message)
        return messages

    def _assistant(self, message: Message, ids: dict[str, str]) -> Message:
        own = message.get(AUTHOR) == self._model
        sent = {key: value for key, value in message.items() if own or key in _PUBLIC}
        sent.pop(AUTHOR, None)
        extras = sent.pop(CALL_EXTRAS, {})
        calls = []
        for call in sent.pop("tool_calls", None) or ():
            # Gemini's ids carry a long signature, and Mistral takes only nine letters and digits.
            id = ids[call["id"]] = call["id"] if own else hashlib.sha256(call["id"].encode()).hexdigest()[:9]
            function = {"name": call["function"]["name"], "arguments": self._arguments(call["function"])}
            calls.append({**extras.get(id, {}), "id": id, "type": "function", "function": function})
        return {**sent, "tool_calls": calls} if calls else sent

    def _arguments(self, function: Mapping[str, Any]) -> str:
        """Providers refuse a past call whose arguments are no object, as an unwrapped answer or a model's slip is."""
        arguments: str = function["arguments"].strip() or "{}"
        try:
            is_object = isinstance(json.loads(arguments), dict)
        except (ValueError, RecursionError):
            return json.dumps({"invalid_json": arguments})
        wrapped = function["name"] in self._tools and self._tools[function["name"]][1].wrapped
        return arguments if is_object and not wrapped else f'{{"result": {arguments}}}'


def finish(reason: str | None) -> Literal["stop", "length", "refusal"]:
    if reason in ("content_filter", "refusal", "sensitive"):
        return "refusal"
    return "length" if reason in ("length", "model_length", "max_tokens") else "stop"
