"""The text of an attachment, with a note on whatever is missing from it."""

from __future__ import annotations

import time
from dataclasses import dataclass

import anyio.from_thread

from subflows.core.errors import UsageError
from subflows.core.files import decode

READING_SECONDS = 20.0
MAX_UNPACKED = 96 * 2**20  # bytes that one file unpacks, and characters that it repeats


@dataclass(frozen=True, slots=True)
class Extract:
    text: str
    note: str = ""
    """What holds for every file of its kind. Only the model is told."""
    cuts: tuple[str, ...] = ()
    """What is missing from this file. It fails the job, unless cuts are allowed."""
    pages: int = 0
    """Of a PDF that a provider can open too."""

    def within(self, size: int | None, why: str) -> Extract:
        """With at most `size` bytes of the text."""
        if size is None or len(encoded := self.text.encode()) <= size:
            return self
        text = encoded[:size].decode(errors="ignore")
        return Extract(text, self.note, (f"{why} All after character {len(text):,} is left out.", *self.cuts))

    def with_notes(self) -> str:
        notes = [f"[{note}]" for note in (*self.cuts, self.note) if note]
        return "\n".join(filter(None, [self.text.rstrip("\n"), *notes]))


class TooMuch(BaseException):
    """A file has used up its time or room. It is no `Exception`, because libraries pass over those and read on."""


class Reading:
    """The reading of one file and of the files inside it, in one of anyio's worker threads: its bounds and its cuts."""

    def __init__(self, encoding: str | None) -> None:
        self.encoding = encoding
        self.cuts: list[str] = []
        self._end = time.thread_time() + READING_SECONDS  # of the processor, so that a busy machine cuts nothing
        self._room = MAX_UNPACKED
        self._steps = 0

    def step(self) -> None:
        """Raises `TooMuch` when the time is up, and a cancellation when nobody waits any longer."""
        if not self._steps % 64:
            anyio.from_thread.check_cancelled()
            if time.thread_time() >= self._end:
                raise TooMuch("Reading it took too long")
        self._steps += 1

    def spend(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise TooMuch(f"It unpacks to over {MAX_UNPACKED // 2**20} MB")

    def extract(self, text: str, note: str) -> Extract:
        return Extract(text.encode(errors="replace").decode(), note, tuple(dict.fromkeys(self.cuts)))


def unreadable(why: str) -> Extract:
    return Extract("", cuts=(why,))


def fair_share(sizes: list[int], room: int) -> int | None:
    """The size to cut at so that all fit: short ones stay whole, and long ones split what is left."""
    for done, size in enumerate(sorted(sizes)):
        if size > (share := room // (len(sizes) - done)):
            return share
        room -= size
    return None


def from_text(content: bytes, encoding: str | None) -> Extract:
    try:
        text = decode(content, "the attachment", encoding)
    except UsageError as error:  # its conversation began in a session that had another encoding
        return unreadable(str(error))
    return Extract(text, "" if text.strip() else "The file is empty.")


def one_line(text: str) -> str:
    return " ".join(text.split())


def picture(description: str | None) -> str:
    return f"[Picture: {one_line(description or '') or 'no description'}]"


def check_box(is_ticked: bool) -> str:
    return "☒" if is_ticked else "☐"
