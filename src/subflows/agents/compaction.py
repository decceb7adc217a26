"""Keeping a long conversation within the model's context.

Nothing is deleted. The summary is written on the first message that it does not cover, and requests show the job's
prompt, the summary and the messages from there on.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

from subflows.core.errors import UsageError
from subflows.core.jobs import Failure
from subflows.models.estimates import request_tokens
from subflows.models.protocol import Message

if TYPE_CHECKING:
    from subflows.agents.loop import Agent

_SUMMARISE = (
    "Stop here, and write notes for yourself to go on from, since this conversation is about to be replaced by them. "
    "Keep every fact, name, figure and decision that the task still needs, and say what is left to do."
)


def visible(messages: Sequence[Message], own: int) -> list[Message]:
    """What the model is shown. `own` is the place of the job's prompt."""
    cut = next((i for i in range(len(messages) - 1, 0, -1) if "summary" in messages[i]), None)
    if cut is None:
        return list(messages)
    first = dict(messages[cut])
    notes = f"[Your notes on the conversation so far]\n{first.pop('summary')}"
    if first["role"] == "user":
        return [{**first, "content": f"{notes}\n\n{first['content']}"}, *messages[cut + 1 :]]
    opening = {name: value for name, value in messages[own if own < cut else 0].items() if name != "summary"}
    return [{**opening, "content": f"{opening['content']}\n\n{notes}"}, first, *messages[cut + 1 :]]


async def compact(agent: Agent, messages: list[Message]) -> None:
    """Summarise all before the last turn, if the next request would be too long. It is one more paid request."""
    threshold, own = agent.settings.compact, len(agent.history)
    if threshold is True:
        endpoint = agent.settings.endpoint(agent.run.tasks)
        threshold = int(0.8 * ((await endpoint.info(agent.settings.resources)).context_tokens or 0))
        if not threshold:
            error = UsageError("this model's context size is unknown. Give the profile compact=<tokens>.")
            raise Failure("exception", str(error), error)
    request = agent.next_request(messages)
    cut = max([own, *(i for i, message in enumerate(messages) if message["role"] == "assistant")])
    if cut == 0 or cut == own + 1 or "summary" in messages[cut] or request_tokens(request) <= threshold:
        return
    earlier = [*visible(messages[:cut], own), {"role": "user", "content": _SUMMARISE}]
    reply = await agent.ask(dataclasses.replace(request, messages=earlier, output_schema=None, tools=()), quiet=True)
    if reply.finish != "stop" or not reply.text.strip():
        raise Failure("output", "the conversation could not be compacted: the model wrote no whole summary.")
    messages[cut] = {**messages[cut], "summary": reply.text}
    agent.run.emit("job.compacted", agent, None, {"messages": cut})
    await agent.commit()
