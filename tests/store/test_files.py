"""A store's files are read, moved or deleted while it is in use, or its process runs out of descriptors."""

import contextlib
import os
import shutil
import sqlite3
import subprocess
import sys
import threading

import pytest

import subflows
from subflows import Session, StoreError
from subflows.store.databases import sqlite, sqlite_locks
from subflows.store.databases.file_locks import LockFile
from subflows.store.databases.sqlite import SQLite
from tests.stage import Stage

pytestmark = [pytest.mark.anyio, pytest.mark.skipif(sys.platform != "linux", reason="tests Linux's locks")]

PLAIN = """
import sqlite3, sys
db = sqlite3.connect(sys.argv[1], timeout=0, isolation_level=None)
try:
    print([db.execute(statement).fetchall() for statement in sys.argv[2:]][-1])
except sqlite3.Error as error:
    print(error)
db.close()
"""


def python(code, *arguments):
    done = subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout.strip()


def elsewhere(file, *statements):
    """What the last statement gives in another process that knows only SQLite, or the first error."""
    return python(PLAIN, file, *statements)


def read_files(file):
    for path in file.parent.iterdir():
        path.read_bytes()


@contextlib.contextmanager
def opened(file):
    with contextlib.closing(SQLite(file)) as database:
        database.open()
        yield database


@pytest.fixture
def database(file):
    with opened(file) as database:
        with database.write() as db:
            db.execute("CREATE TABLE notes AS SELECT 'old' AS text")
        yield database


def test_another_process_leaves_the_wal_when_it_closes(database, file):
    read_files(file)
    elsewhere(file, "SELECT * FROM notes")
    with database.write() as db:
        db.execute("UPDATE notes SET text = 'new'")
    assert elsewhere(file, "SELECT * FROM notes") == "[('new',)]"


def test_another_process_leaves_the_index_when_it_opens(database, file):
    index = file.with_name("runs.db-shm")
    os.truncate(index, 2 * 32768)  # a reset would shrink it again
    read_files(file)
    elsewhere(file, "SELECT * FROM notes")
    assert index.stat().st_size == 2 * 32768


def test_a_writer_stays_the_only_one(database, file):
    with database.write() as db:
        db.execute("UPDATE notes SET text = 'ours'")
        read_files(file)
        assert elsewhere(file, "UPDATE notes SET text = 'theirs'") == "database is locked"
    assert elsewhere(file, "UPDATE notes SET text = text || '!'", "SELECT * FROM notes") == "[('ours!',)]"


def test_a_commit_that_slips_in_as_a_write_begins_is_kept(database, file, monkeypatch):
    take_over = LockFile.try_take_over

    def slip_in(self, span):
        monkeypatch.undo()
        read_files(file)
        assert elsewhere(file, "UPDATE notes SET text = 'theirs'") == "[]"
        return take_over(self, span)

    monkeypatch.setattr(LockFile, "try_take_over", slip_in)
    with database.write() as db:
        db.execute("UPDATE notes SET text = text || ' and ours'")
    assert elsewhere(file, "SELECT * FROM notes") == "[('theirs and ours',)]"


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_reader_keeps_its_view(database, file, checkpointed):
    if checkpointed:
        database.shrink()
    with database.read() as db:
        db.execute("PRAGMA shrink_memory")
        db.execute("SELECT * FROM runs").fetchall()
        with database.read():  # another reader, which leaves first
            pass
        read_files(file)
        elsewhere(file, "UPDATE notes SET text = 'new'", "PRAGMA wal_checkpoint(TRUNCATE)")
        assert db.execute("SELECT * FROM notes").fetchall() == [("old",)]
    assert elsewhere(file, "PRAGMA wal_checkpoint(TRUNCATE)") == "[(0, 0, 0)]"


def test_a_session_that_closes_leaves_the_locks_of_another(database, file):
    with opened(file) as second:
        second.driver()
    test_a_writer_stays_the_only_one(database, file)


def test_sessions_leave_the_locks_of_a_plain_connection_and_leak_nothing(file):
    before = len(os.listdir("/dev/fd"))
    with opened(file):
        plain = sqlite3.connect(file)
        plain.execute("SELECT * FROM runs").fetchall()
    counts = set()
    for _ in range(4):
        with opened(file):
            pass
        counts.add(len(os.listdir("/dev/fd")))
    elsewhere(file, "SELECT * FROM runs")
    assert (file.with_name("runs.db-wal").exists(), len(counts) <= 2) == (True, True)
    plain.close()
    with opened(file):
        pass
    assert (os.listdir(file.parent), len(os.listdir("/dev/fd")) <= before) == (["runs.db"], True)


def test_a_driver_stays_alive(database, file):
    driver = database.driver()
    read_files(file)
    assert elsewhere(f"{file}-driver-{driver}", "PRAGMA schema_version") == "database is locked"
    with opened(file) as second:
        assert second.is_alive(driver)
        database.close()
        assert not second.is_alive(driver)


FORKING = """
import os, sys
from subflows.store.databases.sqlite import SQLite
database = SQLite(sys.argv[1])
database.open()
driver = database.driver()
with database.write():
    if os.fork() == 0:
        print(driver, flush=True)
        sys.stdin.read()
    os._exit(0)
"""


def test_a_forked_child_keeps_no_lock_of_its_dead_parent(database, file):
    command = [sys.executable, "-c", FORKING, file]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as parent:
        driver = parent.stdout.readline().strip()
        assert (parent.wait(), len(driver), database.is_alive(driver)) == (0, 16, False)
        assert elsewhere(file, "UPDATE notes SET text = 'new'") == "[]"


def test_opening_waits_for_a_process_that_is_closing(database, file, monkeypatch):
    monkeypatch.setattr(sqlite, "BUSY_SECONDS", 0)
    with sqlite_locks.DescriptorLocks(file, 0).closing(), pytest.raises(StoreError, match="locked"), opened(file):
        pass


def test_a_store_that_was_taken_out_of_wal_mode_opens(file):
    with opened(file):
        pass
    assert elsewhere(file, "PRAGMA journal_mode = DELETE") == "[('delete',)]"
    with opened(file):
        assert elsewhere(file, "PRAGMA journal_mode") == "[('wal',)]"


def test_shrinking_gives_the_space_back(database, file):
    with database.write() as db:
        db.execute("INSERT INTO notes VALUES (zeroblob(5000000))")
    with database.write() as db:
        db.execute("DELETE FROM notes")
    assert file.stat().st_size > 5_000_000
    database.shrink()
    assert sum(path.stat().st_size for path in file.parent.iterdir()) < 500_000


async def test_a_system_with_only_sqlites_locks_runs_and_resumes(file, model, monkeypatch):
    async def flow(ctx):
        return (await ctx.agent("held", "x")).unwrap()

    monkeypatch.setattr(sqlite_locks.file_locks, "AVAILABLE", False)
    async with Session(model, store=file) as session, Session(model, store=file) as other:
        id = await session.start(flow)
        await model.called("held")
        assert (await other.inspect(id)).status == "running"
        await other.cancel(id)
        model.release("held")
        assert (await other.wait(await other.resume(id, flow))).result == "re: x"
    assert os.listdir(file.parent) == ["runs.db"]


async def test_a_record_can_be_read_after_its_session_has_ended(file, model):
    async with Session(model, store=file) as session:
        await session.run(three)
        (record,) = await session.runs()
    assert (list(record.jobs), os.listdir(file.parent)) == (["a", "b", "c"], ["runs.db"])


async def three(ctx):
    await ctx.agent("a", "x")
    if ctx.deps:
        ctx.deps()
    await ctx.agent("b", "x")
    await ctx.agent("c", "x")


@pytest.mark.parametrize(
    "harm",
    [
        lambda file: file.unlink(),
        lambda file: file.with_name("runs.db-wal").unlink(),
        lambda file: file.with_name("runs.db-shm").unlink(),
        lambda file: shutil.rmtree(file.parent),
    ],
    ids=["file", "wal", "shm", "folder"],
)
async def test_a_deleted_store_stops_the_run(tmp_path, model, harm):
    file = tmp_path / "store" / "runs.db"
    with pytest.raises(StoreError, match="deleted, moved or replaced"):
        await subflows.run(three, model=model, store=file, deps=lambda: harm(file))
    assert "c" not in model.paths


@pytest.mark.parametrize(("source", "target", "moved"), [("a/runs.db", "a/b.db", "a/b.db"), ("a", "b", "b/runs.db")])
async def test_a_moved_store_stops_the_run_which_resumes_from_there(tmp_path, model, source, target, moved):
    def move():
        (tmp_path / source).rename(tmp_path / target)

    with pytest.raises(StoreError, match="deleted, moved or replaced"):
        await subflows.run(three, model=Stage(), store=tmp_path / "a/runs.db", deps=move)
    async with Session(model, store=tmp_path / moved) as session:
        assert (await session.wait(await session.resume("workflow-1", three))).status == "completed"
    assert model.paths == ["b", "c"]


async def test_a_file_that_replaces_the_store_stops_the_run_and_is_unharmed(file, model):
    backup = file.with_name("backup.db")
    for _ in range(2):
        await subflows.run(three, model=Stage(), store=backup)
    async with Session(model, store=file) as session:
        with pytest.raises(StoreError, match="deleted, moved or replaced"):
            await session.run(three, deps=lambda: backup.replace(file))
        assert elsewhere(file, "SELECT status FROM runs") == "[('completed',), ('completed',)]"
    assert elsewhere(file, "PRAGMA integrity_check") == "[('ok',)]"


def test_a_new_store_can_take_the_name_of_a_deleted_one_that_is_still_open(database, file):
    file.unlink()
    with opened(file) as new:
        with pytest.raises(StoreError, match="deleted"), database.write():
            pass
        database.close()
        with new.write() as db:
            db.execute("CREATE TABLE notes AS SELECT 'new' AS text")
        assert elsewhere(file, "SELECT * FROM notes") == "[('new',)]"


def test_a_thread_that_can_open_no_connection_waits_for_one(database, monkeypatch):
    refused, seen = threading.Event(), []

    def refuse():
        refused.set()
        raise sqlite3.OperationalError("unable to open database file")

    def read():
        with database.read() as db:
            seen.extend(db.execute("SELECT * FROM notes"))

    monkeypatch.setattr(database, "_connect", refuse)
    reader = threading.Thread(target=read)
    with database.write() as db:
        reader.start()
        refused.wait()
        db.execute("UPDATE notes SET text = 'new'")
    reader.join()
    assert seen == [("new",)]


STARVED = """
import contextlib, os, resource, sys
import anyio, subflows
from subflows.testing import FakeModel

held = []

def use_up_descriptors():
    with contextlib.suppress(OSError):
        while True:
            held.append(os.open(os.devnull, os.O_RDONLY))

async def flow(ctx):
    session, other = ctx.deps
    await ctx.agent("first", "x")
    use_up_descriptors()
    with contextlib.suppress(subflows.UsageError):  # a transaction that fails must not cost its connection
        await session.inspect("workflow-9")
    use_up_descriptors()
    results = await ctx.wait([ctx.agent(str(i), "x") for i in range(300)])
    print(sum(result.ok for result in results), (await ctx.step("step", len, "abc")).unwrap())
    print((await other.inspect("workflow-1")).status)

async def main():
    model = FakeModel(lambda request: "z" * 5000)
    async with subflows.Session(model, store=sys.argv[1]) as session:
        async with subflows.Session(model, store=sys.argv[1]) as other:
            await session.run(flow, deps=(session, other))
            print((await other.inspect("workflow-1")).status)

resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
anyio.run(main, backend=sys.argv[2])
"""


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_run_goes_on_and_looks_alive_with_no_descriptor_left(store, backend):
    assert python(STARVED, store, backend).split() == ["300", "3", "running", "completed"]
