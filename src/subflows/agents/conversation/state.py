"""An agent's conversation: all that it has said, read and done, and that a resume goes on from."""

from __future__ import annotations

import dataclasses
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from subflows.agents.conversation import compaction, conversations, retracing
from subflows.agents.settings import Settings
from subflows.core.details import AgentDetails, BatchClaim
from subflows.core.jobs.messages import Inboxes, SentMessage
from subflows.core.jobs.tree import Job
from subflows.core.rows import JobRow
from subflows.models.protocol import Message, Reply, ToolCall
from subflows.tools.files.footprints import Footprint


class Conversation:
    """Invariant: while it has a `claim`, its messages stay those of the request that is in the batch."""

    __slots__ = ("claim", "cuts", "footprint", "messages", "messages_read", "prompt_at", "row_id", "text")

    def __init__(self, prompt_at: int) -> None:
        self.messages: list[Message] = []  # the history, the prompt, and all that has followed; empty until it opens
        self.prompt_at = prompt_at
        self.text: str | None = None  # the model's latest; None until it has answered once
        self.messages_read: tuple[int, ...] = ()  # the numbers of the `SentMessage`s that are among its messages
        self.cuts: tuple[str, ...] = ()  # what the model was not shown of the attachments
        self.claim: BatchClaim | None = None  # set while its next request is in a provider's batch
        self.footprint: str | None = None  # packed; out of date while the agent has its files open
        self.row_id: int | None = None  # set if its messages are only in the store

    # Turns

    def open(self, messages: list[Message]) -> None:
        self.messages = messages

    def note_text(self, text: str) -> None:
        """A reply with no text leaves the last words as they were."""
        self.text = text or self.text or ""

    def end_with(self, text: str) -> None:
        """What the agent's result is to show, even if that is empty."""
        self.text = text

    def add_reply(self, text: str, calls: Sequence[ToolCall], reply: Reply, *, notes_tokens: bool) -> None:
        message = conversations.assistant(text, calls, reply, self.messages)
        if notes_tokens:
            compaction.note_tokens(message, reply)
        self.messages.append(message)

    def take_back_reply(self) -> Reply | None:
        """The last message, if it is a reply that called no tool and has not been judged yet."""
        if not conversations.ends_with_answer(self.messages):
            return None
        last = self.messages.pop()
        return Reply(last["content"], extra=last)

    def add_from_user(self, text: str) -> None:
        self.messages.append({"role": "user", "content": text})

    def add_result(self, call: dict[str, Any], text: str) -> None:
        self.messages.append(conversations.tool_result(call, text))

    def sort_results(self) -> None:
        conversations.sort_results(self.messages)

    def add_summary(self, cut: int, reply: Reply) -> None:
        compaction.add_summary(self.messages, cut, reply)

    def count(self, role: str) -> int:
        """How many messages of this role have followed the prompt. Each that was sent to it has a free turn."""
        following = self.messages[self.prompt_at + 1 :]
        return sum(message["role"] == role for message in following) - len(self.messages_read)

    def note_cut(self, cut: str) -> bool:
        """Whether it is new. Every request expands the attachments again."""
        if cut in self.cuts:
            return False
        self.cuts += (cut,)
        return True

    def note_footprint(self, footprint: Footprint) -> None:
        self.footprint = footprint.pack()

    # Messages that were sent to it

    def unread(self, job: Job) -> list[SentMessage]:
        inbox = job.run.local(Inboxes).get(job.path, ())
        return [message for message in inbox if message.number not in self.messages_read]

    def read_inbox(self, job: Job) -> None:
        while self.claim is None and (unread := self.unread(job)):
            self.add_from_user(unread[0].text)
            self.messages_read += (unread[0].number,)
            job.run.emit("message", job, None, {"text": unread[0].text})

    # Its place in a batch

    def join_batch(self, claim: BatchClaim) -> None:
        self.claim = claim

    def leave_batch(self) -> None:
        self.claim = None

    # Stored rows

    def take_over(self, row: JobRow) -> None:
        """The agent is served from this row. Turns that it has gone through again stay as they now are."""
        stored = AgentDetails.of(row)
        self.messages = self.messages or stored.messages or []
        self.text, self.cuts, self.footprint = stored.text, stored.cuts, stored.footprint
        self.messages_read = _messages_read(row)
        if not self.messages:
            self.row_id = row.id

    def go_on_from(self, row: JobRow) -> None:
        """The agent had not finished."""
        stored = AgentDetails.of(row)
        self.messages, self.cuts, self.footprint = stored.messages or [], stored.cuts, stored.footprint
        self.messages_read = _messages_read(row)
        self.text = conversations.last_text(self.messages[self.prompt_at :])
        if stored.claim is not None:
            self.claim = dataclasses.replace(stored.claim, is_of_this_run=row.attempt > 0)

    def go_back(self, row: JobRow, *, keeps_turns: bool) -> None:
        """Start again from the prompt, with the row's turns ahead of it, or only the messages that it was sent."""
        stored = AgentDetails.of(row)
        self.messages, self.text, self.footprint = [], None, None
        if not keeps_turns:
            self.claim, self.cuts = None, ()
        if stored.messages and (keeps_turns or stored.messages_read):
            self.messages, footprint = retracing.start(row, self.prompt_at, keeps_turns=keeps_turns)
            self.footprint, self.messages_read = footprint.pack(), _messages_read(row)

    async def retrace(
        self, footprint: Footprint, settings: Settings, use_tools: Callable[[], Awaitable[None]]
    ) -> str | None:
        """Go through the turns that are ahead. Gives the first tool whose result differs, and stops there."""
        changed = await retracing.go_through(self.messages, footprint, settings, use_tools)
        if changed is not None:
            self.leave_batch()
        return changed

    def drop_messages(self, row_id: int) -> None:
        """The store has them, in this row."""
        if self.messages:
            self.messages, self.row_id = [], row_id


def _messages_read(row: JobRow) -> tuple[int, ...]:
    """Another run's get numbers that none of this run's can have."""
    numbers = AgentDetails.of(row).messages_read
    if row.attempt:
        return numbers
    return tuple(range(-len(numbers), 0))
