"""One turn's tool calls: side by side, each with its approval, its time limit and its cap on output."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

import anyio

from subflows.agents import conversations
from subflows.core.calls import call
from subflows.core.errors import error_text
from subflows.core.handles import result_of
from subflows.core.jobs import STOPPED, Failure, Job
from subflows.core.pauses import Countdown
from subflows.core.results import Result
from subflows.core.values import as_text
from subflows.core.waits import Wait
from subflows.models.protocol import Message
from subflows.tools.functions import BadArguments, Tool, ToolContext

if TYPE_CHECKING:
    from subflows.agents.loop import Agent


class Round:
    def __init__(self, agent: Agent, messages: list[Message]) -> None:
        self.agent = agent
        self.messages = messages
        self.running = 0
        self.waits = 0
        self.was_stopped = False

    async def run(self) -> None:
        earlier = [each["id"] for message in self.messages for each in message.get("tool_calls", ())]
        calls = [Call(self, each, earlier.index(each["id"]) + 1) for each in conversations.unanswered(self.messages)]
        self.running = len(calls)
        if len(calls) == 1:
            await calls[0].run()
        else:
            async with anyio.create_task_group() as group:
                for each in calls:
                    group.start_soon(each.run)
        conversations.sort_results(self.messages)

    def count_waits(self, change: int) -> None:
        self.waits += change
        self.agent.set_idle(0 < self.running <= self.waits)


class Call:
    def __init__(self, round: Round, tool_call: dict[str, Any], number: int) -> None:
        self.round = round
        self.agent = round.agent
        self.tool_call = tool_call
        self.name: str = tool_call["function"]["name"]
        self.number = number  # its place in the conversation, which is the same after a resume

    async def run(self) -> None:
        agent, arguments = self.agent, self.tool_call["function"]["arguments"]
        about = {"tool": self.name, "call_id": self.tool_call["id"]}
        agent.run.emit("tool.started", agent, None, {**about, "arguments": arguments})
        tool = agent.settings.tools.get(self.name)
        cap = (tool and tool.max_output) or agent.parent.limits.max_tool_output
        error: str | None = "cancelled"
        try:
            if tool is None:
                raise BadArguments(
                    f"there is no tool {self.name!r}. Your tools: {', '.join(agent.settings.tools) or 'none'}."
                )
            text, error = _capped(as_text(await self._use(tool, arguments)), cap), None
            self.round.messages.append(conversations.tool_result(self.tool_call, text))
        except Failure:  # the job was stopped before this call could finish, so a resume makes it again
            agent.stop()
        except (Exception, SystemExit) as raised:
            error = _capped(str(raised) if isinstance(raised, BadArguments) else error_text(raised), cap)
            self.round.messages.append(conversations.tool_result(self.tool_call, f"Error: {error}"))
        finally:
            self.round.running -= 1
            self.round.count_waits(0)
            agent.run.emit("tool.ended", agent, None, {**about, "error": error})

    async def _use(self, tool: Tool, arguments: str) -> Any:
        agent, run = self.agent, self.agent.run
        args, kwargs = tool.bind(arguments, ToolContext(run.id, agent.path, run.session.owner, run.deps, self))
        if tool.approval:
            shown = json.dumps(json.loads(arguments.strip() or "{}"), ensure_ascii=False)
            if not await self.ask("approve", f"May {agent.path!r} call {tool.name} with {shown}?", bool):
                raise BadArguments("the user did not allow this call. Don't try it again.")
            agent.check_stop()
        seconds = tool.timeout or agent.parent.limits.tool_timeout
        if seconds is None:
            return await call(agent, tool.function, *args, **kwargs)
        with anyio.CancelScope() as scope:
            countdown = Countdown(run.activity, seconds, scope.cancel)
            try:
                return await call(agent, tool.function, *args, **kwargs)
            finally:
                countdown.cancel()
        raise BadArguments(f"{tool.name} timed out after {seconds:g} s.")

    def job_name(self, what: str) -> str:
        name = f"{self.agent.name}/{what}-{self.number}"
        self.agent.check_stop()
        self.agent.parent.check_name(name)
        return name

    async def ask(self, what: str, question: str, schema: Any) -> Any:
        flow = self.agent.parent
        return await self.attend(flow.run.session.services.make_question(flow, self.job_name(what), question, schema))

    async def attend(self, job: Job) -> Any:
        """Run a job of the agent's own, and return its output. The agent holds no slot meanwhile."""
        if isinstance(job, Wait):
            job.ends_with_function = False
        self.agent.parent.admit(job)
        try:
            result: Result[Any] = await result_of(job, self.round)
        finally:
            job.cancel()
        if result.status == "cancelled":
            raise Failure("cancelled", STOPPED)
        if not result.ok:
            raise BadArguments(result.error)
        return result.output


def _capped(text: str, cap: int | None) -> str:
    if cap is None or len(text) <= cap:
        return text
    return f"{text[:cap]}\n[Cut: this is the first {cap:,} of {len(text):,} characters.]"


async def ask_user(question: str, context: ToolContext) -> str:
    """Ask the user a question, and wait for the answer. Use it only when you can't go on without one.

    Args:
        question: One question that makes sense on its own.
    """
    return str(await context._call.ask("ask", question, None))
