"""The CPU of `search_files` on 20,000 files, beside ripgrep's. Run: python benchmarks/search.py"""

import asyncio
import itertools
import resource
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path

from measure import MISSED, heading, row

import subflows

FILES, ROUNDS = 20_000, 5
TARGET = 3
SEARCHES = {
    "a rare name": (r"class BaseModel\b", None),
    "either of two words, in any case": (r"(?i)fixme|deadlock", None),
    "a name, with a glob": (r"\w+Timeout\(", "**/*.{py,pyi}"),
    "a word that most files have": (r"^import \w+$", None),
    "no literal text": (r"[0-9a-f]{40}", None),
}


def fill(top: Path) -> None:
    sources = sorted(Path(sysconfig.get_path("purelib")).glob("*/**/*.py"))
    for number, source in zip(range(FILES), itertools.cycle(sources)):
        copy = top / f"copy{number // len(sources)}" / source.relative_to(sysconfig.get_path("purelib"))
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, copy)
    kinds = ("*.out{}", "cache{}/", "/built{}", "notes{}.txt")
    patterns = [kind.format(number) for kind in kinds for number in range(25)]
    (top / ".gitignore").write_text("\n".join([*patterns, "node_modules"]))  # so that both search the same files
    subprocess.run(["git", "init", "-q", top], check=True)


def cpu_of(search: Callable[[], int]) -> tuple[float, int]:
    """Of this process and its children, in milliseconds, and the count of matches."""

    def used() -> float:
        usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        return sum(usage.ru_utime + usage.ru_stime for usage in usages)

    before, count = used(), search()
    return (used() - before) * 1e3, count


def compare(top: Path, pattern: str, glob: str | None) -> tuple[float, float]:
    async def search(ctx: subflows.Context) -> int:
        return len((await ctx.tool("search", "search_files", {"pattern": pattern, "glob": glob})).unwrap())

    def ours() -> int:
        return asyncio.run(subflows.run(search, model=subflows.testing.FakeModel(), tools=subflows.file_tools(top)))

    def ripgrep() -> int:
        command = ["rg", "--no-config", "--crlf", "-n", *(["-g", glob] if glob else []), "-e", pattern, "."]
        return subprocess.run(command, cwd=top, capture_output=True, check=True).stdout.count(b"\n")

    rounds = [(cpu_of(ours), cpu_of(ripgrep)) for _ in range(ROUNDS)]
    (our_time, our_count), (its_time, its_count) = map(min, zip(*rounds, strict=True))
    assert our_count == its_count, (pattern, our_count, its_count)
    return our_time, its_time


def main(top: Path) -> int:
    version = " ".join(subprocess.check_output(["rg", "--version"], text=True).split()[:2])
    fill(top)
    heading()
    worst = 0.0
    for what, (pattern, glob) in SEARCHES.items():
        ours, baseline = compare(top, pattern, glob)
        row(what, ours, baseline, "ms", version)
        worst = max(worst, ours / baseline)
    return 0 if worst <= TARGET else MISSED


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)))
