"""Importing litellm and clearing up after it, so that its process-wide habits stay out of the host."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import importlib
import logging
import os
import sys
import threading
import warnings
import weakref
from contextlib import suppress
from typing import Any

from subflows.models.providers.litellm.stream import LiteLLMStream
from subflows.models.wire.loop import LoopThread, on_loop_thread

# Set only while litellm loads, and only where the user has not: bundled tables instead of downloads, and no `.env`.
_IMPORT_SETTINGS = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_MODE": "PRODUCTION",
}
_LOGGERS = ("LiteLLM", "httpx", "httpx2", "openai._base_client")
_ITS_WARNINGS = {"Accessing the .* attribute on the instance is deprecated": "litellm", ".*`ReadOnly` qualifier": ""}
_CALLBACK_GRACE = 2.0
_HTTP_LIBRARIES = ("httpx", "httpx2")
_importing = threading.Lock()

listener: contextvars.ContextVar[LiteLLMStream | None] = contextvars.ContextVar("listener", default=None)
"""The call that is shown the HTTP requests of this task."""

# The loop of each HTTP client that litellm made on a `Runtime`. litellm caches its clients under their loop's `id`, so
# an entry also keeps that id from going to a new loop while the closed client could still be found under it.
_loops: weakref.WeakKeyDictionary[Any, asyncio.AbstractEventLoop] = weakref.WeakKeyDictionary()
_loops_lock = threading.Lock()


class Runtime(LoopThread):
    """A session's place to run litellm, which works only on asyncio."""

    def __init__(self) -> None:
        self._litellm: Any = None
        super().__init__()

    async def litellm(self) -> Any:
        """The module. The import takes seconds, in a worker thread, so that waiting for it can be cancelled."""
        if self._litellm is None:
            self._litellm = await asyncio.to_thread(_import)
        return self._litellm

    async def wind_down(self) -> None:
        if self._litellm is None:
            return
        # litellm reports each call to the user's callbacks, if any, from a task of its own.
        if reports := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(reports, timeout=_CALLBACK_GRACE)
        with _loops_lock:
            clients = [client for client, loop in _loops.items() if loop is asyncio.get_running_loop()]
        for client in clients:
            await client.aclose()


def _import() -> Any:
    with _importing:
        for name in _LOGGERS:
            logging.getLogger(name).addFilter(_is_the_hosts)
        first = "litellm" not in sys.modules
        settings = {name: value for name, value in _IMPORT_SETTINGS.items() if first and name not in os.environ}
        os.environ.update(settings)
        try:
            litellm: Any = importlib.import_module("litellm")
            if first:
                # Otherwise downloaded by the first call to Anthropic, when the setting is gone.
                with suppress(ImportError, AttributeError):
                    importlib.import_module("litellm.anthropic_beta_headers_manager").reload_beta_headers_config()
                litellm.disable_hf_tokenizer_download = True
        finally:
            for name in settings:
                os.environ.pop(name, None)
        litellm.suppress_debug_info = True  # a banner on stdout with every error
        # litellm hides these only on import. Test runners reset the filters, and as errors they lose replies or costs.
        for message, module in _ITS_WARNINGS.items():
            warnings.filterwarnings("ignore", message, module=module)
        for name in _HTTP_LIBRARIES:
            with suppress(ImportError):
                _instrument(importlib.import_module(name).AsyncClient)
        return litellm


@functools.cache
def _instrument(client_class: Any) -> None:
    """Wrap two public methods of an httpx client, as tracing libraries do. Outside our own calls they are unchanged.

    litellm's `client=` would be the way to see the bytes, but it takes another type for each provider, and is ignored
    for the Responses format.
    """
    init, send = client_class.__init__, client_class.send

    @functools.wraps(init)
    def noting_init(client: Any, *args: Any, **kwargs: Any) -> None:
        init(client, *args, **kwargs)
        if on_loop_thread.get():
            with suppress(RuntimeError), _loops_lock:  # in a worker thread it belongs to no loop
                _loops[client] = asyncio.get_running_loop()

    @functools.wraps(send)
    async def overheard_send(client: Any, request: Any, **options: Any) -> Any:
        call = listener.get()
        if call is None or request.method != "POST":
            return await send(client, request, **options)
        if not options.get("stream"):
            response = await send(client, request, **options)
            call.overhear(response.content)
            return response
        if (body := call.amended(await request.aread())) is not None:
            headers = {name: value for name, value in request.headers.items() if name != "content-length"}
            request = type(request)("POST", request.url, headers=headers, content=body, extensions=request.extensions)
        response = await send(client, request, **options)
        decoded = response.aiter_bytes

        def relayed(chunk_size: int | None = None) -> Any:
            del response.aiter_bytes  # a second reader gets what the first one stored
            return call.relay(response.status_code, response.headers, decoded())

        response.aiter_bytes = relayed  # every other way to read a body goes through it
        call.responses.append(response)
        return response

    client_class.__init__, client_class.send = noting_init, overheard_send


def _is_the_hosts(record: logging.LogRecord) -> bool:
    """Drop what is logged about our calls, which goes straight to the terminal and may quote a key, unless asked."""
    return not on_loop_thread.get() or "LITELLM_LOG" in os.environ
