"""Reading text files as people save them."""

from __future__ import annotations

import codecs
from collections.abc import Collection
from pathlib import Path

from subflows.core.errors import UsageError

MAX_FILE_BYTES = 64 * 1024 * 1024
PROJECT_FOLDER = ".subflows"

_ASCII_LOOKALIKES = ("utf-7", "hz")
"""Nobody saves files in these, and plain ASCII such as `a+AGE-` can pass for them."""


def listed(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """A folder's files of these kinds, without those that editors and systems leave or that start with `_`."""
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise UsageError(f"can't list {folder} ({error.strerror}); check the path and its permissions.") from None
    return [path for path in paths if path.suffix.lower() in suffixes and path.name[0] not in "._~" and path.is_file()]


def read_text(path: Path) -> str:
    return decode(_read(path), str(path))


def checked_encoding(encoding: str | None) -> str | None:
    try:
        return None if encoding is None else b"".decode(encoding) or codecs.lookup(encoding).name
    except (LookupError, TypeError, ValueError):
        raise UsageError(f'there is no text encoding {encoding!r:.100}. Give one such as "cp1252".') from None


def decode(data: bytes, origin: str, encoding: str | None = None) -> str:
    """The text, with every kind of line end as a line feed."""
    text, _ = decode_exactly(data, origin)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def decode_exactly(data: bytes, origin: str) -> tuple[str, str]:
    """The text and its encoding. chardet honours a BOM and a Python `coding` line."""
    import chardet

    found = chardet.detect(data, max_bytes=len(data) + 1, prefer_superset=True, exclude_encodings=_ASCII_LOOKALIKES)
    encoding = found["encoding"] or "utf-8"  # it names none for a log that is full of colour codes
    try:
        text = data.decode(encoding)
    except UnicodeError:
        raise _not_text(origin) from None
    if "\0" in text:
        raise _not_text(origin)
    return text, encoding


def _not_text(origin: str) -> UsageError:
    return UsageError(f"{origin} is not a text file. Save it as UTF-8.")


def _read(path: Path) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"can't read {path} ({error.strerror}); check the path and its permissions.") from None
    if len(data) > MAX_FILE_BYTES:
        raise UsageError(f"{path} is over {MAX_FILE_BYTES // 2**20} MB. Pass its path to the workflow, not its text.")
    return data
