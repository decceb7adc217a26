"""The stage that decides what a request asks its provider to cache, and holds it while a sibling writes that.

A write costs a quarter more than plain input, and a read a tenth of it or less. So a prefix is marked only if another
job has it too, or if a tool loop or a conversation is likely to go on from it.
"""

from __future__ import annotations

import dataclasses
import json
from collections import Counter, deque
from collections.abc import Hashable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import anyio

from subflows.core.fingerprints import digest
from subflows.core.scheduling.slots import Slot
from subflows.core.scheduling.tasks import Signal, Tasks
from subflows.models.caching.prefixes import Part, Prefix
from subflows.models.profiles.cache_marks import SYSTEM, TOOLS, CachePlan, CacheRules, Mark
from subflows.models.protocol import Message, Reply, Request
from subflows.models.traits import ModelTraits
from subflows.models.wire.thinking import BOUND_TO

SPLIT_AT = "split_at"
"""On an assistant message whose thinking is bound to what came before: how that was cut into blocks. Never sent."""

LONGEST_HOLD = 15.0
"""Seconds. The first token of a long prompt comes well within this."""

_MOST_MARKS = 4  # both providers' limit
_CHARACTERS_PER_TOKEN = 2  # low, since a mark on too short a prefix is ignored and costs nothing
_LEAST_GAIN = 256  # characters that a further mark must add
_PAST_KEPT = 64  # requests of ended jobs; each keeps its text in memory
_PAST_SECONDS = 300  # the shortest lifetime of an entry
_MOST_WITHOUT_SLOTS = 256  # each freed slot gives a queued sibling a task, so a huge fan-out must stop somewhere
_BREAK_EVEN = 0.25 / 0.9  # the chance of a read at which a write pays
_TURNS_TOLD_APART = 4


class PromptCache:
    """What one session knows of its providers' caches. No other session's prompts are ever in it.

    Invariant: each request in `_latest` is counted once among the tree's `users`, and each in `_past` among its
    `past_users`.
    """

    def __init__(self, tasks: Tasks, owner: str | None) -> None:
        self.tasks = tasks
        self.owner = owner
        self.held = 0
        # By the turn's number: how many replies could have called a tool, and how many did.
        self.replies: Counter[int] = Counter()
        self.replies_with_calls: Counter[int] = Counter()
        # By the number of replies in them: how many requests had no tools, and how many of those `resume=` continued.
        self.conversations: Counter[int] = Counter()
        self.continued: Counter[int] = Counter()
        self._root = Prefix.root()
        self._latest: dict[Hashable, Prefix] = {}  # by job
        self._past: deque[tuple[float, Prefix]] = deque()  # each with the time to forget it
        self._described: deque[tuple[object, object, str, int]] = deque(maxlen=8)

    def expect(self, job: Hashable, traits: ModelTraits, request: Request) -> Prefix | None:
        """Note a job's next request, in place of its last. Returns its end, unless it is too short to be cached."""
        assert traits.cache_rules is not None
        parts = self._parts(traits, request)
        size = sum(part.header_size + len(part.text) for part in parts)
        if size < _least_size(traits.cache_rules) or any(map(_has_own_parts, request.messages)):
            return None
        end = self._root.add(parts)
        if (earlier := self._latest.get(job)) is not None:
            earlier.count(users=-1)
        else:
            self._count_continued(end, request.messages)
        self._latest[job] = end
        self._forget_old()
        return end

    def _count_continued(self, end: Prefix, messages: Sequence[Message]) -> None:
        """Count the ended request that this one goes on from, unless another already has."""
        earlier = next((prefix for prefix in reversed(end.path()[:-1]) if prefix.was_answered), None)
        if earlier is not None and not earlier.was_continued:
            earlier.was_continued = True
            self.continued[_length_of(messages[: earlier.part.place])] += 1

    def call(self, job: Hashable, traits: ModelTraits, request: Request) -> CachedCall | None:
        assert traits.cache_rules is not None
        end = self.expect(job, traits, request)
        if end is None:
            return None
        return CachedCall(self, traits.cache_rules, request, end)

    def leave(self, job: Hashable, *, was_answered: bool) -> None:
        if (end := self._latest.pop(job, None)) is None:
            return
        end.count(users=-1, past_users=int(was_answered))
        if was_answered:
            end.was_answered = True
            self._past.append((self.tasks.now() + _PAST_SECONDS, end))
            self._forget_old()

    def _forget_old(self) -> None:
        past, now = self._past, self.tasks.now()
        while past and (len(past) > _PAST_KEPT or past[0][0] < now):
            past.popleft()[1].count(past_users=-1)

    def _parts(self, traits: ModelTraits, request: Request) -> list[Part]:
        """In the order in which providers read them. Another schema or effort makes another cache entry."""
        described, size = self._describe(request.tools, request.output_schema)
        parts = [Part(TOOLS, "tools", (traits.account, request.reasoning, request.web_search, described), size, "")]
        if request.system:
            parts.append(Part(SYSTEM, "system", None, 0, request.system))
        parts += (_part(place, message) for place, message in enumerate(request.messages))
        return parts

    def _describe(self, tools: Sequence[Mapping[str, Any]], schema: object) -> tuple[str, int]:
        """A digest of both, and the size of the tools. Siblings have the same objects, which are read once."""
        for its_tools, its_schema, described, size in self._described:
            if its_tools is tools and its_schema is schema:
                return described, size
        text = json.dumps(tools, default=str) if tools else ""
        described = digest(text + json.dumps(schema, default=str))
        self._described.appendleft((tools, schema, described, len(text)))
        return described, len(text)


class CachedCall:
    """One call's use of the cache. Invariant: it is held at most once, and `_writing` is empty between its tries."""

    def __init__(self, cache: PromptCache, rules: CacheRules, request: Request, end: Prefix) -> None:
        self._cache = cache
        self._rules = rules
        self._request = request
        self._end = end
        self._was_held = False
        self._marked: list[Prefix] = []
        self._writing: list[Prefix] = []
        self._splits: tuple[Mark, ...] = ()
        self._sent_at = 0.0
        self._turn = _turn_of(request.messages)
        self._length = _length_of(request.messages)

    # Before it is sent

    def sibling(self) -> Signal | None:
        """What to wait for, if another request is writing most of what this one could read."""
        if self._was_held:
            return None
        path = self._end.path()
        awaited = next((prefix for prefix in reversed(path) if prefix.written is not None), None)
        if awaited is None:
            return None
        readable = max((prefix.size for prefix in self._entries(path)), default=0)
        gain = awaited.size - readable
        # If it has more to write for siblings of its own, they would otherwise wait twice.
        own = max((prefix.size - awaited.size for prefix in self._shared(path, awaited.size)), default=0)
        return awaited.written if gain >= max(own, _least_size(self._rules)) else None

    async def hold(self, written: Signal, slot: Slot) -> None:
        cache = self._cache
        self._was_held = True
        if cache.held < _MOST_WITHOUT_SLOTS:
            slot.release()
        cache.held += 1
        try:
            with anyio.move_on_after(LONGEST_HOLD):
                await written.wait()
            written.set()  # after a time-out, nobody else waits for it either
        finally:
            cache.held -= 1

    def marked(self, request: Request) -> Request:
        """The request with its plan. It must be sent now, since siblings begin to wait for it."""
        path = self._end.path()
        entries = self._entries(path)
        read = entries[-1:]
        kept_alive = [prefix for prefix in entries[:-1] if _is_shared(prefix)][-1:]
        readable = read[0].size if read else 0
        new = [prefix for prefix in self._shared(path, readable) if prefix.written is None][-2:]
        if self._is_likely_to_go_on() and self._end.written is None and self._end not in (*read, *new):
            new.append(self._end)
        if not request.tools:  # counted now, or a whole fan-out would be written before any of it was counted
            self._cache.conversations[self._length] += 1

        inherited = read[0].splits if read else ()
        self._splits = self._allowed([*inherited, *filter(None, map(self._mark_of, new))])
        marks = {prefix: mark for prefix in (*kept_alive, *read, *new) if (mark := self._mark_of(prefix))}
        self._marked = [prefix for prefix, mark in marks.items() if mark.offset is None or mark in self._splits]
        del self._marked[:-_MOST_MARKS]
        self._writing = [prefix for prefix in new if prefix in self._marked]
        for prefix in self._writing:
            prefix.written = self._cache.tasks.signal()
            prefix.splits = tuple(split for split in self._splits if _is_within(split, prefix))
        self._sent_at = self._cache.tasks.now()

        lengths = {place: len(self._text_at(place)) for place, _ in self._splits}
        key = digest(repr((self._cache.owner, path[0].key)))[:32]
        plan = CachePlan([marks[prefix] for prefix in self._marked], self._splits, lengths, key, self._begun)
        return dataclasses.replace(request, cache=plan)

    def _entries(self, path: list[Prefix]) -> list[Prefix]:
        now = self._cache.tasks.now()
        return [prefix for prefix in path if prefix.expires_at > now]

    def _shared(self, path: list[Prefix], beyond: int) -> list[Prefix]:
        """The places past `beyond` where other requests part from this one, each moved back to where a mark can go."""
        found = []
        least = max(_least_size(self._rules), beyond + _LEAST_GAIN)
        for index, (prefix, following) in enumerate(pairwise([*path, None])):
            assert prefix is not None
            if not _is_shared(prefix):
                break
            if prefix.size < least or (following is not None and _all_users(following) == _all_users(prefix)):
                continue
            markable = next(filter(self._mark_of, (path[back] for back in range(index, -1, -1))), None)
            if markable is not None and markable.size >= least:
                found.append(markable)
                least = markable.size + _LEAST_GAIN
        return found

    def _mark_of(self, prefix: Prefix) -> Mark | None:
        part = prefix.part
        if part.role in self._rules.unmarkable:
            return None
        if prefix.kind == "end":
            return Mark(part.place)
        if part.role not in ("system", "user"):
            return None
        if prefix.kind == "header":
            return Mark(part.place, 0) if part.header_size else None
        if prefix.offset > _LEAST_GAIN:
            return Mark(part.place, _break_before(part.text, prefix.offset))
        return None

    def _allowed(self, marks: list[Mark]) -> tuple[Mark, ...]:
        """The splits for these marks. What signed thinking is bound to stays cut exactly as it was."""
        splits = [mark for mark in marks if mark.offset is not None]
        messages = self._request.messages
        bound = next((place for place in reversed(range(len(messages))) if BOUND_TO in messages[place]), None)
        if bound is not None:
            fixed = [Mark(*split) for split in messages[bound].get(SPLIT_AT, ())]
            splits = [split for split in fixed if self._text_at(split.place)] + [s for s in splits if s.place > bound]
        return tuple(dict.fromkeys(splits))

    def _text_at(self, place: int) -> str:
        """The text that can be cut there, if any. Compaction may have moved the messages."""
        if place == SYSTEM:
            return self._request.system or ""
        messages = self._request.messages
        if place < len(messages) and messages[place]["role"] == "user":
            return str(messages[place]["content"])
        return ""

    def _is_likely_to_go_on(self) -> bool:
        """By how often replies at this turn have called a tool, or conversations of this length were continued."""
        cache = self._cache
        if self._request.tools:
            return _pays(cache.replies_with_calls[self._turn], cache.replies[self._turn])
        if not cache.continued:  # most sessions never continue one
            return False
        return _pays(cache.continued[self._length], cache.conversations[self._length])

    # After it is sent

    def _begun(self) -> None:
        for prefix in self._marked:
            prefix.expires_at = max(prefix.expires_at, self._sent_at + self._rules.lifetime)
        self.release_siblings()

    def answered(self, reply: Reply) -> None:
        self._begun()
        if self._request.tools:
            self._cache.replies[self._turn] += 1
            self._cache.replies_with_calls[self._turn] += bool(reply.tool_calls)
        if self._splits and reply.extra and BOUND_TO in reply.extra:
            reply.extra = {**reply.extra, SPLIT_AT: [list(split) for split in self._splits]}

    def release_siblings(self) -> None:
        for prefix in self._writing:
            assert prefix.written is not None
            prefix.written.set()
            prefix.written = None
        self._writing, self._marked = [], []


def _pays(reads: int, chances: int) -> bool:
    """Whether a write is likely enough to be read. With no evidence, the chance counts as a half."""
    return (reads + 1) / (chances + 2) > _BREAK_EVEN


def _least_size(rules: CacheRules) -> int:
    return rules.least_tokens * _CHARACTERS_PER_TOKEN


def _all_users(prefix: Prefix) -> int:
    return prefix.users + prefix.past_users


def _is_shared(prefix: Prefix) -> bool:
    """Another live job has it, or it keeps coming back. One ended job is too little to expect a third."""
    return prefix.users > 1 or prefix.past_users > 1


def _is_within(split: Mark, prefix: Prefix) -> bool:
    return (split.place, split.offset or 0) <= (prefix.part.place, prefix.offset)


def _has_own_parts(message: Message) -> bool:
    """Content that is already in parts may hold the user's own marks."""
    return isinstance(message["content"], list)


def _part(place: int, message: Message) -> Part:
    content = message["content"]
    text = content if isinstance(content, str) else ""
    if attachments := message.get("attachments"):
        return Part(place, message["role"], repr(attachments), sum(map(_attachment_size, attachments)), text)
    if calls := message.get("tool_calls"):
        header = repr(calls)
        return Part(place, message["role"], header, len(header), text)
    return Part(place, message["role"], message.get("tool_call_id"), 0, text)


def _attachment_size(reference: Mapping[str, Any]) -> int:
    """An image comes to some 1,500 tokens at most, whatever its bytes."""
    size: int = reference["size"]
    return min(size, 6000) if reference["media_type"].startswith("image/") else size


def _break_before(text: str, offset: int) -> int:
    """The end of a line just before `offset`, or else of a word, so that no token is cut in two."""
    start = offset - _LEAST_GAIN
    if (line_end := text.rfind("\n", start, offset)) >= 0:
        return line_end + 1
    word_end = text.rfind(" ", start, offset)
    return word_end if word_end >= 0 else offset


def _turn_of(messages: Sequence[Message]) -> int:
    """How many replies have followed the last prompt. Later turns all count as one."""
    turn = 0
    for message in reversed(messages):
        if message["role"] == "user" or turn == _TURNS_TOLD_APART:
            break
        turn += message["role"] == "assistant"
    return turn


def _length_of(messages: Sequence[Message]) -> int:
    """How many replies a conversation has. Long ones all count as one length."""
    return min(sum(message["role"] == "assistant" for message in messages), _TURNS_TOLD_APART)
