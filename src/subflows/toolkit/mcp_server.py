"""The toolkit as an MCP server. Needs the extra `subflows[mcp]`."""

from __future__ import annotations

import contextlib
import json
import sys
from importlib.metadata import version
from typing import Any

import anyio
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server

from subflows.core.errors import UsageError
from subflows.core.records import Question, run_of
from subflows.session import Session
from subflows.toolkit import Toolkit

_READ_ONLY = {"get_workflow", "list_workflows"}
_INSTRUCTIONS = (
    "Use start_workflow for work that splits into many model calls: one subagent per file or item, reviews, races. "
    "It returns at once; get_workflow with `wait` gives the result."
)


async def serve(session: Session, answering: str | None = None) -> None:
    """Open the session and serve one client on stdin and stdout. When the client leaves, its runs are cancelled.

    Args:
        session: Not yet open. With a store, its paused runs are parked, not cancelled.
        answering: Tells the client's model how its user can answer a run's questions.
    """
    server = build_server(session, answering)
    async with stdio_server() as (incoming, outgoing):
        # The SDK diverts the descriptor, but what `print` had buffered would be flushed after it is restored.
        with contextlib.redirect_stdout(sys.stderr):
            async with session:
                await server.run(incoming, outgoing, server.create_initialization_options())


def build_server(session: Session, answering: str | None = None) -> Server[Any]:
    toolkit, elicitor = Toolkit(session), Elicitor(session)

    async def list_tools(context: ServerRequestContext[Any], params: object) -> types.ListToolsResult:
        tools = [
            types.Tool(**tool, annotations=types.ToolAnnotations(read_only_hint=tool["name"] in _READ_ONLY))
            for tool in toolkit.anthropic_definitions
        ]
        return types.ListToolsResult(tools=tools)

    async def call_tool(
        context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        arguments = params.arguments or {}
        id = arguments.get("id")
        followed = id if params.name == "get_workflow" and isinstance(id, str) and id in session.workflows else ""
        if followed:
            for name, response in (params.input_responses or {}).items():
                await elicitor.take(followed, name, response)
        while True:
            async with anyio.create_task_group() as group:
                if followed:
                    group.start_soon(_report_progress, session, followed, context)
                text = await toolkit.call(params.name, arguments, str(context.request_id))
                group.cancel_scope.cancel()
            answer = json.loads(text)
            outcome = "questions" in answer and await elicitor.ask(followed, context)
            if isinstance(outcome, types.InputRequiredResult):
                return outcome
            if not outcome:
                break
        if answering and "questions" in answer:
            text = json.dumps(answer | {"how_to_answer": answering})
        mistaken = answer.keys() == {"error"}
        return types.CallToolResult(content=[types.TextContent(type="text", text=text)], is_error=mistaken)

    return Server(
        "subflows",
        version=version("subflows"),
        instructions=_INSTRUCTIONS,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )


async def _report_progress(session: Session, id: str, context: ServerRequestContext[Any]) -> None:
    """Where the run stands, and then each job that ends. The protocol wants a number that only grows."""
    jobs = session.workflows[id].jobs
    reported = run_of(session.workflows[id]).endings.total()
    events, ended = session.events(id), 0
    await context.session.report_progress(reported, len(jobs) or None, f"{id} {session.workflows[id].status}")
    async for event in events:
        ended += event.type == "job.ended"
        if ended > reported:
            reported = ended
            await context.session.report_progress(ended, len(jobs), f"{event.path!r:.200} {event.data['status']}")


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
            if not _plain(question):
                value = json.loads(str(value))
            await self._session.answer(id, name, value)


def _plain(question: Question) -> dict[str, Any] | None:
    """The question's schema as a form's field, if a form can show it."""
    schema = {"type": "string"} if question.schema is None else question.schema
    if not isinstance(schema, dict) or schema.get("type") not in _PLAIN_TYPES:
        return None
    return {keyword: schema[keyword] for keyword in _PLAIN_KEYWORDS if keyword in schema}


def _form(question: Question) -> dict[str, Any]:
    field = _plain(question) or {"type": "string", "description": f"JSON that fits {json.dumps(question.schema)}"}
    return {"type": "object", "properties": {_FIELD: field}, "required": [_FIELD]}
