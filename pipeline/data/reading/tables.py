"""CSV, TSV and Parquet."""

import csv
import itertools
import logging
import re
from collections.abc import Callable, Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.data.reading.records import MAX_RECORD_CHARS, Record
from pipeline.errors import MalformedError, UserError

log = logging.getLogger(__name__)

HEADER_WITHIN = 30
MAX_ROW_GROUP_BYTES = 8 * 2**30

csv.field_size_limit(MAX_RECORD_CHARS)


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    except csv.Error:
        return []


def _find_header(head: list[str], delimiters: str, is_header: Callable[[list[str]], bool]) -> tuple[int, str]:
    """The header's index and the delimiter. A title above the header has fewer cells than the header."""
    declared = re.fullmatch(r'"?sep=(.)"?\s*', head[0])

    def continues_a_table(index: int, delimiter: str) -> bool:
        """Then a cell such as `story` is data under an unknown header, and no column's name."""
        above, own = (sum(map(bool, _cells(head[at], delimiter))) for at in (index - 1, index))
        return index > 0 and above >= own > 1

    found = [
        (index, delimiter, sum(map(bool, cells)))
        for index, line in enumerate(head)
        for delimiter in (declared[1] if declared else delimiters)
        if is_header(cells := _cells(line, delimiter)) and not continues_a_table(index, delimiter)
    ]
    if found:
        index, delimiter, _ = next((entry for entry in found if entry[2] > 1), found[0])
        return index, delimiter
    # No column is known. The caller will list the first line's.
    index = next((index for index, line in enumerate(head) if line.strip() and not (declared and index == 0)), 0)
    return index, max(delimiters, key=lambda delimiter: len(_cells(head[index], delimiter)))


def _quotes_its_cells(lines: list[str], delimiter: str) -> bool:
    """Tab-separated files often have no quoting, and then a cell may well start with a quotation mark."""
    try:
        list(csv.reader(lines, delimiter=delimiter, strict=True))
    except csv.Error as error:
        return delimiter != "\t" or ("end of data" in str(error) and len(lines) > 500)
    return True


def read_delimited(
    lines: Iterator[str], name: str, *, delimiters: str, is_header: Callable[[list[str]], bool]
) -> Iterator[Record]:
    head = list(itertools.islice(lines, 1000))
    if not any(line.strip() for line in head):
        return
    index, delimiter = _find_header(head[:HEADER_WITHIN], delimiters, is_header)
    if index:
        log.info("%s: the header is on line %d, and what stands above it is no data", name, index + 1)
    header = _cells(head[index], delimiter)
    named = [column for column in header if column]
    if len(set(named)) < len(named):
        raise UserError(f"{name}:{index + 1}: a column's name stands twice among: {', '.join(named)}. Rename one.")
    rows = csv.reader(
        itertools.chain(head[index + 1 :], lines),
        delimiter=delimiter,
        strict=True,
        skipinitialspace=f"{delimiter} " in head[index],
        quoting=csv.QUOTE_MINIMAL if _quotes_its_cells(head[index + 1 :], delimiter) else csv.QUOTE_NONE,
    )
    keys = [column or f"column {number}" for number, column in enumerate(header, 1)]
    while True:
        place = f":{index + rows.line_num + 2}"
        try:
            row = next(rows)
        except StopIteration:
            return
        except csv.Error as error:
            if "end of data" in str(error) or "field limit" in str(error):
                raise UserError(f"{name}{place}: a quotation mark is never closed, or the cell is too large") from None
            yield Record(place, MalformedError(f"bad quoting: {error}"))
            continue
        if not any(cell.strip() for cell in row) or (len(named) > 1 and [cell.strip() for cell in row] == header):
            continue
        if any(cell.strip() for cell in row[len(header) :]):
            problem = (
                f"has {len(row)} cells, but the header has {len(header)}. Put quotes around a cell with "
                f"'{delimiter}' in it"
            )
            yield Record(place, MalformedError(problem))
        else:
            yield Record(place, dict(itertools.zip_longest(keys, row[: len(keys)], fillvalue="")))


def without_null_fields(value: Any) -> Any:
    """Arrow gives each nested object the fields of all the others, as nulls."""
    if isinstance(value, list):
        return [without_null_fields(item) for item in value]
    if isinstance(value, dict):
        return {key: without_null_fields(item) for key, item in value.items() if item is not None}
    return value


def arrow_record(number: int, row: dict[str, Any]) -> Record:
    return Record(f" row {number}", {column: without_null_fields(value) for column, value in row.items()})


def read_parquet(file: IO[bytes], name: str) -> Iterator[Record]:
    try:
        table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        if any(
            table.metadata.row_group(group).total_byte_size > MAX_ROW_GROUP_BYTES
            for group in range(table.num_row_groups)
        ):
            raise UserError(f"{name}: a row group exceeds the limit of {MAX_ROW_GROUP_BYTES // 2**30} GiB unpacked")
        rows = (row for batch in table.iter_batches(batch_size=256, use_threads=False) for row in batch.to_pylist())
        yield from itertools.starmap(arrow_record, enumerate(rows, 1))
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(f"{name}: is not a readable Parquet file: {error}") from None
