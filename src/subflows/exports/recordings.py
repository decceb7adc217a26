"""A recording: what a run's agents were asked and what they answered, as a YAML document for each.

It has no times, ids, usage, errors' texts or providers' fields. So it holds no key or address of a model, and a second
recording differs only where the conversations do.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import pydantic
import yaml

from subflows.agents.conversation import conversations
from subflows.core.details import AgentDetails
from subflows.core.errors import UsageError
from subflows.core.files import read_text
from subflows.core.fingerprints import digest, digest_value, parts_of
from subflows.core.results import Citation, ErrorKind
from subflows.core.rows import JobRow
from subflows.core.values import explain
from subflows.exports.jobs import prompt_place
from subflows.models.protocol import PAUSED, Message, ProviderCall

if TYPE_CHECKING:
    from subflows.store.reading.snapshots import RunSnapshot

DIGESTED = ("schema", "tools", "sampling")
"""The parts of a request of which a store keeps only a digest."""

_HEADER = {"subflows recording": 1}
_FROM_THE_PROVIDER = ("provider_calls", "citations", PAUSED)
_SHORT_SYSTEM = 80  # characters; a longer system prompt stands once, under a name
_CONVERSATIONS_KEPT = 10_000  # that a later job may name as its start; an older one is written out again
_ODD_BREAKS = re.compile("[\x85\u2028\u2029]")
_AGAIN = "Record it again with `subflows export ID --format replay`."


# Writing


def as_recording(run: RunSnapshot, rows: Iterable[JobRow]) -> Iterator[str]:
    yield _dump(_HEADER)
    systems: dict[str, str] = {}  # names, by the text's digest
    ended: dict[str, str] = {}  # paths, by the conversation's digest
    for row in rows:
        if not row.details.has_conversation:
            continue
        parts, agent = parts_of(row.fingerprint), AgentDetails.of(row)
        job: dict[str, Any] = {"job": row.path, "model": agent.model, "reasoning": agent.reasoning}
        if agent.system and len(agent.system) > _SHORT_SYSTEM:
            if (key := digest(agent.system)) not in systems:
                systems[key] = f"system-{len(systems) + 1}"
                yield "---\n" + _dump({"name": systems[key], "text": agent.system})
            job["system from"] = systems[key]
        else:
            job["system"] = agent.system
        job |= {part: parts[part] for part in DIGESTED}
        job |= _conversation(row, ended.get(parts["conversation"]))
        job["ended"] = _unanswered_ending(run, row)
        yield "---\n" + _dump({name: value for name, value in job.items() if value})
        if row.details.messages:
            ended[digest_value(conversations.essence(conversations.continued(row.details.messages)))] = row.path
            if len(ended) > _CONVERSATIONS_KEPT:
                del ended[next(iter(ended))]


def _conversation(row: JobRow, continues: str | None) -> dict[str, Any]:
    messages, own = row.details.messages or [], prompt_place(row)
    written = [written_form(message) for message in messages]
    for place, message in enumerate(messages):
        if "summary" in message:
            written[place]["summary"] = message["summary"]
        written[place] |= _from_the_provider(message)
        if place > own and message["role"] == "assistant" and (finish := _finish(row, messages[place + 1 : place + 2])):
            written[place]["finish"] = finish
    if continues is not None and not any("summary" in message for message in messages[:own]):
        return {"continues": continues, "messages": written[own:]}
    return {"history": written[:own], "messages": written[own:]}


def _from_the_provider(message: Message) -> dict[str, Any]:
    fields = {field: message[field] for field in _FROM_THE_PROVIDER if field in message}
    if calls := fields.get("provider_calls"):  # a null would be read back as text
        fields["provider_calls"] = [{name: value for name, value in call.items() if value} for call in calls]
    return fields


def _finish(row: JobRow, following: Sequence[Message]) -> str | None:
    """Why a reply was no whole answer. A store keeps only what the agent made of that."""
    if following and following[0]["role"] != "user":
        return None
    verdict = following[0]["content"] if following else row.error or ""
    if verdict.startswith(conversations.CUT_OFF):
        return "length"
    if verdict.startswith(conversations.REFUSED):
        return "refusal"
    return "empty" if verdict.startswith(conversations.NO_ANSWER) else None


def _unanswered_ending(run: RunSnapshot, row: JobRow) -> str | None:
    """How the job ended, if that may have left a request without a reply."""
    if row.status == "completed" or row.error_kind in ("output", "turns"):
        return None
    return run.view_of(row).error_kind or "cancelled"


def written_form(message: Message) -> dict[str, Any]:
    """What was said, without the ids and signatures that differ each time."""
    written = {message["role"]: message["content"] or ""}
    if calls := message.get("tool_calls"):
        functions = [call["function"] for call in calls]
        written["calls"] = [{"tool": each["name"], "arguments": each["arguments"]} for each in functions]
    if attached := message.get("attachments"):
        written["attachments"] = [{"name": each["name"], "sha256": each["sha256"]} for each in attached]
    return written


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_text(dumper: _Dumper, text: str) -> yaml.Node:
    style = None
    if _ODD_BREAKS.search(text):  # any other style would read them back as line feeds
        style = '"'
    elif "\n" in text:
        style = "|"
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _represent_text)


def _dump(document: dict[str, Any]) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=116)


# Reading


class _Strict(pydantic.BaseModel, extra="forbid"):
    pass


class _Call(_Strict):
    tool: str
    arguments: str


class _Attachment(_Strict):
    name: str
    sha256: str


class _Message(_Strict):
    user: str | None = None
    assistant: str | None = None
    tool: str | None = None
    calls: list[_Call] = []
    attachments: list[_Attachment] = []
    provider_calls: list[ProviderCall] = []
    citations: list[Citation] = []
    paused: bool = False
    summary: str | None = None
    finish: Literal["length", "refusal", "empty"] | None = None


class _System(_Strict):
    name: str
    text: str


class _Job(_Strict):
    job: str
    model: str | None = None
    reasoning: str | None = None
    system: str | None = None
    system_from: Annotated[str | None, pydantic.Field(alias="system from")] = None
    schema_digest: Annotated[str, pydantic.Field(alias="schema")] = ""
    tools: str = ""
    sampling: str = ""
    continues: str | None = None
    history: list[_Message] = []
    messages: list[_Message] = []
    ended: ErrorKind | None = None


@dataclass(frozen=True, slots=True)
class RecordedJob:
    path: str
    settings: dict[str, str]
    """Its model, reasoning and system prompt, and the digests of `DIGESTED`. An absent one is empty."""
    messages: list[Message]
    """As an agent keeps them. A reply that was no whole answer also has `finish`."""
    own: int
    """The place of its prompt among them. There is none if the job never began."""
    ended: ErrorKind | None


def read_recording(path: Path, encoding: str | None = None) -> dict[str, RecordedJob]:
    """The jobs, by path."""
    documents = _documents(path, encoding)
    if next(documents, (0, None))[1] != {name: str(value) for name, value in _HEADER.items()}:
        raise UsageError(f"{path} does not begin with `subflows recording: 1`. {_AGAIN}")
    systems: dict[str, str] = {}
    jobs: dict[str, RecordedJob] = {}
    for line, document in documents:
        try:
            if "text" in document:
                system = _System.model_validate(document)
                systems[system.name] = system.text
            else:
                job = _recorded(_Job.model_validate(document), systems, jobs)
                jobs[job.path] = job
        except ValueError as error:
            raise UsageError(f"{path}, line {line}: {explain(error)}. {_AGAIN}") from None
    return jobs


def _documents(path: Path, encoding: str | None) -> Iterator[tuple[int, Any]]:
    """Each with its first line. Every scalar is text, so a reply of `no` or `1.10` needs no quotes."""
    try:
        loader = yaml.BaseLoader(read_text(path, encoding))
        while loader.check_node():
            node = loader.get_node()
            assert node is not None
            if document := loader.construct_document(node):
                yield node.start_mark.line + 1, document
    except (yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"{path} is not valid YAML ({' '.join(str(error).split())[:300]}). {_AGAIN}") from None


def _recorded(job: _Job, systems: dict[str, str], earlier: dict[str, RecordedJob]) -> RecordedJob:
    if job.job in earlier:
        raise ValueError(f"the job {job.job!r} is recorded twice")
    if job.system_from is not None and job.system_from not in systems:
        raise ValueError(f"no system prompt above has the name {job.system_from!r}")
    if job.continues is not None and job.continues not in earlier:
        raise ValueError(f"it continues {job.continues!r}, which is no job above")
    messages = [] if job.continues is None else conversations.continued(earlier[job.continues].messages)
    _extend(messages, job.history)
    own = len(messages)
    _extend(messages, job.messages)
    settings = {
        "model": job.model or "",
        "reasoning": job.reasoning or "",
        "system": systems.get(job.system_from or "", job.system or ""),
        "schema": job.schema_digest,
        "tools": job.tools,
        "sampling": job.sampling,
    }
    return RecordedJob(job.job, settings, messages, own, job.ended)


def _extend(messages: list[Message], written: list[_Message]) -> None:
    open_calls: list[dict[str, Any]] = []
    for each in written:
        texts = each.model_dump(include={"user", "assistant", "tool"}, exclude_none=True)
        if len(texts) != 1:
            raise ValueError("each message has one of `user`, `assistant` and `tool`")
        ((role, content),) = texts.items()
        message = {"role": role, "content": content}
        message |= each.model_dump(include={"attachments", "summary", "finish"}, exclude_defaults=True)
        message |= each.model_dump(include=set(_FROM_THE_PROVIDER), exclude_defaults=True)
        if each.calls:
            message["tool_calls"] = [
                {"id": str(number), "function": {"name": call.tool, "arguments": call.arguments}}
                for number, call in enumerate(each.calls)
            ]
            open_calls = list(message["tool_calls"])
        if role == "tool":
            if not open_calls:
                raise ValueError("a tool's result follows no call")
            message["tool_call_id"] = open_calls.pop(0)["id"]
        messages.append(message)
