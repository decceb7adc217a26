"""Whether what a coding agent asks to do stays within what the file tools could do."""

from __future__ import annotations

import os
import re
from typing import Any
from urllib.parse import unquote, urlsplit

from subflows.core.errors import UsageError
from subflows.tools.files.folders import Folder

_WRITING = ("edit", "delete", "move")
PATH_KINDS = (*_WRITING, "read", "search")

# The protocol leaves `rawInput` to each agent. These are the names that they give to paths there.
_PATH = re.compile(
    r".*(path|file|file_?name|dir|directory|directories|folder|uri)s?|(source|src|from|destination|dest|dst|target|to)"
    r"|glob|include|pattern",
    re.IGNORECASE,
)
_BY_PATH = ("changes", "fileChanges", "files")  # as mappings, their keys are paths
_WORKING_FOLDER = ("cwd", "workdir")


def is_covered_for_good(kind: str, allow: frozenset[str]) -> bool:
    """Whether `allow` covers every later call too, of which an agent that is told "always" will not ask.

    Another path may be out of bounds, and another mode may stop the asking altogether.
    """
    return kind in allow and kind not in (*PATH_KINDS, "switch_mode")


def is_in_bounds(call: dict[str, Any], folder: Folder) -> bool:
    """For a call of one of `PATH_KINDS`. This blocks."""
    paths, writes = paths_in(call), call["kind"] in _WRITING
    check = folder.check_write if writes else folder.check_read
    try:
        for path in paths:
            check(_as_opened(path))
    except (UsageError, OSError, ValueError):
        return False
    return bool(paths) or not writes


def paths_in(call: dict[str, Any]) -> list[str]:
    """Every path that the request names, wherever it does."""
    paths = []
    stack: list[tuple[str, str, Any]] = [("", "", call.get(part)) for part in ("rawInput", "content", "locations")]
    while stack:
        base, name, value = stack.pop()
        if isinstance(value, dict):
            base = next((value[key] for key in _WORKING_FOLDER if isinstance(value.get(key), str)), base)
            stack += [(base, key, part) for key, part in value.items() if key not in _WORKING_FOLDER]
            if name in _BY_PATH:
                stack += [(base, "path", key) for key in value]
        elif isinstance(value, list):
            stack += [(base, "" if isinstance(part, dict) else name, part) for part in value]
        elif isinstance(value, str) and value and _PATH.fullmatch(name):
            paths.append(os.path.join(base, value))
    if not paths and isinstance(given := call.get("rawInput"), dict) and call.get("kind") not in _WRITING:
        paths = [given[key] for key in _WORKING_FOLDER if isinstance(given.get(key), str)]
    return list(dict.fromkeys(paths))


def _as_opened(path: str) -> str:
    if path.lower().startswith("file:"):
        return unquote(urlsplit(path).path)
    return os.path.expanduser(path)
