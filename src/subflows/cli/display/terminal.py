"""Writing to a terminal. Text from models and users stays text: it can't move the cursor or retitle the window."""

from __future__ import annotations

import contextlib
import io
import json
import logging
import os
import re
import shutil
import sys
from collections.abc import Sequence

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

_status_shown = False
_held: list[str] | None = None  # lines that wait while a person types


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
        if not getattr(record, "is_event", False):  # whoever follows the run shows that
            say(self.format(record))


def harmless(text: str) -> str:
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, width: int = 200) -> str:
    text = harmless(" ".join(text[: width * 4].split()))
    return text if len(text) <= width else text[: width - 3] + "..."


def joined(*parts: str | None) -> str:
    """The parts that are not empty, as one line."""
    return " | ".join(one_line(part) for part in parts if part)


def quoted(text: str) -> str:
    """In a margin, so that it can't pass its own lines off as ours."""
    return "\n".join(f"  | {line}" for line in harmless(text).rstrip("\n").split("\n"))


def numbered(source: str) -> str:
    """Code in a margin of line numbers, so that it can't pass its own lines off as ours."""
    lines = re.split(r"\r\n?|\n", source.rstrip())  # where Python ends a line, and nowhere else
    return "\n".join(f"{number:>4} | {line}" for number, line in enumerate(lines, 1))


def table(rows: Sequence[Sequence[str]]) -> str:
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [min(max(map(len, column)), 50) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def can_ask() -> bool:
    return bool(sys.stdin and sys.stdin.isatty() and sys.stderr.isatty())


def is_prompting() -> bool:
    return _held is not None


async def prompt(text: str) -> str | None:
    """A typed line, or `None` at the end of input. Other lines wait until it is over, and it can be cancelled."""
    global _held
    status("")
    print(text, end="", file=sys.stderr, flush=True)
    _held, line = [], b""
    try:
        line = await _read_line(sys.stdin.fileno())
    finally:
        lines, _held = _held, None
        if not line.endswith(b"\n"):
            lines.insert(0, "")
        for each in lines:
            say(each)
    return line.decode(sys.stdin.encoding, "replace").strip() if line else None


async def _read_line(descriptor: int) -> bytes:
    """Not `input`: after a cancel its thread would take the next line, and hold the lock of stdin when Python exits."""
    import anyio
    import anyio.to_thread

    if sys.platform == "win32":
        return await anyio.to_thread.run_sync(os.read, descriptor, 65536, abandon_on_cancel=True)
    import termios

    try:
        await anyio.wait_readable(descriptor)
    except BaseException:
        with contextlib.suppress(termios.error):
            termios.tcflush(descriptor, termios.TCIFLUSH)  # half an answer must not go to the next question
        raise
    return os.read(descriptor, 65536)


def is_live() -> bool:
    return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


def say(text: str) -> None:
    """A line on stderr, above the status line."""
    if _held is not None:
        _held.append(text)
        return
    status("")
    print(harmless(text), file=sys.stderr, flush=True)


def status(text: str) -> None:
    """Rewrite the last line of a live terminal."""
    global _status_shown
    if _held is None and (text or _status_shown):
        width = max(shutil.get_terminal_size().columns - 1, 20)
        print(f"\r\x1b[K{one_line(text, width)}", end="", file=sys.stderr, flush=True)
        _status_shown = bool(text)


def output(text: str) -> None:
    """The command's result. Into a pipe or file it goes unchanged."""
    status("")
    if sys.stdout.isatty():
        text = harmless(text)
    print(text.removesuffix("\n"), flush=True)


def output_json(value: object) -> None:
    output(json.dumps(value, indent=2))
