"""A job's own folder, for its tools."""

from __future__ import annotations

import hashlib
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from subflows.core.jobs import Job


class WorkFolder:
    """With a store it lies beside that, under a name that a resumed job finds again. Otherwise it is temporary."""

    def __init__(self, job: Job) -> None:
        home: Path | None = getattr(job.run.session.services, "work_home", None)
        self.lasts = home is not None
        if home is None:
            self.path = Path(tempfile.mkdtemp(prefix="subflows-"))
        else:
            home.mkdir(mode=0o700, exist_ok=True)
            self.path = (
                home / f"{job.run.id}-{hashlib.sha256(ascii((job.path, job.fingerprint())).encode()).hexdigest()[:16]}"
            )
            self.path.mkdir(exist_ok=True)

    def close(self, may_go_on: bool) -> None:
        if not (self.lasts and may_go_on):
            shutil.rmtree(self.path, ignore_errors=True)


def work_home(store: Path) -> Path:
    return store.with_name(f"{store.name}-work")


def remove_work_folders(store: Path, ids: Iterable[str]) -> None:
    """Those that the unfinished jobs of these runs left."""
    gone = set(ids)
    for folder in work_home(store).glob("*"):
        if folder.name.rpartition("-")[0] in gone:
            shutil.rmtree(folder, ignore_errors=True)
