"""Taking a person's answer to its question, whether the run is live here, live elsewhere, or not at all."""

from __future__ import annotations

import contextlib
import itertools
import json
from typing import TYPE_CHECKING, Any

from subflows.agents.questions import Ask, check_answer
from subflows.core import values
from subflows.core.details import QuestionDetails
from subflows.core.errors import UsageError, unknown
from subflows.core.jobs.tree import Run
from subflows.core.jobs.waits import receive_answers
from subflows.core.rows import GivenAnswer, JobRow
from subflows.core.sessions.state import SessionState
from subflows.core.waiting.handles import result_of
from subflows.schemas.compiler import compile_schema
from subflows.scripts.schemas import Schemas

if TYPE_CHECKING:
    from subflows.store.async_store import AsyncStore

_NAMED = 20
"""Open questions, in an error."""


async def answer(
    session: SessionState, store: AsyncStore | None, id: str, name: str, value: Any, reason: str | None
) -> None:
    if reason is not None and (value is not False or not isinstance(reason, str)):
        raise UsageError("a reason is text that says why an approval is refused, so it goes with the answer False.")
    try:
        text = values.encode(value, by_alias=True)
    except ValueError as error:
        raise UsageError(f"an answer must be JSON ({values.explain(error)}).") from None
    given = GivenAnswer(text, (reason or "").strip() or None)
    run = session.find_local(id) if store is None else store.live(session.owner, id)
    job = run.jobs.get(name) if run else None
    while run and isinstance(job, Ask) and job.ending is None and not job.is_open:  # it is still being committed
        await run.changed()

    if run and isinstance(job, Ask) and job.is_open and not job.has_task:
        checked = await check_answer(name, job.schema, text)
        if store is not None:
            await store.write(store.blocking.answer, session.owner, id, name, job.fingerprint(), given)
        elif not job.is_open:
            raise UsageError(f"question {name!r} of {id} has just been answered or withdrawn.")
        job.accept(checked, given.reason)
        await result_of(job)
    elif store is None:
        assert run is not None
        raise _not_open(id, name, list(itertools.islice(run.questions, _NAMED + 1)))
    else:
        await _answer_stored(session, store, run, id, name, given)


async def _answer_stored(
    session: SessionState, store: AsyncStore, run: Run | None, id: str, name: str, given: GivenAnswer
) -> None:
    stored = await store.run(session.owner, id)
    row = (await store.read(stored.questions_named, [name])).get(name) if isinstance(name, str) else None
    if row is None:
        raise _not_open(id, name, [row.path for row in await store.read(stored.question_rows, _NAMED + 1)])
    await _check(session, row, given.json)
    given = await store.write(store.blocking.answer, session.owner, id, name, row.fingerprint, given)
    if run is not None:  # it has just been resumed, and has not got back to the question yet
        receive_answers(run, {(name, row.fingerprint): given})


async def _check(session: SessionState, row: JobRow, text: str) -> None:
    asked = QuestionDetails.of(row)
    schema = asked.schema
    if asked.untrusted_schema:
        source = json.dumps(schema)
        with contextlib.closing(Schemas(session.tasks, session.limits)) as schemas:
            await schemas.check(source)
            await check_answer(row.path, schemas.checked[source], text)
    else:
        form = None if schema is None else compile_schema(schema, checks_formats=asked.checks_formats)
        await check_answer(row.path, form, text)


def _not_open(id: str, name: str, names: list[str]) -> UsageError:
    if_none = f"{id} has had its answer already, or is not waiting for one."
    error = unknown("open question", name, names[:_NAMED], if_none)
    return error if len(names) <= _NAMED else UsageError(f"{error} More are open; see the run's `questions`.")
