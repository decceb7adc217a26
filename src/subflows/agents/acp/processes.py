"""A coding agent's process, through the SDK of the Agent Client Protocol. It needs asyncio."""

from __future__ import annotations

import asyncio
import contextlib
import re
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

import acp
from acp import schema
from acp.connection import StreamDirection, StreamEvent

from subflows.agents.acp import sign_in
from subflows.agents.acp.meter import TURN_USAGE
from subflows.core.errors import SubflowsError, UsageError
from subflows.tools.commands.programs import Program, end_group
from subflows.tools.worktrees.worktrees import Worktree

Report = tuple[dict[str, Any], "Future[bool] | None"]
"""An update as JSON, or a tool call together with the verdict that the agent waits for.

The call has `isForGood` if the only yes that the agent offers covers later calls too.
"""

START_SECONDS = 120
_END_SECONDS = 1
_SHOWN = 1000
_LONGEST_LINE = 32 * 2**20
_WORK = ("agent_message_chunk", "agent_thought_chunk", "tool_call")


class _NotSignedIn(Exception):
    pass


class Process:
    """It is also the protocol's client. It offers the agent no files and no terminal, since the agent has its own."""

    def __init__(self, program: Program, folder: Path, worktree: Worktree | None, auth: str | None) -> None:
        self._program = program
        self._secrets = program.secrets()
        self._folder = folder
        self._worktree = worktree
        self._send: Callable[[Report], None] = lambda report: None
        self._process: asyncio.subprocess.Process | None = None
        self._connection: Any = None
        self._session_id = ""
        self._result: dict[str, Any] = {}  # of our last request, with the fields that the SDK drops
        self._auth = auth
        self._methods: list[sign_in.Method] = []
        self._untried: list[str] = []
        self._has_worked = False  # in this turn, so that its prompt may not be sent again
        self._stderr_tail = b""

    async def prompt(self, text: str, send: Callable[[Report], None]) -> str:
        """Gives the reason why its turn ended."""
        self._send, self._has_worked = send, False
        try:
            if self._process is None:
                async with asyncio.timeout(START_SECONDS):
                    await self._start()
            block = schema.TextContentBlock(type="text", text=text)
            turn = await self._signed_in(partial(self._connection.prompt, session_id=self._session_id, prompt=[block]))
            self._report_turn_usage()
            return str(turn.stop_reason)
        except _NotSignedIn as error:
            problem = f"is not signed in ({self._secrets.hide(str(error))[:300]}). {sign_in.advice(self._methods)}"
        except TimeoutError:
            problem = f"did not start in {START_SECONDS} s. Check that it speaks the Agent Client Protocol"
        except acp.RequestError as error:
            problem = f"failed: {_said(error)}"
        except (ConnectionError, ValueError):
            problem = "has stopped, or does not speak the Agent Client Protocol"
            await asyncio.wait([self._listener], timeout=_END_SECONDS)
        # Each is cut only after its keys are hidden, since half a key would not be found.
        problem = self._secrets.hide(problem)[:_SHOWN]
        stderr_tail = self._secrets.hide(self._stderr_tail.decode(errors="replace")).strip()[-_SHOWN:]
        said = f" It said: {stderr_tail}" if stderr_tail else ""
        raise SubflowsError(f"the agent {self._program.name} {problem}.{said}")

    async def _start(self) -> None:
        pipe, environment = asyncio.subprocess.PIPE, self._program.environment(self._worktree)
        try:
            self._process = process = await asyncio.create_subprocess_exec(
                *self._program.argv(Path.cwd(), None),
                cwd=self._folder,
                env=environment,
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
        client = cast(acp.Client, self)
        self._connection = acp.connect_to_agent(client, process.stdin, process.stdout, observers=[self._keep_result])
        await self._connection.initialize(
            protocol_version=acp.PROTOCOL_VERSION,
            client_capabilities=schema.ClientCapabilities.model_validate({"session": {"tokenUsage": {}}}),
            client_info=schema.Implementation(name="subflows", version=version("subflows")),
        )
        self._methods = sign_in.methods_in(self._result)
        if self._auth is None:
            self._untried = sign_in.unattended(self._methods, environment)
        elif self._auth in (method["id"] for method in self._methods if sign_in.can_be_chosen(method)):
            self._untried = [self._auth]
            await self._sign_in("")
        else:
            raise _NotSignedIn(f"auth={self._auth!r} is none of its ways")
        session = await self._signed_in(partial(self._connection.new_session, cwd=str(self._folder), mcp_servers=[]))
        self._session_id = session.session_id

    async def _signed_in(self, request: Callable[[], Awaitable[Any]]) -> Any:
        """Sign in only when the agent asks, since that may replace the login that it has stored."""
        while True:
            try:
                return await request()
            except acp.RequestError as error:
                if self._has_worked or not _wants_sign_in(error):
                    raise
                if not self._methods and "auth" not in _said(error).lower():  # the code is JSON-RPC's for any failure
                    raise
                await self._sign_in(_said(error))

    async def _sign_in(self, refusal: str) -> None:
        while self._untried:
            method = self._untried.pop(0)
            try:
                await asyncio.wait_for(self._connection.authenticate(method_id=method), START_SECONDS)
            except acp.RequestError as error:
                refusal = f"{method}: {_said(error)}"
            else:
                return
        raise _NotSignedIn(refusal)

    def _keep_result(self, event: StreamEvent) -> None:
        if event.direction is StreamDirection.INCOMING and isinstance(result := event.message.get("result"), dict):
            self._result = result

    def _report_turn_usage(self) -> None:
        try:
            usage = schema.Usage.model_validate(self._result.get("usage"))
        except ValueError:
            return
        self._send(({"sessionUpdate": TURN_USAGE, "usage": _as_json(usage)}, None))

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
        self._has_worked |= update.session_update in _WORK
        self._send((_as_json(update), None))

    async def request_permission(
        self, session_id: str, tool_call: schema.ToolCallUpdate, options: list[schema.PermissionOption], **_: Any
    ) -> schema.RequestPermissionResponse:
        offered = {option.kind: option.option_id for option in reversed(options)}
        chosen = offered.get("reject_once", offered.get("reject_always"))
        if (yes := offered.get("allow_once", offered.get("allow_always"))) is not None:
            verdict: Future[bool] = Future()
            self._send((_as_json(tool_call) | {"isForGood": "allow_once" not in offered}, verdict))
            if await asyncio.wrap_future(verdict):
                chosen = yes
        if chosen is None:
            return schema.RequestPermissionResponse(outcome=schema.DeniedOutcome(outcome="cancelled"))
        return schema.RequestPermissionResponse(outcome=schema.AllowedOutcome(outcome="selected", option_id=chosen))


def _said(error: acp.RequestError) -> str:
    return f"{error} {error.data or ''}".strip()


def _wants_sign_in(error: acp.RequestError) -> bool:
    has_the_code = error.code == acp.RequestError.auth_required().code
    return has_the_code or bool(re.search("authentication.required", _said(error), re.IGNORECASE))


def _as_json(message: Any) -> dict[str, Any]:
    return dict(message.model_dump(mode="json", by_alias=True, exclude_none=True))
