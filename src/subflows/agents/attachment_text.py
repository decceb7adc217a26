"""The text of an attachment, with a note on whatever is missing from it."""

from __future__ import annotations

import io
import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass

import anyio.from_thread

from subflows.core.files import decode

MAX_CHARACTERS = 400_000
READING_SECONDS = 20.0

# Without a handler, Python prints each of pypdf's remarks on a sloppy file.
logging.getLogger("pypdf").addHandler(logging.NullHandler())


@dataclass(frozen=True, slots=True)
class Extract:
    text: str
    note: str = ""
    """What holds for every file of its kind. Only the model is told."""
    cuts: tuple[str, ...] = ()
    """What is missing from this file. The user is told too."""
    pages: int = 0
    """Of a PDF that a provider can open too."""

    def within(self, size: int | None) -> Extract:
        """With at most `size` bytes of the text."""
        if size is None or len(encoded := self.text.encode()) <= size:
            return self
        text = encoded[:size].decode(errors="ignore")
        cut = f"Cut here to fit this model's context: only the first {len(text):,} characters are shown."
        return Extract(text, self.note, (cut, *self.cuts))

    def with_notes(self) -> str:
        notes = [f"[{note}]" for note in (*self.cuts, self.note) if note]
        return "\n".join(filter(None, [self.text.rstrip("\n"), *notes]))


class Deadline:
    """Bounds the reading of one file, in one of anyio's worker threads."""

    def __init__(self) -> None:
        self._end = time.monotonic() + READING_SECONDS

    def check(self, *_: object) -> None:
        """Raises `TimeoutError` when the time is up, and a cancellation when nobody waits any longer."""
        anyio.from_thread.check_cancelled()
        if time.monotonic() >= self._end:
            raise TimeoutError


def unreadable(why: str) -> Extract:
    return Extract("", cuts=(why,))


def unseen_pictures(count: int) -> list[str]:
    if not count:
        return []
    return ["1 picture is not shown." if count == 1 else f"{count:,} pictures are not shown."]


def capped(text: str, note: str, cuts: Sequence[str] = ()) -> Extract:
    if len(text) > MAX_CHARACTERS:
        cuts = [f"Cut: the last {len(text) - MAX_CHARACTERS:,} characters are left out.", *cuts]
    return Extract(text[:MAX_CHARACTERS], note, tuple(cuts))


def fair_share(sizes: list[int], room: int) -> int | None:
    """The size to cut at so that all fit: short ones stay whole, and long ones split what is left."""
    for done, size in enumerate(sorted(sizes)):
        if size > (share := room // (len(sizes) - done)):
            return share
        room -= size
    return None


def from_text(content: bytes) -> Extract:
    text = decode(content, "the attachment")
    return capped(text, "" if text.strip() else "The file is empty.")


def from_pdf(content: bytes, count_only: bool) -> Extract:
    """Call it in one of anyio's worker threads."""
    import pypdf

    check = Deadline().check
    try:
        reader = pypdf.PdfReader(io.BytesIO(content))
        count = len(reader.pages)
    except pypdf.errors.FileNotDecryptedError:
        return unreadable("This PDF can't be read: it needs a password.")
    except Exception as error:  # pypdf raises all sorts for a damaged file
        locked = isinstance(error, pypdf.errors.DependencyError)
        why = "its encryption needs pypdf[crypto]" if locked else "it is damaged"
        return unreadable(f"This PDF can't be read: {why}.")
    if count_only:
        return Extract("", pages=0 if reader.is_encrypted else count)

    texts: list[str] = []
    cuts: list[str] = []
    unread: list[int] = []
    length = 0
    for number in range(1, count + 1):
        try:
            check()
            text = reader.pages[number - 1].extract_text(visitor_operand_before=check).strip()
        except TimeoutError:
            cuts.append(f"Cut: reading took too long, and stopped at page {number} of {count}.")
            break
        except Exception:
            text = "[This page is damaged.]"
            unread.append(number)
        if not text:
            unread.append(number)
        texts.append(f"[Page {number}]\n{text or '[No text on this page. It may be a scan.]'}")
        length += len(texts[-1]) + 2
        if length > MAX_CHARACTERS:
            cuts.append(f"Cut: all after this point in page {number} of {count} is left out.")
            break
    text = "\n\n".join(texts)[:MAX_CHARACTERS].encode(errors="replace").decode()
    if unread:
        pages = ", ".join(map(str, unread[:10])) + (f" and {len(unread) - 10:,} more" if len(unread) > 10 else "")
        cuts.append(f"Pages that are scanned, blank or damaged are not shown: {pages}.")
    return Extract(text, "This is only the PDF's text, without its pictures or layout.", tuple(cuts))
