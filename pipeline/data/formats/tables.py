"""Turns the rows of a CSV file or a sheet into records: finds the header, and drops totals and footers."""

import itertools
import logging
import re
import statistics
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from pipeline.data.records import DroppedError, Record
from pipeline.errors import MalformedError, UserError

log = logging.getLogger(__name__)

HEADER_WITHIN = 30
"""The header must be among this many first rows."""
ERROR_CELL = "with an error cell"
_TOTAL_LABEL = re.compile(
    r"((?P<partial>sub-? ?totals?|zwischensumme|sous-total|小[計计])|(grand )?(totals?|sum)|total g[eé]n[eé]ral"
    r"|total[ei]|totaal|suma|summe|gesamt(summe|ergebnis)?|итого|всего|[合総總总][計计])( \(.*\))? ?[:：]?",
    re.IGNORECASE,
)
# A number with any currency or short unit, or a formula that was never calculated.
_AMOUNT = re.compile(r"([A-Z]{1,3})?\W*\d[\d\W]*[^\W\d]{0,3}|=.*")
_FOOTER_LABEL = re.compile(
    r"[*©]|.{1,30}:$|(source|notes?|page|last updated|updated|generated|exported|printed|created|prepared)\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class ExpectedColumns:
    """What the caller knows about a table's columns, by which its header is recognised. Names are in lower case."""

    is_header: Callable[[list[str]], bool]
    """Whether records with these columns could be read."""
    standard: Collection[str]
    """The names that need no `columns:` setting, such as `question`."""
    text: Collection[str]
    """The standard names of a column that holds documents."""
    requested: Collection[str]
    """The names in the source's `columns:` setting."""


class TableRow(NamedTuple):
    line: int
    """The line or row on which it starts, counted from 1."""
    cells: list[str]
    problem: MalformedError | DroppedError | None = None
    bad_cells: Mapping[int, str] = {}
    """For each column whose cell has no usable value, the reason."""

    @property
    def filled(self) -> list[str]:
        """The cells that are not blank, without the spaces around them."""
        return list(filter(None, map(str.strip, self.cells)))

    @property
    def label(self) -> str:
        """The first cell that is not blank."""
        for cell in self.cells:
            if text := cell.strip():
                return text
        return ""

    @property
    def width(self) -> int:
        return len(self.filled)


def _has_several_known_names(names: list[str], expected: ExpectedColumns) -> bool:
    return sum(name.lower() in expected.standard or expected.is_header([name]) for name in names) > 1


def find_header(head: list[TableRow], expected: ExpectedColumns) -> TableRow | None:
    """The first row with known column names. A row of several cells beats a title that is such a name too."""
    found = []
    for above, row in itertools.pairwise([TableRow(0, []), *head]):
        # Inside a table with an unknown header, one cell such as `story` is data and not a column name.
        continues_a_table = above.line == row.line - 1 and above.width >= row.width > 1
        names = [cell.strip() for cell in row.cells]
        if expected.is_header(names) and (not continues_a_table or _has_several_known_names(names, expected)):
            found.append(row)
    return max(found, key=lambda row: row.width > 1, default=None)


def first_full_row(head: list[TableRow]) -> TableRow:
    """The likely header of a table without known column names, so that the error can list its columns."""
    usual = statistics.median_high([row.width for row in head if row.width] or [0])
    return next(row for row in head if row.width >= usual)


def _column_names(header: TableRow, name: str) -> list[str]:
    named = header.filled
    if len(set(named)) < len(named):
        raise UserError(f"{name}:{header.line}: two columns have the same name: {', '.join(named)}. Rename one.")
    return [cell.strip() for cell in header.cells]


def _is_total(row: TableRow) -> bool:
    """Whether a row has a label such as "Total", and otherwise only amounts."""
    return bool(_TOTAL_LABEL.fullmatch(row.label)) and row.width > 1 and all(map(_AMOUNT.fullmatch, row.filled[1:]))


def _is_footer(row: TableRow) -> bool:
    """Whether a row below a total is a remark, such as "Source: our survey"."""
    return row.width == 1 or (row.width > 1 and bool(_FOOTER_LABEL.match(row.label)))


def _ends_a_block(total: TableRow, below: deque[TableRow]) -> bool:
    """Whether a row sums those above it, given the next two rows. Amid other data, "total" may be a record's text."""
    label = _TOTAL_LABEL.fullmatch(total.label)
    if len(below) < 2 or (label and label["partial"]):
        return True
    return below[0].line > total.line + 1 or _is_total(below[0]) or _is_footer(below[0])


def _body(rows: Iterable[TableRow], header: TableRow) -> Iterator[TableRow]:
    """The rows below the header that are not blank. Totals, and the footer lines below them, are marked as dropped."""
    remaining = (row for row in rows if row.line > header.line and (row.problem or row.label))
    yield from itertools.islice(remaining, 1)  # The first row has nothing above it to sum.
    ahead: deque[TableRow] = deque()
    is_below_total = False
    while row := (ahead.popleft() if ahead else next(remaining, None)):
        if _is_total(row):
            ahead += itertools.islice(remaining, 2 - len(ahead))
            is_below_total = _ends_a_block(row, ahead)
            reason = "row of totals"
        else:
            is_below_total = is_below_total and _is_footer(row)
            reason = "footer"
        yield row._replace(problem=DroppedError(reason)) if is_below_total else row


def _repeats_header(row: TableRow, names: list[str]) -> bool:
    """`names` are the header's, case-folded. Nearly every row is told apart by its first cell."""
    if len(names) < 2 or row.label.casefold() != names[0]:
        return False
    return [cell.casefold() for cell in row.filled] == names


def read_table(rows: Iterable[TableRow], header: TableRow, name: str, delimiter: str | None = None) -> Iterator[Record]:
    """Yields a record for each row below the header. With a `delimiter`, a row with extra cells is malformed."""
    if header.line > 1:
        log.info("%s: the header is on line %d, so the lines above it are not read as data", name, header.line)
    names = _column_names(header, name)
    keys = [column or f"column {number}" for number, column in enumerate(names, 1)]
    repeated = [column.casefold() for column in names if column]
    for row in _body(rows, header):
        location = f":{row.line}"
        problem = row.problem
        if not problem and _repeats_header(row, repeated):
            problem = DroppedError("repeated header")
        elif not problem and delimiter and any(map(str.strip, row.cells[len(names) :])):
            counts = f"has {len(row.cells)} cells, but the header has {len(names)}"
            problem = MalformedError(f"{counts}. Put quotes around a cell with '{delimiter}' in it")
        row_keys = keys + [f"column {number + 1}" for number in range(len(keys), len(row.cells))]
        cells = dict(itertools.zip_longest(row_keys, row.cells, fillvalue=""))
        if problem:
            yield Record(location, problem, cells=cells)
        else:
            keys = row_keys
            yield Record(location, cells, bad_cells={keys[at]: reason for at, reason in row.bad_cells.items()} or None)
