"""Imports ahead of time what a script would import on first use, when the process can no longer open files."""

from __future__ import annotations

import codecs
import contextlib
import encodings.aliases
import re
import sys
import warnings
from collections.abc import Iterator

from .modules import PERMITTED, exports, load
from .ownership import SCRIPT
from .scripts import Compiled

_LAZY = {
    "collections": ("copy", "heapq"),
    "datetime": ("_strptime", "time"),
    "functools": ("weakref",),
    "statistics": ("random",),
    "typing": ("copy",),
}
# Too slow to import for every script, so they wait for a sign in the source.
_LAZY_SINCE_3_12 = {"inspect": ("runtime_checkable", "Supports"), "_pylong": ("**", "<<", "pow", "math")}

_COMMON_CODECS = ("ascii", "latin_1", "cp1252", "utf_8_sig", "utf_16", "utf_16_le", "utf_16_be", "utf_32")
_UNALIASED_CODECS = ("unicode_escape", "raw_unicode_escape", "utf_8_sig", "idna", "punycode")


def preload(compiled: Compiled) -> None:
    text = compiled.source.text
    load("unicodedata")  # for "\N{...}" in patterns, the "namereplace" handler, and names that are not ASCII
    for name in compiled.modules & PERMITTED:
        _load_permitted(name)
    if sys.version_info >= (3, 12):
        for name, signs in _LAZY_SINCE_3_12.items():
            if any(sign in text for sign in signs):
                load(name)
    for name in _codecs(text):
        with contextlib.suppress(LookupError):
            codecs.lookup(name)
    # Showing a warning reads source files, and nobody would see it.
    warnings.filterwarnings("ignore", module=SCRIPT)


def preload_all() -> Iterator[None]:
    """One module at each step, for a process that has time to spare."""
    for name in sorted(PERMITTED):
        yield
        _load_permitted(name)


def _load_permitted(name: str) -> None:
    exports(name)
    for lazy in _LAZY.get(name, ()):
        load(lazy)


def _codecs(text: str) -> set[str]:
    """Every codec that the source names, and the common ones too if a name could come from elsewhere."""
    aliases = encodings.aliases.aliases
    quoted = {word.lower().replace("-", "_") for word in re.findall(r"""["']([\w-]{2,20})(?=["'])""", text)}
    named = quoted & {*aliases, *aliases.values(), *_UNALIASED_CODECS}
    return named | set(_COMMON_CODECS) if "encode(" in text or "decode(" in text else named
