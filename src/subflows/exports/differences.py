"""How two texts differ, in time that grows only with their length."""

from __future__ import annotations

import difflib
import itertools
import re
from collections.abc import Iterator, Sequence

_WIDTH = 160  # of a line that is shown whole
_LEAD = 40  # characters that are shown on each side of a change in a longer one
_REACH = 20_000  # how far ahead agreement is sought, which bounds the memory
_SMALL = 40  # difflib's time grows with the square of this, or worse
_STRIDE = 256
_WORDS = re.compile(r"\w+|\W")

_Edit = tuple[int, int, int, int]
"""The start and end of what was removed, and of what was added in its place."""


def changed_lines(before: str, after: str) -> list[str]:
    """Every change, as lines that begin with `-` or `+`, among some that are the same and begin with a space."""
    old, new = _lines_of(before), _lines_of(after)
    lines: list[str] = []
    shown = 0  # of the old lines
    for start, end, new_start, new_end in _fine_edits(old, new):
        if lines and shown < start:
            lines.append(_context(old[shown]))
            shown += 1
            if shown < start - 1:
                lines.append("  ...")
        if shown < start:
            lines.append(_context(old[start - 1]))
        lines += _replacement(old[start:end], new[new_start:new_end])
        shown = end
    if lines and shown < len(old):
        lines.append(_context(old[shown]))
    return lines


def changed_words(before: str, after: str) -> list[tuple[str, str]]:
    """What was removed and added, without what is around it. One edit of a template gives the same for every row."""
    old, new = _lines_of(before), _lines_of(after)
    found = []
    for start, end, new_start, new_end in _fine_edits(old, new):
        removed = tuple(_WORDS.findall("\n".join(old[start:end])))
        added = tuple(_WORDS.findall("\n".join(new[new_start:new_end])))
        found += [("".join(removed[a:b]), "".join(added[c:d])) for a, b, c, d in _fine_edits(removed, added)]
    return found


def shortened(lines: Sequence[str], most: int) -> list[str]:
    """About as much text as so many lines hold, and then how much is left out."""
    kept, room = [], most * _WIDTH
    for line in lines[:most]:
        if room <= 0:
            break
        kept.append(line[: min(room, most * _WIDTH // 2)])  # so that what was removed leaves room for what was added
        room -= len(kept[-1])
    if left_out := sum(map(len, lines)) - sum(map(len, kept)):
        kept.append(f"  ... {left_out:,} more characters are left out")
    return kept


def _lines_of(text: str) -> tuple[str, ...]:
    return tuple(text.split("\n")) if text else ()


def _context(line: str) -> str:
    return f"  {_excerpt(line, 0, _WIDTH - _LEAD)}"


def _replacement(removed: Sequence[str], added: Sequence[str]) -> list[str]:
    if max(map(len, (*removed, *added))) <= _WIDTH or not (removed and added):
        return [*(f"- {line}" for line in removed), *(f"+ {line}" for line in added)]
    lines = []
    for old, new in itertools.zip_longest(removed, added):
        if old is None:
            lines.append(f"+ {new}")
        elif new is None:
            lines.append(f"- {old}")
        else:
            for start, end, new_start, new_end in _edits(old, new, 2 * _LEAD):
                lines += [f"- {_excerpt(old, start, end)}", f"+ {_excerpt(new, new_start, new_end)}"]
    return lines


def _excerpt(line: str, start: int, end: int) -> str:
    if len(line) <= _WIDTH:
        return line
    start, end = max(start - _LEAD, 0), end + _LEAD
    head = "..." if start else ""
    tail = "..." if end < len(line) else ""
    return head + line[start:end] + tail


def _fine_edits(old: Sequence[str], new: Sequence[str]) -> Iterator[_Edit]:
    """One blank line or space in common does not end an edit, but a small edit is then taken apart."""
    for start, end, new_start, new_end in _edits(old, new, 2):
        sizes = (end - start, new_end - new_start)
        if max(sizes) > _SMALL or max(sizes) == 1 or not min(sizes):
            yield start, end, new_start, new_end
            continue
        for tag, a, b, c, d in difflib.SequenceMatcher(None, old[start:end], new[new_start:new_end]).get_opcodes():
            if tag != "equal":
                yield start + a, start + b, new_start + c, new_start + d


def _edits(old: Sequence[str], new: Sequence[str], agreement: int) -> Iterator[_Edit]:
    """Each ends at the nearest place from which so many elements agree. Finding that costs only its length."""
    at = new_at = 0
    while True:
        same = _shared_length(old, new, at, new_at)
        at, new_at = at + same, new_at + same
        if at == len(old) and new_at == len(new):
            return
        end, new_end = _next_agreement(old, new, at, new_at, agreement)
        yield at, end, new_at, new_end
        at, new_at = end, new_end


def _shared_length(old: Sequence[str], new: Sequence[str], at: int, new_at: int) -> int:
    same, most = 0, min(len(old) - at, len(new) - new_at)
    for step in (_STRIDE, 1):
        while same + step <= most and old[at + same : at + same + step] == new[new_at + same : new_at + same + step]:
            same += step
    return same


def _next_agreement(old: Sequence[str], new: Sequence[str], at: int, new_at: int, size: int) -> tuple[int, int]:
    """Past their ends both have only the empty slice, so they agree there at the latest."""
    seen: dict[Sequence[str], int] = {}
    new_seen: dict[Sequence[str], int] = {}
    for step in range(_REACH):
        place, new_place = at + step, new_at + step
        piece, new_piece = old[place : place + size], new[new_place : new_place + size]
        seen.setdefault(piece, place)
        new_seen.setdefault(new_piece, new_place)
        for each in (piece, new_piece):
            if each in seen and each in new_seen:
                return seen[each], new_seen[each]
    return min(at + _REACH, len(old)), min(new_at + _REACH, len(new))
