"""A coding agent's process, through the SDK of the Agent Client Protocol. It needs asyncio."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import Future
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

import acp
from acp import schema

from subflows.core.errors import SubflowsError, UsageError
from subflows.tools.commands.programs import Program, end_group
from subflows.tools.worktrees.worktrees import Worktree

Report = tuple[dict[str, Any], "Future[bool] | None"]
"""An update as JSON, or a tool call together with the verdict that the agent waits for."""

START_SECONDS = 120
_END_SECONDS = 1
_SHOWN = 1000
_LONGEST_LINE = 32 * 2**20


class Process:
    """It is also the protocol's client. It offers the agent no files and no terminal, since the agent has its own."""

    def __init__(self, program: Program, folder: Path, worktree: Worktree | None) -> None:
        self._program = program
        self._secrets = program.secrets()
        self._folder = folder
        self._worktree = worktree
        self._send: Callable[[Report], None] = lambda report: None
        self._process: asyncio.subprocess.Process | None = None
        self._connection: Any = None
        self._session_id = ""
        self._stderr_tail = b""

    async def prompt(self, text: str, send: Callable[[Report], None]) -> str:
        """Gives the reason why its turn ended."""
        self._send = send
        try:
            if self._process is None:
                async with asyncio.timeout(START_SECONDS):
                    await self._start()
            block = schema.TextContentBlock(type="text", text=text)
            return str((await self._connection.prompt(session_id=self._session_id, prompt=[block])).stop_reason)
        except TimeoutError:
            problem = f"did not start in {START_SECONDS} s. Check that it speaks the Agent Client Protocol"
        except acp.RequestError as error:
            problem = f"failed: {error} {error.data or ''}".strip()
        except (ConnectionError, ValueError):
            problem = "has stopped, or does not speak the Agent Client Protocol"
            await asyncio.wait([self._listener], timeout=_END_SECONDS)
        # Each is cut only after its keys are hidden, since half a key would not be found.
        problem = self._secrets.hide(problem)[:_SHOWN]
        stderr_tail = self._secrets.hide(self._stderr_tail.decode(errors="replace")).strip()[-_SHOWN:]
        said = f" It said: {stderr_tail}" if stderr_tail else ""
        raise SubflowsError(f"the agent {self._program.name} {problem}.{said}")

    async def _start(self) -> None:
        pipe = asyncio.subprocess.PIPE
        try:
            self._process = process = await asyncio.create_subprocess_exec(
                *self._program.argv(Path.cwd(), None),
                cwd=self._folder,
                env=self._program.environment(self._worktree),
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                limit=_LONGEST_LINE,
                start_new_session=True,
            )
        except OSError as error:
            raise UsageError(f"can't start the agent {self._program.name} ({error.strerror}).") from None
        assert process.stderr is not None
        self._listener = asyncio.create_task(self._listen(process.stderr))
        self._connection = acp.connect_to_agent(cast(acp.Client, self), process.stdin, process.stdout)
        ours = schema.Implementation(name="subflows", version=version("subflows"))
        await self._connection.initialize(protocol_version=acp.PROTOCOL_VERSION, client_info=ours)
        self._session_id = (await self._connection.new_session(cwd=str(self._folder), mcp_servers=[])).session_id

    async def _listen(self, stderr: asyncio.StreamReader) -> None:
        while chunk := await stderr.read(2**16):
            self._stderr_tail = (self._stderr_tail + chunk)[-(2**16) :]

    async def end(self, send: Callable[[Report], None]) -> None:
        if self._process is None:
            return
        self._send = lambda report: None
        end_group(self._process.pid)
        with contextlib.suppress(Exception):
            await self._connection.close()
        with contextlib.suppress(TimeoutError):  # a process that has left the group may keep a pipe open
            await asyncio.wait_for(self._drain(), _END_SECONDS)

    async def _drain(self) -> None:
        assert self._process is not None
        await self._listener
        await self._process.communicate(b"")

    # What the agent calls

    async def session_update(self, session_id: str, update: Any, **_: Any) -> None:
        self._send((_as_json(update), None))

    async def request_permission(
        self, session_id: str, tool_call: schema.ToolCallUpdate, options: list[schema.PermissionOption], **_: Any
    ) -> schema.RequestPermissionResponse:
        verdict: Future[bool] = Future()
        self._send((_as_json(tool_call), verdict))
        wanted = "allow_once" if await asyncio.wrap_future(verdict) else "reject_once"
        for option in options:
            if option.kind == wanted:
                chosen = schema.AllowedOutcome(outcome="selected", option_id=option.option_id)
                return schema.RequestPermissionResponse(outcome=chosen)
        return schema.RequestPermissionResponse(outcome=schema.DeniedOutcome(outcome="cancelled"))


def _as_json(message: Any) -> dict[str, Any]:
    return dict(message.model_dump(mode="json", by_alias=True, exclude_none=True))
