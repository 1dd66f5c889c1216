"""Reads the sheets of an Excel workbook as tables, or as plain text where no column is known."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from openpyxl.utils.cell import get_column_letter

from pipeline.data.formats.converters import opened_zip
from pipeline.data.formats.plain_text import read_text
from pipeline.data.formats.tables import (
    HEADER_WITHIN,
    ExpectedColumns,
    TableRow,
    find_header,
    first_full_row,
    read_table,
)
from pipeline.data.formats.xlsx import Sheet, Workbook
from pipeline.data.records import DroppedError, FileTally, Record, RecordStream, SkippedError
from pipeline.errors import MalformedError, UserError


@dataclass(frozen=True)
class _OpenSheet:
    name: str
    display_name: str
    head: list[TableRow]
    rest: Iterator[TableRow]
    header: TableRow | None
    """The row of `head` that has known column names, if there is one."""

    def rows(self) -> Iterator[TableRow]:
        return itertools.chain(self.head, self.rest)


def _as_text(rows: Iterator[TableRow]) -> Iterator[Record]:
    """Yields one document with a line for each row, and then an error record for each row that was left out."""
    left_out: list[Record] = []

    def lines() -> Iterator[str]:
        last = 0
        for row in rows:
            if row.problem or row.bad_cells:
                left_out.append(Record(f":{row.line}", row.problem or DroppedError(min(row.bad_cells.values()))))
            else:
                gap = "\n" if row.line > last + 1 else ""
                yield gap + "\t".join(row.cells).rstrip() + "\n"
            last = row.line

    yield from read_text(lines(), None)
    yield from left_out


class WorkbookReader:
    def __init__(self, expected: ExpectedColumns, skipped: FileTally, *, as_text: bool) -> None:
        """With `as_text`, a sheet without known columns is read as one document. What is left out goes to `skipped`."""
        self._expected = expected
        self._skipped = skipped
        self._as_text = as_text

    def _columns_to_leave_out(self, book: Workbook, sheet: Sheet, name: str, display_name: str) -> set[int]:
        """The hidden columns, except those that the source asks for by name."""
        hidden = book.hidden_columns(sheet)
        if not hidden:
            return hidden
        head = list(itertools.islice(book.rows(sheet, set()), HEADER_WITHIN))
        header = find_header(head, self._expected)
        titles = dict(enumerate(header.cells if header else ()))
        hidden -= {column for column, title in titles.items() if title.strip().lower() in self._expected.requested}
        filled = sorted({column for row in head for column, text in enumerate(row.cells) if text} & hidden)
        names = [titles.get(column) or get_column_letter(column + 1) for column in filled]
        if header and not self._expected.is_header([title for column, title in titles.items() if column not in hidden]):
            remedy = "Unhide it, or name it under 'columns'."
            raise UserError(f"{display_name}: needs a column that is hidden ({', '.join(names)}). {remedy}")
        for column_name in names:
            self._skipped.add("hidden column", f"{name}: {column_name}")
        return hidden

    def _open(self, book: Workbook, sheet: Sheet, name: str, display_name: str) -> _OpenSheet:
        def rows() -> Iterator[TableRow]:
            try:
                yield from book.rows(sheet, self._columns_to_leave_out(book, sheet, name, display_name))
            except UserError:
                raise
            except Exception as error:  # The libraries raise many types for a damaged file.
                raise UserError(f"{display_name}: is damaged: {error}") from None

        rest = rows()
        head = list(itertools.islice(rest, HEADER_WITHIN))
        return _OpenSheet(name, display_name, head, rest, find_header(head, self._expected))

    def _read_sheets(self, book: Workbook, name: str, display_name: str) -> Iterator[RecordStream]:
        sheets = []
        for entry in book.sheets:
            suffix = f" [{entry.title}]" if len(book.sheets) > 1 else ""
            if entry.hidden:
                self._skipped.add("hidden sheet", name + suffix)
            else:
                sheets.append(self._open(book, entry, name + suffix, display_name + suffix))
        has_table = any(sheet.header for sheet in sheets)
        # Beside a table of documents, other sheets hold notes about it.
        columns = {cell.lower() for sheet in sheets if sheet.header for cell in sheet.header.filled}
        as_text = self._as_text and columns.isdisjoint(self._expected.text)
        for sheet in sheets:
            if not sheet.head:
                continue
            if sheet.header or not (has_table or self._as_text):
                records = read_table(sheet.rows(), sheet.header or first_full_row(sheet.head), sheet.display_name)
                yield RecordStream(sheet.name, sheet.display_name, records, "xlsx")
            elif as_text:
                yield RecordStream(sheet.name, sheet.display_name, _as_text(sheet.rows()), "xlsx", is_plain_text=True)
            else:
                self._skipped.add("sheet without known columns", sheet.name)

    def read(self, stream: IO[bytes], name: str, display_name: str) -> Iterator[RecordStream]:
        """Yields the records of each visible sheet. `stream` must be seekable."""
        try:
            book = Workbook(opened_zip(stream))
        except SkippedError as reason:
            self._skipped.add(str(reason), name)
        except Exception as error:  # The libraries raise many types for a damaged file.
            damage = Record("", MalformedError(f"cannot be read as XLSX: {error}"))
            yield RecordStream(name, display_name, iter([damage]), "xlsx")
        else:
            yield from self._read_sheets(book, name, display_name)
