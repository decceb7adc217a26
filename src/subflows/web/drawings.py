"""A graph as its run has left it: patched, and with each node's status."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from subflows.web.outline import Line

EVENTS = ("run.started", "node.started", "node.ended", "node.skipped", "graph.patched")


def graph(definition: dict[str, Any], events: Iterable[dict[str, Any]], jobs: Iterable[Line]) -> dict[str, Any]:
    raise NotImplementedError
