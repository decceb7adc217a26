"""Crashes, and files that are not as they should be."""

import contextlib
import json
import os
import random
import secrets
import signal
import sqlite3
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import subflows
from subflows import Session, StoreError, UsageError
from subflows.store.databases import sqlite
from subflows.store.format import job_rows
from subflows.store.store import Store
from subflows.testing import FakeModel
from tests.stage import Stage

pytestmark = pytest.mark.anyio
on_a_file = pytest.mark.parametrize("store", ["sqlite"], indirect=True)

VICTIM = """
import itertools, json, os, signal, sys
import anyio, subflows
from subflows.testing import FakeModel

store, log, backend, fatal = sys.argv[1], os.open(sys.argv[2], os.O_WRONLY | os.O_APPEND | os.O_CREAT), *sys.argv[3:]
seen = set(json.loads(os.environ["SEEN"]))

def say(what, path):
    os.write(log, f"{what} {path}\\n".encode())

def die_at(what, count=[0]):
    count[0] += fatal.startswith(what)
    if fatal == f"{what} {count[0]}":
        os.kill(os.getpid(), signal.SIGKILL)

async def answer(request, calls=itertools.count(1)):
    say("called", request.path)
    die_at("call")
    if fatal != "never" and next(calls) > 6:  # or, with slow commits, 30 victims could use up the 200 jobs
        await anyio.sleep_forever()
    return {"n": len(request.prompt) + sum(map(ord, request.path))}

async def chain(ctx, total):
    for i in range(5):
        result = await ctx.agent(str(i), "x" * (total % 97), dict[str, int])
        say("seen", result.path)
        if result.path not in seen:
            die_at("result")
        total += result.unwrap()["n"]
    return total

async def flow(ctx):
    return [result.unwrap() for result in await ctx.wait([ctx.workflow(f"c{i}", chain, i) for i in range(40)])]

async def main():
    async with subflows.Session(FakeModel(answer), store=store, limits=subflows.Limits(max_concurrency=2)) as session:
        runs = await session.runs()
        assert [run.status for run in runs] in ([], ["interrupted"])
        id = await (session.resume(runs[0].id, flow) if runs else session.start(flow))
        print(json.dumps((await session.wait(id)).result))

anyio.run(main, backend=backend)
"""


def intact(store):
    with contextlib.closing(sqlite3.connect(store)) as db:
        return db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_kills_never_repeat_a_job_whose_result_was_seen(tmp_path, store):
    def victim(store, log, backend, fatal):
        command = [sys.executable, "-c", VICTIM, store, log, backend, fatal]
        return subprocess.run(
            command, capture_output=True, text=True, env=os.environ | {"SEEN": json.dumps(list(seen))}
        )

    log, seen, points = tmp_path / "log", set(), random.Random(4)
    undisturbed = victim(tmp_path / "other.db", tmp_path / "other.log", "asyncio", "never")
    kills = 30 if isinstance(store, Path) else 3
    for kill in range(kills + 1):
        fatal = "never" if kill == kills else f"{points.choice(['call', 'result'])} {points.randint(1, 3)}"
        log.unlink(missing_ok=True)
        done = victim(store, log, ["asyncio", "trio"][kill % 2], fatal)
        assert (done.returncode, done.stderr) == (0 if kill == kills else -signal.SIGKILL, "")
        lines = [line.split() for line in log.read_text().splitlines()]
        assert seen.isdisjoint(path for what, path in lines if what == "called")
        seen.update(path for what, path in lines if what == "seen")
    assert (len(seen), done.stdout) == (200, undisturbed.stdout)
    assert isinstance(store, str) or intact(store)
    assert len(json.loads(done.stdout)) == 40
    assert list(tmp_path.glob("*-driver-*")) == []


async def one(ctx):
    return (await ctx.agent("a", "x")).unwrap()


def run_sql(store, statement):
    with contextlib.closing(sqlite3.connect(store)) as db:
        db.executescript(statement)


def damage(store):
    data = store.read_bytes()
    store.write_bytes(data[:100] + b"\xff" * (len(data) - 100))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda store: store.write_text("my notes\n"), "not a subflows store"),
        (lambda store: store.write_text("\n"), "not a subflows store"),
        (lambda store: (store.unlink(), run_sql(store, "CREATE TABLE theirs (x)")), "not a subflows store"),
        (lambda store: run_sql(store, "PRAGMA user_version = 999"), "newer version.*Upgrade"),
        (damage, "damaged"),
        (lambda store: os.truncate(store, 6000), "damaged"),
    ],
)
@on_a_file
async def test_a_file_that_cannot_be_used_is_named_and_left_as_it_is(store, model, spoil, message):
    await subflows.run(one, model=Stage(), store=store)
    spoil(store)
    before = store.read_bytes()
    with pytest.raises(StoreError, match=f"runs.db.*{message}"):
        await subflows.run(one, model=model, store=store)
    assert (store.read_bytes(), model.paths) == (before, [])


async def test_a_folder_a_missing_parent_and_an_empty_file(tmp_path, model):
    with pytest.raises(StoreError, match="is a folder"):
        await subflows.run(one, model=model, store=tmp_path)
    (tmp_path / "empty?#.db").touch()
    for store in ("empty?#.db", "new/deep/runs.db"):
        assert await subflows.run(one, model=model, store=tmp_path / store) == "re: x"


def with_pragma(monkeypatch, pragma):
    connect = sqlite.SQLite._connect

    def connect_with(self):
        db = connect(self)
        db.execute(pragma)
        return db

    monkeypatch.setattr(sqlite.SQLite, "_connect", connect_with)


@on_a_file
async def test_a_read_only_store_is_refused_before_any_call(store, model, monkeypatch):
    await subflows.run(one, model=Stage(), store=store)
    with_pragma(monkeypatch, "PRAGMA query_only = ON")  # file modes don't bind root
    async with Session(model, store=store) as session:
        with pytest.raises(StoreError, match="read-only"):
            await session.run(one)
        assert ((await session.inspect("workflow-1")).result, model.paths) == ("re: x", [])


@on_a_file
async def test_a_full_disk_stops_the_run_and_keeps_what_was_committed(store, monkeypatch):
    async def flow(ctx):
        for i in range(20):
            (await ctx.agent(str(i), "x")).unwrap()
            seen.add(str(i))

    seen, first, second = set(), *(FakeModel(lambda request: secrets.token_hex(40_000)) for _ in range(2))
    with monkeypatch.context() as patch:
        with_pragma(patch, "PRAGMA max_page_count = 150")
        with pytest.raises(StoreError, match="disk is full"):
            await subflows.run(flow, model=first, store=store)
    assert 0 < len(seen) == len(first.requests) - 1 < 19
    async with Session(second, store=store) as session:
        assert (await session.inspect("workflow-1")).status == "interrupted"
        assert (await session.wait(await session.resume("workflow-1", flow))).status == "completed"
    assert (len(first.requests) + len(second.requests), intact(store)) == (21, True)


@on_a_file
async def test_a_locked_store_fails_the_run_which_the_same_session_can_resume(store, model, monkeypatch):
    async def flow(ctx):
        await ctx.agent("a", "x")
        if ctx.deps:
            ctx.deps.execute("BEGIN IMMEDIATE")
        await ctx.agent("b", "x")

    async with Session(model, store=store):
        pass
    monkeypatch.setattr(sqlite, "BUSY_SECONDS", 0.2)
    async with Session(model, store=store) as session:
        with contextlib.closing(sqlite3.connect(store)) as db:
            with pytest.raises(StoreError, match="locked"):
                await session.run(flow, deps=db)
            with pytest.raises(StoreError, match="locked"):
                await session.run(one)
        assert (await session.wait(await session.resume("workflow-1", flow))).status == "completed"
    assert model.paths == ["a", "b", "b"]


@on_a_file
async def test_a_run_that_lost_its_store_is_not_live_while_it_is_being_handed_back(store, model, monkeypatch):
    """The resume reads a row that still names this driver. The row is handed back before the resume judges it."""
    row_is_read, handed_back = threading.Event(), threading.Event()
    signals, is_alive = Store.signals, sqlite.SQLite.is_alive

    def hand_back_late(self):
        if not row_is_read.is_set():
            return []
        found = signals(self)
        handed_back.set()
        return found

    def judge_late(self, driver):
        row_is_read.set()
        assert handed_back.wait(60)
        return is_alive(self, driver)

    async def flow(ctx):
        if ctx.deps:
            ctx.deps.execute("BEGIN IMMEDIATE")
        await ctx.agent("a", "x")

    async with Session(model, store=store):
        pass
    monkeypatch.setattr(sqlite, "BUSY_SECONDS", 0.2)
    monkeypatch.setattr(Store, "signals", hand_back_late)
    async with Session(model, store=store) as session:
        with contextlib.closing(sqlite3.connect(store)) as db, pytest.raises(StoreError, match="locked"):
            await session.run(flow, deps=db)
        monkeypatch.setattr(sqlite.SQLite, "is_alive", judge_late)
        assert (await session.wait(await session.resume("workflow-1", flow))).status == "completed"
    assert handed_back.is_set()


async def test_a_driver_that_was_replaced_writes_nothing_more(session, other, model, sql):
    async def flow(ctx):
        await ctx.agent("held", ctx.deps)

    id = await session.start(flow, deps="old")
    await model.called("held")
    sql("UPDATE {schema}runs SET driver = NULL")
    await other.resume(id, flow, deps="new")
    model.release("held")
    await session.wait(id)  # which gives the newer attempt, if the old one has stopped by now
    assert "taken over" in session.workflows[id].error
    await other.wait(id)
    assert (await session.inspect(id)).agents[0].output == "re: new"


async def test_a_value_that_cannot_be_stored_fails_its_job_alone(session, monkeypatch):
    monkeypatch.setattr(job_rows, "MAX_VALUE", 2000)

    async def flow(ctx):
        return await ctx.wait([ctx.step("big", lambda: "z" * 3000), ctx.agent("small", "x")])

    big, small = await session.run(flow)
    assert (big.status, "can't be stored: it is over 2,000" in big.error, small.ok) == ("failed", True, True)
    with pytest.raises(UsageError, match="input can't be stored"):
        await session.run(lambda ctx, input: None, object())
