"""Reads CSV and TSV files: finds the delimiter, the quoting and the header, and then parses the file in one pass."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from pipeline.data.formats.tables import (
    ERROR_CELL,
    HEADER_WITHIN,
    ExpectedColumns,
    TableRow,
    find_header,
    first_full_row,
    read_table,
)
from pipeline.data.records import MAX_RECORD_CHARS, Record
from pipeline.errors import MalformedError, UserError

SAMPLE_LINES = 1000
# What a spreadsheet saves to CSV for a formula that failed.
_ERRORS: tuple[str, ...] = ("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!")
_ERRORS += ("#NV", "#WERT!", "#BEZUG!", "#ZAHL!", "#VALEUR!", "#NOM?", "#¡VALOR!", "#¡REF!", "#¡DIV/0!", "#N/D")
# Exports write ="01067" so that a spreadsheet shows the text, with its zero.
_TEXT_FORMULA = re.compile(r'="([^"]*)"')

csv.field_size_limit(MAX_RECORD_CHARS)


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
    """Whether a tab-separated file uses quoting. Many don't, and then a cell may start with a quotation mark."""
    try:
        list(csv.reader(lines, delimiter="\t", strict=True))
    except csv.Error as error:
        return "end of data" in str(error) and len(lines) == SAMPLE_LINES
    return True


def _pads_its_cells(sample: list[str], header: TableRow, name: str, dialect: dict[str, Any]) -> bool:
    """Whether a space follows each delimiter, as in a file that was typed by hand. Otherwise it is part of the cell."""
    unpadded, *below = (row.cells[1:] for row in _csv_rows(sample, name, **dialect) if row.line >= header.line)
    has_padded_row = any(cell.startswith(" ") for cells in below for cell in cells)
    return has_padded_row and any(unpadded) and all(cell.startswith(" ") for cell in unpadded if cell)


def read_delimited(lines: Iterator[str], name: str, *, delimiters: str, expected: ExpectedColumns) -> Iterator[Record]:
    """Of `delimiters`, it takes the one that gives a header with known columns, and the most rows of that width."""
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
        known = find_header(head, expected)
        header = known or first_full_row(head)
        fitting = sum(len(row.cells) == len(header.cells) > 1 for row in head)
        has_tab = any("\t" in cell for cell in header.cells)  # A sign that the tab is the real delimiter.
        rank = (bool(known), bool(known) and header.width > 1, not has_tab, fitting)
        candidates.append((rank, header, dialect))
    _, header, dialect = max(candidates, key=lambda candidate: candidate[0])
    is_padded = _pads_its_cells(sample, header, name, dialect)
    rows = _csv_rows(itertools.chain(sample, lines), name, strict=True, skipinitialspace=is_padded, **dialect)
    yield from read_table(rows, header, name, str(dialect["delimiter"]))
