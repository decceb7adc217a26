"""The agent job: a model in a loop with its tools."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import anyio

from subflows.agents import conversations
from subflows.agents.answers import OutputError, read_answer
from subflows.agents.schemas import Answer, Invalid, RemoteSchema, Schema, schema_digest
from subflows.agents.settings import Settings
from subflows.agents.tools import BadArguments, ToolContext
from subflows.core.calls import call
from subflows.core.errors import describe
from subflows.core.flows import Flow
from subflows.core.jobs import STOPPED, Failure, Job
from subflows.core.journal import JobRow
from subflows.core.replay import INVALID
from subflows.core.requests import digest, digest_value, fingerprint
from subflows.core.results import Result
from subflows.core.tasks import Signal
from subflows.core.values import as_text
from subflows.models.protocol import EMIT_RESULT, Message, Reply, Request


class Agent(Job):
    """Has no task until its first slot, so a queued agent costs only this object."""

    kind = "agent"
    parent: Flow

    __slots__ = (
        "fingerprint", "has_slot", "history", "key", "messages", "prompt", "schema", "settings", "stored", "text",
        "timeout", "wants_slot", "woken",
    )  # fmt: skip

    def __init__(
        self,
        flow: Flow,
        name: str,
        prompt: str,
        schema: Schema[Any] | RemoteSchema | None,
        settings: Settings,
        history: Sequence[Message] = (),
        timeout: float | None = None,
        key: str = "",
    ) -> None:
        super().__init__(flow.run, flow, name)
        self.prompt = prompt
        self.schema = schema
        self.settings = settings
        self.history = history
        self.messages: list[Message] | None = None  # the history, the prompt, and all that has followed
        self.key = key
        self.fingerprint: str | None = None
        self.stored: JobRow | None = None  # a completed row that is still being validated
        self.timeout = timeout
        self.text: str | None = None  # None until the model has answered once
        self.wants_slot = False
        self.has_slot = False
        self.woken: Signal | None = None

    @property
    def id(self) -> str | None:
        return None if self.settings.runner else f"{self.run.id}:{self.path}"

    def request(self) -> str:
        if self.fingerprint is None:
            history = digest_value(conversations.essence(self.history)) if self.history else ""
            parts = (digest(self.prompt), schema_digest(self.schema), *self.settings.digests, history, self.key)
            self.fingerprint = fingerprint("agent", *parts)
        return self.fingerprint

    def describe(self, row: JobRow) -> None:
        if self.stored is not None:
            row.status, row.data, row.messages = self.stored.status, self.stored.data, self.stored.messages
            return
        row.messages = self.messages
        settings = self.settings
        if settings.runner is not None:
            row.data["runner"] = True
        if settings.system or settings.model_name or settings.reasoning:
            row.data["settings"] = (settings.system, settings.model_name, settings.reasoning)

    def restore(self, row: JobRow) -> bool:
        if row.status != "completed":
            # It goes on from its last finished turn, unless the conversation itself is what failed.
            if row.messages and row.data.get("error_kind") not in ("output", "turns") and not self.settings.runner:
                self.messages = conversations.unfinished(row.messages)
                self.text = conversations.last_text(self.messages[len(self.history) :])
            return False
        if isinstance(self.schema, RemoteSchema):
            assert self.run.replay is not None
            self.stored, self.reused, self.rank = row, True, row.data["rank"]
            self.run.replay.checking.add(self)
            self.start()
            return True
        try:
            output = row.data["output"] if self.schema is None else self.schema.validate(row.data["output"]).value
        except Invalid:
            self.reason = INVALID
            return False
        self.messages, self.text = row.messages, conversations.last_text(row.messages or ())
        return self.serve(row, output)

    async def check_stored(self, row: JobRow) -> Answer[Any] | None:
        assert isinstance(self.schema, RemoteSchema)
        assert self.run.replay is not None
        try:
            answer = await self.schema.read(row.data["output"])
        except OutputError:
            self.stored, self.reused, self.rank, self.reason = None, False, 0, INVALID
            return None
        finally:
            self.run.replay.checking.discard(self)
        self.messages, self.text, self.shown = row.messages, conversations.last_text(row.messages or ()), answer.json
        if not self.halted:
            self.stored = None
        return answer

    async def checkpoint(self) -> None:
        """Commit the conversation so far, so that no crash repeats a finished turn."""
        if self.run.journal is not None:
            done = self.run.tasks.signal()
            self.run.journal.commit(self, done.set)
            await done.wait()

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
        if self.stored is not None and (stored := await self.check_stored(self.stored)) is not None:
            return stored.value
        limits = self.parent.limits
        turns = repairs = 0
        if self.messages is None:
            self.messages = [*self.history, {"role": "user", "content": self.prompt}]
        else:
            roles = [message["role"] for message in self.messages[len(self.history) + 1 :]]
            turns, repairs = roles.count("assistant"), roles.count("user")
            if conversations.unanswered(self.messages):
                self.release()
                await self.use_tools(self.messages)
        messages = self.messages
        while True:
            reply = await self.ask(messages)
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

            last = _reached(turns, limits.max_turns) or self.settings.runner is not None
            if calls:
                if last:
                    raise Failure("turns", f"no answer after {turns} turns (max_turns). Narrow the task, or raise it.")
                await self.checkpoint()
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
                    if last or _reached(repairs, limits.output_retries):
                        raise Failure("output", str(error)) from None
                    repairs += 1
                    messages.append({"role": "user", "content": f"{error}\n{_TRY_AGAIN}"})
                    await self.checkpoint()
                else:
                    self.shown = answer.json
                    return answer.value

    async def ask(self, messages: list[Message]) -> Reply:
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
            list(messages),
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
        if len(calls) == 1:
            await self.use_tool(calls[0], messages)
        else:
            async with anyio.create_task_group() as group:
                for each in calls:
                    group.start_soon(self.use_tool, each, messages)
        conversations.sort_results(messages)
        await self.checkpoint()

    async def use_tool(self, tool_call: dict[str, Any], messages: list[Message]) -> None:
        name, arguments = tool_call["function"]["name"], tool_call["function"]["arguments"]
        run, tools = self.run, self.settings.tools
        about = {"tool": name, "call_id": tool_call["id"]}
        run.emit("tool.started", self, None, {**about, "arguments": arguments})
        error: str | None = "cancelled"
        try:
            if name not in tools:
                raise BadArguments(f"there is no tool {name!r}. Your tools: {', '.join(tools) or 'none'}.")
            args, kwargs = tools[name].bind(arguments, ToolContext(run.id, self.path, run.host.owner, run.deps))
            value = await call(self, tools[name].function, *args, **kwargs)
            messages.append(conversations.tool_result(tool_call, as_text(value)))
            error = None
        except Failure:  # the job was stopped before this call got a thread
            pass
        except (Exception, SystemExit) as raised:
            error = str(raised) if isinstance(raised, BadArguments) else describe(raised)
            messages.append(conversations.tool_result(tool_call, f"Error: {error}"))
        finally:
            run.emit("tool.ended", self, None, {**about, "error": error})


def _reached(count: int, cap: int | None) -> bool:
    return cap is not None and count >= cap


_TRY_AGAIN = "Answer again, with the whole corrected value as JSON and nothing else."
