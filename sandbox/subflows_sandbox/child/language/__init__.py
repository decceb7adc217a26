"""The sandbox's first wall: which Python a script may use, and what it can reach with it."""

from .hints import explain
from .preloading import preload, preload_all
from .refusals import Refusal
from .scripts import Compiled, compile_script, entry

__all__ = ["Compiled", "Refusal", "compile_script", "entry", "explain", "preload", "preload_all"]
