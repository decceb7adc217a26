import multiprocessing
import signal
from types import SimpleNamespace

import anyio
import pytest

from tests.agents import batch_app
from tests.agents.batch_app import EXPECTED, KILLS, Killer
from tests.models.batch_server import BatchServer


@pytest.mark.parametrize("provider", ["anthropic", "openai"])
def test_no_request_is_submitted_twice_whenever_the_process_is_killed(provider, tmp_path):
    processes = multiprocessing.get_context("forkserver")  # so that the SDKs are imported once
    processes.set_forkserver_preload(["anthropic", "openai", "subflows.session", "subflows.backends.stored"])
    with BatchServer(provider) as server:
        killer = server.hook = Killer(seed=1)
        arguments = (batch_app.start_or_resume, provider, server.url, tmp_path / "runs.db")
        for _ in range(KILLS):
            process = processes.Process(target=anyio.run, args=arguments)
            with server.lock:
                process.start()
                killer.aim(SimpleNamespace(kill=process.kill, wait=process.join))
            assert killer.has_killed.wait(60)
            assert process.exitcode == -signal.SIGKILL
        with processes.Pool(1) as pool:
            result, cost = pool.apply(anyio.run, arguments)
    assert (result, set(server.submitted.values()), cost) == (EXPECTED, {1}, pytest.approx(server.bill))
