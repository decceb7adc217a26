"""The text of an attachment, with a note on whatever is missing from it."""

from __future__ import annotations

import io
import logging
import time
from dataclasses import dataclass

import anyio.from_thread

from subflows.core.files import decode

MAX_CHARACTERS = 400_000
PDF_SECONDS = 20.0

# Without a handler, Python prints each of pypdf's remarks on a sloppy file.
logging.getLogger("pypdf").addHandler(logging.NullHandler())


@dataclass(frozen=True, slots=True)
class Extract:
    text: str
    note: str = ""
    pages: int = 0
    """Of a PDF that a provider can open too."""

    def within(self, size: int | None) -> str:
        """At most `size` bytes of the text, and the notes."""
        text, notes = self.text, [self.note]
        if size is not None and len(encoded := text.encode()) > size:
            text = encoded[:size].decode(errors="ignore")
            notes.insert(0, f"Cut here to fit this model's context: only the first {len(text):,} characters are shown.")
        return "\n".join(filter(None, [text.rstrip("\n"), *(f"[{note}]" for note in notes if note)]))


def from_text(content: bytes) -> Extract:
    text = decode(content, "the attachment")
    if len(text) > MAX_CHARACTERS:
        return Extract(text[:MAX_CHARACTERS], f"Cut: the last {len(text) - MAX_CHARACTERS:,} characters are left out.")
    return Extract(text, "" if text.strip() else "The file is empty.")


def from_pdf(content: bytes, count_only: bool) -> Extract:
    """Call it in one of anyio's worker threads."""
    import pypdf

    deadline = time.monotonic() + PDF_SECONDS

    def check(*_: object) -> None:
        anyio.from_thread.check_cancelled()
        if time.monotonic() >= deadline:
            raise TimeoutError

    try:
        reader = pypdf.PdfReader(io.BytesIO(content))
        count = len(reader.pages)
    except pypdf.errors.FileNotDecryptedError:
        return Extract("", "This PDF can't be read: it needs a password.")
    except Exception as error:  # pypdf raises all sorts for a damaged file
        locked = isinstance(error, pypdf.errors.DependencyError)
        why = "its encryption needs pypdf[crypto]" if locked else "it is damaged"
        return Extract("", f"This PDF can't be read: {why}.")
    if count_only:
        return Extract("", pages=0 if reader.is_encrypted else count)

    texts: list[str] = []
    notes = ["This is only the PDF's text, without its pictures or layout."]
    length = 0
    for number in range(1, count + 1):
        try:
            check()
            text = reader.pages[number - 1].extract_text(visitor_operand_before=check).strip()
        except TimeoutError:
            notes.append(f"Cut: reading took too long, and stopped at page {number} of {count}.")
            break
        except Exception:
            text = "[This page is damaged.]"
        texts.append(f"[Page {number}]\n{text or '[No text on this page. It may be a scan.]'}")
        length += len(texts[-1]) + 2
        if length > MAX_CHARACTERS:
            notes.append(f"Cut: all after this point in page {number} of {count} is left out.")
            break
    text = "\n\n".join(texts)[:MAX_CHARACTERS].encode(errors="replace").decode()
    return Extract(text, " ".join(notes))
