"""What the logger `subflows` tells at DEBUG."""

from __future__ import annotations

import logging
from typing import Any

from subflows.core.jobs.tree import Job
from subflows.core.kinds import KINDS
from subflows.core.results import cause_of

logger = logging.getLogger("subflows")


class DebugLog:
    """A `Tracer`."""

    @staticmethod
    def is_wanted() -> bool:
        return logger.isEnabledFor(logging.DEBUG)

    def observe(self, type: str, job: Job, time: float, data: Any, /) -> None:
        if type in ("run.started", "job.started"):
            logger.debug("%s: %s %r started", job.run.id, job.kind, job.path)
        elif type == "job.retrying":
            seconds, error = data["seconds"], data["error"]
            logger.debug("%s: %s %r is retrying in %g s: %r", job.run.id, job.kind, job.path, seconds, error)
        elif type in ("run.ended", "job.ended") and job.ending is not None and job.ending.status == "failed":
            # Only the user's own code has its traceback shown. What lies behind a provider's error may hold a key.
            cause = cause_of(job.ending) if KINDS[job.kind].calls_function else None
            logger.debug("%s: %s %r failed: %r", job.run.id, job.kind, job.path, job.ending.error, exc_info=cause)
