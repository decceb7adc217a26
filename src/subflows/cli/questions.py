"""Putting a run's questions to a person."""

from __future__ import annotations

import contextlib
import json
import time
from typing import Any

import anyio

from subflows.cli.display import terminal
from subflows.core.errors import UsageError
from subflows.core.jobs.tree import Run
from subflows.core.jobs.waits import Timer
from subflows.core.records import Question
from subflows.core.sessions.state import SessionRun
from subflows.session import Session, parts_of
from subflows.toolkit.answers import answer_with_text


def show_question(id: str, question: Question) -> None:
    terminal.say(f"{id} asks {question.name!r} ({_wanted(question.schema)}):")
    terminal.say(terminal.quoted(question.text))


def _wanted(schema: dict[str, Any] | bool | None) -> str:
    if not isinstance(schema, dict):
        return "text" if schema is None else "JSON"
    if isinstance(choices := schema.get("enum"), list):
        return terminal.one_line("one of " + ", ".join(json.dumps(each, ensure_ascii=False) for each in choices), 1000)
    plain = {"boolean": "yes or no", "string": "text", "integer": "a whole number", "number": "a number"}
    return plain.get(str(schema.get("type"))) or terminal.one_line(f"JSON that fits {json.dumps(schema)}", 1000)


class Attendant:
    """Stays with a session's runs, and asks their questions on the terminal, one at a time."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.can_ask = terminal.can_ask()
        self.turn = anyio.Lock()

    async def attend(self, id: str) -> bool:
        """True once the run has ended. False once it is paused on a question that nobody here can answer."""
        run = parts_of(self.session).state.find(id)
        while not run.done.is_set():
            if self.can_ask and run.questions:
                async with self.turn:
                    if self.can_ask and run.questions:
                        await self._put(run, next(iter(run.questions.values())))
                continue
            if not self.can_ask:
                await self.session.wait(id, "paused")
                if run.status == "paused" and run.questions and not _has_timer_due(run):
                    return False
            if not run.done.is_set():
                await run.changed()
        return True

    async def _put(self, run: SessionRun, question: Question) -> None:
        show_question(run.id, question)
        while self.can_ask and run.questions.get(question.name) is question:
            typed = await self._read(run, question)
            if typed:
                try:
                    await answer_with_text(self.session, run.id, question.name, typed)
                except UsageError as refusal:
                    terminal.say(str(refusal))

    async def _read(self, run: SessionRun, question: Question) -> str | None:
        typed = None
        async with anyio.create_task_group() as group:

            async def stop_when_settled() -> None:
                while run.questions.get(question.name) is question:
                    await run.changed()
                group.cancel_scope.cancel()

            group.start_soon(stop_when_settled)
            with contextlib.suppress(OSError):  # the terminal has gone
                typed = await terminal.prompt("> ")
            self.can_ask = typed is not None
            group.cancel_scope.cancel()
        if typed is None and self.can_ask:
            terminal.say(f"{question.name!r} no longer needs an answer.")
        return typed


def _has_timer_due(run: SessionRun) -> bool:
    """A deadline that passed while the run was parked is about to end the pause."""
    now = time.time()
    jobs = run.jobs.values() if isinstance(run, Run) else ()
    return any(isinstance(job, Timer) and job.is_open and job.deadline <= now for job in jobs)
