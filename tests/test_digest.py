import os
from pathlib import Path

import pytest

import subflows
from examples import digest
from subflows.core.errors import SetupError
from subflows.core.results import cause_of
from subflows.testing import FakeModel

pytestmark = pytest.mark.anyio

MENU = ["The café sells crème brûlée for 5 €.", "It closes at six."]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content)


async def lines(model=None, folder="."):
    return (await subflows.run(digest.main, folder, model=model or FakeModel())).splitlines()


async def test_the_model_chooses_among_a_files_sentences_and_can_invent_none():
    write({"a/ants.md": b"Ants dig. They\nfarm too!", "bees.TXT": b"Bees fly. Do they sleep?"})
    model = FakeModel(lambda request: '"They farm too!"')
    ants, bees = await lines(model)
    assert ants == "a/ants.md: They farm too!"
    assert bees.startswith("bees.TXT failed: ")


async def test_it_offers_only_the_first_sentences_of_prose():
    page = b"# Title.\r\nSee [the tour](tour.md).\r\n```sh\r\nmake .\r\n```\r\n| a. | b. |\r\n\r\n"
    write({"page.md": page + b"".join(b"Line %d.\r\n" % number for number in range(100_000))})
    assert digest.opening_of(Path("page.md")) == ["See the tour.", *(f"Line {number}." for number in range(5))]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be", "cp1252"])
async def test_it_reads_text_as_windows_saves_it(encoding):
    mark = "\ufeff" if "16" in encoding else ""
    write({"menu.txt": (mark + "\r\n".join(MENU)).encode(encoding)})
    assert digest.opening_of(Path("menu.txt")) == MENU


async def test_a_file_that_it_cannot_use_costs_only_its_own_line():
    write({"blank.md": b"", "good.md": b"It works.", "logo.txt": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"})
    blank, good, logo = await lines()
    assert (blank, good) == ("blank.md failed: ValueError: it has no whole sentence", "good.md: It works.")
    assert logo.startswith("logo.txt failed: ")


async def test_hidden_files_are_not_sent_but_the_folder_itself_may_be_hidden():
    write({".notes/.key.txt": b"Secret.", ".notes/.cache/old.md": b"Old.", ".notes/new.md": b"New."})
    assert await lines(folder=".notes") == [".notes/new.md: New."]


@pytest.mark.parametrize("name", ["missing", "code", "file.md"])
async def test_it_needs_a_folder_with_text_in_it(name):
    write({"code/main.py": b"pass", "file.md": b"Text."})
    with pytest.raises(subflows.UsageError, match=f"{name}.*Name a folder"):
        await lines(folder=name)


async def test_the_embedded_model_picks_a_sentence_of_a_real_file():
    async def main(ctx):
        return await ctx.workflow("launch", digest.key_sentence, Path("launch.txt"))

    write({"launch.txt": b'The "launch" moved to May. Tell Zo\xc3\xab.'})
    result = await subflows.run(main, model="local")
    if not result.ok and isinstance(cause_of(result).__cause__, SetupError) and not os.environ.get("CI"):
        pytest.skip(f"the embedded model is unavailable: {result.error}")
    assert result.unwrap() in ('The "launch" moved to May.', "Tell Zoë.")
