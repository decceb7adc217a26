"""A graph as the latest attempt of its run has left it: patched, and with all that each node has done."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from subflows.graphs.http_secrets import without_secrets
from subflows.store.reading.snapshots import RunSnapshot
from subflows.store.rows import ENDED, StoredEvent
from subflows.web.outline import Line

EVENTS = ("run.started", "node.started", "node.ended", "node.skipped", "graph.patched")

Json = dict[str, Any]

_LATER_RUN = re.compile(r"#(\d+|failed|error)")
_JOBS_SHOWN = 200


def graph(run: RunSnapshot, definition: Json, events: Iterable[StoredEvent], jobs: Iterable[Line]) -> Json:
    current, ever = definition, {node["id"]: node for node in definition["nodes"]}
    laps: dict[str, list[Json]] = defaultdict(list)
    patches: list[Json] = []
    for event in events:
        type, data = event.type, event.data
        if event.path is not None:  # of a graph that runs as a subflow
            continue
        if type == "run.started":
            current, laps, patches = definition, defaultdict(list), []
            ever = {node["id"]: node for node in definition["nodes"]}
        elif type == "graph.patched":
            current = data
            ever |= {node["id"]: node for node in data["nodes"]}
            patches.append({"time": event.time, "node": data["node"], "operations": data["operations"]})
        else:
            _note_lap(laps[data["node"]], type, data)
    jobs_of: dict[str, list[Line]] = defaultdict(list)
    for line in jobs:
        jobs_of[_LATER_RUN.sub("", line.path.partition("/")[0])].append(line)

    present = {node["id"] for node in current["nodes"]}
    nodes = [
        _drawn(run, node, laps[id], jobs_of[id])
        | {"patched": current is not definition and node not in definition["nodes"]}
        for id, node in ever.items()
    ]
    edges, kept = definition.get("edges", []), current.get("edges", [])
    return {
        "kind": "graph",
        "nodes": [node for node in nodes if node["id"] in present],
        "edges": [edge | {"patched": current is not definition and edge not in edges} for edge in kept],
        "removed_nodes": [node | {"status": "removed"} for node in nodes if node["id"] not in present],
        "removed_edges": [edge for edge in edges if not {edge["from"], edge["to"]} <= present],
        "patches": patches,
        "definition": without_secrets(definition, every_header=True),
    }


def _note_lap(laps: list[Json], type: str, data: Json) -> None:
    if type == "node.started":
        laps.append({"status": "running", "error": None})
        return
    if laps and laps[-1]["status"] == "running":
        laps.pop()
    laps.append({"status": data.get("status", "skipped"), "error": data.get("error")})


def _drawn(run: RunSnapshot, node: Json, laps: list[Json], jobs: list[Line]) -> Json:
    own = [line for line in jobs if line.parent is None]
    latest = own[-1] if own else None
    ran = [lap for lap in laps if lap["status"] != "skipped"]
    last = (ran or laps or [{"status": "pending"}])[-1]
    if last["status"] == "running" and latest is not None and latest.status not in ENDED:
        last["status"] = latest.status
    elif last["status"] == "running" and run.status not in ("running", "paused"):
        last["status"] = "cancelled"
    has_one_job_a_lap = node["type"] != "map" and len(own) >= len(ran)
    if last["status"] == "cancelled" and has_one_job_a_lap and latest is not None and latest.status in ENDED:
        last["status"] = latest.status  # a failure elsewhere stopped the node, and its job was let finish
    items = _items(jobs) if node["type"] == "map" else {}
    failed_items = sum(line.status == "failed" for line in items.values())
    shown = sorted(jobs, key=lambda line: line.status != "failed")[:_JOBS_SHOWN] if len(jobs) > _JOBS_SHOWN else jobs
    return {
        "id": node["id"],
        "type": node["type"],
        "status": last["status"],
        "job": None if latest is None else latest.position,
        "laps": laps,
        "items": {"all": len(items), "failed": failed_items} if node["type"] == "map" else None,
        "failed_inside": _failed_inside(jobs, 2 if node["type"] == "map" else 1),
        "jobs": [{"index": line.position, "path": line.path, "state": line.state} for line in shown],
    }


def _items(jobs: list[Line]) -> dict[tuple[int | None, str], Line]:
    """The last try of each item, in each lap of its map."""
    return {(line.parent, line.path.rpartition("/")[2].partition("#")[0]): line for line in jobs if line.depth == 1}


def _failed_inside(jobs: list[Line], least_depth: int) -> int:
    """The failures that the node, or its item, went on from. The jobs are in the order of their tree."""
    count, under_a_failure = 0, set[int | None]()
    for line in jobs:
        if line.parent in under_a_failure:
            under_a_failure.add(line.position)
        elif line.status == "failed":
            under_a_failure.add(line.position)
            count += line.depth >= least_depth
    return count
