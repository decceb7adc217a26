import io
import logging
import shlex
import subprocess
import sys

import pytest

from subflows.cli import main


@pytest.fixture(autouse=True)
def no_named_store(monkeypatch):
    monkeypatch.delenv("SUBFLOWS_STORE", raising=False)


@pytest.fixture(autouse=True)
def state(tmp_path_factory, monkeypatch):
    """Where agreements are kept, in place of the real user's folder."""
    folder = tmp_path_factory.mktemp("state")
    monkeypatch.setenv("XDG_STATE_HOME", str(folder))
    return folder


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command line in this process, in `tmp_path`, with no terminal."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "stdin", io.StringIO())
    monkeypatch.setattr(logging.getLogger("subflows"), "handlers", [])
    monkeypatch.setattr(logging.getLogger("subflows"), "propagate", True)

    def run(line, *more):
        arguments = [*shlex.split(line.removeprefix("subflows ")), *more]
        try:
            status = main(arguments)
        except SystemExit as exit:
            status = exit.code
        return subprocess.CompletedProcess(arguments, status, *capsys.readouterr())

    return run
