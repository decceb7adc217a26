"""A run as a table with a row for each job, in JSON Lines or CSV."""

from __future__ import annotations

import csv
import dataclasses
import json
import re
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

from subflows.core.details import AgentDetails
from subflows.core.rows import JobRow
from subflows.core.values import as_text
from subflows.exports.jobs import outcome_of, prompt_of
from subflows.store.reading.snapshots import RunSnapshot

MAX_COLUMNS = 1000
"""For outputs. Keys that are data, such as a word's count by word, would otherwise each make a column."""

_MAX_DEPTH = 4
_BEFORE_OUTPUT = ("path", "kind", "status")
_AFTER_OUTPUT = (
    "error", "reused", "input_tokens", "output_tokens", "cost", "seconds", "model", "prompt", "citations", "limited",
)  # fmt: skip
_FORMULA = re.compile(r"[\t\r\n]|[\s\0\ufeff]*[-=+@\uff0d\uff1d\uff0b\uff20]")
_NEGATIVE_NUMBER = re.compile(r"-([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


def as_jsonl(run: RunSnapshot, rows: Iterable[JobRow]) -> Iterator[str]:
    for row in rows:
        yield json.dumps(_record(run, row)) + "\n"


def as_csv(run: RunSnapshot, rows: Iterable[JobRow]) -> Iterator[str]:
    """The header needs every row's fields, so the rows wait in a temporary file."""
    outputs: dict[str, None] = {}
    with tempfile.TemporaryFile("w+", encoding="ascii") as waiting:
        for row in rows:
            record = _record(run, row)
            usage = record.pop("usage")
            cells = _output_cells(record.pop("output"), outputs)
            outputs.update(dict.fromkeys(cells))
            if not usage.get("cost_known", True):
                usage["cost"] = None
            record["citations"] = record["citations"] or None
            waiting.write(json.dumps(record | usage | cells) + "\n")
        waiting.seek(0)
        columns = (*_BEFORE_OUTPUT, *(outputs or ["output"]), *_AFTER_OUTPUT)
        writer = csv.writer(_Echo())
        yield writer.writerow(columns)
        for record in map(json.loads, waiting):
            yield writer.writerow([csv_cell(record.get(column)) for column in columns])


class _Echo:
    """Makes `writerow` return its line."""

    def write(self, line: str) -> str:
        return line


def _record(run: RunSnapshot, row: JobRow) -> dict[str, Any]:
    return {
        "path": row.path,
        "kind": row.kind,
        **outcome_of(run, row),
        "model": AgentDetails.of(row).model,
        "prompt": prompt_of(row),
        "citations": list(map(dataclasses.asdict, row.details.citations)),
        "limited": run.view_of(row).limited,
    }


def _output_cells(output: Any, known: dict[str, None]) -> dict[str, Any]:
    """An output that can't have columns of its own stays whole, in the column `output`."""
    if output is None:
        return {}
    fields = list(_fields("output", output, _MAX_DEPTH))
    cells = dict(fields)
    has_room = len(known) + sum(name not in known for name in cells) <= MAX_COLUMNS
    has_distinct_names = len(cells) == len(fields)
    return cells if has_room and has_distinct_names else {"output": output}


def _fields(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and value and depth:
        for key, inner in value.items():
            yield from _fields(f"{name}.{key}", inner, depth - 1)
    else:
        yield name, value


def csv_cell(value: Any) -> str:
    """Text that a spreadsheet does not take for a formula."""
    text = "" if value is None else as_text(value)
    if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text):
        return f"'{text}"
    return text
