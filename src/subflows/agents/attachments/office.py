"""Word, Excel and PowerPoint files: which kind one is, and its text, checked against all of its parts."""

from __future__ import annotations

import io
import pkgutil
import re
import zipfile
import zlib
from collections.abc import Iterator
from importlib.util import find_spec
from typing import NamedTuple

from subflows.agents.attachments.check import checked, unmarked
from subflows.agents.attachments.package import SHEET, Package, read_part
from subflows.agents.attachments.text import Extract, Reading, TooMuch
from subflows.core.errors import LimitError, UsageError, how_to_install

MAX_PARTS = 10_000
MAX_XML_BYTES = 32 * 2**20
MAX_ELEMENTS = 1_000_000


class _Format(NamedTuple):
    main_part: str
    converter: str
    note: str


FORMATS = {
    "application/vnd.openxmlformats-officedocument.wordprocessingml.document": _Format(
        r"word/document\d*\.xml",
        "subflows.agents.attachments.word:blocks",
        "This is the document's text, without its pictures or layout.",
    ),
    "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet": _Format(
        r"xl/workbook\.xml",
        "subflows.agents.attachments.sheets:blocks",
        "The cells' values are given as CSV, without empty rows.",
    ),
    "application/vnd.openxmlformats-officedocument.presentationml.presentation": _Format(
        r"ppt/presentation\.xml",
        "subflows.agents.attachments.slides:blocks",
        "This is the slides' text, without their pictures or layout.",
    ),
}

_LIBRARIES = ("lxml", "markdownify", "openpyxl")
_UNREAD = re.compile(r"xl/(calcChain\.xml|pivotCache/|externalLinks/)")  # often large, and no part of any cell
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError)


def identify(name: str, content: bytes) -> str | None:
    """The media type of an Office file, or `None` for anything else. Raises if it is one that can't be read."""
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        raise UsageError(
            f"can't attach {name!r}: it is an Office file in an old format, or has a password. "
            "Save it as .docx, .xlsx or .pptx, without a password."
        )
    if not content.startswith(b"PK\x03\x04"):
        return None
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            media_type, _ = _main_part(archive)
            if media_type is not None:
                _check(name, archive)
            return media_type
    except (UsageError, LimitError):
        raise
    except _DAMAGE:
        raise UsageError(f"can't attach {name!r}: it is a damaged Office file or archive. Save it again.") from None


def _main_part(archive: zipfile.ZipFile) -> tuple[str | None, str]:
    for media_type, format in FORMATS.items():
        if part := next(filter(re.compile(format.main_part).fullmatch, archive.namelist()), None):
            return media_type, part
    return None, ""


def _check(name: str, archive: zipfile.ZipFile) -> None:
    if not all(map(find_spec, _LIBRARIES)):
        raise UsageError(
            f"can't attach {name!r}: for Office files the host needs more packages. {how_to_install('documents')}"
        )
    parts = archive.infolist()
    if any(part.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for part in parts):
        raise zipfile.BadZipFile  # Office writes no others, and zipfile unpacks them without a bound
    whole = [part for part in parts if _is_read_whole(part.filename)]
    if len(parts) > MAX_PARTS:
        excess = f"{MAX_PARTS:,} parts"
    elif sum(part.file_size for part in whole) > MAX_XML_BYTES:
        excess = f"{MAX_XML_BYTES // 2**20} MB of XML"
    elif sum(_count_elements(read_part(archive, part)) for part in whole) > MAX_ELEMENTS:
        excess = f"{MAX_ELEMENTS:,} XML elements"
    else:
        return
    raise LimitError(f"can't attach {name!r}: it unpacks to over {excess}. Split it, or export it as text or CSV.")


def _is_read_whole(part: str) -> bool:
    return part.lower().endswith((".xml", ".rels", ".vml")) and not _UNREAD.match(part) and not SHEET.fullmatch(part)


def _count_elements(xml: bytes) -> int:
    return xml.count(b"<") - xml.count(b"</")


def from_office(content: bytes, reading: Reading) -> Extract:
    """Takes a file that `identify` took."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        media_type, main = _main_part(archive)
        assert media_type is not None
        package = Package(archive, main, reading, _embedded)
        converted: Iterator[str] = pkgutil.resolve_name(FORMATS[media_type].converter)(package)
        blocks = []
        try:
            for block in converted:
                blocks.append(block)
            text = checked("".join(blocks), package.pieces(), reading.cuts)
        except TooMuch as why:
            text = unmarked("".join(blocks))
            reading.cuts.append(f"{why}, so the rest is left out.")
    return reading.extract(re.sub(r"\n{3,}", "\n\n", text).strip("\n"), FORMATS[media_type].note)


def _embedded(content: bytes, reading: Reading) -> str | None:
    try:
        is_office = identify("", content) is not None
    except (UsageError, LimitError):
        return None
    return from_office(content, reading).text if is_office else None
