"""What the logger `subflows` tells at DEBUG."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from subflows.core.results import cause_of

if TYPE_CHECKING:
    from subflows.core.jobs.tree import Job

logger = logging.getLogger("subflows")


def is_debugging() -> bool:
    return logger.isEnabledFor(logging.DEBUG)


def tell(type: str, job: Job, data: Mapping[str, Any] | None) -> None:
    if type in ("run.started", "job.started"):
        logger.debug("%s: %s %r started", job.run.id, job.kind, job.path)
    elif type == "job.retrying" and data is not None:
        seconds, error = data["seconds"], data["error"]
        logger.debug("%s: %s %r is retrying in %g s: %r", job.run.id, job.kind, job.path, seconds, error)
    elif type in ("run.ended", "job.ended") and job.ending is not None and job.ending.status == "failed":
        # Only the user's own code has its traceback shown. What lies behind a provider's error may hold a key.
        cause = cause_of(job.ending) if job.kind in ("step", "tool") else None
        logger.debug("%s: %s %r failed: %r", job.run.id, job.kind, job.path, job.ending.error, exc_info=cause)
