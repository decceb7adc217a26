"""Jobs' paths: whether one fits a glob, and a set of them that takes about ten bytes for each."""

from __future__ import annotations

import hashlib
from fnmatch import fnmatchcase


def fits(path: str, glob: str) -> bool:
    """A path fits itself, whatever brackets it has."""
    return path == glob or fnmatchcase(path, glob)


class PathSet:
    """Keeps an 80-bit digest of each path. A `set` of a million would take 100 MB, and stall the loop as it grows.

    The first 14 bits choose a bucket, and 64 more are laid end to end in it.
    """

    __slots__ = ("buckets",)

    def __init__(self) -> None:
        self.buckets: dict[int, bytearray] = {}

    def add(self, path: str) -> None:
        bucket, mark = _split(path)
        self.buckets.setdefault(bucket, bytearray()).extend(mark)

    def __contains__(self, path: str) -> bool:
        if not self.buckets:
            return False
        bucket, mark = _split(path)
        return mark in self.buckets.get(bucket, b"")


def _split(path: str) -> tuple[int, bytes]:
    digest = hashlib.blake2s(path.encode("utf-8", "surrogatepass"), digest_size=10).digest()
    return digest[8] << 6 | digest[9] >> 2, digest[:8]
