"""A session's place to run litellm, so that its process-wide habits stay out of the host and of other sessions."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import logging
import os
import sys
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from subflows.core.errors import SetupError
from subflows.core.imports import importing, load
from subflows.models.providers.litellm.relay import Relay
from subflows.models.wire.connections import Connections, new_session
from subflows.models.wire.loop import on_loop_thread, other_work

if TYPE_CHECKING:
    import aiohttp

# Set only while litellm loads, and only where the user has not: bundled tables instead of downloads, and no `.env`.
_IMPORT_SETTINGS = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_MODE": "PRODUCTION",
}
_LOGGERS = ("LiteLLM", "httpx", "httpx2", "openai._base_client")
_ITS_WARNINGS = {"Accessing the .* attribute on the instance is deprecated": "litellm", ".*`ReadOnly` qualifier": ""}
_CALLBACK_GRACE = 2.0

_call: contextvars.ContextVar[tuple[aiohttp.ClientSession, Relay]] = contextvars.ContextVar("call")
"""Of the call that this task makes: its session's HTTP client, and who gets the response."""


class Runtime(Connections):
    """litellm works only on asyncio, and blocks its loop at times, so it always has a thread."""

    def __init__(self) -> None:
        # OpenAI's SDK uses httpx as soon as `sys.modules` has it, so the host's loop must not see it half imported.
        import httpx  # noqa: F401

        super().__init__(needs_thread=True)
        self._litellm: Any = None

    async def litellm(self) -> Any:
        """The module. The import takes seconds, in a worker thread, so that waiting for it can be cancelled."""
        if self._litellm is None:
            self._litellm = await asyncio.to_thread(_import)
        return self._litellm

    async def call(self, arguments: Callable[[], dict[str, Any]], relay: Relay) -> None:
        """Have litellm send a request through this session's client. `relay` gets the response."""
        self._check_settings()
        _call.set((self.session(), relay))
        await relay.follow(lambda: self._litellm.acompletion(**arguments()))

    def _check_settings(self) -> None:
        """Refuse those with which litellm would leave our client aside. We could not tell then how a reply ended."""
        handler = load("litellm.llms.custom_httpx.http_handler").AsyncHTTPHandler
        if self._litellm.aclient_session or not handler.should_use_aiohttp_transport():
            raise SetupError(
                "subflows gives litellm an HTTP client of its own, which one of litellm's settings overrules. Unset "
                "LITELLM_HTTP2 and DISABLE_AIOHTTP_TRANSPORT, and leave litellm.http2, litellm.aclient_session and "
                "litellm.disable_aiohttp_transport as they are by default."
            )

    def _new_session(self) -> aiohttp.ClientSession:
        return new_session(middlewares=[_through_relay])

    async def _close(self) -> None:
        # litellm reports each call to the user's callbacks, if any, from a task of its own.
        if self._litellm is not None and (reports := other_work()):
            await asyncio.wait(reports, timeout=_CALLBACK_GRACE)
        await super()._close()


async def _through_relay(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
    _, relay = _call.get()
    if request.method == "POST" and relay.is_waiting:
        return await relay.exchange(request, send)
    return await send(request)


@functools.cache
def _lend_our_clients() -> None:
    """Within our own calls, litellm's transport takes the session's client. The host's calls keep litellm's.

    litellm's options for a client won't do. `client=` takes another type for each provider and some ignore it,
    `shared_session=` reaches neither Azure nor the Responses API, and without them Gemini gets one for the process.
    """
    transport = load("litellm.llms.custom_httpx.aiohttp_transport").LiteLLMAiohttpTransport
    litellms = transport.get_valid_client_session

    def client_session(self: Any) -> Any:
        call = _call.get(None)
        return litellms(self) if call is None else call[0]

    transport.get_valid_client_session = client_session


def _import() -> Any:
    with importing:
        for name in _LOGGERS:
            logging.getLogger(name).addFilter(_is_the_hosts)
        if "litellm" not in sys.modules:
            _import_offline()
        litellm: Any = load("litellm")
        litellm.suppress_debug_info = True  # a banner on stdout with every error
        # litellm hides these only on import. Test runners reset the filters, and as errors they lose replies or costs.
        for message, module in _ITS_WARNINGS.items():
            warnings.filterwarnings("ignore", message, module=module)
        _lend_our_clients()
        return litellm


def _import_offline() -> None:
    settings = {name: value for name, value in _IMPORT_SETTINGS.items() if name not in os.environ}
    os.environ.update(settings)
    try:
        litellm: Any = load("litellm")
        litellm.disable_hf_tokenizer_download = True
        # Otherwise downloaded by the first call to Anthropic, when the setting is gone.
        load("litellm.anthropic_beta_headers_manager").reload_beta_headers_config()
    finally:
        for name in settings:
            os.environ.pop(name, None)


def _is_the_hosts(record: logging.LogRecord) -> bool:
    """Drop what is logged about our calls, which goes straight to the terminal and may quote a key, unless asked."""
    return not on_loop_thread.get() or "LITELLM_LOG" in os.environ
