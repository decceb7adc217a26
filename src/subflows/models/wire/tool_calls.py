"""Tool calls, put together from the deltas of a stream."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

from subflows.models.protocol import ToolCall

_STRUCTURE = re.compile(r'\\.?|["{}]', re.DOTALL)
_SPACE = re.compile(r"\s*")
_PLACEHOLDERS = ("", "{}", "null", '""')


class _Delta(NamedTuple):
    """A delta, as it compares with the call that it may belong to."""

    name: str
    arguments: str
    has_new_index: bool
    """That call has an index, and this is one that no call has had. `has_new_id` is alike."""
    has_new_id: bool
    has_known_id: bool


class ToolCallAssembler:
    """Puts tool calls together from their deltas, in linear time.

    Servers leave out, repeat and change ids and indexes, and send names and arguments in pieces, repeated or
    cumulatively. A slip is repaired where it has one valid reading. Otherwise the text stays as it came, and the agent
    loop tells the model what is wrong with it.
    """

    def __init__(self, names: Collection[str] = ()) -> None:
        self._names = names  # of the request's tools
        self._drafts: list[_Draft] = []
        self._by_index: dict[str, _Draft] = {}
        self._by_id: dict[str, _Draft] = {}

    def add(
        self,
        *,
        index: object = None,
        id: object = None,
        name: object = None,
        arguments: object = None,
        extra: Mapping[str, Any] | None = None,
    ) -> int:
        """Take one delta, as the server sent it. Returns how many characters it adds."""
        index = "" if index is None else str(index)
        id, name = str(id or ""), str(name or "")
        if not isinstance(arguments, str):
            arguments = "" if arguments is None else json.dumps(arguments, ensure_ascii=False)
        size = len(arguments)

        draft = self._nearest(index, id)
        if draft is None or not self._continues(draft, index, id, name, arguments):
            draft = _Draft(index, follows=draft)
            self._drafts.append(draft)
        if index and (name or index == draft.index):
            self._by_index[index] = draft
        if id:
            self._by_id[id] = draft
            draft.id = draft.id or id
        if name and name != draft.last_name:
            draft.names.append(name)
            size += len(name)
        if arguments:
            draft.pieces.append(arguments)
        if extra:
            draft.extra |= extra
        return size

    def calls(self) -> list[ToolCall]:
        """The calls, in the order in which they began. Ask once the stream has ended."""
        return [call for call, _ in self.calls_with_extras()]

    def calls_with_extras(self) -> list[tuple[ToolCall, dict[str, Any]]]:
        """Each call, with the `extra` fields of its deltas."""
        self._drafts = [draft for draft in self._drafts if not self._fold(draft)]
        return [
            (ToolCall(self._name(draft), draft.arguments(), draft.id), draft.extra)
            for draft in self._drafts
            if draft.names or draft.pieces
        ]

    def _nearest(self, index: str, id: str) -> _Draft | None:
        """The one call that a delta may belong to."""
        at_index = self._by_index.get(index)
        if at_index is not None and at_index.id == id:
            return at_index
        return self._by_id.get(id) or at_index or (self._drafts[-1] if self._drafts else None)

    def _continues(self, draft: _Draft, index: str, id: str, name: str, arguments: str) -> bool:
        """Whether a delta is more of this call, and not the start of another."""
        delta = _Delta(
            name,
            arguments,
            has_new_index=bool(index and draft.index) and index not in self._by_index,
            has_new_id=bool(id and draft.id) and id not in self._by_id,
            has_known_id=id in self._by_id,
        )
        if not name:
            return self._is_more_arguments(draft, delta)
        if not draft.names:  # the name may come late
            return not delta.has_new_index and not delta.has_new_id
        if name == draft.last_name:
            return self._is_name_repeated(draft, delta)
        return self._is_rest_of_name(draft, delta)

    def _is_more_arguments(self, draft: _Draft, delta: _Delta) -> bool:
        """For a delta with no name. Servers change the id or the index in the middle of a call, but not both."""
        if delta.has_new_id and delta.has_new_index:
            return False
        if delta.has_known_id or not (delta.has_new_id or delta.has_new_index):
            return True
        return not draft.is_whole()

    def _is_name_repeated(self, draft: _Draft, delta: _Delta) -> bool:
        """For a delta with the call's own name. Some servers put it in each delta, but a tool may be called twice."""
        if draft.is_whole():
            return False
        has_no_start = bool(delta.arguments) and not delta.arguments.lstrip().startswith("{")
        if delta.has_new_index and draft.pieces:
            return has_no_start
        if delta.has_new_index:
            return bool(delta.arguments) and delta.has_known_id
        if delta.has_new_id and not draft.pieces:  # the first call may have had no arguments
            return bool(delta.arguments) and not is_json_object(delta.arguments)
        return True

    def _is_rest_of_name(self, draft: _Draft, delta: _Delta) -> bool:
        """For a delta with another name. Some servers send a name in pieces."""
        if delta.has_new_index or draft.is_whole():
            return False
        if delta.has_new_id:
            joined = draft.last_name + delta.name
            return not draft.pieces and any(known.startswith(joined) for known in self._names)
        return not self._are_two_tools(draft, delta.name)

    def _are_two_tools(self, draft: _Draft, name: str) -> bool:
        """Whether a second name is another tool's, and not the rest of the first."""
        first = draft.last_name
        if first not in self._names or name not in self._names or first + name in self._names:
            return False
        return bool(draft.pieces) or not name.startswith(first)

    def _fold(self, draft: _Draft) -> bool:
        """Merge a draft into the one that it follows, if it turned out to be no call of its own."""
        earlier, draft.follows = draft.follows, None
        if earlier is None:
            return False
        earlier = earlier.folded_into or earlier
        if not draft.names and not earlier.is_whole():
            earlier.pieces += draft.pieces
        elif not self._repeats(draft, earlier):
            return False
        elif earlier.is_blank() and draft.pieces:
            earlier.replace_arguments(draft.arguments())
        earlier.extra |= draft.extra
        draft.folded_into = earlier
        return True

    def _repeats(self, draft: _Draft, earlier: _Draft) -> bool:
        if draft.names and self._name(draft) != self._name(earlier):
            return False
        is_same_place = draft.index == earlier.index or not draft.names
        if is_same_place and not draft.pieces and earlier.pieces:
            return True
        if not draft.names:
            has_same_identity = True
        elif draft.id:
            has_same_identity = draft.id == earlier.id
        else:
            has_same_identity = is_same_place and bool(earlier.id or earlier.index)
        if not has_same_identity:
            return False
        if is_same_place and (earlier.is_blank() or draft.is_blank()):
            return True
        return draft.canonical() == earlier.canonical()

    def _name(self, draft: _Draft) -> str:
        joined = "".join(draft.names)
        if joined in self._names:
            return joined
        return draft.last_name if _is_cumulative(draft.names) else joined


class _Draft:
    """The deltas of what may be one call. `pieces` only grows, so each piece is scanned at most once."""

    def __init__(self, index: str, follows: _Draft | None) -> None:
        self.index = index
        self.id = ""
        self.names: list[str] = []
        self.pieces: list[str] = []
        self.extra: dict[str, Any] = {}
        self.follows = follows
        self.folded_into: _Draft | None = None
        self._forget()

    def _forget(self) -> None:
        self._scanned = 0
        self._depth = 0
        self._in_string = False
        self._escaped = False
        self._cumulative = True
        self._whole = False
        self._read: tuple[int, str, str | None] = (0, "", "")  # of so many pieces: the arguments, and `canonical`

    @property
    def last_name(self) -> str:
        return self.names[-1] if self.names else ""

    def replace_arguments(self, arguments: str) -> None:
        self.pieces = [arguments]
        self._forget()

    def is_whole(self) -> bool:
        """Whether the arguments so far end with the end of a JSON object."""
        for at in range(self._scanned, len(self.pieces)):
            piece = self.pieces[at]
            self._scan(piece)
            self._cumulative &= at == 0 or piece.startswith(self.pieces[at - 1])
            if self._cumulative and at:
                self._whole = is_json_object(piece)
            elif not piece.isspace():
                self._whole = self._depth == 0 and not self._in_string and piece.rstrip().endswith("}")
        self._scanned = len(self.pieces)
        return self._whole

    def _scan(self, piece: str) -> None:
        start, self._escaped = int(self._escaped), False
        for token in _STRUCTURE.findall(piece, start):
            if token == "\\":
                self._escaped = True
            elif token == '"':
                self._in_string = not self._in_string
            elif token in "{}" and not self._in_string:
                self._depth += 1 if token == "{" else -1

    def arguments(self) -> str:
        if self._read[0] != len(self.pieces):
            self._read = (len(self.pieces), _read_arguments(self.pieces), None)
        return self._read[1]

    def canonical(self) -> str:
        """The arguments in a form that is the same however they are spaced or ordered."""
        arguments = self.arguments()
        count, _, canonical = self._read
        if canonical is None:
            values = _values(arguments)
            canonical = " ".join(_canonical(value) for _, value in values) if values else arguments.strip()
            self._read = (count, arguments, canonical)
        return canonical

    def is_blank(self) -> bool:
        return self.canonical() in _PLACEHOLDERS


def _read_arguments(pieces: list[str]) -> str:
    """The pieces joined, if that is JSON. Otherwise their one valid reading, if they have exactly one."""
    joined = "".join(pieces)
    values = _values(joined)
    if len(values) == 1:
        return joined
    readings = {_canonical(value): text for text, value in _readings(pieces, values)}
    return readings.popitem()[1] if len(readings) == 1 else joined


def _readings(pieces: list[str], values: list[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    # Whole objects in a row, of which one holds all the others: repeats, placeholders or snapshots.
    objects = [(text, value) for text, value in values if text not in ("null", '""')]
    if objects and all(isinstance(value, dict) for _, value in objects):
        text, fullest = max(objects, key=lambda found: len(found[1]))
        members = {key: _canonical(item) for key, item in fullest.items()}
        if all(members.get(key) == _canonical(item) for _, value in objects for key, item in value.items()):
            yield text, fullest
    if values:
        return
    if pieces and pieces[0].strip() == "{}":
        pieces = pieces[1:]
    candidates = []
    if pieces and (_is_cumulative(pieces) or pieces[-1].startswith("".join(pieces[:-1]))):
        candidates.append(pieces[-1])
    if pieces[::2] == pieces[1::2]:  # each delta came twice
        candidates.append("".join(pieces[::2]))
    yield from ((text, json.loads(text)) for text in candidates if is_json_object(text))


def _values(text: str) -> list[tuple[str, Any]]:
    """The JSON values that `text` consists of, each with its own text. Empty if it holds anything else."""
    decoder, values = json.JSONDecoder(), []
    start = _skip_space(text, 0)
    while start < len(text):
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            return []
        values.append((text[start:end], value))
        start = _skip_space(text, end)
    return values


def _skip_space(text: str, start: int) -> int:
    space = _SPACE.match(text, start)
    return space.end() if space else start


def is_json_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except (ValueError, RecursionError):
        return False


def _is_cumulative(pieces: list[str]) -> bool:
    return all(later.startswith(earlier) for earlier, later in pairwise(pieces))


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True)
