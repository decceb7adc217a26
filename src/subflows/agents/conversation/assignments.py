"""What an agent was asked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from subflows.agents.conversation import conversations
from subflows.agents.settings import Settings
from subflows.core.fingerprints import digest, digest_value, join_digests
from subflows.core.jobs.calls import call
from subflows.core.jobs.tree import Job
from subflows.core.values import explain
from subflows.models.protocol import Message
from subflows.schemas.answers import OutputError, read_answer
from subflows.schemas.compiler import Answer, RemoteSchema, Schema, schema_digest

_LONGEST_REASON = 2000


@dataclass(slots=True, eq=False)
class Assignment:
    """The arguments of `ctx.agent`, checked. It also judges whether a text answers it."""

    prompt: str
    schema: Schema[Any] | RemoteSchema | None
    settings: Settings
    history: Sequence[Message] = ()
    attachments: Sequence[dict[str, Any]] = ()
    timeout: float | None = None
    key: str = ""
    _fingerprint: str | None = field(default=None, init=False)

    def fingerprint(self) -> str:
        if self._fingerprint is None:
            history = digest_value(conversations.essence(self.history)) if self.history else ""
            parts = (digest(self.prompt), schema_digest(self.schema), *self.settings.digests, history, self.key)
            rare = (digest_value(self.attachments or None), digest_value(self.settings.sampling))
            self._fingerprint = join_digests("agent", *parts, *rare, *self.settings.later_digests)
        return self._fingerprint

    def first_messages(self) -> list[Message]:
        return [*self.history, conversations.opening(self.prompt, self.attachments)]

    @property
    def has_attachments(self) -> bool:
        if self.history and conversations.has_attachments(self.history):
            return True
        return bool(self.attachments)

    async def read(self, text: str) -> Answer[Any]:
        """Raises `OutputError` if the text does not fit the schema."""
        if self.schema is None:
            return Answer(text, text)
        if isinstance(self.schema, RemoteSchema):
            return await self.schema.read(text)
        return read_answer(text, self.schema)

    async def validate(self, job: Job, output: Any) -> None:
        """Raises `OutputError` if the call's `validate` refuses it."""
        if self.settings.validate is None:
            return
        try:
            verdict = await call(job, self.settings.validate, output)
        except ValueError as error:
            raise OutputError(f"the answer was refused: {explain(error)[:_LONGEST_REASON]}") from None
        if verdict is False:
            raise OutputError("the answer was refused: `validate` returned False")

    def drop_request(self) -> None:
        """The store has it."""
        self.prompt, self.history = "", ()
        if self.settings.system is not None or self.settings.validate is not None:
            self.settings = self.settings.without_request
