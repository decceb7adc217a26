"""The agent job: a model in a loop with its tools."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import anyio

from subflows.agents.acp.agent import ACPAgent
from subflows.agents.conversation import compaction, conversations, retracing
from subflows.agents.conversation.earlier import Doubt, read_conversation, why_never_served
from subflows.agents.loop import runners
from subflows.agents.loop.calling import JobCaller, Outdated
from subflows.agents.settings import Settings
from subflows.agents.tool_calls.recovery import with_calls_as_meant
from subflows.agents.tool_calls.rounds import Repeats, Round
from subflows.core.details import AgentDetails
from subflows.core.fingerprints import digest, digest_value, join_digests
from subflows.core.jobs.calls import call
from subflows.core.jobs.messages import ONE_TURN, Inboxes, Letter, Recipient
from subflows.core.jobs.states import STOPPED, Failure, JobState
from subflows.core.jobs.tree import Flow, Job
from subflows.core.results import Result
from subflows.core.rows import INVALID, JobRow
from subflows.core.scheduling.slots import Slot
from subflows.core.sessions.state import session_of
from subflows.core.values import explain
from subflows.models.protocol import EMIT_RESULT, Message, Reply, Request, ToolCall
from subflows.schemas.answers import OutputError, read_answer
from subflows.schemas.compiler import Answer, Invalid, RemoteSchema, Schema, schema_digest
from subflows.tools.files.footprints import Footprint
from subflows.tools.job_files import JobFiles
from subflows.tools.work_folders import WorkFolder

_DEAD_ENDS = ("output", "turns")
"""Failures of the conversation itself, which a resume therefore starts afresh."""
_LONGEST_REASON = 2000


class _NoAnswer(OutputError):
    """A whole reply that is neither an answer nor a call."""


class Agent(Recipient):
    """Has no task until its first slot, so a queued agent is only this object."""

    kind = "agent"
    parent: Flow

    __slots__ = (
        "_doubt", "_fingerprint", "_repeats", "attachments", "caller", "cuts", "files", "folder", "footprint",
        "history", "key", "letters", "messages", "prompt", "row_id", "schema", "settings", "stored", "text", "timeout",
    )  # fmt: skip

    def __init__(
        self,
        flow: Flow,
        name: str,
        prompt: str,
        schema: Schema[Any] | RemoteSchema | None,
        settings: Settings,
        history: Sequence[Message] = (),
        attachments: Sequence[dict[str, Any]] = (),
        timeout: float | None = None,
        key: str = "",
    ) -> None:
        Job.__init__(self, flow.run, flow, name)  # `super()` would cost each job a hundredth of its time
        self.prompt = prompt
        self.schema = schema
        self.settings = settings
        self.history = history
        self.attachments = attachments
        self.cuts = ()
        self.timeout = timeout
        self.key = key
        self.messages: list[Message] | None = None  # the history, the prompt, and all that has followed
        self.letters: tuple[int, ...] = ()  # the numbers of the messages that were sent to it, and are among those
        self.text: str | None = None  # the model's latest; None until it has answered once
        self.row_id: int | None = None  # set if its conversation is only in the store
        self.stored: JobRow | None = None  # a completed row that is still being validated
        self.caller: JobCaller | None = None  # exists while the job has a task
        self.folder: WorkFolder | None = None
        self.files: JobFiles | None = None  # exists while it works with tools, a runner or a workspace
        self.footprint: str | None = None  # packed, at any other time
        self._doubt: Doubt | None = None
        self._fingerprint: str | None = None
        self._repeats: Repeats | None = None

    @property
    def id(self) -> str | None:
        return None if self.settings.runner else f"{self.run.id}:{self.path}"

    @property
    def is_resumable(self) -> bool:
        """Whether `resume=` takes its conversation, once it has settled."""
        return self.settings.runner is None and (self.reused or conversations.has_reply(self.messages or ()))

    @property
    def model_label(self) -> str:
        settings = self.settings
        if settings.runner is not None:
            return f"profile {settings.profile}"
        return settings.model_name or settings.model.traits.name or type(settings.model.model).__name__

    @property
    def has_effects(self) -> bool:
        return self.settings.has_own_tools

    # Messages

    @property
    def _has_one_turn(self) -> bool:
        return self.settings.runner is not None and not isinstance(self.settings.runner, ACPAgent)

    def refuses_messages(self) -> str | None:
        if self.ending is not None:
            return f"it has settled as {self.ending.status}"
        if self.shown is not None or self.stored is not None:
            return "it has given its answer"
        if self.interruption is not None or self.failure is not None:
            return "it is being stopped"
        return ONE_TURN if self._has_one_turn else None

    def unread(self) -> list[Letter]:
        return [letter for letter in self.run.local(Inboxes).get(self.path, ()) if letter.number not in self.letters]

    def _read_letters(self, messages: list[Message]) -> None:
        while self.claim is None and (unread := self.unread()):  # a request that is in a batch must stay as it is
            messages.append({"role": "user", "content": unread[0].text})
            self.letters += (unread[0].number,)
            self.run.emit("message", self, None, {"text": unread[0].text})

    @property
    def is_sending(self) -> bool:
        return self.caller is not None and self.caller.in_flight

    # Stored results

    def fingerprint(self) -> str:
        if self._fingerprint is None:
            history = digest_value(conversations.essence(self.history)) if self.history else ""
            parts = (digest(self.prompt), schema_digest(self.schema), *self.settings.digests, history, self.key)
            rare = (digest_value(self.attachments or None), digest_value(self.settings.sampling))
            self._fingerprint = join_digests("agent", *parts, *rare, *self.settings.later_digests)
        return self._fingerprint

    def row(self, attempt: int) -> JobRow:
        if self.stored is None:
            return Job.row(self, attempt)
        row = dataclasses.replace(self.stored, attempt=attempt, position=self.order, created_at=self.created_at)
        # With no footprint it is only a reference, which nothing is served from.
        return row.with_details(footprint=None if attempt else row.details.footprint)

    def details(self) -> AgentDetails:
        settings = self.settings
        details = AgentDetails(
            self.messages,
            settings.system,
            settings.model_name,
            settings.reasoning,
            settings.private_model,
            self.text,
            has_effects=settings.has_own_tools,
            is_runner=settings.runner is not None,
            retrying=self.caller is not None and self.caller.retrying,
            cuts=self.cuts,
            claim=self.claim,
            letters=self.letters,
            footprint=self.footprint if self.files is None else self.files.footprint.pack(),
        )
        if self.ending is None:
            details.note_inbox(takes_messages=not self._has_one_turn, is_by_model=self.is_by_model)
        return details

    def restore(self, row: JobRow) -> bool:
        if row.status != "completed":
            self._restore_turns(row)
            return False
        self.reason = why_never_served(row, self.settings)
        if self.reason is not None and not AgentDetails.of(row).letters:
            return False
        self._doubt = Doubt.about(self, self.settings, row)
        must_check = self._doubt is not None or (AgentDetails.of(row).letters and not row.attempt)
        if must_check or isinstance(self.schema, RemoteSchema) or self.settings.validate:  # that takes a task
            assert self.run.replay is not None
            self.stored, self.reused, self.rank = row, True, row.rank
            self.run.replay.checking.add(self)
            self._make_caller(has_slot=False)
            self.spawn()
            return True
        try:
            output = row.output if self.schema is None else self.schema.validate(row.output or "").value
        except Invalid:
            self.reason = INVALID
            return False
        self._take_over(row)
        self.serve(row, output)
        return True

    def _take_over(self, row: JobRow) -> None:
        kept = row.details
        self.messages, self.text, self.cuts, self.footprint = kept.messages, kept.text, kept.cuts, kept.footprint
        self.letters = _letters_of(row)
        if row.details.messages is None:
            self.row_id = row.id
        if row.attempt == 0 and row.usage.cost:
            self.run.save(reuse=row.usage.cost)

    def size(self) -> int:
        said = sum(len(message["content"] or "") for message in self.messages or ())
        attached: int = sum(reference["size"] for reference in self.attachments)
        return max(said, len(self.prompt) + len(self.shown or "")) + attached

    def drop_request(self, row_id: int) -> None:
        if self.messages is not None and self.stored is None:
            self.row_id = row_id
        self.prompt, self.history, self.messages = "", (), None
        if self.settings.system is not None or self.settings.validate is not None:
            self.settings = self.settings.without_request

    def _restore_turns(self, row: JobRow) -> None:
        """An unfinished agent goes on from its last finished turn."""
        if not row.details.messages or self.settings.real_model is not None:  # a dry run must not make its open calls
            return
        if row.error_kind in _DEAD_ENDS or self.settings.runner:
            self._go_back(row, keeps_turns=False)
            return
        if row.error_kind == "provider":
            row = row.with_details(messages=conversations.unfinished(row.details.messages))
        doubt = Doubt.about(self, self.settings, row)
        if doubt is not None and not doubt.may_be_followed:
            self._go_back(row, keeps_turns=retracing.can_retrace(self.settings))
        else:
            self.messages, self.footprint, self.letters = row.details.messages, row.details.footprint, _letters_of(row)
            self._doubt = doubt
        if self.messages is None:
            return
        self.cuts, self.claim = row.details.cuts, AgentDetails.of(row).claim
        self.text = conversations.last_text(self.messages[len(self.history) :])

    def _go_back(self, row: JobRow, *, keeps_turns: bool) -> None:
        """Start again from its prompt, with the row's turns ahead of it, or only the messages that it was sent."""
        self.messages = self.footprint = None
        if row.details.messages and (keeps_turns or AgentDetails.of(row).letters):
            self.messages, footprint = retracing.start(row, len(self.history), keeps_turns=keeps_turns)
            self.footprint, self.letters = footprint.pack(), _letters_of(row)

    async def _read_stored(self, row: JobRow) -> Answer[Any] | None:
        text = row.output or ""
        try:
            answer = await self.schema.read(text) if isinstance(self.schema, RemoteSchema) else self._read(text)
            await self._validate(answer.value)
        except OutputError:
            self.reason = INVALID
            return None
        return answer

    async def _check_stored(self, row: JobRow) -> tuple[Answer[Any] | None, bool]:
        """Its answer if that may stand, and whether it does. If not yet, the job is set to go back."""
        assert self.run.replay is not None
        doubt, self._doubt, footprint = self._doubt, None, row.details.footprint
        try:
            answer = None if self.reason else await self._read_stored(row)
            reason = self.reason if answer is None or doubt is None else await doubt.settle()
            if reason is not None or row.details.footprint != footprint:
                await read_conversation(self, row)
        finally:
            self.run.replay.checking.discard(self)
            if doubt is not None:
                doubt.give_up()
        if answer is None or reason is not None:
            self.stored, self.reused, self.rank, self.reason = None, False, 0, reason or None
            keeps_turns = answer is not None and retracing.can_retrace(self.settings)
            self._go_back(row, keeps_turns=keeps_turns)
            return answer if keeps_turns and self.messages else None, False
        self.begin()
        self._take_over(row)
        self.shown = answer.json
        if not self.halted:
            self.stored = None
        return answer, True

    # Its first slot, and its end

    def launch(self) -> None:
        traits = self.settings.endpoint.traits
        if traits.cache_rules is not None:
            messages = self.messages or [*self.history, conversations.opening(self.prompt, self.attachments)]
            self.settings.client.prompt_cache(session_of(self.run)).expect(self, traits, self._next_request(messages))
        self.parent.gate.request(self)

    @property
    def wants_slot(self) -> bool:
        return self.ending is None

    def granted(self) -> None:
        self._make_caller(has_slot=True)
        self.spawn()

    def _make_caller(self, has_slot: bool) -> None:
        has_attachments = bool(self.attachments or (self.history and conversations.has_attachments(self.history)))
        slot = Slot(self.run.tasks, self.parent.gate, self.order, has_slot)
        self.caller = JobCaller(self, self.settings, self.timeout, has_attachments, slot)

    def stop(self) -> None:
        super().stop()
        if self.caller is not None and self.caller.in_call and not self.caller.in_flight:
            self.cancel(STOPPED)

    def on_task_done(self) -> None:
        caller, self.caller = self.caller, None
        if self.settings.endpoint.traits.cache_rules is not None or (caller is not None and caller.uses_cache):
            self.settings.client.prompt_cache(session_of(self.run)).leave(self, was_answered=self.text is not None)
        if caller is not None:
            caller.slot.release()
            if self.failure is not None and caller.cut_off_text is not None:
                self.text = caller.cut_off_text
        if self.files is not None:
            self.footprint, self.files = self.files.footprint.pack(), None
        if self.folder is not None:
            self.folder.close(may_go_on=self.failure is not None and self.failure.kind not in _DEAD_ENDS)
        self.settle()

    def outcome(self, text: str | None = None, resumable: bool = False) -> Result[Any]:
        return Job.outcome(self, self.text, self.is_resumable)

    # The loop

    async def work(self) -> Any:
        assert self.caller is not None
        row, answer = self.stored, None
        if row is not None:
            answer, is_served = await self._check_stored(row)
            if answer is not None and is_served:
                return answer.value
        settings = self.settings
        if not settings.tools and settings.runner is None and settings.workspace is None and self.footprint is None:
            return await self._converse()
        files = await self._open_files()
        is_the_same = not files.footprint.ahead or await self._retrace(files.footprint)
        if row is not None and answer is not None and is_the_same and not self.unread():
            self._begin_without_slot()
            self.reused, self.rank, self.reason, self.shown = True, row.rank, None, answer.json
            self._take_over(row.with_details(messages=self.messages))
            value = answer.value
        else:
            async with runners.at_work(self, self.caller, settings.runner, files):
                value = await self._converse()
        with anyio.CancelScope(shield=True):  # the answer is paid for
            await files.finish()
        return value

    async def _open_files(self) -> JobFiles:
        files = JobFiles(self, self.settings.workspace, self.settings.folders)
        doubt, self._doubt = self._doubt, None
        if doubt is not None and not await doubt.follow():
            self._go_back(self.row(1), keeps_turns=retracing.can_retrace(self.settings))
        if self.footprint is not None:
            files.footprint = Footprint.unpack(self.footprint)
        self.files = files
        if files.worktree is not None:
            await files.prepare()
        return files

    async def _retrace(self, footprint: Footprint) -> bool:
        """Whether each call has given what it gave."""
        assert self.messages is not None

        async def use_tools(messages: list[Message]) -> None:
            self._begin_without_slot()
            await self._use_tools(messages)
            self.check_stop()

        changed = await retracing.go_through(self.messages, footprint, self.settings, use_tools)
        if changed is not None:
            self.reason, self.claim = self.reason or f"{changed} gave another result", None
        return changed is None

    def _begin_without_slot(self) -> None:
        assert self.caller is not None
        self.caller.slot.release()
        if self.state is JobState.QUEUED:
            self.begin(self.timeout)

    async def _converse(self) -> Any:
        assert self.caller is not None
        reply = None
        if self.messages is None:
            self.messages = [*self.history, conversations.opening(self.prompt, self.attachments)]
        else:
            reply = await self._pick_up(self.messages)
        messages, schema, inboxes = self.messages, self.schema, self.run.local(Inboxes)
        while True:
            if reply is None:
                if inboxes:
                    self._read_letters(messages)
                if self.settings.compact:
                    await self._compact(messages)
                try:
                    reply = await self.caller.ask(self._next_request(messages))
                except Outdated:
                    continue
            taken, reply = reply, None
            try:
                text, calls = self._take(taken, messages)
                if calls:
                    self._check_turns(messages)
                    await self.commit()
                    await self._use_tools(messages)
                    continue
                if inboxes and self.unread():
                    await self.commit()
                    continue
                answer = await schema.read(text) if isinstance(schema, RemoteSchema) else self._read(text)
                if self.settings.validate is not None:
                    await self.commit()  # the reply is paid for, and the check may be slow
                    await self._validate(answer.value)
            except OutputError as error:
                self._ask_for_repair(error, messages)
                await self.commit()
            else:
                if inboxes and self.unread():  # it came while the answer was being checked
                    continue
                self.shown = answer.json
                if schema is None:
                    self.text = text
                return answer.value

    def _read(self, text: str) -> Answer[Any]:
        if isinstance(self.schema, Schema):
            return read_answer(text, self.schema)
        return Answer(text, text)

    async def _validate(self, output: Any) -> None:
        """Raises `OutputError` if the call's `validate` refuses it."""
        if self.settings.validate is None:
            return
        try:
            verdict = await call(self, self.settings.validate, output)
        except ValueError as error:
            raise OutputError(f"the answer was refused: {explain(error)[:_LONGEST_REASON]}") from None
        if verdict is False:
            raise OutputError("the answer was refused: `validate` returned False")

    async def _pick_up(self, messages: list[Message]) -> Reply | None:
        """Finish what an earlier attempt left half done. Returns a reply that had arrived together with its cancel."""
        reply = None
        if len(conversations.unfinished(messages)) < len(messages):
            last = messages.pop()
            reply = Reply(last["content"], extra=last)
        has_open_calls = bool(conversations.unanswered(messages))
        if reply is not None or has_open_calls:
            self._begin_without_slot()
        if has_open_calls:
            await self._use_tools(messages)
        return reply

    def _next_request(self, messages: list[Message]) -> Request:
        settings = self.settings
        may_have_summary = settings.compact or self.history
        return Request(
            self.name,
            self.path,
            self.prompt,
            compaction.visible(messages, len(self.history)) if may_have_summary else list(messages),
            settings.system,
            settings.model_name,
            settings.reasoning,
            None if self.schema is None else self.schema.json_schema,
            settings.definitions,
            self.parent.limits.max_output_tokens,
            resources=settings.client.resources,
            sampling=settings.sampling,
            workspace=None if self.files is None else self.files.path,
            deps=None if settings.runner is None else self.run.deps,
        )

    def _take(self, reply: Reply, messages: list[Message]) -> tuple[str, Sequence[ToolCall]]:
        """Add a reply to the conversation. Returns its text and its tool calls, or raises if it is not whole."""
        assert self.caller is not None
        is_unreadable_call = False
        may_have_calls = reply.tool_calls or self.settings.tools or EMIT_RESULT in (reply.text or "")
        if may_have_calls and self.settings.runner is None:
            schema = None if self.schema is None else self.schema.json_schema
            reply, is_unreadable_call = with_calls_as_meant(reply, self.settings.tools, schema)
        text, calls = reply.text or "", reply.tool_calls
        if calls and self.schema is not None:
            # An answer given beside other calls was written without their results, so it is dropped.
            answers = [call.arguments for call in calls if call.name == EMIT_RESULT]
            calls = [call for call in calls if call.name != EMIT_RESULT]
            if not calls:
                text = "\n".join(dict.fromkeys(answers))
        self.text = text or self.text or ""
        self.caller.cut_off_text = None
        if reply.finish == "stop" or not self.halted:  # or a resume would take it for a whole answer
            messages.append(conversations.assistant(text, calls, reply, messages))
            if self.settings.compact:
                compaction.note_tokens(messages[-1], reply)
        if reply.finish == "length":
            raise Failure("output", f"{conversations.CUT_OFF}. Ask for less; the host sets the limit.")
        if reply.finish == "refusal":
            raise Failure("provider", f"{conversations.REFUSED}{': ' + text[:300] if text else '.'}")
        if is_unreadable_call:
            raise _NoAnswer("a tool call arrived as text, and was not run")
        if not calls and (reply.finish == "empty" or (not text and reply.usage and reply.usage.reasoning_tokens)):
            raise _NoAnswer(conversations.NO_ANSWER)
        return text, calls

    def _count(self, role: str, messages: list[Message]) -> int:
        """How many messages of this role have followed the job's prompt. Each that was sent to it has a free turn."""
        return sum(message["role"] == role for message in messages[len(self.history) + 1 :]) - len(self.letters)

    def _is_last_turn(self, messages: list[Message]) -> bool:
        cap = self.settings.max_turns or self.parent.limits.max_turns
        return self._has_one_turn or _reached(self._count("assistant", messages), cap)

    def _check_turns(self, messages: list[Message]) -> None:
        if self._is_last_turn(messages):
            turns = self._count("assistant", messages)
            raise Failure(
                "turns", f"no answer after {turns} turns (max_turns). Narrow the task; the host sets the cap."
            )

    def _ask_for_repair(self, error: OutputError, messages: list[Message]) -> None:
        self.run.emit("output.rejected", self, None, {"error": str(error)})
        repairs = self._count("user", messages)
        if self._is_last_turn(messages) or _reached(repairs, self.parent.limits.output_retries):
            raise Failure("output", str(error)) from None
        if isinstance(error, _NoAnswer):
            advice = conversations.CALL_OR_ANSWER
        elif self.schema is None:
            advice = conversations.ANSWER_AGAIN
        else:
            advice = conversations.ANSWER_AS_JSON
        messages.append({"role": "user", "content": f"{error}\n{advice}"})

    async def _use_tools(self, messages: list[Message]) -> None:
        self.check_stop()
        self.folder = self.folder or WorkFolder(self)
        self.files = self.files or JobFiles(self, None, {})
        round = Round(self, self.settings.tools, self.folder, self.files, messages)
        await round.run()
        await self.commit()
        if round.failures or self._repeats is not None:
            self._repeats = self._repeats or Repeats()
            self._repeats.check(round)

    async def _compact(self, messages: list[Message]) -> None:
        """Summarise all before the last turn, if the next request would be too long. It is one more paid request."""
        assert self.caller is not None
        if self.claim is not None and not self.claim.is_summary:  # the request has gone already
            return
        threshold = await compaction.threshold(self.settings)
        planned = await compaction.plan(messages, len(self.history), self._next_request(messages), threshold)
        if planned is not None:
            cut, request = planned
            compaction.add_summary(messages, cut, await self.caller.ask(request, quiet=True))
            self.run.emit("job.compacted", self, None, {"messages": cut})
            await self.commit()


def _letters_of(row: JobRow) -> tuple[int, ...]:
    """Another run's get numbers that none of this run's can have."""
    letters = AgentDetails.of(row).letters
    return letters if row.attempt else tuple(range(-len(letters), 0))


def _reached(count: int, cap: int | None) -> bool:
    return cap is not None and count >= cap
