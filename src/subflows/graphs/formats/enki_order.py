"""The order in which enki would run a workflow's nodes, where it matters."""

from __future__ import annotations

import graphlib
import json
import re
from typing import Any

_READ = re.compile(r"lookup\('([^'.]*)")


def keep_order(nodes: list[dict[str, Any]], edges: list[dict[str, Any]]) -> None:
    """enki runs a node at a time, so one can read what another wrote with no edge between them. Make it wait."""
    by_id = {node["id"]: node for node in nodes}
    sources: dict[str, set[str]] = {id: set() for id in by_id}
    for edge in edges:
        if edge["from"] in by_id and edge["to"] in by_id:
            sources[edge["to"]].add(edge["from"])
    sorter, places, order = graphlib.TopologicalSorter(sources), {id: at for at, id in enumerate(by_id)}, []
    try:
        sorter.prepare()
    except graphlib.CycleError:
        return
    while wave := sorted(sorter.get_ready(), key=places.__getitem__):
        order += wave
        sorter.done(*wave)
    conditions: dict[str, list[dict[str, Any]]] = {id: [] for id in by_id}
    for edge in edges:
        if "condition" in edge and edge["from"] in by_id and edge["to"] in by_id:
            conditions[edge["to"]].append(edge)
    before: dict[str, int] = {}
    writers: dict[str, list[str]] = {}

    def unseen(code: Any, seen: int, also: list[str]) -> list[str]:
        keys = [*_READ.findall(json.dumps(code, ensure_ascii=False)), *also]
        return [id for key in dict.fromkeys(keys) for id in writers.get(key, ()) if not seen >> places[id] & 1]

    for id in order:
        node, seen = by_id[id], 1 << places[id]
        for edge in conditions[id]:  # enki works these out when their target is due
            if late := unseen(edge["condition"], before[edge["from"]], []):
                nodes.append({"id": (relay := f"{edge['from']} to {id} ({len(nodes)})"), "type": "note"})
                edges += [{"from": each, "to": relay, "condition": "false"} for each in late]
                edges.append({"from": edge["from"], "to": relay, "when": edge.pop("when", "success")})
                edge["from"] = relay
        for source in sources[id]:
            seen |= before[source]
        config = node.get("config", {})
        written = list(config.get("values") or [node.get("output_key", id)])
        whole = any(
            re.fullmatch(r"(.*, )?state\)?", code)
            for code in [config.get("input", ""), *config.get("values", {}).values()]
        )
        for other in unseen(config, seen, [*written, *writers] if whole else written):
            edges.append({"from": other, "to": id, **({"condition": "false"} if sources[id] else {"when": "always"})})
            seen |= before[other]
        before[id] = seen
        writers.setdefault(written[0], []).append(id)
