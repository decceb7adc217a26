"""Seeing one run through, and saying how it ended."""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Awaitable, Callable
from typing import Any

import anyio

from subflows.cli import FAILED, INTERRUPTED, PAUSED, WRONG_USE, hints
from subflows.cli.display import terminal
from subflows.cli.display.descriptions import describe, result_text
from subflows.cli.display.progress import Progress, say_failures, setup_error_of
from subflows.cli.display.tracebacks import is_complaint, user_traceback
from subflows.cli.questions import Attendant
from subflows.cli.sessions import run_in
from subflows.cli.stores import store_of
from subflows.core.errors import StoreError
from subflows.core.jobs.tree import Run
from subflows.core.kinds import KINDS
from subflows.core.records import JobView, RunView, WorkflowRecord, run_of
from subflows.core.results import cause_of
from subflows.session import Session

NOBODY_TO_ASK = "subflows: the run asked a question, and has no terminal to ask on and no store to wait in."


def json_only(args: argparse.Namespace) -> contextlib.AbstractContextManager[object]:
    """With `--json`, what a workflow prints goes to stderr."""
    return contextlib.redirect_stdout(sys.stderr) if args.json else contextlib.nullcontext()


def see_through(
    args: argparse.Namespace,
    session: Session,
    start: Callable[[], Awaitable[str]],
    progress: Progress,
    show: Callable[[Any], str] = result_text,
    may_retry: Callable[[Any], bool] = lambda output: True,
) -> int:
    """Open the session, follow the run that `start` gives, close the session, and report. Returns the exit status."""
    unanswered = False

    async def main() -> None:
        nonlocal unanswered
        progress.records = session.workflows
        unanswered = not await follow(session, await start(), progress)

    with json_only(args):
        run_in(session, main)
    if not session.workflows:
        return INTERRUPTED
    return report(args, next(iter(session.workflows.values())), progress, unanswered, show, may_retry)


async def follow(session: Session, id: str, progress: Progress) -> bool:
    """Show progress and ask questions. False if the run is left paused, because nobody here can answer."""
    async with anyio.create_task_group() as group:
        group.start_soon(progress.follow, session.workflows[id])
        try:
            return await Attendant(session).attend(id)
        except StoreError as error:  # raised here, it would come out in an exception group
            failure = error
        finally:
            group.cancel_scope.cancel()
    raise failure


def _agents_in_memory(run: RunView) -> list[JobView]:
    return [job for job in run.jobs.values() if KINDS[job.kind].calls_model] if isinstance(run, Run) else []


def report(
    args: argparse.Namespace,
    record: WorkflowRecord,
    progress: Progress,
    unanswered: bool = False,
    show: Callable[[Any], str] = result_text,
    may_retry: Callable[[Any], bool] = lambda output: True,
) -> int:
    """Print a run's result or error, and how to go on with it. Returns the exit status."""
    run = run_of(record)
    result = run.root.result
    if result is None:
        return INTERRUPTED
    if args.json:
        terminal.output_json(describe(record))
    error, stored = cause_of(result), store_of(args) is not None
    status = {"completed": 0, "failed": FAILED, "cancelled": INTERRUPTED}[result.status]
    setup = progress.setup_error or next(filter(None, map(setup_error_of, _agents_in_memory(run))), None)
    if setup is not None:
        terminal.say(f"subflows: {setup}")
    if setup is not None and not (result.ok and run.job_table.counts()[0]["completed"]):
        status = WRONG_USE  # unless the workflow got by with another model
    elif error is not None and is_complaint(error):
        raise error
    else:
        if isinstance(error, StoreError):
            terminal.say(f"subflows: {error}")
        elif error is not None:
            terminal.say(user_traceback(error))
        terminal.say(progress.summary(record))
        if result.ok and run.counts.failures:
            say_failures(run.counts)
            if stored and may_retry(result.output):
                terminal.say(f"Retry only those with: {hints.resume_command(args, record)}")
        if result.ok and not args.json and result.output is not None:
            terminal.output(show(result.output))
    if unanswered and status == INTERRUPTED:
        status = PAUSED if stored else FAILED
        if not stored:
            terminal.say(NOBODY_TO_ASK)
    if stored:
        hints.say_next(args, record)
    return status
