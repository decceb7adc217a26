"""Format 1 becomes format 2 whole, or stays as it was."""

import contextlib
import shutil
import signal
import sqlite3
import subprocess
import sys

import pytest

from subflows import Session, StoreError
from subflows.store.databases import postgres, sqlite
from subflows.store.format import migrations
from tests.store.formats.write import FOLDER, kept

pytestmark = pytest.mark.anyio

TABLES = ("runs", "definitions", "jobs", "events", "races", "answers", "artifacts", "blobs")


@pytest.fixture
def old(store, file, request):
    """The first fixture, in either database."""
    shutil.copy(FOLDER / "1.db", file)
    if store == file:
        return store
    import psycopg

    with psycopg.connect(store) as db, contextlib.closing(sqlite3.connect(file)) as source:
        db.execute("CREATE SCHEMA subflows; SET search_path = subflows")
        db.execute("CREATE TABLE subflows_format AS SELECT 1 AS version")
        db.execute("CREATE TABLE receipts (writer TEXT PRIMARY KEY, last BIGINT NOT NULL, at TIMESTAMPTZ NOT NULL)")
        for statement in migrations.MIGRATIONS[0]:
            db.execute(statement.format(**postgres._WORDS))
        for table in TABLES:
            for row in source.execute(f"SELECT * FROM {table}"):
                marks = ",".join(["%s"] * len(row))
                db.execute(f"INSERT INTO {table} OVERRIDING SYSTEM VALUE VALUES ({marks})", row)
        db.execute("ALTER TABLE runs ALTER number RESTART 3")
    return store


def contents(sql):
    return [sql(f"SELECT * FROM {{schema}}{table} ORDER BY 1, 2") for table in TABLES]


async def check_whole(store, model):
    async with Session(model, store=store, owner="me") as session:
        assert list((await session.inspect("workflow-1")).jobs)[:3] == ["sub", "sub/draft", "more"]
        await session.answer("workflow-1", "second", "two")
        record = await session.wait(await session.resume("workflow-1", kept))
        types = [event.type async for event in session.events("workflow-1") if event.path is None]
    assert (record.result, model.paths) == (["re: tides", "timer", 1, "two"], [])
    assert (types.count("run.started"), types[-1]) == (2, "run.ended")


async def test_it_is_migrated_whole(old, model):
    await check_whole(old, model)


async def test_a_migration_that_is_killed_leaves_the_old_store(old, sql, model):
    before = contents(sql)
    program = f"""
import os, signal
from subflows.store import store
from subflows.store.format import migrations
migrations.MIGRATIONS[1].append(lambda db, is_alive: os.kill(os.getpid(), signal.SIGKILL))
store.Store({str(old)!r}).open()
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL  # noqa: ASYNC221
    assert contents(sql) == before
    await check_whole(old, model)


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
async def test_a_migration_that_fills_the_disk_leaves_the_old_store(old, sql, model, monkeypatch):
    before = contents(sql)
    with monkeypatch.context() as patch:
        pages = sql("PRAGMA page_count")[0][0] + 3
        patch.setattr(sqlite, "_SETTINGS", f"{sqlite._SETTINGS}; PRAGMA max_page_count = {pages}")
        with pytest.raises(StoreError, match="disk is full"):
            await check_whole(old, model)
    assert contents(sql) == before
    await check_whole(old, model)


async def test_a_store_in_which_an_older_version_runs_is_refused(old, sql, model, monkeypatch):
    with monkeypatch.context() as patch:  # it opens the store as the first release did
        for module in (sqlite, postgres):
            patch.setattr(module, "MIGRATIONS", migrations.MIGRATIONS[:1])
        older = postgres.PostgreSQL(old) if isinstance(old, str) else sqlite.SQLite(old)
        older.open()
    with contextlib.closing(older):
        sql(f"UPDATE {{schema}}runs SET driver = '{older.driver()}' WHERE number = 1")
        before = contents(sql)
        with pytest.raises(StoreError, match="an older version of subflows is running workflow-1"):
            await check_whole(old, model)
        assert contents(sql) == before
    await check_whole(old, model)


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
async def test_a_read_only_store_is_read_without_being_changed(old, sql, model, monkeypatch):
    monkeypatch.setattr(sqlite.os, "access", lambda path, mode: False)  # root may write anything
    before = contents(sql)
    async with Session(model, store=old, owner="me") as session:
        assert (await session.inspect("workflow-1")).jobs["more"].output == "re: Go on."
        with pytest.raises(StoreError, match="read-only"):
            await session.run(kept, "x")
    assert contents(sql) == before


@pytest.mark.parametrize("store", ["postgres"], indirect=True)
async def test_a_database_with_a_publication_and_a_second_role_works(old, sql, model):
    sql("CREATE PUBLICATION everything FOR ALL TABLES; CREATE ROLE second LOGIN")
    as_second = f"{old}{'&' if '?' in old else '?'}options=-crole%3Dsecond"
    try:
        with pytest.raises(StoreError, match="refuses this user") as refused:
            await check_whole(as_second, model)
        sql(str(refused.value).partition("run: ")[2].replace("TO role", "TO second").rstrip("."))
        async with Session(model, store=old):
            pass
        await check_whole(as_second, model)
        async with Session(model, store=as_second) as session:
            assert await session.start(kept, "x") == "workflow-3"
        has_key = "EXISTS (SELECT 1 FROM pg_index WHERE indrelid = pg_class.oid AND indisprimary)"
        tables = "relnamespace = 'subflows'::regnamespace AND relkind = 'r'"
        assert sql(f"SELECT relname FROM pg_class WHERE {tables} AND NOT {has_key}") == []
    finally:
        sql("DROP PUBLICATION everything; DROP OWNED BY second; DROP ROLE second")
