"""Stores that earlier releases wrote are served whole."""

import contextlib
import json
import shutil
import sqlite3

import pytest

from subflows import Session
from subflows.core.fingerprints import digest
from subflows.core.waiting.races import race_among
from subflows.store.format import codec
from subflows.store.store import Store
from subflows.workflows.origins import Origin
from tests.models.servers import Anthropic, OpenAI, Say
from tests.store.formats import audit, rename
from tests.store.formats.write import FOLDER, kept

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("fixture", sorted(FOLDER.glob("[0-9].db")), ids=lambda path: path.name)
async def test_a_store_of_every_released_format_opens_whole(fixture, file, model):
    shutil.copy(fixture, file)
    async with Session(model, store=file, owner="me") as session:
        script, paused = await session.runs()
        assert (script.result, paused.status, list(paused.questions)) == ("re: hi", "paused", ["second"])
        assert await session.artifact(paused.id, "draft.txt") == b"re: tides"
        assert [event.type async for event in session.events(paused.id)][-1] == "run.paused"
        await session.answer(paused.id, "second", "two")
        record = await session.wait(await session.resume(paused.id, kept))
    assert (record.result, model.paths) == (["re: tides", "timer", 1, "two"], [])


@pytest.mark.parametrize("fixture", sorted(FOLDER.glob("[0-9].db")), ids=lambda path: path.name)
def test_every_format_has_the_same_counts_and_race_once_it_is_open(fixture, file):
    shutil.copy(fixture, file)
    with contextlib.closing(Store(file)) as store:
        store.open()
        overview = store.run("me", "workflow-1").summary.overview
    assert (overview.agents, overview.running, overview.waits, overview.reused) == ({"completed": 2}, 0, 1, 0)
    with contextlib.closing(sqlite3.connect(file)) as db:
        assert db.execute("SELECT race FROM races").fetchall() == [(race_among(["step", "timer"]) + ".1",)]


STORED_DETAILS = [
    ("agent", '"settings":["s",null,"low"],"private_model":"","said":"Hm.","effects":true,"runner":true'),
    ("agent", '"said":null,"retrying":true,"cuts":["a: b"],"letters":[3],"mail":[true,true],"footprint":"{}"'),
    ("agent", '"batch":{"intent":["t","m",2,1,null,0],"request":[1,true,9],"reserved":[4,1],"tries":1,"budgets":[]}'),
    ("workflow", '"charged":[4,0.5],"tree":[null,"","t","p","d","","","b"]'),
    ("tool", '"text":true,"failure":[null,"Traceback"],"footprint":"{}"'),
    ("ask", '"question":"Why?","schema":false,"amount":0.0,"refused":["1","no"],"formats":true,"untrusted":true'),
    ("ask", '"question":"Why?","schema":null'),
    ("sleep", '"deadline":7.0'),
]  # fmt: skip


@pytest.mark.parametrize(("kind", "details"), STORED_DETAILS)
def test_each_stored_detail_is_read_and_written_back_as_it_was(kind, details):
    data = f'{{"name":"a","times":[1.0,2.0,3.0],"output":"x",{details}}}'
    row = codec.job_from(json.loads(data), "a", f"{kind}:", 1, 0, kind, "completed")
    assert codec.dumps(codec.job_fields(row, str)) == data


def test_each_race_of_a_loop_in_format_1_keeps_its_winner(file):
    shutil.copy(FOLDER / "1.db", file)
    loop = [(["more", "step", "timer"], "step"), (["more", "timer"], "timer")]
    with contextlib.closing(sqlite3.connect(file)) as db, db:
        db.execute("DELETE FROM races")
        for paths, winner in loop:
            db.execute("INSERT INTO races VALUES (1, ?, ?)", (digest("\0".join(paths)) + ".1", json.dumps(winner)))
    with contextlib.closing(Store(file)) as store:
        store.open()
    with contextlib.closing(sqlite3.connect(file)) as db:
        races = dict(db.execute("SELECT race, winner FROM races"))
    assert races == {f"{race_among(paths)}.1": json.dumps(winner) for paths, winner in loop}


async def test_a_saved_workflow_and_a_private_server_of_format_1_are_still_known(file, model):
    shutil.copy(FOLDER / "1.db", file)
    with contextlib.closing(sqlite3.connect(file)) as db, db:
        changes = "'$.workflow.saved', 'notes', '$.own_server', json('true'), '$.model', 'llama'"
        db.execute(f"UPDATE definitions SET data = json_set(data, {changes}) WHERE run = 1")
    with contextlib.closing(Store(file)) as store:
        store.open()
        assert Origin.of(audit.audit, "notes", None).latest_in(store, "me").id == "workflow-1"
        assert Origin.of(kept, None, None).latest_in(store, "me") is None
        assert store.find_job("me", "workflow-1", "more").details.private_model == "llama"


async def test_agents_of_format_1_whose_tools_are_now_described_in_full_run_again(file, tmp_path, monkeypatch):
    shutil.copy(audit.FIXTURE, file)
    count = json.dumps({"part": "bolt", "left": 8})
    with Anthropic(Say("Enough bolts.")) as claude, OpenAI(Say(count)) as gpt:
        for name, value in audit.environment(claude, gpt).items():
            monkeypatch.setenv(name, value)
        async with audit.session_in(tmp_path, file) as session:
            stored = await session.inspect("workflow-1")
            outputs = [job.output for job in stored.agents.values()]
            assert outputs == ["Bolts run low.", '{"part":"bolt","left":7}', "Low.", None]
            assert list(stored.questions) == ["buy/approve-1"]
            record = await session.wait(await session.resume("workflow-1", audit.audit))
    assert (record.status, record.result[1], record.agents["count"].reason) == ("completed", 8, "tools changed")


async def test_a_worktree_of_format_3_is_rebuilt(file, tmp_path):
    shutil.copy(rename.FIXTURE, file)
    (checkout := tmp_path / "checkout").mkdir()
    rename.checkout_in(checkout)
    async with rename.session_in(checkout, file) as session:
        await session.answer("workflow-1", "work/go", "yes")
        record = await session.wait(await session.resume("workflow-1", rename.rename))
    assert record.result == (["1\n", "uncommitted\n", None], ["a.txt"])
