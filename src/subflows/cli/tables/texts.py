"""The lines of a text file that may be too large for memory."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from subflows.core.errors import UsageError
from subflows.core.files import decode_exactly

_BLOCK = 2**18


def encoding_of(path: Path, given: str | None) -> str:
    """The first lines that are not ASCII decide."""
    lines_before = 0
    with open(path, "rb") as file:
        is_wide = b"\0" in file.read(4)
        file.seek(0)
        while block := file.read(_BLOCK) + file.readline():
            if is_wide:
                return decode_exactly(block + file.read(len(block) % 2), str(path), given)[1]
            if not block.isascii():
                with contextlib.suppress(UnicodeDecodeError):  # whatever a web page in some cell declares
                    block.decode()
                    return "utf-8"
                return decode_exactly(b"\n" * lines_before + block, str(path), given)[1]
            lines_before += block.count(b"\n")
    return "utf-8"


def lines_of(path: Path, encoding: str) -> Iterator[str]:
    """With their own line ends."""
    number = 0
    with open(path, encoding=encoding, errors="surrogateescape", newline="") as file:
        try:
            for number, line in enumerate(file, 1):
                line.encode()  # fails for a byte that was escaped
                yield line.removeprefix("\ufeff") if number == 1 else line
        except UnicodeError:
            raise UsageError(
                f"{path}, line {number}: it has a byte that its encoding, {encoding}, lacks. "
                "Correct that, or save the file as UTF-8."
            ) from None
