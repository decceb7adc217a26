"""Reading one reply, with no agent around it."""

import pytest

from subflows import Reply, ToolCall, Usage
from subflows.agents.loop.turns import NoAnswer, read_turn
from subflows.core.jobs.states import Failure

SCHEMA = {"type": "integer"}
LOOK = ToolCall(id="1", name="look", arguments="{}")


def emit(arguments):
    return ToolCall(id="2", name="emit_result", arguments=arguments)


@pytest.mark.parametrize(
    ("reply", "schema", "text", "calls"),
    [
        (Reply("Hello."), None, "Hello.", []),
        (Reply(""), None, "", []),
        (Reply("Wait.", [LOOK]), None, "Wait.", ["look"]),
        (Reply("", [LOOK], finish="empty"), None, "", ["look"]),
        (Reply("Here.", [emit("1"), emit("1")]), SCHEMA, "1", []),
        (Reply("", [emit("1"), emit("2")]), SCHEMA, "1\n2", []),
        (Reply("Wait.", [emit("1"), LOOK]), SCHEMA, "Wait.", ["look"]),
        (Reply('<tool_call>{"name": "look", "arguments": {}}</tool_call>'), None, "", ["look"]),
    ],
)
def test_a_whole_reply_is_an_answer_or_calls(reply, schema, text, calls):
    turn = read_turn(reply, ["look"], schema)
    assert (turn.text, [call.name for call in turn.calls], turn.fault) == (text, calls, None)


@pytest.mark.parametrize(
    ("reply", "fault", "words"),
    [
        (Reply("Half", [LOOK], finish="length"), Failure, "cut off"),
        (Reply("No.", finish="refusal"), Failure, "refused to answer: No."),
        (Reply("", finish="refusal"), Failure, "refused to answer."),
        (Reply("Let me see.", finish="empty"), NoAnswer, "no answer"),
        (Reply("", usage=Usage(1, 9, reasoning_tokens=9)), NoAnswer, "no answer"),
        (Reply('<tool_call>{"name": "look", "argu'), NoAnswer, "arrived as text"),
    ],
)
def test_any_other_reply_has_a_fault(reply, fault, words):
    found = read_turn(reply, ["look"], None).fault
    assert type(found) is fault
    assert words in str(found)


def test_a_runners_text_is_never_taken_for_a_call():
    text = '<tool_call>{"name": "look", "arguments": {}}</tool_call>'
    turn = read_turn(Reply(text), ["look"], None, repairs_calls=False)
    assert (turn.text, list(turn.calls), turn.fault) == (text, [], None)
