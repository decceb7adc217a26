"""`ctx.apply`: whole or not at all, and only where the patch was made. `python -m` runs one that is to be killed."""

import contextlib
import errno
import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

import subflows
from subflows.testing import FakeModel
from tests.tools.checkouts import applying, commit, edit, git, in_worktree, repo, scratch, session_in, write  # noqa: F401

pytestmark = pytest.mark.anyio

WRITES = ("replace", "link", "unlink", "mkdir", "rmdir", "chmod")
BODY = "    load()\n    clean()\n    sort()\n{}    save()\n    log()\n    return\n"
DAILY = "def daily():\n" + BODY.partition("{")[0]


def twins(daily, monthly):
    return f"def daily():\n{BODY.format(daily)}\n\ndef monthly():\n{BODY.format(monthly)}"


def tree_of(folder):
    """Each file's content and mode, and each folder, without git's."""
    paths = (path for path in folder.rglob("*") if ".git" not in path.relative_to(folder).parts)
    return {
        str(path.relative_to(folder)): path.is_dir() or (path.read_bytes(), path.stat().st_mode & 0o111)
        for path in paths
    }


async def side_by_side(ctx, edits):
    results = await ctx.wait([ctx.workflow(str(i), in_worktree, [each]) for i, each in enumerate(edits)])
    return [await ctx.apply(f"apply-{i}", result.output.diff) for i, result in enumerate(results)]


@pytest.fixture(params=["committed", "uncommitted", "untracked", "autocrlf"])
def save(request, repo):
    """Gives a file its base in each of the places where a merge has to find that."""

    def save(text):
        if request.param in ("committed", "autocrlf"):
            commit(repo, {"jobs.py": text})
        elif request.param == "uncommitted":
            commit(repo, {"jobs.py": "other\n"})
        write(repo, {"jobs.py": text.replace("\n", "\r\n") if request.param == "autocrlf" else text})

    return save


async def test_a_conflicting_patch_never_lands_on_similar_lines(repo, save):
    save(twins("    limit = 10\n", "    limit = 10\n"))
    edits = [edit("jobs.py", f"{DAILY}    limit = 10", f"{DAILY}    limit = {limit}") for limit in (20, 30)]
    async with session_in(repo) as session:
        first, second = await session.run(side_by_side, edits)
    assert (first.ok, "jobs.py: the same lines" in second.error) == (True, True)
    assert (repo / "jobs.py").read_text() == twins("    limit = 20\n", "    limit = 10\n")


async def test_similar_lines_elsewhere_do_not_make_a_patch_already_in_place(repo, save):
    save(twins("", "    check()\n"))
    edits = [edit("jobs.py", DAILY, f"{DAILY}    {line}\n") for line in ("trim()", "check()")]
    async with session_in(repo) as session:
        assert [result.ok for result in await session.run(side_by_side, edits)] == [True, False]


async def test_a_patch_follows_its_lines_when_another_has_moved_them(repo, save):
    save(twins("", ""))
    edits = [edit("jobs.py", DAILY, f"{DAILY}    trim()\n"), edit("jobs.py", "def monthly():", "def yearly():")]
    async with session_in(repo) as session:
        assert [result.ok for result in await session.run(side_by_side, edits)] == [True, True]
    assert (repo / "jobs.py").read_text() == twins("    trim()\n", "").replace("monthly", "yearly")


async def test_a_resume_still_knows_the_base_of_an_untracked_file(repo, tmp_path):
    async def main(ctx):
        result = await in_worktree(ctx, [edit("jobs.py", "def monthly():", "def yearly():")])
        await ctx.ask("go", "Go on?")
        return (await ctx.apply("apply", result.diff)).ok

    write(repo, {"jobs.py": twins("", "")})
    async with session_in(repo, store=tmp_path / "runs.db") as session:
        await session.wait(id := await session.start(main), "paused")
    write(repo, {"jobs.py": "import os\n" + twins("", "")})
    async with session_in(repo, store=tmp_path / "runs.db") as session:
        await session.answer(id, "go", "yes")
        assert (await session.wait(await session.resume(id, main))).result is True
    assert (repo / "jobs.py").read_text() == "import os\n" + twins("", "").replace("monthly", "yearly")


PLAIN = "--- a/x\n+++ b/x\n@@ -1,3 +1,3 @@\n a\n-b\n+B\n c\n"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("a\nb\nc\nd\n", "a\nB\nc\nd\n"),
        ("a\nB\nc\n", "a\nB\nc\n"),
        ("0\na\nb\nc\n", None),
        ("a\nx\nc\na\nB\nc\n", None),
    ],
)
async def test_with_no_base_a_patch_needs_its_exact_place(tmp_path, before, after):
    write(tmp_path, {"x": before})
    result = await subflows.run(applying, PLAIN, model=FakeModel(), workspace=tmp_path)
    assert (result.ok, (tmp_path / "x").read_text()) == (after is not None, after or before)


@pytest.mark.parametrize(
    "saved",
    [
        PLAIN.replace("\n", "\r\n"),
        f"\ufeff{PLAIN}",
        f"Here:\n```diff\n{PLAIN}```",
        PLAIN[:-1],
        f"{PLAIN}  \n",
        PLAIN.replace("x\n", "x \r\n"),
        f"{PLAIN}-- \n2.39\n",
    ],
)
async def test_a_patch_as_people_save_it_reads_like_a_clean_one(tmp_path, saved):
    write(tmp_path, {"x": "a\nb\nc\n"})
    (await subflows.run(applying, saved, model=FakeModel(), workspace=tmp_path)).unwrap()
    assert (tmp_path / "x").read_bytes() == b"a\nB\nc\n"


@pytest.mark.parametrize(
    ("damaged", "why"),
    [
        (PLAIN.removesuffix(" c\n"), "fewer lines"),
        (f"{PLAIN}+d\n", "more lines"),
        (f"{PLAIN}\n+d\n", "more lines"),
        (
            f"{PLAIN}diff --git a/y b/y\nindex 1234567..7654321 100644\nBinary files differ\n",
            "Binary files",
        ),
        (f"{PLAIN}diff --git a/y b/y\nindex 1234567..7654321 100644\n", "cut short"),
        (PLAIN.replace("-1,3 +1,3", "..."), "no line numbers"),
    ],
)
async def test_no_part_of_a_damaged_patch_is_applied(tmp_path, damaged, why):
    write(tmp_path, {"x": "a\nb\nc\n", "y": "y"})
    result = await subflows.run(applying, damaged, model=FakeModel(), workspace=tmp_path)
    assert (why in result.error, (tmp_path / "x").read_text()) == (True, "a\nb\nc\n")


@pytest.mark.parametrize("object_format", ["sha1", "sha256"])
async def test_gits_own_patch_applies_with_renames_deltas_and_odd_names(tmp_path, object_format):
    git(tmp_path, "init", "-q", f"--object-format={object_format}", "repo")
    noise, text = random.Random(1).randbytes(200_000), twins("", "")
    repo = commit(tmp_path / "repo", {"a b/old.py": text, "noise": noise, "gone": b"\0", 'é"\t': "1", "empty": ""})
    for name in ("a b/old.py", "gone", "empty"):
        (repo / name).unlink()
    commit(repo, {"new b.py": f"{text}\n", "noise": noise[:900] + b"new" + noise[1000:], 'é"\t': "2", "a b/c d": "1\n"})
    after, diff = tree_of(repo), git(repo, "diff", "--binary", "-M", "HEAD~")
    assert ("delta" in diff, "rename from" in diff) == (True, True)
    git(repo, "checkout", "-q", "HEAD~")
    for _ in range(2):
        (await subflows.run(applying, diff, model=FakeModel(), workspace=repo)).unwrap()
        assert tree_of(repo) == after


# Against `git merge`, with a failure at each write

NAMES = ("a", "b", "c/d", "c/e/f", "g")


def random_lines(dice, count):
    return [f"{dice.choice(['x', 'y', '', dice.random()])}\n" for _ in range(count)]


def change_at_random(dice, repo):
    for name in dice.sample(NAMES, 3):
        file, what = repo / name, dice.choice(["edit"] * 7 + ["delete", "mode", "add", "swap"])
        if what == "add":
            write(repo, {dice.choice(["n", "m/n", "c/n"]): dice.choice(["new\n", "other"])})
        elif what == "delete":
            file.unlink()
        elif what == "mode":
            file.chmod(0o755)
        elif what == "swap" and name == "g":
            file.unlink()
            write(repo, {"g/inner": "inner\n"})
        elif what == "swap" and name == "c/e/f":
            shutil.rmtree(file.parent)
            write(repo, {"c/e": "now a file\n"})
        else:
            lines, at = file.read_text().splitlines(keepends=True), dice.randrange(25)
            lines[at : at + dice.randrange(3)] = random_lines(dice, dice.randrange(1, 3))
            file.write_text("".join(lines))


@contextlib.contextmanager
def striking(folder, number, strike):
    """Calls `strike` in place of one of the writes in a folder. Gives a list that then holds something."""
    counter, struck = itertools.count(), []

    def watched(real):
        def call(*arguments, **options):
            if str(arguments[0]).startswith(f"{folder}/") and next(counter) == number:
                struck.append(real)
                strike()
            return real(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in WRITES:
            patch.setattr(os, name, watched(getattr(os, name)))
        patch.setattr("subflows.tools.files.folders.open", watched(open), raising=False)
        yield struck


def fill_the_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


async def test_two_random_patches_give_the_tree_of_git_merge_or_change_nothing(tmp_path, anyio_backend):
    outcomes = set()
    for seed in range(int(os.environ.get("SUBFLOWS_TEST_SEEDS", 10))):
        dice = random.Random(f"{seed} {anyio_backend[0]}")
        repo = commit(tmp_path / str(seed), {name: "".join(random_lines(dice, 25)) for name in NAMES})
        diffs = []
        for branch in ("ours", "theirs"):
            git(repo, "checkout", "-qb", branch, *(["ours~"] if diffs else []))
            change_at_random(dice, repo)
            commit(repo, {branch: branch})
            diffs.append(git(repo, "diff", "--binary", "--no-renames", "HEAD~"))
        git(repo, "checkout", "-q", "ours")
        ours, merged = tree_of(repo), None
        with contextlib.suppress(subprocess.CalledProcessError):
            git(repo, "merge", "--no-commit", "-Xno-renames", "theirs")
            merged = tree_of(repo)
        git(repo, "reset", "-q", "--hard")
        git(repo, "checkout", "-q", "ours~")
        async with session_in(repo) as session:
            (await session.run(applying, diffs[0])).unwrap()
            assert tree_of(repo) == ours, seed
            for number in itertools.count():
                with striking(repo, number, fill_the_disk) as struck:
                    result = await session.run(applying, diffs[1])
                files = {name: each for name, each in tree_of(repo).items() if each is not True or not struck}
                wanted = merged if result.ok else ours
                assert files == {name: each for name, each in wanted.items() if each is not True or not struck}, seed
                if not struck:
                    break
                if result.ok:  # it could do without that write
                    git(repo, "add", "-A")
                    git(repo, "read-tree", "-u", "--reset", "ours")
                    git(repo, "clean", "-qfd")
                assert tree_of(repo) == ours, (seed, number)
            assert result.ok == (merged is not None), (seed, result.error)
            outcomes.add(result.ok)
    assert outcomes == {True, False}


# A kill


async def start_or_resume(folder):
    async with session_in(folder / "repo", store=folder / "runs.db") as session:
        if await session.runs():
            return (await session.wait(await session.resume("workflow-1", applying))).result
        return await session.run(applying, (folder / "patch").read_text())


def test_after_a_kill_at_any_write_a_resume_gives_the_new_tree(tmp_path):
    repo = commit(tmp_path / "first" / "repo", {"a": twins("", ""), "b": "b\n", "c": "c\n" * 9, "d/e": "e\n"})
    git(repo, "mv", "b", "moved")
    (repo / "b").mkdir()
    git(repo, "mv", "moved", "b/b")
    git(repo, "rm", "-qr", "d")
    commit(repo, {"a": twins("", "    more()\n"), "c": "c\n" * 10, "d": "file\n"})
    (repo.parent / "patch").write_text(git(repo, "diff", "HEAD~"))
    write(repo, {"a": "# mine\n" + twins("", "    more()\n")})
    after = tree_of(repo)
    git(repo, "reset", "-q", "--hard", "HEAD~")
    write(repo, {"a": "# mine\n" + twins("", "")})
    command = [sys.executable, "-m", "tests.tools.test_patches", tmp_path]
    kills = int(subprocess.run(command, cwd=Path(__file__).parents[2], check=True, capture_output=True).stdout)
    assert kills > 20
    for number in range(kills):
        assert anyio.run(start_or_resume, tmp_path / str(number)).output == ["a", "b", "b/b", "c", "d", "d/e"]
        assert tree_of(tmp_path / str(number) / "repo") == after, number


def kill_at_each_write(top):
    """Each in a fork and a copy of its own. The kill lands at one write, or after the last."""
    anyio.run(start_or_resume, Path(shutil.copytree(top / "first", top / "warm")))
    for number in range(1000):
        folder = Path(shutil.copytree(top / "first", top / str(number)))
        if not os.fork():
            with striking(folder / "repo", number, lambda: os.kill(os.getpid(), signal.SIGKILL)):
                subflows.agents.tool_calls.jobs.Apply.settle = lambda job: os._exit(0)
                anyio.run(start_or_resume, folder)
        if not os.wait()[1]:
            break
    return number + 1


if __name__ == "__main__":
    print(kill_at_each_write(Path(sys.argv[1])))
