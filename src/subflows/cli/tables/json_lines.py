"""JSON Lines: an object on each line. The columns are the keys that any of them has."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from subflows.cli.tables.results import Results, json_of
from subflows.cli.tables.table import Layout, Record, Table
from subflows.cli.tables.texts import encoding_of, lines_of
from subflows.core.values import plain

MAX_COLUMNS = 16_384
"""Every row has them all, so keys that are data would make the work quadratic."""


class _Number(float):
    """It knows how it was written, so that `1.10` is `1.10` in a CSV too."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


class JsonLines(Table):
    def __init__(self, path: Path, layout: Layout) -> None:
        super().__init__(path)
        self._encoding = encoding_of(path, layout.encoding)
        names: dict[str, Any] = {}
        for line, text in self.texts():
            names |= self._object(line, text)
            self.count += 1
            if len(names) > MAX_COLUMNS:
                raise self.refusal(line, f"the rows have over {MAX_COLUMNS:,} keys. Put those that vary under one key.")
        self.columns = list(names)

    def texts(self) -> Iterator[tuple[int, str]]:
        for line, text in enumerate(lines_of(self.path, self._encoding), 1):
            if text := text.strip():
                yield line, text

    def records(self) -> Iterator[Record]:
        for line, text in self.texts():
            members = self._object(line, text)
            yield line, [members.get(name) for name in self.columns]

    def _object(self, line: int, text: str) -> dict[str, Any]:
        fix = 'Write one whole object on each line, such as {"id": 1}.'
        if text.startswith("["):
            raise self.refusal(line, f"it starts an array, and is not an object. {fix}")
        try:
            value = _DECODER.decode(text)
        except json.JSONDecodeError as error:
            raise self.refusal(line, f"it is not JSON ({error.msg}: {text[error.pos :]!r:.30}). {fix}") from None
        except (ValueError, RecursionError) as error:
            raise self.refusal(line, f"it can't be read: {error}.") from None
        if not isinstance(value, dict):
            raise self.refusal(line, f"{text!r:.30} is not an object. {fix}")
        return value


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for name, value in pairs:
        if name in members:
            raise ValueError(f"it has the key {name!r:.100} twice. Rename one")
        members[name] = value
    return members


_DECODER = json.JSONDecoder(object_pairs_hook=_distinct, parse_float=_Number)


def read(path: Path, layout: Layout) -> JsonLines:
    return JsonLines(path, layout)


def write(path: Path, results: Results) -> None:
    columns = results.columns
    with open(path, "w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        for own, added in zip(
            itertools.islice(_own_members(results.table), results.count), results.added(), strict=True
        ):
            members = ", ".join(filter(None, (own, _members(columns, added))))
            file.write(f"{{{members}}}\n")


def _own_members(table: Table) -> Iterator[str]:
    if isinstance(table, JsonLines):
        return (text[1:-1].strip() for _, text in table.texts())
    return (_members(table.columns, map(table.content_of, cells)) for _, cells in table.records())


def _members(names: list[str], values: Iterable[Any]) -> str:
    return ", ".join(f"{json_of(name)}: {json_of(plain(value))}" for name, value in zip(names, values, strict=True))
