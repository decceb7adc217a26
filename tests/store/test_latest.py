"""A job is served from the newest run that has it, however long ago that was, with a store and without."""

import shutil
import time

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from subflows import Session
from subflows.backends import memory_replays
from subflows.core.sessions import state
from subflows.store.reading import replays
from subflows.store.store import Store
from tests.stage import Stage
from tests.store.formats.write import FOLDER

pytestmark = pytest.mark.anyio


class Numbering(Stage):
    """No two answers are the same, so each shows which run it came from."""

    def __init__(self):
        super().__init__(self.number)
        self.is_down = False

    def number(self, request):
        if self.is_down:
            raise RuntimeError("down")
        return f"{request.prompt}#{[each.prompt for each in self.requests].count(request.prompt)}"


@pytest.fixture
def model():
    return Numbering()


@pytest.fixture(params=["sqlite", "postgres", "memory"])
async def anywhere(request, model, file):
    store = {"sqlite": lambda: file, "postgres": lambda: request.getfixturevalue("postgres").empty()}
    async with Session(model, store=store.get(request.param, lambda: None)()) as session:
        yield session


async def ask(ctx, prompts):
    results = await ctx.wait([ctx.agent(prompt[0], prompt) for prompt in prompts])
    return [result.output for result in results]


async def ask_too(ctx, prompts):
    return await ask(ctx, prompts)


async def label(ctx, row):
    return (await ctx.agent("label", row)).output


async def label_all(ctx, rows):
    return sorted([result.output async for _, result in ctx.map("rows", label, rows, key=lambda row: row[:2])])


def prune(store, status):
    opened = Store(store)
    opened.open()
    try:
        return opened.prune(None, time.time() + 1, [status])
    finally:
        opened.close()


async def test_the_newest_run_that_has_a_job_serves_it(anywhere, model):
    await anywhere.run(ask, ["a1", "b1"], reuse="latest")
    (newer,) = await anywhere.run(ask, ["a1"])
    await anywhere.run(ask, ["a2"])
    await anywhere.run(ask_too, ["a1", "c1"])
    assert await anywhere.run(ask, ["a1", "b1", "c1"], reuse="latest") == [newer, "b1#1", "c1#2"]
    job = (await anywhere.inspect("workflow-5")).jobs["a"]
    assert (job.reused, job.reason) == (True, None)


async def test_another_owners_run_serves_nothing(anywhere):
    await anywhere.child(owner="other").run(ask, ["a1"])
    await anywhere.run(ask, ["b1"])
    assert await anywhere.run(ask, ["a1"], reuse="latest") == ["a1#2"]


async def test_a_failure_hides_an_older_result_only_if_it_was_forced(anywhere, model):
    first = await anywhere.run(ask, ["a1", "b1"])
    model.is_down = True
    await anywhere.run(ask, ["a1", "b1"])
    await anywhere.run(ask, ["b1"], reuse="latest", rerun=["b"])
    await anywhere.run(ask, ["b1"], reuse="latest")
    model.is_down = False
    assert await anywhere.run(ask, ["a1", "b1"], reuse="latest") == [first[0], "b1#5"]


async def test_a_chain_of_ids_is_served_only_from_its_own_runs(anywhere):
    await anywhere.run(ask_too, ["a1"])
    await anywhere.run(ask, ["b1"], reuse="workflow-1")
    await anywhere.run(ask, ["a1", "b1", "d1"])
    await anywhere.run(ask, ["c1"], reuse="workflow-2")
    assert await anywhere.run(ask, ["a1", "b1", "d1"], reuse="workflow-4") == ["a1#1", "b1#1", "d1#2"]


async def test_what_a_run_was_served_from_another_workflow_is_found_again(anywhere):
    await anywhere.run(ask_too, ["a1", "b1"])
    await anywhere.run(ask, ["a1"], reuse="workflow-1")
    await anywhere.run(ask, [])
    assert await anywhere.run(ask, ["a1", "b1"], reuse="latest") == ["a1#1", "b1#2"]


async def test_an_older_race_has_the_same_winner_and_its_loser_sends_nothing(anywhere, model):
    async def race(ctx, names):
        if not names:
            return None
        winner, losers = await ctx.wait([ctx.agent(name, "x") for name in names], "first")
        for loser in losers:
            loser.cancel()
        return winner.name

    assert await anywhere.run(race, ["held", "quick"]) == "quick"
    await anywhere.run(race, [])
    paid = len(model.requests)
    assert (await anywhere.run(race, ["held", "quick"], reuse="latest"), len(model.requests)) == ("quick", paid)


async def test_a_served_job_brings_its_own_artifacts_and_no_others(anywhere):
    async def report(ctx, text):
        ctx.artifact(f"note-{text}", text)
        await ctx.step("write", lambda text: ctx.artifact("report", text), text, once=True)

    for text in ("one", "two", "one", "one"):
        record = await anywhere.wait(await anywhere.start(report, text, reuse="latest"))
        assert await anywhere.artifact(record.id, "report") == text.encode()
        assert sorted(record.artifacts) == [f"note-{text}", "report"]
    assert record.jobs["write"].reused


async def test_an_older_conversation_goes_on(anywhere, model):
    async def talk(ctx, turns):
        said = None
        for turn in turns:
            said = await ctx.agent(turn, turn, resume=said and said.id)

    for turns in (["a"], [], ["a", "b"]):
        await anywhere.run(talk, turns, reuse="latest" if turns else None)
    assert [[each["content"] for each in request.messages] for request in model.requests] == [["a"], ["a", "a#1", "b"]]


async def test_a_large_map_is_served_from_many_runs(session, model, monkeypatch):
    monkeypatch.setattr(replays, "READ_AT_ONCE", 0)
    monkeypatch.setattr(replays, "_MOST_SOURCES", 1)
    rows = [f"{number:02}" for number in range(12)]
    labels = [each for start in range(0, 12, 3) for each in await session.run(label_all, rows[start : start + 3])]
    for _ in range(2):
        assert await session.run(label_all, rows, reuse="latest") == labels


async def test_a_run_reads_no_more_rows_as_runs_pile_up(session, sql, monkeypatch):
    read_jobs, counts = replays.read_jobs, []

    def counting(*args, **kwargs):
        rows = read_jobs(*args, **kwargs)
        counts[-1] += len(rows)
        return rows

    monkeypatch.setattr(replays, "read_jobs", counting)
    for hour in range(12):
        counts.append(0)
        await session.run(label_all, ["00", f"01 at {hour}"], reuse="latest")
    assert counts[-1] == counts[2] > 0
    assert sql("SELECT count(*) FROM {schema}sources WHERE run = 12") == [(2,)]


async def test_prune_spares_the_rows_that_a_live_run_has_been_served(session, model, store):
    served, pruned = anyio.Event(), anyio.Event()

    async def flow(ctx, step):
        if step == "skip":
            return None
        first = await ctx.agent("a", "a1")
        assert step != "fail"
        served.set()
        await pruned.wait()
        return (await ctx.agent("b", "b1", resume=first.id)).output

    await session.wait(await session.start(flow, "fail"))
    await session.run(flow, "skip")
    id = await session.start(flow, "go", reuse="latest")
    await served.wait()
    assert prune(store, "failed") == ["workflow-1"]
    pruned.set()
    assert (await session.wait(id)).result == "b1#1"
    prune(store, "failed")
    assert (await session.inspect(id)).jobs["a"].output == "a1#1"


async def test_a_chain_holds_when_a_run_in_it_is_pruned(session, store):
    async def fail(ctx):
        raise ValueError

    await session.run(ask, ["a1"])
    await session.wait(await session.start(fail, reuse="workflow-1"))
    await session.run(ask, [], reuse="workflow-2")
    assert prune(store, "failed") == ["workflow-2"]
    assert await session.run(ask, ["a1"], reuse="workflow-3") == ["a1#1"]


@pytest.mark.parametrize("fixture", ["1.db", "2.db", "3.db"])
async def test_the_rows_of_earlier_formats_are_found_behind_newer_runs(fixture, file):
    async def skip(ctx):
        return None

    async def again(ctx):
        return (await ctx.agent("a", "hi")).output

    shutil.copy(FOLDER / fixture, file)
    async with Session(Stage(), store=file, owner="me") as session:
        await session.run(skip, reuse="workflow-2")
        await session.run(skip, reuse="workflow-3")
        await session.run(again, reuse="workflow-4")
        assert session.workflows["workflow-5"].jobs["a"].reused


async def test_with_no_store_a_run_that_has_left_the_session_is_not_taken_for_a_newer_one(model, monkeypatch):
    monkeypatch.setattr(state, "ENDED_RUNS_KEPT", 3)
    monkeypatch.setattr(memory_replays, "_SWEEP_EVERY", 1)
    async with Session(model) as session:
        for number in range(10):
            await session.run(ask_too, [f"a{number}"])
            await session.run(ask_too, [], reuse="latest")
            assert await session.run(ask, [f"a{number}", "b1"], reuse="latest") == [f"a{number}#2", "b1#1"]


RUNS = st.lists(
    st.tuples(
        st.lists(st.sampled_from(["a1", "a2", "b1", "c1"]), unique_by=lambda prompt: prompt[0]),
        st.sampled_from([None, "latest"]),
        st.sampled_from([(), (), ("a",)]),
        st.booleans(),
    ),
    max_size=7,
)


@pytest.mark.parametrize("is_stored", [True, False])
@settings(max_examples=15, deadline=None, derandomize=True)
@given(runs=RUNS)
def test_any_series_of_runs_pays_only_for_what_none_has(tmp_path_factory, is_stored, runs):
    async def main():
        model, known = Numbering(), {}
        async with Session(model, store=tmp_path_factory.mktemp("runs") / "runs.db" if is_stored else None) as session:
            for prompts, reuse, rerun, model.is_down in runs:
                rerun = rerun if reuse else ()
                known = {
                    prompt: answer for prompt, answer in known.items() if not (prompt in prompts and prompt[0] in rerun)
                }
                expected = {prompt: known[prompt] for prompt in prompts if reuse and prompt in known}
                before = len(model.requests)
                answers = dict(zip(prompts, await session.run(ask, prompts, reuse=reuse, rerun=rerun), strict=True))
                assert expected.items() <= answers.items()
                assert len(model.requests) - before == len(prompts) - len(expected)
                known |= {prompt: answer for prompt, answer in answers.items() if answer}

    anyio.run(main)
