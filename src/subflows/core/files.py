"""Reading text files as people save them."""

from __future__ import annotations

import codecs
import io
import tokenize
from collections.abc import Collection
from pathlib import Path

from subflows.core.errors import UsageError

MAX_FILE_BYTES = 64 * 1024 * 1024
PROJECT_FOLDER = ".subflows"

_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


def listed(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """A folder's files of these kinds, without those that editors and systems leave or that start with `_`."""
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise UsageError(f"can't list {folder} ({error.strerror}); check the path and its permissions.") from None
    return [path for path in paths if path.suffix.lower() in suffixes and path.name[0] not in "._~" and path.is_file()]


def read_text(path: Path) -> str:
    return decode(_read(path), str(path))


def read_source(path: Path) -> str:
    """Like `read_text`, and honours a Python file's `coding` line."""
    data = _read(path)
    try:
        encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
        if not encoding.startswith("utf-8"):
            return data.decode(encoding)
    except (SyntaxError, UnicodeError):
        pass
    return decode(data, str(path))


def decode(data: bytes, origin: str) -> str:
    """UTF-8, UTF-16 or UTF-32 by its mark, or else Windows-1252, with every kind of line end as a line feed."""
    marked = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), None)
    for encoding in [marked] if marked else ["utf-8-sig", "cp1252"]:
        try:
            text = data.decode(encoding)
        except UnicodeError:
            continue
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise UsageError(f"{origin} is not a text file. Save it as UTF-8.")


def _read(path: Path) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"can't read {path} ({error.strerror}); check the path and its permissions.") from None
    if len(data) > MAX_FILE_BYTES:
        raise UsageError(f"{path} is over {MAX_FILE_BYTES // 2**20} MB. Pass its path to the workflow, not its text.")
    return data
