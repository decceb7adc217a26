"""One job's conversation with a coding agent: its prompts, and what the agent reports, as the job's own events."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import anyio
import anyio.abc

from subflows.agents.acp.meter import USAGE_UPDATES, Meter
from subflows.agents.acp.permissions import PATH_KINDS, is_covered_for_good, is_in_bounds, paths_in
from subflows.agents.tool_calls.sites import JobWaiter, SideJobs
from subflows.core.errors import SubflowsError
from subflows.core.imports import load
from subflows.core.jobs.states import Failure
from subflows.core.jobs.tree import Job
from subflows.core.scheduling.tasks import current_tasks
from subflows.core.usage import NO_USAGE, Usage
from subflows.models.protocol import Message, Reply, Request
from subflows.models.wire.loop import LoopThread
from subflows.tools.commands.programs import Program
from subflows.tools.files.folders import Folder
from subflows.tools.functions import BadArguments
from subflows.tools.job_files import JobFiles

if TYPE_CHECKING:
    from subflows.agents.acp.processes import Process, Report

_CALL_FIELDS = ("title", "name", "kind", "rawInput", "content", "locations")
_BETWEEN_MESSAGES = "\n\n"
_Stream = Literal["text", "reasoning"]
_STREAMS: dict[object, _Stream] = {"agent_message_chunk": "text", "agent_thought_chunk": "reasoning"}


class Conversation:
    """The process starts with the first turn, and lasts until `aclose`."""

    job: Job | None = None
    """Without one, nobody can be asked, and there are no events."""
    files: JobFiles | None = None
    keep_to_budgets: Callable[[Usage], None] | None = None

    def __init__(self, program: Program, allow: frozenset[str], auth: str | None) -> None:
        self._program = program
        self._secrets = program.secrets()
        self._allow = allow
        self._auth = auth
        self._running: tuple[LoopThread, Process] | None = None
        self._sent = 0  # of the job's messages
        self._said: list[list[str]] = [[]]  # this turn's messages, in stretches between its tool calls
        self._message_ids: dict[_Stream, str | None] = {}
        self._held = dict.fromkeys(_STREAMS.values(), "")  # the end of each stream, while it may begin a key
        self._calls: dict[str, dict[str, Any]] = {}  # those that have not ended
        self._approvals = itertools.count(1)
        self._asking = anyio.Lock()
        self._meter = Meter()

    def work_for(self, job: Job, files: JobFiles, keep_to_budgets: Callable[[Usage], None]) -> None:
        self.job, self.files, self.keep_to_budgets = job, files, keep_to_budgets
        files.footprint.needs_tree = True

    async def reply(self, request: Request) -> Reply:
        prompt = _texts_of(request.messages[self._sent :]) if self._sent else _opening(request)
        self._sent, self._said, self._message_ids = len(request.messages) + 1, [[]], {}
        if self._running is None:
            module = await current_tasks().in_thread(load, "subflows.agents.acp.processes")
            worktree = self.files.worktree if self.files else None
            self._running = LoopThread(), module.Process(self._program, _root_of(request), worktree, self._auth)
        thread, process = self._running
        failure, reason = None, ""
        async with anyio.create_task_group() as group:
            try:
                reason = await thread.run(partial(process.prompt, prompt), partial(self._receive, request, group))
            except Exception as error:  # raised in here, it would come out in an exception group
                failure = error
            group.cancel_scope.cancel()
        if failure is not None:
            raise failure
        for stream, held in self._held.items():
            self._held[stream] = ""
            if held:
                request.stream(stream, self._secrets.hide(held))
        if reason == "max_turn_requests":
            raise Failure("turns", f"{self._program.name} stopped at its own limit of requests. Narrow the task.")
        if reason == "cancelled":
            raise SubflowsError(f"{self._program.name} broke its turn off, and gave no answer.")
        text = self._secrets.hide(self._answer(request))
        finish: Any = {"max_tokens": "length", "refusal": "refusal"}.get(reason, "stop")
        return Reply(text, usage=self.take_usage(), finish=finish)

    def take_usage(self) -> Usage:
        """What it has reported since the last time."""
        return self._meter.take()

    async def aclose(self) -> None:
        running, self._running = self._running, None
        if running is not None:
            thread, process = running
            with anyio.CancelScope(shield=True):
                await thread.run(process.end, lambda report: None)
                await thread.aclose()
        for id in list(self._calls):
            self._end_call(id, "cancelled")

    def _receive(self, request: Request, group: anyio.abc.TaskGroup, report: Report) -> None:
        update, verdict = report
        kind = update.get("sessionUpdate")
        more = self._meter.note(update) if kind in USAGE_UPDATES else NO_USAGE
        if self.keep_to_budgets is not None:
            self.keep_to_budgets(more)  # even with none, since another job may have spent the rest
        if verdict is not None:
            group.start_soon(self._decide, self._note_call(update), _root_of(request), update["isForGood"], verdict)
        elif kind in _STREAMS:
            self._take_chunk(request, _STREAMS[kind], update)
        elif kind in ("tool_call", "tool_call_update"):
            self._follow_call(update)

    def _take_chunk(self, request: Request, stream: _Stream, chunk: dict[str, Any]) -> None:
        piece, last_id = _text_in(chunk["content"]), self._message_ids.get(stream)
        id = self._message_ids[stream] = chunk.get("messageId", last_id)
        if stream == "text":
            if id != last_id or not self._said[-1]:
                self._said[-1].append("")
            self._said[-1][-1] += piece
        if id != last_id and last_id is not None:
            piece = _BETWEEN_MESSAGES + piece
        shown, self._held[stream] = self._secrets.hide_so_far(self._held[stream] + piece)
        if shown:
            request.stream(stream, shown)

    def _answer(self, request: Request) -> str:
        """What it said last, with no tool call between. For a schema, it was told that its last message counts."""
        for stretch in reversed(self._said):
            if messages := [message for message in stretch if message.strip()]:
                return _BETWEEN_MESSAGES.join(messages) if request.output_schema is None else messages[-1]
        return ""

    # Its tool calls

    def _note_call(self, update: dict[str, Any]) -> dict[str, Any]:
        known = self._calls.get(update["toolCallId"], {})
        return known | {name: update[name] for name in _CALL_FIELDS if name in update}

    def _follow_call(self, update: dict[str, Any]) -> None:
        id = update["toolCallId"]
        is_new = id not in self._calls
        if is_new and update["sessionUpdate"] != "tool_call":
            return
        call = self._calls[id] = self._note_call(update)
        if is_new:
            self._said.append([])
            self._emit("tool.started", id, arguments=self._as_json(call.get("rawInput", {})))
        if update.get("status") in ("completed", "failed"):
            error = "it failed" if update["status"] == "failed" else None
            self._end_call(id, error)

    def _end_call(self, id: str, error: str | None) -> None:
        self._emit("tool.ended", id, error=error)
        del self._calls[id]

    def _emit(self, type: str, id: str, **data: Any) -> None:
        if self.job is not None:
            name = self._secrets.hide(self._calls[id].get("name") or self._calls[id].get("title", ""))
            self.job.run.emit(type, self.job, None, {"tool": name, "call_id": id, **data})

    def _as_json(self, value: object) -> str:
        return self._secrets.hide(json.dumps(value, ensure_ascii=False))

    def _is_covered(self, call: dict[str, Any], root: Path, is_for_good: bool) -> bool:
        """Whether `allow` covers it. This blocks."""
        kind = call.get("kind", "other")
        if is_for_good:
            return is_covered_for_good(kind, self._allow)
        if kind not in self._allow or kind not in PATH_KINDS:
            return kind in self._allow
        folder = self.files.folder_at(root) if self.files else Folder.at(root)
        return is_in_bounds(call, folder)

    async def _decide(self, call: dict[str, Any], root: Path, is_for_good: bool, verdict: Future[bool]) -> None:
        kind = call.get("kind", "other")
        try:
            is_allowed = await current_tasks().in_thread(self._is_covered, call, root, is_for_good)
            if not is_allowed and self.job is not None:
                details = call.get("rawInput") or call.get("content") or call.get("locations") or {}
                what = f"do this ({kind}): {self._as_json(call.get('title', ''))} with {self._as_json(details)}"
                if unshown := [path for path in paths_in(call) if self._as_json(path) not in what]:
                    what += f" on {self._as_json(unshown)}"
                if is_for_good:
                    what += ", and from now on whatever it takes for the same, without asking"
                async with self._asking:
                    await SideJobs(self.job, JobWaiter(self.job), next(self._approvals)).approve(what)
                is_allowed = True
        except (BadArguments, Failure, SubflowsError):
            is_allowed = False
        if verdict.set_running_or_notify_cancel():
            verdict.set_result(is_allowed)


def _root_of(request: Request) -> Path:
    return request.workspace or Path.cwd()


def _text_in(block: dict[str, Any]) -> str:
    """A link or a file is its text, or else its address."""
    block = block.get("resource", block)
    return str(block.get("text", block.get("uri", "")))


def _opening(request: Request) -> str:
    """The protocol has no system prompt that every agent takes, no history and no schema, so all are text."""
    messages = request.messages
    own = 1 + max((place for place, each in enumerate(messages) if each["role"] != "user"), default=-1)
    earlier = [f"[Earlier, {each['role']}]\n{_text(each)}" for each in messages[:own]]
    parts = [request.system, *earlier, _texts_of(messages[own:])]
    if request.output_schema is not None:
        schema = json.dumps(request.output_schema, ensure_ascii=False)
        parts.append(f"When you are done, give as your last message only JSON that fits this JSON Schema:\n{schema}")
    return "\n\n".join(filter(None, parts))


def _texts_of(messages: Sequence[Message]) -> str:
    return "\n\n".join(map(_text, messages))


def _text(message: Message) -> str:
    content = message["content"] or ""
    return content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)
