"""A table's rows as the cases of an evaluation."""

from __future__ import annotations

import pickle
from array import array
from collections.abc import Sequence
from typing import IO, Any, NamedTuple

from subflows.cli.tables.inputs import Rows
from subflows.cli.tables.table import Row, Table
from subflows.core.errors import UsageError
from subflows.core.jobs.functions import Workflow
from subflows.evaluations.matching import fits_cell


class Case(NamedTuple):
    cells: dict[str, Any]
    """Without the expected one."""
    expected: Any


class Cases(Sequence[Any]):
    """They are read in a random order, so they wait in a temporary file of our own, and not in memory."""

    def __init__(self, table: Table, expected: str | None, workflow: Workflow, waiting: IO[bytes]) -> None:
        self._column = None if expected is None else table.column(expected, "--expected")
        self._waiting = waiting
        self._offsets = array("Q")
        self.usable = array("L")
        """The positions of those that have an expected answer, where one is needed."""
        rows = Rows(table, len(table), workflow)
        for position, row in enumerate(rows):
            answer = None if self._column is None else row.pop(rows.names[self._column])
            if self._column is None or (answer is not None and str(answer).strip()):
                self.usable.append(position)
            self._offsets.append(waiting.tell())
            pickle.dump(Case(dict(row), answer), waiting)
        if not self.usable:
            lacking = "no rows" if not self._offsets else f"nothing under {self._column!r}"
            raise UsageError(f"{table.path} has {lacking}, so there is no case to evaluate.")

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, position: Any) -> Any:
        self._waiting.seek(self._offsets[position])
        return pickle.load(self._waiting)

    @staticmethod
    def input_of(case: Case) -> Row:
        return Row(case.cells)

    async def score(self, case: Case, output: Any) -> bool:
        assert self._column is not None
        return fits_cell(output, self._column, case.expected)
