"""Real PostgreSQL and Temporal servers on loopback, from the programs in the folder that SUBFLOWS_TEST_SERVERS names.

Each test process starts its own, so that a test may restart them.
"""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

PASSWORD = "pa55-w0rd"
MISSING = "needs PostgreSQL or Temporal: set SUBFLOWS_TEST_SERVERS to the folder of their programs, as .ci/run does"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """For a conftest to import: one line in the summary for its folder, not one for each test."""
    report = yield
    if report.skipped and MISSING in str(report.longrepr):
        report.longrepr = (str(item.path.parent), 1, MISSING)
    return report


def program(name):
    folder = os.environ.get("SUBFLOWS_TEST_SERVERS")
    if not folder:
        pytest.skip(MISSING)
    return str(Path(folder, name).absolute())


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def until(condition, what, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


class Postgres:
    def __init__(self, flush=False):
        """Only a power cut would show that it doesn't flush."""
        self.flush = flush
        initdb = program("initdb")
        self.folder = Path(tempfile.mkdtemp(prefix="subflows-postgres-"))
        self.user = {"user": "nobody"} if os.geteuid() == 0 else {}  # it refuses to run as root
        if self.user:
            shutil.chown(self.folder, "nobody")
        (self.folder / "password").write_text(PASSWORD)
        options = ["-U", "test", "-E", "UTF8", "--no-locale", "--no-sync", "-A", "md5", "--pwfile", "password"]
        subprocess.run([initdb, "data", *options], cwd=self.folder, check=True, stdout=subprocess.DEVNULL, **self.user)
        self.port = free_port()
        self.url = f"postgresql://test:{PASSWORD}@127.0.0.1:{self.port}/postgres"
        self.start()

    def start(self):
        import psycopg

        def answers():
            assert self.process.poll() is None, (self.folder / "log").read_text()
            with contextlib.suppress(psycopg.OperationalError):
                return self.sql("SELECT 1")

        command = [program("postgres"), "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        command += ["-c", "idle_in_transaction_session_timeout=3s", "-c", f"fsync={self.flush}"]
        with open(self.folder / "log", "a") as log:
            self.process = subprocess.Popen(command, cwd=self.folder, stderr=log, **self.user)
        until(answers, "PostgreSQL")

    def stop(self, crash=False):
        self.process.send_signal(signal.SIGQUIT if crash else signal.SIGINT)
        self.process.wait()

    def sql(self, statement):
        import psycopg

        with psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def empty(self):
        self.sql("DROP SCHEMA IF EXISTS subflows CASCADE")
        return self.url

    def close(self):
        self.stop(crash=True)
        shutil.rmtree(self.folder)


class Temporal:
    def __init__(self):
        self.port = free_port()
        command = [program("temporal"), "server", "start-dev", "--headless", "--ip", "127.0.0.1"]
        command += ["--port", str(self.port), "--namespace", "other", "--log-level", "never"]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        assert any(str(self.port) in line for line in self.process.stdout), "Temporal did not start"

    def url(self, queue):
        return f"temporal://127.0.0.1:{self.port}/{queue}"

    def close(self):
        self.process.kill()
        self.process.communicate()
