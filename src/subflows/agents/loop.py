"""The agent job: a model in a loop with its tools."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from subflows.agents import conversations
from subflows.agents.calling import Caller
from subflows.agents.compaction import compact, visible
from subflows.agents.settings import Settings
from subflows.agents.tool_calls import Round
from subflows.core.fingerprints import digest, digest_value, join_digests
from subflows.core.flows import Flow
from subflows.core.jobs import Failure
from subflows.core.journal import JobRow
from subflows.core.replay import INVALID
from subflows.core.results import Result
from subflows.models.endpoints import Endpoint
from subflows.models.protocol import EMIT_RESULT, Message, Reply, Request
from subflows.schemas.answers import OutputError, read_answer
from subflows.schemas.compiler import Answer, Invalid, RemoteSchema, Schema, schema_digest
from subflows.tools.work_folders import WorkFolder


class Agent(Caller):
    kind = "agent"

    __slots__ = ("_fingerprint", "attachments", "folder", "history", "key", "messages", "prompt", "schema", "stored")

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
        attachments: Sequence[dict[str, Any]] = (),
    ) -> None:
        super().__init__(flow, name, settings, timeout)
        self.prompt = prompt
        self.schema = schema
        self.history = history
        self.attachments = attachments
        self.messages: list[Message] | None = None  # the history, the prompt, and all that has followed
        self.key = key
        self._fingerprint: str | None = None
        self.stored: JobRow | None = None  # a completed row that is still being validated
        self.folder: WorkFolder | None = None

    @property
    def id(self) -> str | None:
        return None if self.settings.runner else f"{self.run.id}:{self.path}"

    def fingerprint(self) -> str:
        if self._fingerprint is None:
            history = digest_value(conversations.essence(self.history)) if self.history else ""
            parts = (digest(self.prompt), schema_digest(self.schema), *self.settings.digests, history, self.key)
            self._fingerprint = join_digests("agent", *parts, digest_value(self.attachments or None))
        return self._fingerprint

    def row(self, attempt: int) -> JobRow:
        if self.stored is not None:
            return dataclasses.replace(self.stored, attempt=attempt, position=self.order)
        row, settings = super().row(attempt), self.settings
        row.messages = self.messages
        row.system, row.model, row.reasoning = settings.system, settings.model_name, settings.reasoning
        row.is_runner = settings.runner is not None
        row.retrying = self.retrying
        return row

    def restore(self, row: JobRow) -> bool:
        if row.status != "completed":
            # It goes on from its last finished turn, unless the conversation itself is what failed.
            if row.messages and row.error_kind not in _DEAD_ENDS and not self.settings.runner:
                refused = row.error_kind == "provider"
                self.messages = conversations.unfinished(row.messages) if refused else row.messages
                self.text = conversations.last_text(self.messages[len(self.history) :])
            return False
        if isinstance(self.schema, RemoteSchema):
            assert self.run.replay is not None
            self.stored, self.reused, self.rank = row, True, row.rank
            self.run.replay.checking.add(self)
            self.start()
            return True
        try:
            output = (row.output or "") if self.schema is None else self.schema.validate(row.output or "").value
        except Invalid:
            self.reason = INVALID
            return False
        self.messages, self.text = row.messages, conversations.last_text(row.messages or ())
        self.serve(row, output)
        return True

    async def check_stored(self, row: JobRow) -> Answer[Any] | None:
        assert isinstance(self.schema, RemoteSchema)
        assert self.run.replay is not None
        try:
            answer = await self.schema.read(row.output or "")
        except OutputError:
            self.stored, self.reused, self.rank, self.reason = None, False, 0, INVALID
            return None
        finally:
            self.run.replay.checking.discard(self)
        self.messages, self.text, self.shown = row.messages, conversations.last_text(row.messages or ()), answer.json
        if not self.halted:
            self.stored = None
        return answer

    def on_task_done(self) -> None:
        if self.folder is not None:
            self.folder.close(may_go_on=self.failure is not None and self.failure.kind not in _DEAD_ENDS)
        super().on_task_done()

    def outcome(self, text: str | None = None, resumable: bool = False) -> Result[Any]:
        return super().outcome(self.text, self.text is not None and self.settings.runner is None)

    async def work(self) -> Any:
        if self.stored is not None and (stored := await self.check_stored(self.stored)) is not None:
            return stored.value
        limits = self.parent.limits
        turns = repairs = 0
        reply = None
        if self.messages is None:
            opening: Message = {"role": "user", "content": self.prompt}
            if self.attachments:
                opening["attachments"] = self.attachments
            self.messages = [*self.history, opening]
        else:
            if len(conversations.unfinished(self.messages)) < len(self.messages):  # the answer came with the cancel
                said = self.messages.pop()
                reply = Reply(said["content"], extra=said)
            roles = [message["role"] for message in self.messages[len(self.history) + 1 :]]
            turns, repairs = roles.count("assistant"), roles.count("user")
            if reply or conversations.unanswered(self.messages):
                self.release()
                self.begin(self.timeout)
            if conversations.unanswered(self.messages):
                await self.use_tools(self.messages)
        messages = self.messages
        while True:
            if reply is None:
                if self.settings.compact:
                    await compact(self, messages)
                reply = await self.ask(self.next_request(messages))
            turns += 1
            text, calls = reply.text or "", reply.tool_calls
            if calls and self.schema is not None:
                # An answer given beside other calls was written without their results, so it is dropped.
                answers = [call.arguments for call in calls if call.name == EMIT_RESULT]
                calls = [call for call in calls if call.name != EMIT_RESULT]
                if not calls:
                    text = "\n".join(dict.fromkeys(answers))
            self.text = text or self.text or ""
            if reply.finish == "stop" or not self.halted:  # or a resume would take it for a whole answer
                messages.append(conversations.assistant(text, calls, reply, messages))
            if reply.finish == "length":
                raise Failure("output", "the reply was cut off at the length limit. Ask for less, or raise the limit.")
            if reply.finish == "refusal":
                raise Failure("provider", f"the model refused to answer{': ' + text[:300] if text else '.'}")

            reply = None
            last = _reached(turns, limits.max_turns) or self.settings.runner is not None
            if calls:
                if last:
                    raise Failure("turns", f"no answer after {turns} turns (max_turns). Narrow the task, or raise it.")
                await self.commit()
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
                    await self.commit()
                else:
                    self.shown = answer.json
                    return answer.value

    def next_request(self, messages: list[Message]) -> Request:
        settings = self.settings
        return Request(
            self.name,
            self.path,
            self.prompt,
            visible(messages, len(self.history)) if settings.compact or self.history else list(messages),
            settings.system,
            settings.model_name,
            settings.reasoning,
            None if self.schema is None else self.schema.json_schema,
            settings.definitions,
            self.parent.limits.max_output_tokens,
            resources=settings.resources,
        )

    @property
    def has_attachments(self) -> bool:
        return bool(self.attachments or (self.history and any("attachments" in message for message in self.history)))

    async def expand_attachments(self, request: Request, endpoint: Endpoint) -> Request:
        from subflows.agents.attachments import expand

        messages = await expand(request.messages, self.run, await endpoint.info(request.resources))
        return dataclasses.replace(request, messages=messages)

    def estimate(self, request: Request, endpoint: Endpoint) -> int:
        if not self.has_attachments:
            return super().estimate(request, endpoint)
        from subflows.agents.attachments import tokens

        return super().estimate(request, endpoint) + tokens(request.messages, endpoint.name)

    async def use_tools(self, messages: list[Message]) -> None:
        self.check_stop()
        await Round(self, messages).run()
        await self.commit()


def _reached(count: int, cap: int | None) -> bool:
    return cap is not None and count >= cap


_DEAD_ENDS = ("output", "turns")
_TRY_AGAIN = "Answer again, with the whole corrected value as JSON and nothing else."
