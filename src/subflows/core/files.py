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
_WESTERN_LOOKALIKES = tuple(f"iso8859-{part}" for part in (3, 4, 10, 13, 14, 15, 16))
"""These are rare, and a Windows-1252 file with a few accents can pass for them."""
_UNDECLARED = ("text/plain", "application/octet-stream")
"""What chardet calls a file that has no signature, and no `coding` line or `charset`."""
_LEAST_CONFIDENCE = 0.05
"""Below this, chardet has seen too few words to tell `£` from `Ł`."""


class NotText(UsageError):
    """The file is binary, so no encoding would help."""


def listed(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """A folder's files of these kinds, without those that editors and systems leave or that start with `_`."""
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise UsageError(f"can't list {folder} ({error.strerror}); check the path and its permissions.") from None
    return [path for path in paths if path.suffix.lower() in suffixes and path.name[0] not in "._~" and path.is_file()]


def read_text(path: Path, encoding: str | None = None) -> str:
    return decode(_read(path), str(path), encoding)


def checked_encoding(encoding: str | None) -> str | None:
    if encoding is None:
        return None
    try:
        "a".encode(encoding)  # unlike `lookup`, this refuses codecs such as base64
    except (LookupError, TypeError, ValueError):
        raise UsageError(f'there is no text encoding {encoding!r:.100}. Give one such as "cp1252".') from None
    return codecs.lookup(encoding).name


def decode(data: bytes, origin: str, encoding: str | None = None) -> str:
    """The text, with every kind of line end as a line feed."""
    text, _ = decode_exactly(data, origin, encoding)
    return with_line_feeds(text)


def with_line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def decode_exactly(data: bytes, origin: str, encoding: str | None = None) -> tuple[str, str]:
    """The text and its encoding. `encoding` is for text that is not Unicode, and does not declare its own."""
    import chardet

    found = chardet.detect(  # without the ISO family, its files would pass for their Windows look-alikes
        data,
        encoding_era=chardet.EncodingEra.MODERN_WEB | chardet.EncodingEra.LEGACY_ISO,
        max_bytes=len(data) + 1,
        prefer_superset=True,
        exclude_encodings=_ASCII_LOOKALIKES + _WESTERN_LOOKALIKES,
        no_match_encoding=None,
    )
    name = found["encoding"] or "utf-8"  # it names none for a log that is full of colour codes
    is_unicode = data.isascii() or (found["encoding"] or "").lower().startswith("utf")
    if not is_unicode and found["mime_type"] in _UNDECLARED:
        if b"\0" in data and not (encoding or "").startswith(("utf-16", "utf-32")):
            raise _not_text(origin)
        if _is_damaged_utf8(data, is_in_doubt=encoding is None):
            name = "utf-8"
        elif encoding is not None:
            name = encoding
        elif found["confidence"] < _LEAST_CONFIDENCE or found["encoding"] is None:
            raise _ambiguous(data, origin)
    try:
        text = data.decode(name)
    except UnicodeDecodeError as error:
        if b"\0" in data or (found["encoding"] is None and found["mime_type"] not in _UNDECLARED):
            raise _not_text(origin) from None
        place = _place(data, error.start)
        raise UsageError(f"{origin} has a byte that its encoding, {name}, lacks: {place}. Correct that.") from None
    if "\0" in text:
        raise _not_text(origin)
    return text, name


def _is_damaged_utf8(data: bytes, *, is_in_doubt: bool) -> bool:
    """Any other encoding would take its stray bytes, and garble all its other accents."""
    whole = data.decode(errors="ignore")
    accents = len(whole) - len(whole.encode("ascii", "ignore"))
    strays = len(data) - len(whole.encode())
    return accents > strays or (accents == strays and is_in_doubt)


def _not_text(origin: str) -> NotText:
    return NotText(f"{origin} is not a text file. Save it as UTF-8.")


def _ambiguous(data: bytes, origin: str) -> UsageError:
    first = data.decode("ascii", "replace").index("\ufffd")
    return UsageError(
        f"{origin} is not UTF-8, and its encoding can't be told from its text ({_place(data, first)}). Save it as "
        'UTF-8, or name the encoding. For Western text from Windows, that is --encoding cp1252, or encoding="cp1252".'
    )


def _place(data: bytes, at: int) -> str:
    line = data.count(b"\n", 0, at) + 1
    return f"0x{data[at]:02X} in line {line}"


def _read(path: Path) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"can't read {path} ({error.strerror}); check the path and its permissions.") from None
    if len(data) > MAX_FILE_BYTES:
        raise UsageError(f"{path} is over {MAX_FILE_BYTES // 2**20} MB. Pass its path to the workflow, not its text.")
    return data
