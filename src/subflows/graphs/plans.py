"""A plan: a definition whose shape has been checked, with its edges indexed. Making one takes linear time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from subflows.graphs.definition import NODE_TYPES, Agent, Code, Edge, Node, Set, Settings
from subflows.graphs.problems import Problems


class Plan:
    """What is wrong goes to `problems`, and the plan is fit to run only if nothing did."""

    def __init__(self, document: Mapping[str, Any], problems: Problems) -> None:
        given = {key: value for key, value in document.items() if key not in ("nodes", "edges")}
        for key in [key for key in given if key.lower().rstrip("s") in ("node", "edge")]:
            problems.unknown("", key, "key", key, ["nodes", "edges"])
            del given[key]
        self.settings = problems.read(Settings, given, "") or Settings()
        self.nodes: dict[str, Node] = {}
        self.incoming: dict[str, list[Edge]] = {}
        """Without loop edges, like `forward`. Both also list the nodes that could not be read."""
        self.forward: dict[str, list[Edge]] = {}
        self.loops: dict[str, list[Edge]] = {}
        self.edges: dict[Edge, None] = {}
        for index, node in enumerate(_listed(document, "nodes", problems)):
            self._add_node(index, node, problems)
        if not document.get("nodes"):
            problems.add("", "nodes", "a graph needs at least one node.")
        for index, edge in enumerate(_listed(document, "edges", problems)):
            self._add_edge(index, edge, problems)
        self._bits = {id: 1 << index for index, id in enumerate(self.loops)}
        self._check_cycles(problems)
        self.keys = {"input": None} | {key: None for node in self.nodes.values() for key in _written_by(node)}
        self.can_grow = len(self.nodes) < len(self.incoming) or any(map(can_patch, self.nodes.values()))
        """Whether the state may get keys beyond `keys`."""
        for id, node in self.nodes.items():
            if node.type == "join" and not self.incoming[id]:
                problems.add(f"node {id!r}", "", "a join needs at least one incoming edge.")

    def _add_node(self, index: int, given: Any, problems: Problems) -> None:
        if not isinstance(given, dict):
            problems.add(f"nodes[{index}]", "", f"expected keys and values; got {str(given)[:50]!r}.")
            return
        id = str(given["id"]) if isinstance(given.get("id"), str | int | float) else None
        place = f"nodes[{index}]" if id is None else f"node {id[:200]!r}"
        kind = given.get("type")
        if id in self.incoming:
            problems.add(place, "id", "duplicate id. Rename one of the nodes.")
        elif id is not None:
            self.incoming[id], self.forward[id] = [], []
        if not isinstance(kind, str) or kind not in NODE_TYPES:
            problems.unknown(place, "type", "node type", kind, NODE_TYPES)
        elif node := problems.read(NODE_TYPES[kind], {**given, "config": given.get("config") or {}}, place):
            self.nodes.setdefault(node.id, node)
            if node.output_key is None and node.output_keys() == ["input"]:
                problems.add(place, "id", "its output would replace the graph's input. Give it an output_key.")
            for prefix, inner in list(node.nested())[1:]:
                if can_patch(inner) or inner.failure == "pause":
                    problems.add(place, prefix.removesuffix(".config."), "a node in a map can't patch or pause.")

    def _add_edge(self, index: int, given: Any, problems: Problems) -> None:
        place = f"edges[{index}]"
        if isinstance(given, dict) and given.get("from") and given.get("to"):
            place = f"edge {str(given['from'])[:200]!r} -> {str(given['to'])[:200]!r}"
        if (edge := problems.read(Edge, given, place)) is None or edge in self.edges:
            return
        self.edges[edge] = None
        unknown = [(field, id) for field, id in (("from", edge.source), ("to", edge.target)) if id not in self.incoming]
        for field, id in unknown:
            problems.unknown(place, field, "node", id, self.incoming)
        if not unknown and edge.loop:
            self.loops.setdefault(edge.source, []).append(edge)
        elif not unknown:
            self.forward[edge.source].append(edge)
            self.incoming[edge.target].append(edge)

    def _check_cycles(self, problems: Problems) -> None:
        loops = [edge for edges in self.loops.values() for edge in edges]
        for edge in loops:
            self._bits.setdefault(edge.target, 1 << len(self._bits))
        # For each node, which ends of loop edges it is or lies downstream of.
        self._after = {id: self._bits.get(id, 0) for id in self.incoming}
        waiting = {id: len(edges) for id, edges in self.incoming.items()}
        order = [id for id, count in waiting.items() if not count]
        for id in order:
            for edge in self.forward[id]:
                self._after[edge.target] |= self._after[id]
                waiting[edge.target] -= 1
                if not waiting[edge.target]:
                    order.append(edge.target)
        seen: set[str] = set()
        for id in [id for id, count in waiting.items() if count]:
            trail = []
            while id not in seen:  # every node that is left has a source that is left, so this comes round
                seen.add(id)
                trail.append(id)
                id = next(edge.source for edge in self.incoming[id] if waiting[edge.source])
            if id in trail:
                cycle = [id, *reversed(trail[trail.index(id) :])]
                if len(cycle) > 12:
                    cycle = [*cycle[:10], "...", id]
                shown = " -> ".join(cycle)
                problems.add(f"node {id!r}", "", f"a cycle, {shown}. Mark the edge that leads back with `loop: true`.")
        for edge in loops:
            if not waiting[edge.source] and not self.follows(edge.source, edge.target):
                problems.add(str(edge), "loop", "it closes no cycle. Mark only the edge that leads back.")

    def follows(self, id: str, end: str) -> bool:
        """Whether a node is, or lies downstream of, this end of a loop edge."""
        return bool(self._after.get(id, 0) & self._bits.get(end, 0))

    def code(self) -> Iterator[tuple[str, Code]]:
        """All that is compiled, with its place."""
        for id, node in self.nodes.items():
            for code in node.code():
                yield f"node {id!r}", code
        for edge in self.edges:
            if edge.condition is not None:
                yield str(edge), Code("condition", "expression", edge.condition)

    def nested(self) -> Iterator[tuple[str, str, Node]]:
        """Every node, those in maps too, with its place and the start of its fields' names."""
        for id, node in self.nodes.items():
            for prefix, inner in node.nested():
                yield f"node {id!r}", prefix, inner

    def document(self) -> dict[str, Any]:
        return as_document(self.settings, self.nodes.values(), self.edges)


def as_document(settings: Settings, nodes: Iterable[Node], edges: Iterable[Edge]) -> dict[str, Any]:
    return {**dump(settings), "nodes": [dump(node) for node in nodes], "edges": [dump(edge) for edge in edges]}


def dump(part: Settings | Node | Edge) -> dict[str, Any]:
    fields = part.model_dump(mode="json", by_alias=True, exclude_unset=True)
    return {key: value for key, value in fields.items() if value != {} and value is not None}


def can_patch(node: Node) -> bool:
    return isinstance(node.config, Agent) and node.config.can_patch


def _written_by(node: Node) -> list[str]:
    if isinstance(node.config, Set):
        return node.output_keys() + [key for key, _ in node.config.pairs()]
    return node.output_keys()


def _listed(document: Mapping[str, Any], key: str, problems: Problems) -> list[Any]:
    if isinstance(found := document.get(key) or [], list):
        return found
    problems.add("", key, "expected a list.")
    return []
