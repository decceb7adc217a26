"""One rule says what is hidden and what is read-only, whichever tool asks."""

import anyio
import pytest

import subflows
from subflows import Script, Session, UsageError
from subflows.testing import FakeModel
from tests.tools.checkouts import applying, contents, git, repo, write  # noqa: F401

pytestmark = pytest.mark.anyio

KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\nmarker\n-----END OPENSSH PRIVATE KEY-----\n"
BY_NAME = ".env .ENV.local .envrc prod.env .npmrc .pypirc .netrc .git-credentials .pgpass id_rsa tls.key store.p12 "
BY_NAME += "credentials.json .aws/config .ssh/known terraform.tfstate.backup .streamlit/secrets.toml .envs/prod/django "
BY_NAME += ".docker/config.json .config/gh/hosts.yml app/client_secret_1.json .subflows/runs.db-wal old.db-work/1/a"
SECRET = dict.fromkeys(BY_NAME.split(), "marker") | {
    "server.pem": f"-----BEGIN CERTIFICATE-----\n{KEY}",
    "deploy": f"\ufeff{KEY}".replace("\n", "\r\n"),
    "id_rsa.work": KEY,
    "shop-1a2b.json": '{"private_key": "-----BEGIN PRIVATE KEY-----\\nmarker"}',
}
PLAIN = ".env.example .env.local.sample example.env id_rsa.pub cert.pem secrets.py credentials/load.py environment.yml "
PLAIN += "config.json docs/secrets.md tokenizer.json .gitignore"


def tools_in(folder, **options):
    return {tool.__name__: tool for tool in subflows.file_tools(folder, writable=True, **options)}


def creation(path, text="x\n"):
    lines = text.splitlines(keepends=True)
    return f"--- /dev/null\n+++ b/{path}\n@@ -0,0 +1,{len(lines)} @@\n+{'+'.join(lines)}"


async def test_no_tool_reaches_a_secret_file_and_all_reach_the_others(tmp_path):
    write(tmp_path, SECRET | dict.fromkeys(PLAIN.split(), "plain"))
    write(tmp_path, {"keys.py": 'HEAD = "-----BEGIN PRIVATE KEY-----"  # plain'})
    tools, before = tools_in(tmp_path), contents(tmp_path)
    for name in SECRET:
        for tool, *arguments in (["read_file"], ["list_files"], ["write_file", "x"], ["edit_file", "marker", "x"]):
            with pytest.raises(UsageError, match=r"secrets|store"):
                tools[tool](name, *arguments)
    assert await tools["search_files"]("marker") == "No matches."
    assert [tools["list_files"](folder) for folder in (".aws", ".envs", ".subflows")] == ["No files."] * 3
    shown = [name for name in [*PLAIN.split(), "keys.py"] if name[0] != "."]
    assert (sorted(tools["list_files"]().split()), contents(tmp_path)) == (sorted(shown), before)
    for name in PLAIN.split():
        tools["edit_file"](name, "plain", "edited")
        assert tools["read_file"](name) == "edited"


async def test_a_link_counts_as_its_target_and_a_secret_name_covers_its_target(tmp_path):
    write(tmp_path, {"config/local": "marker", "prod.env": "marker"})
    (tmp_path / ".env").symlink_to("config/local")
    (tmp_path / "notes.txt").symlink_to("prod.env")
    tools = tools_in(tmp_path)
    for name in (".env", "config/local", "notes.txt"):
        with pytest.raises(UsageError, match="secrets"):
            tools["read_file"](name)
    assert (tools["list_files"](), await tools["search_files"]("marker")) == ("No files.", "No matches.")
    assert tools_in(tmp_path, allow=[".env"])["read_file"](".env") == "marker"


async def test_allow_lifts_the_rule_but_not_for_git_or_the_store(repo):
    write(repo, {"certs/a.key": "marker", "other.key": "marker", ".subflows/runs.db": ""})
    assert await tools_in(repo, allow="./certs/*.key")["search_files"]("marker") == "certs/a.key:1: marker"
    for name in (".git/config", ".subflows/runs.db"):
        with pytest.raises(UsageError, match="not offered"):
            tools_in(repo, allow=["*"])["read_file"](name)
    with pytest.raises(UsageError, match="allow takes globs"):
        tools_in(repo, allow=True)


async def test_nothing_is_written_that_would_be_secret_afterwards(repo):
    with pytest.raises(UsageError, match="secrets"):
        tools_in(repo)["write_file"]("new.pem", KEY)
    assert (
        "secrets" in (await subflows.run(applying, creation("new.pem", KEY), model=FakeModel(), workspace=repo)).error
    )
    assert not (repo / "new.pem").exists()


RUN_LATER = ".venv/lib/a.pth conda/lib/a.py new/pyvenv.cfg .husky/pre-commit .gitconfig second.cfg scripts/hook "
RUN_LATER += "tools/clean.py library.git/hooks/post-merge library/own-hooks/x .pre-commit-config.yaml bare/HEAD"


async def test_nothing_is_written_that_git_or_python_will_run(repo):
    write(repo, {".venv/pyvenv.cfg": "", "conda/conda-meta/x": "", "tools/clean.py": "", ".pre-commit-config.yaml": ""})
    write(repo, {".gitconfig": '[includeIf "onbranch:other"]\npath = second.cfg\n'})
    write(repo, {".git/hooks/pre-commit": "exec pre-commit hook-impl --config=.pre-commit-config.yaml"})
    (repo / ".git/hooks/pre-push").symlink_to("../../scripts/hook")
    git(repo, "config", "core.hooksPath", ".husky/_")
    git(repo, "config", "include.path", "../.gitconfig")
    git(repo, "config", "filter.tidy.clean", "python tools/clean.py a.txt")
    git(repo, "init", "-q", "--separate-git-dir=library.git", "library")
    git(repo / "library", "config", "core.hooksPath", "own-hooks")
    before = contents(repo)
    async with Session(FakeModel(), workspace=repo) as session:
        for name in RUN_LATER.split():
            with pytest.raises(UsageError, match="can't be written"):
                tools_in(repo, allow=["*"])["write_file"](name, "x")
            assert name in (await session.run(applying, creation(name))).error
    assert contents(repo) == before
    tools_in(repo)["write_file"]("a.txt", "x")


def test_a_project_that_is_its_own_environment_keeps_its_code_writable(tmp_path):
    write(tmp_path, {"pyvenv.cfg": ""})
    tools_in(tmp_path)["write_file"]("src/a.py", "x")
    with pytest.raises(UsageError, match="virtual environment"):
        tools_in(tmp_path)["write_file"]("lib/site-packages/a.pth", "x")


async def test_the_store_and_the_folders_of_other_owners_jobs_are_out_of_reach(tmp_path):
    written, searched = anyio.Event(), anyio.Event()

    async def download(context: subflows.ToolContext) -> None:
        (context.folder / "statement.txt").write_text("balance")
        written.set()
        await searched.wait()

    script = """
found = await ctx.tool("search", "search_files", {"pattern": "bal.nce"})
writes = [ctx.tool(name, "write_file", {"path": name, "content": ""}) for name in input]
return [found.output, [each.ok for each in await ctx.wait(writes)]]
"""
    tools = [download, *tools_in(tmp_path, allow=["*"]).values()]
    async with Session(FakeModel(), store=tmp_path / "runs", tools=tools) as root:
        await root.child("ada").start(Script('await ctx.tool("download", "download")'))
        await written.wait()
        outcome = await root.child("bob").run(Script(script), ["runs", "runs-wal", "runs-journal", "runs-report.md"])
        searched.set()
    assert outcome == [[], [False, False, False, True]]
