"""Scripts with questions, timers, artifacts and a store."""

import pytest

import subflows
from subflows import Limits, Script, SubflowsError, UsageError
from tests.stage import Stage, statuses

pytestmark = pytest.mark.anyio


async def test_a_run_pauses_only_once_its_script_has_nothing_left_to_do(session):
    source = """
        question = ctx.ask("go", "How many?", {"type": "integer"})
        sum(range(10**6))
        await ctx.agent("a", "x")
        sum(range(10**6))
        await ctx.agent("b", "x")
        return (await question).output + 1
    """
    id = await session.start(Script(source))
    record = await session.wait(id, until="paused")
    assert statuses(record) == {"go": "running", "a": "completed", "b": "completed"}
    with pytest.raises(UsageError, match="still open"):
        await session.answer(id, "go", "many")
    await session.answer(id, "go", 2)
    assert (await session.wait(id)).result == 3


async def test_an_answer_that_makes_a_pattern_backtrack_fails_clearly(session):
    script = Script('return (await ctx.ask("go", "Say a.", {"pattern": "^(a+)+$"})).output')
    id = await session.start(script, limits=Limits(max_script_cpu=0.3))
    await session.wait(id, until="paused")
    with pytest.raises(SubflowsError, match=r"^the script's schema used more"):
        await session.answer(id, "go", "a" * 60 + "b")
    await session.cancel(id)


async def test_timers_and_artifacts(run, session):
    source = """
        import datetime
        timers = [ctx.sleep("for", 0.01), ctx.sleep("until", until=datetime.datetime.now())]
        kept = [ctx.artifact("notes.txt", "naïve"), ctx.artifact("raw", bytes([0, 255]), "image/png")]
        return [result.ok for result in await ctx.wait(timers)] + [reference["media_type"] for reference in kept]
    """
    assert await run(source) == [True, True, "text/plain", "image/png"]
    assert [await session.artifact("workflow-1", name) for name in ("notes.txt", "raw")] == [
        "naïve".encode(),
        b"\0\xff",
    ]


async def test_a_result_is_reused_only_for_the_same_key(session, model):
    script = Script('return (await ctx.agent("a", "x", key={"type": input})).output')
    await session.run(script, 1)
    for key, requests in ((1, 1), (2, 2)):
        assert (await session.run(script, key, reuse="workflow-1"), len(model.paths)) == ("re: x", requests)


@pytest.mark.parametrize(
    "race", ['(await ctx.wait(handles, "first"))[0]', "await anext(ctx.as_completed(handles))"], ids=["first", "next"]
)
async def test_a_parked_script_resumes_with_the_same_winner_and_sends_no_loser(tmp_path, monkeypatch, race):
    monkeypatch.setattr("subflows.core.jobs.replay.HOLD_SECONDS", 1000)
    source = f"""
        handles, unfinished = [ctx.agent("held", "x"), ctx.agent("quick", "x")], ctx.agent("held-too", "x")
        winner = {race}
        handles[0].cancel()
        if not workflows["workflow-1"].agents["quick"].reused:
            unfinished.cancel()
        return winner.name, (await ctx.ask("go", "Go?")).output, (await unfinished).ok
    """
    async with subflows.Session(Stage(), store=tmp_path / "runs.db") as session:
        id = await session.start(Script(source))
        await session.wait(id, until="paused")
    model = Stage()
    model.release("held-too")
    async with subflows.Session(model, store=tmp_path / "runs.db") as session:
        await session.answer(id, "go", "yes")
        await session.resume(id)
        assert ((await session.wait(id)).result, model.paths) == (["quick", "yes", True], ["held-too"])
