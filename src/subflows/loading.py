"""Workflows from files."""

from __future__ import annotations

import difflib
import hashlib
import inspect
import os
import sys
import types
from pathlib import Path

from subflows.core.errors import UsageError
from subflows.core.flows import Workflow
from subflows.files import read_source


def load(path: str | os.PathLike[str]) -> Workflow:
    """The workflow in a file: `file.py` gives its `main`, and `file.py:name` another function.

    The file is run as trusted code, like any module that you import.
    """
    file, name = split_target(path)
    if file.suffix.lower() != ".py":
        raise UsageError(f"{file} is not a workflow file. Give a Python file, as file.py or file.py:function.")
    module = _execute(file)
    workflow: Workflow | None = getattr(module, name or "main", None)
    if not callable(workflow):
        found = [
            key
            for key, value in vars(module).items()
            if inspect.iscoroutinefunction(value) and value.__module__ == module.__name__
        ]
        fix = f"Name one, as in {file}:{found[0]}; it has {', '.join(found)}." if found else _DEFINE
        raise UsageError(f"{file} has no function {name or 'main'!r}. {fix}")
    return workflow


_DEFINE = "Define `async def main(ctx, input)` in it."


def split_target(target: str | os.PathLike[str]) -> tuple[Path, str | None]:
    """`file` or `file:name`, as a file that exists and the name."""
    text, name = os.path.expanduser(os.fspath(target)), None
    head, colon, tail = text.rpartition(":")
    if colon and tail.isidentifier() and not os.path.exists(text):
        text, name = head, tail
    if os.path.isdir(text):
        raise UsageError(f"{text} is a folder. Give the workflow's file.")
    file = Path(text)
    if not os.path.exists(text):
        nearby = os.listdir(file.parent) if os.path.isdir(file.parent) else []
        close = difflib.get_close_matches(file.name, nearby, 1)
        raise UsageError(
            f"there is no file {file}" + (f"; did you mean {file.parent / close[0]}?" if close else _CHECK)
        )
    return file, name


_CHECK = "; check the path, which is read from the current folder."


def _execute(file: Path) -> types.ModuleType:
    """Run the file as a module that can import its neighbours, and whose name hides no other module."""
    path = file.resolve()
    module = types.ModuleType(f"subflows_workflow_{hashlib.sha256(os.fsencode(path)).hexdigest()[:12]}")
    module.__file__ = str(path)
    code = compile(read_source(file), str(path), "exec", dont_inherit=True)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    sys.modules[module.__name__] = module  # pydantic and dataclasses look annotations up here
    exec(code, vars(module))
    return module
