"""The project that wrote the fixture `3-worktree.db`, which is paused inside a worktree. Don't change its files.

The fixture was written by release 3e058e3: python -m tests.store.formats.rename
"""

import os
import subprocess
import tempfile
from pathlib import Path

import anyio

import subflows
from subflows.testing import FakeModel

FIXTURE = Path(__file__).with_name("3-worktree.db")


def checkout_in(folder):
    """Always with the same commit, which has a secret file and a submodule."""
    for name, text in {"a.txt": "one\n", "b.txt": "two\n", ".env": "PORT=1\n"}.items():
        (folder / name).write_text(text)
    who = {"NAME": "test", "EMAIL": "test@example.invalid", "DATE": "2026-01-01T00:00:00Z"}
    env = {f"GIT_{role}_{what}": value for role in ("AUTHOR", "COMMITTER") for what, value in who.items()}
    line = f"git init -q && git add -A && git update-index --add --cacheinfo 160000,{'1' * 40},lib && git commit -qm 1"
    subprocess.run(line, shell=True, cwd=folder, env=env | {"PATH": os.environ["PATH"]}, check=True)


async def change(ctx):
    await ctx.tool("edit", "edit_file", {"path": "a.txt", "old": "one", "new": "1"})
    await ctx.ask("go", "Go on?")
    return [(await ctx.tool(name, "read_file", {"path": name})).output for name in ("a.txt", "b.txt", ".env")]


async def rename(ctx):
    result = await ctx.workflow("work", change, worktree=True)
    return result.unwrap(), (await ctx.apply("apply", result.diff)).unwrap()


def session_in(folder, store):
    return subflows.Session(FakeModel(), tools=subflows.file_tools(folder, True), workspace=folder, store=store)


async def main(folder):
    async with session_in(folder, FIXTURE) as session:
        assert (await session.wait(await session.start(rename), until="paused")).questions


if __name__ == "__main__":
    assert not FIXTURE.exists(), "a released format's fixture is never rewritten"
    with tempfile.TemporaryDirectory() as folder:
        checkout_in(Path(folder))
        Path(folder, "b.txt").write_text("uncommitted\n")
        anyio.run(main, folder)
