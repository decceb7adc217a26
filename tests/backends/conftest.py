import contextlib
import secrets

import anyio
import pytest

from tests.backends.cluster.fleet import Fleet
from tests.servers import Postgres, Temporal, pytest_runtest_makereport  # noqa: F401


@pytest.fixture(scope="session")
def servers():
    with contextlib.closing(Postgres()) as postgres, contextlib.closing(Temporal()) as temporal:
        yield postgres, temporal


@pytest.fixture(scope="module", autouse=True)
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    (folder / "log").touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CLUSTER_TEST_FOLDER", str(folder))
        for name in (
            "SUBFLOWS_STORE",
            "SUBFLOWS_CLUSTER",
            "TEMPORAL_API_KEY",
            "TEMPORAL_NAMESPACE",
            "TEMPORAL_PROFILE",
        ):
            patch.delenv(name, raising=False)
        patch.setenv("TEMPORAL_CONFIG_FILE", str(folder / "temporal.toml"))
        yield folder


@pytest.fixture(scope="module")
def fleet(servers, folder):
    """Two workers that the tests of a file share."""
    postgres, temporal = servers
    with contextlib.closing(Fleet(postgres.url, temporal.url(secrets.token_hex(4)), folder)) as fleet:
        fleet.add(2)
        yield fleet


@pytest.fixture
def key():
    """Keeps one test's runs and calls apart from the others'."""
    return secrets.token_hex(4)


@pytest.fixture
def until():
    async def until(condition):
        with anyio.fail_after(60):
            while not condition():  # noqa: ASYNC110 - another process
                await anyio.sleep(0.02)

    return until
