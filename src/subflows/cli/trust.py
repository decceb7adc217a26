"""A project's saved Python runs only once a person has agreed to it."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shlex
from collections.abc import Iterable
from pathlib import Path

from subflows.cli.display import terminal
from subflows.core.errors import UsageError
from subflows.core.files import read_text
from subflows.graphs.graph import Graph
from subflows.scripts import Script
from subflows.session import Session, parts_of
from subflows.workflows.loading import is_python
from subflows.workflows.saved import WORKFLOWS, SavedWorkflows

_QUOTED = re.compile(r"""["']([^"'\n]+)(?=["'])""")


class ProjectWorkflows(SavedWorkflows):
    """The saved workflows of a folder that may have come from anywhere.

    `check_python` alone decides what runs. A running script can't wait for a person, so `ask_about` comes before it.
    An agreement is an empty file in the user's own folder, whose name is a hash of what was agreed to.
    """

    are_the_hosts = False

    def __init__(self, project: Path, encoding: str | None = None) -> None:
        super().__init__(project / WORKFLOWS, encoding)
        self._project = project.resolve()
        self._answers: dict[str, bool] = {}  # those given during this command

    def check_python(self, path: Path, source: str) -> None:
        if not self._is_agreed(self._key(path, source)):
            encoding = ["--encoding", self.encoding] if self.encoding else []
            command = shlex.join(["subflows", "trust", path.stem, "--project", str(self._project), *encoding])
            raise UsageError(f"it is Python that the user has not agreed to run. They can, in a terminal: {command}")

    async def ask_about(self, names: Iterable[str]) -> None:
        """Put to the person, once each, the Python files that have these names or that those workflows name."""
        waiting, seen = self.named(names), set()
        while waiting:
            entry = waiting.pop(0)
            if entry.target in seen:
                continue
            seen.add(entry.target)
            assert entry.path is not None
            with contextlib.suppress(UsageError):  # starting it says why it can't be read
                source = read_text(entry.path, self.encoding)
                if is_python(entry.path, source):
                    await self._ask(entry.path, source)
                else:
                    waiting += self.named(names_in(self.find(entry.id)))

    async def _ask(self, path: Path, source: str) -> None:
        key = self._key(path, source)
        if key in self._answers or self._is_agreed(key):
            return
        self._answers[key] = await confirm(path, source)
        if self._answers[key]:
            try:
                self.keep(path, source)
            except UsageError as error:
                terminal.say(f"That holds for this command only: {error}")

    def keep(self, path: Path, source: str) -> None:
        folder = self._agreements()
        if folder is None:
            raise UsageError("an agreement is never kept inside its project. Set XDG_STATE_HOME to a folder outside.")
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            (folder / self._key(path, source)).touch()
        except OSError as error:
            raise UsageError(f"can't write in {folder} ({error.strerror}). Set XDG_STATE_HOME to another.") from None

    def _is_agreed(self, key: str) -> bool:
        folder = self._agreements()
        is_kept = folder is not None and os.path.isfile(folder / key)
        return is_kept or self._answers.get(key, False)

    def _key(self, path: Path, source: str) -> str:
        """The file's place counts too, since the same text would import other neighbours elsewhere."""
        subject = f"{self._project}\0{path.resolve()}\0{source}"
        return hashlib.sha256(subject.encode(errors="surrogatepass")).hexdigest()

    def _agreements(self) -> Path | None:
        """`None` if the way to their folder leads through the project, which could then have come with some."""
        state = os.environ.get("XDG_STATE_HOME", "")
        if not os.path.isabs(state):
            state = os.path.expanduser("~/.local/state")
        folder = Path(state, "subflows", "trusted")
        if any(each.resolve().is_relative_to(self._project) for each in (folder, *folder.parents)):
            return None
        return folder


async def ask_about(session: Session, names: Iterable[str]) -> None:
    """If there is a person to ask, get their word on the saved Python that these names lead to."""
    saved = parts_of(session).registry.saved
    if isinstance(saved, ProjectWorkflows) and terminal.can_ask():
        await saved.ask_about(names)


def names_in(code: object) -> list[str]:
    """What may be a saved workflow's name in a script or its source, or in a graph, its definition or a node."""
    match code:
        case Script(source=source) | str(source) | {"type": "script", "config": {"source": str(source)}}:
            return _QUOTED.findall(source)
        case Graph(definition=inner) | {"type": "map", "config": {"node": dict(inner)}}:
            return names_in(inner)
        case {"nodes": list(nodes)}:
            return [name for node in nodes for name in names_in(node)]
        case {"type": "workflow", "config": {"name": str(name)}}:
            return [name]
    return []


async def confirm(path: Path, source: str) -> bool:
    terminal.say(terminal.numbered(source))
    terminal.say(f"That is {str(path)!r}. It is not sandboxed: it and all that it imports can do whatever you can.")
    typed = await terminal.prompt("Let this Python run, until the file changes? [y/N] ") or ""
    return typed.lower() in ("y", "yes")
