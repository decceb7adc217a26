"""A listing or a search finds what is there, or says what it skipped."""

import os
import re
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import subflows
from subflows.testing import FakeModel, call
from subflows.tools.files.folders import Folder
from subflows.tools.files.literals import Literals
from subflows.tools.files.walks import Walk

pytestmark = pytest.mark.anyio

SOURCES = ["src/api.ts", "src/ui/menu.tsx", "src/ui/test/deep/a.py", "src/test/b.py"]
SHOWN = ["top.py", "app/[id]/page.js", "app/[id].js", *SOURCES]
LEFT_OUT = [".github/workflows/ci.yml", ".eslintrc", "dist/out.js", "node_modules/x/i.js", "debug.log", ".env"]


def fill(root, contents):
    for name, content in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())


async def by_code(root, tool, encoding=None, **arguments):
    async def workflow(ctx):
        result = await ctx.tool("call", tool, arguments)
        return result.output if result.ok else f"failed: {result.error}"

    return await subflows.run(workflow, model=FakeModel(), tools=subflows.file_tools(root, True), encoding=encoding)


def asker(tool, **arguments):
    """An agent that answers with what the tool gave it."""

    async def workflow(ctx):
        return (await ctx.agent("a", "x", tools=[tool])).unwrap()

    def reply(request):
        return call(tool, **arguments) if len(request.messages) == 1 else request.messages[-1]["content"]

    return workflow, FakeModel(reply)


async def by_agent(root, tool, **arguments):
    workflow, model = asker(tool, **arguments)
    return await subflows.run(workflow, model=model, tools=subflows.file_tools(root))


@pytest.mark.parametrize(
    ("glob", "expected"),
    [
        (None, SHOWN),
        ("**", SHOWN),
        ("*.py", ["top.py", *SOURCES[2:]]),
        ("./*.py", ["top.py"]),
        ("{root}/*.py", ["top.py"]),
        ("*.{ts,tsx}", SOURCES[:2]),
        ("{src/*.ts,*.tsx}", SOURCES[:2]),
        ("!*.{js,py}", SOURCES[:2]),
        ("./src/**", SOURCES),
        ("src/", SOURCES),
        ("src/**.py", SOURCES[2:]),
        ("src/**/test/**/*.py", SOURCES[2:]),
        ("app/[id]/*", ["app/[id]/page.js"]),
        ("app/[id]/*.[jt]s", ["app/[id]/page.js"]),
        ("[id].js", ["app/[id].js"]),
        (".github/**", [".github/workflows/ci.yml"]),
        (".e*", [".eslintrc"]),
        ("dist/*.js", ["dist/out.js"]),
        ("node_modules/x/*", ["node_modules/x/i.js"]),
        ("debug.log", ["debug.log"]),
        ("*.{log,yml}", []),
        (".git/**", []),
    ],
)
def test_a_glob_finds_its_files(tmp_path, glob, expected):
    fill(tmp_path, dict.fromkeys([*SHOWN, *LEFT_OUT, ".git/config"], "") | {".gitignore": "dist/\n*.log\n"})
    walk = Walk(Folder.at(tmp_path), ".", glob and glob.replace("{root}", str(tmp_path)))
    assert sorted(walk) == sorted(expected)


@pytest.mark.parametrize("glob", ["../*", "{1..99999999}", "{a,b}" * 30, "*a" * 20, "**/a/" * 9, "{" * 999 + "}" * 999])
def test_a_glob_that_leaves_the_folder_or_would_take_long_is_refused(tmp_path, glob):
    with pytest.raises(subflows.UsageError, match="glob"):
        subflows.file_tools(tmp_path)[0](glob=glob)


async def test_a_search_takes_a_glob_from_the_top_or_from_its_path(tmp_path):
    fill(tmp_path, dict.fromkeys(SOURCES, "old\n"))
    for glob in ("ui/*.{ts,tsx}", "src/ui/*"):
        assert await by_code(tmp_path, "search_files", pattern="old", path="src", glob=glob) == [
            "src/ui/menu.tsx:1: old"
        ]


@pytest.mark.parametrize(
    "rules",
    [
        "*.log\nbuild/\n",
        "*\n!*/\n!*.py\n",
        "/build/*\n!/build/new.py\n",
        "**/deep/**\nsrc/*.log\n",
        "b?ild\n",
        "*.log\n/*\n!/src/\n",
        "build/**\n!build/*.c\n",
    ],
)
def test_the_files_are_those_that_git_tracks_or_does_not_ignore(tmp_path, rules):
    def git(*arguments):
        return subprocess.check_output(["git", *arguments], cwd=tmp_path, text=True).split()

    tracked = ["kept.log", "src/build/deep/kept.py"]
    others = ["a.py", "new.log", "build/new.py", "build/b.c", "src/build/deep/new.py", "src/new.log", "src/a.py"]
    fill(tmp_path, dict.fromkeys(tracked + others, "") | {".gitignore": rules})
    git("init", "-q")
    git("add", "-f", *tracked)
    for path in (".", "src"):
        expected = set(git("ls-files", "-co", "--exclude-standard", path)) - {".gitignore"}
        assert set(Walk(Folder.at(tmp_path), path, None)) == expected


async def test_what_could_not_be_searched_is_told_to_an_agent_and_fails_for_code(tmp_path):
    fill(tmp_path, {"a.txt": "Price\n", "short.txt": b"Price: \xa35", "other.txt": b"\xa35", "huge.log": "a\n" * 2**13})
    fill(tmp_path, {"film.bin": b"\0\1\2\xff" * 9, "large.log": "a line of a log\n" * 1_100_000 + "Price\n"})
    for name in ("huge.log", "film.bin"):
        os.truncate(tmp_path / name, 2**27)
    note, *found = (await by_agent(tmp_path, "search_files", pattern="Price")).split("\n")
    assert found == ["a.txt:1: Price", "large.log:1100001: Price"]
    assert re.match(r"\[Skipped 2: 'huge.log' is over 64 MB.* 'short.txt' .*--encoding cp1252", note)
    assert re.match("failed: .*huge.log", await by_code(tmp_path, "search_files", pattern="Price"))
    assert len(await by_code(tmp_path, "search_files", "cp1252", pattern="£", glob="*.txt")) == 2


def test_a_folder_that_cannot_be_listed_is_named(tmp_path, monkeypatch):
    def scandir(path, real=os.scandir):
        if os.fspath(path).endswith("closed"):
            raise PermissionError(13, "Permission denied")
        return real(path)

    fill(tmp_path, {"a.txt": "", "closed/b.txt": ""})
    monkeypatch.setattr(os, "scandir", scandir)  # root may list any folder
    assert subflows.file_tools(tmp_path)[0]() == "[Skipped 1: can't list 'closed': Permission denied.]\na.txt"


async def test_a_long_line_is_whole_for_code_and_marked_for_an_agent(tmp_path):
    line = "a" * 500 + "ERROR" + "z" * 500
    fill(tmp_path, {"a": line})
    assert await by_code(tmp_path, "search_files", pattern="ERROR") == [f"a:1: {line}"]
    shown = await by_agent(tmp_path, "search_files", pattern="ERROR")
    assert shown == f"a:1: [380 characters cut] {line[380:620]} [385 characters cut]"


async def test_text_is_found_however_it_was_saved(tmp_path):
    text = "one\r\nFATAL 日本\r\n"
    saved = {name: text.encode(name) for name in ("iso2022_jp", "utf-16", "utf-32", "utf-8-sig")}
    fill(tmp_path, saved | {"with-nuls": text + "\0" * 99, "with-returns": text.replace("\n", "")})
    found = await by_code(tmp_path, "search_files", pattern="^FATAL 日本$")
    assert found == [f"{name}:2: FATAL 日本" for name in (*saved, "with-nuls", "with-returns")]


PATTERNS = st.recursive(
    st.sampled_from([*"abksAKé. ^$", r"\b", "[ab]", "[^a]", "(?i:k)", "(?i:sa)", "aba", "Ask"]),
    lambda inner: st.builds(
        str.format,
        st.sampled_from(["{}{}", "{}{}", "(?:{}|{})", "({}){}", "(?:{})?{}", "(?:{})+?{}", "(?!{}){}", "(?:{})*{}"]),
        inner,
        inner,
    ),
    max_leaves=6,
)
LINES = st.lists(st.sampled_from([*"abksAKSéÉ \u212a\u017f", "aba", "ABA", "Ask", "a\u017fk"])).map("".join)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.sampled_from(["", "(?i)"]), PATTERNS, st.lists(LINES, min_size=1, max_size=9))
def test_no_file_or_line_with_a_match_is_passed_over(flags, pattern, lines):
    literals, search = Literals(flags + pattern, None), re.compile(flags + pattern).search
    tried = zip(*literals.lines_to_try("\n".join(lines) + "\n"), strict=False)
    assert [each for each in tried if search(each[1])] == [each for each in enumerate(lines, 1) if search(each[1])]
    for line in filter(search, lines):
        assert all(literals.may_match(line.encode(encoding)) for encoding in ("utf-8", "utf-16"))


async def test_the_file_tools_read_and_write_in_the_sessions_encoding(tmp_path):
    fill(tmp_path, {"a": b"Price: \xa35\r\n"})
    assert "--encoding cp1252" in await by_code(tmp_path, "edit_file", path="a", old="5", new="6")
    assert await by_code(tmp_path, "read_file", "cp1252", path="a") == "Price: £5\n"
    await by_code(tmp_path, "edit_file", "cp1252", path="a", old="£5", new="€6")
    assert (tmp_path / "a").read_bytes() == b"Price: \x806\r\n"
    await by_code(tmp_path, "write_file", "cp1252", path="a", content="é\n")
    assert (tmp_path / "a").read_bytes() == b"\xe9\r\n"


@pytest.mark.parametrize(("tool", "arguments"), [("read_file", {"path": "a"}), ("search_files", {"pattern": "5"})])
async def test_reuse_serves_an_agent_only_under_the_encoding_that_it_read_in(tmp_path, tool, arguments):
    fill(tmp_path, {"project/a": b"\xa35"})
    workflow, model = asker(tool, **arguments)
    options = {"model": model, "tools": subflows.file_tools(tmp_path / "project"), "store": tmp_path / "runs.db"}
    for encoding, text, pays in [
        (None, "0xA3", True),
        ("cp1252", "£5", True),
        ("cp1252", "£5", False),
        ("cp1250", "Ł5", True),
    ]:
        before = len(model.requests)
        assert text in await subflows.run(workflow, encoding=encoding, reuse="latest", **options)
        assert (len(model.requests) > before) == pays
