import pytest

import subflows


@pytest.fixture
def store(tmp_path):
    return tmp_path / "runs.db"


@pytest.fixture
async def session(model, store):
    async with subflows.Session(model, store=store) as session:
        yield session


@pytest.fixture
async def other(model, store):
    """A second session on the same store. It shares nothing with the first but the file."""
    async with subflows.Session(model, store=store) as session:
        yield session
