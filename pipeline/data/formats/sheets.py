"""The sheets of an Excel workbook: as tables, or as text where no column is known."""

import itertools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from openpyxl.utils.cell import get_column_letter

from pipeline.data.formats.converters import opened_zip
from pipeline.data.formats.plain_text import read_text
from pipeline.data.formats.tables import HEADER_WITHIN, TableRow, find_header, first_full_row, read_table
from pipeline.data.formats.xlsx import Sheet, Workbook
from pipeline.data.read_stats import ReadStats
from pipeline.data.records import Origin, Record, SkippedError
from pipeline.data.schemas.chats import DroppedError
from pipeline.data.schemas.columns import STANDARD_COLUMNS
from pipeline.data.schemas.fields import normalize_key
from pipeline.data.sources.files import File, with_random_access
from pipeline.errors import MalformedError, UserError


@dataclass(frozen=True)
class _OpenSheet:
    name: str
    shown: str
    head: list[TableRow]
    rest: Iterator[TableRow]
    header: TableRow | None
    """The row in `head` that has known columns."""

    def rows(self) -> Iterator[TableRow]:
        return itertools.chain(self.head, self.rest)


def _as_text(rows: Iterator[TableRow]) -> Iterator[Record]:
    """One document with a line for each row, and then a record for each row that was left out."""
    left_out: list[Record] = []

    def lines() -> Iterator[str]:
        last = 0
        for row in rows:
            if row.problem or row.faults:
                left_out.append(Record(f":{row.line}", row.problem or DroppedError(min(row.faults.values()))))
            else:
                gap = "\n" if row.line > last + 1 else ""
                yield gap + "\t".join(row.cells).rstrip() + "\n"
            last = row.line

    yield from read_text(lines(), None)
    yield from left_out


class WorkbookReader:
    def __init__(
        self, is_header: Callable[[list[str]], bool], named: Collection[str], stats: ReadStats, *, as_text: bool
    ) -> None:
        """`named` are the columns that the source names. They are read even if they are hidden."""
        self._is_header = is_header
        self._named = set(map(normalize_key, named))
        self._stats = stats
        self._as_text = as_text

    def _columns_to_leave_out(self, book: Workbook, sheet: Sheet, name: str, shown: str) -> set[int]:
        hidden = book.hidden_columns(sheet)
        if not hidden:
            return hidden
        head = list(itertools.islice(book.rows(sheet, set()), HEADER_WITHIN))
        header = find_header(head, self._is_header)
        titles = dict(enumerate(header.cells if header else ()))
        hidden -= {column for column, title in titles.items() if normalize_key(title) in self._named}
        filled = sorted({column for row in head for column, text in enumerate(row.cells) if text} & hidden)
        names = [titles.get(column) or get_column_letter(column + 1) for column in filled]
        if header and not self._is_header([title for column, title in titles.items() if column not in hidden]):
            raise UserError(
                f"{shown}: needs a column that is hidden ({', '.join(names)}). Unhide it, or name it under 'columns'."
            )
        for column_name in names:
            self._stats.skipped.add("hidden column", f"{name}: {column_name}")
        return hidden

    def _open(self, book: Workbook, sheet: Sheet, name: str, shown: str) -> _OpenSheet:
        def rows() -> Iterator[TableRow]:
            try:
                yield from book.rows(sheet, self._columns_to_leave_out(book, sheet, name, shown))
            except UserError:
                raise
            except Exception as error:  # The libraries raise many types for a damaged file.
                raise UserError(f"{shown}: is damaged: {error}") from None

        rest = rows()
        head = list(itertools.islice(rest, HEADER_WITHIN))
        return _OpenSheet(name, shown, head, rest, find_header(head, self._is_header))

    def _origins(self, book: Workbook, file: File) -> Iterator[Origin]:
        sheets = []
        for sheet in book.sheets:
            place = f" [{sheet.title}]" if len(book.sheets) > 1 else ""
            if sheet.hidden:
                self._stats.skipped.add("hidden sheet", file.name + place)
            else:
                sheets.append(self._open(book, sheet, file.name + place, file.shown + place))
        has_table = any(one.header for one in sheets)
        # Beside a table of documents, other sheets hold notes about it.
        columns = {normalize_key(cell) for one in sheets if one.header for cell in one.header.cells}
        as_text = self._as_text and columns.isdisjoint(STANDARD_COLUMNS["text"])
        for one in sheets:
            if not one.head:
                continue
            if one.header or not (has_table or self._as_text):
                records = read_table(one.rows(), one.header or first_full_row(one.head), one.shown)
                yield Origin(one.name, one.shown, records, "xlsx")
            elif as_text:
                yield Origin(one.name, one.shown, _as_text(one.rows()), "xlsx", plain=True)
            else:
                self._stats.skipped.add("sheet without known columns", one.name)

    def read(self, file: File) -> Iterator[Origin]:
        with with_random_access(file) as stream:
            try:
                book = Workbook(opened_zip(stream))
            except SkippedError as reason:
                self._stats.skipped.add(str(reason), file.name)
            except Exception as error:
                damage = Record("", MalformedError(f"cannot be read as XLSX: {error}"))
                yield Origin(file.name, file.shown, iter([damage]), "xlsx")
            else:
                yield from self._origins(book, file)
