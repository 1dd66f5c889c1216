"""Documents on disk: Parquet in small row groups, so that any reader streams and any job can take a share."""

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
    """For a chat, its JSON."""
    origin: str
    """The file and the line."""
    size: int
    """In UTF-8 bytes."""
    ends: bool
    """False for a piece that the next one continues."""


Shard = tuple[int, int]
"""An index, and the number of shards."""
WHOLE: Shard = (0, 1)


def _table(documents: list[Document]) -> pa.Table:
    """From raw buffers, because `pa.array` would spend half a second on importing pandas."""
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
            count, total = count + 1, total + document.size
            if total - flushed >= GROUP_BYTES or len(held) >= 20_000:
                writer.write_table(_table(held))
                held, flushed = [], total
        if held:
            writer.write_table(_table(held))
    return count, total


def _groups(path: Path, shard: Shard, columns: list[str] | None = None) -> Iterator[pa.Table]:
    with pq.ParquetFile(path) as file:
        index, count = shard
        for group in range(file.num_row_groups * index // count, file.num_row_groups * (index + 1) // count):
            yield file.read_row_group(group, columns, use_threads=False)


def read_batches(path: Path, shard: Shard = WHOLE) -> Iterator[list[Document]]:
    for table in _groups(path, shard):
        yield list(map(Document, *(column.to_pylist() for column in table.columns)))


def read_documents(path: Path, shard: Shard = WHOLE) -> Iterator[Document]:
    for batch in read_batches(path, shard):
        yield from batch


def total_bytes(path: Path) -> int:
    return sum(sum(table.column(0).to_pylist()) for table in _groups(path, WHOLE, ["size"]))
