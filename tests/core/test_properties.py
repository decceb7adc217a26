"""Random workflows, cancelled at random points."""

import contextlib
from collections import Counter

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import subflows
from subflows import LimitError, Limits
from subflows.testing import FakeModel, call
from tests.simulation.clocks import fake_clock_options

delay = st.integers(0, 3)
caps = st.fixed_dictionaries(
    {}, optional={"max_concurrency": st.integers(1, 3), "max_jobs": st.integers(1, 8), "timeout": st.integers(1, 9)}
)
agent = st.tuples(
    st.just("agent"), delay, st.sampled_from(["ok", "fail", "tools", "invalid"]), st.none() | st.integers(1, 3)
)
action = st.one_of(
    agent,
    agent,
    agent,
    st.tuples(st.just("step"), delay),
    st.tuples(st.sampled_from(["all", "first", "each", "tick", "raise"])),
    st.tuples(st.sampled_from(["cancel", "sleep"]), delay),
)
program = st.recursive(
    st.lists(action, max_size=8),
    lambda inner: st.lists(action | st.tuples(st.just("workflow"), inner, caps), max_size=6),
    max_leaves=6,
)
ending = st.tuples(st.sampled_from(["wait", "wait", "cancel", "close", "scope"]), delay, st.integers(0, 6))


async def interpret(ctx, actions):
    handles = []
    for i, (kind, *args) in enumerate(actions):
        name = f"{kind}-{i}"
        if kind == "agent":
            schema = int if args[1] == "invalid" else None
            prompt = f"{ctx.deps} {args[0]} {args[1]}"
            handles.append(ctx.agent(name, prompt, schema, tools=["nap"], timeout=args[2]))
        elif kind == "step":
            handles.append(ctx.step(name, nap, args[0]))
        elif kind == "workflow":
            handles.append(ctx.workflow(name, interpret, args[0], limits=Limits(**args[1])))
        elif kind in ("all", "first"):
            await ctx.wait(handles, kind)
        elif kind == "each":
            assert len([result async for result in ctx.as_completed(handles)]) == len(handles)
        elif kind == "cancel" and handles:
            handles[args[0] % len(handles)].cancel()
        elif kind in ("sleep", "tick"):
            await anyio.sleep(args[0] if args else 0)
        elif kind == "raise":
            raise KeyError("on purpose")


async def nap(seconds: int):
    await anyio.sleep(seconds)


async def scenario(slots, runs):
    flying, excess, events, notes = Counter(), [], [], []
    allowed = {"all": slots}
    for number, (actions, limits, _) in enumerate(runs):
        allowed.update(ceilings(f"{number}/", actions, limits, "max_concurrency"))

    async def answer(request):
        number, seconds, mode = request.prompt.split()
        gates = ["all", *(gate for gate in allowed if f"{number}/{request.path}".startswith(gate))]
        flying.update(gates)
        excess.extend(gate for gate in gates if flying[gate] > allowed[gate])
        try:
            await anyio.sleep(int(seconds))
        finally:
            flying.subtract(gates)
        if mode == "fail":
            raise RuntimeError
        return [call("nap", seconds=1)] * 2 if mode == "tools" and len(request.messages) == 1 else "text"

    async def play(child, number, actions, limits, ending):
        how, seconds, ticks = ending
        options = {"limits": Limits(**limits), "deps": number}
        if how == "scope":
            with anyio.move_on_after(seconds + 0.5 * (ticks % 2) + 0.001), contextlib.suppress(KeyError, LimitError):
                await child.run(interpret, actions, **options)
            return
        id = await child.start(interpret, actions, **options)
        for pause in [seconds] * bool(seconds) + [0] * ticks:
            await anyio.sleep(pause)
        await {"wait": child.wait, "cancel": child.cancel, "close": lambda id: child.aclose()}[how](id)
        assert child.workflows[id].status != "running"

    tasks = len(anyio.get_running_tasks())
    async with subflows.Session(FakeModel(answer), tools=[nap], limits=Limits(max_concurrency=slots)) as root:
        children = [root.child(notify=notes.append, on_event=events.append) for _ in runs]
        async with anyio.create_task_group() as group:
            for number, (child, run) in enumerate(zip(children, runs, strict=True)):
                group.start_soon(play, child, number, *run)
        assert (excess, +flying, root._state.gate.used) == ([], Counter(), 0)
    assert len(anyio.get_running_tasks()) == tasks

    notified = []
    for child, (actions, limits, (how, *_)) in zip(children, runs, strict=True):
        (record,) = child.workflows.values()
        own = [(event.type, event.path) for event in events if event.run_id == record.id]
        assert own[-1] == ("run.ended", None)
        assert Counter(path for type, path in own if type == "job.ended") == Counter(list(record.jobs))
        assert all(job.status in ("completed", "failed", "cancelled") for job in record.jobs.values())
        assert not any("AssertionError" in (job.error or "") for job in (record, *record.jobs.values()))
        for prefix, cap in ceilings("", actions, limits, "max_jobs").items():
            assert sum(path.startswith(prefix) for path in record.agents) <= cap
        if how != "scope" and record.status != "cancelled":
            notified.append(record.id)
    assert Counter(note.id for note in notes) == Counter(notified)


def ceilings(prefix, actions, limits, name):
    found = {prefix: limits[name]} if name in limits else {}
    for i, (kind, *args) in enumerate(actions):
        if kind == "workflow":
            found.update(ceilings(f"{prefix}workflow-{i}/", *args, name))
    return found


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@settings(max_examples=300)
@given(slots=st.integers(1, 4), runs=st.lists(st.tuples(program, caps, ending), min_size=1, max_size=3))
def test_each_job_settles_once_within_the_caps_and_no_task_is_left(backend, slots, runs):
    anyio.run(scenario, slots, runs, backend=backend, backend_options=fake_clock_options(backend))
