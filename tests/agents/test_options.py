"""`history`, `sampling`, `max_turns` and `validate`."""

import pytest

import subflows
from subflows import Limits, Profile, Script, Session, UsageError
from subflows.testing import FakeModel, call

pytestmark = pytest.mark.anyio

HISTORY = [{"role": "user", "content": "I am Ada.", "id": 7}, {"role": "assistant", "content": "Hello, Ada."}]


def one(*arguments, **options):
    async def flow(ctx):
        return await ctx.agent("a", "Who am I?", *arguments, **options)

    return flow


def tick() -> str:
    return "tock"


@pytest.mark.parametrize("language", ["python", "script"])
async def test_history_and_sampling_reach_the_model(language):
    options = {"history": [*HISTORY, {"role": "user", "content": " "}], "sampling": {"seed": 1, "stop": "END"}}
    options["profile"] = "cold"
    workflow = (
        one(**options) if language == "python" else Script("return (await ctx.agent('a', 'Who am I?', **input)).ok")
    )
    model, cold = FakeModel(), Profile("cold", sampling={"temperature": 0, "seed": 9})
    await subflows.run(workflow, options if language == "script" else None, model=model, profiles=[cold])
    (request,) = model.requests
    assert [list(message.values()) for message in request.messages] == [
        ["user", "I am Ada."], ["assistant", "Hello, Ada."], ["user", "Who am I?"],
    ]  # fmt: skip
    assert request.sampling == {"temperature": 0, "seed": 1, "stop": ["END"]}


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"history": [], "sampling": {}, "max_turns": 3, "validate": print}, None),
        ({"history": HISTORY}, "conversation changed"),
        ({"sampling": {"temperature": 0}}, "sampling changed"),
    ],
)
async def test_only_history_and_sampling_are_in_the_fingerprint(options, reason):
    async with Session(FakeModel()) as session:
        await session.run(one())
        await session.run(one(**options), reuse="workflow-1")
        job = session.workflows["workflow-2"].jobs["a"]
    assert (job.reused, job.reason) == (reason is None, reason)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"history": "hello"}, "list of turns"),
        ({"history": [{"role": "system", "content": "x"}]}, "as `system`"),
        ({"history": [{"role": "tool", "content": "x"}]}, r"history\[0\]"),
        ({"history": HISTORY, "resume": "workflow-1:a"}, "not both"),
        ({"sampling": {"api_base": "http://127.0.0.1:1"}}, "unknown sampling setting"),
        ({"sampling": {"top_p": 2}}, "from 0 to 1"),
        ({"sampling": {"seed": True}}, "whole number"),
        ({"sampling": {"stop": [""]}}, "non-empty"),
        ({"max_turns": 0}, "above 0"),
        ({"validate": "x"}, "validate"),
    ],
)
async def test_a_bad_option_is_refused_at_the_call(options, words):
    with pytest.raises(UsageError, match=words):
        await subflows.run(one(**options), model=FakeModel())
    with pytest.raises(subflows.SubflowsError, match=words):
        await subflows.run(Script("ctx.agent('a', 'x', **input)"), options, model=FakeModel())


@pytest.mark.parametrize(
    ("options", "in_python", "in_a_script"),
    [
        ({"max_turns": 2}, 2, 2),
        ({"max_turns": 9}, 9, 4),
        ({"profile": "long"}, 6, 6),
        ({"profile": "long", "max_turns": 9}, 9, 6),
    ],
)
async def test_an_agent_has_its_own_cap_on_turns_which_a_script_can_only_lower(options, in_python, in_a_script):
    model = FakeModel(lambda request: call("tick"))
    profiles = [Profile("long", max_turns=6)]
    async with Session(model, tools=[tick], profiles=profiles, limits=Limits(max_turns=4)) as session:
        assert (await session.run(one(tools=["tick"], **options))).error_kind == "turns"
        assert len(model.requests) == in_python
        await session.run(Script("return (await ctx.agent('a', 'x', tools=['tick'], **input)).ok"), options)
        assert len(model.requests) == in_python + in_a_script


def at_least_two(number):
    if int(number) < 2:
        raise ValueError(f"{number} is too few")


async def at_least_two_async(number):
    at_least_two(number)


def counting():
    return FakeModel(lambda request: str(len(request.messages) // 2 + 1))


@pytest.mark.parametrize("schema", [int, None])
@pytest.mark.parametrize("validate", [at_least_two, at_least_two_async, lambda number: int(number) >= 2])
async def test_an_answer_that_validate_refuses_is_repaired(schema, validate):
    model = counting()
    result = await subflows.run(one(schema, validate=validate), model=model)
    assert (int(result.unwrap()), len(model.requests)) == (2, 2)
    assert "was refused" in model.requests[1].messages[-1]["content"]


async def test_validate_fails_the_job_when_the_repairs_are_used_up_or_it_breaks():
    refused = await subflows.run(one(int, validate=at_least_two), model=counting(), limits=Limits(output_retries=0))
    assert (refused.error_kind, refused.error) == ("output", "the answer was refused: 1 is too few")
    broken = await subflows.run(one(int, validate=lambda number: 1 / 0), model=counting())
    assert (broken.error_kind, broken.output) == ("exception", None)


async def test_a_served_output_is_validated_and_a_broken_validator_costs_no_second_call(tmp_path):
    model = counting()
    async with Session(model, store=tmp_path / "runs.db") as session:
        assert not (await session.run(one(int, validate=lambda number: 1 / 0))).ok
        assert (await session.run(one(int, validate=int), reuse="workflow-1")).output == 1
        assert (await session.run(one(int, validate=int), reuse="workflow-2")).output == 1
        assert len(model.requests) == 1
        assert (await session.run(one(int, validate=at_least_two), reuse="workflow-3")).output == 2
        assert session.workflows["workflow-4"].jobs["a"].reason == "stored output no longer valid"
