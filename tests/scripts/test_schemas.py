import copy

import pytest

import subflows
from subflows import Limits, Script, UsageError
from subflows.session import dry_session
from subflows.testing import FakeModel
from subflows_sandbox.shared.schemas.json_schemas import Checker
from tests.stage import Stage

pytestmark = pytest.mark.anyio

COUNT = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 5}}, "required": ["n"]}
BACKTRACKING = {"type": "string", "pattern": "^(a+)+$"}
ONE_JOB = Script('result = await ctx.agent("a", "x", input)\nreturn [result.output, result.error_kind, result.error]')


@pytest.fixture(autouse=True)
def no_schema_in_the_host(monkeypatch):
    monkeypatch.setattr(Checker, "__init__", lambda *_: pytest.fail("the host compiled a script's schema"))


async def test_an_answer_is_recovered_repaired_and_checked_in_a_child():
    replies = iter(['{"n": 1}', 'Sure:\n```json\n{"n": 7}\n```'])
    fake = FakeModel(lambda request: next(replies))
    assert await subflows.run(ONE_JOB, COUNT, model=fake) == [{"n": 7}, None, None]
    assert "output.n: 1 is less than" in fake.requests[1].messages[-1]["content"]
    copied = copy.deepcopy(fake.requests[0].output_schema)
    assert (type(copied), copied) == (dict, COUNT)


async def test_a_dry_run_invents_answers_in_a_child():
    schema = {"type": "array", "minItems": 1, "items": {"anyOf": [{"type": "string", "pattern": r"^\N{DIGIT ONE}x$"}]}}
    async with dry_session(subflows.Session(FakeModel())) as dry:
        output, _, error = await dry.run(ONE_JOB, schema)
    assert (error, output[0]) == (None, "1x")


async def test_a_schema_serves_jobs_that_outlive_the_script(children):
    model = Stage(lambda request: {"n": 9})
    async with subflows.Session(model) as session:
        id = await session.start(Script('ctx.agent("held", "x", input)\nreturn "early"'), COUNT)
        await model.called("held")
        model.release("held")
        record = await session.wait(id)
        assert [child.returncode is not None for child in children[:2]] == [True, True]
    assert (record.result, record.agents["held"].output) == ("early", '{"n":9}')


async def test_a_backtracking_pattern_fails_its_job_while_another_run_goes_on():
    fake = FakeModel(lambda request: '"' + "a" * 60 + 'b"')
    async with subflows.Session(fake, limits=Limits(max_script_cpu=0.3)) as session:
        stalled = await session.start(ONE_JOB, BACKTRACKING)
        assert await session.run(Script("return 1")) == 1
        _, kind, error = (await session.wait(stalled)).result
    assert (kind, len(fake.requests)) == ("output", 1)
    assert "schema used more than 0.3 s" in error


async def test_inventing_from_a_backtracking_pattern_fails_too():
    schema = {**BACKTRACKING, "enum": ["a" * 60 + "b"]}
    _, kind, error = await subflows.run(ONE_JOB, schema, model=FakeModel(), limits=Limits(max_script_cpu=0.3))
    assert (kind, "max_script_cpu" in error) == ("output", True)


async def test_a_looping_reference_is_refused_at_the_call(session):
    with pytest.raises(UsageError, match=r"line 1: invalid schema: .*loops back"):
        await session.run(ONE_JOB, {"$defs": {"a": {"allOf": [{"$ref": "#/$defs/a"}]}}, "$ref": "#/$defs/a"})
