"""The literal paths of a graph: the quoted texts that an `attachments` expression can give as they stand.

A text that is only compared, joined or used as a key is not one, or an input could pick any file that is mentioned.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

_WRAPPERS = {
    "expr", "conditionalor", "conditionaland", "relation", "multiplication", "unary", "member", "primary", "paren_expr",
}  # fmt: skip
"""With one child, each of these rules of CEL's grammar stands for that child."""


def literal_paths(expression: str, overs: Sequence[str], assigned: Mapping[str, Sequence[str]]) -> set[str]:
    """Also follows the names that the expression passes on.

    Args:
        expression: What the host wrote.
        overs: The `over` of each map around it, the innermost last.
        assigned: For each key of the state, the expressions that `set` nodes give it.
    """
    paths: set[str] = set()
    waiting, seen = [(expression, len(overs))], set()
    while waiting:
        source, depth = place = waiting.pop()
        if place in seen:
            continue
        seen.add(place)
        texts, names = _given_by(source)
        paths |= texts
        for name in names:
            if name == "item" and depth:
                waiting.append((overs[depth - 1], depth - 1))
            else:
                waiting += [(each, 0) for each in assigned.get(name, ())]
    return paths


@functools.lru_cache(1024)
def _given_by(source: str) -> tuple[frozenset[str], frozenset[str]]:
    """The quoted texts, and the names, whose values can be its value or a member of that."""
    from celpy.celparser import CELParser
    from celpy.evaluation import celstr

    texts, names = set(), set()
    waiting: list[tuple[Any, bool]] = [(CELParser().parse(source), False)]
    while waiting:
        tree, is_joined = waiting.pop()
        rule, children = tree.data, tree.children
        if rule == "literal" and children[0].type == "STRING_LIT" and not is_joined:
            texts.add(str(celstr(children[0])))
        elif rule == "ident" and not is_joined:
            names.add(str(children[0]))
        elif rule in ("addition", "addition_add"):  # it changes a text, but not the members of a list
            waiting += [(child, is_joined or len(children) > 1) for child in children]
        else:
            is_list = rule == "list_lit"
            waiting += [(child, is_joined and not is_list) for child in _passed_on(rule, children)]
    return frozenset(texts), frozenset(names)


def _passed_on(rule: str, children: list[Any]) -> list[Any]:
    if rule in ("list_lit", "exprlist", "map_lit") or (rule in _WRAPPERS and len(children) == 1):
        return children
    if rule == "expr":  # condition ? this : that
        return children[1:]
    if rule == "mapinits":  # keys and values in turn
        return children[1::2]
    if rule in ("member_dot", "member_index"):
        return children[:1]
    return []
