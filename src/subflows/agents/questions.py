"""A question: a job that a person completes."""

from __future__ import annotations

import json
from typing import Any

from subflows.core.details import QuestionDetails
from subflows.core.errors import UsageError
from subflows.core.fingerprints import digest, join_digests
from subflows.core.jobs.tree import Flow
from subflows.core.jobs.waits import StoredAnswers, Wait
from subflows.core.records import Question
from subflows.core.rows import GivenAnswer, JobRow, Stamp
from subflows.core.scheduling.tasks import Callback
from subflows.core.sessions.state import session_of
from subflows.schemas.answers import OutputError
from subflows.schemas.compiler import Answer, Invalid, RemoteSchema, Schema, schema_digest

Form = Schema[Any] | RemoteSchema | None


async def check_answer(name: str, schema: Form, text: str) -> Answer[Any]:
    """Validate an answer given as JSON. Raises `UsageError`."""
    try:
        if isinstance(schema, RemoteSchema):
            return await schema.read(text)
        if schema is not None:
            return schema.validate(text)
        if isinstance(value := json.loads(text), str):
            return Answer(value, value)
        problem = "it must be text"
    except (Invalid, OutputError) as error:
        problem = str(error).removeprefix("structured output failed validation: ").replace("output", "answer", 1)
    raise UsageError(f"the answer to {name!r} was refused, and the question is still open: {problem}")


class Ask(Wait):
    kind = "ask"

    __slots__ = ("_void", "given", "is_new", "refused", "schema", "text")

    def __init__(self, flow: Flow, name: str, text: str, schema: Form) -> None:
        if not isinstance(text, str) or not text.strip():
            raise UsageError(f"question {name!r} needs non-empty text; got {text!r}.")
        super().__init__(flow, name)
        self.text = text
        self.schema = schema
        self.given: GivenAnswer | None = None  # one from the store is still to be validated here
        self.refused: tuple[str, str] | None = None
        self.is_new = True  # nobody has been told of it yet
        self._void: Stamp | None = None

    def fingerprint(self) -> str:
        return join_digests("ask", digest(self.text), schema_digest(self.schema))

    def details(self) -> QuestionDetails:
        return QuestionDetails(
            self.text,
            None if self.schema is None else self.schema.json_schema,
            refused=self.refused if self.ending is None else None,
            checks_formats=isinstance(self.schema, Schema) and not self.schema.is_type,
            untrusted_schema=isinstance(self.schema, RemoteSchema),
        )

    @property
    def is_newly_asked(self) -> bool:
        return self.is_new and self.given is None and self.ending is None

    @property
    def void_answer(self) -> Stamp | None:
        return self._void

    def launch(self) -> None:
        if self.is_new and (earlier := self._next_answer()) is not None:
            self._void = earlier.stamp
        super().launch()

    def _next_answer(self) -> GivenAnswer | None:
        answer = self.stored_answers.pop((self.path, self.fingerprint()), None)
        if answer is None or (self._void is not None and answer.stamp <= self._void):
            return None
        return answer

    def restore(self, row: JobRow) -> bool:
        self.is_new, self.refused = row.status != "running", QuestionDetails.of(row).refused
        self.given = self.stored_answers.pop((self.path, row.fingerprint), None)
        if self.given is None:
            return False
        if row.rank:
            self.reused, self.rank = True, row.rank
        self.start()
        return True

    @property
    def stored_answers(self) -> StoredAnswers:
        return self.run.local(StoredAnswers)

    def commit_then(self, then: Callback) -> None:
        if self.is_new:  # this commit makes a notification due
            session_of(self.run).outbox.expect(self.run.id, self.path)
        super().commit_then(then)

    def opened(self) -> None:
        schema = None if self.schema is None else self.schema.json_schema
        self.run.questions[self.path] = Question(self.path, self.text, schema)
        if self.is_new:
            self.is_new = False
            self.run.activity.after_review(lambda: session_of(self.run).outbox.announce_question(self.run, self.path))
        self.run.emit("question", self, None, {"text": self.text, "schema": schema})
        self.check_answers()

    def accept(self, answer: Answer[Any], reason: str | None) -> None:
        if self.ending is None and not self.has_task:
            self.given = GivenAnswer(answer.json, reason)
            self.output, self.shown = answer.value, answer.json
            self.settle()

    def check_answers(self) -> None:
        """Take an answer that another process stored. That one knew only the JSON Schema, and no validators."""
        if self.is_open and not self.has_task and not self.is_new and (answer := self._next_answer()) is not None:
            self.given = answer
            self.set_idle(False)
            self.spawn()

    async def work(self) -> Any:
        assert self.given is not None
        try:
            answer = await check_answer(self.path, self.schema, self.given.json)
        except UsageError as error:
            self.run.log(self, str(error))
            self.refused, self._void = (self.given.json, str(error)), self.given.stamp
            self.given, self.reused, self.rank, self.is_new = None, False, 0, True
            return None
        self.shown = answer.json
        return answer.value

    def on_task_done(self) -> None:
        """Settle with a valid answer, or else ask again."""
        if self.given is not None or self.failure is not None:
            self.settle()
        elif self.is_open:
            self.commit_then(self._reopen)
        else:
            self.commit_then(self._open)

    def _reopen(self) -> None:
        if self.is_open:
            self.set_idle(True)
            self.opened()

    def settle(self) -> None:
        if not self.run.parked:
            self.run.questions.pop(self.path, None)
        super().settle()
