"""A walled child process, as a stream of checked messages that ends in one clear error."""

from __future__ import annotations

import contextvars
import logging
import signal
import sys
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
from anyio.lowlevel import checkpoint

from subflows.core.errors import LimitError, ScriptError, SubflowsError, error_text
from subflows.core.limits import Limits
from subflows.core.scheduling.tasks import Signal, Tasks
from subflows.scripts import messages, processes
from subflows.scripts.messages import BadMessage, TooDeep
from subflows.scripts.warm_pool import SCRIPT, WarmPool
from subflows_sandbox.shared.channel import MAX_MESSAGE, OUT_OF_CPU, OUT_OF_MEMORY, writer

logger = logging.getLogger("subflows")

_LONGEST_TURN = 0.005
"""Seconds that the host spends on one child's messages before the loop's other tasks run."""

_LONGEST_RESULT = 2**28
"""Characters in a result when `max_script_result` is lifted."""

_EXITS = {OUT_OF_CPU: "max_script_cpu", OUT_OF_MEMORY: "max_script_memory"}
if sys.platform == "win32":
    _EXITS[0xC0000044] = "max_script_cpu"
else:
    _EXITS[-signal.SIGXCPU] = "max_script_cpu"

_PASSED = {
    "max_script_cpu": "used more than {:g} s of CPU time",
    "max_script_memory": "needed more than {:,} bytes of memory",
    "max_script_nesting": "handed over a value nested more than {:,} levels deep",
    "max_script_logs": "logged and printed more than {:,} characters",
    "max_script_result": "returned more than {:,} characters",
}
_ADVICE = {
    "max_script_cpu": "Look for an endless loop, or a regular expression that backtracks.",
    "max_script_memory": "Keep less data at once.",
    "max_script_nesting": "Flatten it.",
    "max_script_logs": "Log less.",
    "max_script_result": "Return a summary; each agent's output stays in the run's record.",
}

_encode = writer(lenient=True)


def passed(limit: str, limits: Limits, line: int | None = None, subject: str = "the script") -> LimitError:
    value = getattr(limits, limit)
    what = "was too much for this machine" if value is None else _PASSED[limit].format(value)
    return LimitError(f"{at(line)}{subject} {what} ({limit}). {_ADVICE[limit]}")


def at(line: int | None) -> str:
    return "" if line is None else f"line {line}: "


class Fatal(Exception):
    """Ends the child with `error`. Any other error is passed to the script, which can catch it."""

    def __init__(self, error: SubflowsError) -> None:
        self.error = error


def _lines_from(role: str, limits: Limits) -> messages.Lines:
    """Only the message that carries a result may be longer than `MAX_MESSAGE`: a script's, or a worker's answer."""
    result_kind = "returned" if role == SCRIPT else "ok"
    characters = limits.max_script_result
    if characters is None:
        characters = _LONGEST_RESULT
    result_bytes = 6 * characters + 1024  # an escaped character takes six bytes
    return messages.Lines(MAX_MESSAGE, {result_kind: result_bytes})


class Child:
    """Starts at once, and lives until `close`, a passed limit or a bad message.

    Args:
        role: The module that it runs, under `subflows_sandbox`.
        subject: What it runs, for errors: `"the script"`.
        on_message: Takes a message's kind and arguments. No other is read until what it returns has been awaited.
            It may raise `BadMessage`, or `Fatal` or a `SubflowsError` to end the child with.
        on_end: Called once, with the reason.
        warm_pool: Where to get a process that has started already.
    """

    def __init__(
        self,
        tasks: Tasks,
        role: str,
        subject: str,
        limits: Limits,
        on_message: Callable[[str, list[Any]], Awaitable[None] | None],
        on_end: Callable[[SubflowsError], None],
        warm_pool: WarmPool | None = None,
    ) -> None:
        self._tasks = tasks
        self._subject = subject
        self._limits = limits
        self._lines = _lines_from(role, limits)
        self._on_message = on_message
        self._on_end = on_end
        self._outbox = bytearray()
        self._wake_writer: Signal | None = None
        self._scope: anyio.CancelScope | None = None
        self._gone = tasks.signal()
        self._backlog: deque[bytes] = deque()
        self._unblocked = False  # the child has just had the reply that it was waiting for
        self._busy = 0.0  # seconds of the host's CPU time that its messages have taken
        self.sent = self.queued = 0
        """Messages and bytes given to `send` so far."""
        self.ending: SubflowsError | None = None
        try:
            self._process = processes.spawn(role) if warm_pool is None else warm_pool.take(role)
        except OSError as error:
            raise ScriptError(f"can't start a process for {subject}: {error_text(error)}") from error
        self._pipes = processes.Pipes(self._process)
        self.send("limits", limits.max_script_cpu, limits.max_script_memory)
        tasks.spawn(self._serve, contextvars.copy_context(), self._finish)

    @property
    def written(self) -> int:
        return self.queued - len(self._outbox)

    def send(self, *message: Any, now: bool = False) -> None:
        """Never blocks. Unless `now`, the message goes out with the others of this turn of the loop."""
        if self.ending is None:
            data = _encode(message).encode() + b"\n"
            self.sent += 1
            self.queued += len(data)
            self._outbox += data
            if now:
                self._unblocked = True
                del self._outbox[: self._pipes.write_nowait(self._outbox)]
            if self._outbox and self._wake_writer is not None:
                self._wake_writer.set()
                self._wake_writer = None

    def kill(self, reason: SubflowsError | None = None) -> None:
        if self.ending is None:
            self.ending = reason or ScriptError(f"{self._subject} was stopped")
            self._process.kill()
            self._outbox.clear()
            if self._scope is not None:
                self._scope.cancel()
            self._on_end(self.ending)

    def close(self) -> None:
        """Kill the process and reap it. The wait is short, since a process can't delay a kill."""
        self.kill()
        self._process.wait()

    async def aclose(self) -> None:
        """Kill the process, and wait until the task that served it has ended."""
        self.kill()
        await self._tasks.outlast(self._gone)

    def _finish(self) -> None:
        self.close()
        self._pipes.close()
        self._gone.set()

    async def _serve(self) -> None:
        try:
            if self.ending is None:
                async with anyio.create_task_group() as group:
                    self._scope = group.cancel_scope
                    group.start_soon(self._write)
                    self.kill(await self._read())
        except Exception as error:
            logger.exception("lost the process of %s", self._subject)
            self.kill(ScriptError(f"lost the process of {self._subject}: {error_text(error)}"))
        except self._tasks.cancelled:  # the loop is closing
            pass
        finally:
            self._finish()

    async def _write(self) -> None:
        while True:
            if not self._outbox:
                self._wake_writer = self._tasks.signal()
                await self._wake_writer.wait()
            del self._outbox[: self._pipes.write_nowait(self._outbox)]
            if self._outbox:
                written = await self._pipes.write(self._outbox)
                del self._outbox[:written]

    async def _read(self) -> SubflowsError:
        limits = self._limits
        try:
            while chunk := await self._pipes.read():
                self._backlog += self._lines.feed(chunk)
                while self._backlog:
                    if (waiting := self._take_turn()) is not None:
                        await waiting
                    if self._backlog:
                        await checkpoint()
                    # A message may cost the host far more than it cost the child, so the host's time has a cap too.
                    if limits.max_script_cpu is not None and self._busy > limits.max_script_cpu + 1:
                        return passed("max_script_cpu", limits, None, self._subject)
        except TooDeep:
            return passed("max_script_nesting", limits, None, self._subject)
        except BadMessage as error:
            return ScriptError(f"the process of {self._subject} sent a bad message: {error}")
        except Fatal as fatal:
            return fatal.error
        except SubflowsError as error:
            return error
        return self._exit_error()

    def _take_turn(self) -> Awaitable[None] | None:
        """Handle messages until there are no more, one has to wait, or the turn is over."""
        began = time.thread_time()
        deadline = time.perf_counter() + _LONGEST_TURN
        waiting = None
        while self._backlog and waiting is None and self.ending is None and time.perf_counter() < deadline:
            kind, arguments = messages.parse(self._backlog.popleft(), self._limits.max_script_nesting)
            if kind in ("limit", "crash"):
                raise self._reported_error(kind, arguments)
            self._unblocked = False
            waiting = self._on_message(kind, arguments)
            if self._unblocked and not self._backlog and (chunk := self._pipes.read_soon()):
                self._backlog += self._lines.feed(chunk)
        self._busy += time.thread_time() - began
        return waiting

    def _reported_error(self, kind: str, arguments: list[Any]) -> SubflowsError:
        if kind == "crash":
            messages.check(kind, arguments, [str])
            return ScriptError(f"the process of {self._subject} failed: {arguments[0][:1000]}")
        messages.check(kind, arguments, [str, (int, type(None))])
        if arguments[0] not in _EXITS.values():
            raise BadMessage("there is no such limit")
        return passed(arguments[0], self._limits, arguments[1], self._subject)

    def _exit_error(self) -> SubflowsError:
        # A process closes its pipes as it ends, when its exit code is settled. So the kill stops only one that runs on.
        self._process.kill()
        code = self._process.wait()
        if code in _EXITS:
            return passed(_EXITS[code], self._limits, None, self._subject)
        how = f"signal {-code}" if code < 0 else f"exit code {code}"
        hint = "Look for endless recursion, or very large or deeply nested data."
        return ScriptError(f"the process of {self._subject} ended unexpectedly ({how})", hint=hint)
