"""Whether what an agent did in an earlier attempt or run still holds, as far as that can be told with no tool call."""

from __future__ import annotations

from subflows.agents.settings import Settings
from subflows.core.details import AgentDetails
from subflows.core.jobs.tree import Job
from subflows.core.rows import EACH_RUN, JobRow
from subflows.core.sessions.state import session_of
from subflows.tools.files.footprints import Footprint
from subflows.tools.job_files import JobFiles
from subflows.tools.worktrees.flows import worktree_of
from subflows.tools.worktrees.trails import Offer, WorkspaceWrites


def why_never_served(row: JobRow, settings: Settings) -> str | None:
    """Why a completed row is of no use, whatever the files and tools now give."""
    if row.attempt:
        return None
    if row.details.cuts and not settings.allow_cuts:
        return "its attachments were cut"
    if settings.runner is not None:
        return EACH_RUN if settings.once is False else None
    return EACH_RUN if settings.calls_again and settings.has_own_tools else None


class Doubt:
    """About a row whose calls may now give something else. It lasts until the job's task has looked."""

    __slots__ = ("_job", "_offer", "_row", "_settings")

    def __init__(self, job: Job, settings: Settings, row: JobRow, offer: Offer | None = None) -> None:
        self._job = job
        self._settings = settings
        self._row = row
        self._offer = offer

    @staticmethod
    def about(job: Job, settings: Settings, row: JobRow) -> Doubt | None:
        """Call it as the job is started, since what came before it decides."""
        if not row.attempt:
            return Doubt(job, settings, row) if row.details.footprint is not None or settings.calls_again else None
        if row.details.footprint is None or (footprint := Footprint.unpack(row.details.footprint)).is_blank:
            return None
        if (worktree := worktree_of(job.parent)) is not None:
            return Doubt(job, settings, row, worktree.trail.offer(footprint)) if worktree.is_replayed else None
        writes = job.run.local(WorkspaceWrites)
        if footprint.has_written:  # that has happened, and must not happen twice
            writes.note(job, row.attempt)
            return None
        return Doubt(job, settings, row) if writes.outdate(job, row.attempt) else None

    @property
    def may_be_followed(self) -> bool:
        return self._offer is not None

    async def follow(self) -> bool:
        """Make its changes to a worktree again, if that is as the job saw it."""
        offer, self._offer = self._offer, None
        worktree = worktree_of(self._job.parent)
        return worktree is not None and await worktree.follow(offer)

    def give_up(self) -> None:
        offer, self._offer = self._offer, None
        if offer is not None and (worktree := worktree_of(self._job.parent)) is not None:
            worktree.trail.withdraw(offer)

    async def settle(self) -> str | None:
        """For a completed row: `None` if it is served, else a reason, which is empty if only its calls can tell."""
        row, settings = self._row, self._settings
        if row.details.footprint is None or (settings.calls_again and not row.attempt):
            return ""
        if await self.follow():
            return None
        footprint = Footprint.unpack(row.details.footprint)
        reason = await JobFiles(self._job, settings.workspace, settings.folders).take_over(footprint)
        if reason is None:
            AgentDetails.of(row).footprint = footprint.as_json()
        return reason


async def read_conversation(job: Job, row: JobRow) -> None:
    """A store leaves it out of a row that is likely to be served."""
    archive = session_of(job.run).services.archive
    if row.details.messages is None and row.id is not None and archive is not None:
        whole = await job.run.tasks.result_of(archive.find_conversation(row.id))
        AgentDetails.of(row).messages = None if whole is None else whole.details.messages
