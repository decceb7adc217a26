"""A run's questions as forms for the user of an MCP client.

A question is set aside only by what its user does. One whose form was lost, as with a call that timed out, comes again.
"""

from __future__ import annotations

import json
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from mcp import MCPError, types
from mcp.server import ServerRequestContext

from subflows.core.errors import UsageError
from subflows.core.records import Question
from subflows.session import Session
from subflows.toolkit.answers import answer_with_text

_FIELD = "answer"
_KEYWORDS = {
    "boolean": (),
    "integer": ("minimum", "maximum"),
    "number": ("minimum", "maximum"),
    "string": ("minLength", "maxLength"),
}
_MOST_ROUNDS = 8  # the official clients raise when a call comes back for input an eleventh time
_MOST_REFUSALS = 3
_MOST_LOST = 3  # in a row. Then one call has no form, so that the model hears of the run


@dataclass(slots=True)
class _History:
    """Of one question."""

    showings: int = 0
    refusals: list[str] = field(default_factory=list)
    is_declined: bool = False

    @property
    def is_set_aside(self) -> bool:
        return self.is_declined or len(self.refusals) >= _MOST_REFUSALS


class Forms:
    """What one run's forms have come to, over all calls."""

    def __init__(self) -> None:
        self.histories: defaultdict[str, _History] = defaultdict(_History)
        self.lost = 0


class Interview:
    """The forms of one call. A client that takes no requests gets each as the call's result, and calls again."""

    def __init__(self, session: Session, id: str, forms: Forms, context: ServerRequestContext[Any]) -> None:
        self._session = session
        self._id = id
        self._forms = forms
        self._context = context
        self._rounds = 0
        self._is_over = not _shows_forms(context)
        self.has_begun = False

    async def take_up(self, params: types.CallToolRequestParams) -> None:
        self._rounds = len(params.request_state or "")  # a mark for each
        for name, response in (params.input_responses or {}).items():
            await self._take(name, response)
        if self._forms.lost >= _MOST_LOST:
            self._forms.lost, self._is_over = 0, True

    @property
    def has_more(self) -> bool:
        """For this call or the next."""
        return not self._is_over and bool(self._waiting())

    def next_question(self) -> Question | None:
        """The one that was shown least, so that no question keeps the others back."""
        if self._is_over or self._rounds >= _MOST_ROUNDS:
            return None
        return min(self._waiting(), key=lambda question: self._history(question.name).showings, default=None)

    async def ask(self, question: Question) -> types.InputRequiredResult | None:
        history = self._history(question.name)
        history.showings += 1
        self._forms.lost += 1  # until it comes back
        message = f"{self._id} asks: {question.text}"
        if history.refusals:
            message += f"\n\nPlease try again: {history.refusals[-1]}"
        form = {"type": "object", "properties": {_FIELD: _field(question)}, "required": [_FIELD]}
        client = self._context.session
        if not client.can_send_request:
            request = types.ElicitRequest(params=types.ElicitRequestFormParams(message=message, requested_schema=form))
            marks = "|" * (self._rounds + 1)
            return types.InputRequiredResult(input_requests={question.name: request}, request_state=marks)
        try:
            response = await client.elicit_form(message, form, self._context.request_id)
        except MCPError:
            response = types.ElicitResult(action="cancel")
        await self._take(question.name, response)
        return None

    def _history(self, name: str) -> _History:
        return self._forms.histories[name]

    def _waiting(self) -> list[Question]:
        questions = self._session.workflows[self._id].questions.values()
        return [question for question in questions if not self._history(question.name).is_set_aside]

    async def _take(self, name: str, response: object) -> None:
        self._forms.lost, self.has_begun = 0, True
        question = self._session.workflows[self._id].questions.get(name)
        if not isinstance(response, types.ElicitResult) or response.action == "cancel":
            self._is_over = True
        elif question is None:  # it was answered by other means
            return
        elif response.action == "decline":
            self._history(name).is_declined = True
        else:
            try:
                await self._answer(question, (response.content or {}).get(_FIELD))
            except UsageError as refusal:
                self._history(name).refusals.append(str(refusal))

    async def _answer(self, question: Question, value: object) -> None:
        if value is None:
            raise UsageError("the form came back empty.")
        if isinstance(value, str) and not _wants_text(question):
            await answer_with_text(self._session, self._id, question.name, value)
        else:
            await self._session.answer(self._id, question.name, value)


def _shows_forms(context: ServerRequestContext[Any]) -> bool:
    capabilities = context.session.client_capabilities
    if capabilities is None or (offered := capabilities.elicitation) is None:
        return False
    return offered.form is not None or offered.url is None


def _schema_of(question: Question) -> dict[str, Any]:
    if question.schema is None:
        return {"type": "string"}
    return question.schema if isinstance(question.schema, dict) else {}


def _wants_text(question: Question) -> bool:
    schema = _schema_of(question)
    if choices := schema.get("enum"):
        return all(isinstance(choice, str) for choice in choices)
    return schema.get("type") == "string"


def _field(question: Question) -> dict[str, Any]:
    """A form has only plain values, and choices between texts. Anything else is typed as JSON."""
    schema = _schema_of(question)
    if choices := schema.get("enum"):
        if not _wants_text(question):
            choices = [json.dumps(choice, ensure_ascii=False) for choice in choices]
        return {"type": "string", "enum": choices}
    kind = str(schema.get("type"))
    if kind not in _KEYWORDS:
        return {"type": "string", "description": f"JSON that fits {json.dumps(question.schema)}"}
    return {keyword: schema[keyword] for keyword in ("type", "description", *_KEYWORDS[kind]) if keyword in schema}
