"""Locks on byte ranges that belong to one open file, not to the process (`F_OFD_SETLK`).

A POSIX lock is dropped when its process closes any descriptor of the file. These are not. They conflict with POSIX
locks, also with those of their own process.
"""

from __future__ import annotations

import contextlib
import functools
import os
import struct
import sys
import threading
from pathlib import Path
from typing import Literal, NamedTuple

if sys.platform != "win32":
    import fcntl

# `struct flock`, by platform.
_LAYOUTS = {
    "linux": ("hhqqi0q", ("type", "whence", "start", "length", "pid")),
    "darwin": ("qqihh", ("start", "length", "pid", "type", "whence")),
}
AVAILABLE = sys.platform in _LAYOUTS and hasattr(fcntl, "F_OFD_SETLK")

Mode = Literal["shared", "exclusive"]


class Span(NamedTuple):
    start: int
    length: int = 1


class LockFile:
    """An existing file, opened only to be locked."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with _registry_lock:
            self._descriptor = os.open(path, os.O_RDWR)
            _open_files.add(self)

    def try_lock(self, span: Span, mode: Mode) -> bool:
        try:
            self._set(fcntl.F_OFD_SETLK, fcntl.F_RDLCK if mode == "shared" else fcntl.F_WRLCK, span)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def unlock(self, span: Span) -> None:
        self._set(fcntl.F_OFD_SETLK, fcntl.F_UNLCK, span)

    def try_take_over(self, span: Span) -> bool:
        """Exchange this process's POSIX lock for an exclusive one of ours. Another process may get in between."""
        self._set(fcntl.F_SETLK, fcntl.F_UNLCK, span)
        return self.try_lock(span, "exclusive")

    def _set(self, command: int, kind: int, span: Span) -> None:
        fcntl.fcntl(self._descriptor, command, _flock(kind, span))

    def read(self, span: Span) -> bytes:
        return os.pread(self._descriptor, span.length, span.start)

    def is_at_its_path(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self._descriptor), os.stat(self.path))
        except OSError:
            return False

    def unlock_all(self) -> None:
        if self._descriptor >= 0:
            self.unlock(Span(0, 0))

    def close(self) -> None:
        """Like any `close`, this drops the process's POSIX locks on the file."""
        with _registry_lock:
            if self in _open_files:
                _open_files.remove(self)
                descriptor, self._descriptor = self._descriptor, -1
                os.close(descriptor)


@functools.cache
def _flock(kind: int, span: Span) -> bytes:
    layout, order = _LAYOUTS[sys.platform]
    fields = {"type": kind, "whence": os.SEEK_SET, "start": span.start, "length": span.length, "pid": 0}
    return struct.pack(layout, *[fields[name] for name in order])


# A forked child shares its parent's open files, and would keep their locks after the parent's death. So it closes them.
_open_files: set[LockFile] = set()
_registry_lock = threading.RLock()


def _close_inherited() -> None:
    for file in list(_open_files):
        with contextlib.suppress(OSError):
            file.close()
    _registry_lock.release()


if AVAILABLE:
    os.register_at_fork(
        before=_registry_lock.acquire, after_in_parent=_registry_lock.release, after_in_child=_close_inherited
    )
