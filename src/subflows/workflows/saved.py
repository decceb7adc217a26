"""Saved workflows: those that can be started by name."""

from __future__ import annotations

import ast
import inspect
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from subflows.core import files
from subflows.core.errors import SubflowsError, UsageError, error_text, unknown
from subflows.core.jobs.functions import Workflow
from subflows.graphs import documents
from subflows.graphs.graph import Graph, Interpreted, settings_of
from subflows.workflows.loading import SCRIPT_MARK, SCRIPT_SUFFIX, is_graph, is_python, load_file, script_mark

WORKFLOWS = Path(files.PROJECT_FOLDER, "workflows")

_SUFFIXES = (".py", SCRIPT_SUFFIX, *documents.SUFFIXES)
_NEW_NAME = re.compile(r"[^\W_][\w-]{0,63}")


@dataclass
class Entry:
    id: str
    name: str | None = None
    about: str = ""
    path: Path | None = None
    workflow: Workflow | None = None
    """For a file, `None` until it is first started."""
    part: str | None = None
    """Which of the file's workflows it is, if the file can hold several."""

    @property
    def target(self) -> str:
        return f"{self.path}:{self.part}" if self.part else str(self.path)

    @property
    def label(self) -> str:
        return f"{self.id!r} ({self.path.name})" if self.path else repr(self.id)

    @property
    def names(self) -> set[str]:
        """Those that it is found by, folded."""
        return {_folded(name) for name in (self.id, self.name, self.path and self.path.stem) if name}


class SavedWorkflows:
    """A mapping, or a folder that is read again at each use. A name is looked up in the list, never made a path."""

    are_the_hosts = True

    def __init__(
        self, source: Mapping[str, Workflow] | str | os.PathLike[str] | None, encoding: str | None = None
    ) -> None:
        self.encoding = files.checked_encoding(encoding)
        self._given: list[Entry] = []
        self._folder: Path | None = None
        self._read: dict[Path, tuple[tuple[int, int], list[Entry]]] = {}
        if source is None or isinstance(source, Mapping):
            self._given = [_given(id, workflow) for id, workflow in (source or {}).items()]
        else:
            self._folder = Path(source).expanduser().absolute()
            if not self._folder.is_dir():
                raise UsageError(f"{source} is not a folder. `saved` takes a folder, or workflows by name in a dict.")

    def entries(self) -> list[Entry]:
        if self._folder is None or not self._folder.is_dir():
            return self._given
        known, self._read = self._read, {}
        for path in files.listed(self._folder, _SUFFIXES):
            status = path.stat()
            stamp = (status.st_mtime_ns, status.st_size)
            is_known = path in known and known[path][0] == stamp
            self._read[path] = known[path] if is_known else (stamp, _entries(path, self.encoding))
        return [entry for _, entries in self._read.values() for entry in entries]

    def matches(self, name: str) -> list[Entry]:
        entries, wanted = self.entries(), _folded(name)
        exact = [entry for entry in entries if entry.id == name]
        return exact or [entry for entry in entries if wanted in entry.names]

    def named(self, names: Iterable[str]) -> list[Entry]:
        """Those that any of these names fits."""
        wanted = set(map(_folded, names))
        return [entry for entry in self.entries() if entry.names & wanted]

    def entry(self, name: str) -> Entry:
        found = self.matches(name) if isinstance(name, str) else []
        if not found:
            ids = [entry.id for entry in self.entries()]
            raise unknown(
                "saved workflow", name, ids[:50], f"The host gives them to Session(saved=...), or in {WORKFLOWS}."
            )
        if len(found) > 1:
            listed = ", ".join(each.label for each in found)
            raise UsageError(f"{name!r} fits several saved workflows: {listed}. Give the exact id, or rename one.")
        return found[0]

    def find(self, name: str) -> Workflow:
        entry = self.entry(name)
        if entry.workflow is None:
            try:
                entry.workflow = load_file(entry.target, check_python=self.check_python, encoding=self.encoding)
            except (Exception, SystemExit) as error:
                raise UsageError(f"the saved workflow {entry.id!r} can't be loaded: {error_text(error)}") from error
        return entry.workflow

    def check_python(self, path: Path, source: str) -> None:
        """Raise to keep this file from being run. A folder that the host gave is the host's own code."""

    def id_of(self, workflow: Workflow) -> str | None:
        """The id of a workflow that was given, or that `find` has loaded. It reads no file."""
        loaded = [entry for _, entries in self._read.values() for entry in entries]
        return next((entry.id for entry in (*self._given, *loaded) if entry.workflow is workflow), None)

    def summaries(self) -> dict[str, str]:
        return {each.id: ": ".join(filter(None, (each.name, each.about))) for each in self.entries()}


def load(
    path_or_name: str | os.PathLike[str],
    *,
    functions: Mapping[str, Callable[..., Any]] | None = None,
    allow_hosts: Iterable[str] = (),
    encoding: str | None = None,
) -> Workflow:
    """Load the workflow that `path_or_name` leads to: a file, or a name in `.subflows/workflows`.

    `file.py` gives its `main`, and `file.py:name` another function. Such a file is run as trusted code, like any
    module that you import. A saved script is always a `Script`, whatever its file is called. A YAML, JSON or TOML
    file gives a `Graph`, with these `functions` and `allow_hosts`; `enki.toml:id` picks one of several. A
    VisualFlow file gives a workflow that runs it as it is. `encoding` is for a file that is not Unicode.
    """
    encoding = files.checked_encoding(encoding)
    place = locate(path_or_name, encoding=encoding)
    return load_file(place, functions=functions, allow_hosts=allow_hosts, encoding=encoding)


def locate(
    path_or_name: str | os.PathLike[str], project: Path = Path(), encoding: str | None = None
) -> str | os.PathLike[str]:
    """The file that a saved name stands for. A path is returned as it is."""
    if not isinstance(path_or_name, str) or not (project / WORKFLOWS).is_dir():
        return path_or_name
    if (
        re.search(r"[/\\]|\.(py|toml|ya?ml|json):", path_or_name, re.IGNORECASE)
        or Path(path_or_name).suffix.lower() in _SUFFIXES
    ):
        return path_or_name
    saved = SavedWorkflows(project / WORKFLOWS, encoding)
    if not saved.matches(path_or_name) and (os.path.exists(path_or_name) or "." in path_or_name):
        return path_or_name
    return saved.entry(path_or_name).target


def place_for(name: str, folder: Path) -> Path:
    """Where a new script of this name would be kept. Raises if the name is unfit or taken."""
    if not _NEW_NAME.fullmatch(name):
        raise UsageError(f"{name!r} can't name a saved workflow. Use up to 64 letters, digits, - and _.")
    if folder.is_dir() and (taken := SavedWorkflows(folder).matches(name)):
        raise UsageError(f"{name!r} is already saved as {taken[0].path}. Pick another name, or delete that file.")
    return folder / f"{name}{SCRIPT_SUFFIX}"


def save_script(path: Path, source: str, about: str) -> None:
    text = f"{SCRIPT_MARK}: {' '.join(about.split())[:200]}\n{source.rstrip()}\n"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path, "x", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
    except OSError as error:
        raise UsageError(f"can't save the script as {path} ({error.strerror}).") from None


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold()


def _first_line(text: str | None) -> str:
    return (text or "").strip().partition("\n")[0]


def _given(id: str, workflow: Workflow) -> Entry:
    if not isinstance(id, str) or not callable(workflow):
        raise UsageError(f"`saved` maps names to workflows; it holds {id!r}: {workflow!r}.")
    name = getattr(workflow, "name", None)
    about = _first_line(workflow.__doc__) if inspect.isroutine(workflow) else ""
    if isinstance(workflow, Graph):
        about = _first_line(settings_of(workflow).description)
    elif isinstance(workflow, Interpreted):
        about = _first_line(workflow.description)
    if not isinstance(name, str) or name == id:
        name = None
    return Entry(id, name, about, workflow=workflow)


def _entries(path: Path, encoding: str | None) -> list[Entry]:
    """The workflows that a file holds, learnt without running it."""
    try:
        if is_graph(path):
            return _graph_entries(path, encoding)
        source = files.read_text(path, encoding)
        if is_python(path, source):
            return _python_entries(path, source)
        mark = script_mark(source)
        about = mark[1].strip() if mark else ""
        return [Entry(path.stem, about=about, path=path)]
    except (SubflowsError, SyntaxError, ValueError, RecursionError, MemoryError):
        return [Entry(path.stem, about="(can't be read)", path=path)]  # starting it says why; the others still work


def _python_entries(path: Path, source: str) -> list[Entry]:
    module = ast.parse(source)
    name, about, has_main = None, ast.get_docstring(module), False
    for statement in module.body:
        match statement:
            case ast.Assign([ast.Name("NAME")], ast.Constant(str(text))):
                name = text
            case ast.AsyncFunctionDef("main") | ast.FunctionDef("main"):
                about, has_main = about or ast.get_docstring(statement), True
            case ast.Assign([ast.Name("main")]):
                has_main = True
            case ast.ImportFrom(names=names):
                has_main |= any((alias.asname or alias.name) == "main" for alias in names)
    return [Entry(path.stem, name, _first_line(about), path)] if has_main else []


def _graph_entries(path: Path, encoding: str | None) -> list[Entry]:
    from subflows.graphs import formats

    entries = []
    for graph in formats.listing(path, encoding):
        id, name, about, part = (str(graph.get(key) or "") for key in ("id", "name", "description", "part"))
        entries.append(Entry(id or path.stem, name or None, _first_line(about), path, part=part or None))
    return entries
