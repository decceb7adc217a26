import argparse
import json
import os
import re
import signal
import sqlite3
import subprocess
import time

import pytest

from subflows.cli.hints import command
from subflows.store.reading.snapshots import RunSnapshot
from subflows.testing import FakeModel, call
from tests.cli.command import COMMAND, on_terminal, write
from tests.models.servers import Fail, OpenAI, Say

THREE = """
    async def main(ctx, topic):
        results = await ctx.wait([ctx.agent(name, f"{name} on {topic}") for name in "abc"])
        return [result.unwrap() for result in results]
    """
ASKS = """
    async def main(ctx):
        jobs = [ctx.ask("go on?", "Send it?\\x1b[2J", bool), ctx.ask("count", "How many?", int), ctx.ask("note", "Why")]
        return [result.output for result in await ctx.wait(jobs)]
    """
RACE = """
    async def main(ctx, seconds):
        first, _ = await ctx.wait([ctx.ask("q", "Well?"), ctx.sleep("late", seconds)], "first")
        return first.name
    """


@pytest.fixture
def paid(monkeypatch):
    """The requests that were paid for, as `model:job`. The first for job b fails."""
    calls = []

    def by_name(name):
        def reply(request):
            calls.append(f"{name}:{request.name}")
            if request.name == "b" and sum(call.endswith(":b") for call in calls) == 1:
                raise RuntimeError("overloaded")
            return f"re: {request.prompt}\x1b[2J"

        model = FakeModel(reply)
        model.name = name
        return model

    monkeypatch.setattr("subflows.models.client.names.by_name", by_name)
    return calls


def hints(done, verb):
    return re.findall(rf"^{verb} with: (.*)$", done.stderr, re.MULTILINE)


def test_the_printed_command_resumes_a_failed_run_and_pays_only_for_what_failed(cli, tmp_path, paid):
    (tmp_path / "my project").mkdir()
    write(tmp_path, THREE, "it's here.py")
    failed = cli("""run "it's here.py" tides --project 'my project' --owner=-ann --model m""")
    resumed = cli(*hints(failed, "Resume"))
    assert (failed.returncode, resumed.returncode, paid) == (1, 0, ["m:a", "m:b", "m:c", "m:b"])
    assert json.loads(resumed.stdout)[1].startswith("re: b on tides")
    assert "reused     a\n" in resumed.stderr
    assert "completed  b (ran again: failed before)" in resumed.stderr
    assert (tmp_path / "my project/.subflows/.gitignore").read_text() == "/.gitignore\n/runs.db*\n"
    assert "unknown run" in cli("show 1 --project 'my project'").stderr
    assert not (tmp_path / ".subflows").exists()


def test_resume_and_reuse_remember_the_model_and_show_says_what_ran_again(cli, tmp_path, paid, monkeypatch):
    write(tmp_path, THREE)
    cli("run flow.py tides --model m")
    monkeypatch.setenv("SUBFLOWS_MODEL", "other")
    assert cli("resume 1").stderr.endswith("Give its file: subflows resume workflow-1 flow.py\n")
    assert cli("resume 1 flow.py").returncode == 0
    assert "--reuse workflow-1" in cli("resume 1 flow.py").stderr
    report = json.loads(cli("run flow.py tides --reuse 1 --rerun c --json").stdout)
    assert paid[3:] == ["m:b", "m:c"]
    assert [(job["reused"], job["reason"]) for job in report["jobs"]][1:] == [(True, None), (False, "forced by rerun")]
    assert json.loads(cli("show 2 --json").stdout)["jobs"] == report["jobs"]
    assert re.search(r"^b .* reused\nc .* ran again: forced by rerun$", cli("show Workflow-2").stdout, re.MULTILINE)
    assert cli("show 2 a").stdout.endswith("user:\n  | a on tides\n\nassistant:\n  | re: a on tides\\x1b[2J\n")
    assert [message["role"] for message in json.loads(cli("show 2 a --json").stdout)["messages"]] == [
        "user",
        "assistant",
    ]
    assert "Did you mean 'a'" in cli("show 2 aa").stderr


def test_a_script_resumes_from_its_stored_source_with_its_limits_and_never_leaves_the_sandbox(cli, tmp_path, paid):
    (tmp_path / "s.py").write_text("return [(await ctx.agent(name, 'x')).unwrap() for name in 'ac']")
    assert [cli(line).returncode for line in ("run s.py --sandbox --max-jobs 1", "resume 1")] == [1, 1]
    (tmp_path / "s.py").write_text("open('escaped', 'w')")
    assert (cli("resume 1 s.py").returncode, os.path.exists("escaped")) == (1, False)
    (tmp_path / "s.py").write_text("return [(await ctx.agent(name, 'x')).unwrap() for name in 'ac']")
    assert (cli("resume 1 s.py --max-jobs none").returncode, len(paid)) == (0, 2)


def test_without_a_terminal_a_run_is_left_paused_until_the_printed_commands_answer_it(cli, tmp_path, monkeypatch):
    write(tmp_path, ASKS)
    paused = cli("run flow.py --store kept.db --json")
    report = json.loads(paused.stdout)
    assert (paused.returncode, report["status"], report["error"], len(report["questions"])) == (3, "paused", None, 3)
    assert "\x1b" not in paused.stderr
    go, count, note = hints(paused, "Answer")
    refused = cli(count.replace("VALUE", "many"))
    assert (refused.returncode, "still open" in refused.stderr) == (2, True)
    assert json.loads(cli(go.replace("VALUE", "Yes"), "--json").stdout)["open"] == ["count", "note"]
    assert cli(hints(paused, "Resume")[0]).returncode == 3
    assert cli(count.replace("VALUE", "-2")).returncode == 0
    assert hints(cli(note.replace("VALUE", "1.50")), "Resume") == hints(paused, "Resume")
    monkeypatch.setenv("SUBFLOWS_STORE", "kept.db")
    assert json.loads(cli("resume 1 flow.py").stdout) == [True, -2, "1.50"]
    unstored = cli("run flow.py --store none")
    assert (unstored.returncode, "no store to wait in" in unstored.stderr, hints(unstored, "Resume")) == (1, True, [])


def test_timers_alone_are_waited_for_and_a_deadline_that_has_passed_ends_a_pause(cli, tmp_path, monkeypatch):
    write(tmp_path, RACE + "async def nap(ctx): return (await ctx.sleep('nap', 0.05)).status")
    assert cli("run flow.py:nap").stdout == "completed\n"
    assert cli("run flow.py 1000").returncode == 3
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 2000)
    assert cli("resume 2 flow.py").stdout == "late\n"


def test_a_terminal_asks_in_place_asks_again_and_moves_on_when_another_process_answers(cli, tmp_path):
    write(tmp_path, ASKS)
    with on_terminal(tmp_path, [*COMMAND, "run", "flow.py"]) as (child, until, type):
        assert "(yes or no):\r\n  | Send it?\\x1b[2J" in until("> ")
        type("perhaps\n")
        assert "was refused" in until("> ")
        type("n\n")
        assert "How many?" in until("> ")
        type("half an ans")
        until("half an ans")
        assert "already running" in cli("resume 1 flow.py").stderr
        assert hints(cli("answer 1 count 7"), "Resume") == []
        assert "no longer needs an answer" in until("> ")
        type("\x04")
        until("Resume with")
        assert child.wait(60) == 3
    with on_terminal(tmp_path, [*COMMAND, "resume", "1", "flow.py"]) as (child, until, type):
        assert "Why" in until("> ")
        type("café\n")
        assert json.loads(child.communicate(timeout=60)[0]) == [False, 7, "café"]


def test_on_a_terminal_a_timer_can_win_and_ctrl_c_leaves_the_question_open(cli, tmp_path):
    write(tmp_path, RACE)
    with on_terminal(tmp_path, [*COMMAND, "run", "flow.py", "0.2"]) as (child, _, _):
        assert child.communicate(timeout=60)[0] == "late\n"
    with on_terminal(tmp_path, [*COMMAND, "run", "flow.py", "1000"]) as (child, until, _):
        until("> ")
        child.send_signal(signal.SIGINT)
        until("Resume with: subflows resume workflow-2 flow.py")
        assert child.wait(60) == 130
    assert hints(cli("show 2"), "Answer") == ["subflows answer workflow-2 q VALUE"]


def test_runs_are_listed_cancelled_and_pruned_but_a_live_or_paused_one_is_kept(cli, tmp_path, monkeypatch):
    write(
        tmp_path, ASKS + "async def ok(ctx): ...\n    async def hang(ctx): ctx.log('up'); await anyio.sleep_forever()"
    )
    cli("run flow.py")
    for _ in range(21):
        cli("run flow.py:ok")
    monkeypatch.setattr(RunSnapshot, "view_of", None)  # a listing reads no jobs
    listed = cli("runs")
    assert (len(listed.stdout.splitlines()), "older ones" in listed.stderr) == (21, True)
    assert re.match(r"workflow-22 +completed .* 0/0 .* flow.py:ok$", listed.stdout.splitlines()[1])
    assert [run["job_counts"] for run in json.loads(cli("runs --status Paused --json").stdout)] == [{"all": 3}]
    with subprocess.Popen([*COMMAND, "run", "flow.py:hang"], stderr=subprocess.PIPE, text=True) as child:
        assert child.stderr.readline() == "up\n"
        pruned = [cli(line).stdout for line in ("prune", "prune --older-than 0 --owner x", "prune --older-than 0")]
        assert cli("cancel 23").stdout == "workflow-23 cancelled\n"
        assert "Resume with" in child.stderr.read()
    assert [text.partition(":")[0] for text in pruned] == ["Deleted nothing", "Deleted nothing", "Deleted 21 runs"]
    assert json.loads(cli("prune --older-than 0 --status paused --json").stdout) == {"deleted": ["workflow-1"]}
    assert [run["id"] for run in json.loads(cli("runs --limit none --json").stdout)] == ["workflow-23"]


def test_a_printed_command_gives_a_shell_the_same_words_and_no_password():
    words = ["-x", "a b", "$(date) 'c'", "line\nbreak\x1b'\\é"]
    line = command(argparse.Namespace(store="postgresql://ann:secret@db/runs"), "answer", words)
    echoed = subprocess.run(["bash", "-c", f"printf '%s\\0' {line}"], capture_output=True, text=True).stdout
    assert echoed.split("\0") == ["subflows", "answer", "--store", "URL", "--", *words, ""]
    assert line.isprintable()


def test_only_a_run_makes_a_store(cli, tmp_path):
    write(tmp_path, "async def main(ctx): ...")
    for line in ("runs", "prune", "check flow.py --trusted", "run flow.py --store None"):
        assert cli(line).returncode == 0
    for line in ("show 1", "resume 1", "answer 1 q x", "cancel 1", "run flow.py --reuse 1"):
        done = cli(line)
        assert (done.returncode, "there is no store at" in done.stderr) == (2, True)
    for line in ("prune --older-than 7", "prune --status running", "runs --limit 0", "run flow.py --rerun a"):
        assert cli(line).returncode == 2
    assert os.listdir(tmp_path) == ["flow.py"]


def test_a_store_that_fails_is_one_sentence(cli, tmp_path, monkeypatch):
    write(tmp_path, "async def main(ctx): (await ctx.step('s', int)).unwrap()")
    for line in ("runs", "run flow.py"):
        done = cli(line, "--store", "flow.py")
        assert (done.returncode, done.stderr.count("\n"), "not a subflows store" in done.stderr) == (1, 1, True)

    def broken(db, batches):
        raise sqlite3.OperationalError("disk I/O error")

    monkeypatch.setattr("subflows.store.store.write_batches", broken)
    done = cli("run flow.py")
    assert (done.returncode, "Traceback" in done.stderr, len(hints(done, "Resume"))) == (1, False, 1)
    assert "subflows: the store .subflows/runs.db failed" in done.stderr


def test_a_run_on_a_server_of_its_own_is_never_resumed_against_another(cli, tmp_path):
    (tmp_path / "one.py").write_text("async def main(ctx):\n    return (await ctx.agent('a', 'x')).unwrap()")
    with OpenAI(Fail(400, "Not now."), Say("Done.")) as server:
        failed = cli("run one.py --model gpt-4o --base-url", server.url)
        assert (failed.returncode, f"--base-url {server.url}" in failed.stderr) == (1, True)
        for line in ("resume 1 one.py", "run one.py --reuse 1"):
            refused = cli(line)
            assert (refused.returncode, "address is not stored" in refused.stderr) == (2, True)
        assert cli("resume 1 one.py --base-url", server.url).stdout == "Done.\n"


def test_a_run_that_returned_with_failed_jobs_prints_the_command_that_retries_only_those(cli, tmp_path, paid):
    write(tmp_path, THREE.replace("result.unwrap()", "result.status"))
    done = cli("run flow.py 'high tides' --model m --max-jobs 5")
    assert (done.returncode, "1 job failed:\n  1 x RuntimeError: overloaded" in done.stderr) == (0, True)
    checked = cli("check flow.py 'high tides' --trusted --reuse workflow-1")
    assert re.search(r"input: about 4 tokens, \$0.0000 .* 2 jobs would be reused", checked.stdout)
    (line,) = hints(done, "Retry only those")
    again = cli(line)
    assert (paid[3:], "job failed" in again.stderr, "resume workflow-1" in line) == (["m:b"], False, True)


def test_send_leaves_a_message_that_an_agent_of_a_parked_run_reads_on_resume(cli, tmp_path, monkeypatch):
    def reply(request):
        said = [each["content"] for each in request.messages if each["role"] == "user"]
        return said[-1] if len(said) > 1 else call("ask_user", question="Well?")

    monkeypatch.setattr("subflows.models.client.names.by_name", lambda name: FakeModel(reply))
    source = """
    TOOLS, PROFILES = [subflows.ask_user], [subflows.Profile("asker", tools=["ask_user"])]

    async def main(ctx):
        return (await ctx.agent("a", "Write.", profile="asker")).unwrap()
    """
    write(tmp_path, source)
    assert cli("run flow.py --model m").returncode == 3
    assert "nobody" in cli("send 1 nobody Hello").stderr
    sent = cli("send 1 'a*' 'Keep it short.'")
    assert (sent.returncode, sent.stdout) == (0, "a\n")
    assert json.loads(cli("send 1 a 'And plain.' --json").stdout)["reached"] == ["a"]
    cli("answer 1 a/ask-1 Fine")
    assert "And plain." in cli("resume 1 flow.py").stdout
