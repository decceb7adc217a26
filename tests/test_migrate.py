"""`examples/migrate.py` on a real repository, with scripted replies. `python -m` starts or resumes it."""

import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import venv
from pathlib import Path

import anyio
import pytest

import subflows
from subflows.testing import FakeModel, call
from tests.tools.checkouts import commit, git, scratch, write  # noqa: F401

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples" / "migrate.py"
MODULES = ("broken", "clash", "clash2", "good", "rejected", "same")
FILES = {f"src/shop/{name}.py": "def old():\n    return 1\n" for name in MODULES} | {
    "src/shop/__init__.py": "VERSION = 1\n",
    "pyproject.toml": "",
    "tests/check.py": "".join(f"import shop.{name}\n" for name in MODULES),
}
OUTCOMES = ["tests failed", "applied", "conflict", "applied", "rejected", "unchanged"]


def reply(request):
    module = request.path.split("/")[3].partition(".")[0]
    turn = sum(message["role"] == "tool" for message in request.messages)
    if os.environ.get("DIE_AT") == f"{module} {request.name} {turn}":
        os.kill(os.getpid(), signal.SIGKILL)
    if request.name == "review":
        return {"approved": module != "rejected", "reason": "no"}
    path = "/".join(request.path.split("/")[1:4])
    calls = [call("edit_file", path=path, old=" old(", new=" (" if module == "broken" else " renamed(")]
    if module.startswith("clash"):
        calls.append(call("edit_file", path="src/shop/__init__.py", old="1", new=repr(module)))
    assert not any(message["content"].startswith("Error") for message in request.messages if message["role"] == "tool")
    return calls[turn] if turn < len(calls) and module != "same" else "Done."


def project_in(folder):
    """Installed as `pip install -e` does it: with a path file that points at the original."""
    repo = commit(folder / "repo", FILES)
    venv.create(folder / "venv", symlinks=True)
    (next(folder.glob("venv/lib/*/site-packages")) / "shop.pth").write_text(str(repo / "src"))
    return repo


def session_in(folder):
    tests = subflows.command("tests", [folder / "venv/bin/python", "tests/check.py"])
    tools = [*subflows.file_tools(folder / "repo", writable=True), tests]
    return subflows.Session(FakeModel(reply), tools=tools, workspace=folder / "repo", store=folder / "runs.db")


async def start_or_resume(folder):
    main = runpy.run_path(str(EXAMPLE))["main"]
    async with session_in(folder) as session:
        id = await session.resume("workflow-1", main) if await session.runs() else await session.start(main, "Rename.")
        record = await session.wait(id)
        return record.result or record.error


def check(result):
    assert ([each["outcome"] for each in result["modules"].values()], result["tests_pass"]) == (OUTCOMES, True)


@pytest.fixture
def undisturbed(tmp_path):
    repo = project_in(tmp_path / "undisturbed")
    check(anyio.run(start_or_resume, repo.parent))
    assert git(repo, "diff", "--name-only").split() == [f"src/shop/{name}.py" for name in ("__init__", "clash", "good")]
    return git(repo, "diff")


def test_the_tree_after_kills_is_that_of_an_undisturbed_run(tmp_path, undisturbed, scratch):
    repo = project_in(tmp_path)
    command = [sys.executable, "-m", "tests.test_migrate", tmp_path]
    for point in ("clash edit 1", "clash edit 2", "clash review 0"):
        assert subprocess.run(command, cwd=ROOT, env=os.environ | {"DIE_AT": point}).returncode == -signal.SIGKILL
        assert os.listdir(scratch) or "review" in point
        subprocess.run([sys.executable, "-m", "subflows", "prune", "--older-than", "9d"], cwd=repo, check=True)
    check(json.loads(subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout))
    assert git(repo, "diff") == undisturbed


@pytest.mark.anyio
async def test_a_sandboxed_script_does_the_same_through_the_toolkit(tmp_path, undisturbed):
    repo = project_in(tmp_path)
    async with session_in(tmp_path) as session:
        toolkit, start = subflows.Toolkit(session), {"script": EXAMPLE.read_text(), "input": "Rename."}
        dry = json.loads(await toolkit.call("start_workflow", start | {"dry_run": True}))
        assert (dry["status"], "invented" in dry["note"], git(repo, "diff")) == ("completed", True, "")
        id = json.loads(await toolkit.call("start_workflow", start))["id"]
        check(json.loads(await toolkit.call("get_workflow", {"id": id, "wait": 100}))["result"])
    assert git(repo, "diff") == undisturbed


def python_project(repo):
    """Its `.venv` has what `pip install -e` leaves: a path file and a script, which both name the original."""
    modules = {f"src/shop/{name}.py": "def old():\n    return 1\n" for name in ("broken", "good")}
    commit(repo, modules | {".gitignore": ".venv/\n"})
    venv.create(repo / ".venv", symlinks=True)
    write(next(repo.glob(".venv/lib/*/site-packages")), {"shop.pth": str(repo / "src")})
    write(repo, {".venv/bin/check": f"#!{repo}/.venv/bin/python -IB\nimport shop.broken, shop.good\n"})
    (repo / ".venv/bin/check").chmod(0o755)
    return [".venv/bin/check"]


def node_project(repo):
    """Its test finds the code through a workspace's link, and writes a cache in `node_modules` as vitest does."""
    if not shutil.which("npm"):
        pytest.skip("npm is not installed")
    modules = {f"src/shop/{name}.js": "function old() {}\n" for name in ("broken", "good")}
    manifest = {"workspaces": ["src/shop"], "scripts": {"test": "node test.js"}}
    test = """
        require('left'); require('shop/broken'); require('shop/good')
        fs = require('fs'); cache = 'node_modules/.vite-temp'
        fs.mkdirSync(cache, {recursive: true}); fs.writeFileSync(cache + '/config', '')
    """
    commit(repo, modules | {"package.json": json.dumps(manifest), "test.js": test, ".gitignore": "node_modules/\n"})
    write(repo, {"node_modules/left/index.js": ""})
    (repo / "node_modules/shop").symlink_to("../src/shop")
    return ["npm", "test"]


@pytest.mark.anyio
@pytest.mark.parametrize("project", [python_project, node_project])
async def test_confined_tests_use_the_projects_own_dependencies_and_the_worktrees_code(tmp_path, bubblewrap, project):
    repo = tmp_path / "repo"
    tools = [subflows.command("tests", project(repo)), *subflows.file_tools(repo, writable=True)]
    main = runpy.run_path(str(EXAMPLE))["main"]
    result = await subflows.run(main, "Rename.", model=FakeModel(reply), tools=tools, workspace=repo)
    outcomes = [each["outcome"] for each in result["modules"].values()]
    assert (outcomes, result["tests_pass"]) == (["tests failed", "applied"], True)
    assert [Path(name).stem for name in git(repo, "status", "--short").splitlines()] == ["good"]


if __name__ == "__main__":
    print(json.dumps(anyio.run(start_or_resume, Path(sys.argv[1]))))
