"""Stores that earlier releases wrote are served whole."""

import json
import shutil

import pytest

from subflows import Session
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
