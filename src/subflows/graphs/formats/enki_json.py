"""enki's JSON definition of one workflow, as the tables of a manifest."""

from __future__ import annotations

from typing import Any

from subflows.core.errors import GraphError

_KINDS = ("task", "decision", "human_gate", "transform", "join")


def fits(document: Any) -> bool:
    nodes = document.get("nodes") if isinstance(document, dict) else None
    return isinstance(nodes, list) and any(_is_node(node) for node in nodes)


def _is_node(node: Any) -> bool:
    return isinstance(node, dict) and "type" not in node and node.get("kind") in _KINDS


def as_tables(document: dict[str, Any], origin: str) -> dict[str, list[Any]]:
    def each_of(name: str) -> list[dict[str, Any]]:
        given = document.get(name) or []
        if not isinstance(given, list) or not all(isinstance(each, dict) for each in given):
            raise GraphError(f"{origin}: `{name}` must be a list of objects.")
        return given

    lists = ("nodes", "edges", "tasks", "agents")
    workflow = {"id": "workflow"} | _plain({name: value for name, value in document.items() if name not in lists})
    workflow |= {"node": list(map(_node, each_of("nodes"))), "edge": list(map(_edge, each_of("edges")))}
    return {"agent": each_of("agents"), "task": list(map(_task, each_of("tasks"))), "workflow": [workflow]}


def _plain(given: dict[str, Any]) -> dict[str, Any]:
    """Without nulls, and with its retry policy spelled as a manifest does."""
    found = {name: value for name, value in given.items() if value is not None}
    if isinstance(found.get("retry_policy"), dict):
        found["max_attempts"] = found.pop("retry_policy").get("max_attempts")
    return found


def _task(given: dict[str, Any]) -> dict[str, Any]:
    task = _plain(given)
    if isinstance(target := task.get("target"), dict) and target.get("type") in ("agent_id", "capabilities"):
        key = "agent" if target["type"] == "agent_id" else "capabilities"
        task[key] = task.pop("target").get("value")
    return task


def _node(given: dict[str, Any]) -> dict[str, Any]:
    node = _plain(given)
    if isinstance(node.get("task"), dict):
        node = _task(node.pop("task")) | node
    for spelled, name in (("task_id", "task"), ("transform_id", "transform")):
        if spelled in node:
            node[name] = node.pop(spelled)
    return node


def _edge(given: dict[str, Any]) -> dict[str, Any]:
    edge = _plain(given)
    transition = edge.pop("transition", {"type": "on_success"})
    if not isinstance(transition, dict):
        transition = {"type": transition}
    return edge | {"on": transition.get("type"), "condition": transition.get("value")}
