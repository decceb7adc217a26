import os
from pathlib import Path

import pytest

import subflows
from examples import digest
from subflows.core.errors import SetupError
from subflows.testing import FakeModel

pytestmark = pytest.mark.anyio

MENU = "The café sells crème brûlée for 5 €.\nIt closes at six."


def note(summary, topic="Topic"):
    return {"topic": topic, "summary": summary}


@pytest.fixture
def fake():
    return FakeModel(lambda request: note(f"Summary of {request.name}.", f"Topic of {request.name}"))


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


async def run(folder, model):
    return await subflows.run(digest.main, str(folder), model=model)


def prompts(fake):
    return {request.name: request.prompt for request in fake.requests}


async def test_summarises_each_file_and_then_their_topics(tmp_path, fake):
    write(tmp_path, {"overview": b"Bees.", "a/deep.md": b"Ants."})
    assert (await run(tmp_path, fake)).splitlines() == [
        f"# Digest of {tmp_path}",
        "",
        "Summary of overview.",
        "",
        "- a/deep.md: Summary of read/a/deep.md.",
        "- overview: Summary of read/overview.",
    ]
    asked = prompts(fake)
    assert (asked["read/a/deep.md"], asked["read/overview"]) == ("Ants.", "Bees.")
    assert "Topic of read/a/deep.md, Topic of read/overview" in asked["overview"]


async def test_leaves_out_code_blocks_and_tables_unless_there_is_nothing_else(tmp_path, fake):
    page = b"Intro.\r\n```sh\r\nmake\r\n```\r\n| a | b |\r\nMore.\r\n```\r\n" + b"cut = 1\r\n" * 500
    write(tmp_path, {"page.md": page, "table.md": b"| a | b |"})
    await run(tmp_path, fake)
    assert prompts(fake)["read/page.md"].split() == ["Intro.", "More."]
    assert prompts(fake)["read/table.md"] == "| a | b |"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be", "cp1252"])
async def test_reads_text_as_windows_saves_it(tmp_path, fake, encoding):
    mark = "\ufeff" if "16" in encoding else ""
    write(tmp_path, {"menu.txt": (mark + MENU.replace("\n", "\r\n")).encode(encoding)})
    await run(tmp_path, fake)
    assert prompts(fake)["read/menu.txt"] == MENU


async def test_says_what_it_skipped_or_cut(tmp_path, fake):
    files = {"blank.md": b" \r\n", "huge.log": "€".encode() * 1_000_000, "logo.png": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"}
    write(tmp_path, files)
    assert (await run(tmp_path, fake)).splitlines()[4:] == [
        "- blank.md (skipped: empty)",
        "- huge.log (first 1000 characters): Summary of read/huge.log.",
        "- logo.png (skipped: binary)",
    ]
    assert prompts(fake)["read/huge.log"] == "€" * 1000


async def test_an_unreadable_file_is_skipped(tmp_path, fake, monkeypatch):
    write(tmp_path, {"locked.md": b"Secret.", "open.md": b"Public."})
    real_open = Path.open

    def guarded(path, *args, **options):  # File modes don't stop root, whom CI often runs as.
        if path.name == "locked.md":
            raise PermissionError(13, "Permission denied")
        return real_open(path, *args, **options)

    monkeypatch.setattr(Path, "open", guarded)
    assert "- locked.md (skipped: Permission denied)" in await run(tmp_path, fake)


async def test_hidden_files_are_not_sent_but_the_folder_itself_may_be_hidden(tmp_path, fake):
    write(tmp_path / ".notes", {".env": b"KEY=1", ".git/config": b"[core]", "a/.cache/b": b"Old.", "a/c.md": b"New."})
    await run(tmp_path / ".notes", fake)
    assert prompts(fake).keys() == {"read/a/c.md", "overview"}


async def test_stops_at_its_file_limit_and_says_so(tmp_path, fake):
    write(tmp_path, {f"{i:02}.md": b"Text." for i in range(digest.MAX_FILES + 3)})
    assert "3 more files" in await run(tmp_path, fake)
    assert len(fake.requests) == digest.MAX_FILES + 1


@pytest.mark.parametrize("name", ["missing", "empty", "file.md"])
async def test_needs_a_folder_with_text_in_it(tmp_path, fake, name):
    write(tmp_path, {"empty/blank.md": b"", "file.md": b"Text."})
    with pytest.raises(subflows.UsageError, match=f"{name}.*Name a folder"):
        await run(tmp_path / name, fake)
    assert not fake.requests


async def test_a_failed_agent_costs_only_its_own_line(tmp_path):
    def reply(request):
        if request.name != "read/good.md":
            raise RuntimeError("overloaded")
        return note("It works. And then it was cut o")

    write(tmp_path, {"bad.md": b"Bad.", "good.md": b"Good."})
    _, _, overview, _, bad, good = (await run(tmp_path, FakeModel(reply))).splitlines()
    assert overview.startswith("No overview")
    assert bad.startswith("- bad.md: failed")
    assert "overloaded" in bad
    assert good == "- good.md: It works."


async def test_fails_when_every_agent_does(tmp_path):
    def reply(request):
        raise RuntimeError("overloaded")

    write(tmp_path, {"a.md": b"Text."})
    with pytest.raises(subflows.JobError, match="overloaded"):
        await run(tmp_path, FakeModel(reply))


async def test_the_embedded_model_digests_a_real_file(tmp_path):
    write(tmp_path, {"launch.txt": b"The launch moved to May."})
    try:
        text = await run(tmp_path, "local")
    except subflows.JobError as error:
        if isinstance(error.__cause__, SetupError) and not os.environ.get("CI"):
            pytest.skip(f"the embedded model is unavailable: {error.__cause__}")
        raise
    _, _, overview, _, line = text.splitlines()
    assert "launch" in overview
    assert "May" in line
