"""Searching a folder. It runs in a process of its own, because nothing can interrupt `re` while it backtracks."""

from __future__ import annotations

import codecs
import contextlib
import faulthandler
import itertools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from subflows.core import files
from subflows.core.errors import UsageError
from subflows.tools.files.folders import Folder
from subflows.tools.files.literals import Literals
from subflows.tools.files.walks import Walk

_MAX_ANSWER = 64 * 2**20
_LARGE, _HEAD = 2**20, 2**13
"""A large file is read only if its head may be text."""


def answer(place: list[Any], job: list[Any], seconds: float) -> None:
    """Print as JSON what `_found` gives, or the model's mistake as a string."""
    faulthandler.dump_traceback_later(seconds, exit=True)  # ends this process even if the host is gone
    root, allow, store, original, encoding = place
    folder = Folder(Path(root), tuple(allow), store and Path(store), original and Folder(Path(original)), encoding)
    try:
        print(json.dumps(_found(folder, *job)))
    except UsageError as error:
        print(json.dumps(str(error)))


def _found(
    folder: Folder, pattern: str, path: str, glob: str | None, start: int, stop: int, width: int | None
) -> tuple[list[str], int, list[str]]:
    """The matches from `start` to `stop`, cut to `width`; the count of all; and what was skipped."""
    try:
        search, literals = re.compile(pattern).search, Literals(pattern, folder.encoding)
    except (re.error, OverflowError, RecursionError) as error:
        raise UsageError(f"the pattern is not a regular expression: {error}. Escape ( [ . * with \\.") from None
    walk = Walk(folder, path, glob)
    found, total, size = [], 0, 0
    for name, text in _texts(folder, walk, literals):
        numbers, lines = literals.lines_to_try(text)
        matches = list(itertools.compress(zip(numbers, lines, strict=False), map(search, lines)))
        for number, line in matches[max(start - total, 0) : max(stop - total, 0)]:
            if width is not None and len(line) > width and (match := search(line)):
                line = _around(line, match.start(), width)
            found.append(f"{name}:{number}: {line}")
            size += len(line)
        if size > _MAX_ANSWER:
            raise UsageError(f"the matches are over {_MAX_ANSWER // 2**20} MB. Narrow the path, glob or pattern.")
        total += len(matches)
    return found, total, walk.skipped


def _around(line: str, at: int, width: int) -> str:
    begin = max(0, min(at - width // 2, len(line) - width))
    rest = len(line) - begin - width
    before = f"[{begin:,} characters cut] " if begin else ""
    after = f" [{rest:,} characters cut]" if rest else ""
    return before + line[begin : begin + width] + after


def _texts(folder: Folder, walk: Walk, literals: Literals) -> Iterator[tuple[str, str]]:
    """Of the files that may hold a match. Those that can't be read are noted in the walk."""
    for name in walk:
        try:
            data = _bytes_of(folder, name)
            if walk.is_one_file or literals.may_match(data):
                yield name, _text_of(data, name, folder.encoding)
        except UsageError as error:
            if walk.is_one_file:
                raise
            if not isinstance(error, files.NotText) and os.path.lexists(folder.root / name):
                walk.skipped.append(str(error))


def _bytes_of(folder: Folder, name: str) -> bytes:
    descriptor, size = folder.open_listed(name)
    try:
        head = b""
        if size > _LARGE:
            _refuse_binary(head := os.read(descriptor, _HEAD), name, folder.encoding)
        if size > files.MAX_FILE_BYTES:
            raise UsageError(f"{name!r} is over {files.MAX_FILE_BYTES // 2**20} MB, too large to search.")
        data = head + os.read(descriptor, size)
        while len(data) < size and (more := os.read(descriptor, size)):
            data += more
        return data
    except OSError as error:
        raise UsageError(f"can't read {name!r}: {error.strerror}.") from None
    finally:
        os.close(descriptor)


def _refuse_binary(head: bytes, name: str, encoding: str | None) -> None:
    """Any other complaint may be about the place where the head was cut."""
    try:
        if b"\0" in head and not head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            _text_of(head, name, encoding)
    except files.NotText:
        raise
    except UsageError:
        pass


def _text_of(data: bytes, name: str, encoding: str | None) -> str:
    """Plain UTF-8 is spared chardet, which is slower than the search. A log is text even if a crash left NULs."""
    first_nul = data.find(b"\0")
    may_be_iso_2022 = b"\x1b" in data and b"\x1b$" in data  # one byte is found ten times faster
    if not may_be_iso_2022 and (first_nul < 0 or data.find(b"\n", 1, first_nul) > 0):
        with contextlib.suppress(UnicodeError):
            return files.with_line_feeds(data.decode().removeprefix("\ufeff"))
    return files.decode(data, repr(name), encoding)
