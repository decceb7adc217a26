"""The example server: two processes on one store, through a deploy and a crash."""

import contextlib
import json
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from tests.server_app import CALL_COST, DOLLARS_A_DAY
from tests.store.conftest import file, postgres, pytest_runtest_makereport, store  # noqa: F401

USERS = [f"user{number}" for number in range(20)]
GREEDY = USERS[0]
ASKED = USERS[1:4]


def until(condition):
    deadline = time.monotonic() + 90
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


class Server:
    def __init__(self, store, folder):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        command = [sys.executable, "-m", "tests.server_app", str(store), str(folder), str(self.port)]
        self.process = subprocess.Popen(command, cwd=Path(__file__).parents[1])
        self.client = httpx.Client(base_url=f"http://127.0.0.1:{self.port}", trust_env=False, timeout=90)

    def is_up(self):
        assert self.process.poll() is None
        with contextlib.suppress(httpx.TransportError):
            return self.client.get("/runs").status_code == 401
        return False

    def ask(self, user, method, path, body=None):
        return self.client.request(method, path, json=body, headers={"X-User": user})

    def follow(self, user, id, seen):
        """Read on from the last numbered event, until the stream or the server ends."""
        headers = {"X-User": user} | ({"Last-Event-ID": str(seen[-1]["number"])} if seen else {})
        with (
            contextlib.suppress(httpx.TransportError),
            self.client.stream("GET", f"/runs/{id}/events", headers=headers) as response,
        ):
            for line in response.iter_lines():
                if line.startswith("data: ") and (event := json.loads(line[6:]))["number"] is not None:
                    seen.append(event)

    def close(self):
        self.process.kill()
        self.process.wait()
        self.client.close()


@pytest.fixture
def start(store, tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(contextlib.closing(Server(store, tmp_path)))


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def test_twenty_users_lose_nothing_to_a_deploy_and_a_crash(start, tmp_path):
    def calls(stage):
        return [call for call in lines(tmp_path / "calls") if call["path"].startswith(f"{stage}-")]

    def everyone_is_at(stage, port=None):
        waiting = Counter(call["user"] for call in calls(stage) if port in (None, call["port"]))
        return all(waiting[user] >= 2 for user in USERS[1:])

    def begin(user, server):
        width = 60 if user == GREEDY else 2
        task = {"user": user, "stages": 3, "width": width, "asks": user in ASKED}
        started = server.ask(user, "POST", "/chat", {"message": json.dumps(task)}).json()
        return json.loads(started["reply"])["id"]

    first, second = start(), start()
    until(lambda: first.is_up() and second.is_up())
    seen = {user: [] for user in USERS}
    with ThreadPoolExecutor(2 * len(USERS)) as threads:
        try:
            homes = [first, second] * 10
            ids = dict(zip(USERS, threads.map(begin, USERS, homes), strict=True))
            readers = [threads.submit(first.follow, user, ids[user], seen[user]) for user in USERS]
            until(lambda: everyone_is_at(0))

            # A deploy. The calls in flight finish within their grace, and the other process takes the runs up.
            first.process.send_signal(signal.SIGTERM)
            for reader in readers:
                reader.result()
            (tmp_path / "open-0").touch()
            first.process.wait()
            third = start()
            until(lambda: {call["user"] for call in calls(1)} >= set(USERS[1:]) and everyone_is_at(1))
            readers = [threads.submit(second.follow, user, ids[user], seen[user]) for user in USERS]
            until(third.is_up)

            # A crash.
            second.process.kill()
            for reader in readers:
                reader.result()
            (tmp_path / "open-1").touch()
            (tmp_path / "open-2").touch()
            for user in ASKED:
                asked = until(lambda user=user: third.ask(user, "GET", "/runs").json()["runs"][0]["questions"])
                refusal = {"name": next(iter(asked)), "value": False, "reason": f"not for {user}"}
                assert third.ask(USERS[-1], "POST", f"/runs/{ids[user]}/answers", refusal).status_code == 400
                assert third.ask(user, "POST", f"/runs/{ids[user]}/answers", refusal).status_code == 204
            for user in USERS:
                until(lambda user=user: third.follow(user, ids[user], seen[user]) or has_ended(seen[user]))
        except BaseException:
            for server in (first, second):
                server.process.kill()
            raise

    def endings():
        found = {each["user"]: each for each in lines(tmp_path / "notifications") if each["question"] is None}
        return len(found) == len(USERS) and found

    told = until(endings)
    paid = Counter((call["user"], call["path"]) for call in lines(tmp_path / "calls"))
    in_flight = {(call["user"], call["path"]) for call in calls(1) if call["port"] == second.port}
    assert {job for job, count in paid.items() if count > 1} <= in_flight
    assert max(paid.values()) == 2
    for user in USERS:
        listing = third.ask(user, "GET", "/runs").json()
        assert [(run["id"], run["status"]) for run in listing["runs"]] == [(ids[user], "completed")]
        # A reply that the budget cuts short costs a little less.
        bill = CALL_COST * sum(count for (payer, _), count in paid.items() if payer == user)
        assert bill * 0.999 <= listing["spent_today"] <= DOLLARS_A_DAY + 1e-6
        assert (told[user]["id"], told[user]["status"]) == (ids[user], "completed")
        numbers = [event["number"] for event in seen[user]]
        assert numbers == sorted(set(numbers))
        stored = []
        third.follow(user, ids[user], stored)
        assert all(event in seen[user] for event in stored)
        assert {event["run_id"] for event in seen[user]} == {ids[user]}
    assert "budget exceeded" in told[GREEDY]["text"]
    for user in USERS[1:]:
        assert f'"{user}:0-0","{user}:0-1","{user}:1-0","{user}:1-1","{user}:2-0","{user}:2-1"' in told[user]["text"]
    for user in ASKED:
        assert f"Their reason: not for {user}" in told[user]["text"]
    assert {each["user"] for each in lines(tmp_path / "notifications") if each["question"]} == set(ASKED)
    assert third.ask(USERS[5], "GET", f"/runs/{ids[USERS[6]]}/events").status_code == 400

    (tmp_path / "open-0").unlink()
    begin(USERS[5], third)
    assert third.ask(USERS[5], "DELETE", "/chat").status_code == 204
    assert [run["status"] for run in third.ask(USERS[5], "GET", "/runs").json()["runs"]] == ["cancelled", "completed"]


def has_ended(events):
    return bool(events) and events[-1]["type"] == "run.ended"
