"""`subflows ask`."""

from __future__ import annotations

import argparse
import contextlib
import sys
from pathlib import Path

import anyio

from subflows.cli import FAILED, INTERRUPTED, PAUSED, hints
from subflows.cli.display import terminal
from subflows.cli.display.descriptions import describe, usage_text
from subflows.cli.display.progress import Progress
from subflows.cli.driving import NOBODY_TO_ASK
from subflows.cli.primary import SYSTEM, Primary, Unanswered
from subflows.cli.sessions import build_session, project_tools, run_in
from subflows.cli.stores import project, store_of
from subflows.core.errors import LimitError, ProviderError, SetupError, UsageError
from subflows.core.records import WorkflowRecord
from subflows.core.sessions.notifications import Notification
from subflows.core.usage import usage_json
from subflows.graphs.graph import Graph
from subflows.scripts import Script
from subflows.session import parts_of
from subflows.toolkit import Toolkit
from subflows.workflows.saved import WORKFLOWS, place_for, save_script

_TO_BE_SAVED = " The script will be saved and run again without you, so it must return the finished answer."


def ask(args: argparse.Namespace) -> int:
    if not args.task.strip():
        raise UsageError('the task is empty. Say what you want, as in `subflows ask "Review each file in src"`.')
    if not args.yes and not terminal.can_ask():
        raise UsageError("there is no terminal on which to approve scripts. Add --yes to run them without asking.")
    place = None if args.save is None else place_for(args.save, project(args) / WORKFLOWS)
    progress = Progress()
    notifications: list[Notification] = []
    session = build_session(args, on_event=progress.on_event, notify=notifications.append)
    toolkit = Toolkit(session, _show if args.yes else _confirm)
    system = SYSTEM if place is None else SYSTEM + _TO_BE_SAVED
    primary = Primary(session, toolkit, project_tools(args, writable=False), system)
    answer, status = None, INTERRUPTED

    async def converse() -> None:
        nonlocal answer, status
        progress.records = session.workflows
        parts_of(session).state.pool_budgets()  # one budget for the model and all that it starts
        said = await primary.tell(args.task)
        while message := await _next_notifications(primary, notifications, progress):
            said = await primary.tell(message)
        answer, status = said, 0

    try:
        with contextlib.redirect_stdout(sys.stderr):
            run_in(session, converse)
    except Unanswered:
        status = PAUSED
    except SetupError:
        raise
    except (LimitError, ProviderError) as error:
        terminal.say(f"subflows: {error}")
        status = FAILED

    records = list(session.workflows.values())
    usage = sum((record.usage for record in records), primary.usage)
    runs = ", ".join(f"{record.id} {record.status}" for record in records) or "no runs"
    terminal.say(f"{runs} | {usage_text(usage)}")
    if store_of(args) is not None:
        for record in records:
            if record.status == "paused" or (status and record.status != "completed"):
                hints.say_next(args, record)
    elif status == PAUSED:
        terminal.say(NOBODY_TO_ASK)
        status = FAILED
    if args.json:
        report = {"answer": answer, "usage": usage_json(usage), "runs": list(map(describe, records))}
        terminal.output_json(report)
    elif answer is not None:
        terminal.output(answer)
    if place is not None:
        _save(primary, place, args.task)
    if not status and records and not any(record.status == "completed" for record in records):
        return FAILED
    return status


async def _next_notifications(primary: Primary, notifications: list[Notification], progress: Progress) -> str | None:
    """What the model has not heard yet, waiting for it if need be. `None` when nothing more can come."""
    state = parts_of(primary.session).state
    while True:
        unheard = [each.text for each in notifications if each.question is None and each.id not in primary.seen_ended]
        notifications.clear()
        if unheard:
            return "\n\n".join(f"[notification] {text}" for text in unheard)
        # A run has its `ended_at` while the store still commits it, before its notification. It stays live till then.
        live = [primary.session.workflows[id] for id in state.live]
        if not live:
            return None
        if not await _until_one_ends(primary, live, progress):
            raise Unanswered


async def _until_one_ends(primary: Primary, live: list[WorkflowRecord], progress: Progress) -> bool:
    """False if each is paused on a question that nobody here can answer."""
    left = len(live)
    async with anyio.create_task_group() as group:

        async def attend(id: str) -> None:
            nonlocal left
            ended = await primary.attendant.attend(id)
            if not ended:
                left -= 1
            if ended or not left:
                group.cancel_scope.cancel()

        group.start_soon(progress.follow, live[-1])
        for record in live:
            group.start_soon(attend, record.id)
    return left > 0


def _show(script: Script | Graph) -> bool:
    terminal.say(terminal.numbered(script.source))
    return True


async def _confirm(script: Script | Graph) -> bool | str:
    _show(script)
    typed = await terminal.prompt("Run this script? [y/N, or say what to change] ") or ""
    if typed.lower() in ("y", "yes"):
        return True
    if typed.lower() in ("", "n", "no"):
        return "The user said no; stop here."
    return f"The user says: {typed}"


def _save(primary: Primary, place: Path, task: str) -> None:
    records = primary.session.workflows
    worked = [source for id, source in primary.scripts.items() if records[id].status == "completed"]
    if worked:
        save_script(place, worked[-1], task)
        terminal.say(f"Saved {place}. Run it again with `subflows run {place.stem}`.")
    else:
        terminal.say("Nothing was saved, because no script completed.")
