"""A graph as a Mermaid flowchart."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

_SHAPES = {"switch": ("{", "}"), "ask": ("[/", "/]"), "start": ("([", "])"), "end": ("([", "])"), "join": ("((", "))")}
_SHAPES |= dict.fromkeys(["workflow", "map"], ("[[", "]]"))


def draw(definition: Mapping[str, Any]) -> str:
    """Nodes go by number, since an id may be one of Mermaid's words, such as `end`."""
    names = {node["id"]: f"n{index}" for index, node in enumerate(definition["nodes"])}
    lines = ["flowchart TD"]
    for node in definition["nodes"]:
        left, right = _SHAPES.get(node["type"], ("[", "]"))
        lines.append(f'  {names[node["id"]]}{left}"{_text(node.get("name") or node["id"])}: {node["type"]}"{right}')
    for edge in definition["edges"]:
        arrow, words = "-->", []
        if edge.get("loop"):
            arrow, words = "-.->", ["loop"]
        if edge.get("when") != "success":
            words.append(edge.get("when", ""))
        if label := ", ".join(filter(None, [*words, edge.get("condition")])):
            arrow += f'|"{_text(label)}"|'
        lines.append(f"  {names[edge['from']]} {arrow} {names[edge['to']]}")
    return "\n".join(lines)


def _text(text: str) -> str:
    return re.sub(r"[^\w .,:!=()'/+*?-]", lambda mark: f"#{ord(mark[0])};", " ".join(text.split()))
