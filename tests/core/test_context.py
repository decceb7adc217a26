import dataclasses
import functools
import sys

import anyio
import pytest

import subflows
from subflows import JobError, LimitError, Limits, UsageError
from subflows.testing import FakeModel, reply

pytestmark = pytest.mark.anyio


async def test_all_gives_results_in_input_order(session, model):
    async def flow(ctx):
        handles = [ctx.agent("held", "a"), ctx.agent("b", "b"), ctx.agent("fail", "c")]
        await handles[2]
        model.release("held")
        return await ctx.wait(iter(handles))

    results = await session.run(flow)
    assert [(r.name, r.status, r.output) for r in results] == [
        ("held", "completed", "re: a"),
        ("b", "completed", "re: b"),
        ("fail", "failed", None),
    ]
    assert (results[2].error_kind, results[2].error) == ("provider", "RuntimeError: the model broke")


async def test_wait_takes_one_handle_none_or_the_same_twice(session):
    async def flow(ctx):
        one = ctx.agent("one", "x")
        assert await ctx.wait([]) == []
        assert await ctx.wait([], "first") == (None, [])
        assert await ctx.wait([one, one], "first") == (await one, [])
        assert await ctx.wait(one) == [one.result]
        assert await ctx.wait((one, one)) == [one.result, one.result]

    await session.run(flow)


async def test_first_serves_settled_handles_in_input_order(session, model):
    async def flow(ctx):
        late, early = ctx.agent("held", "late"), ctx.agent("early", "early")
        await early
        model.release("held")
        await late
        return await ctx.wait([late, early], "first"), early

    (winner, rest), early = await session.run(flow)
    assert (winner.name, rest) == ("held", [early])


async def test_first_takes_the_next_to_settle_and_leaves_the_losers_running(session, model):
    async def flow(ctx):
        handles = [ctx.agent(f"held-{i}", "x") for i in range(3)]
        model.release("held-1")
        winner, rest = await ctx.wait(handles, "first")
        assert (winner.name, rest) == ("held-1", [handles[0], handles[2]])
        assert [handle.result for handle in rest] == [None, None]
        model.release("held-0", "held-2")
        return await ctx.wait(rest)

    assert [result.ok for result in await session.run(flow)] == [True, True]


async def test_as_completed_gives_each_result_once_in_settling_order(session, model):
    async def flow(ctx):
        handles = [ctx.agent(f"held-{i}", "x") for i in range(4)]
        for i in (3, 1):
            model.release(f"held-{i}")
            await handles[i]
        coming, seen = ["held-0", "held-2"], []
        async for result in ctx.as_completed(handles + handles):
            seen.append(result.name)
            if len(seen) >= 2 and coming:
                model.release(coming.pop())
        return seen

    assert await session.run(flow) == ["held-3", "held-1", "held-2", "held-0"]


async def test_a_handle_serves_many_waiters_and_outlives_a_cancelled_one(session, model):
    async def flow(ctx):
        handle, results = ctx.agent("held", "x"), []

        async def wait():
            results.append(await handle)

        async with anyio.create_task_group() as group:
            group.start_soon(wait)
            await model.called("held")
            group.cancel_scope.cancel()
        async with anyio.create_task_group() as group:
            for _ in range(3):
                group.start_soon(wait)
            model.release("held")
        return results

    assert [result.output for result in await session.run(flow)] == ["re: x"] * 3


async def test_cancel_stops_a_job_and_leaves_a_settled_one_alone(session, model):
    async def flow(ctx):
        running, done, unsent = ctx.agent("held", "x"), ctx.agent("done", "x"), ctx.agent("unsent", "x")
        unsent.cancel()
        await done
        await model.called("held")
        running.cancel()
        done.cancel()
        return await ctx.wait([running, done, unsent])

    results = await session.run(flow)
    assert [(r.status, r.error_kind) for r in results] == [
        ("cancelled", "cancelled"),
        ("completed", None),
        ("cancelled", "cancelled"),
    ]
    assert (sorted(model.paths), model.interrupted) == (["done", "held"], ["held"])


async def test_a_result_is_frozen_and_unwraps_with_its_cause(session):
    async def flow(ctx):
        return await ctx.agent("fail", "x")

    result = await session.run(flow)
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.status = "completed"
    with pytest.raises(JobError, match="'fail' failed") as caught:
        result.unwrap()
    assert isinstance(caught.value.__cause__, RuntimeError)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda ctx: ctx.agent("", "x"), "non-empty"),
        (lambda ctx: ctx.agent(" \n", "x"), "non-empty"),
        (lambda ctx: ctx.agent(3, "x"), "non-empty"),
        (lambda ctx: ctx.agent("taken", "x"), r"duplicate job name 'taken' \(first used at test_context.py:\d+\)"),
        (lambda ctx: ctx.step("taken", print), "duplicate"),
        (lambda ctx: ctx.agent("new", None), "must be a string"),
        (lambda ctx: ctx.agent("new", "x", {"type": "nope"}), "schema"),
        (lambda ctx: ctx.agent("new", "x", profile="p"), "unknown profile 'p'"),
        (lambda ctx: ctx.agent("new", "x", tools=["t"]), "unknown tool 't'"),
        (lambda ctx: ctx.agent("new", "x", sytem="s"), "'sytem'.*'system'"),
        (lambda ctx: ctx.agent("new", "x", timeout=-1), "timeout must be"),
        (lambda ctx: ctx.agent("new", "x", resume="nope"), "unknown conversation"),
        (lambda ctx: ctx.agent("new", "x", model=3), "a model is"),
        (lambda ctx: ctx.workflow("new", "text"), "async def"),
        (lambda ctx: ctx.workflow("new", lambda: 1), r"must take \(ctx\)"),
        (lambda ctx: ctx.workflow("new", lambda ctx: 1, 5), "takes no input"),
        (lambda ctx: ctx.step("new", 3), "needs a function"),
        (lambda ctx: ctx.step("new", print, object()), "JSON"),
        (lambda ctx: ctx.step("new", list, (i for i in [1])), "make it a list"),
        (lambda ctx: ctx.as_completed(["taken"]), "expected handles"),
    ],
)
async def test_a_mistake_raises_at_the_call_and_uses_up_nothing(session, mistake, message):
    async def flow(ctx):
        ctx.agent("taken", "x")
        with pytest.raises(UsageError, match=message):
            mistake(ctx)
        return await ctx.agent("new", "x")

    assert (await session.run(flow, limits=Limits(max_jobs=2))).ok
    assert list(session.workflows["workflow-1"].jobs) == ["taken", "new"]


async def test_wait_refuses_a_bad_mode_and_a_handle_of_another_run(session):
    async def first(ctx):
        return ctx.agent("a", "x")

    async def second(ctx, foreign):
        with pytest.raises(UsageError, match=r"'any'.*'all', 'first'"):
            await ctx.wait([], "any")
        await ctx.wait([foreign])

    with pytest.raises(UsageError, match="another run"):
        await session.run(second, await session.run(first))


async def test_a_context_takes_no_jobs_after_its_function_or_from_a_thread(session):
    async def flow(ctx):
        refused = await ctx.step("thread", lambda: ctx.agent("a", "x"))
        assert "another thread" in refused.error
        return ctx

    ctx = await session.run(flow)
    with pytest.raises(UsageError, match="workflow has ended"):
        ctx.agent("late", "x")


async def test_subflows_nest_paths_and_the_full_path_is_unique(session):
    async def inner(ctx, text):
        return await ctx.agent("src/a.py", text)

    async def flow(ctx):
        result = (await ctx.workflow("sub", inner, "x")).unwrap()
        with pytest.raises(UsageError, match="duplicate"):
            ctx.agent("sub/src/a.py", "x")
        return result, await ctx.agent("src/a.py", "y")

    nested, top = await session.run(flow)
    assert (nested.name, nested.path, top.path) == ("src/a.py", "sub/src/a.py", "src/a.py")


async def test_a_subflows_exception_is_its_result(session):
    async def inner(ctx):
        raise KeyError("k")

    async def flow(ctx):
        return await ctx.workflow("sub", inner)

    result = await session.run(flow)
    assert (result.status, result.error_kind, result.error) == ("failed", "exception", "KeyError: 'k'")


async def test_any_async_callable_is_a_workflow(session):
    async def defaulted(ctx, word="default"):
        return word

    @functools.wraps(defaulted)
    def decorated(*args, **kwargs):
        return defaulted(*args, **kwargs)

    class Callable:
        async def __call__(self, ctx, input):
            return input

    assert await session.run(defaulted) == await session.run(decorated) == "default"
    assert await session.run(functools.partial(defaulted, word="bound")) == "bound"
    assert await session.run(Callable(), 0) == 0
    with pytest.raises(UsageError, match="not async"):
        await session.run(lambda ctx: 1)


async def test_max_jobs_counts_agents_across_subflows_and_nothing_else(session):
    async def inner(ctx):
        ctx.agent("a", "x")
        ctx.agent("b", "x")

    async def flow(ctx):
        await ctx.step("free", int)
        narrow = await ctx.workflow("narrow", inner, limits=Limits(max_jobs=1))
        wide = await ctx.workflow("wide", inner, limits=Limits(max_jobs=50))
        assert ("(max 1)" in narrow.error, wide.ok) == (True, True)
        ctx.agent("fourth", "x")

    with pytest.raises(LimitError, match=r"workflow job limit exceeded \(max 3\)"):
        await session.run(flow, limits=Limits(max_jobs=3))


async def test_max_depth_stops_endless_recursion(session):
    async def deeper(ctx, depth):
        try:
            return (await ctx.workflow("d", deeper, depth + 1)).unwrap()
        except LimitError as error:
            return depth, str(error)

    depth, message = await session.run(deeper, 0)
    assert (depth, "max_depth" in message) == (8, True)


@pytest.mark.parametrize("ending", ["completed", "failed", "cancelled"])
async def test_subflows_nest_deeper_than_the_stack_allows(model, ending):
    async def nest(ctx, left):
        if left:
            ctx.workflow("n", nest, left - 1)  # the function ends first, so each flow settles with its last job
            return
        await ctx.agent("a", "x")
        reached.set()
        if ending != "completed":
            await anyio.sleep_forever()

    async def flow(ctx):
        await nest(ctx, sys.getrecursionlimit())
        await reached.wait()
        if ending == "failed":
            raise KeyError

    reached = anyio.Event()
    async with subflows.Session(model, limits=subflows.Limits(max_depth=None)) as session:
        id = await session.start(flow)
        await reached.wait()
        if ending == "cancelled":
            await session.cancel(id)
        assert (await session.wait(id)).status == ending


async def test_usage_adds_up_through_subflows_and_deps_reach_them():
    async def inner(ctx):
        await ctx.agent("b", "x")
        return ctx.usage, ctx.deps

    async def flow(ctx):
        await ctx.agent("a", "x")
        return await ctx.workflow("sub", inner), ctx.usage

    deps = object()
    fake = FakeModel(lambda request: reply("hi", input_tokens=10, output_tokens=2, cost=0.5))
    sub, total = await subflows.run(flow, model=fake, deps=deps)
    assert sub.output == (subflows.Usage(10, 2, 0.5), deps)
    assert (sub.usage, total) == (subflows.Usage(10, 2, 0.5), subflows.Usage(20, 4, 1.0))
