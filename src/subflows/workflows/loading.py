"""Workflows from files."""

from __future__ import annotations

import contextlib
import difflib
import hashlib
import inspect
import os
import re
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from subflows.core.errors import UsageError
from subflows.core.files import read_text
from subflows.core.jobs.functions import Workflow
from subflows.graphs import documents
from subflows.graphs.graph import Graph, Interpreted, settings_of

SCRIPT_SUFFIX = ".script"
SCRIPT_MARK = "%subflows script"
"""A script's first line. It travels with the text, and it is not Python, so nothing can import or run the file."""

_MARKED = re.compile(rf"^[ \t]*{SCRIPT_MARK}\b:?(.*)", re.MULTILINE | re.IGNORECASE)
_places: weakref.WeakKeyDictionary[Workflow, tuple[str, str]] = weakref.WeakKeyDictionary()


def loaded_from(workflow: Workflow) -> tuple[str, str] | None:
    """The file that `load_file` found it in, and its name there."""
    try:
        return _places.get(workflow)
    except TypeError:  # it has no hash, or takes no weak reference
        return None


def stand_for(workflow: Workflow, wrapper: Workflow, role: str) -> Workflow:
    """Make the runs of `wrapper` those of one workflow with all that play this role for the same loaded one."""
    place = loaded_from(workflow)
    if place is None:
        raise UsageError(f"a {type(workflow).__name__} can't be told from other workflows. Give an `async def`.")
    file, name = place
    return _found_in(Path(file), f"{name} {role}", wrapper)


def _found_in(file: Path, name: str | None, workflow: Workflow) -> Workflow:
    with contextlib.suppress(TypeError):
        _places[workflow] = (os.path.abspath(file), name or "main")
    return workflow


def load_file(
    path: str | os.PathLike[str],
    *,
    sandbox: bool = False,
    functions: Mapping[str, Callable[..., Any]] | None = None,
    allow_hosts: Iterable[str] = (),
    check_python: Callable[[Path, str], None] | None = None,
    encoding: str | None = None,
) -> Workflow:
    """A graph by its suffix; a `Script` if it is marked or `sandbox` is set; else a function, as trusted code.

    `check_python` gets the file and the very text that is about to be run, and raises to refuse it.
    """
    file, name = split_target(path)
    source = read_text(file, encoding)
    mark = script_mark(source)
    if is_graph(file) and not mark:
        graph = load_graph(path, sandbox=sandbox, encoding=encoding, functions=functions, allow_hosts=allow_hosts)
        return _found_in(file, name, graph)
    if sandbox or mark or file.suffix.lower() == SCRIPT_SUFFIX:
        from subflows.scripts import Script

        if name not in (None, "main"):
            raise UsageError(f"a script starts at its `main`, so it can't be given as {file}:{name}. Give {file}.")
        unmarked = source[: mark.start()] + source[mark.end() :] if mark else source
        return _found_in(file, name, Script(unmarked, file.stem))
    if not is_python(file, source):
        raise UsageError(
            f"{file} is not a workflow file. Give file.py, file.py:function, a script as file{SCRIPT_SUFFIX}, "
            "or a graph in YAML, JSON or TOML."
        )
    if check_python is not None:
        check_python(file, source)
    module = _execute(file, source)
    workflow: Workflow | None = getattr(module, name or "main", None)
    if not callable(workflow):
        found = [
            key
            for key, value in vars(module).items()
            if inspect.iscoroutinefunction(value) and value.__module__ == module.__name__
        ]
        fix = "Define `async def main(ctx, input)` in it."
        if found:
            fix = f"Name one, as in {file}:{found[0]}; it has {', '.join(found)}."
        raise UsageError(f"{file} has no function {name or 'main'!r}. {fix}")
    return _found_in(file, name, workflow)


def is_python(file: Path, source: str) -> bool:
    return file.suffix.lower() == ".py" and not script_mark(source)


def is_graph(file: Path) -> bool:
    return file.suffix.lower() in documents.SUFFIXES


def load_graph(
    path: str | os.PathLike[str], *, sandbox: bool = False, encoding: str | None = None, **options: Any
) -> Graph | Interpreted:
    from subflows.graphs import formats

    file, id = split_target(path)
    if not is_graph(file):
        raise UsageError(f"{file} is not a graph. Give a YAML, JSON or TOML file.")
    document = formats.read(file, id, encoding)
    if formats.is_visualflow(document):
        from subflows.graphs.visualflow.flows import VisualFlow

        return VisualFlow.from_file(file, document, sandbox, encoding)
    graph = Graph(document, _origin=str(file), _sandbox=sandbox, **options)
    if not {"id", "name"} & settings_of(graph).model_fields_set:
        graph.name = file.stem
    return graph


def script_mark(source: str) -> re.Match[str] | None:
    """The line that marks a script, with its description as group 1. Only comments may stand above it."""
    mark = _MARKED.search(source)
    above = source[: mark.start()].split("\n") if mark else []
    return mark if all(line.strip()[:1] in ("", "#") for line in above) else None


def split_target(target: str | os.PathLike[str]) -> tuple[Path, str | None]:
    """`file` or `file:name`, as a file that exists and the name."""
    text, name = os.path.expanduser(os.fspath(target)), None
    head, colon, tail = text.rpartition(":")
    if part := re.fullmatch(r"(.+?\.(?:toml|ya?ml|json)):(.+)", text, re.IGNORECASE):  # an id may be any text
        head, tail = part.groups()
    if colon and (part or tail.isidentifier()) and not os.path.exists(text):
        text, name = head, tail
    if os.path.isdir(text):
        raise UsageError(f"{text} is a folder. Give the workflow's file.")
    file = Path(text)
    if not os.path.exists(text):
        nearby = os.listdir(file.parent) if os.path.isdir(file.parent) else []
        if close := difflib.get_close_matches(file.name, nearby, 1):
            raise UsageError(f"there is no file {file}; did you mean {file.parent / close[0]}?")
        raise UsageError(f"there is no file {file}; check the path, which is read from the current folder.")
    return file, name


def _execute(file: Path, source: str) -> types.ModuleType:
    """Run the file as a module that can import its neighbours, and whose name hides no other module."""
    path = file.resolve()
    module = types.ModuleType(f"subflows_workflow_{hashlib.sha256(os.fsencode(path)).hexdigest()[:12]}")
    module.__file__ = str(path)
    code = compile(source, str(path), "exec", dont_inherit=True)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    sys.modules[module.__name__] = module  # pydantic and dataclasses look annotations up here
    exec(code, vars(module))
    return module
