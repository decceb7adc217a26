"""The jobs of `ctx.tool` and `ctx.apply`. Each acts on the world, so a resume serves it and `reuse` repeats it."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from subflows.agents.registry import Registry
from subflows.agents.tool_calls.sites import JobWaiter, SideJobs, ToolSite
from subflows.core import values
from subflows.core.details import CallDetails
from subflows.core.errors import UsageError
from subflows.core.fingerprints import digest, digest_value, join_digests
from subflows.core.jobs.states import Failure, kind_of
from subflows.core.jobs.tree import Flow, Job
from subflows.core.rows import JobRow
from subflows.tools import outputs
from subflows.tools.files.folders import Folder
from subflows.tools.files.footprints import Footprint
from subflows.tools.functions import BadArguments, TimedOut, Tool
from subflows.tools.job_files import JobFiles
from subflows.tools.work_folders import WorkFolder
from subflows.tools.worktrees.flows import worktree_of
from subflows.tools.worktrees.patches import Files, Patch
from subflows.tools.worktrees.replacements import Replacement
from subflows.tools.worktrees.trails import FILES_CHANGED, Offer, WorkspaceWrites
from subflows.tools.worktrees.worktrees import Bases, blocking


class _Action(Job):
    """In a worktree it is served only for the same tree, and its changes to that are then made again."""

    __slots__ = ("_fingerprint", "_footprint", "_offer", "_registry", "_stored", "returns_text")

    def __init__(self, flow: Flow, name: str, registry: Registry, fingerprint: str) -> None:
        super().__init__(flow.run, flow, name)
        self._registry = registry
        self._fingerprint = fingerprint
        self._footprint: str | None = None
        self._stored: JobRow | None = None  # a completed row that may yet be served
        self._offer: Offer | None = None
        self.returns_text = False

    def fingerprint(self) -> str:
        return self._fingerprint

    def row(self, attempt: int) -> JobRow:
        if self._stored is not None:
            return dataclasses.replace(self._stored, attempt=attempt, position=self.order, created_at=self.created_at)
        return super().row(attempt)

    def details(self) -> CallDetails:
        return CallDetails(self.returns_text, footprint=self._footprint)

    def restore(self, row: JobRow) -> bool:
        if row.status != "completed" or row.output is None or not (row.attempt or self.is_once):
            return False
        worktree, details = worktree_of(self.parent), CallDetails.of(row)
        if worktree is not None and worktree.is_replayed and details.footprint is not None:
            self._offer = worktree.trail.offer(Footprint.unpack(details.footprint))
            self._stored, self.reused, self.rank = row, True, row.rank
            self.launch()
            return True
        writes = self.run.local(WorkspaceWrites)
        if worktree is None and self.writes:
            writes.note(self, row.attempt)
        elif worktree is None and self.reads and not self.is_once and writes.outdate(self, row.attempt):
            self.reason = FILES_CHANGED
            return False
        self.returns_text = details.returns_text
        self.serve(row, self._value_of(row.output))
        return True

    async def work(self) -> Any:
        files = JobFiles(self, self._registry.workspace, {})
        if (row := self._stored) is not None and files.worktree is not None:
            is_served = await files.worktree.follow(self._offer)
            self._stored = self._offer = None
            if is_served:
                self.returns_text, self._footprint = CallDetails.of(row).returns_text, row.details.footprint
                self.shown = row.output or ""
                return self._value_of(self.shown)
            self.reused, self.rank, self.reason = False, 0, FILES_CHANGED
        try:
            value = await self.act(files)
        except TimedOut as error:
            raise Failure("timeout", str(error)) from None
        except BadArguments as error:
            raise Failure(kind_of(error.__cause__), str(error)) from None
        if files.footprint.span and (self.reads or files.footprint.needs_tree):
            self._footprint = files.footprint.as_json()
        self.returns_text = isinstance(value, str)
        self.shown = outputs.as_data(value)
        return self._value_of(self.shown)

    @property
    def may_repeat(self) -> bool:
        return not self.is_once

    @property
    def is_once(self) -> bool:
        """Whether an earlier run's result may be served."""
        return False

    @property
    def reads(self) -> bool:
        """Whether its result depends on the files."""
        return True

    @property
    def writes(self) -> bool:
        """Whether changing files is what it is for."""
        return True

    async def act(self, files: JobFiles) -> Any:
        raise NotImplementedError

    def _value_of(self, shown: str) -> Any:
        """The output always comes from its stored form, so that a resume gives the same."""
        return shown if self.returns_text else json.loads(shown)


class ToolJob(_Action):
    kind = "tool"

    __slots__ = ("_arguments", "_timeout", "tool")

    def __init__(
        self, flow: Flow, name: str, registry: Registry, tool: Tool, arguments: object, key: Any, timeout: float | None
    ) -> None:
        if not isinstance(arguments, Mapping | None):
            raise UsageError(
                f'the arguments of {name!r} are a dict, such as {{"path": "a.txt"}}; got {arguments!r:.100}.'
            )
        try:
            self._arguments = values.encode(dict(arguments or {}))
            digests = digest(tool.name), digest_value(arguments or None), digest_value(key), digest_value(tool.program)
            tool.bind(self._arguments, None)
        except ValueError as error:
            raise UsageError(f"the arguments or key of {name!r} can't be written as JSON ({error}).") from None
        except BadArguments as error:
            raise UsageError(f"{error}. It takes: {', '.join(tool.parameter_names) or 'none'}.") from None
        super().__init__(flow, name, registry, join_digests("tool", *digests))
        self.tool = tool
        self._timeout = timeout

    @property
    def is_once(self) -> bool:
        return self.tool.once is True

    @property
    def reads(self) -> bool:
        return self.tool.works_on_files

    @property
    def writes(self) -> bool:
        return self.tool.access is not None and self.tool.access.writes

    async def act(self, files: JobFiles) -> Any:
        await files.prepare()
        folder = WorkFolder(self)
        try:
            return await ToolSite(self, JobWaiter(self), 1, self.tool, folder, files).call(
                self._arguments, self._timeout
            )
        finally:
            folder.close(may_go_on=False)

    def _value_of(self, shown: str) -> Any:
        if not self.returns_text:
            try:
                return values.decode(shown, self.tool.returns)
            except ValueError:  # a tool is not held to its annotation
                pass
        return super()._value_of(shown)

    def details(self) -> CallDetails:
        details = super().details()
        self.note_failure(details, self._arguments)
        return details

    def settle(self) -> None:
        if self.failure is None:
            self._arguments = ""
        super().settle()


class Apply(_Action):
    """It may change only what the session's tools for writing could, with the approval that they need."""

    kind = "apply"

    __slots__ = ("_diff", "_replacement", "_writers")

    def __init__(self, flow: Flow, name: str, registry: Registry, diff: object) -> None:
        if not isinstance(diff, str):
            raise UsageError(f"{name!r} needs the `diff` of a subflow that had worktree=True; got {diff!r:.100}.")
        self._writers = [tool for tool in registry.tools.values() if tool.access and tool.access.writes]
        if not self._writers and any(each.confined for each in flow.lineage()):
            raise UsageError("the host does not allow writing, so no patch can be applied. Return the diff instead.")
        registry.require_workspace()
        super().__init__(flow, name, registry, join_digests("apply", digest(diff)))
        self._diff = diff
        self._replacement: str | None = None  # packed; the store has it before the first file changes

    @property
    def _homes(self) -> set[Folder]:
        return {tool.access.folder for tool in self._writers if tool.access}

    def details(self) -> CallDetails:
        details = super().details()
        if self.ending is None or not self.ending.ok:
            details.footprint = self._replacement
        return details

    def restore(self, row: JobRow) -> bool:
        self._replacement = row.details.footprint if row.attempt and row.status != "completed" else None
        return super().restore(row)

    async def act(self, files: JobFiles) -> list[str]:
        if not self._diff.strip():
            return []
        workspace = self._registry.require_workspace()
        await files.prepare()
        patch = await blocking(Patch, self._diff)
        if any(tool.approval for tool in self._writers):
            await blocking(files.check_patch, self._homes, dict.fromkeys(patch.paths))
            paths = ", ".join(patch.paths)
            await SideJobs(self, JobWaiter(self), 1).approve(f"apply this patch to {paths}:\n{self._diff}\n")
        root = files.path or workspace.path
        alone = workspace.lock if files.worktree is None else files.changing(alone=True)
        async with alone:
            is_done = self._replacement is not None and await blocking(
                Replacement.unpack(self._replacement).recover, root
            )
            while not is_done:
                self.check_stop()
                is_done = await self._try(patch, files, root)
        if files.worktree is None:
            self.run.local(WorkspaceWrites).note(self)
        return patch.paths

    async def _try(self, patch: Patch, files: JobFiles, root: Path) -> bool:
        """Returns False if a file tool has changed one of the files meanwhile."""
        bases, workspace = self.run.local(Bases), self._registry.require_workspace()

        def work_out() -> tuple[Replacement, Files]:
            files.check_patch(self._homes, dict.fromkeys(patch.paths))
            old, new = patch.work_out(root, lambda ids: bases.find(ids, workspace))
            files.check_patch(self._homes, {path: file.data for path, file in new.items() if file})
            return Replacement.of(root, hashlib.sha256(self._fingerprint.encode()).hexdigest()[:16], old, new), new

        replacement, new = await blocking(work_out)
        if files.worktree is not None:  # a resume makes it again from the store
            files.worktree.keep(root / path for path in patch.paths)
        elif replacement.files:
            self._replacement = replacement.pack()
            await self.commit()
        return await blocking(replacement.carry_out, root, new)

    def settle(self) -> None:
        self._diff = ""
        super().settle()
