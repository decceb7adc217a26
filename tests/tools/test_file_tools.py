import os
import re

import anyio
import pytest

import subflows
from subflows.testing import FakeModel, call
from subflows.tools import file_tools as module
from subflows.tools.files import views

pytestmark = pytest.mark.anyio


@pytest.fixture
def root(tmp_path):
    (tmp_path / "secret.txt").write_text("classified")
    root = tmp_path / "project"
    for name, text in {"a.txt": "one\ntwo\n", "src/b.py": "two = 2\n", ".hidden/c.txt": "two", ".env": "two"}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.fixture
def use(root):
    """Calls a tool as an agent does, and gives what the model reads."""

    async def use(tool, **arguments):
        def reply(request):
            return call(tool, **arguments) if len(request.messages) == 1 else request.messages[-1]["content"]

        async def workflow(ctx):
            return (await ctx.agent("a", "x", tools=[tool])).unwrap()

        return await subflows.run(workflow, model=FakeModel(reply), tools=subflows.file_tools(root, writable=True))

    return use


async def test_an_agent_lists_reads_searches_and_writes(use):
    assert await use("list_files") == "a.txt\nsrc/b.py"
    assert await use("list_files", glob="**/*.py") == "src/b.py"
    assert await use("list_files", path=".hidden") == ".hidden/c.txt"
    assert await use("read_file", path="a.txt", line=2) == "two\n"
    assert await use("search_files", pattern="(?i)^TWO") == "a.txt:2: two\nsrc/b.py:1: two = 2"
    await use("write_file", path="new/é.txt", content="é\n")
    assert await use("read_file", path="new/é.txt") == "é\n"


def test_writing_is_offered_only_when_asked_for(root):
    assert [tool.__name__ for tool in subflows.file_tools(root)] == ["list_files", "read_file", "search_files"]
    with pytest.raises(subflows.UsageError, match="not a folder"):
        subflows.file_tools(root / "a.txt")


async def test_no_path_or_link_leads_out(use, root):
    (root / "link.txt").symlink_to("../secret.txt")
    (root / "up").symlink_to("..")
    (root / "dangling").symlink_to("../made.txt")
    (root / "loop").symlink_to("loop")
    for path in [
        "../secret.txt",
        str(root.parent / "secret.txt"),
        "link.txt",
        "up/secret.txt",
        "loop/../up/secret.txt",
    ]:
        assert "outside the folder" in await use("read_file", path=path)
        assert "outside the folder" in await use("write_file", path=path, content="x")
    assert "outside the folder" in await use("write_file", path="dangling", content="x")
    assert "outside the folder" in await use("list_files", path="up")
    assert "outside the folder" in await use("search_files", pattern=".", path="up")
    assert await use("list_files") == "a.txt\nsrc/b.py"
    assert await use("search_files", pattern="classified") == "No matches."
    os.link(root.parent / "secret.txt", root / "hard.txt")
    await use("write_file", path="hard.txt", content="x")
    assert sorted(os.listdir(root.parent)) == ["project", "secret.txt"]
    assert (root.parent / "secret.txt").read_text() == "classified"


async def test_what_is_not_a_text_file_is_refused_without_blocking(use, root):
    os.mkfifo(root / "pipe")
    (root / "image.png").write_bytes(b"\x89PNG\0two")
    for path, why in [("pipe", "not a regular file"), ("src", "is a folder"), ("image.png", "not a text file"),
                      (".env", "secrets"), ("nope", "there is no"), ("a\0", "can't use")]:  # fmt: skip
        assert why in await use("read_file", path=path)
    assert "not a regular file" in await use("write_file", path="pipe", content="x")
    assert "not a regular file" in await use("search_files", pattern="x", path="pipe")
    assert await use("search_files", pattern="two") == "a.txt:2: two\nsrc/b.py:1: two = 2"


async def test_nothing_that_is_later_trusted_can_be_written(use, root, monkeypatch):
    await use("list_files")  # everything is imported before the prefix moves
    monkeypatch.setattr("sys.prefix", str(root / ".venv"))
    assert "can't be written" in await use("write_file", path=".venv/lib/x.pth", content="x")
    (root / ".subflows").mkdir()
    (root / ".subflows/workflows").symlink_to("../flows")
    (root / "alias").symlink_to(".subflows")
    for path in [".subflows/agents/x.md", ".SubFlows/x", "src/../.subflows/x", "src/.subflows/workflows/x.py",
                 "alias/x", "flows/x.py", ".git/hooks/pre-commit"]:  # fmt: skip
        assert "can't be written" in await use("write_file", path=path, content="x"), path


async def test_pages_add_up_to_the_whole(use, root, monkeypatch):
    for name, size in [("PAGE_CHARACTERS", 50), ("PAGE_FILES", 1), ("PAGE_MATCHES", 1)]:
        monkeypatch.setattr(module if name == "PAGE_CHARACTERS" else views, name, size)

    async def pages(tool, **arguments):
        text = await use(tool, **arguments)
        more = re.search(r"\n\[.*offset=(\d+).*\]$", text)
        return [text[: more.start()], *await pages(tool, **arguments | {"offset": int(more[1])})] if more else [text]

    assert await pages("list_files") == ["a.txt", "src/b.py"]
    assert await pages("search_files", pattern="two") == [
        "a.txt:2: two",
        "src/b.py:1: two = 2\n[2 lines match in all.]",
    ]
    whole = "a short line\n" * 9 + "x" * 120
    (root / "long.txt").write_text(whole)
    read = await pages("read_file", path="long.txt")
    assert ("".join(read), max(map(len, read))) == (whole, 50)


async def test_a_pattern_that_backtracks_is_stopped_while_the_host_goes_on(use, root, monkeypatch):
    monkeypatch.setattr(views, "SEARCH_SECONDS", 0.5)
    (root / "a.txt").write_text("a" * 60 + "!")
    order = []

    async def note(tool, **arguments):
        order.append(await use(tool, **arguments))

    async with anyio.create_task_group() as group:
        group.start_soon(lambda: note("search_files", pattern="(a+)+$"))
        group.start_soon(note, "list_files")
    assert order[0] == "a.txt\nsrc/b.py"
    assert "stopped after 0.5 s" in order[1]
    assert "not a regular expression" in await use("search_files", pattern="(")
