"""A graph as the latest attempt of its run has left it: patched, and with each node's status."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from subflows.store.rows import ENDED, StoredEvent
from subflows.store.snapshots import RunSnapshot
from subflows.web.outline import Line

EVENTS = ("run.started", "node.started", "node.ended", "node.skipped", "graph.patched")

_LATER_RUN = re.compile(r"#(\d+|failed)")


def graph(
    run: RunSnapshot, definition: dict[str, Any], events: Iterable[StoredEvent], jobs: Iterable[Line]
) -> dict[str, Any]:
    current = definition
    statuses: dict[str, str] = {}
    patches: list[dict[str, Any]] = []
    for event in events:
        type, data = event.type, event.data
        if event.path is not None:  # of a graph that runs as a subflow
            continue
        if type == "run.started":
            current, statuses, patches = definition, {}, []
        elif type == "graph.patched":
            current = data
            patches.append({"time": event.time, "node": data["node"], "operations": data["operations"]})
        else:
            statuses[data["node"]] = data.get("status") or ("running" if type == "node.started" else "skipped")
    latest = {_LATER_RUN.sub("", line.path): line for line in jobs if line.parent is None}

    def drawn(node: dict[str, Any]) -> dict[str, Any]:
        status, job = statuses.get(node["id"], "pending"), latest.get(node["id"])
        if status == "running" and job is not None and job.status not in ENDED:
            status = job.status
        elif status == "running" and run.status not in ("running", "paused"):
            status = "cancelled"
        return {
            "id": node["id"],
            "type": node["type"],
            "status": status,
            "job": None if job is None else job.position,
            "patched": current is not definition and node not in definition["nodes"],
        }

    edges = definition.get("edges", [])
    return {
        "kind": "graph",
        "nodes": list(map(drawn, current["nodes"])),
        "edges": [
            edge | {"patched": current is not definition and edge not in edges} for edge in current.get("edges", [])
        ],
        "patches": _without_headers(patches),
        "definition": _without_headers(definition),
    }


def _without_headers(value: Any) -> Any:
    """Those of an `http` node may hold keys."""
    if isinstance(value, list):
        return list(map(_without_headers, value))
    if not isinstance(value, dict):
        return value
    shown = {name: _without_headers(part) for name, part in value.items()}
    if "url" in shown and isinstance(shown.get("headers"), dict):
        shown["headers"] = dict.fromkeys(shown["headers"], "(hidden)")
    return shown
