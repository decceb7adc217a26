"""The primary model of `subflows ask`: a conversation that sleeps while its workflows run."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable, Iterable
from typing import Any

import anyio.to_thread

from subflows.agents import conversations
from subflows.cli import terminal
from subflows.cli.questions import Attendant
from subflows.core.errors import LimitError, ProviderError, SubflowsError, UsageError, error_text
from subflows.core.results import Usage
from subflows.models.callers import Caller
from subflows.models.protocol import Message, Reply, Request
from subflows.session import Session, parts_of
from subflows.toolkit import Toolkit
from subflows.tools.functions import BadArguments, Tool, ToolContext

SYSTEM = (
    "You carry out the user's task by directing subagents. Write one script and start it with start_workflow; if it "
    "is refused or fails, correct it. Then end your turn: a notification will wake you when the run ends. If the "
    "result in it is cut short, read the rest with get_workflow. Your last message is all that the user sees, so "
    "make it the whole answer. The user can't reply to you, but a script can put questions to them with ctx.ask."
)


class Unanswered(Exception):
    """The runs wait for answers that nobody here can give."""


class Primary:
    """Not an agent job: it must outlive the runs that it starts, and its tools must stay out of scripts' reach."""

    def __init__(self, session: Session, toolkit: Toolkit, readers: Iterable[Callable[..., Any]], system: str) -> None:
        self.session = session
        self.toolkit = toolkit
        self.attendant = Attendant(session)
        self.readers = {tool.name: tool for tool in map(Tool, readers)}
        self.system = system
        self.messages: list[Message] = []
        self.turns = 0
        self.usage = Usage()
        self.scripts: dict[str, str] = {}
        """The source of each run that it wrote."""
        self.seen_ended: set[str] = set()

    async def tell(self, text: str) -> str:
        """One message to the model, and its answer once it has finished calling tools."""
        self.messages.append({"role": "user", "content": text})
        while True:
            reply = await self._complete(text)
            said = reply.text or ""
            # Some providers refuse a conversation that holds an empty message.
            shown = said if said or reply.tool_calls else "(waiting)"
            self.messages.append(conversations.assistant(shown, reply.tool_calls, reply, self.messages))
            if not reply.tool_calls:
                return said
            for call in conversations.unanswered(self.messages):
                result = await self._use(call["function"]["name"], call["function"]["arguments"], call["id"])
                self.messages.append(conversations.tool_result(call, result))

    async def _complete(self, prompt: str) -> Reply:
        parts = parts_of(self.session)
        limits, registry = parts.limits, parts.registry
        if self.turns == limits.max_turns:
            raise LimitError(f"the model had no answer after {self.turns} turns. Raise --max-turns, or ask for less.")
        self.turns += 1
        request = Request(
            "primary",
            "primary",
            prompt,
            list(self.messages),
            self.system,
            tools=[*self.toolkit.definitions, *(tool.definition for tool in self.readers.values())],
            max_output_tokens=limits.max_output_tokens,
            resources=registry.client.resources,
        )
        caller = _TerminalCaller.outside_runs(parts.state)
        try:
            reply = await registry.client.call(registry.default.endpoint, request, caller)
        except SubflowsError:
            raise
        except Exception as error:
            raise ProviderError(error_text(error)) from error
        finally:
            self.usage += caller.usage
        if reply.finish == "length":
            raise LimitError("the model's reply was cut off at the length limit. Raise --max-output-tokens.")
        if reply.finish == "refusal":
            raise ProviderError(f"the model refused: {terminal.one_line(reply.text or 'it gave no reason.')}")
        return reply

    async def _use(self, name: str, arguments: str, call_id: str) -> str:
        if name in self.readers:
            return await self._read(self.readers[name], arguments)
        text = await self.toolkit.call(name, arguments, call_id)
        answer = json.loads(text)
        if answer.get("status") == "paused" and "questions" in answer:  # they are for the user, not for the model
            if not await self.attendant.attend(answer["id"]):
                raise Unanswered
            return await self._use(name, arguments, call_id)
        if answer.keys() == {"error"}:
            terminal.say(f"{name}: {terminal.one_line(answer['error'], 400)}")
        elif name == "start_workflow" and "id" in answer:
            terminal.say(f"{answer['id']} started")
            if source := json.loads(arguments).get("script"):
                self.scripts[answer["id"]] = source
        elif "result" in answer and answer["status"] in ("completed", "failed"):
            self.seen_ended.add(answer["id"])
        return text

    async def _read(self, tool: Tool, arguments: str) -> str:
        terminal.say(f"{tool.name} {terminal.one_line(arguments)}")
        try:
            _, given = tool.bind(arguments, ToolContext("", "primary", None, None))
            value = await anyio.to_thread.run_sync(lambda: tool.function(**given), abandon_on_cancel=True)
            return str(await value if inspect.isawaitable(value) else value)
        except (BadArguments, UsageError) as error:
            return f"Error: {error}"


class _TerminalCaller(Caller):
    usage = Usage()

    def on_usage(self, usage: Usage) -> None:
        self.usage += usage

    def on_retry(self, error: Exception, seconds: float, fallback: str | None) -> None:
        terminal.say(f"retrying   in {seconds:.1f} s: {terminal.one_line(error_text(error))}")
