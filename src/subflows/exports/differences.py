"""How two texts differ, in few enough lines to read."""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Sequence

_MAX_LINES = 40
_COMPARED_LINES = 500  # difflib's time grows with the square of this
_WIDTH = 160
_LEAD = 40


def changed_lines(before: str, after: str) -> list[str]:
    """Lines that begin with `-` or `+`, among some that are the same and begin with a space."""
    old, new = before.split("\n"), after.split("\n")
    same = _shared_start(old, new)
    start = max(same - 1, 0)
    is_cut = max(len(old), len(new)) > start + _COMPARED_LINES
    old, new = old[start : start + _COMPARED_LINES], new[start : start + _COMPARED_LINES]
    lines: list[str] = []
    for group in difflib.SequenceMatcher(None, old, new).get_grouped_opcodes(1):
        if lines:
            lines.append("  ...")
        for tag, old_start, old_end, new_start, new_end in group:
            removed, added = old[old_start:old_end], new[new_start:new_end]
            if tag == "equal":
                lines += [f"  {_excerpt(line, '')}" for line in removed]
            else:
                lines += [f"- {_excerpt(line, other)}" for line, other in _beside(removed, added)]
                lines += [f"+ {_excerpt(line, other)}" for line, other in _beside(added, removed)]
    if lines and (is_cut or len(lines) > _MAX_LINES):
        return [*lines[:_MAX_LINES], "  ..."]
    return lines


def _shared_start(one: Sequence[str], other: Sequence[str]) -> int:
    differing = (place for place, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


def _beside(lines: list[str], others: list[str]) -> list[tuple[str, str]]:
    return list(zip(lines, itertools.chain(others, itertools.repeat("")), strict=False))[:_MAX_LINES]


def _excerpt(line: str, other: str) -> str:
    """Of a long line, the part where it first differs from the other."""
    if max(len(line), len(other)) <= _WIDTH:
        return line
    start = max(_shared_start(line, other) - _LEAD, 0)
    head = "..." if start else ""
    tail = "..." if len(line) > start + _WIDTH else ""
    return head + line[start : start + _WIDTH] + tail
