"""What `ctx.agent(attachments=...)` takes, as references: the contents stay with the run, never in a message."""

from __future__ import annotations

import hashlib
import itertools
import os
import re
import stat
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from subflows.agents.attachments import office
from subflows.agents.attachments.parts import MAX_BYTES, PDF
from subflows.agents.attachments.paths import allowed_file, open_without_links
from subflows.agents.store_reads import NotReadYet, StoreReads
from subflows.core.errors import LimitError, UsageError
from subflows.core.files import NotText, decode
from subflows.core.jobs.tree import Flow, Run
from subflows.core.sessions.state import session_of
from subflows.tools.outputs import IMAGE_TYPES

MAX_COUNT = 20

_SETTLED_SECONDS = 2  # the coarsest clock of a file system: a younger file can change and keep its times
_SIGNATURES = {**IMAGE_TYPES, PDF: rb"(\xef\xbb\xbf)?\s{0,1000}%PDF-\d"}

Reference = dict[str, Any]


class _Gathered(NamedTuple):
    reference: Reference


class _Known(dict[object, Reference]):
    """A run's attachments by file or by hash, so that a fan-out over one file reads and hashes it once."""

    def __init__(self) -> None:
        super().__init__()
        self._users: Counter[str] = Counter()
        self._keys: dict[str, list[object]] = {}

    def learn(self, key: object, reference: Reference) -> None:
        self[key] = reference
        self._keys.setdefault(reference["sha256"], []).append(key)

    def use(self, flow: Flow, sha256: str) -> None:
        """What only the items of maps attach is forgotten with the last of them."""
        self._users[sha256] += 1
        if flow.item is not None:
            flow.item.on_release(partial(self._release, flow.run, sha256))

    def _release(self, run: Run, sha256: str) -> None:
        self._users[sha256] -= 1
        if not self._users[sha256]:
            del self._users[sha256]
            for key in self._keys.pop(sha256, ()):
                self.pop(key, None)
            run.artifacts.detach(sha256)


def listed(given: object) -> list[object]:
    """What `attachments=` was given, as a list."""
    if isinstance(given, set | frozenset):
        raise UsageError("attachments can't be a set, whose order changes from run to run. Pass sorted(...).")
    is_single = isinstance(given, str | bytes | bytearray | memoryview | Mapping) or hasattr(given, "read")
    if is_single or not isinstance(given, Iterable):
        return [given]
    items = list(itertools.islice(given, MAX_COUNT + 1))
    if len(items) > MAX_COUNT:
        raise LimitError(f"too many attachments (max {MAX_COUNT}). Share them out among several agents.")
    return items


def gather(flow: Flow, items: list[object], reads: StoreReads) -> list[Reference]:
    """One reference for each path, bytes or artifact. If any is refused, nothing is kept.

    If it raises `NotReadYet`, call it again with the same list. No file is read twice: its reference takes its place.
    """
    run = flow.run
    known = run.local(_Known)
    references: list[Reference] = []
    fresh: list[tuple[object, Reference, bytes | None]] = []
    gathered: dict[int, Reference] = {}  # by number, in this call
    pending: NotReadYet | None = None
    for number, item in enumerate(items, 1):
        room = MAX_BYTES - sum(reference["size"] for reference in references)
        if isinstance(item, _Gathered):
            _check_size(item.reference["name"], item.reference["size"], room)
            references.append(item.reference)
            continue
        key: object = None
        content: bytes | None = None
        if isinstance(item, Mapping):
            name, key = allowed_artifact(flow, item)
        elif flow.confined:
            raise UsageError("a script can attach only its own run's artifacts. Pass what ctx.artifact returned.")
        elif isinstance(item, bytes | bytearray | memoryview):
            name = f"attachment-{number}"
            _check_size(name, memoryview(item).nbytes, room)
            content = bytes(item)
        elif isinstance(item, str | os.PathLike):
            given = os.fsdecode(item)
            path = _file_for(flow, given)
            name, key = os.path.basename(given), _identify(path, given, room)
            content = None if key in known else _read(path, given, room, flow.authorship.untrusted)
        else:
            raise UsageError(
                f"an attachment is a path, bytes or what ctx.artifact returned; got {type(item).__name__}."
            )
        name = name.encode(errors="backslashreplace").decode()  # a file's name need not be Unicode
        if key in known:
            reference = {**known[key], "name": name}
        else:
            try:
                whole = _stored(reads, name, str(key)) if content is None else content
            except NotReadYet as error:
                pending = error
                continue
            reference = _refer(name, whole, room, session_of(run).services.encoding)
            fresh.append((key, reference, content))
        _check_size(name, reference["size"], room)
        references.append(reference)
        gathered[number] = reference
    for key, reference, content in fresh:
        if content is not None:
            run.artifacts.attach(reference["sha256"], content)
        if key is not None:
            known.learn(key, reference)
    for number, reference in gathered.items():
        known.use(flow, reference["sha256"])
        items[number - 1] = _Gathered(reference)
    if pending is not None:
        raise pending
    return references


def allowed_artifact(flow: Flow, item: Mapping[Any, Any]) -> tuple[str, str]:
    name, sha256 = item.get("artifact"), item.get("sha256")
    if not isinstance(name, str) or not isinstance(sha256, str) or not re.fullmatch("[0-9a-f]{64}", sha256):
        raise UsageError("a dict among the attachments must be what ctx.artifact returned, unchanged.")
    if flow.run.artifacts.get(name, {}).get("sha256") == sha256:
        return name, sha256
    if flow.confined:
        raise UsageError(f"a script can attach only its own run's artifacts, and {name!r:.200} is not one of them.")
    if flow.authorship.untrusted:
        raise UsageError(
            f"can't attach {name!r:.200}: a script or a model wrote this workflow's input, "
            "so it can attach only its own run's artifacts. Make one with ctx.artifact(name, content)."
        )
    return name, sha256


def _file_for(flow: Flow, path: str) -> str:
    if re.match("https?://", path):
        raise UsageError("can't attach a URL. Download it in a ctx.step, and attach the file.")
    return allowed_file(flow, path) if flow.authorship.untrusted else os.path.expanduser(path)


def _stored(reads: StoreReads, name: str, sha256: str) -> bytes:
    content = reads.content(sha256)
    if content is None:
        raise UsageError(f"unknown artifact {name!r}. Attach one that this session or its store keeps.")
    return content


def _identify(path: str, given: str, room: int) -> object:
    """What stays the same while the file does, or `None` if it is too new to tell. Errors name it as `given`."""
    try:
        found = os.stat(path)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"can't attach {given!r:.200} ({getattr(error, 'strerror', error)}). A string is a file's path; "
            "for text, attach ctx.artifact(name, text)."
        ) from None
    if stat.S_ISDIR(found.st_mode):
        raise UsageError(f"can't attach {given!r}: it is a folder. List the files that you want from it.")
    if not stat.S_ISREG(found.st_mode):
        raise UsageError(f"can't attach {given!r}: it is a pipe or a device. Read it, and attach the bytes.")
    _check_size(given, found.st_size, room)
    if time.time() - max(found.st_mtime, found.st_ctime) < _SETTLED_SECONDS:  # noqa: TID251 - the file system's clock
        return None
    return os.path.abspath(path), found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _read(path: str, given: str, room: int, was_checked: bool) -> bytes:
    opener = open_without_links if was_checked else None
    try:
        with open(path, "rb", opener=opener) as file:
            return file.read(room + 1)
    except OSError as error:
        raise UsageError(f"can't attach {given!r} ({error.strerror}). Check its permissions.") from None


def _check_size(name: str, size: int, room: int) -> None:
    if size > room:
        raise LimitError(
            f"{name!r} takes this agent's attachments over {MAX_BYTES // 2**20} MB. "
            "Attach less, or let the agent search the files with file_tools."
        )


def _refer(name: str, content: bytes, room: int, encoding: str | None) -> Reference:
    _check_size(name, len(content), room)
    media_type = next((kind for kind, start in _SIGNATURES.items() if re.match(start, content, re.DOTALL)), None)
    media_type = media_type or office.identify(name, content)
    if media_type is None:
        try:
            decode(content, repr(name), encoding)
        except NotText:
            raise UsageError(
                f"can't attach {name!r}: it is not text, a PDF, a .docx, .xlsx or .pptx file, or a PNG, JPEG, GIF or "
                "WebP image. Export it as one of those, and text as UTF-8."
            ) from None
    sha256 = hashlib.sha256(content).hexdigest()
    return {"name": name, "media_type": media_type or "text/plain", "size": len(content), "sha256": sha256}
