"""What every provider's streamed reply needs: server-sent events, a size cap, and tool calls put together."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

from subflows.models.protocol import ToolCall

MAX_REPLY = 16 << 20
"""The most characters in a reply, and the most bytes in one event. A million tokens are about a quarter of it."""
MAX_STREAM = 256 << 20
"""The most bytes in a stream, where each token comes in about 250 bytes of framing."""

_BOM = b"\xef\xbb\xbf"
_STRUCTURE = re.compile(r'\\.?|["{}]', re.DOTALL)
_SPACE = re.compile(r"\s*")
_PLACEHOLDERS = ("", "{}", "null", '""')


class ReplyTooLarge(Exception):
    """A reply passed `MAX_REPLY`, or its stream passed `MAX_STREAM`."""


class StreamError(Exception):
    """The stream held no whole reply. The text may be the server's, and may quote a key."""


class ErrorEvent(StreamError):
    """The server sent an error in place of the rest. Its one argument is that event's data."""


class Event(NamedTuple):
    name: str
    """The `event:` field, or "" if there was none."""
    data: Any
    """The parsed JSON, or the text if it is not JSON, as `[DONE]` is not."""


class EventReader:
    """Reads server-sent events from bytes that are cut anywhere, in linear time, and enforces the size caps.

    A `data:` line that is whole JSON is an event at once, since some servers leave out the blank line after it.
    A body of bare JSON, whole or one object to a line, reads as events too.
    """

    def __init__(self) -> None:
        self.kept = 0
        """Characters of the reply so far. A stream in which this does not grow has stalled, whatever else it sends."""
        self._received = 0
        self._line = bytearray()
        self._after_cr = False
        self._name = ""
        self._data = bytearray()
        self._is_bare: bool | None = None  # the first line decides

    def keep(self, size: int) -> None:
        """Count characters of text, reasoning or arguments that the caller holds on to."""
        self.kept += size
        if self.kept > MAX_REPLY:
            raise ReplyTooLarge

    def feed(self, data: bytes) -> list[Event]:
        """The events that these bytes complete."""
        if not data:
            return []
        self._received += len(data)
        if self._after_cr:
            data = data.removeprefix(b"\n")
        self._after_cr = data.endswith(b"\r")
        events: list[Event] = []
        if end := max(data.rfind(b"\n"), data.rfind(b"\r")) + 1:
            lines = (bytes(self._line) + data[:end]).splitlines()
            self._line.clear()
            for line in lines:
                self._read_line(line, events)
        self._line += data[end:]
        if len(self._line) + len(self._data) > MAX_REPLY or self._received > MAX_STREAM:
            raise ReplyTooLarge
        return events

    def end(self) -> list[Event]:
        """The last event, if the stream ended without a line break."""
        events = self.feed(b"\n\n")
        self._end_event(events)
        return events

    def _read_line(self, line: bytes, events: list[Event]) -> None:
        if self._is_bare is None:
            line = line.removeprefix(_BOM).strip()
            if line:
                self._is_bare = line.startswith((b"{", b"["))
        if self._is_bare:
            self._read_data(line, events)
            return
        field, _, value = line.partition(b":")
        if field == b"data":
            self._read_data(value, events)
        elif not line:
            self._end_event(events)
        elif field == b"event":
            self._name = value.strip().decode(errors="replace")
        elif field == b"error":  # llama.cpp's own field
            events.append(Event("error", _json_or_text(value)))

    def _read_data(self, value: bytes, events: list[Event]) -> None:
        parsed = None if self._data else _json_or_text(value)
        if isinstance(parsed, dict) or parsed == "[DONE]":
            events.append(Event(self._name, parsed))
        elif parsed != "":
            self._data += value + b"\n"

    def _end_event(self, events: list[Event]) -> None:
        if self._data:
            events.append(Event(self._name, _json_or_text(bytes(self._data))))
            self._data.clear()
        self._name = ""


def _json_or_text(data: bytes) -> Any:
    text = data.decode(errors="replace")
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text.strip()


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
        """Take one delta, as the server sent it. Returns how many characters it adds, for `EventReader.keep`."""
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

    def _continues(self, draft: _Draft, index: str, id: str, name: str, piece: str) -> bool:
        is_new_index = bool(index and draft.index) and index not in self._by_index
        is_new_id = bool(id and draft.id) and id not in self._by_id
        if not name:
            if is_new_id:
                return not is_new_index and not draft.is_whole()
            return not is_new_index or id in self._by_id or not draft.is_whole()
        if not draft.names:
            return not is_new_index and not is_new_id
        if name != draft.last_name:
            if is_new_index or draft.is_whole():
                return False
            if is_new_id:
                return not draft.pieces and any(known.startswith(draft.last_name + name) for known in self._names)
            return not self._are_two_tools(draft, name)
        if is_new_index:
            if draft.pieces:
                return bool(piece) and not piece.lstrip().startswith("{") and not draft.is_whole()
            return bool(piece) and id in self._by_id
        if is_new_id and not draft.pieces and (not piece or is_json_object(piece)):
            return False
        return not draft.is_whole()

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
