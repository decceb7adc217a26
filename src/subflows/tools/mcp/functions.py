"""An MCP server's tools as functions, with names that every provider takes."""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from functools import partial
from typing import Any

from mcp import types

from subflows.core.errors import SubflowsError, unknown
from subflows.models.protocol import EMIT_RESULT
from subflows.tools.mcp import results
from subflows.tools.mcp.connection import Connection


class Function:
    def __init__(self, connection: Connection, tool: types.Tool, name: str, approval: bool, once: bool | None) -> None:
        self._connection = connection
        self._tool = tool.name
        self.__name__ = name
        self.approval = approval
        is_read_only = tool.annotations is not None and tool.annotations.read_only_hint
        self.once = False if once is None and is_read_only else once
        self.definition = {
            "name": name,
            "description": connection.hide(tool.description or tool.title or "", only_keys=True).strip(),
            "parameters": {"type": "object", "properties": {}, **tool.input_schema},
        }

    async def __call__(self, /, **arguments: Any) -> str | list[str | bytes]:
        connection = self._connection
        result = await connection.call(self._tool, arguments)
        if result.is_error:
            raise SubflowsError(results.as_text(result, connection.hide) or "the tool failed, and did not say why.")
        return results.as_value(result, partial(connection.hide, only_keys=True))


def functions_of(
    connection: Connection,
    tools: list[types.Tool],
    prefix: str,
    approval: bool | set[str],
    once: bool | set[str] | None,
) -> list[Function]:
    names = _names([tool.name for tool in tools], prefix)
    guarded = set(names) if approval is True else approval or set()
    for name in guarded - {*names, *names.values()}:  # a slip here would let the tool run unasked
        raise unknown("tool to approve", name, names, f"{connection.label} offers no tools.")
    lasting = once if isinstance(once, set) else set()
    for name in lasting - {*names, *names.values()}:
        raise unknown("tool in once=", name, names, f"{connection.label} offers no tools.")
    functions = []
    for tool in tools:
        spellings = {tool.name, names[tool.name]}
        said = (bool(spellings & lasting) or None) if isinstance(once, set) else once
        functions.append(Function(connection, tool, names[tool.name], bool(spellings & guarded), said))
    return functions


def _names(given: list[str], prefix: str) -> dict[str, str]:
    """The same in whatever order the server lists them, since stored requests hold them."""
    names = {name: re.sub(r"[^A-Za-z0-9_-]|^(?=[0-9-])|^$", "_", prefix + name) for name in given}
    uses = Counter(names.values())
    for name, plain in names.items():
        if len(plain) > 64 or plain == EMIT_RESULT or (uses[plain] > 1 and plain != prefix + name):
            names[name] = f"{plain[:55]}_{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:8]}"
    return names
