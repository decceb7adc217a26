"""Where `show --html` writes."""

import os
import subprocess
import sys

import pytest

import subflows
from subflows.store.databases.sqlite import SQLite
from subflows.testing import FakeModel


async def flow(ctx):
    await ctx.agent("a", "x")


def export(folder, name):
    command = [sys.executable, "-m", "subflows", "show", "1", "--store", "runs.db", "--html", name]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.fixture
def folder(tmp_path):
    subflows.run_sync(flow, model=FakeModel(lambda request: "ok"), store=tmp_path / "runs.db")
    return tmp_path


@pytest.mark.parametrize(
    "name",
    ["runs.db", "runs.db-wal", "runs.db-shm", "runs.db-driver-1f", "new.db", "soft", "soft-wal", "hard", "hard-wal"],
)
def test_a_store_is_never_overwritten(folder, name):
    new = SQLite(folder / "new.db")
    new.open()
    (folder / "soft").symlink_to("runs.db")
    (folder / "soft-wal").symlink_to("runs.db-wal")
    os.link(folder / "runs.db", folder / "hard")
    os.link(folder / "new.db-wal", folder / "hard-wal")
    before = (folder / "runs.db").read_bytes()
    done = export(folder, name)
    new.close()
    assert (done.returncode, "is part of a store" in done.stderr) == (2, True)
    assert (folder / "runs.db").read_bytes() == before


@pytest.mark.parametrize("exists", [False, True])
def test_only_its_user_can_read_the_page(folder, exists):
    page = folder / "run.html"
    if exists:
        page.write_text("old " * 100_000)
        page.chmod(0o644)
    assert export(folder, "run.html").returncode == 0
    assert (page.stat().st_mode & 0o777, "old old" in page.read_text()) == (0o600, False)
