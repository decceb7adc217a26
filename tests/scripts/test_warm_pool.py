"""The `children` fixture also fails each of these if a process is left after its session."""

import sys
from pathlib import Path

import anyio
import pytest

import subflows
from subflows import LimitError, Limits, Script
from subflows.scripts import processes, warm_pool
from subflows.session import parts_of

pytestmark = pytest.mark.anyio


@pytest.fixture
def started(monkeypatch, children):
    """Waits until this many processes have been started."""
    monkeypatch.setattr(warm_pool, "DELAY", 0)
    spawn, waiting = processes.spawn, []
    monkeypatch.setattr(processes, "spawn", lambda role: ([event.set() for event in waiting], spawn(role))[1])

    async def started(count):
        while len(children) < count:
            waiting.append(anyio.Event())
            await waiting[-1].wait()

    return started


def alive(children):
    return [child.poll() is None for child in children]


async def test_a_session_family_has_one_warm_process_that_serves_one_script_under_its_limits(model, children, started):
    async with subflows.Session(model) as session:
        async with session.child() as chat:
            assert await chat.run(Script("return 1")) == 1
        await started(2)
        assert alive(children) == [False, True]
        with pytest.raises(LimitError, match="max_script_cpu"):
            await session.child().run(Script("while True: pass\nreturn 1"), limits=Limits(max_script_cpu=0.05))
        await started(3)
        assert alive(children) == [False, False, True]
        children[2].kill()
        children[2].wait()
        assert await session.run(Script("return 2")) == 2
        await started(5)
    assert [child.returncode is not None for child in children] == [True] * 5


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
async def test_warm_processes_kept_from_the_start_are_walled_as_cold_children_are(model, children, started):
    def walls(child):
        status = Path(f"/proc/{child.pid}/status").read_text().splitlines()
        limits = Path(f"/proc/{child.pid}/limits").read_text().splitlines()
        found = [line for line in status if line.startswith(("Seccomp", "NoNewPrivs"))]
        # The limits on CPU time and memory count from what the process had used.
        return found + ["unlimited" in line if "cpu" in line or "address" in line else line for line in limits]

    script = Script('return (await ctx.agent(input, "x", {"not": False})).ok')
    async with subflows.Session(model) as cold, subflows.Session(model) as warm:
        warm_pool.keep_warm(parts_of(warm).entered)
        await started(2)
        await warm.start(script, "held-warm")
        await model.called("held-warm")
        await started(4)
        await cold.start(script, "held-cold")
        await model.called("held-cold")
        assert list(map(walls, children[:2])) == list(map(walls, children[4:6]))
        assert "Seccomp:\t2" in walls(children[0])


async def test_no_warm_process_is_started_once_the_session_has_closed(model, children, started):
    async with subflows.Session(model) as session:
        warm_pool.keep_warm(parts_of(session).entered)
        parts_of(session).entered.closed = True
    warm_pool.keep_warm(parts_of(session).entered)
    warm_pool.keep_warm(None)
    await anyio.wait_all_tasks_blocked()
    assert children == []
