"""Tool calls get the recovery that answers get: one valid reading, and nothing invented."""

import json

import pydantic
import pytest

import subflows
from subflows import Reply, ToolCall, Usage
from subflows.testing import FakeModel, call

pytestmark = pytest.mark.anyio

BOLTS = '{"items": ["bolts"]}'
AS_JSON = f'{{"name": "stock", "arguments": {BOLTS}}}'


def stock(items: list[str]) -> str:
    """Count what is in the warehouse."""
    return f"12 {items[0]}"


async def ask(*replies, schema=None, tools=(stock,), **limits):
    """The model gives these replies in turn, and then repeats the last message."""
    left = list(replies)
    model = FakeModel(lambda request: left.pop(0) if left else request.messages[-1]["content"])

    async def flow(ctx):
        return await ctx.agent("a", "How many?", schema, tools=tools)

    return await subflows.run(flow, model=model, tools=tools, limits=subflows.Limits(**limits)), model.requests


@pytest.mark.parametrize(
    "reply",
    [
        *(
            ToolCall(name, BOLTS)
            for name in ["stock<|channel|>commentary", "functions.stock:0", " Stock\n", "default_api.stock"]
        ),
        ToolCall(f"stock({BOLTS})", ""),
        *(
            ToolCall("stock", arguments)
            for arguments in [
                json.dumps({"items": '["bolts"]'}),
                json.dumps(BOLTS),
                f'{{"arguments": {BOLTS}}}',
                f"```json\n{BOLTS}\n```",
                BOLTS + BOLTS,
                BOLTS + "<|call|>",
                "{'items': ['bolts'],}",
            ]
        ),
        AS_JSON,
        f"```json\n[{AS_JSON}]\n```",
        f"Let me look.\n<tool_call>\n{AS_JSON}\n</tool_call>",
        f"[TOOL_CALLS]stock[ARGS]{BOLTS}",
        f"<function=stock>{BOLTS}</function>",
        f'<|python_tag|>{{"type": "function", "name": "stock", "parameters": {BOLTS}}}',
        json.dumps({"tool_calls": [{"id": "1", "function": {"name": "stock", "arguments": BOLTS}}]}),
        '[stock(items=["bolts"])]',
        '```tool_code\nstock(items=["bolts"])\n```',
    ],
    ids=repr,
)
async def test_a_call_with_one_valid_reading_runs_at_no_extra_cost(reply):
    result, requests = await ask(reply)
    assert (result.output, len(requests)) == ("12 bolts", 2)
    assert requests[1].messages[1]["tool_calls"][0]["function"]["name"] == "stock"


@pytest.mark.parametrize(
    "reply",
    [
        ToolCall("stock", '{"items": ["bol'),
        ToolCall("stock", BOLTS + '{"items": ["nuts"]}'),
        ToolCall("stock", '{"items": "bolts"}'),
        ToolCall("stocks", BOLTS),
        ToolCall("stock.delete", BOLTS),
        ToolCall("", BOLTS),
    ],
    ids=repr,
)
async def test_a_call_that_needs_a_guess_goes_back_to_the_model(reply):
    result, requests = await ask(reply)
    assert result.output.startswith("Error: ")
    assert requests[1].messages[1]["tool_calls"][0]["function"]["name"].replace("_", "").isalnum()


@pytest.mark.parametrize(
    "text", ["<tool_call>\n<function=stock>\n<parameter=items>bolts</parameter>", '<tool_call>{"name": "stock", "argu']
)
async def test_a_call_in_text_that_cannot_be_read_is_never_the_answer(text):
    assert (await ask(text, call("stock", items=["bolts"])))[0].output == "12 bolts"
    result, requests = await ask(*[text] * 3)
    assert (result.error, len(requests)) == ("a tool call arrived as text, and was not run", 3)


@pytest.mark.parametrize(
    "text",
    [
        f"The model should send {AS_JSON} here.",
        f"It looks like this:\n```\n<tool_call>{AS_JSON}</tool_call>\n```",
        '{"name": "stock", "count": 12}',
        '{"name": "other", "arguments": {"stock": 1}}',
    ],
)
async def test_an_answer_that_only_mentions_a_call_stays_an_answer(text):
    assert (await ask(text))[0].output == text


async def test_an_answer_whose_schema_asks_for_a_call_stays_an_answer():
    class Plan(pydantic.BaseModel):
        name: str
        arguments: dict

    assert (await ask(AS_JSON, schema=Plan))[0].output.name == "stock"


async def test_an_object_with_none_of_the_fields_is_not_an_answer_of_all_defaults():
    class Shortages(pydantic.BaseModel):
        items: list[str] = []

    result, _ = await ask('{"tool": "search", "query": "bolts"}', BOLTS, schema=Shortages)
    assert result.output.items == ["bolts"]


async def test_the_person_approves_the_arguments_that_will_be_used():
    model = FakeModel(lambda request: ToolCall("stock", f"```json\n{BOLTS}\n```"))
    async with subflows.Session(model, tools=[subflows.tool(stock, approval=True)]) as session:
        id = await session.start(lambda ctx: ctx.wait(ctx.agent("a", "x", tools=["stock"])))
        (question,) = (await session.wait(id, "paused")).questions.values()
    assert question.text.endswith(f"with {BOLTS}?")


async def test_a_tool_whose_source_checks_its_arguments_gets_them_recovered_too():
    def remote(**arguments):
        return arguments

    parameters = {"type": "object", "properties": {"items": {"type": "array"}, "note": {"type": "string"}}}
    remote.definition = {"name": "remote", "description": "", "parameters": parameters}
    result, _ = await ask(call("remote", items="[1]", note="[2]"), tools=[remote])
    assert json.loads(result.output) == {"items": [1], "note": "[2]"}


def fetch(page: str) -> str:
    if page == "good":
        return "text"
    raise LookupError("no such page")


@pytest.mark.parametrize(
    ("pages", "turns"),
    [("aaaaa", 3), ("ababab", 5), ([1, 2, 3, 4], 3), ("abcde", None), (["a", "a", "good", "a", "a"], None)],
)
async def test_a_call_that_fails_in_the_same_way_three_times_ends_the_job(pages, turns):
    result, requests = await ask(*[call("fetch", page=page) for page in pages], tools=[fetch])
    if turns is None:
        assert result.ok
    else:
        assert (result.status, len(requests)) == ("failed", turns)
        assert requests[-1].messages[2]["content"].removeprefix("Error: ") in result.error


@pytest.mark.parametrize("reply", [Reply(finish="empty"), Reply(usage=Usage(9, 9, reasoning_tokens=9))])
async def test_a_reply_that_has_only_reasoning_is_never_the_answer(reply):
    assert (await ask(reply, "12"))[0].output == "12"
    result, _ = await ask(reply, output_retries=0)
    assert (result.status, "only reasoning" in result.error) == ("failed", True)
