"""A job's own folder, for its tools."""

from __future__ import annotations

import hashlib
import shutil
import tempfile
import threading
from collections.abc import Iterable
from pathlib import Path

from subflows.core.jobs.tree import Job
from subflows.core.sessions.state import session_of
from subflows.tools.files.rules import JOB_PREFIX


class WorkFolder:
    """With a store it lies beside that, under a name that a resumed job finds again. Otherwise it is temporary."""

    def __init__(self, job: Job) -> None:
        store = store_of(job)
        self._job = job
        self._home = None if store is None else work_home(store)
        self._path: Path | None = None
        self._making = threading.Lock()  # sync tools ask from their threads

    @property
    def path(self) -> Path:
        """The folder is made on first use."""
        with self._making:
            self._path = self._path or self._make()
            return self._path

    def _make(self) -> Path:
        if self._home is None:
            return Path(tempfile.mkdtemp(prefix=JOB_PREFIX))
        job = self._job
        name = hashlib.sha256(ascii((job.path, job.fingerprint())).encode()).hexdigest()[:16]
        path = self._home / f"{job.run.id}-{name}"
        self._home.mkdir(mode=0o700, exist_ok=True)
        path.mkdir(exist_ok=True)
        return path

    def close(self, may_go_on: bool) -> None:
        is_kept = self._home is not None and may_go_on
        if self._path is not None and not is_kept:
            shutil.rmtree(self._path, ignore_errors=True)


def store_of(job: Job) -> Path | None:
    """The file of its session's store, if that has one."""
    archive = session_of(job.run).services.archive
    return None if archive is None else archive.path


def work_home(store: Path) -> Path:
    return store.with_name(f"{store.name}-work")


def remove_work_folders(store: Path, ids: Iterable[str]) -> None:
    """Those that the unfinished jobs of these runs left."""
    gone = set(ids)
    for folder in work_home(store).glob("*"):
        if folder.name.rpartition("-")[0] in gone:
            shutil.rmtree(folder, ignore_errors=True)
