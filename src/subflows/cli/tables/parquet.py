"""Parquet. It needs the `tables` extra, so it is imported on first use."""

from __future__ import annotations

import datetime
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from subflows.cli.tables.results import Results, text_of
from subflows.cli.tables.table import Layout, Record, Table

BATCH_ROWS = 1024
GROUP_BYTES = 2**24
"""Of a row group that is written."""

_TYPES = {
    type(None): pa.null(),
    bool: pa.bool_(),
    bytes: pa.binary(),
    datetime.date: pa.date32(),
    datetime.time: pa.time64("us"),
    datetime.timedelta: pa.duration("us"),
}
_SMALL_INT = pa.int32()
"""While a type is sought, this stands for whole numbers that a float holds exactly."""


class Parquet(Table):
    unit = "row"

    def __init__(self, path: Path, layout: Layout) -> None:
        super().__init__(path)
        try:
            with open(path, "rb") as file:
                self.schema = pq.read_schema(file)
            self.columns = self.schema.names
            self.check_names(None)
            self.count = sum(1 for _ in self.records())
        except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
            raise self.refusal(None, f"it can't be read as Parquet ({str(error).strip()}). Export it again.") from None

    def batches(self) -> Iterator[pa.RecordBatch]:
        with open(self.path, "rb") as file:
            reader = pq.ParquetFile(file, buffer_size=2**16, pre_buffer=False)  # a row group may be the whole file
            yield from reader.iter_batches(BATCH_ROWS, use_threads=False)

    def records(self) -> Iterator[Record]:
        return enumerate(itertools.chain.from_iterable(map(_rows_of, self.batches())), 1)


def _rows_of(batch: pa.RecordBatch) -> Iterator[tuple[object, ...]]:
    return zip(*(_in_microseconds(column).to_pylist() for column in batch.columns), strict=True)


def _in_microseconds(column: pa.Array) -> pa.Array:
    """Python's times go no finer, and Arrow would ask for pandas."""
    if pa.types.is_timestamp(column.type) and column.type.unit == "ns":
        return column.cast(pa.timestamp("us", column.type.tz), safe=False)
    if column.type == pa.duration("ns"):
        return column.cast(pa.duration("us"), safe=False)
    if column.type == pa.time64("ns"):
        return column.cast(pa.time64("us"), safe=False)
    return column


def read(path: Path, layout: Layout) -> Parquet:
    return Parquet(path, layout)


def write(path: Path, results: Results) -> None:
    """Parquet's own columns are passed on as they are. Any other gets the type that holds all its values."""
    table = results.table
    if isinstance(table, Parquet):
        schema, own = table.schema, table.batches()
    else:
        schema = _schema_of(table.columns, _contents(results))
        own = _batches_of(schema, _contents(results))
    added = _schema_of(results.columns, results.added())
    added = added.set(len(added) - 1, pa.field(results.cost_column, pa.float64()))
    whole = pa.schema([*schema, *added], schema.metadata)
    cells, group, size = results.added(), [], 0
    with open(path, "wb") as file, pq.ParquetWriter(file, whole) as writer:
        for batch in own:
            if not (rows := list(itertools.islice(cells, len(batch)))):
                break
            group.append(pa.record_batch([*batch[: len(rows)].columns, *_batch_of(added, rows).columns], schema=whole))
            size += group[-1].nbytes
            if size > GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group))
                group, size = [], 0
        if group:
            writer.write_table(pa.Table.from_batches(group))


def _contents(results: Results) -> Iterator[list[Any]]:
    table = results.table
    for _, cells in itertools.islice(table.records(), results.count):
        yield list(map(table.content_of, cells))


def _schema_of(names: list[str], rows: Iterable[Sequence[Any]]) -> pa.Schema:
    seen: list[set[pa.DataType]] = [set() for _ in names]
    for row in rows:
        for types, value in zip(seen, row, strict=True):
            types.add(_type_of(value))
    return pa.schema([(name, _final(_common(types))) for name, types in zip(names, seen, strict=True)])


def _type_of(value: Any) -> pa.DataType:
    if type(value) is int and abs(value) < 2**63:
        return _SMALL_INT if abs(value) <= 2**53 else pa.int64()
    if isinstance(value, float):
        return pa.float64()
    if isinstance(value, datetime.datetime):
        return pa.timestamp("us", None if value.tzinfo is None else "UTC")
    if isinstance(value, list):
        return pa.list_(_common(set(map(_type_of, value))))
    return _TYPES.get(type(value), pa.string())


def _common(types: set[pa.DataType]) -> pa.DataType:
    """Text, where no other type holds them all."""
    types = types - {pa.null()}
    if types in ({_SMALL_INT, pa.float64()}, {_SMALL_INT, pa.int64()}):
        types.remove(_SMALL_INT)
    if len(types) <= 1:
        return next(iter(types), pa.null())
    if all(map(pa.types.is_list, types)):
        return pa.list_(_common({each.value_type for each in types}))
    return pa.string()


def _final(type: pa.DataType) -> pa.DataType:
    if pa.types.is_list(type):
        return pa.list_(_final(type.value_type))
    return {_SMALL_INT: pa.int64(), pa.null(): pa.string()}.get(type, type)


def _batches_of(schema: pa.Schema, rows: Iterator[list[Any]]) -> Iterator[pa.RecordBatch]:
    while some := list(itertools.islice(rows, BATCH_ROWS)):
        yield _batch_of(schema, some)


def _batch_of(schema: pa.Schema, rows: list[list[Any]]) -> pa.RecordBatch:
    columns = zip(schema.types, zip(*rows, strict=True), strict=True)
    arrays = [pa.array([_fitted(value, type) for value in values], type) for type, values in columns]
    return pa.record_batch(arrays, schema=schema)


def _fitted(value: Any, type: pa.DataType) -> Any:
    if value is None:
        return None
    if pa.types.is_string(type):
        return text_of(value).encode(errors="backslashreplace")
    if pa.types.is_list(type):
        return [_fitted(member, type.value_type) for member in value]
    return value
