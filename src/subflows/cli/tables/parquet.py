"""Parquet. It needs the `tables` extra, so it is imported on first use."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from subflows.cli.tables.table import Layout, Record, Table

BATCH_ROWS = 1024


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
