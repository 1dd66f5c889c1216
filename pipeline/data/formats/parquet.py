"""Reads Parquet files, and turns the rows of Arrow tables into records."""

import itertools
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.data.records import Record
from pipeline.errors import UserError

MAX_ROW_GROUP_BYTES = 8 * 2**30


def _without_null_fields(value: Any) -> Any:
    """Removes the nulls with which Arrow gives each nested object the fields of all the others."""
    if isinstance(value, list):
        return [_without_null_fields(item) for item in value]
    if isinstance(value, dict):
        return {key: _without_null_fields(item) for key, item in value.items() if item is not None}
    return value


def arrow_columns(table: pa.Table | pa.RecordBatch) -> dict[str, list[Any]]:
    """The columns as Python values. A float32 goes through its text, so that 3.1 does not become 3.0999999046."""
    return {
        name: (column.cast(pa.string()).cast(pa.float64()) if column.type == pa.float32() else column).to_pylist()
        for name, column in zip(table.column_names, table.columns, strict=True)
    }


def rows_of(columns: dict[str, list[Any]]) -> Iterator[dict[str, Any]]:
    return (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))


def arrow_record(number: int, row: dict[str, Any]) -> Record:
    return Record(f" row {number}", {column: _without_null_fields(value) for column, value in row.items()})


def read_parquet(file: IO[bytes], name: str) -> Iterator[Record]:
    try:
        table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        sizes = (table.metadata.row_group(group).total_byte_size for group in range(table.num_row_groups))
        if max(sizes, default=0) > MAX_ROW_GROUP_BYTES:
            raise UserError(f"{name}: a row group exceeds the limit of {MAX_ROW_GROUP_BYTES // 2**30} GiB unpacked")
        batches = table.iter_batches(batch_size=256, use_threads=False)
        rows = (row for batch in batches for row in rows_of(arrow_columns(batch)))
        yield from itertools.starmap(arrow_record, enumerate(rows, 1))
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{name}: is not a readable Parquet file: {error}") from None
