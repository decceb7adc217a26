import asyncio
import inspect
import threading
from contextlib import aclosing

import pytest

from subflows.models.wire.loop import LoopThread

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("moment", ["while it is built", "just after"])
async def test_a_coroutine_built_for_a_cancelled_task_is_closed(moment):
    built = asyncio.sleep(0)
    release = threading.Event()

    def build():
        release.wait()
        return built

    async def work(send):
        task = asyncio.current_task()
        building = asyncio.get_running_loop().run_in_executor(None, build)
        if moment == "just after":
            building.add_done_callback(lambda _: task.cancel())
        else:
            task.cancel()
        release.set()
        await (await building)

    async def wait_for_its_end(send):
        task = asyncio.create_task(work(send))
        await asyncio.wait([task])
        return task.cancelled()

    async with aclosing(LoopThread()) as thread:
        assert await thread.run(wait_for_its_end, print)
    assert inspect.getcoroutinestate(built) == inspect.CORO_CLOSED
