"""Going through an agent's stored conversation again, for as long as its tool calls give what they gave.

The replies cost nothing, since each answers the very messages that it answered before. What is still to come is kept in
the agent's footprint, so a crash halfway loses none of it. Invariant: if that begins with results, they belong to the
last reply in the conversation.
"""

from __future__ import annotations

import itertools
from collections.abc import Awaitable, Callable, Sequence

from subflows.agents.conversation import conversations
from subflows.agents.settings import Settings
from subflows.core.rows import JobRow
from subflows.models.protocol import Message
from subflows.tools.files.footprints import Footprint


def can_retrace(settings: Settings) -> bool:
    """A runner's calls are its own, our built-in tools have acted on the workflow already, and a dry run calls none."""
    return settings.runner is None and not settings.has_own_tools and settings.real_model is None


def start(row: JobRow, own: int, *, keeps_turns: bool) -> tuple[list[Message], Footprint]:
    """The conversation up to the job's prompt, which is at `own`, and a footprint that has the rest ahead of it.

    Without `keeps_turns`, that is only what the agent was sent.
    """
    old = Footprint() if row.details.footprint is None else Footprint.unpack(row.details.footprint)
    messages = list(row.details.messages or ())
    made_here = 0
    if row.attempt:
        made_here = max(len(messages), old.made_here)
    while old.ahead and old.ahead[0]["role"] == messages[-1]["role"] == "tool":
        messages.pop()
    ahead = [*messages[own + 1 :], *old.ahead]
    footprint = Footprint(made_here=made_here, tree_tools=old.tree_tools, is_retraced=True)
    if old.in_worktree and old.needs_tree and not old.span:  # 0.1.0 did not note which tools those were
        footprint.tree_tools = [call["function"]["name"] for each in ahead for call in each.get("tool_calls", ())]
    footprint.ahead = ahead if keeps_turns else _corrections(ahead)
    return messages[: own + 1], footprint


async def go_through(
    messages: list[Message],
    footprint: Footprint,
    settings: Settings,
    use_tools: Callable[[], Awaitable[None]],
) -> str | None:
    """Move what is ahead into the conversation. Gives the first tool whose result differs, and stops there."""
    changed = None
    while footprint.ahead:
        stored = list(itertools.takewhile(lambda message: message["role"] == "tool", footprint.ahead))
        if not stored:
            messages.append(footprint.ahead.pop(0))
            continue
        reply = next(place for place in reversed(range(len(messages))) if messages[place]["role"] != "tool")
        names = {call["id"]: call["function"]["name"] for call in messages[reply]["tool_calls"]}
        open_calls = {call["id"] for call in conversations.unanswered(messages)}
        for place, result in enumerate(stored, reply + 1):
            id = result["tool_call_id"]
            if id in open_calls and not _is_called_again(names[id], settings, footprint, place):
                messages.append(result)
        await use_tools()
        today = {result["tool_call_id"]: _said(result) for result in messages[reply + 1 :]}
        differing = (each for each in stored if today[each["tool_call_id"]] != _said(each))
        changed = next((names[each["tool_call_id"]] for each in differing), None)
        rest = footprint.ahead[len(stored) :]
        footprint.ahead = rest if changed is None else _corrections(rest)
    footprint.made_here = 0
    return changed


def _said(result: Message) -> list[object]:
    return [result["content"], *result.get("attachments", ())]


def _is_called_again(name: str, settings: Settings, footprint: Footprint, place: int) -> bool:
    tool = settings.tools.get(name)
    if tool is None:
        return False
    if footprint.in_worktree and (tool.works_on_files or name in footprint.tree_tools):  # the copy needs its changes
        return True
    if tool.works_on_files:
        return tool.once is not True
    return settings.repeats(tool) and place >= footprint.made_here


def _corrections(messages: Sequence[Message]) -> list[Message]:
    """What the agent was sent as it worked. It holds whatever the agent then goes on to do."""
    sent = (each for each in messages if each["role"] == "user" and not each["content"].endswith(conversations.REPAIRS))
    return [{"role": "user", "content": each["content"]} for each in sent]
