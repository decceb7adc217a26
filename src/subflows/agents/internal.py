"""The part of the workflow languages' internal API that needs agents. The rest is in `core.internal`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from subflows.agents.conversation.assignments import Assignment
from subflows.agents.factory import factory_of
from subflows.agents.loop.agent import Agent
from subflows.agents.loop.one_turn import OneTurn
from subflows.agents.questions import Form
from subflows.agents.registry import Registry
from subflows.core.context import AgentOptions, Context, flow_of
from subflows.core.rows import JobRow
from subflows.core.sessions.state import SessionState, session_of
from subflows.core.waiting.handles import Handle, job_of
from subflows.models.protocol import Closable, Message

__all__ = [
    "Form",
    "Registry",
    "RootSession",
    "SessionState",
    "is_dry_run",
    "registry_of",
    "restored_messages",
    "start_one_turn",
    "tool_calls_of",
]

C = TypeVar("C", bound=Closable)


def registry_of(ctx: Context) -> Registry:
    """What the workflow's session offers."""
    return factory_of(session_of(flow_of(ctx).run)).registry


def is_dry_run(ctx: Context) -> bool:
    """Whether answers are invented, so that a loop which waits for a certain answer may never end."""
    return flow_of(ctx).run.session.invent is not None


def restored_messages(handle: Handle[Any], failed_row: JobRow | None = None) -> list[Message]:
    """What an agent that has just been started took over from the store, without the conversation that it continues.

    Args:
        failed_row: The row that `repeat_failure` has made it repeat, if any.
    """
    agent = job_of(handle)
    assert isinstance(agent, Agent)
    row = agent.unchecked_row or failed_row
    messages = agent.conversation.messages if row is None else row.details.messages
    return list(messages or ())[len(agent.assignment.history) :]


def start_one_turn(ctx: Context, name: str, prompt: str, options: AgentOptions) -> Handle[str]:
    """One request whose tools are offered and not run. Its output is JSON, with `content` and `tool_calls`."""
    flow = flow_of(ctx)
    flow.check(name)
    made = factory_of(session_of(flow.run)).make_agent(flow, name, prompt, None, options)
    assert isinstance(made, Agent)
    asked = made.assignment
    job = OneTurn(flow, name, Assignment(prompt, None, asked.settings, asked.history, key="one-turn"))
    flow.admit(job)
    return Handle(job)


async def tool_calls_of(handle: Handle[Any]) -> list[dict[str, Any]]:
    """The calls that a settled agent made, each with its result. They are the same whether it ran or was served."""
    agent = job_of(handle)
    assert isinstance(agent, Agent)
    messages, row_id = agent.conversation.messages, agent.conversation.row_id
    archive = session_of(agent.run).services.archive
    if row_id is not None and archive is not None:
        row = await agent.run.tasks.result_of(archive.find_conversation(row_id))
        messages = [] if row is None else row.details.messages or []
    results = {each["tool_call_id"]: each["content"] for each in messages if each["role"] == "tool"}
    calls = []
    for call in [call for message in messages for call in message.get("tool_calls", ())]:
        said, function = results.get(call["id"], "Error: this call did not finish."), call["function"]
        is_error = said.startswith("Error: ")
        outcome = {"success": not is_error, "output": None if is_error else said, "error": said if is_error else None}
        calls.append({"call_id": call["id"], "name": function["name"], "arguments": function["arguments"]} | outcome)
    return calls


class RootSession:
    """The root of a session's family, for what a language keeps from one run to the next."""

    def __init__(self, session: SessionState) -> None:
        while session.parent is not None:
            session = session.parent
        self._session = session
        self.tasks = session.tasks

    @classmethod
    def of(cls, ctx: Context) -> RootSession:
        return cls(session_of(flow_of(ctx).run))

    @property
    def closed(self) -> bool:
        return self._session.closed

    def resource(self, factory: Callable[[], C]) -> C:
        """The session's one `factory()`, which is closed with it."""
        return factory_of(self._session).client.resources.get(factory)


def turn_cap(ctx: Context, profile: object) -> int | None:
    """The `max_turns` of an agent that this workflow starts with this profile, if the call sets none."""
    own = None if profile is None else registry_of(ctx).profile_settings(profile).max_turns
    return own or flow_of(ctx).limits.max_turns
