"""Which file a path stands for when a script or a model wrote the workflow's input, and opening just that file."""

from __future__ import annotations

import contextlib
import contextvars
import os
import weakref
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Protocol, cast

from subflows.agents.registry import Registry
from subflows.agents.store_reads import NotReadYet
from subflows.core.errors import UsageError
from subflows.core.internal import LiteralPath
from subflows.core.jobs.tree import Flow
from subflows.core.sessions.state import session_of
from subflows.tools.job_files import readable_file
from subflows.tools.worktrees.flows import worktree_of
from subflows.tools.worktrees.worktrees import Worktree


class _Factory(Protocol):
    """A `JobFactory`, which imports this module."""

    registry: Registry


class _Rebuilds(weakref.WeakKeyDictionary[Worktree, Future[None]]):
    """The worktrees that a run's attachments have waited for."""


def allowed_file(flow: Flow, path: str) -> str:
    """The real path to read. The refusal is the same whether or not there is such a file."""
    registry = cast(_Factory, session_of(flow.run).services.factory).registry
    homes = [tool.access.folder for tool in registry.tools.values() if tool.access]
    if homes:
        _wait_for_worktree(flow)
    with contextlib.suppress(UsageError, ValueError):
        return str(readable_file(flow, homes, path))
    if isinstance(path, LiteralPath) and registry.saved.are_the_hosts and "\0" not in path:
        return os.path.realpath(os.path.expanduser(path))
    raise UsageError(
        f"can't attach {path!r:.200}: a script or a model wrote this workflow's input, so it can attach only paths "
        "that the session's file tools could read. Give the session file_tools for that folder, or read the file "
        "yourself and attach ctx.artifact(name, content)."
    )


def open_without_links(path: str, flags: int) -> int:
    """An `opener` for a real path. It fails if a command has put a link anywhere on it since it was checked."""
    if os.open not in os.supports_dir_fd:  # Windows
        return os.open(path, flags)
    top, *folders, name = Path(path).parts
    to_pass_through = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
    with contextlib.ExitStack() as opened:
        parent = None
        for folder in (top, *folders):
            parent = os.open(folder, to_pass_through, dir_fd=parent)
            opened.callback(os.close, parent)
        return os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent)


def _wait_for_worktree(flow: Flow) -> None:
    """A resumed worktree has no folder until a job needs one. Raises `NotReadYet` while that is being made."""
    worktree = worktree_of(flow)
    if worktree is None:
        return
    rebuilds = flow.run.local(_Rebuilds)
    if worktree not in rebuilds:
        if worktree.has_folder and not worktree.lock.locked():
            return
        rebuilds[worktree] = _rebuild(flow, worktree)
    if not rebuilds[worktree].done():
        raise NotReadYet(rebuilds[worktree])
    rebuilds[worktree].result()


def _rebuild(flow: Flow, worktree: Worktree) -> Future[None]:
    tasks = flow.run.tasks
    rebuilt: Future[None] = Future()
    ended = tasks.signal()

    async def rebuild() -> None:
        try:
            await worktree.ready()
        except Exception as error:
            rebuilt.set_exception(error)
        else:
            rebuilt.set_result(None)
        finally:
            ended.set()

    flow.add_closer(partial(tasks.outlast, ended))  # or the folder could be made after its subflow has removed it
    tasks.spawn(rebuild, contextvars.Context(), ended.set)
    return rebuilt
