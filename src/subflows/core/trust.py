"""Which paths a host's workflow may attach when a script or a model wrote its input.

Python can't say where a string came from, and a list of refused values misses `folder / name` and `name + ".txt"`.
So this works the other way round: a path is accepted only if the host's own literals spell all of it.
"""

from __future__ import annotations

import dataclasses
import functools
import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from subflows.core.values import unbound

MAX_PATH = 4096
MAX_OBJECTS = 10_000
"""How many objects one search for literals visits, nearest first. A large global then costs milliseconds at most."""

Parts = tuple[str, ...]


class UntrustedInput:
    """One workflow's untrusted input, and the literals of the host's code that has it. Its subflows share this."""

    def __init__(self, input: Any) -> None:
        # The texts are collected now, since the workflow may change its input.
        self._given = list(_texts_in(input))
        self._literals: dict[str, str] = {}
        self._searched: set[CodeType] = set()
        self._spelled: set[str] = set()

    def plus(self, input: Any) -> UntrustedInput:
        """For a subflow that gets more untrusted input."""
        inner = UntrustedInput([self._given, input])
        inner._literals = dict(self._literals)
        return inner

    def add_literals(self, *values: object) -> None:
        """Trust the texts in these values, and in the code and variables that they refer to.

        The values must not have been made from the input.
        """
        self._literals.update((text, text) for text in _literals_of(values))

    def add_code(self, workflow: object) -> None:
        """Trust a subflow's code and globals. Its closure and bound arguments may hold the input, so they stay out."""
        workflow = unbound(workflow)
        if isinstance(workflow, FunctionType) and workflow.__code__ not in self._searched:
            self._searched.add(workflow.__code__)
            self._literals.update((text, text) for text in _literals_of([workflow], outermost_closure=False))

    def is_literal(self, text: str) -> bool:
        """Whether this very object is the host's. An equal string may still have come from the input."""
        return self._literals.get(text) is text and not any(text is given for given in self._given)

    def allows_path(self, path: str) -> bool:
        if path in self._spelled or self.is_literal(path):
            return True
        if len(path) > MAX_PATH:
            return False
        parts = PurePath(os.getcwd(), *_parts(path)).parts
        if self._is_named_by_input(parts) or not self._is_spelled_by_literals(parts):
            return False
        self._spelled.add(path)
        return True

    def _is_named_by_input(self, path: Parts) -> bool:
        """Whether the input holds the start or the end of the path, which the host may mention for another purpose."""
        for text in self._given:
            given = _parts(text)
            if given and given in (path[: len(given)], path[-len(given) :]):
                return True
        return False

    def _is_spelled_by_literals(self, path: Parts) -> bool:
        """Whether it is a folder that the host named, or one above that, followed by whole literals."""
        literals = set(map(_parts, self._literals))
        starts = {_parts(os.getcwd()), _parts("~"), *literals}
        for text in filter(os.path.isabs, self._literals):
            with suppress(OSError, ValueError):
                starts.add(_parts(os.path.realpath(text)))
        longest_start = max(_shared_length(start, path) for start in starts)
        reached = set(range(1, longest_start + 1))  # how many of the path's parts can be spelled
        for at in range(1, len(path)):
            if at in reached:
                reached.update(at + len(each) for each in literals if path[at : at + len(each)] == each)
        return len(path) in reached


def can_name_a_file(input: Any) -> bool:
    return not (input is None or isinstance(input, int | float))


def _parts(text: str) -> Parts:
    with suppress(ValueError):  # a user's name with a null byte
        text = os.path.expanduser(text)
    return PurePath(text).parts


def _shared_length(one: Parts, other: Parts) -> int:
    length = 0
    while length < min(len(one), len(other)) and one[length] == other[length]:
        length += 1
    return length


def _as_path_text(value: object) -> str | None:
    text = str(value) if isinstance(value, PurePath) else value
    return text if isinstance(text, str) and len(text) <= MAX_PATH else None


def _texts_in(input: Any) -> Iterator[str]:
    """The strings and paths among the values of JSON, or of the models and dataclasses that it was decoded as."""
    stack, seen = [input], set()
    while stack:
        value = stack.pop()
        if (text := _as_path_text(value)) is not None:
            yield text
        elif id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, list | tuple | set | frozenset):
                stack += value
            elif isinstance(value, Mapping):
                stack += value.values()
            elif not callable(value):
                stack += _attributes(value).values()


def _literals_of(values: Iterable[object], outermost_closure: bool = True) -> Iterator[str]:
    """Search the values, and whatever their code reaches by name. Of an object, only those attributes are followed."""
    queue = deque(values)
    seen: dict[int, object] = {}
    names = {"__call__"}
    objects: list[object] = []  # a function that is found later may name more of their attributes
    for visited in range(MAX_OBJECTS):
        if not queue:
            queue.extend(each for owner in objects for each in _named(owner, names) if id(each) not in seen)
        if not queue:
            return
        value = queue.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if (text := _as_path_text(value)) is not None:
            yield text
        elif isinstance(value, FunctionType):
            if not _is_library(value.__globals__.get("__name__")):
                own_names = _names_in(value.__code__)
                names |= own_names
                queue.extend(_reached_by(value, own_names, closure=outermost_closure or visited > 0))
        elif (members := _members(value)) is not None:
            queue.extend(islice(members, max(MAX_OBJECTS - len(queue), 0)))
        elif not (isinstance(value, ModuleType) and _is_library(value.__name__)):
            objects.append(value)
            if not _is_library(type(value).__module__):
                queue.append(type(value))


def _names_in(code: CodeType) -> frozenset[str]:
    inner = [_names_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    return frozenset(code.co_names).union(*inner)


def _reached_by(function: FunctionType, names: frozenset[str], closure: bool) -> Iterator[object]:
    yield function.__code__
    yield from (function.__globals__[name] for name in sorted(names & function.__globals__.keys()))
    if closure:
        yield from function.__defaults__ or ()
        yield from (function.__kwdefaults__ or {}).values()
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # the variable has no value yet
                yield cell.cell_contents


def _members(value: object) -> Iterable[object] | None:
    if isinstance(value, CodeType):
        return value.co_consts
    if isinstance(value, list | tuple | frozenset):
        return value
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    return None


def _named(owner: object, names: set[str]) -> list[object]:
    attributes = _attributes(owner)
    return [attributes[name] for name in sorted(attributes.keys() & names)]


def _attributes(value: Any) -> Mapping[str, Any]:
    if dataclasses.is_dataclass(type(value)):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    try:
        attributes: Mapping[str, Any] = object.__getattribute__(value, "__dict__")  # no proxy's `__getattr__` is run
    except AttributeError:
        return {}
    return attributes


def _is_library(module: object) -> bool:
    package = str(module).partition(".")[0]
    return package == "subflows" or package in sys.stdlib_module_names
