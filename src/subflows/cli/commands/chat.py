"""`subflows chat`. Each turn is a run whose input holds the history, so the last one that completed has it all."""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import os
import sys
from collections.abc import AsyncIterator
from typing import Any

import anyio.to_thread

from subflows.cli import FAILED, INTERRUPTED, WRONG_USE
from subflows.cli.display import terminal
from subflows.cli.display.progress import Progress
from subflows.cli.driving import follow, report
from subflows.cli.sessions import build_session, limits_of, run_in
from subflows.cli.stores import has_store, open_store, project
from subflows.cli.targets import load_target
from subflows.cli.trust import ask_about, names_in
from subflows.core import files, values
from subflows.core.errors import UsageError
from subflows.core.fingerprints import digest
from subflows.core.jobs.functions import Workflow, typed_input
from subflows.core.records import WorkflowRecord
from subflows.graphs.graph import Graph, Interpreted
from subflows.workflows.loading import split_target
from subflows.workflows.saved import locate

History = list[dict[str, str]]

_PAGE = 200


def chat(args: argparse.Namespace) -> int:
    workflow = load_target(args, args.sandbox)
    if workflow is None:
        return FAILED
    _input(workflow, "", [])
    file, part = split_target(locate(args.file, project(args)))
    label = f"chat-{digest(f'{file.resolve()}:{part}')}"
    history = [] if args.new else _stored_history(args, label, workflow)
    if history:
        terminal.say(f"Going on after {len(history) // 2:,} earlier turn(s). --new starts afresh.")
    progress = Progress(stream=True)
    session = build_session(args, workflow, on_event=lambda event: progress.on_event(event))
    status, unanswered, last = INTERRUPTED, False, None

    async def converse() -> None:
        nonlocal progress, status, unanswered, last
        await ask_about(session, names_in(workflow))
        worst = 0
        async for request in _requests(args.encoding):
            progress = Progress(stream=True)
            progress.records = session.workflows
            input = _input(workflow, request, history)
            last = await session.start(workflow, input, limits=limits_of(args), tool_call_id=label)
            if unanswered := not await follow(session, last, progress):
                return
            record, last = session.workflows[last], None
            if record.status == "completed":
                history.extend(_turn(request, _reply(workflow, record)))
                terminal.say(progress.summary(record))
                terminal.output(history[-1]["content"])
            elif (worst := report(args, record, progress)) == WRONG_USE:
                break
        status = worst

    run_in(session, converse)
    return status if last is None else report(args, session.workflows[last], progress, unanswered)


def _input(workflow: Workflow, request: str, history: History) -> Any:
    try:
        return typed_input(workflow, {"request": request, "history": [dict(message) for message in history]})
    except ValueError as error:
        raise UsageError(
            f'a chat passes {{"request", "history"}}, which the workflow does not take: {values.explain(error)}.'
        ) from None


def _reply(workflow: Workflow, record: WorkflowRecord) -> str:
    result = record.result
    if isinstance(workflow, Interpreted):
        return workflow.reply_in(result)
    nodes = workflow.definition["nodes"] if isinstance(workflow, Graph) else ()
    speakers = {node["id"] for node in nodes if node.get("config", {}).get("in_reply")}
    said = [
        job.output.strip() for path, job in record.agents.items() if job.output and path.partition("#")[0] in speakers
    ]
    if said:
        if isinstance(result, str) and result:
            said.append(result)
        return "\n\n".join(said)
    if isinstance(result, dict) and isinstance(result.get("input"), dict) and "history" in result["input"]:
        result = list(result.values())[-1] if len(result) > 1 else ""  # a graph's state, whose last output is the reply
        if isinstance(result, dict):
            result = result.get("content", result)
    return "" if result is None else values.as_text(result)


def _turn(request: str, reply: str) -> History:
    return [{"role": "user", "content": request}, {"role": "assistant", "content": reply}]


def _stored_history(args: argparse.Namespace, label: str, workflow: Workflow) -> History:
    if not has_store(args):
        return []
    with open_store(args) as store:
        before = None
        while page := store.runs(args.owner, "completed", _PAGE, before):
            for run in page:
                if run.summary.tool_call_id == label:
                    input = json.loads(run.definition.input)
                    reply = _reply(workflow, WorkflowRecord(run))
                    return [*input.get("history", []), *_turn(input.get("request", ""), reply)]
            before = page[-1].id
    return []


async def _requests(encoding: str | None) -> AsyncIterator[str]:
    """A line each, typed or piped."""
    if terminal.can_ask():
        while (line := await terminal.prompt("you> ")) is not None:
            if line:
                yield line
        return
    rest, ended = b"", sys.stdin is None
    while not ended:
        chunk = b""
        with contextlib.suppress(io.UnsupportedOperation):  # not `readline`, whose lock a cancelled thread would keep
            chunk = await anyio.to_thread.run_sync(os.read, sys.stdin.fileno(), 65536, abandon_on_cancel=True)
        ended = not chunk
        *lines, rest = (rest + (chunk or b"\n")).split(b"\n")
        for each in lines:
            if request := files.decode(each, "standard input", encoding).strip():
                yield request
