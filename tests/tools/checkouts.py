"""A real git repository, and a model that plays a list of tool calls."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest

import subflows
from subflows import Session
from subflows.testing import FakeModel


def git(folder, *arguments):
    who = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    return subprocess.run(["git", *who, *arguments], cwd=folder, check=True, capture_output=True, text=True).stdout


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)


def commit(folder, files):
    write(folder, files)
    git(folder, "init", "-q")
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", "files")
    return folder


def contents(folder):
    """Of every file, those of git too."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def repo(tmp_path):
    return commit(tmp_path / "repo", {"a.txt": "one\ntwo\n", "b.txt": "three\n", ".gitignore": "build/\n"})


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Where worktrees lie. No test may leave one."""
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    yield folder
    assert [name for name in os.listdir(folder) if "worktree" in name] == []


def player(scripts):
    """An agent whose prompt is a key of `scripts` makes those calls in turn, and answers with their results."""

    def reply(request):
        results = [message["content"] for message in request.messages if message["role"] == "tool"]
        calls = scripts[request.prompt]
        if len(results) == len(calls):
            return "|".join(results)
        step = calls[len(results)]
        return step() if callable(step) else step

    return FakeModel(reply)


def session_in(repo, model=None, tools=(), **options):
    tools = [*subflows.file_tools(repo, writable=True), *tools]
    return Session(model or FakeModel(), tools=tools, workspace=repo, **options)


async def calling(ctx, calls):
    return [(await ctx.tool(str(i), *each)).unwrap() for i, each in enumerate(calls)]


async def in_worktree(ctx, calls):
    return await ctx.workflow("work", calling, calls, worktree=True)


async def applying(ctx, diff):
    return await ctx.apply("apply", diff)


def edit(path, old, new):
    return "edit_file", {"path": path, "old": old, "new": new}
