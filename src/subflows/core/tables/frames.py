"""A map's items and results as one table."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Sequence
from typing import Any

from subflows.core.errors import UsageError
from subflows.core.imports import load
from subflows.core.tables.columns import own_columns
from subflows.core.tables.reading import Table
from subflows.core.values import as_text

Row = dict[Any, Any]


def load_pandas(what: str) -> None:
    try:
        load("pandas")
    except ImportError:
        raise UsageError(
            f"to_frame() of {what} needs pandas, since its items are no table. "
            "Run `pip install pandas`, or map over a polars or Arrow table."
        ) from None


def table_of(rows: Sequence[Row]) -> Table:
    """In pandas."""
    import narwhals as nw

    pandas = load("pandas")
    columns = {name: _for_pandas(cells) for name, cells in _by_column(rows).items()}
    return Table(nw.from_native(pandas.DataFrame(columns, index=pandas.RangeIndex(len(rows))), eager_only=True))


def extended(table: Table, added: Sequence[Row]) -> Any:
    """A new table of the same kind, with what `result_columns` gave for each row."""
    import narwhals as nw

    error, cost = own_columns(table.columns)
    columns = _by_column(added)
    errors, costs = columns.pop(error, []), columns.pop(cost, [])
    frame = table.frame
    if frame.implementation.is_pandas():
        native = frame.to_native().copy()
        for name, cells in (columns | {error: errors}).items():
            native[name] = _for_pandas(cells).set_axis(native.index)
        native[cost] = load("pandas").array(costs, dtype="float64")
        return native
    backend = frame.implementation
    series = [_typed(name, cells, backend) for name, cells in columns.items()]
    series.append(nw.new_series(error, errors, nw.String(), backend=backend))
    series.append(nw.new_series(cost, costs, nw.Float64(), backend=backend))
    return frame.with_columns(**{each.name: each for each in series}).to_native()


def _by_column(rows: Sequence[Row]) -> dict[Any, list[Any]]:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: [row.get(name) for row in rows] for name in names}


def _for_pandas(cells: list[Any]) -> Any:
    """Left to itself, pandas makes floats of whole numbers that have a gap among them."""
    pandas, kinds = load("pandas"), set(map(type, cells))
    if kinds in ({int, type(None)}, {bool, type(None)}):
        with contextlib.suppress(OverflowError, TypeError):
            return pandas.Series(cells, dtype="Int64" if int in kinds else "boolean")
        return pandas.Series(cells, dtype=object)
    return pandas.Series(cells)


def _typed(name: str, cells: list[Any], backend: Any) -> Any:
    """A column of polars or Arrow has one type. Cells that no type would give back as they are become JSON text."""
    import narwhals as nw

    dtype = nw.Float64() if set(map(type, cells)) - {type(None)} == {int, float} else None
    with contextlib.suppress(Exception):
        series = nw.new_series(name, cells, dtype, backend=backend)
        if series.dtype != nw.Object and series.to_list() == cells:
            return series
    return nw.new_series(name, list(map(_text, cells)), nw.String(), backend=backend)


def _text(cell: Any) -> str | None:
    if cell is None or isinstance(cell, str):
        return cell
    text = as_text(cell)
    return str(json.loads(text)) if text.startswith('"') else text
