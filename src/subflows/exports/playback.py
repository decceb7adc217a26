"""Finding a request's reply in a recording, or saying how the request differs from the nearest one there."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import anyio

from subflows.agents.conversation import compaction, conversations
from subflows.core.fingerprints import parts_of
from subflows.core.jobs.states import Failure
from subflows.core.usage import NO_USAGE
from subflows.exports.differences import changed_lines, shortened
from subflows.exports.recordings import DIGESTED, RecordedJob, read_recording, written_form
from subflows.models.protocol import PAUSED, Message, ProviderCall, Reply, Request, ToolCall

CANCEL_WAIT = 30
"""Seconds that a request which was cancelled in the recorded run waits to be cancelled again."""

_JOBS_SEARCHED = 2000  # for the nearest request, which only the error needs


class Playback:
    """Keeps nothing of what it has answered, so one serves any number of runs."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self._path = path
        self._jobs = read_recording(path, encoding)
        self._by_prompt: defaultdict[str, list[RecordedJob]] = defaultdict(list)
        for job in self._jobs.values():
            if len(job.messages) > job.own:
                self._by_prompt[job.messages[job.own]["content"]].append(job)

    async def answer(self, request: Request, fingerprint: str | None) -> Reply:
        """From the job of the same path, or else from any that was asked the same."""
        settings = _settings_of(request, fingerprint)
        named = self._jobs.get(request.path)
        if named is not None and not _changed_settings(named, settings):
            if reply := _reply_in(named, request.messages):
                return reply
            if named.ended is not None and _goes_past(named, request.messages):
                await self._end_as_recorded(named)
        for job in self._by_prompt.get(request.prompt, ()):
            if not _changed_settings(job, settings) and (reply := _reply_in(job, request.messages)):
                return reply
        raise AssertionError(self._explain(request, settings, named or self._nearest(request)))

    async def _end_as_recorded(self, job: RecordedJob) -> None:
        assert job.ended is not None
        if job.ended != "cancelled":
            raise Failure(job.ended, f"the recorded job failed here ({job.ended}).")
        await anyio.sleep(CANCEL_WAIT)
        raise AssertionError(
            f"{self._path} has no reply for job {job.path!r}, which was cancelled in the recorded run. "
            f"This run has not cancelled it within {CANCEL_WAIT} s."
        )

    def _nearest(self, request: Request) -> RecordedJob | None:
        if same_prompt := self._by_prompt.get(request.prompt):
            return same_prompt[0]
        words = set(request.prompt.split())

        def likeness(prompt: str) -> float:
            others = set(prompt.split())
            return len(words & others) / (len(words | others) or 1)

        nearest = max(list(self._by_prompt)[:_JOBS_SEARCHED], key=likeness, default=None)
        return None if nearest is None else self._by_prompt[nearest][0]

    def _explain(self, request: Request, settings: dict[str, str], job: RecordedJob | None) -> str:
        lines = [f"the request of job {request.path!r} is not in {self._path}."]
        if job is None:
            lines.append("The recording has no requests.")
        else:
            lines.append(f"It differs from that of the recorded job {job.path!r} (- recorded, + now):")
            for part in _changed_settings(job, settings):
                lines.append(f"{part} changed")
                if part not in DIGESTED:
                    lines += changed_lines(job.settings[part], settings[part])
            lines += _message_differences(job, request.messages)
        lines.append("If the change is meant, run the workflow and record it: subflows export ID --format replay")
        return "\n".join(lines)


def _settings_of(request: Request, fingerprint: str | None) -> dict[str, str]:
    settings = {"model": request.model or "", "reasoning": request.reasoning or "", "system": request.system or ""}
    if fingerprint is not None:
        parts = parts_of(fingerprint)
        settings |= {part: parts[part] for part in DIGESTED}
    return settings


def _changed_settings(job: RecordedJob, settings: dict[str, str]) -> list[str]:
    return [part for part, text in settings.items() if job.settings[part] != text]


def _turns(job: RecordedJob) -> Iterator[tuple[Sequence[Message], Message]]:
    """Each request that the job made, with its reply. A replay compacts where the recorded run did, or never."""
    messages = job.messages
    is_compacted = False
    for place, message in enumerate(messages):
        if place > job.own and message["role"] == "assistant":
            yield messages[:place], message
            if is_compacted:
                yield compaction.visible(messages[:place], job.own), message
        if "summary" in message:
            is_compacted = True
            yield compaction.to_summarise(messages[:place], job.own), {"content": message["summary"]}


def _reply_in(job: RecordedJob, asked: Sequence[Message]) -> Reply | None:
    for messages, reply in _turns(job):
        if len(messages) == len(asked) and _begins_with(asked, messages):
            functions = [call["function"] for call in reply.get("tool_calls", ())]
            calls = [ToolCall(each["name"], each["arguments"]) for each in functions]
            return Reply(
                reply["content"],
                calls,
                NO_USAGE,
                "paused" if PAUSED in reply else reply.get("finish", "stop"),
                citations=conversations.citations([reply]),
                provider_calls=[ProviderCall(**each) for each in reply.get("provider_calls", ())],
            )
    return None


def _goes_past(job: RecordedJob, asked: Sequence[Message]) -> bool:
    """Whether the request is the one that the job's end left without a reply."""
    return _begins_with(asked, job.messages) or _begins_with(asked, compaction.visible(job.messages, job.own))


def _begins_with(asked: Sequence[Message], start: Sequence[Message]) -> bool:
    pairs = zip(asked, start, strict=False)
    return len(start) <= len(asked) and all(written_form(one) == written_form(other) for one, other in pairs)


def _message_differences(job: RecordedJob, asked: Sequence[Message]) -> list[str]:
    for place, message in enumerate(asked):
        recorded = job.messages[place] if place < len(job.messages) else None
        if recorded is None:
            return [f"message {place + 1} is new", *_changes("", _transcript(message))]
        if written_form(recorded) != written_form(message):
            return [f"message {place + 1} changed", *_changes(_transcript(recorded), _transcript(message))]
    following = job.messages[len(asked) : len(asked) + 1]
    if following and following[0]["role"] == "assistant" and len(asked) > job.own:
        return []
    return [f"no reply is recorded after message {len(asked)}"]


def _changes(before: str, after: str) -> list[str]:
    return shortened(changed_lines(before, after), 40)


def _transcript(message: Message) -> str:
    written = written_form(message)
    lines = [f"{message['role']}:", str(message["content"] or "")]
    lines += [f"calls {call['tool']} {call['arguments']}" for call in written.get("calls", ())]
    lines += [f"attaches {each['name']} {each['sha256'][:12]}" for each in written.get("attachments", ())]
    return "\n".join(lines)
