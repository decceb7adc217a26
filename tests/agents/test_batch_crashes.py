import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.agents.batch_app import EXPECTED, KILLS, Killer
from tests.models.batch_server import BatchServer


@pytest.mark.parametrize("provider", ["anthropic", "openai"])
def test_no_request_is_submitted_twice_whenever_the_process_is_killed(provider, tmp_path, monkeypatch):
    command = [sys.executable, "-m", "tests.agents.batch_app", tmp_path / "runs.db"]
    monkeypatch.chdir(Path(__file__).parents[2])
    with BatchServer(provider) as server:
        monkeypatch.setenv("BATCH_PROVIDER", provider)
        monkeypatch.setenv("BATCH_URL", server.url)
        killer = server.hook = Killer(seed=1)
        for _ in range(KILLS):
            with subprocess.Popen(command) as process:
                killer.aim(process)
            assert process.returncode == -signal.SIGKILL
            assert killer.has_killed.wait(60)
        result, cost = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, timeout=120).stdout)
    assert (result, set(server.submitted.values()), cost) == (EXPECTED, {1}, pytest.approx(server.bill))
