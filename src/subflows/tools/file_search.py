"""Searching a folder. It runs in a process of its own, because nothing can interrupt `re` while it backtracks."""

from __future__ import annotations

import faulthandler
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from subflows.core.errors import UsageError
from subflows.tools.folders import Folder

_WIDTH = 240


def answer(place: list[Any], pattern: str, path: str, glob: str | None, start: int, stop: int, seconds: float) -> None:
    """Print the matches from `start` to `stop` and the count of all as JSON, or the model's mistake as a string."""
    faulthandler.dump_traceback_later(seconds, exit=True)  # ends this process even if the host is gone
    root, allow, store = place
    folder = Folder(Path(root), tuple(allow), store and Path(store))
    try:
        found, total = [], 0
        for total, match in enumerate(_matches(folder, pattern, path, glob), 1):
            if start < total <= stop:
                found.append(match)
        print(json.dumps([found, total]))
    except UsageError as error:
        print(json.dumps(str(error)))


def _matches(folder: Folder, pattern: str, path: str, glob: str | None) -> Iterator[str]:
    try:
        search = re.compile(pattern).search
    except (re.error, OverflowError, RecursionError) as error:
        raise UsageError(f"the pattern is not a regular expression: {error}. Escape ( [ . * with \\.") from None
    alone = folder.resolve(path).exists() and not folder.resolve(path).is_dir()
    rules = folder.rules()
    for name in folder.walk(path, glob):
        try:
            text = folder.read(name, rules)
        except UsageError:
            if alone:
                raise
            continue
        for number, line in enumerate(text.removesuffix("\n").split("\n"), 1):
            if found := search(line):
                begin = max(0, found.start() - _WIDTH // 2) if len(line) > _WIDTH else 0
                yield f"{name}:{number}: {line[begin : begin + _WIDTH]}"
