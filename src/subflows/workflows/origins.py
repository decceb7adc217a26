"""Which runs are runs of the same workflow, for `reuse="latest"`."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from subflows.core.errors import UsageError
from subflows.core.fingerprints import digest
from subflows.core.jobs.functions import Workflow
from subflows.graphs.graph import Graph, settings_of
from subflows.scripts import Script
from subflows.workflows.loading import loaded_from

if TYPE_CHECKING:
    from subflows.store.reading.snapshots import RunSnapshot
    from subflows.store.store import Store

LATEST = "latest"


@dataclass(frozen=True, slots=True)
class Origin:
    """Where a workflow comes from. Two runs are of the same workflow if they share a key."""

    workflow: Workflow
    keys: tuple[str, ...]
    """The most lasting one is first."""

    @staticmethod
    def of(workflow: Workflow, saved: str | None, store_file: Path | None) -> Origin:
        names = [] if saved is None else [f"saved {saved}"]
        names += _own_names(workflow, store_file)
        return Origin(workflow, tuple(map(digest, names)))

    def check_named(self) -> None:
        if not self.keys:
            raise UsageError(
                f'reuse="latest" finds earlier runs by their workflow\'s name, and this {_kind(self.workflow)} '
                "workflow has none. Name it or save it, or give the id of the run to reuse."
            )

    def runs_in(self, store: Store, owner: str | None) -> dict[str, RunSnapshot]:
        """The newest run of each of the owner's families that are of this workflow. This blocks."""
        return store.newest_runs(owner, self.keys) if self.keys else {}

    def latest_in(self, store: Store, owner: str | None) -> RunSnapshot | None:
        return newest_of(self.runs_in(store, owner).values())


def newest_of(runs: Iterable[RunSnapshot]) -> RunSnapshot | None:
    return max(runs, key=lambda run: run.number, default=None)


def _own_names(workflow: Workflow, store_file: Path | None) -> list[str]:
    if place := loaded_from(workflow):
        return _file_names(*place, store_file)
    if isinstance(workflow, Script | Graph):
        kind = _kind(workflow)
        # A model may give its graph any name, so that name never stands for a trusted graph's.
        return [] if workflow.name == kind else [f"{kind} {_is_sandboxed(workflow)} {workflow.name}"]
    function = _function_of(workflow)
    if not inspect.isfunction(function) or function.__name__ == "<lambda>":
        return []
    file = function.__globals__.get("__file__")
    if not isinstance(file, str):  # a notebook or a prompt
        return [f"function {function.__module__}:{function.__qualname__}"]
    return _file_names(file, function.__qualname__, store_file)


@functools.lru_cache(maxsize=256)
def _file_names(file: str, function: str, store_file: Path | None) -> list[str]:
    """A file is also known by the way to it from the store, which holds when a project's folder is moved."""
    path = Path(file).resolve()
    names = [f"file {path}:{function}"]
    if store_file is not None and store_file.drive == path.drive:
        names.insert(0, f"file {os.path.relpath(path, store_file.resolve().parent)}:{function}")
    return names


def _function_of(workflow: Any) -> Any:
    while isinstance(workflow, functools.partial):
        workflow = workflow.func
    if not inspect.isroutine(workflow):
        workflow = type(workflow).__call__
    return inspect.unwrap(getattr(workflow, "__func__", workflow))


def _kind(workflow: Workflow) -> str:
    if isinstance(workflow, Script):
        return "script"
    return "graph" if isinstance(workflow, Graph) else "python"


def _is_sandboxed(workflow: Workflow) -> bool:
    if isinstance(workflow, Graph):
        return settings_of(workflow).sandbox
    return isinstance(workflow, Script)
