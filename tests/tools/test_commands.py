"""Commands, on dummy files and a dummy home folder."""

import os
import shutil
import socket
import subprocess
import sys
import threading

import anyio
import pytest

import subflows
from subflows import Session, UsageError, command
from subflows.testing import FakeModel
from subflows.tools.commands import confinement
from subflows.tools.functions import Tool
from tests.tools.checkouts import commit, git, repo, scratch, write  # noqa: F401

pytestmark = pytest.mark.anyio
confined = pytest.mark.usefixtures("bubblewrap")
everywhere = pytest.mark.parametrize("worktree", [False, True], ids=["checkout", "worktree"])
SECRET = "dummy-secret"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    write(folder := tmp_path / "home", {".ssh/id_ed25519": SECRET, "notes.txt": SECRET, ".cargo/bin/tool": "tool"})
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    return folder


def python(name, source, **options):
    return command(name, [sys.executable, "-S", "-c", source], **options)


def shell(line, name="c", **options):
    return command(name, ["sh", "-c", line], **options)


async def result_of(tool, arguments=None, **options):
    async def main(ctx):
        return await ctx.tool("job", tool, arguments)

    return await subflows.run(main, model=FakeModel(), tools=[tool], **options)


async def in_turn(workspace, worktree, *tools, **options):
    """The last command's output, and the worktree's diff."""

    async def work(ctx):
        return [(await ctx.tool(tool.__name__, tool)).unwrap()["output"] for tool in tools][-1]

    async def main(ctx):
        result = await ctx.workflow("work", work, worktree=worktree)
        return result.unwrap(), result.diff

    return await subflows.run(main, model=FakeModel(), tools=tools, workspace=workspace, **options)


async def output_of(line, workspace, worktree=False, **grants):
    return (await in_turn(workspace, worktree, shell(line, **grants)))[0]


async def passing(probes, workspace, worktree=False, store=None, **grants):
    """The names of the shell lines that succeed."""
    lines = "\n".join(f"({line}) >/dev/null 2>&1 && echo '{name}'" for name, line in probes.items())
    output, _ = await in_turn(workspace, worktree, shell(lines, **grants), store=store)
    return set(output.splitlines())


def reads(path):
    return f"grep -q {SECRET} {path}"


def names_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if ".git/" not in str(path)}


# Any command


async def test_a_command_gets_no_keys_and_its_output_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "planted-key")
    source = "import os, sys; print(os.getcwd(), os.environ, flush=True); sys.exit('x' * 5_000_000 + 'the end')"
    result = await result_of(python("c", source, env={"MODE": "own", "TOKEN": "given-secret"}), workspace=tmp_path)
    output = result.output["output"]
    assert (result.output["exit_code"], len(output) < 41_000, output[-8:]) == (1, True, "the end\n")
    assert [text in output for text in (str(tmp_path), "own", "planted-key", "given-secret")] == [1, 1, 0, 0]


@pytest.mark.parametrize("confine", [True, False])
@pytest.mark.parametrize("ending", ["exit", "timeout", "cancel"])
async def test_all_that_a_command_has_started_ends_with_it(tmp_path, ending, confine):
    os.mkfifo(pipe := tmp_path / "pipe")
    line = f"exec 3>{pipe}; sleep 600 & " + ("" if ending == "exit" else "sleep 600")

    async def main(ctx):
        job = ctx.tool("job", "c")
        async with await anyio.open_file(pipe) as reader:
            if ending == "cancel":
                job.cancel()
            await reader.read()  # until no process has it open
        return (await job).error_kind

    tool = command("c", ["sh", "-c", line], timeout=0.7 if ending == "timeout" else None, confine=confine)
    kind = await subflows.run(main, model=FakeModel(), tools=[tool], workspace=tmp_path)
    assert kind == {"exit": None, "timeout": "timeout", "cancel": "cancelled"}[ending]


async def test_added_arguments_meet_no_shell_and_need_approval_unless_the_host_says_otherwise():
    echo = command("echo", ["echo"], arguments=True)
    assert Tool(subflows.tool(echo, concurrency=4)).approval
    result = await result_of(subflows.tool(echo, approval=False), {"arguments": ["$HOME; *"]})
    assert result.output == {"exit_code": 0, "output": "$HOME; *\n"}
    with pytest.raises(UsageError, match="It takes: none"):
        await result_of(command("echo", ["echo"]), {"arguments": ["a"]})


async def test_a_program_that_is_missing_or_given_as_one_string_is_explained():
    assert "can't start no-such-program" in (await result_of(command("c", ["no-such-program"]))).error
    with pytest.raises(UsageError, match="list of strings"):
        command("c", "pytest -q")


async def test_a_password_in_a_url_is_hidden(repo):
    output = await output_of("echo $DATABASE", repo, env={"DATABASE": "postgres://app:dummy-password@db/shop"})
    assert ("dummy-password" in output, "@db/shop" in output) == (False, True)


@pytest.mark.parametrize(
    ("options", "has_them"), [({}, False), ({"network": True}, True), ({"confine": False}, True)], ids=str
)
async def test_with_the_network_it_has_the_hosts_proxy_whose_password_is_hidden(repo, monkeypatch, options, has_them):
    line = 'echo "$HTTPS_PROXY|$http_proxy|$no_proxy|$ALL_PROXY|$all_proxy"; echo "${http_proxy%@*}" | cut -d: -f2'
    tool = shell(line, env={"ALL_PROXY": "own"}, **options)
    monkeypatch.setenv("HTTPS_PROXY", "http://ann:p%40ss@127.0.0.1:9")
    monkeypatch.setenv("http_proxy", "ann:planted-word@localhost")
    monkeypatch.setenv("no_proxy", ".internal")
    monkeypatch.setenv("all_proxy", "socks5://127.0.0.1:9")
    output, _ = await in_turn(repo, False, tool)
    given = "http://ann:[hidden]@127.0.0.1:9|ann:[hidden]@localhost|.internal|own|\n[hidden]\n"
    assert output == (given if has_them else "|||own|\n\n")
    assert shell(line, env={"ALL_PROXY": "own"}, **options).program_identity == tool.program_identity


async def test_unconfined_in_a_worktree_it_finds_dependencies_whose_links_stay_out_of_the_diff(repo):
    commit(repo, {".gitignore": "node_modules/\n.venv/\n"})  # with the slash, git does not ignore a link
    write(repo, {"node_modules/left/index.js": "node ", ".venv/pyvenv.cfg": "", ".venv/lib/a.py": "python"})
    tool = shell("cat node_modules/left/index.js .venv/lib/a.py; echo new > new.txt", confine=False)
    output, diff = await in_turn(repo, True, tool)
    assert (output, diff.count("diff --git"), "new.txt" in diff) == ("node python", 1, True)
    assert (await in_turn(repo, True, tool, shell("cat node_modules/left/*", "next")))[0] == "node "


@pytest.mark.parametrize(("worktree", "confine"), [(True, False), (True, True), (False, True)])
async def test_the_hosts_git_runs_nothing_that_a_command_has_configured(repo, tmp_path, request, worktree, confine):
    if confine:
        request.getfixturevalue("bubblewrap")
    mark = f"touch {tmp_path}/ran"
    settings = f"git config filter.x.clean '{mark}; cat'; git config core.fsmonitor '{mark}'"
    line = f"echo '* filter=x' > .gitattributes; echo more >> a.txt; {settings}; git init -q in; cd in; {settings}"
    await output_of(line, repo, worktree, confine=confine)
    await output_of("true", repo, worktree=True)
    git(repo, "diff")
    assert not (tmp_path / "ran").exists()


# What a confined one can't reach


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]


def connects(port):
    return f"""{sys.executable} -S -c 'import socket; socket.socket().connect(("127.0.0.1", {port}))'"""


@pytest.fixture
def neighbour():
    """A process with a key in its environment, as the host has."""
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={"PATH": os.defpath, "KEY": SECRET}) as process:
        yield process.pid


@confined
@pytest.mark.parametrize(
    ("worktree", "store"), [(False, ".subflows/runs.db"), (False, "data/jobs.db"), (True, ".subflows/runs.db")]
)
async def test_it_reads_nothing_private(repo, home, port, neighbour, worktree, store):
    commit(repo, {"old.txt": SECRET})
    commit(repo, {"old.txt": "", ".gitignore": ".env\n.subflows\ndata\nsettings\n"})
    key = f"-----BEGIN PRIVATE KEY-----\n{SECRET}"
    write(repo, {".env": SECRET, "deep/server.pem": key, "settings/live": SECRET, f"{store}-work/job/file": SECRET})
    write(repo.parent, {"beside.txt": SECRET})
    (repo / "alias").symlink_to(".env")
    (repo / ".env.live").symlink_to("settings/live")
    (repo / "notes").symlink_to(home / "notes.txt")
    files = (".env", "alias", ".env.live", "settings/live", "deep/server.pem", "notes", f"{store}-work/job/file")
    probes = {name: reads(repo / name) for name in (*files, "../beside.txt")} | {
        "home": reads("~/notes.txt"),
        "ssh": reads(home / ".ssh/id_ed25519"),
        "store": f"test -s {repo / store}",
        "log of the store": f"test -s {repo / store}-wal",
        "history": f"git -C {repo} log -p | grep -q {SECRET}",
        "environment": reads(f"/proc/{neighbour}/environ"),
        "host": f"test -e /proc/{os.getpid()}/environ",
        "signal": f"kill -0 {neighbour}",
        "server": connects(port),
    }
    assert await passing(probes, repo, worktree, repo / store) == set()
    assert await passing(probes, repo, worktree, repo / store, confine=False) == set(probes)


@confined
@everywhere
async def test_it_has_its_workspace_a_home_a_tmp_a_loopback_and_toolchains(repo, home, tmp_path, worktree):
    serves = 'import socket as s; a = s.create_server(("127.0.0.1", 0)); s.create_connection(a.getsockname())'
    probes = {
        "workspace": "grep -q one a.txt && mkdir new && mv a.txt new",
        "home": "touch ~/made",
        "tmp": f"mktemp && touch {tmp_path}/made",
        "loopback": f"{sys.executable} -S -c '{serves}'",
        "toolchain": "grep -q tool ~/.cargo/bin/tool && ! touch ~/.cargo/bin/tool",
    }
    assert await passing(probes, repo, worktree) == set(probes)
    assert [path.exists() for path in (home / "made", tmp_path / "made", repo / "a.txt")] == [False, False, worktree]


@confined
async def test_in_a_worktree_git_has_one_commit_of_the_visible_files(repo):
    commit(repo, {"credentials.json": SECRET})
    git(repo, "remote", "add", "origin", "../elsewhere")
    write(repo, {".git/hooks/pre-commit": ""})
    line = "git rev-list --all --count; git remote; ls .git/hooks 2>/dev/null; git ls-files; git status --short"
    assert (await output_of(line, repo, worktree=True)).split() == ["1", ".gitignore", "a.txt", "b.txt"]


GUARDED = (".subflows/workflows/a.py", ".git/hooks/pre-commit", "hooks/pre-commit", "conf/git/local", "shared.config")


def configure(repo):
    git(repo, "config", "core.hooksPath", "hooks")
    git(repo, "config", "--add", "include.path", "../conf/git/local")
    git(repo, "config", "--add", "include.path", "../shared.config")


def writes(path):
    return f"mkdir -p $(dirname {path}) && echo '# changed' >> {path}"


@confined
@everywhere
@pytest.mark.parametrize("exist", [True, False])
async def test_it_writes_nothing_that_runs_later_and_leaves_no_litter(repo, worktree, exist):
    commit(repo, dict.fromkeys(GUARDED if exist else (), "") | {".gitignore": ".venv\n.env\n"})
    write(repo, {".venv/pyvenv.cfg": "", ".env": SECRET})
    configure(repo)
    before = names_in(repo)
    probes = {name: writes(name) for name in (*GUARDED, ".venv/lib/a.pth", ".git/config")}
    if worktree:  # where a file that is new can be made, and stays out of the diff
        _, diff = await in_turn(repo, True, shell("; ".join(probes.values())))
        assert not diff
    else:
        probes |= {".env": writes(".env"), "rename": f"mv conf other && {writes('conf/git/local')}"}
        assert await passing(probes, repo) == set()
    assert (names_in(repo), git(repo, "status", "--short")) == (before, "")
    assert await passing(probes, repo, confine=False) == set(probes)


@confined
async def test_commands_that_overlap_keep_each_others_guards(repo):
    configure(repo)
    (workspace := repo / "conf").mkdir()
    before = names_in(repo)
    line = "; ".join(f"({writes(name)}) 2>/dev/null" for name in (".git/config", ".subflows/a.py", "git/local"))
    tool = subflows.tool(shell(f"{line}; echo ran"), concurrency=6)

    async def main(ctx):
        return [each.unwrap()["output"] for each in await ctx.wait([ctx.tool(str(i), tool) for i in range(24)])]

    assert await subflows.run(main, model=FakeModel(), tools=[tool], workspace=workspace) == ["ran\n"] * 24
    assert names_in(repo) == before


async def while_it_runs(workspace, line, meanwhile):
    """The command waits for `meanwhile`, and then runs its line."""
    os.mkfifo(pipe := workspace / "pipe")

    async def main(ctx):
        job = ctx.tool("job", "c")
        async with await anyio.open_file(pipe, "w"):
            await meanwhile(ctx)
        return (await job).unwrap()

    tools = [shell(f"cat pipe; {line}"), shell("true", "other")]
    return await subflows.run(main, model=FakeModel(), tools=tools, workspace=workspace)


@confined
async def test_it_sees_no_store_that_is_made_while_it_runs(repo):
    write(repo, {".subflows/agents/a.md": "profile"})

    async def meanwhile(ctx):
        write(repo, {".subflows/runs.db": SECRET})

    ending = await while_it_runs(repo, "cat .subflows/agents/a.md .subflows/runs.db 2>/dev/null", meanwhile)
    assert ending["output"] == "profile"


@confined
@pytest.mark.parametrize(
    "links",
    [
        "ln -s ~/.ssh v/lib",
        "ln -s ~/.ssh v/bin/python",
        "touch v/bin/python3; echo home = $PWD/v/bin > v/pyvenv.cfg; ln -s ~/.ssh v/conf",
        "ln -s ~/.ssh tools",
    ],
)
async def test_a_link_that_one_command_makes_brings_nothing_in_for_the_next(repo, links):
    first = shell(f"mkdir -p v/bin; echo home = {sys.base_prefix}/bin > v/pyvenv.cfg; {links}", "first")
    second = shell("cat ~/.ssh/* 2>/dev/null; echo ran", env={"PATH": f"{repo}/tools:{os.defpath}"})
    assert (await in_turn(repo, False, first, second))[0] == "ran\n"


@confined
@pytest.mark.parametrize("line", ["mv conf node_modules", "touch conf/pyvenv.cfg", "mkdir conf/live/conda-meta"])
async def test_a_secrets_folder_cannot_be_passed_off_as_a_dependency(repo, line):
    write(repo, {"conf/live/.env": SECRET})
    assert (await in_turn(repo, False, shell(line, "first"), shell("cat */live/.env")))[0] == ""


@confined
async def test_a_link_that_guards_or_hides_its_target_is_put_back(repo):
    write(repo, {"live": SECRET, "scripts/pre-commit": ""})
    (repo / ".env").symlink_to("live")
    (repo / "hooks").symlink_to("scripts")
    configure(repo)
    first = shell("rm .env hooks; mkdir hooks; touch hooks/post-commit", "first")
    assert (await in_turn(repo, False, first, shell("cat live")))[0] == ""
    assert (os.readlink(repo / ".env"), os.listdir(repo / "hooks")) == ("live", ["pre-commit"])


# What the host can give it


@confined
@everywhere
async def test_each_grant_gives_just_what_it_names(repo, tmp_path, port, worktree):
    write(tmp_path, {"data/rows": SECRET, "out/old": ""})
    write(repo, {".env": SECRET, ".env.test": SECRET, "build/made": SECRET, "build/.env": SECRET})
    probes = {
        "network": connects(port),
        "read": reads("../data/rows"),
        "write": writes("../out/new"),
        "allow": reads(".env.test"),
        "ignored": reads("build/made"),
        "not written": writes("../data/rows"),
        "not allowed": reads(".env build/.env"),
    }
    grants = {"network": True, "read": ["../data", "build", ".env"], "write": ["../out"], "allow": [".env.test"]}
    assert await passing(probes, repo, worktree, **grants) == {"network", "read", "write", "allow", "ignored"}
    assert (tmp_path / "out/new").exists()


@confined
@pytest.mark.parametrize("is_linked", [False, True], ids=["own", "linked"])
async def test_history_is_read_only_and_only_given_by_name(repo, tmp_path, is_linked):
    if is_linked:
        git(repo, "worktree", "add", "-q", repo := tmp_path / "linked")
    (repo / "data").symlink_to(".git")
    probes = {"log": "git log", "commit": "git config a.b c", "files": "cat a.txt"}
    assert await passing(probes, repo, read=["data"]) == {"files"}
    assert await passing(probes, repo, read=[".git"]) == {"log", "files"}
    assert await passing(probes, repo, worktree=True) == {"log", "files"}


@confined
@everywhere
async def test_a_workspace_within_a_checkout_gets_its_dependencies_and_the_rest_on_request(repo, worktree):
    commit(repo, {"app/main.js": "", ".gitignore": "node_modules\n.env\n"})
    write(repo, {"node_modules/left/index.js": "", ".env": SECRET})
    probes = {
        "own": writes("main.js"),
        "dependency": "cat ../node_modules/left/index.js",
        "cache": writes("../node_modules/.cache/a"),
        "above": "cat ../a.txt",
        "written above": f"test -e ../a.txt && {writes('../a.txt')}",
        "secret": reads("../.env"),
    }
    usual = {"own", "dependency", "cache"}
    assert await passing(probes, repo / "app", worktree) == usual
    assert await passing(probes, repo / "app", worktree, read=[".."]) == usual | {"above"}
    assert await passing(probes, repo / "app", worktree, write=[".."]) == usual | {"above", "written above"}


@confined
@pytest.mark.skipif(os.name != "posix" or os.getuid() != 0, reason="it needs root")
async def test_under_root_it_reads_nothing_that_the_system_keeps_from_others(repo):
    probes = {"shadow": "test -s /etc/shadow", "passwd": "test -s /etc/passwd"}
    assert await passing(probes, repo) == {"passwd"}
    assert await passing(probes, repo, confine=False) == set(probes)


@confined
async def test_write_can_name_an_environment(repo):
    write(repo, {".venv/pyvenv.cfg": ""})
    assert await passing({"install": writes(".venv/lib/a.py")}, repo, write=[".venv"]) == {"install"}


@confined
@pytest.mark.parametrize(
    ("grants", "why"),
    [
        ({"read": ["~"]}, "whole home folder"),
        ({"write": [".."]}, "whole home folder"),
        ({"read": ["../none"]}, "does not exist"),
        ({"read": ["link"]}, "a link that a command could change"),
        ({"cwd": "link"}, "a link that a command could change"),
        ({"cwd": "none"}, "No such file"),
    ],
)
async def test_a_grant_that_is_unsafe_or_missing_is_explained(repo, home, grants, why):
    (repo / "link").symlink_to(home / ".ssh")
    assert why in (await result_of(shell("true", **grants), workspace=repo)).error


@confined
@everywhere
async def test_cwd_is_a_folder_in_the_workspace_or_one_that_it_only_reads(repo, tmp_path, worktree):
    commit(repo, {"app/main.js": ""})
    write(tmp_path, {"other/main.js": "", "other/.env": SECRET})
    probes = {"read": "cat main.js", "write": writes("main.js"), "above": "cat ../a.txt", "secret": reads(".env")}
    assert await passing(probes, repo, worktree, cwd="app") == {"read", "write", "above"}
    assert await passing(probes, repo, worktree, cwd="../other") == {"read"}


@confined
async def test_without_a_workspace_it_has_the_current_folder_unless_that_is_home(repo, home, monkeypatch):
    write(repo, {".env": SECRET})
    monkeypatch.chdir(repo)
    assert await passing({"write": writes("a.txt"), "secret": reads(".env")}, None) == {"write"}
    monkeypatch.chdir(home)
    assert "whole home folder" in (await result_of(shell("true"))).error


# How long it lives

HOST = """
import subflows
from subflows.testing import FakeModel

async def main(ctx):
    await ctx.tool("job", "c")

tool = subflows.command("c", ["sh", "-c", "exec 3>pipe; setsid sleep 150 & echo started >&3; sleep 150"])
subflows.run_sync(main, model=FakeModel(), tools=[tool], workspace=".")
"""


@confined
async def test_it_dies_with_its_host_and_the_next_one_clears_up(repo):
    os.mkfifo(repo / "pipe")
    before = names_in(repo)
    host = await anyio.open_process([sys.executable, "-c", HOST], cwd=repo)
    async with host, await anyio.open_file(repo / "pipe") as pipe:
        assert await pipe.readline() == "started\n"
        host.kill()
        with anyio.fail_after(60):
            await anyio.wait_readable(pipe.wrapped)  # once no process has it open
    await output_of("true", repo)
    assert names_in(repo) == before


@confined
async def test_it_outlives_worker_threads_that_idle_out(repo, monkeypatch):
    monkeypatch.setattr("anyio._backends._asyncio._threadpool.max_idle_time", 0.001)
    monkeypatch.setattr("trio._core._thread_cache.IDLE_TIMEOUT", 0.001)

    async def meanwhile(ctx):
        (await ctx.tool("other", "other")).unwrap()
        worker = await anyio.to_thread.run_sync(threading.current_thread)
        worker.join(5)
        assert not worker.is_alive()

    assert await while_it_runs(repo, "echo alive", meanwhile) == {"exit_code": 0, "output": "alive\n"}


# A machine that can't confine


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the reason is always the system")
@pytest.mark.parametrize(
    ("script", "why"), [(None, "apt install bubblewrap"), ("echo no userns >&2; exit 1", "userns")]
)
async def test_a_session_that_cannot_confine_does_not_open_unless_that_is_waived(
    repo, tmp_path, monkeypatch, script, why
):
    (programs := tmp_path / "programs").mkdir()
    for name in ("sh", "cat", "git"):
        (programs / name).symlink_to(shutil.which(name))
    if script:
        write(programs, {"bwrap": f"#!/bin/sh\n{script}\n"})
        (programs / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(programs))
    monkeypatch.delenv(confinement.WAIVER, raising=False)
    with pytest.raises(UsageError, match=f"{why}.*SUBFLOWS_UNCONFINED=1"):
        async with Session(FakeModel(), tools=[shell("true")]):
            pass
    assert await output_of("cat ~/notes.txt", repo, confine=False) == SECRET
    monkeypatch.setenv(confinement.WAIVER, "1")
    assert await output_of("cat ~/notes.txt", repo) == SECRET


@confined
async def test_the_waiver_does_nothing_on_a_machine_that_can_confine(repo, monkeypatch):
    monkeypatch.setenv(confinement.WAIVER, "1")
    assert await passing({"home": reads("~/notes.txt"), "own": "cat a.txt"}, repo) == {"own"}


@confined
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
async def test_root_writes_in_another_users_workspace_and_is_still_confined(tmp_path, home):
    write(workspace := tmp_path / "theirs", {"a.txt": "", ".env": SECRET, ".venv/pyvenv.cfg": ""})
    for path in (workspace, *workspace.rglob("*")):
        os.chown(path, 1234, 1234)
    probes = {"edit": "echo x >a.txt", "new": "touch new", "environment": "touch .venv/x", "system": "touch /usr/x"}
    probes |= {"secret": reads(".env"), "home": reads(home / "notes.txt"), "uncover": "umount .env"}
    assert await passing(probes, workspace) == {"edit", "new"}


@confined
@everywhere
@pytest.mark.parametrize("network", [False, True])
async def test_with_the_network_it_reads_the_hosts_certificates_and_nothing_beside_them(
    repo, home, monkeypatch, worktree, network
):
    public = f"-----BEGIN CERTIFICATE-----\n{SECRET}\n"
    private = f"{public}-----BEGIN PRIVATE KEY-----\n"
    write(home, {"ca.pem": public, "far.pem": public, "certs/both.pem": private, "certs/notes.txt": SECRET})
    write(repo, {".gitignore": "ignored.pem\n", "ignored.pem": public})
    (home / "certs/0a1b2c3d.0").symlink_to("../far.pem")
    monkeypatch.chdir(home)
    monkeypatch.setenv("SSL_CERT_FILE", "ca.pem")
    monkeypatch.setenv("SSL_CERT_DIR", f"/no/such/folder:{home}/certs")
    monkeypatch.setenv("NODE_EXTRA_CA_CERTS", str(repo / "ignored.pem"))
    wanted = {"file": '"$SSL_CERT_FILE"', "folder": "~/certs/0a1b2c3d.0", "ignored": '"$NODE_EXTRA_CA_CERTS"'}
    others = {"key": "~/certs/both.pem", "beside": "~/certs/notes.txt", "home": "~/notes.txt"}
    probes = {name: reads(path) for name, path in (wanted | others).items()}
    assert await passing(probes, repo, worktree, network=network) == (set(wanted) if network else set())
