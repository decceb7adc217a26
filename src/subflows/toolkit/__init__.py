"""The tools with which a host's primary model starts, reads and cancels workflows."""

from __future__ import annotations

import inspect
import json
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import anyio

from subflows.core.errors import SubflowsError, UsageError, unknown
from subflows.core.flows import Workflow, typed_input
from subflows.core.values import explain
from subflows.graphs.graph import Graph, check_graph, check_length
from subflows.scripts import Script
from subflows.scripts.warm_pool import keep_warm
from subflows.session import Session
from subflows.toolkit import descriptions, reports
from subflows.toolkit.arguments import MAX_WAIT, Cancel, Get, List, Start
from subflows.toolkit.dry_runs import dry_run
from subflows.toolkit.offers import offers

_MAX_ERROR = 4000

_Approve = Callable[[Any], bool | str | Awaitable[bool | str]]


class Toolkit:
    """Four tools over one session's runs. Give the model `definitions`, and pass its calls to `call`.

    Args:
        session: Whose runs the model starts and sees. For one chat among many, a `session.child()`.
        approve: Gets a `Script` or `Graph` that the model wrote, once it is known to compile. Sync or async.
            `True` starts it. Anything else refuses, and a string is passed to the model as the reason.
    """

    def __init__(self, session: Session, approve: _Approve | None = None) -> None:
        if not isinstance(session, Session):
            raise UsageError(f"a Toolkit takes a subflows.Session; got {type(session).__name__}.")
        if approve is not None and not callable(approve):
            raise UsageError(f"approve must be a function that takes the script; got {type(approve).__name__}.")
        self._session = session
        self._approve = approve
        keep_warm(session._entered)

    @property
    def definitions(self) -> list[dict[str, Any]]:
        """The tools in OpenAI's format, which litellm takes for every provider."""
        return [{"type": "function", "function": tool} for tool in self._tools("parameters")]

    @property
    def anthropic_definitions(self) -> list[dict[str, Any]]:
        """The tools in the format of Anthropic's Messages API."""
        return self._tools("input_schema")

    def _tools(self, schema_key: str) -> list[dict[str, Any]]:
        keep_warm(self._session._entered)  # the toolkit may have been made before its session was opened
        limits, _, notify, *_ = self._session._settings
        start = descriptions.start(offers(self._session), limits, notify is not None)
        return [
            {"name": "start_workflow", "description": start, schema_key: Start.parameters()},
            {"name": "get_workflow", "description": descriptions.GET, schema_key: Get.parameters()},
            {"name": "list_workflows", "description": descriptions.LIST, schema_key: List.parameters()},
            {"name": "cancel_workflow", "description": descriptions.CANCEL, schema_key: Cancel.parameters()},
        ]

    async def call(
        self, name: str, arguments: Mapping[str, Any] | str | None = None, tool_call_id: str | None = None
    ) -> str:
        """Carry out a tool call, and return JSON text for the model. Its mistakes come back as `{"error": ...}`."""
        self._session._state.check_open()  # the host's mistake, so it raises
        try:
            match name:
                case "start_workflow":
                    answer = await self._start(Start.read(arguments), tool_call_id)
                case "get_workflow":
                    answer = await self._get(Get.read(arguments))
                case "list_workflows":
                    answer = self._list(List.read(arguments))
                case "cancel_workflow":
                    answer = await self._cancel(Cancel.read(arguments))
                case _:
                    raise unknown("tool", name, [tool["name"] for tool in self.anthropic_definitions])
        except SubflowsError as error:
            answer = {"error": str(error)[:_MAX_ERROR]}
        # Half of a surrogate pair would break the host's next request; this writes it as a JSON escape.
        return json.dumps(answer, ensure_ascii=False).encode(errors="backslashreplace").decode()

    async def _start(self, call: Start, tool_call_id: str | None) -> dict[str, Any]:
        if bool(call.script) + bool(call.name) + bool(call.graph) != 1:
            raise UsageError("give either `script` (Python source) or `name` (a saved workflow), or a `graph`.")
        session = self._session
        if call.reuse:
            session._state.find(call.reuse)  # the store also holds this owner's other sessions
        written: Script | Graph | None = Script(call.script) if call.script else None
        if call.graph:
            check_length(call.graph, session._state.limits)
            written = Graph(call.graph, _sandbox=True)
        workflow: Workflow = written or session._registry.saved.find(call.name)
        if isinstance(workflow, Script):
            await workflow.check(session._state.limits)
        elif isinstance(workflow, Graph):
            await check_graph(workflow, session._registry, session._state.limits)
        try:
            input = typed_input(workflow, call.input)
        except ValueError as error:
            raise UsageError(f"`input` does not fit {call.name!r}: {explain(error)}.") from None
        if call.dry_run:
            return await dry_run(session, workflow, input)
        if written is not None:
            await self._ask_approval(written)
        id = await session.start(workflow, input, reuse=call.reuse or None, tool_call_id=tool_call_id)
        return {"id": id, "status": session.workflows[id].status}

    async def _ask_approval(self, script: Script | Graph) -> None:
        verdict = True if self._approve is None else self._approve(script)
        if inspect.isawaitable(verdict):
            verdict = await verdict
        if verdict is not True:
            reason = verdict if verdict and isinstance(verdict, str) else "Don't send it again unchanged."
            raise UsageError(f"the script was not approved, and did not run. {reason}")

    async def _get(self, call: Get) -> dict[str, Any]:
        session, seconds = self._session, min(call.wait, MAX_WAIT)
        run = session._state.find(call.id)
        record = session.workflows[call.id]
        if call.agent:  # this answer leaves out the run's result, so the notification is still due
            with anyio.move_on_after(seconds):
                while not run.done.is_set() and not (run.status == "paused" and run.questions):
                    await run.changed()
            return reports.agent_report(record, call.agent, call.offset)
        if seconds:
            await session._state.listen(run, seconds)
        report = reports.run_report(record, call.offset, call.agents_offset)
        if record.ended_at is not None and not call.offset and not call.agents_offset:
            # The ending now counts as delivered, so a cancellation must not lose it.
            with anyio.CancelScope(shield=True):
                report["log"] = await reports.last_logs(session, call.id)
        return report

    def _list(self, call: List) -> dict[str, Any]:
        return reports.listing(self._session.workflows, offers(self._session), call.offset)

    async def _cancel(self, call: Cancel) -> dict[str, Any]:
        self._session._state.find(call.id)
        record = self._session.workflows[call.id]
        await self._session.cancel(call.id)
        return {"id": record.id, "status": record.status}
