"""`subflows run`."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import sys
from typing import Any

import anyio

from subflows.cli import FAILED, INTERRUPTED, terminal
from subflows.cli.inputs import read_input
from subflows.cli.progress import Progress
from subflows.cli.sessions import build_session, drive
from subflows.cli.targets import load_target
from subflows.cli.tracebacks import is_complaint, user_traceback
from subflows.core.errors import SetupError
from subflows.core.flows import Workflow
from subflows.core.jobs import Job
from subflows.core.records import WorkflowRecord
from subflows.core.values import as_text
from subflows.session import Session


def run(args: argparse.Namespace) -> int:
    progress = Progress()
    with contextlib.redirect_stdout(sys.stderr) if args.json else contextlib.nullcontext():
        workflow = load_target(args, args.sandbox)
        if workflow is None:
            return FAILED
        input = read_input(args, workflow)
        session = build_session(args, workflow, on_event=progress.on_event)
        drive(session, lambda: _follow(session, workflow, input, progress))
    if not session.workflows:
        return INTERRUPTED
    return _report(next(iter(session.workflows.values())), progress, args.json)


async def _follow(session: Session, workflow: Workflow, input: Any, progress: Progress) -> None:
    progress.records = session.workflows
    id = await session.start(workflow, input)
    async with anyio.create_task_group() as group:
        group.start_soon(progress.follow, session.workflows[id])
        await session.wait(id)
        group.cancel_scope.cancel()


def _report(record: WorkflowRecord, progress: Progress, as_json: bool) -> int:
    result = record._job.result
    if result is None:
        return INTERRUPTED
    error = result._cause
    if as_json:
        terminal.output(json.dumps(describe(record), indent=2))
    agents = record._job.run.agents
    if (setup := _setup_error(agents)) is not None:
        if not result.ok or not any(job.status == "completed" for job in agents):
            raise setup
        terminal.say(f"subflows: {setup}")  # the workflow got by with another model
    if error is not None and is_complaint(error):
        raise error
    if error is not None:
        terminal.say(user_traceback(error))
    terminal.say(progress.summary(record))
    if result.ok and not as_json and result.output is not None:
        value = plain(result.output)
        terminal.output(value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False))
    return {"completed": 0, "failed": FAILED, "cancelled": INTERRUPTED}[result.status]


def _setup_error(agents: list[Job]) -> SetupError | None:
    causes = (job.result._cause for job in agents if job.result is not None)
    return next((cause for cause in causes if isinstance(cause, SetupError)), None)


def plain(value: Any) -> Any:
    if isinstance(value, str):
        return value
    text = as_text(value)
    try:
        return json.loads(text, parse_constant=str)
    except ValueError:
        return text


def describe(record: WorkflowRecord) -> dict[str, Any]:
    return {
        "id": record.id,
        "status": record.status,
        "result": plain(record.result),
        "error": record.error,
        "usage": dataclasses.asdict(record.usage),
        "jobs": [
            {
                "path": job.path,
                "kind": job.kind,
                "status": job.status,
                "error": job.error,
                "usage": dataclasses.asdict(job.usage),
            }
            for job in record.jobs.values()
        ],
    }
