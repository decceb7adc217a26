"""Worktrees of checkouts as people really set them up."""

import hashlib
import os
import shutil
import subprocess

import pytest

import subflows
from subflows import command
from subflows.testing import call
from tests.tools.checkouts import (  # noqa: F401
    calling,
    commit,
    edit,
    git,
    in_worktree,
    player,
    repo,
    scratch,
    session_in,
    write,
)

pytestmark = pytest.mark.anyio

LARGE = "".join(f"row {number}\n" for number in range(3000))
PLAIN_TEXT = "decrypted text\n"


@pytest.fixture(autouse=True)
def small_patches(monkeypatch):
    monkeypatch.setattr("subflows.tools.git.MAX_PATCH_BYTES", 10_000)


def sh(folder, line):
    subprocess.run(line, shell=True, cwd=folder, check=True, capture_output=True)


def needs(program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")


def autocrlf(repo):
    sh(repo, "git config core.autocrlf true && rm large && git checkout -q .")


def eol(repo):
    commit(repo, {".gitattributes": "large text eol=crlf\n"})
    sh(repo, "rm large && git checkout -q .")


def encoding(repo):
    commit(repo, {".gitattributes": "large working-tree-encoding=UTF-16\n", "large": LARGE.encode("utf-16")})


def encrypted(repo):
    for way in ("clean", "smudge"):
        git(repo, "config", f"filter.crypt.{way}", "touch .git/filtered; tr a-z n-za-m")
    commit(repo, {".gitattributes": "vault* filter=crypt\n", "vault": PLAIN_TEXT})
    write(repo, {"vault-new": PLAIN_TEXT})


def lfs(repo):
    needs("git-lfs")
    sh(repo, "git lfs install --local && git lfs track '*.bin'")
    commit(repo, {"model.bin": LARGE})


def git_crypt(repo):
    needs("git-crypt")
    sh(repo, "git-crypt init")
    commit(repo, {".gitattributes": "vault filter=git-crypt diff=git-crypt\n", "vault": PLAIN_TEXT})


def sparse(repo):
    commit(repo, {"assets/film": LARGE + "!", "src/kept": "kept"})
    sh(repo, "git sparse-checkout set src")


def cloned(repo, options):
    commit(repo, {"assets/film": LARGE + "!", "assets/.gitignore": "x"})
    sh(repo, f"git config uploadpack.allowFilter true && git clone -q {options} file://$PWD ../clone")
    return repo.parent / "clone"


def partial(repo):
    return cloned(repo, "--filter=blob:none --sparse")


def treeless(repo):
    return cloned(repo, "--filter=tree:0 --sparse")


def shallow(repo):
    return cloned(repo, "--depth 1")


def shared(repo):
    sh(repo, "git clone -q --shared . ../clone")
    return repo.parent / "clone"


def linked(repo):
    git(repo, "worktree", "add", "-q", "--detach", '../odd: "name"')
    return repo.parent / 'odd: "name"'


def separate(repo):
    git(repo, "init", "-q", "--separate-git-dir=own.git")


def submodule(repo):
    library = commit(repo.parent / "library", {"code": LARGE + "?", ".env": PLAIN_TEXT})
    git(repo, "-c", "protocol.file.allow=always", "submodule", "add", "-q", library, "vendor/library")
    commit(repo, {})


def unborn(repo):
    sh(repo, "rm -rf .git large && git init -q")


def sha256(repo):
    sh(repo, "rm -rf .git && git init -q --object-format=sha256")
    commit(repo, {})


def conflicted(repo):
    commit(repo, {"b.txt": "theirs\n"})
    git(repo, "checkout", "-q", "HEAD~")
    commit(repo, {"b.txt": "ours\n"})
    with pytest.raises(subprocess.CalledProcessError):
        git(repo, "merge", "-")


def deleted(repo):
    (repo / "large").unlink()
    (repo / "b.txt").unlink()
    write(repo, {"b.txt/inner": "a folder now"})


def hidden_from_git(repo):
    sh(repo, "git update-index --assume-unchanged b.txt && echo more >>b.txt")
    sh(repo, "echo new >intended && git add -N intended && chmod +x large && ln -s a.txt link")


def secrets(repo):
    commit(repo, {".env": PLAIN_TEXT, "deploy/tls.key": PLAIN_TEXT})
    write(repo, {".env": PLAIN_TEXT * 2, "deploy_key": f"-----BEGIN PRIVATE KEY-----\n{PLAIN_TEXT}"})


def dependencies(repo):
    write(repo, {"env/pyvenv.cfg": "", "env/lib/large": LARGE + "1", "node_modules/a/large": LARGE + "2"})


SETUPS = [autocrlf, eol, encoding, encrypted, lfs, git_crypt, sparse, partial, treeless, shallow, shared, linked]
SETUPS += [separate, submodule, unborn, sha256, conflicted, deleted, hidden_from_git, secrets, dependencies]
NOT_COPIED = (".git", "own.git", ".env", "tls.key", "deploy_key", "env", "node_modules")


def files_in(folder, left_out=NOT_COPIED):
    paths = (path for path in folder.rglob("*") if path.is_file() and set(path.parts).isdisjoint(left_out))
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}


def look(context: subflows.ToolContext) -> dict:
    return files_in(context.workspace, [".git"])


def times_in(*folders):
    return {path: path.lstat().st_mtime_ns for folder in folders for path in folder.rglob("*")}


async def paused_halfway(ctx):
    async def inner(ctx):
        (first,) = await calling(ctx, [("look", None)])
        await ctx.tool("edit", *edit("a.txt", "one", "1"))
        await ctx.ask("go", "Go on?")
        return first, (await ctx.tool("again", "look")).unwrap()

    result = await ctx.workflow("work", inner, worktree=True)
    seen = result.unwrap()
    (await ctx.apply("apply", result.diff)).unwrap()
    return seen


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("setup", SETUPS)
async def test_a_copy_holds_the_files_as_they_stand_also_after_a_resume(repo, tmp_path, setup, anyio_backend):
    checkout = setup(commit(repo, {"large": LARGE})) or repo
    files, times = files_in(checkout), times_in(repo, checkout)
    options = {"tools": [look], "store": tmp_path / "runs.db"}
    async with session_in(checkout, **options) as session:
        record = await session.wait(id := await session.start(paused_halfway), "paused")
    assert (record.error, times_in(repo, checkout)) == (None, times)
    async with session_in(checkout, **options) as session:
        await session.answer(id, "work/go", "yes")
        record = await session.wait(await session.resume(id, paused_halfway))
    assert record.result == (files, files_in(checkout)), record.error
    assert (checkout / "a.txt").read_text() == "1\ntwo\n"
    assert not any(PLAIN_TEXT.strip().encode() in file.read_bytes() for file in tmp_path.glob("runs.db*"))


async def test_a_resume_names_a_filtered_file_that_has_changed(repo, tmp_path):
    encrypted(repo)
    options = {"tools": [look], "store": tmp_path / "runs.db"}
    async with session_in(repo, **options) as session:
        await session.wait(id := await session.start(paused_halfway), "paused")
    write(repo, {"vault": "later"})
    async with session_in(repo, **options) as session:
        await session.answer(id, "work/go", "yes")
        record = await session.wait(await session.resume(id, paused_halfway))
    assert ("'vault' has changed" in record.error, (repo / "a.txt").read_text()) == (True, "one\ntwo\n")


async def test_a_nested_worktree_of_a_converted_checkout_is_resumed(repo, tmp_path):
    async def outer(ctx):
        await ctx.tool("edit", *edit("large", "row 7\n", "seven\n"))
        return await paused_halfway(ctx)

    async def main(ctx):
        result = await ctx.workflow("outer", outer, worktree=True)
        (await ctx.apply("apply", result.diff)).unwrap()
        return result.unwrap()[1]

    autocrlf(commit(repo, {"large": LARGE}))
    options = {"tools": [look], "store": tmp_path / "runs.db"}
    async with session_in(repo, **options) as session:
        await session.wait(id := await session.start(main), "paused")
    async with session_in(repo, **options) as session:
        await session.answer(id, "outer/work/go", "yes")
        assert (await session.wait(await session.resume(id, main))).result == files_in(repo)
    assert b"\r\nseven\r\n" in (repo / "large").read_bytes()


async def test_an_ignored_file_is_in_the_diff_only_if_a_file_tool_wrote_it(repo):
    async def inner(ctx):
        await ctx.agent("write", "write", tools=["write_file"])
        await ctx.tool("build", "build")

    async def outer(ctx):
        return (await ctx.apply("apply", (await ctx.workflow("inner", inner, worktree=True)).diff)).unwrap()

    async def main(ctx):
        return (await ctx.workflow("outer", outer, worktree=True)).diff

    model = player({"write": [call("write_file", path="web/build/money.py", content="A = 1\n")]})
    line = "mkdir build own; touch build/out own/pyvenv.cfg own/x .env made; git init -q scratch; touch scratch/x"
    async with session_in(repo, model, [command("build", ["sh", "-c", line])]) as session:
        for _ in range(2):  # the second time, the agent is served
            diff = await session.run(main, reuse="latest")
            assert [line.split(" b/")[1] for line in diff.splitlines() if line[:4] == "diff"] == [
                "made",
                "web/build/money.py",
            ]
    assert len(model.requests) == 2


@pytest.mark.parametrize("path", ["vendor/library/code", "env/lib/new.pth", "node_modules/a/new", ".hooks/pre-commit"])
async def test_a_write_that_would_sink_the_patch_is_refused_in_the_copy(repo, path):
    submodule(repo)
    dependencies(repo)
    git(repo, "config", "core.hooksPath", ".hooks")
    async with session_in(repo) as session:
        result = await session.run(in_worktree, [("write_file", {"path": path, "content": "x"})])
    assert (path in result.error, result.diff) == (True, "")


async def test_a_secret_file_that_the_tools_allow_is_copied_and_patched(repo):
    commit(repo, {".env.test": "PORT=1\n", ".env": "KEY=1\n"})

    async def main(ctx):
        result = await in_worktree(ctx, [edit(".env.test", "1", "2"), ("look", None)])
        return result.unwrap()[1], (await ctx.apply("apply", result.diff)).unwrap()

    tools = [*subflows.file_tools(repo, writable=True, allow=[".env.test"]), look]
    files, paths = await subflows.run(main, model=player({}), tools=tools, workspace=repo)
    assert (".env" in files, paths, (repo / ".env.test").read_text()) == (False, [".env.test"], "PORT=2\n")


async def test_the_host_runs_no_git_that_lies_in_the_checkout(repo, monkeypatch):
    write(repo, {"bin/git": f"#!/bin/sh\ntouch {repo}/ran\n"})
    (repo / "bin/git").chmod(0o755)
    monkeypatch.setenv("PATH", f"{repo}/bin:bin:{os.environ['PATH']}")
    async with session_in(repo) as session:
        assert (await session.run(in_worktree, [edit("a.txt", "one", "1")])).diff
    assert not (repo / "ran").exists()
