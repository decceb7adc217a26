"""The artifacts and attachments that one run holds."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

Reference = dict[str, Any]


def _attachment(sha256: str) -> Reference:
    """Ties bytes to a run without listing them among its artifacts."""
    return {"artifact": f"attachment:{sha256}", "sha256": sha256, "attachment": True}


class Artifacts(Mapping[str, Reference]):
    """References by name."""

    __slots__ = ("_attached", "_keep", "_references", "blobs", "by_job")

    def __init__(self) -> None:
        self._references: dict[str, Reference] = {}
        self._attached: set[str] = set()  # those of `blobs` that are no artifact's
        self._keep: Callable[[Reference, bytes | None], None] | None = None
        self.by_job: dict[str, dict[str, Reference]] = {}  # by the path of the job that kept them
        self.blobs: dict[str, bytes] = {}  # their contents and those of attachments, until a store has them

    def __getitem__(self, name: str) -> Reference:
        return self._references[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._references)

    def __len__(self) -> int:
        return len(self._references)

    def store_with(self, keep: Callable[[Reference, bytes | None], None]) -> None:
        self._keep = keep

    def inherit(self, stored: Mapping[str, Reference]) -> None:
        """Those of earlier attempts and runs. This attempt's own come first."""
        self._references = {**stored, **self._references}

    def add(self, reference: Reference, content: bytes | None, makers: Iterable[str]) -> None:
        name, sha256 = reference["artifact"], reference["sha256"]
        replaced = self._references.get(name, reference)["sha256"]
        self._references[name] = reference
        for path in makers:
            self.by_job.setdefault(path, {})[name] = reference
        if content is not None:
            self.blobs[sha256] = content
            self._attached.discard(sha256)
        if self._keep is not None:
            if replaced != sha256:  # its reference may still be attached
                self._keep(_attachment(replaced), None)
            self._keep(reference, content)

    def attach(self, sha256: str, content: bytes) -> None:
        """Keep an attachment's bytes, once however many jobs attach them."""
        if sha256 in self.blobs:
            return
        self.blobs[sha256] = content
        self._attached.add(sha256)
        if self._keep is not None:
            self._keep(_attachment(sha256), content)

    def detach(self, sha256: str) -> None:
        """No job in memory needs this attachment any more."""
        if sha256 in self._attached:
            self._attached.remove(sha256)
            self.blobs.pop(sha256, None)

    def unload(self, sha256: str) -> None:
        """The store has these bytes."""
        self.blobs.pop(sha256, None)

    def unload_all(self) -> None:
        self.blobs = {}
