"""What a model's reply amounts to: tool calls, an answer, or neither."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from subflows.agents.conversation import conversations
from subflows.agents.tool_calls.recovery import with_calls_as_meant
from subflows.core.jobs.states import Failure
from subflows.models.protocol import EMIT_RESULT, JsonSchema, Reply, ToolCall
from subflows.schemas.answers import OutputError

_SHOWN_OF_A_REFUSAL = 300  # characters


class NoAnswer(OutputError):
    """A whole reply that is neither an answer nor a call."""


@dataclass(slots=True)
class Turn:
    reply: Reply
    text: str
    """The answer, if it has no calls."""
    calls: Sequence[ToolCall]
    fault: Failure | NoAnswer | None
    """A `Failure` ends the agent. After `NoAnswer`, the model may be asked again."""


def read_turn(reply: Reply, tools: Collection[str], schema: JsonSchema | None, *, repairs_calls: bool = True) -> Turn:
    has_unreadable_call = False
    may_have_calls = reply.tool_calls or tools or EMIT_RESULT in (reply.text or "")
    if may_have_calls and repairs_calls:
        reply, has_unreadable_call = with_calls_as_meant(reply, tools, schema)
    text, calls = reply.text or "", reply.tool_calls
    if calls and schema is not None:
        answers = dict.fromkeys(call.arguments for call in calls if call.name == EMIT_RESULT)
        calls = [call for call in calls if call.name != EMIT_RESULT]
        if not calls:  # an answer beside other calls was written without their results, so it is dropped
            text = "\n".join(answers)
    return Turn(reply, text, calls, _fault_of(reply, text, calls, has_unreadable_call))


def _fault_of(
    reply: Reply, text: str, calls: Sequence[ToolCall], has_unreadable_call: bool
) -> Failure | NoAnswer | None:
    if reply.finish == "length":
        return Failure("output", f"{conversations.CUT_OFF}. Ask for less; the host sets the limit.")
    if reply.finish == "refusal":
        ending = f": {text[:_SHOWN_OF_A_REFUSAL]}" if text else "."
        return Failure("provider", conversations.REFUSED + ending)
    if has_unreadable_call:
        return NoAnswer("a tool call arrived as text, and was not run")
    has_only_reasoned = not text and reply.usage is not None and reply.usage.reasoning_tokens > 0
    if not calls and (reply.finish == "empty" or has_only_reasoned):
        return NoAnswer(conversations.NO_ANSWER)
    return None
