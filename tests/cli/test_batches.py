import os
import shlex
import signal

import anyio

from subflows import Anthropic, Session
from tests.agents.test_batches import fan_out
from tests.cli.command import COMMAND, on_terminal, subflows, write
from tests.models.batch_server import BatchServer

FLOW = """
async def main(ctx):
    return [each.unwrap() for each in await ctx.wait([ctx.agent(name, name) for name in "abc"])]
"""


def test_ctrl_c_parks_a_run_that_waits_for_a_batch_and_prints_the_command_that_collects_it(tmp_path, monkeypatch):
    write(tmp_path, FLOW)
    with BatchServer("anthropic") as server:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "test")
        server.holds = True
        command = [*COMMAND, "run", "flow.py", "--model", "anthropic/claude-sonnet-4-5", "--batch"]
        with on_terminal(tmp_path, command) as (child, until, _):
            until("Waiting for batch batch_0 of 3 requests")
            until("paused")
            os.kill(child.pid, signal.SIGINT)
            assert "still billed" in until("Resume with: subflows ")
            again = shlex.split(until("\n"))
        assert not server.batches[0].was_cancelled
        server.holds = False
        done = subflows(tmp_path, *again)
    assert (done.returncode, server.sizes) == (0, [3]), done.stderr
    assert "re: c" in done.stdout
    assert "batches" in done.stderr


def test_cancelling_a_parked_run_cancels_its_batch(tmp_path, monkeypatch):
    async def park():
        model = Anthropic("claude-sonnet-4-5", batch=True)
        async with Session(model, store=tmp_path / "runs.db") as session:
            await session.wait(await session.start(fan_out, 3), "paused")

    with BatchServer("anthropic") as server:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "test")
        server.holds = True
        anyio.run(park)
        done = subflows(tmp_path, "cancel", "workflow-1", "--store", "runs.db")
    assert (done.returncode, server.batches[0].was_cancelled) == (0, True), done.stderr


def test_a_model_that_overrides_a_batched_one_is_batched_too(cli, tmp_path, monkeypatch):
    write(tmp_path, FLOW)
    with BatchServer("anthropic") as server:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "test")
        done = cli("run flow.py --model anthropic/claude-sonnet-4-5 --batch --override '*=anthropic/claude-haiku-4-5'")
    assert (done.returncode, server.sizes) == (0, [3]), done.stderr
