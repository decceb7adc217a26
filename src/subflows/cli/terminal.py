"""Writing to a terminal. Text from models and users stays text: it can't move the cursor or retitle the window."""

from __future__ import annotations

import io
import logging
import os
import re
import shutil
import sys

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

_status_shown = False


def prepare() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    logger = logging.getLogger("subflows")
    if not logger.handlers:
        logger.addHandler(_Handler(logging.WARNING))
        logger.propagate = False


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(self.format(record))


def harmless(text: str) -> str:
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, width: int = 200) -> str:
    text = harmless(" ".join(text[: width * 4].split()))
    return text if len(text) <= width else text[: width - 3] + "..."


def is_live() -> bool:
    return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


def say(text: str) -> None:
    """A line on stderr, above the status line."""
    status("")
    print(harmless(text), file=sys.stderr, flush=True)


def status(text: str) -> None:
    """Rewrite the last line of a live terminal."""
    global _status_shown
    if text or _status_shown:
        width = max(shutil.get_terminal_size().columns - 1, 20)
        print(f"\r\x1b[K{one_line(text, width)}", end="", file=sys.stderr, flush=True)
        _status_shown = bool(text)


def output(text: str) -> None:
    """The command's result. Into a pipe or file it goes unchanged."""
    status("")
    print(harmless(text) if sys.stdout.isatty() else text, end="" if text.endswith("\n") else "\n", flush=True)
