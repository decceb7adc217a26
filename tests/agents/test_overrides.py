"""The host's overrides of agents' options."""

import pytest

import subflows
from subflows import Profile, Script, Session, UsageError
from subflows.testing import FakeModel

pytestmark = pytest.mark.anyio


def asked(model):
    return {request.path: request for request in model.requests}


async def row(ctx, text):
    await ctx.agent("clean", text, system="Clean it.")
    options = {"model": "big", "system": "Label it.", "reasoning": "high", "sampling": {"temperature": 1, "seed": 7}}
    return (await ctx.agent("label", text, **options)).unwrap()


async def rows(ctx):
    return [result.output async for _, result in ctx.map("rows", row, ["a", "b"], key=str, window=1)]


async def test_the_agents_that_fit_get_the_options_and_keep_the_rest(session, model):
    changes = {"model": "small", "reasoning": None, "sampling": {"temperature": 0}}
    await session.run(rows, overrides={"*/label": changes, "rows/b/*": {"system": "Be brief."}})
    seen = {path: (each.model, each.system, each.reasoning, each.sampling) for path, each in asked(model).items()}
    assert seen["rows/a/label"] == ("small", "Label it.", None, {"temperature": 0, "seed": 7})
    assert seen["rows/b/label"] == ("small", "Be brief.", None, {"temperature": 0, "seed": 7})
    assert (seen["rows/a/clean"][:2], seen["rows/b/clean"][:2]) == ((None, "Clean it."), (None, "Be brief."))


async def test_the_later_of_two_globs_wins(session, model):
    await session.run(rows, overrides={"*": {"model": "small"}, "*/label": {"model": "medium"}})
    assert [asked(model)[f"rows/a/{name}"].model for name in ("clean", "label")] == ["small", "medium"]


async def test_a_profile_is_swapped_as_if_the_call_had_named_it(model):
    async def main(ctx):
        await ctx.agent("a", "x", profile="long")

    profiles = [Profile("long", system="At length.", reasoning="high"), Profile("short", system="Briefly.")]
    await subflows.run(main, model=model, profiles=profiles, overrides={"a": {"profile": "short"}})
    assert [(request.system, request.reasoning) for request in model.requests] == [("Briefly.", None)]


async def test_a_glob_fits_every_lap_and_every_repeat(session, model):
    async def main(ctx):
        await ctx.wait([ctx.agent("write", "x"), ctx.agent("write#2", "x"), ctx.agent("write#after", "x")])

    await session.run(main, overrides={"write": {"model": "small"}})
    assert [asked(model)[name].model for name in ("write", "write#2", "write#after")] == ["small", "small", None]


async def test_reuse_pays_only_for_the_stage_that_changes(session, model):
    await session.run(rows)
    model.requests.clear()
    await session.run(rows, reuse="workflow-1", overrides={"*/label": {"model": "small"}})
    assert sorted(asked(model)) == ["rows/a/label", "rows/b/label"]


async def test_a_script_runs_and_continues_on_a_model_that_it_could_not_name(model):
    other = FakeModel(lambda request: "other")
    source = "first = await ctx.agent('a', 'x')\nreturn (await ctx.agent('b', 'y', resume=first.id)).unwrap()"
    assert await subflows.run(Script(source), model=model, overrides={"a": {"model": other}}) == "other"
    assert (len(other.requests), model.requests) == (2, [])


async def test_a_glob_that_fits_no_agent_is_reported_and_a_near_miss_at_once(model, tmp_path, caplog):
    async with Session(model, store=tmp_path / "runs.db") as session:
        await session.run(rows, overrides={"label": {"model": "a"}, "*/lable": {"model": "b"}, "*": {"model": "c"}})
    async with Session(model, store=tmp_path / "runs.db") as session:
        events = [event async for event in session.events("workflow-1")]
    logs = [event.data["message"] for event in events if event.type == "log"]
    assert logs == [
        "the override 'label' does not fit the agent 'rows/a/label'. '*/label' would.",
        "the override 'label' fitted no agent. A glob must fit a whole path, such as 'rows/a/clean'.",
        "the override '*/lable' fitted no agent. A glob must fit a whole path, such as 'rows/a/clean'.",
    ]
    assert caplog.messages == [f"workflow-1: {message}" for message in logs]


async def test_a_run_that_fails_early_blames_no_glob(session, caplog):
    async def main(ctx):
        raise KeyError

    with pytest.raises(KeyError):
        await session.run(main, overrides={"later": {"model": "small"}})
    assert not caplog.messages


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["*"], "maps globs"),
        ({"model": "small"}, "a glob of agents' paths and its options"),
        ({"*": {"tools": []}}, "unknown option to override 'tools'"),
        ({"*": {"system": 3}}, "system must be a string"),
        ({"*": {"sampling": {"temperature": -1}}}, "temperature must be"),
        ({"*": {"profile": "nobody"}}, "unknown profile 'nobody'"),
    ],
)
async def test_a_mistake_is_refused_before_there_is_a_run(model, tmp_path, overrides, message):
    async with Session(model, store=tmp_path / "runs.db") as session:
        with pytest.raises(UsageError, match=message):
            await session.start(rows, overrides=overrides)
        assert await session.runs() == []


async def test_a_model_object_is_never_replaced_by_its_name_alone(model, tmp_path):
    theirs = FakeModel(lambda request: 1 / (len(theirs.requests) - 1))
    theirs.name = "theirs"
    script = Script("return (await ctx.agent('a', 'x')).unwrap()")
    async with Session(model, store=tmp_path / "runs.db") as session:
        await session.wait(id := await session.start(script, overrides={"a": {"model": theirs}}))
        with pytest.raises(UsageError, match=r"as an object \(theirs\).*Pass its overrides in again"):
            await session.resume(id)
    async with Session(model, models=[theirs], store=tmp_path / "runs.db") as session:
        assert (await session.wait(await session.resume(id))).result == "1.0"
