"""Tables: rows under a header, from CSV, TSV or a sheet; and Parquet."""

import csv
import itertools
import logging
import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.data.records import MAX_RECORD_CHARS, Record
from pipeline.data.schemas.chats import DroppedError
from pipeline.data.schemas.columns import KNOWN_COLUMNS
from pipeline.errors import MalformedError, UserError

log = logging.getLogger(__name__)

HEADER_WITHIN = 30
SAMPLE_LINES = 1000
ERROR_CELL = "with an error cell"
# What a spreadsheet saves to CSV for a formula that failed.
_ERRORS: tuple[str, ...] = ("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!")
_ERRORS += ("#NV", "#WERT!", "#BEZUG!", "#ZAHL!", "#VALEUR!", "#NOM?", "#¡VALOR!", "#¡REF!", "#¡DIV/0!", "#N/D")
# Exports write ="01067" so that a spreadsheet shows the text, with its zero.
_TEXT_FORMULA = re.compile(r'="([^"]*)"')
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)
MAX_ROW_GROUP_BYTES = 8 * 2**30

csv.field_size_limit(MAX_RECORD_CHARS)


class TableRow(NamedTuple):
    line: int
    """Where it starts, from 1."""
    cells: list[str]
    problem: MalformedError | DroppedError | None = None
    faults: Mapping[int, str] = {}
    """By column, why a cell has no value to train on."""

    @property
    def width(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def _has_several_known_names(names: list[str], is_header: Callable[[list[str]], bool]) -> bool:
    """No data row is likely to, whatever stands above it."""
    return sum(name.lower() in KNOWN_COLUMNS or is_header([name]) for name in names) > 1


def find_header(head: list[TableRow], is_header: Callable[[list[str]], bool]) -> TableRow | None:
    """The first row with known columns. A title above it may be a column's name too, but has only one cell."""
    found = []
    for above, row in itertools.pairwise([TableRow(0, []), *head]):
        # In a table with an unknown header, a cell such as `story` is data and no column's name.
        continues_a_table = above.line == row.line - 1 and above.width >= row.width > 1
        names = [cell.strip() for cell in row.cells]
        if is_header(names) and (not continues_a_table or _has_several_known_names(names, is_header)):
            found.append(row)
    return max(found, key=lambda row: row.width > 1, default=None)


def first_full_row(head: list[TableRow]) -> TableRow:
    """The likely header where no column is known, so that the error can list its columns."""
    usual = statistics.median_high([row.width for row in head if row.width] or [0])
    return next(row for row in head if row.width >= usual)


def _column_names(header: TableRow, name: str) -> list[str]:
    names = [cell.strip() for cell in header.cells]
    named = list(filter(None, names))
    if len(set(named)) < len(named):
        raise UserError(f"{name}:{header.line}: a column's name stands twice among: {', '.join(named)}. Rename one.")
    return names


def _is_total(cells: list[str]) -> bool:
    """The word "Total", and beside it only numbers."""
    label, *others = (cell.strip() for cell in cells if cell.strip())
    are_numbers = all(re.fullmatch(r"\W*\d[\d\W]*", cell) for cell in others)
    return bool(_TOTAL.fullmatch(label) and others and are_numbers)


def _body(rows: Iterable[TableRow], header: TableRow) -> Iterator[TableRow]:
    """The rows below the header that aren't blank. A last one that sums the others is marked as dropped."""
    last = None
    for row in rows:
        if row.line > header.line and (row.problem or any(map(str.strip, row.cells))):
            if last:
                yield last
            last = row
    if last:
        yield last._replace(problem=DroppedError("row of totals")) if last.width and _is_total(last.cells) else last


def read_table(rows: Iterable[TableRow], header: TableRow, name: str, delimiter: str | None = None) -> Iterator[Record]:
    """A record for each row below the header. Where there is a `delimiter`, a cell beyond the header is a fault."""
    if header.line > 1:
        log.info("%s: the header is on line %d, and what stands above it is no data", name, header.line)
    names = _column_names(header, name)
    keys = [column or f"column {number}" for number, column in enumerate(names, 1)]
    repeated = [column.casefold() for column in names if column]
    for row in _body(rows, header):
        place = f":{row.line}"
        filled = [cell for cell in row.cells if cell.strip()]
        if row.problem:
            yield Record(place, row.problem)
        elif len(filled) == len(repeated) > 1 and [cell.strip().casefold() for cell in filled] == repeated:
            yield Record(place, DroppedError("repeated header"))
        elif delimiter and any(map(str.strip, row.cells[len(names) :])):
            problem = f"has {len(row.cells)} cells, but the header has {len(names)}"
            yield Record(place, MalformedError(f"{problem}. Put quotes around a cell with '{delimiter}' in it"))
        else:
            keys += [f"column {number + 1}" for number in range(len(keys), len(row.cells))]
            faults = {keys[column]: fault for column, fault in row.faults.items()}
            yield Record(place, dict(itertools.zip_longest(keys, row.cells, fillvalue="")), faults=faults or None)


def _csv_rows(lines: Iterable[str], name: str, **dialect: Any) -> Iterator[TableRow]:
    reader = csv.reader(lines, **dialect)
    while True:
        line = reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "end of data" in str(error) or "field limit" in str(error):
                raise UserError(f"{name}:{line}: a quotation mark is never closed, or the cell is too large") from None
            yield TableRow(line, [], MalformedError(f"bad quoting: {error}"))
        else:
            cells = [found[1] if (found := _TEXT_FORMULA.fullmatch(cell)) else cell for cell in cells]
            yield TableRow(line, cells, None, {at: ERROR_CELL for at, cell in enumerate(cells) if cell in _ERRORS})


def _quotes_its_cells(lines: list[str]) -> bool:
    """Tab-separated files often have no quoting, and then a cell may well start with a quotation mark."""
    try:
        list(csv.reader(lines, delimiter="\t", strict=True))
    except csv.Error as error:
        return "end of data" in str(error) and len(lines) == SAMPLE_LINES
    return True


def _pads_its_cells(sample: list[str], header: TableRow, name: str, dialect: dict[str, Any]) -> bool:
    """Whether a space follows each delimiter, as in a file that was typed. Otherwise it belongs to the cell."""
    unpadded, *below = (row.cells[1:] for row in _csv_rows(sample, name, **dialect) if row.line >= header.line)
    has_padded_row = any(cell.startswith(" ") for cells in below for cell in cells)
    return has_padded_row and any(unpadded) and all(cell.startswith(" ") for cell in unpadded if cell)


def read_delimited(
    lines: Iterator[str], name: str, *, delimiters: str, is_header: Callable[[list[str]], bool]
) -> Iterator[Record]:
    """The delimiter is one under which the file has a header with known columns, and the most rows fit that."""
    sample = list(itertools.islice(lines, SAMPLE_LINES))
    if not any(map(str.strip, sample)):
        return
    if declared := re.fullmatch(r'"?sep=(.)"?\s*', sample[0], re.IGNORECASE):
        delimiters = declared[1]
        sample[0] = "\n"
    candidates = []
    for delimiter in delimiters:
        is_quoted = delimiter != "\t" or _quotes_its_cells(sample)
        dialect = {"delimiter": delimiter, "quoting": csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE}
        head = list(itertools.islice(_csv_rows(sample, name, skipinitialspace=True, **dialect), HEADER_WITHIN))
        known = find_header(head, is_header)
        header = known or first_full_row(head)
        fitting = sum(len(row.cells) == len(header.cells) > 1 for row in head)
        has_tab = any("\t" in cell for cell in header.cells)  # Beside a known name, it passes for padding.
        rank = (bool(known), bool(known) and header.width > 1, not has_tab, fitting)
        candidates.append((rank, header, dialect))
    _, header, dialect = max(candidates, key=lambda candidate: candidate[0])
    is_padded = _pads_its_cells(sample, header, name, dialect)
    rows = _csv_rows(itertools.chain(sample, lines), name, strict=True, skipinitialspace=is_padded, **dialect)
    yield from read_table(rows, header, name, str(dialect["delimiter"]))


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
