"""An MCP server as a source of tools. Needs the extra `mcp`."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from subflows.core.errors import UsageError, how_to_install
from subflows.core.limits import check_number
from subflows.tools.mcp.configs import about_server, servers_in


class MCPTools:
    """The tools of one MCP server, for `Session(tools=[...])`. The session connects on entry and leaves on exit.

    Args:
        server: A program to start, or the `http://` or `https://` address of a running server.
        args: The program's arguments.
        env: Its environment, beyond a few basics such as `PATH`, `HOME` and your proxy. It inherits none of your keys.
        cwd: The folder that it starts in, if not the current one.
        headers: Sent with each HTTP request.
        prefix: Put before each tool's name.
        approval: The tools that a person must allow each time, or `True` for all.
        start_timeout: Seconds in which the server must start and list its tools.
        once: As in `subflows.tool`, for all its tools, or the names of those for which it is `True`. Where it does not
            say, a tool that the server marks as read-only counts as `False`.
    """

    def __init__(
        self,
        server: str | os.PathLike[str],
        args: Sequence[str | os.PathLike[str]] = (),
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        headers: Mapping[str, str] | None = None,
        prefix: str = "",
        approval: bool | Iterable[str] = False,
        start_timeout: float = 60,
        once: bool | Iterable[str] | None = None,
    ) -> None:
        if not find_spec("mcp"):
            raise UsageError(f"MCPTools needs the MCP SDK. {how_to_install('mcp')}")
        if not isinstance(server, str | os.PathLike) or not os.fspath(server).strip():
            raise UsageError('an MCP server is a program or a URL, as in MCPTools("uvx", ["mcp-server-time"]).')
        if not isinstance(args, list | tuple) or not all(isinstance(arg, str | os.PathLike) for arg in args):
            raise UsageError("an MCP server's args must be a list of strings.")
        if not isinstance(prefix, str) or not re.fullmatch(r"([A-Za-z_][A-Za-z0-9_-]{0,31})?", prefix):
            raise UsageError(f"prefix must be at most 32 ASCII letters, digits and underscores; got {prefix!r}.")
        check_number("start_timeout", start_timeout)
        self._server = os.fspath(server)
        self._args = [os.fspath(arg) for arg in args]
        self._env = _strings("env", env, r"[^\0]*")
        self._headers = {name: value.strip() for name, value in _strings("headers", headers, r"\s*[ -~]*\s*").items()}
        if cwd is not None and not os.path.isdir(cwd):
            raise UsageError("an MCP server's cwd must be a folder that exists.")
        self._cwd = None if cwd is None else os.path.abspath(cwd)
        self._variables: Mapping[str, str] = {}
        self._prefix = prefix
        self._approval = approval is True or _tool_names(approval or ())
        self._once = once if isinstance(once, bool | None) else _tool_names(once)
        self._start_timeout = start_timeout
        self._remote = re.match(r"[A-Za-z]+://", self._server) is not None
        if self._remote:
            self._label = _origin(self._server)
            if args or env or cwd:
                raise UsageError(
                    "args, env and cwd are for an MCP server that is a program. Give a URL headers instead."
                )
        else:
            program = self._server if args else self._server.split()[0]
            self._label = os.path.basename(program)
            if headers:
                raise UsageError("headers are for an MCP server at a URL. Give a program env instead.")

    @classmethod
    def from_file(
        cls, path: str | os.PathLike[str], *, approval: bool = False, once: bool | None = None
    ) -> list[MCPTools]:
        """The servers of an `.mcp.json`, with `${VAR}` and `${VAR:-default}` expanded. It names programs to run.

        Their tools are named `mcp__SERVER__TOOL`.

        Args:
            path: The file. Its programs start in its folder.
            approval: Have a person allow each call.
            once: As for one server, where the file does not say.
        """
        file, servers = Path(path).expanduser(), []
        for config in servers_in(file):
            arguments: dict[str, Any] = {"once": once, **config.arguments}
            if approval:
                arguments["approval"] = True
            try:
                server = cls(**arguments)
            except UsageError as error:
                raise about_server(file, config.name, error) from None
            server._label, server._prefix, server._variables = config.name, f"mcp__{config.name}__", config.variables
            servers.append(server)
        return servers

    def __repr__(self) -> str:
        return f"MCPTools({self._label!r})"

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[Sequence[Callable[..., Awaitable[Any]]]]:
        """The server's tools as async functions, for the length of the block. A session calls this for you."""
        from subflows.tools.mcp.connection import Connection
        from subflows.tools.mcp.functions import functions_of

        connection = Connection(
            self._label, self._server, self._remote, self._args, self._env, self._headers, self._cwd, self._variables
        )
        async with connection.open(self._start_timeout) as tools:
            yield functions_of(connection, tools, self._prefix, self._approval, self._once)


def _tool_names(given: str | Iterable[str]) -> set[str]:
    return {given} if isinstance(given, str) else set(given)


def _strings(what: str, given: Any, pattern: str) -> dict[str, str]:
    if given is not None and not isinstance(given, Mapping):
        raise UsageError(f"an MCP server's {what} must be a dict of strings.")
    for name, value in (given or {}).items():
        if not isinstance(name, str) or not re.fullmatch(r"[^\s\0=:]+", name):
            raise UsageError(f"a name in an MCP server's {what} is empty, or holds a space, ':' or '='.")
        if not isinstance(value, str) or not re.fullmatch(pattern, value):
            raise UsageError(f"{what}[{name!r}] must be a string of plain characters. Check that its value is set.")
    return dict(given or {})


def _origin(url: str) -> str:
    """All that messages show of a URL, since the rest may hold a key."""
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
    raise UsageError("an MCP server's URL must look like https://host/mcp or http://localhost:8000/mcp.")
