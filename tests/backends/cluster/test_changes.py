import contextlib
import sqlite3

import anyio.to_thread
import pytest

import subflows
from subflows.backends.cluster.changes import Bookmark, changes
from subflows.store.reading.cursors import Cursor
from subflows.store.store import Store

pytestmark = pytest.mark.anyio


async def asks(ctx):
    return (await ctx.ask("go", "Go?")).unwrap()


async def test_a_write_during_a_look_at_a_paused_run_does_not_make_it_running(model, tmp_path):
    path, writes = tmp_path / "runs.db", ["UPDATE runs SET updated = updated + 1"]

    class WrittenMeanwhile(Store):
        def run(self, owner, id):
            run = super().run(owner, id)
            while writes:
                with contextlib.closing(sqlite3.connect(path)) as db, db:
                    db.execute(writes.pop())
            return run

    def look():
        with contextlib.closing(WrittenMeanwhile(path)) as store:
            store.open()
            return changes(store, [Bookmark(1, None, Cursor(0))])[1]

    async with subflows.Session(model, store=path) as session:
        await session.wait(await session.start(asks), "paused")
        change = await anyio.to_thread.run_sync(look)
    assert (writes, change.run.live, change.run.status, change.is_pause_over) == ([], True, "paused", False)
