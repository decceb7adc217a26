"""pandas, polars and Arrow tables as rows of plain values. No library is imported for what is not its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from subflows.core.errors import UsageError, unknown
from subflows.core.values import plain

if TYPE_CHECKING:
    import narwhals as nw

SLICE_ROWS = 256
"""How many rows are made Python's values at once."""
_LIBRARIES = frozenset({"pandas", "polars", "pyarrow", "narwhals", "numpy"})
_LARGEST_EXACT = 2**53  # of the whole numbers that a float holds


class Table:
    """A table's rows, as dicts with `None` for what is missing. They can be read again and again.

    Args:
        frame: The table as it was given.
    """

    def __init__(self, frame: nw.DataFrame[Any]) -> None:
        self.frame = frame
        self._index = _index_columns(frame)
        self.columns: list[Any] = [*self._index, *frame.columns]
        self._whole = _whole_columns(frame)

    def __len__(self) -> int:
        return len(self.frame)

    def __iter__(self) -> Iterator[dict[Any, Any]]:
        for start in range(0, len(self), SLICE_ROWS):
            cells = [self._cells(column, start) for column in self.columns]
            for row in zip(*cells, strict=True):
                yield dict(zip(self.columns, row, strict=True))

    def column(self, name: Any) -> Iterator[Any]:
        for start in range(0, len(self), SLICE_ROWS):
            yield from self._cells(name, start)

    def _cells(self, name: Any, start: int) -> list[Any]:
        if name in self._index:
            cells = self.frame.to_native().index[start : start + SLICE_ROWS].get_level_values(name).tolist()
        else:
            cells = self.frame.get_column(name)[start : start + SLICE_ROWS].to_list()
        if name in self._whole:
            return [cell if cell is None else int(cell) for cell in map(plain, cells)]
        return [plain(cell) for cell in cells]


class Series(Table):
    """A table of one column, whose items are its cells."""

    def __iter__(self) -> Iterator[Any]:
        return self.column(self.columns[-1])


class Array:
    """NumPy's or pandas', as plain values."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __len__(self) -> int:
        return len(self._array)

    def __iter__(self) -> Iterator[Any]:
        return map(plain, self._array)


def read_items(what: str, items: Any) -> Any:
    """A table as a `Table`, a series or an array as its plain values, and other items as they are.

    Args:
        what: Who reads them, for an error, such as `map 'rows'`.
    """
    if isinstance(items, str | bytes | bytearray):
        raise UsageError(
            f"{what} was given text, whose items would be its characters. Pass a list, such as text.splitlines(), "
            "or a table. To use a file, read it first."
        )
    if isinstance(items, Mapping):
        raise UsageError(
            f"{what} was given a mapping, whose items would be its keys alone. Pass its .items(), .values() or .keys()."
        )
    if not any(kind.__module__.partition(".")[0] in _LIBRARIES for kind in type(items).__mro__):
        return items
    if type(items).__module__.startswith("numpy"):
        return _read_array(items)
    return _read_native(what, items)


def _read_array(items: Any) -> Any:
    is_array = hasattr(items, "tolist") and getattr(items, "ndim", 0) > 0
    return Array(items) if is_array else items


def _read_native(what: str, items: Any) -> Any:
    import narwhals as nw

    if (pandas := nw.dependencies.get_pandas()) is not None and isinstance(items, pandas.DataFrame | pandas.Series):
        items = items.copy(deep=False)  # the loop may add to the user's, or drop rows from it
    if (arrow := nw.dependencies.get_pyarrow()) is not None:
        if isinstance(items, arrow.RecordBatch):
            items = arrow.Table.from_batches([items])
        elif isinstance(items, arrow.Array):
            items = arrow.chunked_array([items])
    try:
        read = nw.from_native(items, allow_series=True, pass_through=True)
    except nw.exceptions.DuplicateError as error:
        raise UsageError(f"{what} was given a table with two columns of one name. Rename one. {error}") from None
    if isinstance(read, nw.LazyFrame):
        raise UsageError(f"{what} was given a lazy table, which has no rows yet. Pass its .collect().")
    if isinstance(read, nw.Series):
        return Series(read.alias(read.name or "item").to_frame())
    if not isinstance(read, nw.DataFrame):
        return _read_array(items)
    if len(read) and not read.columns and not _index_columns(read):
        raise UsageError(f"{what} was given a table that has rows but no columns.")
    return Table(read)


def _index_columns(frame: nw.DataFrame[Any]) -> list[Any]:
    """A pandas index that has a name is data, as after `set_index("id")` or `groupby`."""
    if not frame.implementation.is_pandas_like():
        return []
    names = list(frame.to_native().index.names)
    return [name for name in names if name is not None and name not in frame.columns and names.count(name) == 1]


def _whole_columns(frame: nw.DataFrame[Any]) -> set[Any]:
    """One empty cell makes pandas keep whole numbers as floats, and order 7 would be `7.0` in every prompt."""
    if not frame.implementation.is_pandas_like():
        return set()
    whole = set()
    for name, column in frame.to_native().items():
        if column.dtype == "float64" and column.hasnans:
            present = column.dropna()
            if ((present % 1 == 0) & (present.abs() <= _LARGEST_EXACT)).all():
                whole.add(name)
    return whole


def key_function(what: str, key: Any, items: Any) -> Callable[[Any], Any]:
    """`key` is such a function already, or the name of a column of these items, which `read_items` gave."""
    if callable(key):
        return key  # type: ignore[no-any-return]
    if type(items) is Table:
        if key not in items.columns:
            raise unknown(f"key column of {what}:", key, items.columns)
    elif not isinstance(key, str):
        raise UsageError(f'the key of {what} must be a column\'s name, or a function such as `lambda row: row["id"]`.')

    def cell(row: Any) -> Any:
        if not hasattr(row, "keys"):
            raise UsageError(
                f"the key of {what} must be a function: an item of type {type(row).__name__} has no column {key!r}."
            )
        if key not in (columns := row.keys()):
            raise unknown(f"key column of {what}:", key, columns)
        return row[key]

    return cell
