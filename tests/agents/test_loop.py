import json
import logging

import anyio
import pydantic
import pytest

import subflows
from subflows import Limits, Profile, Reply, ToolCall, Usage, UsageError
from subflows.testing import FakeModel, call, reply

pytestmark = pytest.mark.anyio


class Item(pydantic.BaseModel):
    id: int


def add(a: int, b: int = 1) -> int:
    return a + b


def scripted(*replies):
    remaining = iter(replies)
    return FakeModel(lambda request: next(remaining))


async def ask(model, schema=None, session=None, **options):
    return await subflows.run(lambda ctx: ctx.agent("job", "Do it.", schema, **options), model=model, **session or {})


async def test_an_invalid_answer_goes_back_with_its_path():
    fake = scripted(reply([{"id": 1}, {"id": "x"}], input_tokens=5), reply([{"id": 1}], input_tokens=7))
    result = await ask(fake, list[Item])
    assert (result.output, result.usage.input_tokens) == ([Item(id=1)], 12)
    assert "structured output failed validation: output[1].id" in fake.requests[1].messages[-1]["content"]
    assert [len(request.messages) for request in fake.requests] == [1, 3]


@pytest.mark.parametrize("retries", [0, 2])
async def test_repairs_stop_at_output_retries(retries):
    fake = FakeModel(lambda request: "I'd rather not.")
    result = await ask(fake, Item, {"limits": Limits(output_retries=retries)})
    assert (result.error_kind, result.text, len(fake.requests)) == ("output", "I'd rather not.", retries + 1)
    assert result.error.startswith("structured output missing")


async def test_emit_result_is_the_answer_unless_other_calls_come_with_it():
    fake = scripted([call("emit_result", id=1), call("add", a=1)], call("emit_result", id=2))
    result = await ask(fake, Item, {"tools": [add]}, tools=["add"])
    assert result.output == Item(id=2)
    assert [message["role"] for message in fake.requests[1].messages] == ["user", "assistant", "tool"]


@pytest.mark.parametrize(("finish", "kind"), [("length", "output"), ("refusal", "provider")])
async def test_a_reply_that_was_cut_off_or_refused_is_never_accepted(finish, kind):
    result = await ask(scripted(Reply("12", finish=finish, usage=Usage(1, 2))), int)
    assert (result.error_kind, result.text, result.usage) == (kind, "12", Usage(1, 2))


async def test_max_turns_ends_a_tool_loop_that_can_then_be_resumed():
    async def flow(ctx):
        looped = await ctx.agent("loop", "x", tools=["add"])
        return looped, await ctx.agent("again", "Wrap up.", resume=looped.id)

    fake = FakeModel(lambda request: call("add", a=1) if request.tools else "done")
    looped, again = await subflows.run(flow, model=fake, tools=[add], limits=Limits(max_turns=3))
    assert (looped.error_kind, looped.resumable, again.output, len(fake.requests)) == ("turns", True, "done", 4)
    messages = fake.requests[-1].messages
    asked = [each["id"] for message in messages for each in message.get("tool_calls", ())]
    assert asked == [message["tool_call_id"] for message in messages if message["role"] == "tool"]
    assert len(set(asked)) == 3


async def test_resume_continues_a_copy_also_from_another_run(session, model):
    first = await session.run(lambda ctx: ctx.agent("a", "one", system="Be brief."))

    async def branch(ctx):
        for name in ("two", "three"):
            await ctx.agent(name, name, resume=first.id)

    await session.run(branch)
    assert [[message["content"] for message in request.messages] for request in model.requests[1:]] == [
        ["one", "re: one", "two"],
        ["one", "re: one", "three"],
    ]
    assert model.requests[-1].system == "Be brief."
    with pytest.raises(UsageError, match="unknown conversation"):
        await session.child().run(branch)


async def test_a_conversation_without_an_answer_is_not_resumable(session):
    failed = await session.run(lambda ctx: ctx.agent("fail", "x"))
    assert not failed.resumable
    with pytest.raises(UsageError, match="not resumable"):
        await session.run(lambda ctx: ctx.agent("a", "x", resume=failed.id))


async def test_settings_come_from_the_call_then_the_profile():
    async def flow(ctx):
        await ctx.agent("plain", "x")
        await ctx.agent("profile", "x", profile="p")
        await ctx.agent("call", "x", profile="p", system="mine", model="other", reasoning="low", tools=[])
        await ctx.agent("object", "x", model=subflows.LiteLLM("openai/real"))

    fake, profile = FakeModel(), Profile("p", "theirs", "big", "high", ["add"])
    await subflows.run(flow, model=fake, profiles=[profile], tools=[add])
    assert [(r.system, r.model, r.reasoning, len(r.tools)) for r in fake.requests] == [
        (None, None, None, 0),
        ("theirs", "big", "high", 1),
        ("mine", "other", "low", 0),
        (None, "openai/real", None, 0),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"profiles": [Profile("p"), Profile("p")]}, "duplicate profile"),
        ({"profiles": [Profile("p", tools=["sub"])], "tools": [add]}, r"unknown tool 'sub'.*'add'"),
        ({"profiles": ["p"]}, "Profile"),
        ({"limits": {"max_jobs": 1}}, "Limits"),
        ({"model": " "}, "non-empty"),
        ({"notify": "me"}, "function"),
    ],
)
def test_a_session_checks_what_it_is_given(options, message):
    with pytest.raises(UsageError, match=message):
        subflows.Session(**options)


@pytest.mark.fake_clock
async def test_a_jobs_timeout_counts_from_its_first_slot():
    async def slow(request):
        await anyio.sleep(int(request.prompt))
        return "done"

    async def flow(ctx):
        return await ctx.wait([ctx.agent(f"job-{i}", seconds, timeout=5) for i, seconds in enumerate("4494")])

    results = await subflows.run(flow, model=FakeModel(slow), limits=Limits(max_concurrency=1))
    assert [result.error_kind for result in results] == [None, None, "timeout", None]


async def test_several_calls_in_one_turn_run_side_by_side():
    first_began, second_began = anyio.Event(), anyio.Event()

    async def first():
        first_began.set()
        await second_began.wait()
        return {"from": "first"}

    async def second():
        second_began.set()
        await first_began.wait()
        return "second"

    fake = scripted([ToolCall("first", "", "same"), ToolCall("second", "{}", "same")], "done")
    await ask(fake, None, {"tools": [first, second]}, tools=[first, second])
    results = fake.requests[1].messages[2:]
    assert [message["content"] for message in results] == ['{"from":"first"}', "second"]
    assert results[0]["tool_call_id"] != results[1]["tool_call_id"]


@pytest.mark.parametrize(
    ("attempt", "told"),
    [
        (call("divide", by=0), "ZeroDivisionError"),
        (call("divide", by="x"), "invalid arguments for divide: by:"),
        (call("divide", by=1, extra=2), "extra"),
        (ToolCall("divide", "{not json"), "invalid arguments"),
        (call("add", a=1), "no tool 'add'. Your tools: divide"),
    ],
)
async def test_a_tools_error_goes_back_to_the_model(attempt, told):
    def divide(by: int):
        return 1 / by

    fake, events = scripted(attempt, "sorry"), []
    result = await ask(fake, None, {"tools": [divide, add], "on_event": events.append}, tools=["divide"])
    assert (result.output, told in fake.requests[1].messages[-1]["content"]) == ("sorry", True)
    assert told in next(event.data["error"] for event in events if event.type == "tool.ended")


async def test_a_runner_replaces_the_loop_and_is_validated():
    async def runner(request):
        return {"ok": Reply('{"id": 1}', usage=Usage(3, 4, 0.1)), "value": Item(id=2), "bad": {}}[request.prompt]

    async def flow(ctx):
        return await ctx.wait([ctx.agent(p, p, Item, profile="own") for p in ("ok", "value", "bad", "raise")])

    fake = FakeModel()
    results = await subflows.run(flow, model=fake, profiles=[Profile("own", runner=runner)])
    assert [result.output or result.error_kind for result in results] == [Item(id=1), Item(id=2), "output", "exception"]
    assert (results[0].usage, results[0].resumable, fake.requests) == (Usage(3, 4, 0.1), False, [])


async def test_a_runner_holds_a_slot_and_can_be_cancelled(model):
    began, stopped = anyio.Event(), []

    async def runner(request):
        began.set()
        try:
            await anyio.sleep_forever()
        finally:
            stopped.append(request.name)

    async def flow(ctx):
        own, other = ctx.agent("own", "x", profile="own"), ctx.agent("other", "x")
        await began.wait()
        await anyio.wait_all_tasks_blocked()
        assert model.paths == []
        own.cancel()
        await other

    await subflows.run(flow, model=model, profiles=[Profile("own", runner=runner)], limits=Limits(max_concurrency=1))
    assert (stopped, model.paths) == (["own"], ["other"])


async def test_the_fake_invents_answers_has_a_price_and_keeps_1000_requests():
    async def flow(ctx):
        return await ctx.wait([ctx.agent(f"job-{i}", "x", list[Item]) for i in range(1001)])

    fake = FakeModel()
    results = await subflows.run(flow, model=fake)
    assert all(isinstance(result.output[0], Item) and result.usage.cost > 0 for result in results)
    assert len(fake.requests) == 1000
    assert "id" in json.dumps(fake.requests[0].output_schema)


@pytest.mark.parametrize(("variable", "chosen"), [(None, "local"), ("openai/some-model", "openai/some-model")])
async def test_the_default_model_is_said_once(monkeypatch, caplog, variable, chosen):
    names = []
    monkeypatch.setattr("subflows.models.client.names.by_name", lambda name: names.append(name) or FakeModel())
    if variable:
        monkeypatch.setenv("SUBFLOWS_MODEL", variable)
    with caplog.at_level(logging.WARNING):
        await subflows.run(lambda ctx: ctx.wait([ctx.agent("a", "x"), ctx.agent("b", "x")]))
    assert (names, [chosen in record.message for record in caplog.records]) == ([chosen], [True])
