"""Fitting a table's rows to the workflow that gets them."""

from __future__ import annotations

import dataclasses
import json
import re
import typing
from collections.abc import Iterator
from typing import Any

from subflows.cli.tables.table import Row, Table, find
from subflows.core import values
from subflows.core.context import Context
from subflows.core.errors import UsageError
from subflows.core.jobs.functions import Workflow, arguments_for, input_type, name_of
from subflows.graphs.graph import Graph, Interpreted
from subflows.scripts import Script


class Rows:
    """The first `count` rows, with each column spelled as the workflow spells it.

    A `Row` finds any spelling by itself. This is for the workflows that get a copy: scripts, graphs and typed ones.
    """

    def __init__(self, table: Table, count: int, workflow: Workflow) -> None:
        self._table = table
        self._count = count
        used = _names_in(workflow)
        self.names = {column: _spelling(column, used, table.columns) for column in table.columns}

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Row]:
        return self._table.rows(list(self.names.values()), self._count)


def _spelling(column: str, used: set[str], columns: list[str]) -> str:
    name = find(column, used)
    return name if name is not None and find(name, columns) == column else column


def _names_in(workflow: Workflow) -> set[str]:
    if isinstance(workflow, Script):
        code = workflow.source
    elif isinstance(workflow, Graph | Interpreted):
        code = json.dumps(workflow.definition, ensure_ascii=False, default=str)
    else:
        return _fields_of(input_type(workflow))
    return {"".join(found) for found in re.findall(r"""\w\.(?=(\w+))|(?:\[|\.get\()\\?["']([^"'\\\n]+)""", code)}


def _fields_of(kind: Any) -> set[str]:
    if dataclasses.is_dataclass(kind):
        return {field.name for field in dataclasses.fields(kind)}
    if typing.is_typeddict(kind):
        return set(kind.__annotations__)
    return {field.alias or name for name, field in getattr(kind, "model_fields", {}).items()}


def taking_rows(workflow: Workflow) -> Workflow:
    """Where its parameter is a class with fields, each row is made one, as `run` does with its input."""
    arguments_for(workflow, ...)
    kind = input_type(workflow)
    if kind in (str, int, float, bool, list) or typing.get_origin(kind) is list:
        raise UsageError(
            f"{name_of(workflow)} takes a {kind.__name__}, but it gets one row of the table. "
            'Make its parameter `row: dict`, and read a cell as row["name"].'
        )
    if not _fields_of(kind):
        return workflow

    async def typed(ctx: Context, row: Row) -> Any:
        try:
            input = values.decode(values.encode(row), kind)
        except ValueError as error:
            raise UsageError(f"the row does not fit {kind.__name__}: {values.explain(error)}") from None
        return await workflow(ctx, input)

    return typed
