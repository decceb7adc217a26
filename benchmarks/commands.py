"""What confining a command adds to its start. Run: python benchmarks/commands.py"""

import asyncio
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from pathlib import Path

from measure import MISSED, Instant

import subflows

ROUNDS = 30
TARGET = 50
"""The most milliseconds that confinement may add."""
TOOLS = [subflows.command("confined", ["true"]), subflows.command("bare", ["true"], confine=False)]


def fill_small(top: Path) -> None:
    shutil.copytree(Path(__file__).parents[1] / "examples", top, ignore=shutil.ignore_patterns("__pycache__"))


def fill_large(top: Path) -> None:
    """Python's standard library, with an environment, a secret, and npm's own packages if npm is installed."""
    left_out = shutil.ignore_patterns("__pycache__", "site-packages", "config-*", "*.so")
    shutil.copytree(sysconfig.get_path("stdlib"), top, ignore=left_out)
    venv.create(top / ".venv", symlinks=True, with_pip=True)
    (top / "node_modules").mkdir()
    if npm := shutil.which("npm"):
        shutil.copytree(Path(npm).resolve().parents[1], top / "node_modules" / "npm", symlinks=True)
    (top / ".env").write_text("KEY=dummy\n")
    (top / ".gitignore").write_text(".venv\nnode_modules\n.env\n")


def fill_larger(top: Path) -> None:
    """The sources of the largest packages that subflows depends on."""
    for name in ("litellm", "openai", "anthropic", "pydantic", "aiohttp"):
        shutil.copytree(Path(sysconfig.get_path("purelib"), name), top / name, ignore=shutil.ignore_patterns("*.so"))


def commit(top: Path) -> int:
    """Gives the number of files."""
    git = ["git", "-C", str(top), "-c", "user.name=benchmark", "-c", "user.email=benchmark@example.invalid"]
    git += ["-c", "gc.auto=0"]  # or a commit leaves git packing in the background
    for arguments in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "Files"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    return subprocess.check_output([*git, "ls-files"]).count(b"\n")


async def in_turns(ctx: subflows.Context) -> dict[str, float]:
    """Each command's best time, in milliseconds."""
    best = {"confined": float("inf"), "bare": float("inf")}
    for turn in range(ROUNDS):
        for name in best:
            began = time.perf_counter()
            ending = (await ctx.tool(f"{name}-{turn}", name)).unwrap()
            best[name] = min(best[name], (time.perf_counter() - began) * 1e3)
            assert ending["exit_code"] == 0
    return best


async def in_a_worktree(ctx: subflows.Context) -> dict[str, float]:
    return (await ctx.workflow("copy", in_turns, worktree=True)).unwrap()


def main(folder: Path) -> int:
    print("| `true`, through `ctx.tool` | confined | `confine=False` | added | ratio |\n" + "| --- " * 5 + "|")
    worst = 0.0
    for fill in (fill_small, fill_large, fill_larger):
        fill(top := folder / fill.__name__)
        files = commit(top)
        for where, flow in (("in the checkout", in_turns), ("in a worktree", in_a_worktree)):
            best = asyncio.run(subflows.run(flow, model=Instant(), tools=TOOLS, workspace=top))
            confined, bare = best["confined"], best["bare"]
            times = " | ".join(f"{each:.1f} ms" for each in (confined, bare, confined - bare))
            print(f"| {files:,} files, {where} | {times} | {confined / bare:.3g} |", flush=True)
            worst = max(worst, confined - bare)
    return 0 if worst <= TARGET else MISSED


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)))
