"""The schemas that a script wrote. They get a child of their own, since the script's could lie, and ends sooner."""

from __future__ import annotations

import contextlib
import json
from typing import Any

from subflows.core.errors import SubflowsError, UsageError
from subflows.core.internal import Failure
from subflows.core.limits import Limits
from subflows.core.scheduling.tasks import Tasks
from subflows.schemas.answers import OutputError
from subflows.schemas.compiler import Answer, RemoteDocument, RemoteSchema, out_of_envelope
from subflows.scripts import messages
from subflows.scripts.warm_pool import SCHEMAS, WarmPool
from subflows.scripts.workers import Refused, Worker

MAX_SCHEMA = 100_000
BYTES_PER_CHARACTER = 20
"""The most that a schema takes in memory, once parsed."""


class Schemas:
    """One script's schemas, by their text. The child starts with the first."""

    def __init__(self, tasks: Tasks, limits: Limits, warm_pool: WarmPool | None = None) -> None:
        self._tasks = tasks
        self._limits = limits
        self._warm_pool = warm_pool
        self._worker: Worker | None = None
        self.checked: dict[str, ScriptSchema] = {}

    async def check(self, text: str) -> None:
        """Raises `UsageError` for a bad schema, and another `SubflowsError` if the child has ended."""
        schema = self._prepare(text)
        await schema.check()
        self.checked[text] = schema

    def accept(self, text: str) -> None:
        """Put off the check until the first answer. If the script's child lied that it is good, its jobs fail then."""
        with contextlib.suppress(UsageError):  # `check` will say so
            self.checked[text] = self._prepare(text)

    def _prepare(self, text: str) -> ScriptSchema:
        if len(text) > MAX_SCHEMA:
            raise UsageError(f"invalid schema: it is longer than {MAX_SCHEMA:,} characters. Simplify it.")
        try:
            document = messages.load(text, self._limits.max_script_nesting)
        except messages.TooDeep:
            raise UsageError("invalid schema: it is nested too deeply. Move inner parts to $defs.") from None
        if not isinstance(document, dict | bool):
            raise messages.BadMessage("a schema is an object or a boolean")
        self._worker = self._worker or Worker(
            self._tasks, SCHEMAS, "the script's schema", self._limits, self._warm_pool
        )
        return ScriptSchema(self._worker, text, document)

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()


class Unusable(Failure, SubflowsError):
    """The schemas' child has ended. This fails a job, and also reaches whoever answers a question."""

    def __str__(self) -> str:
        return self.message


class ScriptSchema(RemoteSchema):
    def __init__(self, worker: Worker, text: str, document: dict[str, Any] | bool) -> None:
        self._worker = worker
        self._text = text
        if (inner := out_of_envelope(document)) is not document:
            assert isinstance(document, dict)
            self.envelope, document = document, inner
            self._text = json.dumps(inner)
        if isinstance(document, dict):
            document = RemoteDocument(document)
            document.invent = self._invent
        self.json_schema = document

    async def check(self) -> None:
        try:
            await self._worker.ask("check", self._text)
        except Refused as refusal:
            raise UsageError(f"invalid schema: {refusal}") from None

    async def read(self, text: str) -> Answer[Any]:
        try:
            compact = await self._ask("read", text)
        except Refused as refusal:
            raise OutputError(str(refusal)) from None
        return Answer(json.loads(compact), compact)

    async def _invent(self) -> str:
        try:
            return await self._ask("invent")
        except Refused as refusal:
            raise UsageError(str(refusal)) from None

    async def _ask(self, operation: str, *arguments: str) -> str:
        try:
            return await self._worker.ask(operation, self._text, *arguments)
        except SubflowsError as error:  # no other answer would fare better, so the model is not asked again
            raise Unusable("output", str(error), error) from None
