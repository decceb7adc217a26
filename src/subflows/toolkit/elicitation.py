"""Putting a run's questions to an MCP client's user, where the client can show a form."""

from __future__ import annotations

import contextlib
import json
from typing import Any

from mcp import MCPError, types
from mcp.server import ServerRequestContext

from subflows.core.errors import UsageError
from subflows.core.records import Question
from subflows.session import Session

_FIELD = "answer"
_PLAIN_TYPES = ("boolean", "integer", "number", "string")
_PLAIN_KEYWORDS = ("type", "enum", "minimum", "maximum", "minLength", "maxLength")


class Elicitor:
    """Each question is put once. One that the user declines, or answers wrongly, stays open for other means."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._put: set[tuple[str, str, str]] = set()

    async def ask(self, id: str, context: ServerRequestContext[Any]) -> bool | types.InputRequiredResult:
        """Whether a question was answered. A client that takes no requests gets the form as the call's result."""
        capabilities = context.session.client_capabilities
        offered = None if capabilities is None else capabilities.elicitation
        if offered is None or (offered.form is None and offered.url is not None):
            return False
        questions = self._session.workflows[id].questions.values()
        question = next((each for each in questions if (id, each.name, each.text) not in self._put), None)
        if question is None:
            return False
        self._put.add((id, question.name, question.text))
        message, form = f"{id} asks: {question.text}", _form(question)
        if not context.session.can_send_request:
            request = types.ElicitRequest(params=types.ElicitRequestFormParams(message=message, requested_schema=form))
            return types.InputRequiredResult(input_requests={question.name: request})
        try:
            response = await context.session.elicit_form(message, form, context.request_id)
        except MCPError:
            return False
        await self.take(id, question.name, response)
        return True

    async def take(self, id: str, name: str, response: object) -> None:
        question = self._session.workflows[id].questions.get(name)
        if question is None or not isinstance(response, types.ElicitResult) or response.action != "accept":
            return
        value: Any = (response.content or {}).get(_FIELD)
        with contextlib.suppress(UsageError, ValueError):
            await self._session.answer(id, name, value if _plain(question) else json.loads(str(value)))


def _plain(question: Question) -> dict[str, Any] | None:
    """The question's schema as a form's field, if a form can show it."""
    schema = {"type": "string"} if question.schema is None else question.schema
    if not isinstance(schema, dict) or schema.get("type") not in _PLAIN_TYPES:
        return None
    return {keyword: schema[keyword] for keyword in _PLAIN_KEYWORDS if keyword in schema}


def _form(question: Question) -> dict[str, Any]:
    field = _plain(question) or {"type": "string", "description": f"JSON that fits {json.dumps(question.schema)}"}
    return {"type": "object", "properties": {_FIELD: field}, "required": [_FIELD]}
