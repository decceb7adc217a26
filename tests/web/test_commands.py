import json
import os
import re
import signal
import socket
import subprocess
import sys

import anyio
import httpx
import pytest

import subflows
from subflows.cli import main
from subflows.cli.display.trees import Tree
from subflows.session import parts_of
from subflows.web import guard
from tests.cli.command import COMMAND

ESCAPE = "\x1b]0;title\x07\n"
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and a pseudo-terminal")


@posix
def test_ui_drives_a_resumed_run_and_parks_it_when_it_is_stopped(file, capsys):
    async def park():
        async with subflows.Session("local", store=file, owner="ada") as session:
            await session.wait(await session.start(subflows.Script('await ctx.ask("q", "Well?")')), until="paused")

    anyio.run(park)
    place = ["--store", str(file), "--owner", "ada"]
    with subprocess.Popen([*COMMAND, "ui", *place], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as ui:
        try:
            address = ui.stdout.readline().strip()
            assert re.fullmatch(r"http://127\.0\.0\.1:\d+/[\w-]{32}/", address)
            with httpx.Client(base_url=f"{address}api/runs/workflow-1/", trust_env=False, timeout=60) as client:
                assert client.post("resume").json()["model"] == "local"
                with client.stream("GET", "stream") as stream:
                    runs = (json.loads(line[6:]) for line in stream.iter_lines() if line.startswith("data: "))
                    assert next(run for run in runs if run["status"] == "paused")["live"]
                    ui.send_signal(signal.SIGINT)  # with a stream open
                    _, said = ui.communicate(timeout=60)
        finally:
            ui.kill()
    assert (ui.returncode, len(said.splitlines())) == (0, 1), said
    assert main(["watch", "1", *place]) == 3
    shown = capsys.readouterr()
    assert "workflow-1 paused" in shown.out
    assert "subflows answer workflow-1 q VALUE" in shown.err


@posix
def test_ui_opens_the_browser_with_a_ticket_that_works_once(file, tmp_path):
    subflows.run_sync(subflows.Script("return 1"), model="local", store=file)
    browser = tmp_path / "browser"
    browser.write_text('#!/bin/sh\necho "$@"\n')
    browser.chmod(0o755)
    argv, env = [*COMMAND, "ui", "--open", "--store", file], os.environ | {"BROWSER": str(browser)}
    with subprocess.Popen(argv, env=env, stdout=subprocess.PIPE, text=True) as ui:
        try:
            address, opened = ui.stdout.readline().strip(), ui.stdout.readline().strip()
            with httpx.Client(trust_env=False, follow_redirects=True, timeout=60) as client:
                refused = client.get(opened, headers={"origin": "http://other.example"})
                first, second = client.get(opened), client.get(opened)
        finally:
            ui.kill()
    assert address.split("/")[-2] not in opened
    assert (refused.status_code, first.status_code, first.url, second.status_code) == (403, 200, address, 403)


@pytest.mark.anyio
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says who owns a connection")
async def test_a_ticket_is_not_for_another_user_and_expires(tmp_path, monkeypatch):
    table = tmp_path / "tcp"
    table.write_text(f"titles\n0: 0100007F:1000 0100007F:2000 01 0:0 0:0 0 {os.getuid() + 1} 0 1\n")
    monkeypatch.setattr(guard, "_SOCKET_TABLES", [table])

    async def redeem(ticket, port):
        return await ticket.redeem({"path": f"/{ticket.code}", "client": ("", port), "server": ("", 0x2000)})

    ticket = guard.Ticket()
    assert (await redeem(ticket, 0x1000), await redeem(ticket, 0x1001)) == (False, True)
    monkeypatch.setattr(guard.Ticket, "SECONDS", 0)
    assert not await redeem(guard.Ticket(), 0x1001)


def test_wrong_use_is_explained(file, tmp_path, capsys):
    def refusal(*arguments):
        assert main([*arguments, "--store", str(file)]) == 2
        return capsys.readouterr().err

    assert "there is no store" in refusal("ui")
    subflows.run_sync(subflows.Script("return 1"), store=file)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Pick another" in refusal("ui", "--port", str(taken.getsockname()[1]))
    assert "65535" in refusal("ui", "--port", "70000")
    assert "unknown run" in refusal("watch", "1", "--owner", "someone")
    assert "can't be written" in refusal("show", "1", "--html", str(tmp_path))
    assert "Leave out JOB" in refusal("show", "1", "job", "--html", str(tmp_path / "run.html"))


@pytest.mark.anyio
async def test_a_thousand_jobs_fold_into_any_height_with_failures_and_running_jobs_in_view(model, file):
    async def part(ctx, names):
        await ctx.wait([ctx.agent(name, "x") for name in names])

    async def flow(ctx):
        await ctx.wait([ctx.workflow(f"done-{n}", part, list(map(str, range(97)))) for n in range(10)])
        await ctx.workflow("last", part, [*(f"fail-{n}" for n in range(20)), "held"])

    async with subflows.Session(model, store=file) as session:
        id = await session.start(flow)
        failures = 0
        async for event in session.events(id):
            if (failures := failures + (event.data.get("status") == "failed")) == 20:
                break
        await model.called("last/held")
        tree = Tree(await parts_of(session).backend.store.run(None, id))
        assert all(len(tree.draw(height)) <= height for height in range(1, 40, 3))
        lines = [" ".join(re.sub(r"[\d.]+ s\b|\$[\d.]+", "", line).split()) for line in tree.draw(13)]
    assert lines[0] == "workflow-1 running | flow | 20 failed, 2 running, 980 completed"
    assert lines[3:] == [
        "running last/",
        *(f"failed fail-{n} RuntimeError: the model broke" for n in range(6)),
        "running held",
        "+ 14 failed",
        "+ 10 completed",
    ]


@posix
@pytest.mark.anyio
async def test_watch_redraws_another_process_s_run_on_a_terminal_and_lets_no_escape_code_through(model, file):
    async def flow(ctx):
        await ctx.agent(f"held{ESCAPE}", "x")
        raise ValueError(ESCAPE)

    screen, terminal = os.openpty()
    shown = ""

    async def until(words):
        nonlocal shown
        while words not in shown:
            shown += (await anyio.to_thread.run_sync(os.read, screen, 65536, abandon_on_cancel=True)).decode()

    try:
        async with subflows.Session(model, store=file) as session:
            command = [*COMMAND, "watch", await session.start(flow), "--store", str(file)]
            async with await anyio.open_process(command, stdout=terminal, env={**os.environ, "TERM": "xterm"}) as watch:
                with anyio.fail_after(60):
                    await until("1 running")
                    model.release(f"held{ESCAPE}")
                    await until("error: ValueError")
    finally:
        os.close(screen)
        os.close(terminal)
    assert watch.returncode == 1
    assert r"held\x1b]0;title\x07" in shown
    assert set(re.findall("\x1b.[^a-zA-Z]*.|\x07", shown)) <= {"\x1b[?7l", "\x1b[?7h", "\x1b[K", "\x1b[J", "\x1b[4A"}
