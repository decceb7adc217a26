"""The stand-in for asyncio, against the real one."""

import asyncio
import textwrap

import pytest

import subflows
from subflows import Script, ScriptError
from subflows.testing import FakeModel

PRELUDE = """
import asyncio
seen = []
async def work(name, turns=0, error=None):
    try:
        for _ in range(turns):
            await asyncio.sleep(0)
    except asyncio.CancelledError:
        seen.append(f"{name} cancelled")
        raise
    seen.append(name)
    if error:
        raise error
    return name
async def main(ctx):
"""

PROGRAMS = {
    "gather": """
        seen.append(await asyncio.gather(work("a", 9), work("b")) + await asyncio.gather())
        both = await asyncio.gather(work("c", 0, KeyError()), work("d"), return_exceptions=True)
        seen.append([type(each).__name__ for each in both])
        try:
            await asyncio.gather(work("e", 0, KeyError()), slow := asyncio.create_task(work("f", 20)))
        except KeyError:
            seen.append([slow.done(), await slow])
        group = asyncio.gather(work("g", 99), work("h", 99))
        await asyncio.sleep(0)
        group.cancel()
        try:
            await group
        except asyncio.CancelledError:
            seen.append("all cancelled")
    """,
    "wait": """
        tasks = [asyncio.create_task(work(name, turns)) for name, turns in (("a", 30), ("b", 0), ("c", 60))]
        done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        seen.append([[task.result() for task in done], len(pending)])
        seen.append([len(part) for part in await asyncio.wait([*tasks, asyncio.Future()], timeout=0.1)])
        for coming in asyncio.as_completed([work("d", 40), work("e", 20)]):
            seen.append(await coming)
    """,
    "timeouts": """
        seen.append(await asyncio.wait_for(work("a", 2), 100))
        kept = asyncio.create_task(asyncio.sleep(100))
        for waited in (asyncio.sleep(100), asyncio.shield(kept), work("busy", 10**9)):
            try:
                await asyncio.wait_for(waited, 0.01)
            except asyncio.TimeoutError:
                seen.append(kept.done())
        async with asyncio.timeout(100):
            seen.append(await asyncio.sleep(0.001, "slept"))
    """,
    "task group": """
        async with asyncio.TaskGroup() as group:
            task = group.create_task(work("a", 3))
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(work("b", 99))
                group.create_task(work("c", 2, KeyError()))
                await work("body", 99)
        except ExceptionGroup as errors:
            seen.append([task.result(), len(errors.exceptions), await work("after", 2)])
    """,
    "locks": """
        async def guarded(lock, name):
            async with lock:
                seen.append(f"{name} in")
                await work(name, 10 + 10 * int(name))
        for lock in (asyncio.Semaphore(2), asyncio.Lock()):
            await asyncio.gather(*(guarded(lock, str(i)) for i in range(3)))
        queue, got = asyncio.Queue(1), []
        async def consume():
            while True:
                got.append(await queue.get())
                queue.task_done()
        consumer = asyncio.create_task(consume())
        for i in range(3):
            await queue.put(i)
        await queue.join()
        seen.append([got, consumer.cancel()])
    """,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_does_what_asyncio_does(name):
    source = PRELUDE + textwrap.indent(textwrap.dedent(PROGRAMS[name]), "    ") + "    return seen"
    scope = {}
    exec(source, scope)
    assert subflows.run_sync(Script(source), model=FakeModel()) == asyncio.run(scope["main"](None))


@pytest.mark.anyio
@pytest.mark.parametrize(
    "wait",
    [
        "await asyncio.Event().wait()",
        'await ctx.workflow("sub", lambda ctx: asyncio.Queue().get())',
        'await ctx.wait(me := ctx.workflow("sub", lambda ctx: me), "first")',
    ],
)
async def test_waiting_for_what_can_never_happen_fails(run, wait):
    with pytest.raises(ScriptError, match=r"line 3: .*can never happen"):
        await run(f'import asyncio\nawait ctx.agent("a", "x")\n{wait}\nreturn 1')


@pytest.mark.anyio
async def test_a_subflow_with_a_timeout_is_not_stuck_and_polling_lets_jobs_move(run):
    source = """
        import asyncio
        timed = await ctx.workflow("sub", lambda ctx: asyncio.Event().wait(), limits=Limits(timeout=0.05))
        handle = ctx.agent("a", "x")
        while handle.result is None:
            await asyncio.sleep(0)
        return timed.error_kind, handle.result.output
    """
    assert await run(source) == ["timeout", "re: x"]
