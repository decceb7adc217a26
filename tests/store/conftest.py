import contextlib
import sqlite3

import pytest

import subflows
from subflows.core.scheduling import tasks
from tests.servers import Postgres, pytest_runtest_makereport  # noqa: F401
from tests.simulation.clocks import PromptMachine


@pytest.fixture(autouse=True)
def no_threads_under_a_fake_clock(request):
    """The clock would run ahead while a real thread works. The date follows the fake clock too."""
    if request.node.get_closest_marker("fake_clock") is None:
        yield
        return
    backend = request.getfixturevalue("anyio_backend_name")
    token = tasks.replacement.set(lambda: PromptMachine(backend).tasks)
    yield
    tasks.replacement.reset(token)


@pytest.fixture(scope="session")
def postgres():
    with contextlib.closing(Postgres()) as server:
        yield server


@pytest.fixture
def file(tmp_path):
    return tmp_path / "runs.db"


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, file):
    return file if request.param == "sqlite" else request.getfixturevalue("postgres").empty()


@pytest.fixture
def sql(request, store):
    """Runs a statement on the store, as another program would."""

    def run(statement):
        if isinstance(store, str):
            return request.getfixturevalue("postgres").sql(statement.format(schema="subflows."))
        with contextlib.closing(sqlite3.connect(store, isolation_level=None)) as db:
            return db.execute(statement.format(schema="")).fetchall()

    return run


@pytest.fixture
async def session(model, store):
    async with subflows.Session(model, store=store) as session:
        yield session


@pytest.fixture
async def other(model, store):
    """A second session on the same store. It shares nothing with the first but the database."""
    async with subflows.Session(model, store=store) as session:
        yield session
