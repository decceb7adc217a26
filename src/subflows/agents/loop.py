"""The agent job: a model in a loop with its tools."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import anyio

from subflows.agents import conversations
from subflows.agents.answers import OutputError, read_answer
from subflows.agents.schemas import RemoteSchema, Schema
from subflows.agents.tools import BadArguments, Tool, ToolContext
from subflows.core.calls import call
from subflows.core.errors import describe
from subflows.core.flows import Flow
from subflows.core.jobs import STOPPED, Failure, Job
from subflows.core.results import Result
from subflows.core.tasks import Signal
from subflows.core.values import as_text
from subflows.models.protocol import EMIT_RESULT, Message, Model, Reply, Request, Resources


@dataclass(frozen=True, slots=True)
class Settings:
    """What the call, its profile and the session add up to. Jobs that set nothing themselves share one."""

    model: Model
    model_name: str | None
    system: str | None
    reasoning: str | None
    tools: Mapping[str, Tool]
    definitions: Sequence[Mapping[str, Any]]
    runner: Callable[[Request], Any] | None
    resources: Resources


class Agent(Job):
    """Has no task until its first slot, so a queued agent costs only this object."""

    kind = "agent"
    parent: Flow

    __slots__ = ("has_slot", "messages", "prompt", "schema", "settings", "text", "timeout", "wants_slot", "woken")

    def __init__(
        self,
        flow: Flow,
        name: str,
        prompt: str,
        schema: Schema[Any] | RemoteSchema | None,
        settings: Settings,
        history: Sequence[Message],
        timeout: float | None,
    ) -> None:
        super().__init__(flow.run, flow, name)
        self.prompt = prompt
        self.schema = schema
        self.settings = settings
        self.messages = history
        self.timeout = timeout
        self.text: str | None = None  # None until the model has answered once
        self.wants_slot = False
        self.has_slot = False
        self.woken: Signal | None = None

    @property
    def id(self) -> str | None:
        return None if self.settings.runner else f"{self.run.id}:{self.path}"

    def launch(self) -> None:
        self.parent.gate.request(self, self.order)

    def granted(self) -> None:
        self.has_slot = True
        if self.woken is None:
            self.start(self.timeout)
        else:
            self.woken.set()

    def release(self) -> None:
        self.wants_slot = False
        if self.has_slot:
            self.has_slot = False
            self.parent.gate.release()

    def worked(self) -> None:
        self.release()
        self.settle()

    def halt(self) -> None:
        self.wants_slot = False
        super().halt()

    def stop(self) -> None:
        super().stop()
        if self.wants_slot:
            self.cancel(STOPPED)

    def outcome(self, text: str | None = None, resumable: bool = False) -> Result[Any]:
        return super().outcome(self.text, self.text is not None and self.settings.runner is None)

    async def work(self) -> Any:
        limits = self.parent.limits
        self.messages = messages = [*self.messages, {"role": "user", "content": self.prompt}]
        turns = repairs = 0
        while True:
            reply = await self.ask()
            turns += 1
            text, calls = reply.text or "", reply.tool_calls
            if calls and self.schema is not None:
                # An answer given beside other calls was written without their results, so it is dropped.
                answers = [call.arguments for call in calls if call.name == EMIT_RESULT]
                calls = [call for call in calls if call.name != EMIT_RESULT]
                if not calls:
                    text = "\n".join(dict.fromkeys(answers))
            self.text = text or self.text or ""
            messages.append(conversations.assistant(text, calls, reply, messages))
            if reply.finish == "length":
                raise Failure("output", "the reply was cut off at the length limit. Ask for less, or raise the limit.")
            if reply.finish == "refusal":
                raise Failure("provider", f"the model refused to answer{': ' + text[:300] if text else '.'}")

            last = turns == limits.max_turns or self.settings.runner is not None
            if calls:
                if last:
                    raise Failure("turns", f"no answer after {turns} turns (max_turns). Narrow the task, or raise it.")
                await self.use_tools(messages)
            elif self.schema is None:
                self.shown = self.text = text
                return text
            else:
                try:
                    schema = self.schema
                    answer = read_answer(text, schema) if isinstance(schema, Schema) else await schema.read(text)
                except OutputError as error:
                    self.run.emit("output.rejected", self, None, {"error": str(error)})
                    if last or repairs == limits.output_retries:
                        raise Failure("output", str(error)) from None
                    repairs += 1
                    messages.append({"role": "user", "content": f"{error}\n{_TRY_AGAIN}"})
                else:
                    self.shown = answer.json
                    return answer.value

    async def ask(self) -> Reply:
        """One request, in one slot."""
        if not self.has_slot and not self.stopping:
            self.woken = self.run.tasks.signal()
            self.parent.gate.request(self, self.order)
            await self.woken.wait()
        if self.stopping:
            raise Failure("cancelled", STOPPED)
        settings = self.settings
        request = Request(
            self.name,
            self.path,
            self.prompt,
            list(self.messages),
            settings.system,
            settings.model_name,
            settings.reasoning,
            None if self.schema is None else self.schema.json_schema,
            settings.definitions,
            self.parent.limits.max_output_tokens,
            resources=settings.resources,
        )
        try:
            if settings.runner is None:
                reply = await settings.model.complete(request)
            else:
                reply = await call(self, settings.runner, request)
                reply = reply if isinstance(reply, Reply) else Reply(as_text(reply))
        except Failure:
            raise
        except Exception as error:
            raise Failure("exception" if settings.runner else "provider", describe(error), error) from None
        finally:
            self.release()
        if not isinstance(reply, Reply):
            raise Failure("provider", f"a model's `complete` must return a subflows.Reply, not {type(reply).__name__}.")
        if reply.usage is not None:
            self.spend(reply.usage)
        return reply

    async def use_tools(self, messages: list[Message]) -> None:
        if self.stopping:
            raise Failure("cancelled", STOPPED)
        calls = conversations.unanswered(messages)
        results: dict[str, str] = {}
        try:
            if len(calls) == 1:
                await self.use_tool(calls[0], results)
            else:
                async with anyio.create_task_group() as group:
                    for each in calls:
                        group.start_soon(self.use_tool, each, results)
        finally:
            messages.extend(conversations.tool_result(c, results[c["id"]]) for c in calls if c["id"] in results)

    async def use_tool(self, tool_call: dict[str, Any], results: dict[str, str]) -> None:
        name, arguments = tool_call["function"]["name"], tool_call["function"]["arguments"]
        run, tools = self.run, self.settings.tools
        about = {"tool": name, "call_id": tool_call["id"]}
        run.emit("tool.started", self, None, {**about, "arguments": arguments})
        error: str | None = "cancelled"
        try:
            if name not in tools:
                raise BadArguments(f"there is no tool {name!r}. Your tools: {', '.join(tools) or 'none'}.")
            args, kwargs = tools[name].bind(arguments, ToolContext(run.id, self.path, run.host.owner, run.deps))
            results[tool_call["id"]] = as_text(await call(self, tools[name].function, *args, **kwargs))
            error = None
        except Failure:  # the job was stopped before this call got a thread
            pass
        except (Exception, SystemExit) as raised:
            error = str(raised) if isinstance(raised, BadArguments) else describe(raised)
            results[tool_call["id"]] = f"Error: {error}"
        finally:
            run.emit("tool.ended", self, None, {**about, "error": error})


_TRY_AGAIN = "Answer again, with the whole corrected value as JSON and nothing else."
