"""The child's end of its pipes. A message is a JSON array on one line, and its first item says what it is."""

from __future__ import annotations

import json
import os
from collections import deque
from typing import Any, NoReturn

MAX_MESSAGE = 4 * 2**20
"""Bytes in a message from a child, unless `max_script_result` calls for more."""

OUT_OF_CPU = 71
OUT_OF_MEMORY = 72
"""Exit codes, which say why a child ended even if it could not."""

_decode = json.JSONDecoder().decode
_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


def frame(message: list[Any]) -> bytes:
    return _encode(message).encode(errors="replace") + b"\n"


class Channel:
    def __init__(self) -> None:
        self._lines: deque[bytes] = deque()
        self._partial: list[bytes] = []
        self._writing = False

    def send(self, *message: Any) -> None:
        self.write(frame(list(message)))

    def write(self, data: bytes) -> None:
        self._writing = True
        try:
            while data:
                data = data[os.write(1, data) :]
        except OSError:
            os._exit(0)
        self._writing = False

    @property
    def has_more(self) -> bool:
        return bool(self._lines)

    def receive(self) -> list[Any]:
        """Wait for the next message. The process ends if the host has gone."""
        while not self._lines:
            chunk = os.read(0, 65536)
            if not chunk:
                os._exit(0)
            *lines, rest = chunk.split(b"\n")
            if lines:
                lines[0] = b"".join([*self._partial, lines[0]])
                self._partial.clear()
                self._lines += lines
            self._partial.append(rest)
        message: list[Any] = _decode(self._lines.popleft().decode())
        return message

    def leave(self, code: int, *last_words: Any) -> NoReturn:
        """End the process at once, so that no `except` or `finally` runs."""
        try:
            if not self._writing:
                self.send(*last_words)
        finally:
            os._exit(code)
