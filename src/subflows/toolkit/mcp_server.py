"""The toolkit as an MCP server. Needs the extra `mcp`."""

from __future__ import annotations

import contextlib
import json
import sys
from collections import defaultdict
from importlib.metadata import version
from typing import Any

import anyio
from mcp import types
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server

from subflows.core.counts import Counts
from subflows.core.records import run_of
from subflows.session import Session
from subflows.toolkit import Toolkit
from subflows.toolkit.forms import Forms, Interview

_READ_ONLY = {"get_workflow", "list_workflows"}
_INSTRUCTIONS = (
    "Use start_workflow for work that splits into many model calls: one subagent per file or item, reviews, races. "
    "It returns at once; get_workflow with `wait` gives the result."
)
_MORE_FORMS = "Call get_workflow again, and the user is shown these questions as forms."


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
    toolkit = Toolkit(session)
    forms: defaultdict[str, Forms] = defaultdict(Forms)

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
        if params.name == "get_workflow" and isinstance(id, str) and id in session.workflows:
            return await follow(id, context, params)
        return _result(await toolkit.call(params.name, arguments, str(context.request_id)), answering)

    async def follow(
        id: str, context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        interview = Interview(session, id, forms[id], context)
        await interview.take_up(params)
        while True:
            question = interview.next_question() if interview.has_begun else None  # the user need not sit out `wait`
            if question is None:
                async with anyio.create_task_group() as group:
                    group.start_soon(_report_progress, session, id, context)
                    text = await toolkit.call(params.name, params.arguments or {}, str(context.request_id))
                    group.cancel_scope.cancel()
                question = interview.next_question()
                if question is None or "questions" not in json.loads(text):
                    return _result(text, _MORE_FORMS if interview.has_more else answering)
            if (form := await interview.ask(question)) is not None:
                return form

    return Server(
        "subflows",
        version=version("subflows"),
        instructions=_INSTRUCTIONS,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )


def _result(text: str, how_to_answer: str | None) -> types.CallToolResult:
    answer = json.loads(text)
    if how_to_answer and "questions" in answer:
        text = json.dumps(answer | {"how_to_answer": how_to_answer})
    mistaken = answer.keys() == {"error"}
    return types.CallToolResult(content=[types.TextContent(type="text", text=text)], is_error=mistaken)


async def _report_progress(session: Session, id: str, context: ServerRequestContext[Any]) -> None:
    """Where the run stands, and then each item or other job that ends. The protocol wants a number that only grows."""
    run, events = run_of(session.workflows[id]), session.events(id)
    reported, total = _ended_of(run.counts)
    await context.session.report_progress(reported, total or None, f"{id} {run.status}")
    async for _ in events:
        ended, total = _ended_of(run.counts)
        if ended > reported:
            reported = ended
            await context.session.report_progress(ended, total, run.counts.text())


def _ended_of(counts: Counts) -> tuple[int, int]:
    endings = counts.progress()
    total = endings.pop("all")
    return sum(endings.values()), total
