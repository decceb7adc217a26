"""Saved workflows: those that scripts and the toolkit may start by name."""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping
from pathlib import Path

from subflows.core.errors import unknown
from subflows.core.flows import Workflow
from subflows.loading import load


class Saved:
    def __init__(self, source: Mapping[str, Workflow] | str | os.PathLike[str] | None) -> None:
        if source is None or isinstance(source, Mapping):
            self._workflows = dict(source or {})
        else:
            self._workflows = {path.stem: load(path) for path in sorted(Path(source).glob("*.py"))}

    def find(self, name: str) -> Workflow:
        if name not in self._workflows:
            raise unknown("saved workflow", name, self._workflows)
        return self._workflows[name]

    def describe(self) -> dict[str, str]:
        return {name: (inspect.getdoc(each) or "").partition("\n")[0] for name, each in self._workflows.items()}
