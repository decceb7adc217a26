"""What only a server does: restart, drop connections, and ask for a password."""

import contextlib
import itertools
import traceback
from pathlib import Path

import anyio
import anyio.to_thread
import pytest

import subflows
from subflows import Session, StoreError, UsageError
from subflows.store.database import repeated
from tests.servers import PASSWORD

pytestmark = pytest.mark.anyio

psycopg = pytest.importorskip("psycopg")
PostgreSQL = pytest.importorskip("subflows.store.databases.postgres").PostgreSQL


@pytest.fixture
def store(postgres):
    return postgres.empty()


async def held(ctx):
    return [(await ctx.agent(name, name)).unwrap() for name in ("held", "after")]


async def test_sessions_that_start_together_migrate_once(store, model):
    async def one():
        await subflows.run(lambda ctx: ctx.agent("a", "x"), model=model, store=store)

    async with anyio.create_task_group() as group:
        for _ in range(6):
            group.start_soon(one)
    async with Session(model, store=store) as session:
        assert [record.status for record in await session.runs()] == ["completed"] * 6


async def test_a_paid_result_outwaits_a_crash_of_the_server_and_its_run_stays_live(session, other, model, postgres):
    id, idle = await session.start(held), await session.start(lambda ctx: ctx.agent("held-idle", "x"))
    await model.called("held", "held-idle")
    postgres.stop(crash=True)
    model.release("held")
    await anyio.to_thread.run_sync(postgres.start)
    with pytest.raises(UsageError, match="already running"):
        await other.resume(idle, held)
    assert (await other.wait(id)).result == ["re: held", "re: after"]
    assert model.paths == ["held", "held-idle", "after"]


async def test_a_store_that_stays_away_stops_the_run_which_can_be_resumed(session, model, postgres, monkeypatch):
    id = await session.start(held)
    await model.called("held")
    with monkeypatch.context() as patch:
        patch.setattr("subflows.store.databases.postgres.OUTAGE_SECONDS", 0.1)
        postgres.stop()
        model.release("held")
        error = (await session.wait(id)).error
        postgres.start()
    assert "can't be reached" in error
    assert (await session.wait(await session.resume(id, held))).status == "completed"


@pytest.mark.parametrize("arrives", [True, False])
async def test_a_commit_whose_connection_breaks_takes_effect_once(session, other, model, monkeypatch, arrives):
    execute, turns, writing = psycopg.Connection.execute, itertools.cycle([True, False]), set()

    def breaking(connection, sql, *args, **options):
        if sql.startswith("BEGIN"):
            (writing.add if "receipts" in sql else writing.discard)(connection)
        if sql == "COMMIT" and connection in writing and next(turns):
            if arrives:
                execute(connection, sql)
            raise psycopg.OperationalError("the connection is lost")
        return execute(connection, sql, *args, **options)

    async def flow(ctx):
        await ctx.agent("a", "x")
        return (await ctx.ask("q", "?")).unwrap()

    monkeypatch.setattr(psycopg.Connection, "execute", breaking)
    id = await session.start(flow)
    await other.wait(id, until="paused")
    await other.answer(id, "q", "yes")
    assert (await session.wait(id)).result == "yes"
    assert ([record.result for record in await other.runs()], model.paths) == (["yes"], ["a"])
    kept = [event async for event in session.events(id) if event.type != "text"]
    assert [event async for event in other.events(id)] == kept


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda url: url.replace(PASSWORD, f"{PASSWORD}x"), "password authentication failed"),
        (lambda url: f"{url}_typo", "does not exist"),
        (lambda url: url.replace(PASSWORD, f"x@{PASSWORD}"), "%40"),
        (lambda url: url.replace(PASSWORD, f"1/{PASSWORD}"), "%2F"),
        (lambda url: url.replace(PASSWORD, f"%{PASSWORD}"), "%25"),
        (lambda url: f"{url}?nonsense=1", "can't be read"),
        (lambda url: f"{url}?options=-cdefault_transaction_read_only%3Don", "read-only"),
        (Path, "lost a slash"),
    ],
)
async def test_a_bad_url_is_explained_without_its_password(store, model, spoil, message):
    with pytest.raises((StoreError, UsageError), match=message) as raised:
        await subflows.run(held, model=model, store=spoil(store))
    assert PASSWORD not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("UPDATE subflows.subflows_format SET version = 999", "newer version"),
        ("DROP TABLE subflows.subflows_format", "other tables"),
    ],
)
async def test_a_newer_or_foreign_schema_is_refused(session, store, postgres, model, statement, message):
    postgres.sql(statement)
    with pytest.raises(StoreError, match=message):
        await subflows.run(held, model=model, store=store)


def impatient(url):
    return f"{url}?options=-c%20lock_timeout%3D300%20-c%20idle_in_transaction_session_timeout%3D250"


@contextlib.contextmanager
def frozen(url, *statements):
    """A client that stopped halfway through sending a statement. The server's own time-outs never end that."""
    with contextlib.closing(psycopg.connect(url)) as connection:
        for statement in statements:
            connection.execute(statement)
        connection.pgconn.enter_pipeline_mode()
        connection.pgconn.send_query_params(b"SELECT 1", [])
        connection.pgconn.flush()
        yield


RECEIPT = "INSERT INTO subflows.receipts VALUES ('frozen', 1, now())"
LOCK = "SELECT 1 FROM subflows.runs FOR UPDATE"


@pytest.mark.parametrize("locks_first", [True, False])
async def test_a_writer_that_froze_within_a_statement_loses_its_locks(store, model, postgres, locks_first):
    await subflows.run(lambda ctx: ctx.agent("a", "x"), model=model, store=store)

    @repeated
    def write(database):
        with database.write(1 if locks_first else None) as db:
            db.execute("UPDATE runs SET signals = signals + 1")

    with contextlib.closing(PostgreSQL(impatient(store))) as database, frozen(store, RECEIPT, LOCK):
        database.open()
        write(database)
    assert postgres.sql("SELECT signals FROM subflows.runs") == [(1,)]


async def test_another_programs_transaction_is_left_alone(store, model):
    await subflows.run(lambda ctx: ctx.agent("a", "x"), model=model, store=store)
    with contextlib.closing(PostgreSQL(impatient(store))) as database, frozen(store, LOCK):
        database.open()
        with pytest.raises(StoreError, match="locked by another program"), database.write(1):
            pass
