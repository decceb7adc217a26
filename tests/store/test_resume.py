import dataclasses
import datetime
import os
import subprocess
import sys
from typing import Annotated

import anyio
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import subflows
from subflows import Limits, Profile, Session, UsageError
from subflows.testing import FakeModel, call, reply
from tests.stage import Stage, echo, statuses

pytestmark = pytest.mark.anyio


class Item(pydantic.BaseModel):
    id: int
    day: datetime.date | None = None


def failing(*paths):
    def answer(request):
        if request.path in paths:
            raise ConnectionError
        return echo(request)

    return Stage(answer)


async def again(store, workflow, model=None, id="workflow-1", session=None, **options):
    """Resume in a new session."""
    model = model or Stage()
    async with Session(model, store=store, **session or {}) as session:
        return await session.wait(await session.resume(id, workflow, **options)), model


async def fan(ctx, order):
    results = await ctx.wait([ctx.agent(f"job-{i}", str(i)) for i in order])
    return sorted(result.unwrap() for result in results)


async def nested(ctx, order):
    async def inner(ctx):
        return (await ctx.workflow("b", fan, order)).unwrap()

    return (await ctx.workflow("a", inner)).unwrap()


@pytest.mark.parametrize(("workflow", "prefix"), [(fan, ""), (nested, "a/b/")])
@pytest.mark.parametrize("reorder", [False, True])
async def test_of_102_jobs_with_2_failed_resume_makes_2_calls(store, workflow, prefix, reorder):
    broken = [f"{prefix}job-7", f"{prefix}job-93"]
    with pytest.raises(subflows.JobError):
        await subflows.run(workflow, list(range(102)), model=failing(*broken), store=store)

    async def resumed(ctx, order):
        return await workflow(ctx, order[::-1] if reorder else order)

    record, model = await again(store, resumed)
    assert (record.id, record.result, sorted(model.paths)) == (
        "workflow-1",
        sorted(f"re: {i}" for i in range(102)),
        broken,
    )
    assert {job.path: job.reason for job in record.agents.values() if not job.reused} == dict.fromkeys(
        broken, "failed before"
    )


async def test_after_a_cancel_only_the_unfinished_jobs_run(session, model, store):
    async def flow(ctx):
        await ctx.wait(
            [ctx.agent("held-1", "x"), ctx.agent("held-2", "x")] + [ctx.agent(str(i), "x") for i in range(100)]
        )

    id = await session.start(flow)
    ended = 0
    async for event in session.events(id):
        if (ended := ended + (event.type == "job.ended")) == 100:
            break
    await session.cancel(id)
    model.requests.clear()
    model.release("held-1", "held-2")
    record = await session.wait(await session.resume(id, flow))
    assert (record.status, sorted(model.paths), list(session.workflows)) == ("completed", ["held-1", "held-2"], [id])


@pytest.mark.parametrize("stored", [True, False])
async def test_editing_one_prompt_reruns_that_job_and_what_its_answer_changes(store, stored):
    async def flow(ctx, topic):
        a, b = await ctx.wait([ctx.agent("a", topic), ctx.agent("b", "fixed")])
        await ctx.wait([ctx.agent("after-a", a.output), ctx.agent("after-b", b.output)])
        await ctx.step("length", len, a.output, once=True)

    model = Stage(lambda request: request.prompt.lower())
    async with Session(model, store=store if stored else None) as session:
        await session.run(flow, "one")
        for topic, paths in [("two", ["a", "after-a"]), ("TWO", ["a"]), ("TWO", [])]:
            model.requests.clear()
            await session.run(flow, topic, reuse=list(session.workflows)[-1])
            assert model.paths == paths
        reasons = {path: job.reason for path, job in (await session.inspect("workflow-2")).jobs.items() if job.reason}
        assert reasons == {"a": "prompt changed", "after-a": "prompt changed", "length": "arguments changed"}
        assert (await session.inspect("workflow-4")).usage == subflows.Usage()


def lookup(word: str): ...


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"output_schema": {"type": "string"}}, "schema changed"),
        ({"system": "s", "reasoning": "low"}, "system and reasoning changed"),
        ({"profile": "p"}, "system changed"),
        ({"model": "other"}, "model changed"),
        ({"tools": ["lookup"]}, "tools changed"),
        ({"key": {"file": "abc"}}, "key changed"),
        ({"timeout": 50}, None),
    ],
)
async def test_all_that_shapes_an_answer_is_in_its_request(store, change, reason):
    async def flow(ctx, options):
        await ctx.agent("a", "x", **options)

    async with Session(FakeModel(), store=store, tools=[lookup], profiles=[Profile("p", "s")]) as session:
        await session.run(flow, {})
        await session.run(flow, change, reuse="workflow-1")
        job = (await session.inspect("workflow-2")).agents[0]
    assert (job.reason, job.reused) == (reason, reason is None)


FINGERPRINTS = """
import pydantic, subflows, subflows.testing
class Tags(pydantic.BaseModel):
    names: set[str]
async def flow(ctx):
    handles = [
        ctx.agent("a", "é", {"type": "string"}, system="s", key={"b", "a", "c"}),
        ctx.step("s", lambda *args: None, Tags(names={"x", "y", "z"}), {"k": 1.5, "j": None}),
    ]
    print(*(handle._job.fingerprint() for handle in handles))
subflows.run_sync(flow, model=subflows.testing.FakeModel())
"""


@pytest.mark.parametrize("seed", ["1", "2"])
def test_fingerprints_are_the_same_in_every_process_and_version(seed):
    done = subprocess.run(
        [sys.executable, "-c", FINGERPRINTS], capture_output=True, text=True, env=os.environ | {"PYTHONHASHSEED": seed}
    )
    assert done.stdout.split() == [
        "agent:SplVfkAzw1Od4utlRyAX.AEBOaGQVNw8XEcTXrPop..BDpxh3TFcr2KJa2+sb/N....+hhEwpiK0Vq3tJ4Ozglo"
        "....bUWgzbW/9vZy2AuIzRT7",
        "step:5K7uxlsNScQpaflpWwc3",
    ]


def test_a_models_sampling_options_count_and_its_key_and_address_do_not():
    plain = subflows.LiteLLM("openai/x").identity
    assert subflows.LiteLLM("openai/x", api_key="k", api_base="http://127.0.0.1:1").identity == plain
    assert subflows.LiteLLM("openai/x", temperature=0).identity != plain


async def test_served_results_are_typed_as_before_and_cost_nothing(store):
    calls = []

    def make() -> list[Item]:
        calls.append("step")
        return [Item(id=1, day=datetime.date(2020, 1, 1))]

    async def flow(ctx, item: Item):
        seen.append((item, await ctx.wait([ctx.agent("a", "x", Item), ctx.step("s", make), ctx.step("t", str, "7")])))
        await ctx.agent("more", "x", key=len(seen))
        assert len(seen) == 2

    seen, fake = [], FakeModel(lambda request: reply({"id": 2, "day": "2021-02-03"}, cost=1.0))
    with pytest.raises(AssertionError):
        await subflows.run(flow, Item(id=9), model=fake, store=store)
    record, _ = await again(store, flow, fake)
    (_, first), (item, second) = seen
    assert (item, calls, len(fake.requests), record.usage.cost) == (Item(id=9), ["step"], 3, 3.0)
    assert second == [dataclasses.replace(result, usage=subflows.Usage()) for result in first]


async def test_stored_output_is_validated_again(session, model):
    least = 0

    def enough(value):
        assert value >= least
        return value

    schema = Annotated[int, pydantic.AfterValidator(enough)]
    model.answer = lambda request: least + 1
    await session.run(lambda ctx: ctx.agent("a", "x", schema))
    least = 5
    assert (await session.run(lambda ctx: ctx.agent("a", "x", schema), reuse="workflow-1")).output == 6
    assert session.workflows["workflow-2"].agents[0].reason == "stored output no longer valid"


async def test_rerun_forces_jobs_and_whole_subflows(session, model):
    async def flow(ctx):
        await ctx.wait(
            [ctx.workflow("sub", fan, [1]), ctx.agent("a[1]", "x"), ctx.agent("b", "x"), ctx.agent("c", "x")]
        )

    await session.run(flow)
    model.requests.clear()
    await session.run(flow, reuse="workflow-1", rerun=["su?", "a[1]", "b*"])
    assert sorted(model.paths) == ["a[1]", "b", "sub/job-1"]


async def test_a_result_survives_an_edit_that_is_taken_back(store):
    async def flow(ctx):
        await ctx.agent("a", prompt)
        raise KeyError

    prompt = "first"
    with pytest.raises(KeyError):
        await subflows.run(flow, model=Stage(), store=store)
    prompt = "second"
    await again(store, flow)
    prompt = "first"
    assert (await again(store, flow))[1].paths == []


async def test_an_interrupted_agent_goes_on_from_its_last_finished_call(store):
    used, slow_began = [], anyio.Event()

    async def work(what: str):
        used.append(what)
        if used.count("slow") == 1 and what == "slow":
            await anyio.wait_all_tasks_blocked()
            slow_began.set()
            await anyio.sleep_forever()
        return what

    def answer(request):
        said = [message["content"] for message in request.messages if message["role"] == "tool"]
        return {0: call("work", what="one"), 1: [call("work", what="slow"), call("work", what="two")]}.get(
            len(said), said
        )

    async def flow(ctx):
        return (await ctx.agent("a", "x", list[str], tools=["work"])).output

    async with Session(FakeModel(answer), store=store, tools=[work]) as session:
        await session.start(flow)
        await slow_began.wait()
    record, model = await again(store, flow, FakeModel(answer), session={"tools": [work]})
    assert (record.result, sorted(used), len(model.requests)) == (
        ["one", "slow", "two"],
        ["one", "slow", "slow", "two"],
        1,
    )


async def test_conversations_continue_across_resumes_and_processes(store):
    async def flow(ctx):
        first = await ctx.agent("first", "one", system="s")
        await ctx.agent("second", "two", resume=first.id)
        return (await ctx.agent("third", "three", resume=first.id)).unwrap()

    with pytest.raises(subflows.JobError):
        await subflows.run(flow, model=failing("third"), store=store)
    record, model = await again(store, flow)
    assert [[message["content"] for message in r.messages] for r in model.requests] == [["one", "re: one", "three"]]

    await subflows.run(lambda ctx: ctx.agent("later", "x", resume=record.agents["second"].id), model=model, store=store)
    assert (len(model.requests[-1].messages), model.requests[-1].system) == (5, "s")
    refused = await subflows.run(
        lambda ctx: ctx.agent("a", "x", resume=record.agents[0].id), model=model, store=store, owner="o"
    )
    assert "unknown conversation" in refused.error


@pytest.mark.parametrize("as_subflows", [False, True])
@pytest.mark.parametrize("cancel", [False, True])
async def test_a_race_has_the_same_winner_and_its_cancelled_loser_sends_nothing(store, as_subflows, cancel):
    model, winners = Stage(), []

    async def racer(ctx, name):
        for i in range(5):
            await ctx.agent(f"{name}-{i}", "x")

    async def flow(ctx):
        racers = [ctx.workflow(n, racer, n) if as_subflows else ctx.agent(n, "x") for n in ("held", "quick")]
        winner, (loser,) = await ctx.wait(racers, "first")
        winners.append(winner.name)
        if cancel:
            loser.cancel()
        else:
            model.release("held", *(f"held/held-{i}" for i in range(5)))
            await loser
        raise KeyError

    with pytest.raises(KeyError):
        await subflows.run(flow, model=model, store=store)
    for _ in range(2):
        assert (await again(store, flow))[1].paths == []
    assert winners == ["quick"] * 3


async def test_an_unfinished_job_that_nobody_waits_for_still_starts(store):
    async def flow(ctx, *_):
        ctx.agent("held", "x")
        await model.called("held")

    model = Stage()
    async with Session(model, store=store) as session:
        await session.start(flow)
        await model.called("held")
    model = Stage()
    model.release("held")
    assert statuses((await again(store, flow, model))[0]) == {"held": "completed"}


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@settings(max_examples=15)
@given(order=st.permutations(range(6)), seen=st.integers(1, 6), subflow=st.sets(st.integers(0, 5)))
def test_as_completed_replays_its_order(tmp_path_factory, backend, order, seen, subflow):
    store, runs = tmp_path_factory.mktemp("store") / "runs.db", []

    async def flow(ctx):
        runs.append([])
        paths = [f"held-{i}/held" if i in subflow else f"held-{i}" for i in order]
        handles = [
            ctx.workflow(f"held-{i}", lambda ctx: ctx.agent("held", "x"))
            if i in subflow
            else ctx.agent(f"held-{i}", "x")
            for i in range(6)
        ]
        ctx.deps.release(*(paths if len(runs) > 1 else paths[:1]))
        async for result in ctx.as_completed(handles):
            runs[-1].append(result.name)
            if len(runs) == 1 and len(runs[0]) == seen:
                for handle in handles:
                    handle.cancel()
                raise KeyError
            ctx.deps.release(paths[min(len(runs[-1]), 5)])

    async def main():
        first, second = Stage(), Stage()
        with pytest.raises(KeyError):
            await subflows.run(flow, model=first, store=store, deps=first)
        await again(store, flow, second, deps=second)
        assert runs[1][:seen] == runs[0] == [f"held-{i}" for i in order[:seen]]
        assert (len(runs[1]), len(second.requests)) == (6, 6 - seen)

    anyio.run(main, backend=backend)


async def test_a_script_resumes_from_its_stored_source_without_repeating_a_race(store):
    script = subflows.Script("""
racers = [ctx.agent(name, "1", {"type": "integer"}) for name in ("held", "quick")]
winner, rest = await ctx.wait(racers, "first")
rest[0].cancel()
return [winner.name, winner.output, input, (await ctx.agent("last", "2")).unwrap()]
""")
    with pytest.raises(subflows.JobError):
        await subflows.run(script, "in", model=Stage(lambda r: r.prompt if r.output_schema else 1 / 0), store=store)
    record, model = await again(store, None)
    assert (record.result, model.paths) == (["quick", 1, "in", "re: 2"], ["last"])


async def test_what_resume_refuses_changes_nothing(session, other, model):
    done = await session.start(fan, [1])
    await session.wait(done)
    live = await session.start(lambda ctx: ctx.agent("held", "x"))
    failed = (await session.wait(await session.start(fan, None))).id
    for id, message in [
        (done, "has completed"),
        (live, "already running"),
        (failed, "Pass it in"),
        ("x", "unknown run"),
    ]:
        with pytest.raises(UsageError, match=message):
            await other.resume(id)
    assert [record.status for record in await other.runs()] == ["failed", "running", "completed"]


async def test_a_saved_workflow_resumes_by_name_with_its_limits(store):
    async def flow(ctx):
        (await ctx.agent("a", "x")).unwrap()
        return ctx.limits

    saved = {"Mine": flow}
    with pytest.raises(subflows.JobError):
        async with Session(failing("a"), store=store, saved=saved) as session:
            await session.run(flow, limits=Limits(max_jobs=3, max_turns=4))
    record, _ = await again(store, None, session={"saved": saved}, limits=Limits(max_turns=9))
    assert record.result == Limits(max_jobs=3, max_turns=9)


async def test_the_first_sessions_limits_hold_on_resume_unless_the_new_one_sets_others(store):
    async def flow(ctx):
        (await ctx.agent("a", "x")).unwrap()
        return ctx.limits

    with pytest.raises(subflows.JobError):
        await subflows.run(flow, model=failing("a"), store=store, limits=Limits(token_budget=9000, max_turns=4))
    record, _ = await again(store, flow, session={"limits": Limits(max_turns=9)})
    assert record.result == Limits(token_budget=9000, max_turns=9)


async def test_an_agent_that_is_cancelled_before_it_begins_hides_no_finished_turn(store):
    calls = []

    @subflows.tool(once=True)
    def order() -> str:
        """Order it."""
        calls.append("order")
        return "ordered"

    def answer(request):
        if len(request.messages) == 1:
            return call("order")
        if len(fake.requests) == 2:
            raise subflows.ProviderError("not now", status=400)
        return "done"

    async def flow(ctx):
        buyer = ctx.agent("buyer", "Buy it.", tools=["order"])
        if ctx.deps == "cancel":
            buyer.cancel()
        return (await buyer).unwrap()

    fake = FakeModel(answer)
    async with subflows.Session(fake, tools=[order], store=store) as session:
        failed = await session.wait(await session.start(flow))
        cancelled = await session.wait(await session.start(flow, reuse=failed.id, deps="cancel"))
        assert (await session.wait(await session.resume(cancelled.id, flow))).result == "done"
    assert (calls, len(fake.requests)) == (["order"], 3)
