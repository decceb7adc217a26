"""A request as the body of an OpenAI chat completion, and the reply back from the shape it travelled in."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, Literal

from subflows.models.protocol import EMIT_RESULT, Message, Reply, Request
from subflows.models.wire.bound_thinking import BOUND_TO, THINKING, BoundThinking
from subflows.models.wire.dialects import Dialect, Form, form
from subflows.models.wire.quirks import Server

Mode = Literal["native", "tool", "instruction"]
"""How a structured answer is asked for: in JSON Schema mode, as a call to `emit_result`, or in words."""

AUTHOR = "written_by"
"""On an assistant message: the one model that may get its reasoning, signatures and call ids back."""
CALL_EXTRAS = "call_extras"
"""On an assistant message: more fields for its tool calls, by their ids."""

REASONING = ("reasoning_content", "reasoning")
"""On an assistant message or a delta: the two names that servers have for the model's reasoning."""

_DETAILS = "reasoning_details"
_FOR_LITELLM = (THINKING, "reasoning_items")
_AS_JSON = "Give your final answer as JSON alone, fitting this JSON Schema:\n"
_NO_PARAMETERS = {"type": "object", "properties": {}}
_PUBLIC = ("role", "content", "tool_calls")


class Exchange:
    """One request to `model`.

    Args:
        dialect: That of its JSON Schema mode, as `tool_dialect` is that of its tools.
        server: Decides which fields of reasoning are sent back.
        translated: The body is not sent as it is, so it may hold the signed reasoning of other formats.
        binds_thinking: Signed reasoning is left out once anything before it has changed.
    """

    def __init__(
        self,
        request: Request,
        model: str,
        mode: Mode,
        dialect: Dialect,
        tool_dialect: Dialect,
        *,
        server: Server = Server(),  # noqa: B008  (it is frozen)
        translated: bool = True,
        binds_thinking: bool = False,
    ) -> None:
        self._server = server
        self._translated = translated
        self._binds_thinking = binds_thinking
        self._bound: BoundThinking | None = None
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

    @property
    def tool_names(self) -> Collection[str]:
        return self._tools.keys()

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
        if self._tools:
            fields["tools"] = [self._definition(name, *tool) for name, tool in self._tools.items()]
        messages = self._messages()
        if self._binds_thinking:
            messages = self._without_stale_thinking([opening, fields.get("tools")], messages)
        fields["messages"] = ([{"role": "system", "content": opening}] if opening else []) + messages
        return fields

    def restore(self, reply: Reply) -> Reply:
        """The reply with its answer and its calls in the shapes of the request's own schemas."""
        if self._answer:
            reply.text = self._answer.restore(reply.text)
        reply.tool_calls = [
            replace(call, arguments=tool[1].restore(call.arguments)) if (tool := self._tools.get(call.name)) else call
            for call in reply.tool_calls
        ]
        if reply.extra and not self._tools:  # plain reasoning is wanted back only while a model has tools
            reply.extra = {field: value for field, value in reply.extra.items() if field not in REASONING} or None
        if self._bound is not None and reply.extra:
            signed = Reply(extra={THINKING: reply.extra.get(THINKING) or reply.extra.get(_DETAILS)})
            self._bound.mark(signed)
            if signed.extra and BOUND_TO in signed.extra:
                reply.extra = {**reply.extra, BOUND_TO: signed.extra[BOUND_TO]}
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
        sent = {field: message[field] for field in _PUBLIC if field in message}
        if own:
            sent |= self._reasoning(message)
        if self._server.needs_reasoning and self._server.reasoning and self._tools:
            sent.setdefault(self._server.reasoning, " ")
        extras = message.get(CALL_EXTRAS, {}) if own else {}
        calls = []
        for call in sent.pop("tool_calls", None) or ():
            # Gemini's ids carry a long signature, and Mistral takes only nine letters and digits.
            id = ids[call["id"]] = call["id"] if own else hashlib.sha256(call["id"].encode()).hexdigest()[:9]
            function = {"name": call["function"]["name"], "arguments": self._arguments(call["function"])}
            calls.append({**extras.get(id, {}), "id": id, "type": "function", "function": function})
        return {**sent, "tool_calls": calls} if calls else sent

    def _reasoning(self, message: Message) -> Message:
        """The fields of the model's own past message that this server wants back."""
        server = self._server
        wanted = [*_FOR_LITELLM] if self._translated else []
        if server.takes_details:
            wanted.append(_DETAILS)
        if self._binds_thinking:
            wanted.append(BOUND_TO)
        fields = {field: message[field] for field in wanted if field in message}
        received = next((field for field in REASONING if message.get(field)), None)
        if received and server.reasoning:
            fields[received if server.reasoning == "as received" else server.reasoning] = message[received]
        return fields

    def _without_stale_thinking(self, opening: object, messages: list[Message]) -> list[Message]:
        """A gateway carries the same signed blocks in `reasoning_details`, so those are checked as thinking too."""
        as_thinking = [{**each, THINKING: each[_DETAILS]} if _DETAILS in each else each for each in messages]
        self._bound = BoundThinking(opening, as_thinking)
        kept = []
        for message in self._bound.messages:
            if _DETAILS in message:
                left_out = (THINKING,) if THINKING in message else (_DETAILS, *REASONING)
                message = {field: value for field, value in message.items() if field not in left_out}
            kept.append(message)
        return kept

    def _arguments(self, function: Mapping[str, Any]) -> str:
        """Providers refuse a past call whose arguments are no object, as an unwrapped answer or a model's slip is."""
        arguments: str = function["arguments"].strip() or "{}"
        try:
            is_object = isinstance(json.loads(arguments), dict)
        except (ValueError, RecursionError):
            return json.dumps({"invalid_json": arguments})
        wrapped = function["name"] in self._tools and self._tools[function["name"]][1].wrapped
        return arguments if is_object and not wrapped else f'{{"result": {arguments}}}'
