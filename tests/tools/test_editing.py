import codecs
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import subflows
from subflows import Limits, UsageError
from subflows.testing import call
from subflows.tools.files.text_files import TextFile
from tests.tools.checkouts import player, write

pytestmark = pytest.mark.anyio


def tools_in(folder):
    return {tool.__name__: tool for tool in subflows.file_tools(folder, writable=True)}


async def results_of(folder, *calls, **options):
    async def main(ctx):
        return (await ctx.agent("job", "go", tools=list(tools_in(folder)))).unwrap().split("|")

    return await subflows.run(main, model=player({"go": calls}), tools=tools_in(folder).values(), **options)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("bom", "encoding"),
    [(b"", "utf-8"), (codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_BE, "utf-16-be"), (b"", "cp1252")],
)
def test_both_writers_keep_line_ends_encoding_and_mode(tmp_path, line_end, bom, encoding):
    def saved(text):
        return bom + text.replace("\n", line_end).encode(encoding)

    text = "Le café était fermé à côté de l'école.\nIl a déjà préparé la fenêtre.\n"
    file, tools = tmp_path / "a.txt", tools_in(tmp_path)
    file.write_bytes(saved(text))
    file.chmod(0o750)
    tools["edit_file"]("a.txt", "école.\nIl", "été.\n\nElle")
    assert file.read_bytes() == saved(text.replace("école.\nIl", "été.\n\nElle"))
    tools["write_file"]("a.txt", text)
    assert (file.read_bytes(), file.stat().st_mode & 0o777) == (saved(text), 0o750)


def test_an_ascii_file_takes_any_character_as_utf_8(tmp_path):
    write(tmp_path, {"a.txt": "plain\n"})
    tools_in(tmp_path)["edit_file"]("a.txt", "plain", "é→")
    assert (tmp_path / "a.txt").read_bytes() == "é→\n".encode()


@pytest.mark.parametrize(("saved", "typed"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_an_edit_finds_accents_however_they_are_composed_and_leaves_the_others_alone(saved, typed):
    file = TextFile.of("a", unicodedata.normalize(saved, "Größe für Äpfel").encode())
    edited = file.edited(unicodedata.normalize(typed, "Größe"), "Preis")
    assert edited == unicodedata.normalize(saved, "Preis für Äpfel").encode()


@settings(derandomize=True, database=None)
@given(*[st.lists(st.sampled_from(["x", "\n", "\r\n"])).map("".join)] * 2)
def test_an_edit_changes_nothing_around_it_whatever_the_line_ends(before, after):
    assert TextFile.of("a", f"{before}old{after}".encode()).edited("old", "new") == f"{before}new{after}".encode()


@pytest.mark.parametrize(
    ("old", "why"), [("a", "occurs 3 times"), ("aa", "occurs 2"), ("b", "not occur"), ("", "empty")]
)
def test_old_must_occur_once(tmp_path, old, why):
    write(tmp_path, {"a.txt": "aaa"})
    with pytest.raises(UsageError, match=why):
        tools_in(tmp_path)["edit_file"]("a.txt", old, "c")
    assert (tmp_path / "a.txt").read_text() == "aaa"


async def test_a_write_is_refused_if_the_file_has_changed_since_it_was_read(tmp_path):
    def after_another_writer():
        write(tmp_path, {"a.txt": "theirs\nours\n"})
        return call("edit_file", path="a.txt", old="ours", new="mine")

    write(tmp_path, {"a.txt": "ours\n"})
    read, overwrite = call("read_file", path="./a.txt"), call("write_file", path="a.txt", content="new")
    _, edited, refused, text, written = await results_of(
        tmp_path, read, after_another_writer, overwrite, read, overwrite
    )
    assert (edited, text, written[:5]) == ("Edited a.txt.", "theirs\nmine\n", "Wrote")
    assert "changed since you read it" in refused


@pytest.mark.parametrize("cap", [None, 5000])
async def test_a_write_is_refused_until_all_of_the_file_has_been_read(tmp_path, cap):
    write(tmp_path, {"a.txt": "x" * 30_000})
    overwrite = call("write_file", path="a.txt", content="new")
    calls = call("read_file", path="a.txt"), overwrite, call("read_file", path="a.txt", offset=20_000), overwrite
    _, first, _, second = await results_of(tmp_path, *calls, limits=Limits(max_tool_output=cap))
    assert ("only part" in first, "only part" in second) == (True, cap is not None)


async def test_an_agent_replaces_no_file_that_it_has_not_seen(tmp_path):
    files = {"notes.md": b"A week of notes.", "shop.sqlite": b"SQLite format 3\0rows"}
    write(tmp_path, files)
    read, overwrite = call("read_file", path="notes.md"), call("write_file", path="notes.md", content="new")
    results = await results_of(tmp_path, overwrite, call("write_file", path="shop.sqlite", content="new"))
    assert ("have not read it" in results[0], "not a text file" in results[1]) == (True, True)
    both = subflows.Reply("", tool_calls=[read, overwrite])
    assert "Wrote" not in str(await results_of(tmp_path, both, None))
    assert {name: (tmp_path / name).read_bytes() for name in files} == files


def test_text_with_a_carriage_return_of_its_own_is_written_as_given(tmp_path):
    for _ in range(2):
        tools_in(tmp_path)["write_file"]("a.csv", 'id,text\r\n1,"two\nlines"\r\n')
        assert (tmp_path / "a.csv").read_bytes() == b'id,text\r\n1,"two\nlines"\r\n'


def test_an_edit_keeps_the_spelling_of_characters_and_line_ends_around_its_change():
    # Python reads the first character from FB FC, and would write it as EE E0.
    data = b"// \xfb\xfc" + "島支店の設定です。必要に応じて次の値を変更してください。\r\nport=1\n".encode("cp932")
    file = TextFile.of("a", data)
    old = file.text.replace("\r", "")
    assert file.edited(old, old.replace("1", "22")) == data.replace(b"=1", b"=22")


async def test_an_agent_may_overwrite_what_it_has_itself_changed(tmp_path):
    write(tmp_path, {"a.txt": "one"})
    calls = [call("read_file", path="a.txt"), call("edit_file", path="a.txt", old="one", new="two")]
    calls += [call("write_file", path="a.txt", content=text) for text in ("three", "four")]
    assert "Error" not in str(await results_of(tmp_path, *calls))


async def test_ignored_files_are_left_out_unless_their_folder_is_named(tmp_path):
    names = ["a.py", "a.log", "keep.log", "build/b.py", "sub/c.py", "sub/c.tmp", "sub/d.log", "e.tmp"]
    write(tmp_path, dict.fromkeys(names, "hit") | {".gitignore": "\ufeff*.log\r\n!keep.log\r\nbuild/\r\n!\r\n"})
    write(tmp_path, {"sub/.gitignore": "*.tmp"})
    tools = tools_in(tmp_path)
    assert tools["list_files"]().split() == ["a.py", "e.tmp", "keep.log", "sub/c.py"]
    assert (tools["list_files"]("sub"), tools["list_files"]("build")) == ("sub/c.py", "build/b.py")
    assert (await tools["search_files"]("hit")).count("hit") == 4


async def test_a_search_gives_its_total(tmp_path):
    write(tmp_path, {"a.log": "ERROR\nfine\n" * 321})
    assert "321 lines match in all" in await tools_in(tmp_path)["search_files"]("ERROR")


def test_a_host_that_had_its_own_edit_file_keeps_it_and_ours_needs_the_approval_of_write_file(tmp_path):
    def edit_file():
        pass

    def registry(*tools):
        return subflows.session.parts_of(subflows.Session(player({}), tools=tools)).registry

    ours = tools_in(tmp_path)
    assert registry(*ours.values(), edit_file).tools["edit_file"].function is edit_file
    assert registry(ours["edit_file"], subflows.tool(ours["write_file"], approval=True)).tools["edit_file"].approval
