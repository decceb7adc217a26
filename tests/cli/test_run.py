import json
import os
import pty
import signal
import subprocess

import pytest

from tests.cli.command import COMMAND, subflows, write

ECHO = "async def main(ctx, input):\n    return [input]"


def test_the_result_goes_to_stdout_and_plain_progress_to_stderr(tmp_path):
    write(tmp_path, "async def go(ctx, x):\n ctx.log('note')\n return (await ctx.agent('a', x, model=FAKE)).output")
    done = subflows(tmp_path, "run", "flow.py:go", "--max-jobs", "1", "hello")
    assert (done.returncode, done.stdout) == (0, "re: hello\n")
    assert done.stderr.splitlines()[:2] == ["note", "completed  a"]
    assert "completed | 1 completed | 5 tokens | $0.0000" in done.stderr
    assert "\x1b" not in done.stderr


@pytest.mark.parametrize(
    ("annotation", "text", "value"),
    [("", '{"a": 1}', "{'a': 1}"), ("", "{oops", "'{oops'"), ("", "NaN", "'NaN'"), (": str", "2024", "'2024'"),
     (": set[int]", "[1]", "{1}")],
)  # fmt: skip
def test_input_is_json_if_it_parses_and_follows_the_annotation(cli, tmp_path, annotation, text, value):
    write(tmp_path, f"async def main(ctx, input{annotation}):\n    return repr(input)")
    assert cli("run flow.py", text).stdout == value + "\n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_read_the_same_however_they_were_saved(cli, tmp_path, encoding):
    (tmp_path / "FLOW.PY").write_text(f"# Un café, s'il vous plaît.\n{ECHO}\n", encoding, newline="\r\n")
    (tmp_path / "in.json").write_text('\n{"café crème":\n 1}\n', encoding, newline="\r\n")
    assert json.loads(cli("run FLOW.PY --input-file in.json --encoding cp1252").stdout) == [{"café crème": 1}]


def test_json_is_the_only_thing_on_stdout(tmp_path):
    write(tmp_path, "async def main(ctx, x):\n print('noise')\n await ctx.agent('a', x, model=FAKE)\n return {1: 2}")
    report = json.loads(subflows(tmp_path, "run", "flow.py", "--json", "--input-file", "-", input="hi").stdout)
    assert (report["status"], report["result"], report["jobs"][0]["path"]) == ("completed", {"1": 2}, "a")


def test_a_workflows_exception_shows_only_the_users_frames(tmp_path):
    write(tmp_path, "async def main(ctx):\n    ctx.agent('a', 'x', model=FAKE)\n    ctx.agent('a', 'y', model=FAKE)")
    done = subflows(tmp_path, "run", "flow.py")
    assert (done.returncode, done.stdout, done.stderr.count('File "')) == (1, "", 1)
    assert 'flow.py", line 7, in main' in done.stderr
    assert "UsageError: duplicate job name" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        (["flwo.py"], "did you mean flow.py?"),
        (["."], "is a folder"),
        (["flow.py:nope"], "it has main, typed, picky"),
        (["flow.py:typed"], "needs an input"),
        (["flow.py:typed", "x"], "does not fit"),
        (["flow.py:picky"], "Give a folder"),
        (["flow.py", "extra"], "takes no input"),
        (["flow.py", "--input-file", "none.txt"], "can't read none.txt"),
        (["flow.py:typed", "--input-file", "bad.json"], "line 1 column"),
        (["flow.py", "--max-concurrency", "0"], "above 0"),
        (["flow.py", "--model", "anthropic/claude-sonnet-4-5"], "ANTHROPIC_API_KEY"),
    ],
)
def test_wrong_use_gives_the_fix_and_no_traceback(cli, tmp_path, monkeypatch, arguments, fix):
    monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)
    (tmp_path / "bad.json").write_text("[1,]")
    write(
        tmp_path,
        """
        async def main(ctx): (await ctx.agent("a", "x")).unwrap()
        async def typed(ctx, count: int): ...
        async def picky(ctx): raise subflows.UsageError("Give a folder.")
        """,
    )
    done = subflows(tmp_path, "run", *arguments) if "--model" in arguments else cli("run", *arguments)
    assert (done.returncode, done.stdout, done.stderr.count(fix)) == (2, "", 1)
    assert any(line.startswith("subflows: ") and fix in line for line in done.stderr.splitlines())
    assert "Traceback" not in done.stderr


def test_a_file_offers_its_tools_and_profiles_and_imports_its_neighbours(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "neighbour.py").write_text("def double(n: int): return 2 * n")
    write(
        tmp_path / "sub",
        """
        from neighbour import double
        model = FakeModel(lambda r: call("double", n=4) if len(r.messages) == 1 else r.messages[-1]["content"])
        TOOLS, PROFILES = [double], [subflows.Profile("p", model=model, tools=["double"])]
        async def main(ctx): return (await ctx.agent("a", "x", profile="p")).output
        """,
    )
    assert subflows(tmp_path, "run", "sub/flow.py").stdout == "8\n"


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_cancels_the_run_and_exits_130(tmp_path, sent):
    write(tmp_path, "async def main(ctx):\n    ctx.log('ready')\n    await ctx.step('s', anyio.sleep_forever)")
    with subprocess.Popen([*COMMAND, "run", "flow.py"], cwd=tmp_path, stderr=subprocess.PIPE, text=True) as child:
        assert child.stderr.readline() == "ready\n"
        child.send_signal(sent)
        rest = child.stderr.read()
    assert (child.returncode, "1 cancelled" in rest, "Traceback" in rest) == (130, True, False)
    assert rest.endswith("Resume with: subflows resume workflow-1 flow.py\n")


def test_a_terminal_gets_a_live_line_and_no_escape_codes_from_a_model(tmp_path):
    source = """
        async def main(ctx):
            await ctx.agent("\\x1b]0;name\\x07", "x", model=FAKE)
            await anyio.to_thread.run_sync(input)
            return "\\x1b[2Jresult"
        """
    write(tmp_path, source)
    ours, theirs = pty.openpty()
    streams = {"stdin": subprocess.PIPE, "stdout": theirs, "stderr": theirs, "env": {**os.environ, "TERM": "xterm"}}
    with subprocess.Popen([*COMMAND, "run", "flow.py"], cwd=tmp_path, **streams) as child:
        screen = b""
        while b"running | 1 completed" not in screen:
            screen += os.read(ours, 4096)
        child.communicate(b"\n")
        while b"result" not in screen:
            screen += os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)
    assert b"\x1b" not in screen.replace(b"\r\x1b[K", b"")
    assert b"\\x1b[2Jresult" in screen
