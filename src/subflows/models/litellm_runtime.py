"""Importing litellm and clearing up after it, so that its process-wide habits stay out of the host."""

from __future__ import annotations

import asyncio
import importlib
import logging
import os
import sys
import threading
import warnings
from typing import Any

from subflows.models.loop import LoopThread, on_loop_thread

# Set only while litellm loads, and only where the user has not: bundled tables instead of downloads, and no `.env`.
_IMPORT_SETTINGS = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_MODE": "PRODUCTION",
}
_LOGGERS = ("LiteLLM", "httpx", "httpx2", "openai._base_client")
_ITS_WARNINGS = {"Accessing the .* attribute on the instance is deprecated": "litellm", ".*`ReadOnly` qualifier": ""}
_CALLBACK_GRACE = 2.0
_importing = threading.Lock()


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
        # Its one cache holds the HTTP clients of every loop; each key ends with its loop's mark.
        cache = self._litellm.in_memory_llm_clients_cache
        mark = cache.update_cache_key_with_event_loop("")
        for key in [key for key in list(cache.cache_dict) if key.endswith(mark)]:
            client = cache.cache_dict.pop(key, None)
            cache.ttl_dict.pop(key, None)
            close = getattr(client, "aclose", None) or getattr(client, "close", None)
            if close and asyncio.iscoroutine(closing := close()):
                await closing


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
                importlib.import_module("litellm.anthropic_beta_headers_manager").reload_beta_headers_config()
                litellm.disable_hf_tokenizer_download = True
        finally:
            for name in settings:
                os.environ.pop(name, None)
        litellm.suppress_debug_info = True  # a banner on stdout with every error
        # litellm hides these only on import. Test runners reset the filters, and as errors they lose replies or costs.
        for message, module in _ITS_WARNINGS.items():
            warnings.filterwarnings("ignore", message, module=module)
        return litellm


def _is_the_hosts(record: logging.LogRecord) -> bool:
    """Drop what is logged about our calls, which goes straight to the terminal and may quote a key, unless asked."""
    return not on_loop_thread.get() or "LITELLM_LOG" in os.environ
