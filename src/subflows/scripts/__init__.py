"""Workflows that a model wrote: the host's side of the sandbox."""

from subflows.scripts.probe import walls
from subflows.scripts.script import Script

__all__ = ["Script", "walls"]
