"""Heavy imports, which are done in threads so that the event loop goes on."""

from __future__ import annotations

import functools
import importlib
import threading
from types import ModuleType

importing = threading.RLock()
"""Python settles a deadlock between two importing threads by giving one a half-made module, so ours take turns."""


@functools.cache
def load(module: str) -> ModuleType:
    """The whole module. It blocks, so call it in a thread."""
    with importing:
        return importlib.import_module(module)
