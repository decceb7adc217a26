"""The embedded model: no key and no server.

mistralrs runs in a child process, because a thread would not keep it out of the host's way: it holds the GIL for
as long as a model loads, logs to the process's stdout, and can't be interrupted while it reads a prompt.
"""

from __future__ import annotations

import importlib.util
import json
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import anyio
from anyio.abc import Process
from anyio.streams.buffered import BufferedByteReceiveStream

from subflows.core.errors import ProviderError, SetupError, UsageError, how_to_install
from subflows.core.secrets.values import Secrets, proxy_urls
from subflows.core.usage import Usage
from subflows.models.protocol import Message, ModelInfo, Reply, Request, Resources
from subflows.models.providers.local.grammar import grammars
from subflows.models.wire.turns import continued

DEFAULT_SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_MAX_OUTPUT_TOKENS = 512
DEFAULT_CONTEXT_TOKENS = 8192

_PROGRAM = Path(__file__).with_name("process.py")
_PIPE_ERRORS = (anyio.IncompleteRead, anyio.BrokenResourceError, anyio.ClosedResourceError, OSError)


class Local:
    """A model that runs on this machine. It needs the extra `local`.

    `source` is a Hugging Face name or a folder of safetensors weights. A session loads it on first use, sends it
    one request at a time, and unloads it when it ends.
    """

    own_server = False

    def __init__(self, source: str | os.PathLike[str] | None = None) -> None:
        self.source = DEFAULT_SOURCE if source is None else os.fspath(source)
        self.name = "local" if source is None else f"local:{self.source}"
        if not self.source.strip():
            raise UsageError("'local:' needs a hub name or a folder after the colon; plain 'local' is the default.")

    def __repr__(self) -> str:
        return f"Local({self.source!r})"

    async def info(self, resources: Resources) -> ModelInfo:
        return ModelInfo((0.0, 0.0), context_tokens=DEFAULT_CONTEXT_TOKENS if self.source == DEFAULT_SOURCE else None)

    async def complete(self, request: Request) -> Reply:
        if request.tools:
            raise ProviderError(
                f"{self.name} can't call tools; give this agent a model that can, such as 'ollama_chat/<name>'.",
                billed=False,
            )
        return await request.resources.get(_Engines).of(self.source).complete(request)


class _Engines:
    """A session's loaded models."""

    def __init__(self) -> None:
        self._engines: dict[str, _Engine] = {}

    def of(self, source: str) -> _Engine:
        if source not in self._engines:
            self._engines[source] = _Engine(source)
        return self._engines[source]

    async def aclose(self) -> None:
        for engine in self._engines.values():
            await engine.unload()


class _Engine:
    """One model's queue. It starts a child when it has none, so a crash costs only the request that met it."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._turn = anyio.Lock()
        self._child: _Child | None = None
        self._failure: SetupError | None = None

    async def complete(self, request: Request) -> Reply:
        earlier = self._failure
        async with self._turn:
            if self._failure is not earlier:  # It failed while this request waited, and would only fail again.
                raise SetupError(str(self._failure))
            try:
                child = await self._idle_child()
            except SetupError as error:
                self._failure = error
                await self.unload()
                raise
            return await child.generate(request)

    async def _idle_child(self) -> _Child:
        if self._child and not await self._child.recover():
            await self.unload()
        with anyio.CancelScope(shield=True):
            child = self._child = self._child or await _Child.start(self._source)
        await child.wait_until_loaded()
        return child

    async def unload(self) -> None:
        child, self._child = self._child, None
        if child:
            await child.aclose()


class _Child:
    """The host's end of `process.py`."""

    def __init__(self, process: Process, log: IO[bytes]) -> None:
        assert process.stdin
        assert process.stdout
        self._process = process
        self._input = process.stdin
        self._output = BufferedByteReceiveStream(process.stdout)
        self._log = log
        self._loaded = False
        self._replying = False
        self._broken = False

    @classmethod
    async def start(cls, source: str) -> _Child:
        if not all(map(importlib.util.find_spec, ("mistralrs", "huggingface_hub"))):
            raise SetupError(f"the embedded model is not installed. {how_to_install('local')}")
        log = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the child)
        try:
            # -P keeps this package's modules from shadowing the libraries that they are named after.
            return cls(await anyio.open_process([sys.executable, "-P", _PROGRAM, source], stderr=log), log)
        except BaseException:
            log.close()
            raise

    async def wait_until_loaded(self) -> None:
        """Cancelling this leaves the child loading for the next request."""
        while not self._loaded:
            try:
                kind, value = await self._receive()
            except ProviderError as error:
                raise SetupError(_without_passwords(str(error))) from None
            if kind == "error":
                raise SetupError(_without_passwords(value))
            if kind == "progress":
                _show(value)
            self._loaded = kind == "ready"

    async def recover(self) -> bool:
        """Discard the rest of an abandoned reply, and say whether the child can take another request."""
        with suppress(ProviderError):
            while self._replying and not self._broken:
                await self._receive()
        return not self._broken and self._process.returncode is None

    async def generate(self, request: Request) -> Reply:
        message = _message_for(request)
        pieces: list[str] = []
        await anyio.lowlevel.checkpoint_if_cancelled()
        self._replying = True
        try:
            await self._send(message)
            while True:
                kind, value = await self._receive()
                if kind == "error":
                    raise ProviderError(value, billed=bool(pieces))
                if kind == "done":
                    finish, input_tokens, output_tokens = value
                    return Reply("".join(pieces), usage=Usage(input_tokens, output_tokens), finish=finish)
                if kind == "text":
                    pieces.append(value)
                request.stream(kind, value)
        finally:
            if self._replying:
                await self._send(None)

    async def _send(self, message: dict[str, Any] | None) -> None:
        """A failure shows at the next `_receive`, which can say why the child ended."""
        # Lone surrogates, as in an undecodable file name, are text that the engine refuses.
        line = json.dumps(message, ensure_ascii=False).encode(errors="replace") + b"\n"
        with anyio.CancelScope(shield=True), suppress(*_PIPE_ERRORS):
            try:
                await self._input.send(line)
            except BaseException:  # Also asyncio's own cancellation, which passes a shield.
                self._broken = True
                self._process.kill()
                raise

    async def _receive(self) -> Any:
        # A buffered line is returned without a checkpoint.
        await anyio.lowlevel.checkpoint_if_cancelled()
        try:
            kind, value = json.loads(await self._output.receive_until(b"\n", sys.maxsize))
        except _PIPE_ERRORS:
            self._broken = True
            raise ProviderError(await self._why_it_ended()) from None
        if kind in ("done", "error"):
            self._replying = False
        return kind, value

    async def _why_it_ended(self) -> str:
        code = await self._process.wait()
        self._log.seek(0)
        last = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        said = f": {last[:300]}" if last and code > 0 else ""
        return f"the embedded model's process ended (exit code {code}{said}); if memory ran out, use a smaller model."

    async def aclose(self) -> None:
        with anyio.CancelScope(shield=True), self._log:
            with suppress(ProcessLookupError):
                self._process.kill()
            await self._process.aclose()


def _message_for(request: Request) -> dict[str, Any]:
    system = [{"role": "system", "content": request.system}] if request.system else []
    schema = request.output_schema
    return {
        "messages": system + [_plain(message) for message in continued(request.messages)],
        "grammars": [] if schema is None else grammars(schema),
        "max_tokens": request.max_output_tokens or DEFAULT_MAX_OUTPUT_TOKENS,
        "sampling": dict(request.sampling or {}),
        "thinking": schema is None and request.reasoning not in (None, "none", "off"),
    }


def _plain(message: Message) -> dict[str, str]:
    """A message as text alone. A conversation resumed from another model may hold tool calls and their results."""
    content = message.get("content") or ""
    if not isinstance(content, str):
        if any(part.get("type") != "text" for part in content):
            raise ProviderError(
                "the embedded model reads only text; give this agent a model that takes images.", billed=False
            )
        content = "\n".join(part["text"] for part in content)
    calls = [f"{call['function']['name']}({call['function']['arguments']})" for call in message.get("tool_calls") or ()]
    role = "assistant" if message["role"] == "assistant" else "user"
    return {"role": role, "content": "\n".join(filter(None, [content, *calls]))}


def _show(line: str) -> None:
    if sys.stderr:
        print(f"\r\x1b[K{line}" if sys.stderr.isatty() else line, file=sys.stderr, flush=True)


def _without_passwords(text: str) -> str:
    """A download's error may quote a proxy's address."""
    return Secrets(proxy_urls(os.environ)).hide(text)
