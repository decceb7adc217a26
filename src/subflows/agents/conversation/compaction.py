"""Keeping a long conversation within the model's context.

Nothing is deleted. The summary is written on the first message that it does not cover, and requests show the job's
prompt, the summary and the messages from there on. Each reply carries the tokens that its provider counted, so only
what has followed it is ever estimated, also after a resume.
"""

from __future__ import annotations

import dataclasses
import math
import sys
from collections.abc import Sequence

from subflows.agents.settings import Settings
from subflows.core.errors import UsageError
from subflows.core.jobs.states import Failure
from subflows.models.client.estimates import likely_tokens, most_tokens
from subflows.models.profiles.pictures import USUAL_IMAGE_TOKENS
from subflows.models.protocol import Message, Reply, Request

_TOKENS = "context_tokens"
"""On an assistant message: the tokens of its request and of itself."""
_SUMMARISE = (
    "Stop here, and write notes for yourself to go on from, since this conversation is about to be replaced by them. "
    "Keep every fact, name, figure and decision that the task still needs, and say what is left to do."
)


def visible(messages: Sequence[Message], own: int) -> list[Message]:
    """What the model is shown. `own` is the place of the job's prompt."""
    messages = [_unmarked(message) if _TOKENS in message else message for message in messages]
    cut = next((i for i in range(len(messages) - 1, 0, -1) if "summary" in messages[i]), None)
    if cut is None:
        return list(messages)
    first = dict(messages[cut])
    notes = f"[Your notes on the conversation so far]\n{first.pop('summary')}"
    if first["role"] == "user":
        return [{**first, "content": f"{notes}\n\n{first['content']}"}, *messages[cut + 1 :]]
    opening = dict(messages[own if own < cut else 0])
    opening.pop("summary", None)
    return [{**opening, "content": f"{opening['content']}\n\n{notes}"}, first, *messages[cut + 1 :]]


def _unmarked(message: Message) -> Message:
    return {name: value for name, value in message.items() if name != _TOKENS}


def note_tokens(message: Message, reply: Reply) -> None:
    """Not for a reply that used the provider's tools, whose count adds up several passes over the conversation."""
    if reply.usage is not None and reply.usage.input_tokens and not reply.provider_calls:
        message[_TOKENS] = reply.usage.input_tokens + reply.usage.output_tokens


async def threshold(settings: Settings) -> int:
    """The tokens that a request may have before its conversation is summarised."""
    if settings.compact is not True:
        return settings.compact
    if settings.endpoint.traits.stands_in:  # a fake has no context to fill
        return sys.maxsize
    context_tokens = (await settings.endpoint.info(settings.client.resources)).context_tokens
    if not context_tokens:
        raise UsageError("this model's context size is unknown. Give the profile compact=<tokens>.")
    return int(0.8 * context_tokens)


async def plan(messages: Sequence[Message], own: int, request: Request, threshold: int) -> tuple[int, Request] | None:
    """If `request` is too long: the place of the last turn, and the request that summarises all before it."""
    cut = max([own, *(place for place, message in enumerate(messages) if message["role"] == "assistant")])
    has_nothing_to_summarise = cut in (0, own + 1) or "summary" in messages[cut]
    if has_nothing_to_summarise or await _fits(messages, request, threshold):
        return None
    return cut, dataclasses.replace(request, messages=to_summarise(messages[:cut], own))


def without_tools(request: Request) -> Request:
    return dataclasses.replace(request, output_schema=None, tools=(), web_search=None)


def asking_for_no_call(request: Request) -> Request:
    last = {"role": "user", "content": f"{_SUMMARISE} Call no tool now: reply with the notes alone."}
    return dataclasses.replace(request, messages=[*request.messages[:-1], last])


async def _fits(messages: Sequence[Message], request: Request, threshold: int) -> bool:
    for place in reversed(range(len(messages))):
        if "summary" in messages[place]:  # what was counted before it is no longer shown
            break
        if _TOKENS in messages[place]:
            threshold -= messages[place][_TOKENS]
            request = Request(request.name, request.path, request.prompt, messages[place + 1 :])
            break
    results = (message for message in request.messages if message["role"] == "tool")
    threshold -= USUAL_IMAGE_TOKENS * sum(len(result.get("attachments", ())) for result in results)
    if await most_tokens(request, None, negligible=math.inf) <= threshold:
        return True
    return threshold > 0 and await likely_tokens(request) <= threshold


def to_summarise(messages: Sequence[Message], own: int) -> list[Message]:
    return [*visible(messages, own), {"role": "user", "content": _SUMMARISE}]


def add_summary(messages: list[Message], cut: int, reply: Reply) -> None:
    if reply.finish != "stop" or not reply.text.strip():
        raise Failure("output", "the conversation could not be compacted: the model wrote no whole summary.")
    messages[cut] = {**messages[cut], "summary": reply.text}
