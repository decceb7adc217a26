"""Reading a patch in git's format, and applying one file's part of it in its exact place."""

from __future__ import annotations

import base64
import codecs
import os
import re
import zlib
from dataclasses import dataclass, field

from subflows.core.errors import UsageError
from subflows.tools.git import blob_id

MAX_FILE_BYTES = 2**30
"""That a binary part may unpack to."""

_LINES = re.compile(rb"[^\n]*\n|[^\n]+")
_HUNK = re.compile(rb"@@ -(\d{1,10})(?:,(\d{1,10}))? \+\d+(?:,(\d{1,10}))? @@")
_INDEX = re.compile(r"index ([0-9a-f]{7,64})\.\.([0-9a-f]{7,64})(?: (.*))?")
_QUOTED = re.compile(r'"((?:[^"\\]|\\.)*)"')
_IGNORED_HEADERS = ("similarity index ", "dissimilarity index ", "index ")


@dataclass(slots=True)
class Hunk:
    start: int
    """How many lines of the old file come before it."""
    old: list[bytes] = field(default_factory=list)
    new: list[bytes] = field(default_factory=list)
    is_at_the_end: bool = False
    written: list[bytes] = field(default_factory=list)
    """Its header and its lines, as the patch has them."""


@dataclass(slots=True)
class Change:
    """One file's. `old` is `None` if the file is new, and `new` is if it is deleted."""

    old: str | None = None
    new: str | None = None
    old_mode: str = ""
    new_mode: str = ""
    old_id: str = ""
    """git's id of the content that it was made from, or the start of that, if the patch says."""
    new_id: str = ""
    is_copy: bool = False
    hunks: list[Hunk] = field(default_factory=list)
    literal: bytes | None = None
    delta: bytes | None = None

    @property
    def is_binary(self) -> bool:
        return self.literal is not None or self.delta is not None

    def applied_to(self, data: bytes) -> bytes | None:
        """`None` unless each hunk fits at its own line. A binary change trusts that `data` is its base."""
        if self.delta is not None:
            return _with_delta(data, self.delta)
        return _with_hunks(data, self.hunks) if self.literal is None else self.literal

    def is_in(self, data: bytes) -> bool:
        """Whether each hunk's result stands where the hunk would have put it."""
        backwards, shift = [], 0
        for hunk in self.hunks:
            backwards.append(Hunk(hunk.start + shift, hunk.new, hunk.old, hunk.is_at_the_end))
            shift += len(hunk.new) - len(hunk.old)
        return _with_hunks(data, backwards) is not None


def parse(patch: str) -> list[Change]:
    """Text around the changes, such as a mail's or a Markdown fence, is skipped."""
    try:
        return _Parser(patch).changes()
    except (ValueError, zlib.error) as error:
        raise UsageError(f"this is no patch ({error}). Give the `diff` of a worktree's result.") from None


class _Parser:
    def __init__(self, patch: str) -> None:
        data = patch.encode().removeprefix(codecs.BOM_UTF8)
        has_crlf_header = re.search(rb"^(diff --git|@@ -\S+ \+\S+) [^\n]*\r\n", data, re.MULTILINE)
        if has_crlf_header and b"\n" not in data.replace(b"\r\n", b""):
            data = data.replace(b"\r\n", b"\n")  # it was saved on Windows
        self._lines: list[bytes] = _LINES.findall(data.removesuffix(b"\n") + b"\n")
        self._at = 0

    def _peek(self, ahead: int = 0) -> bytes:
        return self._lines[self._at + ahead] if self._at + ahead < len(self._lines) else b""

    def _next(self) -> bytes:
        self._at += 1
        return self._peek(-1)

    def _is_at_names(self) -> bool:
        return self._peek().startswith(b"--- ") and self._peek(1).startswith(b"+++ ")

    def changes(self) -> list[Change]:
        changes = []
        while line := self._peek():
            if line.startswith(b"diff --git ") or self._is_at_names():
                changes.append(self._change())
            elif line.startswith((b"@@ ", b"Binary files ", b"diff --cc ", b"diff --combined ")):
                raise ValueError(f"line {self._at + 1} can't be applied: {line[:80].decode(errors='replace').strip()}")
            else:
                self._next()
        return changes

    def _change(self) -> Change:
        change, is_gits = Change(), self._peek().startswith(b"diff --git ")
        if is_gits:
            change.old = change.new = _name_in_title(_text(self._next()).removeprefix("diff --git "))
            while _read_header(change, _text(self._peek())):
                self._next()
        if self._is_at_names():
            old, new = (_name_after_dashes(_text(self._next())) for _ in range(2))
            if not is_gits and old and new:
                old = new = min(new, old, key=len)  # as in `diff -u a.txt.orig a.txt`
            change.old, change.new = old, new
            while self._peek().startswith(b"@@ "):
                change.hunks.append(self._hunk())
            if not change.hunks:
                raise ValueError(f"line {self._at + 1} should begin a hunk")
        elif self._peek().startswith(b"GIT binary patch"):
            self._next()
            self._read_binary(change)
        elif is_gits and _needs_content(change) and not self._peek().startswith(b"Binary files "):
            raise ValueError(f"the change that ends at line {self._at} is cut short")
        if "" in (change.old, change.new) or change.old is change.new is None:
            raise ValueError(f"the change that ends at line {self._at} names no file")
        return change

    def _hunk(self) -> Hunk:
        first, header = self._at, _HUNK.match(self._next())
        if header is None:
            raise ValueError(f"line {self._at} has no line numbers")
        start, old_count, new_count = (int(number or 1) for number in header.groups())
        if old_count:
            start = max(start - 1, 0)
        hunk, marks = Hunk(start), b""
        while len(hunk.old) < old_count or len(hunk.new) < new_count:
            line = self._next()
            mark, text = (b" ", line) if line == b"\n" else (line[:1], line[1:])
            if self._peek().startswith(b"\\"):  # no newline at the end of the file
                text = text.removesuffix(b"\n")
                self._next()
            if mark not in (b" ", b"-", b"+"):
                raise ValueError(f"the hunk before line {self._at} has fewer lines than its header says")
            if mark != b"+":
                hunk.old.append(text)
            if mark != b"-":
                hunk.new.append(text)
            marks = marks[:1] + mark
        hunk.written = self._lines[first : self._at]
        while self._peek().isspace():
            self._next()
        goes_on = self._peek().startswith((b"+", b"-", b" ")) and self._peek() != b"-- \n" and not self._is_at_names()
        if goes_on or (len(hunk.old), len(hunk.new)) != (old_count, new_count):
            raise ValueError(f"the hunk at line {self._at} has more lines than its header says")
        hunk.is_at_the_end = marks in (b" +", b" -")  # it has context, but none after it
        return hunk

    def _read_binary(self, change: Change) -> None:
        kind, size = self._next().split()
        packed = bytearray()
        while line := self._next().strip():
            length = line[0] - 64 if line[:1].isupper() else line[0] - 70
            packed += base64.b85decode(line[1:])[:length]
        if int(size) > MAX_FILE_BYTES:
            raise ValueError(f"it has a file of over {MAX_FILE_BYTES // 2**30} GB")
        data = zlib.decompressobj().decompress(packed, int(size) + 1)
        if len(data) != int(size) or kind not in (b"literal", b"delta"):
            raise ValueError(f"the binary part that ends at line {self._at} is damaged")
        if kind == b"literal":
            change.literal = data
        else:
            change.delta = data


def _read_header(change: Change, line: str) -> bool:
    """Returns False if the line is none."""
    match line.split(" ", 2):
        case ["old", "mode", mode]:
            change.old_mode = mode
        case ["new", "mode", mode]:
            change.new_mode = mode
        case ["new", "file", mode] if mode.startswith("mode "):
            change.old, change.new_mode = None, mode[5:]
        case ["deleted", "file", mode] if mode.startswith("mode "):
            change.new, change.old_mode = None, mode[5:]
        case ["rename" | "copy" as verb, "from", name]:
            change.old, change.is_copy = _unquoted(name), verb == "copy"
        case ["rename" | "copy", "to", name]:
            change.new = _unquoted(name)
        case _ if index := _INDEX.fullmatch(line):
            change.old_id, change.new_id = index[1], index[2]
            if index[3]:
                change.old_mode = change.new_mode = index[3]
        case _:
            return line.startswith(_IGNORED_HEADERS)
    return True


def _needs_content(change: Change) -> bool:
    """Whether its headers alone don't say all, as they do for a rename, a new mode or an empty file."""
    if change.old_id:
        empty = ("0" * 64, blob_id(b"", "sha1"), blob_id(b"", "sha256"))
        ids = {change.old_id, change.new_id}
        return len(ids) > 1 and not all(any(each.startswith(id) for each in empty) for id in ids)
    return change.old == change.new and change.old_mode == change.new_mode


def _text(line: bytes) -> str:
    return line.decode().rstrip("\r\n ")


def _unquoted(name: str) -> str:
    quoted = _QUOTED.match(name)
    return name if quoted is None else os.fsdecode(quoted[1].encode().decode("unicode_escape").encode("latin-1"))


def _without_prefix(name: str) -> str:
    return name.partition("/")[2] or name


def _name_after_dashes(line: str) -> str | None:
    name = _unquoted(line[4:].partition("\t")[0])
    return None if name == "/dev/null" else _without_prefix(name)


def _name_in_title(names: str) -> str:
    """Empty if the two differ, and then later lines give them."""
    old, new = (_without_prefix(_unquoted(half)) for half in (names[: len(names) // 2], names[len(names) // 2 + 1 :]))
    return old if old == new else ""


def _with_hunks(data: bytes, hunks: list[Hunk]) -> bytes | None:
    lines: list[bytes] = _LINES.findall(data)
    made, at = [], 0
    for hunk in hunks:
        end = hunk.start + len(hunk.old)
        fits = at <= hunk.start and end <= len(lines) and lines[hunk.start : end] == hunk.old
        if not fits or (hunk.is_at_the_end and end < len(lines)):
            return None
        made += lines[at : hunk.start] + hunk.new
        at = end
    made += lines[at:]
    return b"".join(made) if all(line.endswith(b"\n") for line in made[:-1]) else None


def _with_delta(base: bytes, delta: bytes) -> bytes | None:
    """A delta is the two sizes, and then orders to copy from the base or to insert what follows."""
    orders, made = iter(delta), bytearray()

    def size() -> int:
        number, shift = 0, 0
        while (byte := next(orders, 0)) & 0x80 and shift < 64:
            number, shift = number | (byte & 0x7F) << shift, shift + 7
        return number | byte << shift

    old_size, new_size = size(), size()
    for order in orders:
        if order & 0x80:
            given = bytes(next(orders, 0) if order >> bit & 1 else 0 for bit in range(7))
            start, length = int.from_bytes(given[:4], "little"), int.from_bytes(given[4:], "little") or 2**16
            made += base[start : start + length]
        else:
            made += bytes(next(orders, 0) for _ in range(order))
        if len(made) > min(new_size, MAX_FILE_BYTES):
            return None
    return bytes(made) if (old_size, new_size) == (len(base), len(made)) else None
