import sys

import pytest

import subflows
from subflows import LimitError, Limits, Script, ScriptError

pytestmark = pytest.mark.anyio

LOW = Limits(max_script_cpu=0.25, max_script_memory=32 * 2**20, max_script_logs=10_000, max_script_result=10_000)

CATCHING = """
while True:
    try:
        while True:
            {}
    except BaseException:
        pass
    finally:
        pass
"""
FLOOD = 'for i in range(33): ctx.agent(str(i), "x")'
SUBFLOW = f"async def inner(ctx):\n    {FLOOD}\n"

HOSTILE = {
    "an endless loop": ("x = 1\nwhile True: x += 1", LimitError, "line 2: .*max_script_cpu"),
    "a loop that catches everything": (CATCHING.format("pass"), LimitError, "max_script_cpu"),
    "a loop in C": ("import itertools\nsum(itertools.repeat(1))", LimitError, "max_script_cpu"),
    "a power tower": ("9**9**9", LimitError, "max_script_(cpu|memory)"),
    "a backtracking regex": ('import re\nre.match("(a+)+$", "a" * 60 + "b")', LimitError, "max_script_cpu"),
    "a memory hog": ('x = []\nwhile True: x.append("a" * 10**6)', LimitError, "line 2: .*max_script_memory"),
    "a hog that catches": ("x = []" + CATCHING.format('x.append("a" * 10**6)'), LimitError, "max_script_memory"),
    "endless recursion": ("def f(): return f()\nf()", ScriptError, "line 1.*RecursionError"),
    "a flood of prints": (CATCHING.format("print()"), LimitError, "line 5: .*max_script_logs"),
    "one huge print": ('print("a" * 10**7)', LimitError, "max_script_logs"),
    "a huge result": ('return "a" * 10**6', LimitError, "max_script_result"),
    "a deep result": ("x = []\nfor _ in range(150): x = [x]\nreturn x", LimitError, "max_script_nesting"),
    "a huge prompt": ('ctx.agent("a", "a" * 5 * 10**6)', LimitError, "line 1: a call can carry"),
    "the 33rd job": (FLOOD, LimitError, r"line 1: workflow job limit exceeded \(max 32\)"),
    "endless subflows": (
        "async def f(ctx): pass\nfor i in range(10**6): ctx.workflow(str(i), f)",
        LimitError,
        "job limit exceeded|max_script_cpu",
    ),
    "the 33rd job in a subflow": (SUBFLOW + '(await ctx.workflow("s", inner)).unwrap()', Exception, r"\(max 32\)"),
    "a wider cap for a subflow": (
        SUBFLOW + '(await ctx.workflow("s", inner, limits=Limits(max_script_jobs=None, max_jobs=99))).unwrap()',
        Exception,
        r"\(max 32\)",
    ),
    "a write to the cap": ("ctx.limits.max_script_jobs = 99", ScriptError, "line 1"),
    "a write to a record": ('workflows["workflow-1"].status = "failed"', ScriptError, "line 1"),
    "a write to the records": ('workflows["workflow-1"] = None', ScriptError, "line 1"),
    "a deep source": ("x = " + "[" * 5000 + "]" * 5000, ScriptError, "nested"),
    "a long source": ("x = 1\n" * 20_000, ScriptError, "max_script_source"),
}


@pytest.mark.parametrize("case", HOSTILE)
async def test_a_hostile_script_fails_clearly_while_another_run_goes_on(session, model, case):
    source, error, message = HOSTILE[case]
    if "memory" in message and sys.platform == "darwin":
        pytest.skip("macOS enforces no memory limit")

    async def bystander(ctx):
        return (await ctx.agent("held", "x")).output

    other = await session.start(bystander)
    with pytest.raises(error, match=message):
        await session.run(Script(source + "\nreturn 1"), limits=LOW)
    model.release("held")
    assert (await session.wait(other)).result == "re: x"


async def test_a_second_script_runs_to_its_end_while_one_spins(session, run):
    spinning = await session.start(Script('ctx.log("begun")\nwhile True: pass\nreturn 1'))
    async for event in session.events(spinning):
        if event.type == "log":
            break
    assert await run('return (await ctx.agent("a", "x")).output') == "re: x"
    assert session.workflows[spinning].status == "running"


async def test_waiting_takes_no_cpu_time(run):
    assert await run("import asyncio\nreturn await asyncio.sleep(0.3, 1)", max_script_cpu=0.15) == 1


async def test_what_the_host_keeps_for_a_script_counts_as_its_memory(run, model):
    with pytest.raises(LimitError, match="max_script_memory"):
        await run('for i in range(32): ctx.agent(str(i), "a" * 10**6)\nreturn 1', max_script_memory=16 * 2**20)
    assert model.paths == []


@pytest.mark.parametrize(
    "use",
    [
        "ctx.agent(str(i), text).cancel()",
        'ctx.agent(str(i), "x", system=text).cancel()',
        "ctx.ask(str(i), text)",
        'ctx.workflow(str(i), "saved", {text: 1})',
        "await ctx.workflow(str(i), give)",
    ],
)
async def test_the_host_counts_text_in_bytes(model, use):
    async def saved(ctx, input):
        return 1

    source = f'text = input + "a" * 300_000\nasync def give(ctx): return text\nfor i in range(20): {use}\nreturn 1'
    script = subflows.Script(source)
    async with subflows.Session(model, saved={"saved": saved}, limits=Limits(max_script_memory=16 * 2**20)) as session:
        assert await session.run(script, "a") == 1
        with pytest.raises(LimitError, match="max_script_memory"):
            await session.run(script, "\N{GRINNING FACE}")


async def test_every_limit_can_be_lifted_by_the_host(run):
    lifted = {name: None for name in vars(Limits()) if name.startswith("max_script_")}
    source = 'print("a")\nreturn "a" * 5 * 10**6 + str(len([ctx.agent(str(i), "x") for i in range(40)]))'
    assert (await run(source, **lifted))[-3:] == "a40"
