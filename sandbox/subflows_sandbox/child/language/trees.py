"""Questions about a syntax tree. All are answered without recursion, as the tree may be of any depth."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


def in_scope(body: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The nodes that run in this scope: of a definition, its head but not its body."""
    pending = list(body)
    while pending:
        node = pending.pop()
        yield node
        for field, value in ast.iter_fields(node):
            if field != "body" or not isinstance(node, SCOPES):
                pending += [
                    item for item in (value if isinstance(value, list) else [value]) if isinstance(item, ast.AST)
                ]


def bound_names(nodes: Iterable[ast.AST]) -> set[str]:
    names = set()
    for node in nodes:
        if isinstance(node, ast.Name):
            if not isinstance(node.ctx, ast.Load):
                names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif not isinstance(node, ast.keyword):
            names |= {name for field in ("name", "arg", "rest") if isinstance(name := getattr(node, field, None), str)}
    return names


def too_deep(tree: ast.AST, limit: int) -> ast.AST | None:
    """A node that is nested more than `limit` deep, as a reader would count it."""
    pending = [(tree, 0)]
    while pending:
        node, depth = pending.pop()
        if depth > limit:
            return node
        for child in ast.iter_child_nodes(node):
            deeper = isinstance(child, ast.stmt | ast.expr | ast.pattern) and not _continues(node, child)
            pending.append((child, depth + deeper))
    return None


def _continues(node: ast.AST, child: ast.AST) -> bool:
    """`elif`, `a + b + c` and `a.b().c()` are deep in the tree but flat on the page."""
    if isinstance(node, ast.If):
        return isinstance(child, ast.If) and node.orelse == [child] and child.col_offset == node.col_offset
    if isinstance(node, ast.BinOp):
        return child is node.left
    if isinstance(node, ast.Call):
        return child is node.func
    return isinstance(node, ast.Attribute)
