import json

import pytest

from subflows.scripts import walls
from tests.cli.command import subflows

TRUSTED = """
import pathlib, subflows
pathlib.Path("imported").touch()
async def main(ctx):
    await ctx.step("s", lambda: pathlib.Path("stepped").touch())
    return (await ctx.agent("a", "x")).unwrap()
"""


def test_a_good_script_gets_its_job_count_and_the_walls(tmp_path):
    (tmp_path / "s.txt").write_text("return [(await ctx.agent(x, x, {'type': 'integer'})).output + 1 for x in input]")
    done = subflows(tmp_path, "check", "s.txt", '["a", "b"]')
    assert (done.returncode, done.stderr) == (0, "")
    assert "dry run: completed; jobs: 2" in done.stdout
    assert all(wall in done.stdout for wall, _, _ in walls())


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("x = 1\ndef (", "refused, line 2"),
        ("for i in 1, 2: ctx.agent('a', 'x')", "duplicate job name 'a'"),
        ("async def sub(ctx): return 1 / 0\nawait ctx.workflow('sub', sub)\nreturn 1", "ZeroDivisionError"),
        ("for i in range(4): ctx.agent(str(i), 'x')", "(max 3)"),
    ],
)
def test_problems_are_reported_and_exit_1(cli, tmp_path, source, problem):
    (tmp_path / "s.py").write_text(source)
    done = cli("check s.py --max-script-jobs 3 --max-script-memory 300MB")
    assert (done.returncode, problem in done.stdout) == (1, True), done.stdout + done.stderr


def test_a_file_is_run_as_trusted_code_only_when_a_flag_says_so(tmp_path):
    (tmp_path / "flow.py").write_text(TRUSTED)
    assert "add --trusted" in subflows(tmp_path, "check", "flow.py").stderr
    sandboxed = subflows(tmp_path, "run", "--sandbox", "flow.py")
    assert (sandboxed.returncode, "line 2" in sandboxed.stderr, "Traceback" in sandboxed.stderr) == (1, True, False)
    assert not (tmp_path / "imported").exists()
    report = json.loads(subflows(tmp_path, "check", "flow.py", "--trusted", "--json").stdout)
    assert (report["ok"], report["sandboxed"], report["dry_run"]["jobs"]) == (True, False, 2)
    assert ((tmp_path / "imported").exists(), (tmp_path / "stepped").exists()) == (True, False)
