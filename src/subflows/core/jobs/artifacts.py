"""`ctx.artifact`: text and bytes that are kept with a run."""

from __future__ import annotations

import hashlib
from typing import TYPE_CHECKING, Any

from subflows.core.errors import LimitError, UsageError
from subflows.core.jobs.calls import calling_jobs

if TYPE_CHECKING:
    from subflows.core.jobs.tree import Flow

MAX_ARTIFACT_BYTES = 100 * 2**20


def keep(flow: Flow, name: str, data: str | bytes, media_type: str | None) -> dict[str, Any]:
    """The reference names no run, so a job that is given it has the same request in every run."""
    import mimetypes

    if not isinstance(name, str) or not name.strip():
        raise UsageError(f"an artifact's name must be a non-empty string; got {name!r}.")
    if not isinstance(data, str | bytes | bytearray | memoryview):
        raise UsageError(f"artifact {name!r} must be text or bytes; got {type(data).__name__}. Try json.dumps.")
    if not isinstance(media_type, str | None):
        raise UsageError(f"media_type must be a string such as 'text/csv'; got {media_type!r}.")
    if flow.ending is not None:
        raise UsageError(f"can't keep artifact {name!r}: the workflow has ended.")
    content = data.encode("utf-8", "backslashreplace") if isinstance(data, str) else bytes(data)
    if len(content) > MAX_ARTIFACT_BYTES:
        raise LimitError(f"artifact {name!r} is over {MAX_ARTIFACT_BYTES // 2**20} MB. Keep it in a file of your own.")
    fallback = "text/plain" if isinstance(data, str) else "application/octet-stream"
    sha256 = hashlib.sha256(content).hexdigest()
    reference = {
        "artifact": flow.prefix + name,
        "media_type": media_type or mimetypes.guess_type(name)[0] or fallback,
        "size": len(content),
        "sha256": sha256,
    }
    makers = calling_jobs(flow.run.token)

    def add() -> None:
        flow.run.artifacts.add(reference, content, makers)
        if flow.run.journal is not None:
            flow.run.journal.commit(flow, lambda: flow.run.artifacts.unload(sha256))
        flow.run.emit("artifact", flow, None, reference)

    flow.run.tasks.on_loop(add)
    return dict(reference)
