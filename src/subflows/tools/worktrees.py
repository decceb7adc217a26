"""The session's workspace, and the copies of it in which subflows work."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TypeVar, TypeVarTuple

import anyio
import anyio.to_thread

from subflows.core.errors import UsageError
from subflows.core.journal import TreeState
from subflows.tools.folders import WRITING
from subflows.tools.git import Checkout, GitError, Repository
from subflows.tools.scratch import Scratch, remove_abandoned

T = TypeVar("T")
Args = TypeVarTuple("Args")


async def blocking(function: Callable[[*Args], T], *args: *Args) -> T:
    """Once it has begun, it ends before a cancellation goes on. So nothing writes to a folder that was removed."""
    return await anyio.to_thread.run_sync(function, *args)


class Workspace:
    """The user's own tree. `lock` is held while it is copied or patched."""

    def __init__(self, path: str | os.PathLike[str], store: str | os.PathLike[str] | None) -> None:
        if not isinstance(path, str | os.PathLike) or not os.path.isdir(os.path.expanduser(path)):
            raise UsageError(f"workspace must be the folder of a git checkout; got {path!r}.")
        self.path = Path(os.path.realpath(os.path.expanduser(path)))
        self._store = store

    @cached_property
    def lock(self) -> anyio.Lock:
        return anyio.Lock()

    @cached_property
    def checkout(self) -> Checkout:
        """The first use blocks. It also clears what an earlier process left."""
        remove_abandoned()
        return Checkout.around(self.path)

    @property
    def prefix(self) -> str:
        """Its path within its checkout, or "" at the top."""
        return "/".join(self.path.relative_to(self.checkout.top).parts)

    def snapshot(self, repository: Repository) -> str:
        return repository.snapshot(self.checkout.top, self._store_patterns())

    def _store_patterns(self) -> Sequence[str]:
        store = None if self._store is None else Path(os.path.realpath(os.path.expanduser(self._store)))
        if store is None or not store.is_relative_to(self.checkout.top):
            return ()
        name = re.sub(r"[][*?\\ ]", r"\\\g<0>", store.relative_to(self.checkout.top).as_posix())
        return f"/{name}", f"/{name}-*"

    async def tree(self) -> str | None:
        """An id of all its files as they are now, or `None` if it is no checkout."""

        def identify() -> str:
            with contextlib.closing(Scratch()) as scratch:
                return self.snapshot(Repository(scratch.path / "empty", self.checkout))

        async with self.lock:
            try:
                return await blocking(identify)
            except UsageError:
                return None


class Worktree:
    """A copy of a whole checkout. Its folder exists only from when a job needs it until `close`.

    Invariant: whenever `lock` is free, `state` has every change that a finished tool call or job has made.
    """

    def __init__(self, workspace: Workspace, parent: Worktree | None) -> None:
        self.state: TreeState | None = None
        """Set by `open`, or from a stored row."""
        self.lock = anyio.Lock()
        self._workspace = workspace
        self._parent = parent
        self._scratch: Scratch | None = None
        self._repository: Repository | None = None
        self._base = ""

    @property
    def has_folder(self) -> bool:
        return self._scratch is not None

    @property
    def known(self) -> TreeState:
        """`state`, for the jobs that work in it."""
        assert self.state is not None
        return self.state

    @property
    def top(self) -> Path:
        assert self._repository is not None
        return self._repository.folder

    @property
    def path(self) -> Path:
        """What stands for the workspace."""
        return self.top / self._workspace.prefix

    def place_of(self, path: Path) -> Path:
        """What stands for a real path. One outside the checkout stands for itself."""
        top = self._workspace.checkout.top
        return self.top / path.relative_to(top) if path.is_relative_to(top) else path

    def lies_under(self, path: Path) -> bool:
        """Whether the original is strictly inside this folder, through which it could still be reached."""
        return path in self._workspace.checkout.top.parents

    async def open(self, *, is_stored: bool) -> None:
        """Copy the parent's tree as it is now."""
        if self._parent is not None:
            await self._parent.ready()
        async with (self._parent or self._workspace).lock:
            self.state = await blocking(self._copy, is_stored)

    def _copy(self, is_stored: bool) -> TreeState:
        repository, parent = self._new_repository(), self._parent
        commit = self._workspace.checkout.head() if parent is None else parent.known.commit
        committed = repository.read(commit)
        repository.read(None)
        self._base = self._workspace.snapshot(repository) if parent is None else repository.snapshot(parent.top, ())
        self._check_out(repository)
        return TreeState(commit, repository.diff(committed, self._base) if is_stored else "", self._base)

    async def ready(self) -> None:
        """Rebuild the folder of a resumed subflow."""
        if self._repository is None:
            async with self.lock:
                if self._repository is None:
                    await blocking(self._rebuild)

    def _rebuild(self) -> None:
        repository, state = self._new_repository(), self.known
        try:
            repository.read(state.commit)
            self._base = repository.patch_index(state.uncommitted)
            repository.patch_index(state.patch)
        except GitError as error:
            raise UsageError(
                f"the worktree can't be rebuilt on commit {state.commit} ({error}). "
                "Resume in a checkout that has that commit, or rerun the subflow."
            ) from None
        self._check_out(repository)

    def _new_repository(self) -> Repository:
        checkout = self._workspace.checkout
        self._remove()
        self._scratch = Scratch()
        (self._scratch.path / "copy").mkdir()
        return Repository(self._scratch.path / "copy" / (checkout.top.name or "top"), checkout)

    def _check_out(self, repository: Repository) -> None:
        repository.check_out(self._base)
        (repository.folder / self._workspace.prefix).mkdir(parents=True, exist_ok=True)
        self._repository = repository

    # The caller of each of these holds `lock`.

    async def capture(self) -> str:
        """Bring `state` up to date. Gives what has changed since the last time, as a patch."""
        if self._repository is None:
            return ""
        self.state, change = await blocking(self._look, self._repository)
        return change

    def _look(self, repository: Repository) -> tuple[TreeState, str]:
        with WRITING:
            tree = repository.add_all()
        if tree == self.known.tree:
            return self.known, ""
        patch, prefix = repository.diff(self._base, tree), self._workspace.prefix
        diff = repository.diff(self._base, tree, prefix) if prefix else patch
        change = patch if self.known.tree == self._base else repository.diff(self.known.tree, tree)
        return replace(self.known, tree=tree, patch=patch, diff=diff), change

    async def try_edits(self, edits: str) -> bool:
        """Put back what `capture` once gave. The caller then keeps them with `capture`, or calls `undo`."""
        assert self._repository is not None
        repository = self._repository
        try:
            await blocking(lambda: repository.git("apply", "--whitespace=nowarn", input=edits.encode()))
        except GitError:
            return False
        return True

    async def undo(self) -> None:
        """Take back all since the last `capture`."""
        assert self._repository is not None
        await blocking(self._repository.add_all)
        await blocking(self._repository.git, "read-tree", "-u", "--reset", self.known.tree)

    async def close(self) -> None:
        with anyio.CancelScope(shield=True):
            await blocking(self._remove)

    def _remove(self) -> None:
        scratch, self._scratch, self._repository = self._scratch, None, None
        if scratch is not None:
            scratch.close()
