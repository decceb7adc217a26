"""Tools with which agents list, read, search and write the files of one folder."""

from __future__ import annotations

import importlib.util
import itertools
import json
import os
import sys
from collections.abc import Callable
from typing import Any

import anyio
from anyio.lowlevel import RunVar

from subflows.core.errors import UsageError
from subflows.tools.folders import Folder

PAGE_CHARACTERS = 20_000
PAGE_FILES = 200
PAGE_MATCHES = 50
SEARCH_SECONDS = 10.0

_SEARCHER = (
    "import json, sys; homes, job = json.load(sys.stdin); sys.path += homes; "
    "from subflows.tools.file_search import answer; answer(*job)"
)
_searches: RunVar[anyio.Semaphore] = RunVar("subflows_searches")


def file_tools(root: str | os.PathLike[str], writable: bool = False) -> list[Callable[..., Any]]:
    """`list_files`, `read_file`, `search_files` and, if `writable`, `write_file`, for `Session(tools=...)`.

    No path or symbolic link leads them out of `root`. They never write into `.subflows` or `.git`.
    """
    folder = Folder(root)

    def list_files(path: str = ".", glob: str | None = None, offset: int = 0) -> str:
        """List the project's files, those in subfolders too.

        Args:
            path: A folder, relative to the project's top. Hidden folders are left out unless named here.
            glob: Only files that match, such as *.py.
            offset: How many files to skip.
        """
        offset = _bounded(offset)
        names = list(itertools.islice(folder.walk(path, glob), offset, offset + PAGE_FILES + 1))
        return _page(names, offset, PAGE_FILES) or "No files."

    def read_file(path: str, line: int = 1, offset: int = 0) -> str:
        """Read a text file of the project. A long one comes in pages.

        Args:
            path: Relative to the project's top.
            line: The line to start at.
            offset: How many characters to skip from there.
        """
        text = folder.read(path)
        lines = text.split("\n", _bounded(line - 1))
        start = len(text) - len(lines[-1]) + _bounded(offset)
        if len(lines) < line or start >= len(text):
            return "[The file ends before that.]" if text else "[The file is empty.]"
        end = start + PAGE_CHARACTERS
        if end >= len(text):
            return text[start:]
        end = text.rfind("\n", start + PAGE_CHARACTERS // 2, end) + 1 or end
        return f"{text[start:end]}\n[{len(text) - end:,} more characters: call again with offset={end} and no line.]"

    async def search_files(pattern: str, path: str = ".", glob: str | None = None, offset: int = 0) -> str:
        """Find the lines that match in the project's text files, as path:line: text.

        Args:
            pattern: A Python regular expression. Begin it with (?i) to ignore case.
            path: A folder or a file, relative to the project's top.
            glob: Only files that match, such as *.py.
            offset: How many matches to skip.
        """
        offset = _bounded(offset)
        found = await _search(str(folder.root), pattern, path, glob, offset, offset + PAGE_MATCHES + 1)
        return _page(found, offset, PAGE_MATCHES) or "No matches."

    def write_file(path: str, content: str) -> str:
        """Create a text file in the project, or replace the whole of one.

        Args:
            path: Relative to the project's top. Missing folders are made.
            content: All of the file's text.
        """
        folder.write(path, content)
        return f"Wrote {len(content):,} characters to {path}."

    readers: list[Callable[..., Any]] = [list_files, read_file, search_files]
    return [*readers, write_file] if writable else readers


def _bounded(number: int) -> int:
    return min(max(number, 0), 2**30)


def _page(lines: list[str], offset: int, size: int) -> str:
    if len(lines) > size:
        lines[size:] = [f"[There are more: call again with offset={offset + size}.]"]
    return "\n".join(lines).encode(errors="backslashreplace").decode()  # a file's name need not be Unicode


def _home_of(package: str) -> str:
    """The folder that a package is imported from."""
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise UsageError(f"the search needs {package}. Run: pip install {package}")
    return os.path.dirname(os.path.dirname(spec.origin))


async def _search(*job: object) -> list[str]:
    if (turns := _searches.get(None)) is None:
        _searches.set(turns := anyio.Semaphore(4))
    homes = [_home_of("subflows"), _home_of("chardet")]  # -S leaves out site-packages
    request = json.dumps([homes, [*job, SEARCH_SECONDS]]).encode()
    async with turns:  # -I keeps the current folder off the path: an agent may have written a module there
        done = await anyio.run_process([sys.executable, "-I", "-S", "-c", _SEARCHER], input=request, check=False)
    if b"Timeout (" in done.stderr:
        raise UsageError(f"the search was stopped after {SEARCH_SECONDS:g} s. Simplify the pattern or narrow the path.")
    if done.returncode:
        raise UsageError(f"the search failed: {done.stderr.decode(errors='replace').strip()[-200:]}")
    found: list[str] | str = json.loads(done.stdout)
    if isinstance(found, str):
        raise UsageError(found)
    return found
