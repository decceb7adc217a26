"""Text and bytes that are kept with a run."""

from __future__ import annotations

import hashlib
from typing import TYPE_CHECKING, Any

from subflows.core.errors import LimitError, UsageError
from subflows.core.jobs.calls import calling_jobs
from subflows.core.rows import attachment_row

if TYPE_CHECKING:
    from subflows.core.jobs.tree import Flow, Job, Run
    from subflows.core.rows import JobRow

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
        _add(flow.run, reference, content, makers)
        if flow.run.journal is not None:
            flow.run.journal.commit(flow, lambda: flow.run.blobs.pop(sha256, None))
        flow.run.emit("artifact", flow, None, reference)

    flow.run.tasks.on_loop(add)
    return dict(reference)


def take_over_artifacts(job: Job, row: JobRow) -> None:
    """A job that is served, or goes on from its turns, gives its run the artifacts that it kept before."""
    run = job.run

    def add_all() -> None:
        for reference in row.artifacts:
            holders = run.session.local_runs() if run.journal is None else ()
            content = next((each.blobs[sha] for each in holders if (sha := reference["sha256"]) in each.blobs), None)
            _add(run, reference, content, [job.path])

    if row.status == "completed":
        job.watch(lambda _: add_all() if job.reused else None)
    elif row.messages:
        add_all()


def _add(run: Run, reference: dict[str, Any], content: bytes | None, makers: list[str]) -> None:
    name, sha256 = reference["artifact"], reference["sha256"]
    replaced = run.artifacts.get(name, reference)["sha256"]
    run.artifacts[name] = reference
    for path in makers:
        run.artifacts_by_job.setdefault(path, {})[name] = reference
    if content is not None:
        run.blobs[sha256] = content
        run.attached.discard(sha256)
    if run.journal is not None:
        if replaced != sha256:  # its reference may still be attached
            run.journal.keep(attachment_row(replaced), None)
        run.journal.keep(reference, content)
