"""Stores documents as Parquet in small row groups, so that readers can stream them and jobs can take a shard each."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

GROUP_BYTES = 2**20
SCHEMA = pa.schema([("text", pa.large_string()), ("origin", pa.string()), ("size", pa.int64()), ("ends", pa.bool_())])


class Document(NamedTuple):
    text: str
    """The text, or the JSON of a chat, a pair or a benchmark item."""
    origin: str
    """The file and the line."""
    size: int
    """In UTF-8 bytes."""
    ends: bool
    """False for a piece of a long document that the next piece continues."""


Shard = tuple[int, int]
"""An index, and the number of shards."""
WHOLE: Shard = (0, 1)


def _table(documents: list[Document]) -> pa.Table:
    """Builds the table from raw buffers, because `pa.array` would spend half a second on importing pandas."""
    count = len(documents)

    def strings(values: Iterable[str], kind: pa.DataType, offset: str) -> pa.Array:
        encoded = [value.encode() for value in values]
        offsets = np.cumsum([0, *map(len, encoded)]).astype(offset)
        return pa.Array.from_buffers(kind, count, [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))])

    texts, origins, sizes, ends = zip(*documents, strict=True)
    columns = [
        strings(texts, pa.large_string(), "i8"),
        strings(origins, pa.string(), "i4"),
        pa.Array.from_buffers(pa.int64(), count, [None, pa.py_buffer(np.array(sizes, dtype=np.int64))]),
        pa.Array.from_buffers(pa.bool_(), count, [None, pa.py_buffer(np.packbits(ends, bitorder="little"))]),
    ]
    return pa.Table.from_arrays(columns, schema=SCHEMA)


def write_documents(path: Path, documents: Iterable[Document]) -> tuple[int, int]:
    """Returns the number of documents and of their bytes."""
    held: list[Document] = []
    count = total = flushed = 0
    with pq.ParquetWriter(path, SCHEMA, compression="zstd", use_dictionary=False, write_statistics=False) as writer:
        for document in documents:
            held.append(document)
            count += 1
            total += document.size
            if total - flushed >= GROUP_BYTES or len(held) >= 20_000:
                writer.write_table(_table(held))
                held = []
                flushed = total
        if held:
            writer.write_table(_table(held))
    return count, total


def _row_groups(file: pq.ParquetFile, shard: Shard) -> range:
    index, count = shard
    return range(file.num_row_groups * index // count, file.num_row_groups * (index + 1) // count)


def _read_row_group(file: pq.ParquetFile, group: int) -> list[Document]:
    table = file.read_row_group(group, use_threads=False)
    return list(map(Document, *(column.to_pylist() for column in table.columns)))


def read_batches(path: Path, shard: Shard = WHOLE) -> Iterator[list[Document]]:
    with pq.ParquetFile(path) as file:
        for group in _row_groups(file, shard):
            yield _read_row_group(file, group)


def neighbours(path: Path, shard: Shard) -> tuple[Document | None, Document | None]:
    """The documents just before and just after a shard."""
    with pq.ParquetFile(path) as file:
        groups = _row_groups(file, shard)
        before = _read_row_group(file, groups.start - 1)[-1] if groups.start else None
        after = _read_row_group(file, groups.stop)[0] if groups.stop < file.num_row_groups else None
    return before, after


def read_documents(path: Path, shard: Shard = WHOLE) -> Iterator[Document]:
    for batch in read_batches(path, shard):
        yield from batch


def total_bytes(path: Path) -> int:
    with pq.ParquetFile(path) as file:
        return sum(sum(batch.column(0).to_pylist()) for batch in file.iter_batches(columns=["size"], use_threads=False))
