import pytest

import subflows
from tests.store.conftest import file, postgres, store  # noqa: F401 - fixtures


@pytest.fixture(autouse=True)
def commands_leave_logging_alone(monkeypatch):
    monkeypatch.setattr("subflows.cli.display.terminal.prepare", lambda: None)


@pytest.fixture
def session_for(model, file):
    return lambda stored: subflows.Session(model, store=file)
