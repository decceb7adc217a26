"""Word, Excel and PowerPoint files as ZIP archives: which kind one is, and a copy that is safe to give to a library.

The libraries unpack whatever an archive holds, and can't be interrupted. So they only see a copy of bounded size.
"""

from __future__ import annotations

import io
import re
import zipfile
import zlib
from dataclasses import dataclass
from importlib.util import find_spec

from subflows.agents.attachment_text import fair_share
from subflows.core.errors import LimitError, UsageError

DOCX = "application/vnd.openxmlformats-officedocument.wordprocessingml.document"
XLSX = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet"
PPTX = "application/vnd.openxmlformats-officedocument.presentationml.presentation"

MAX_PARTS = 10_000
MAX_XML_BYTES = 32 * 2**20
MAX_SHEET_BYTES = 10 * 2**20  # of all sheets together: some 250,000 cells, which is more text than is ever shown


@dataclass(frozen=True, slots=True)
class _Format:
    main_part: str
    libraries: tuple[str, ...]
    max_elements: int
    """What its library reads in a few seconds."""


FORMATS = {
    DOCX: _Format(r"word/document\d*\.xml", ("mammoth", "markdownify", "lxml"), 300_000),
    XLSX: _Format(r"xl/workbook\.xml", ("openpyxl",), 1_000_000),
    PPTX: _Format(r"ppt/presentation\.xml", ("pptx",), 1_000_000),
}

_SHEET = re.compile(r"xl/worksheets/[^/]+\.xml")
_UNREAD = re.compile(r"xl/(calcChain\.xml|pivotCache/|externalLinks/)")  # often large, and no part of any cell
_UP_TO_LAST_ROW = re.compile(rb".*</(\w+:|)row>", re.DOTALL)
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
            media_type = _media_type(archive.namelist())
            if media_type is not None:
                _check(name, archive, FORMATS[media_type])
            return media_type
    except (UsageError, LimitError):
        raise
    except _DAMAGE:
        raise UsageError(f"can't attach {name!r}: it is a damaged Office file or archive. Save it again.") from None


def _media_type(parts: list[str]) -> str | None:
    for media_type, format in FORMATS.items():
        if any(map(re.compile(format.main_part).fullmatch, parts)):
            return media_type
    return None


def _check(name: str, archive: zipfile.ZipFile, format: _Format) -> None:
    if not all(map(find_spec, format.libraries)):
        raise UsageError(f"can't attach {name!r}: for Office files the host needs pip install 'subflows[documents]'.")
    parts = archive.infolist()
    if any(part.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for part in parts):
        raise zipfile.BadZipFile  # Office writes no others, and zipfile unpacks them without a bound
    whole = [part for part in parts if _is_read(part) and not _SHEET.fullmatch(part.filename)]
    if len(parts) > MAX_PARTS:
        excess = f"{MAX_PARTS:,} parts"
    elif sum(part.file_size for part in whole) > MAX_XML_BYTES:
        excess = f"{MAX_XML_BYTES // 2**20} MB of XML"
    elif sum(_count_elements(_read(archive, part)) for part in whole) > format.max_elements:
        excess = f"{format.max_elements:,} XML elements"
    else:
        return
    raise LimitError(f"can't attach {name!r}: it unpacks to over {excess}. Split it, or export it as text or CSV.")


def _is_read(part: zipfile.ZipInfo) -> bool:
    return part.filename.lower().endswith((".xml", ".rels")) and not _UNREAD.match(part.filename)


def _count_elements(xml: bytes) -> int:
    return xml.count(b"<") - xml.count(b"</")


def _read(archive: zipfile.ZipFile, part: zipfile.ZipInfo, size: int | None = None) -> bytes:
    """Never unpacks more than the archive declares, which a `read` without a size does."""
    with archive.open(part) as file:
        return file.read(part.file_size if size is None else size)


def bounded_copy(content: bytes) -> tuple[io.BytesIO, set[str]]:
    """A file that `identify` took, with its pictures emptied and its long sheets cut, and the parts that were cut."""
    copy, shortened = io.BytesIO(), set()
    with zipfile.ZipFile(io.BytesIO(content)) as archive, zipfile.ZipFile(copy, "w") as target:
        parts = {part.filename: part for part in archive.infolist()}
        sheets = {name: part.file_size for name, part in parts.items() if _SHEET.fullmatch(name)}
        share = fair_share(list(sheets.values()), MAX_SHEET_BYTES)
        for name, part in parts.items():
            if share is not None and sheets.get(name, 0) > share:
                target.writestr(name, _whole_rows(_read(archive, part, share)))
                shortened.add(name)
            else:
                target.writestr(name, _read(archive, part) if _is_read(part) else b"")
    return copy, shortened


def _whole_rows(start: bytes) -> bytes:
    """The start of a sheet's XML, closed after its last whole row."""
    rows = _UP_TO_LAST_ROW.match(start)
    if rows is None:
        return b"<worksheet/>"
    return b"%s</%ssheetData></%sworksheet>" % (rows[0], rows[1], rows[1])
