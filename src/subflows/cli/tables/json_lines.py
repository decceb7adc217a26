"""JSON Lines: an object on each line. The columns are the keys that any of them has."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from subflows.cli.tables.table import Layout, Record, Table
from subflows.cli.tables.texts import encoding_of, lines_of

MAX_COLUMNS = 16_384
"""Every row has them all, so keys that are data would make the work quadratic."""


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


_DECODER = json.JSONDecoder(object_pairs_hook=_distinct)


def read(path: Path, layout: Layout) -> JsonLines:
    return JsonLines(path, layout)
