"""The core's tests of `ctx`, as scripts. A script can't reach the stage, so a job named `release PATH` does."""

import inspect

import pydantic
import pytest

import subflows
from subflows import JobError, LimitError, Limits, Profile, Script, UsageError
from subflows.testing import FakeModel, call, reply
from subflows_sandbox.child.script.stubs import with_stubs
from subflows_sandbox.shared.operations import OPERATIONS
from tests.stage import Stage, echo, statuses

pytestmark = pytest.mark.anyio


@pytest.fixture
def model():
    def answer(request):
        if request.name.startswith("release "):
            stage.release(request.name.removeprefix("release "))
        return echo(request)

    stage = Stage(answer)
    return stage


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_scripts_method_takes_what_the_hosts_does(name):
    def parameters(context):
        signature = inspect.signature(getattr(context, name))
        return [(each.name, each.kind, each.default) for each in signature.parameters.values()]

    assert parameters(with_stubs(type("Stubs", (), {}))) == parameters(subflows.Context)


async def test_all_gives_results_in_input_order(run):
    source = """
        handles = [ctx.agent("held", "a"), ctx.agent("b", "b"), ctx.agent("fail", "c")]
        await handles[2]
        ctx.agent("release held", "")
        return [[r.name, r.status, r.output, r.error_kind, r.error] for r in await ctx.wait(iter(handles))]
    """
    assert await run(source) == [
        ["held", "completed", "re: a", None, None],
        ["b", "completed", "re: b", None, None],
        ["fail", "failed", None, "provider", "RuntimeError: the model broke"],
    ]


async def test_wait_takes_one_handle_none_or_the_same_twice(run):
    assert await run("""
        one = ctx.agent("one", "x")
        assert await ctx.wait([]) == []
        assert await ctx.wait([], "first") == (None, [])
        assert await ctx.wait([one, one], "first") == (await one, [])
        assert await ctx.wait(one) == [one.result]
        return await ctx.wait((one, one)) == [one.result, one.result]
    """)


async def test_first_serves_settled_handles_in_input_order(run):
    source = """
        late, early = ctx.agent("held", "late"), ctx.agent("early", "early")
        await early
        ctx.agent("release held", "")
        await late
        winner, rest = await ctx.wait([late, early], "first")
        return winner.name, rest == [early]
    """
    assert await run(source) == ["held", True]


async def test_first_takes_the_next_to_settle_and_leaves_the_losers_running(run):
    source = """
        handles = [ctx.agent(f"held-{i}", "x") for i in range(3)]
        ctx.agent("release held-1", "")
        winner, rest = await ctx.wait(handles, "first")
        assert (winner.name, rest) == ("held-1", [handles[0], handles[2]])
        assert [handle.result for handle in rest] == [None, None]
        ctx.agent("release held-0", ""), ctx.agent("release held-2", "")
        return [result.ok for result in await ctx.wait(rest)]
    """
    assert await run(source) == [True, True]


async def test_as_completed_gives_each_result_once_in_settling_order(run):
    source = """
        handles = [ctx.agent(f"held-{i}", "x") for i in range(4)]
        for i in (3, 1):
            ctx.agent(f"release held-{i}", "")
            await handles[i]
        coming, seen = ["held-0", "held-2"], []
        async for result in ctx.as_completed(handles + handles):
            seen.append(result.name)
            if len(seen) >= 2 and coming:
                ctx.agent(f"release {coming.pop()}", "")
        return seen + [result async for result in ctx.as_completed([])]
    """
    assert await run(source) == ["held-3", "held-1", "held-2", "held-0"]


async def test_a_handle_serves_many_waiters_and_outlives_a_cancelled_one(run):
    source = """
        import asyncio
        handle = ctx.agent("held", "x")
        quitters = [asyncio.ensure_future(handle), asyncio.create_task(ctx.wait(handle, "first"))]
        await ctx.agent("meanwhile", "x")
        assert all(quitter.cancel() for quitter in quitters)
        waiters = [asyncio.ensure_future(handle) for _ in range(3)]
        await ctx.agent("release held", "")
        return [result.output for result in await asyncio.gather(*waiters)]
    """
    assert await run(source) == ["re: x"] * 3


async def test_cancel_stops_a_job_and_leaves_a_settled_one_alone(run, model):
    source = """
        running, done, unsent = ctx.agent("held", "x"), ctx.agent("done", "x"), ctx.agent("unsent", "x")
        unsent.cancel()
        assert unsent.result.status == "cancelled"
        await done
        running.cancel()
        done.cancel()
        return [result.error_kind for result in await ctx.wait([running, done, unsent])]
    """
    assert await run(source) == ["cancelled", None, "cancelled"]
    assert (sorted(model.paths), model.interrupted) == (["done", "held"], ["held"])


async def test_a_result_is_frozen_and_unwraps_with_its_cause(run):
    with pytest.raises(JobError, match="line 5: job 'fail' failed") as caught:
        await run("""
            result = await ctx.agent("fail", "x")
            try:
                result.status = "completed"
            except (AttributeError, TypeError):
                result.unwrap()
        """)
    assert (caught.value.result.path, type(caught.value.__cause__)) == ("fail", RuntimeError)


MISTAKES = [
    'ctx.agent("", "x")',
    'ctx.agent(" \\n", "x")',
    'ctx.agent(3, "x")',
    'ctx.agent(b"name", "x")',
    'ctx.agent("new", None)',
    'ctx.agent("new", {"a": 1})',
    'ctx.agent("new", taken)',
    'ctx.agent("new", "x", {"type": "nope"})',
    'ctx.agent("new", "x", {"type": "string", "pattern": "("})',
    'ctx.agent("new", "x", {"$ref": "#"})',
    'ctx.agent("new", "x", profile="p")',
    'ctx.agent("new", "x", tools=(name for name in ["t"]))',
    'ctx.agent("new", "x", system=3)',
    'ctx.agent("new", "x", timeout=-1)',
    'ctx.agent("new", "x", timeout=float("nan"))',
    'ctx.agent("new", "x", resume="nope")',
    'ctx.workflow("new", 3)',
    'ctx.workflow("new", lambda: 1)',
    'ctx.workflow("new", lambda ctx: 1, 5)',
    'ctx.workflow("new", lambda ctx: 1, limits=5)',
    'ctx.workflow("new", lambda ctx: 1, limits=Limits(max_jobs=-1))',
    'ctx.ask("new", " ")',
    'ctx.ask("new", "Go?", {"type": "nope"})',
    'ctx.sleep("new")',
    'ctx.sleep("new", -1)',
    'ctx.sleep("new", until="noon")',
    'ctx.artifact("", "x")',
    'ctx.artifact("new", {"a": 1})',
    'ctx.as_completed(["taken"])',
    'await ctx.wait({"a": taken})',
    'await ctx.wait([], "any")',
]


async def test_a_mistake_raises_what_it_would_outside_and_uses_up_nothing(session):
    lines = ["async def main(ctx):", "    taken, said = ctx.agent('taken', 'x'), []"]
    for mistake in MISTAKES:
        lines += [f"    try: {mistake}", "    except UsageError as error: said.append(str(error))"]
    source = "\n".join([*lines, "    return [(await ctx.agent('new', 'x')).ok, *said]"])
    scope = {"UsageError": UsageError, "Limits": Limits}
    exec(source, scope)
    outside = await session.run(scope["main"], limits=Limits(max_jobs=2))
    assert await session.run(Script(source), limits=Limits(max_jobs=2)) == outside
    assert (outside[0], len(outside)) == (True, 1 + len(MISTAKES))
    assert list(session.workflows["workflow-2"].jobs) == ["taken", "new"]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ('ctx.agent("taken", "x")', r"duplicate job name 'taken' \(first used at script:1\)"),
        ('ctx.agent("new", "x", sytem="s")', "'sytem'.*'system'"),
        ('ctx.agent("new", "x", model="local:/some/folder")', "unknown model 'local:/some/folder'"),
        ('ctx.agent("new", "x", list[str])', "a schema is a JSON Schema"),
        ('ctx.agent("n" * 2000, "x")', "1,000 characters"),
        ('ctx.workflow("new", "../flow.py")', "unknown saved workflow"),
    ],
)
async def test_an_uncaught_mistake_reaches_the_caller_with_its_line_and_sends_nothing(run, model, mistake, message):
    with pytest.raises(UsageError, match=f"line 2: .*{message}"):
        await run(f'ctx.agent("taken", "x")\n{mistake}')
    assert model.paths == []


async def test_a_context_takes_no_jobs_after_its_function(run):
    with pytest.raises(UsageError, match="workflow has ended"):
        await run("""
            async def inner(ctx):
                return ctx
            (await ctx.workflow("sub", inner)).unwrap().agent("late", "x")
        """)


async def test_subflows_nest_paths_and_the_full_path_is_unique(run):
    source = """
        async def inner(ctx, text):
            return await ctx.agent("src/a.py", text)
        nested = (await ctx.workflow("sub", inner, "x")).unwrap()
        try:
            ctx.agent("sub/src/a.py", "x")
        except UsageError:
            return nested.name, nested.path, (await ctx.agent("src/a.py", "y")).path
    """
    assert await run(source) == ["src/a.py", "sub/src/a.py", "src/a.py"]


async def test_a_subflows_exception_is_its_result(run):
    source = """
        async def inner(ctx):
            raise KeyError("k")
        result = await ctx.workflow("sub", inner)
        return result.status, result.error_kind, result.error
    """
    status, kind, error = await run(source)
    assert (status, kind) == ("failed", "exception")
    assert error.startswith("line 2")
    assert "KeyError: 'k'" in error


async def test_any_async_callable_is_a_subflow_and_takes_and_gives_any_value(run, session):
    source = """
        import functools
        async def defaulted(ctx, word="default"):
            return word
        @functools.wraps(defaulted)
        def decorated(*args, **kwargs):
            return defaulted(*args, **kwargs)
        class Callable:
            async def __call__(self, ctx, input):
                return input
        calls = [
            (defaulted, None), (decorated, None), (functools.partial(defaulted, word="bound"), None), (Callable(), 0)
        ]
        results = await ctx.wait(ctx.workflow(str(i), *each) for i, each in enumerate(calls))
        assert (await ctx.workflow("set", defaulted, {1})).output == {1}
        assert "not async" in (await ctx.workflow("sync", lambda ctx: 1)).error
        return [result.output for result in results]
    """
    assert await run(source) == ["default", "default", "bound", 0]
    jobs = session.workflows["workflow-1"].jobs
    assert (jobs["2"].output, jobs["set"].output) == ("bound", "[1]")


async def test_max_jobs_counts_agents_across_subflows(run):
    source = """
        async def inner(ctx):
            ctx.agent("a", "x")
            ctx.agent("b", "x")
        narrow = await ctx.workflow("narrow", inner, limits=Limits(max_jobs=1))
        wide = await ctx.workflow("wide", inner, limits={"max_jobs": 50})
        assert ("(max 1)" in narrow.error, wide.ok) == (True, True)
        ctx.agent("fourth", "x")
    """
    with pytest.raises(LimitError, match=r"line 7: workflow job limit exceeded \(max 3\)"):
        await run(source, max_jobs=3)


async def test_max_depth_stops_endless_recursion(run):
    source = """
        async def main(ctx, depth):
            try:
                return (await ctx.workflow("d", main, depth + 1)).unwrap()
            except LimitError as error:
                return depth, "max_depth" in str(error)
    """
    assert await run(source, 0) == [8, True]


async def test_usage_adds_up_through_subflows_and_deps_and_steps_are_not_offered():
    source = """
        from subflows import Usage
        async def inner(ctx):
            await ctx.agent("b", "x")
            return ctx.usage
        await ctx.agent("a", "x")
        sub = await ctx.workflow("sub", inner)
        assert sub.output == sub.usage == Usage(10, 2, 0.5)
        return ctx.usage.cost, ctx.limits.max_script_jobs, hasattr(ctx, "deps"), hasattr(ctx, "step")
    """
    fake = FakeModel(lambda request: reply("hi", input_tokens=10, output_tokens=2, cost=0.5))
    assert await subflows.run(Script(source), model=fake, deps=object()) == [1.0, 32, False, False]


async def test_a_script_names_the_profiles_tools_models_and_saved_workflows_on_offer():
    class Total(pydantic.BaseModel):
        total: int

    async def add(ctx, numbers):
        return Total(total=sum(numbers))

    def weather() -> str:
        return "sunny"

    def answer(request):
        if request.tools and len(request.messages) == 1:
            return call("weather")
        return f"{request.system} {request.model} {len(request.messages)} {request.messages[-1]['content']}"

    source = """
        first = await ctx.agent("a", "x", profile="terse", tools=["weather"])
        second = await ctx.agent("b", "more", resume=first.id, model="small")
        saved = await ctx.wait([ctx.workflow("c", "add", [1, 2]), ctx.workflow("d", "double", 4)])
        return [result.output for result in (first, second, *saved)]
    """
    offer = {
        "profiles": [Profile("terse", system="Brief.", model="small")],
        "tools": [weather],
        "saved": {"add": add, "double": Script("return input * 2")},
    }
    async with subflows.Session(FakeModel(answer), **offer) as session:
        assert await session.run(Script(source)) == ["Brief. small 3 sunny", "Brief. small 5 more", {"total": 3}, 8]


async def test_log_and_print_are_events_of_the_function_that_made_them(run, session):
    await run("""
        async def inner(ctx):
            print("a", 1, sep="-")
        ctx.log({"n": 1})
        return (await ctx.workflow("sub", inner)).ok
    """)
    events = [event async for event in session.events("workflow-1") if event.type == "log"]
    assert [(event.path, event.data["message"]) for event in events] == [(None, "{'n': 1}"), ("sub", "a-1")]


async def test_workflows_are_the_live_records_of_this_session_alone(run, session):
    await run('return {"said": (await ctx.agent("a", "x")).output}')
    source = """
        past, now = workflows["workflow-1"], workflows["workflow-2"]
        assert past.agents[0] == past.jobs["a"] == past.agents[-1] and past.agents.get(1) is None
        handle = ctx.agent("b", "y")
        job = now.agents["b"]
        before = job.status
        await handle
        assert job.usage == now.usage == ctx.usage and not hasattr(past, "run")
        return list(workflows), past.result, past.agents[0].output, now.status, before, job.status
    """
    ids = ["workflow-1", "workflow-2"]
    assert await run(source) == [ids, {"said": "re: x"}, "re: x", "running", "queued", "completed"]
    async with session.child("other") as other:
        assert await other.run(Script('return list(workflows), "workflow-1" in workflows')) == [["workflow-3"], False]


async def test_a_cancelled_subflow_unwinds_and_can_start_nothing_more(run, session):
    source = """
        import asyncio
        began, said = asyncio.Event(), asyncio.Queue()
        async def inner(ctx):
            try:
                began.set()
                await asyncio.Event().wait()
            finally:
                try:
                    ctx.agent("late", "x")
                except UsageError as error:
                    said.put_nowait(str(error))
        handle = ctx.workflow("sub", inner)
        await began.wait()
        handle.cancel()
        return await said.get()
    """
    assert "workflow is cancelled" in await run(source)
    assert statuses(session.workflows["workflow-1"]) == {"sub": "cancelled"}
