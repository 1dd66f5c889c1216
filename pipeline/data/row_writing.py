"""Writes rows as CSV, XLSX or JSON Lines, one at a time. A spreadsheet runs none of their text as a formula."""

import csv
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.data.schemas.fields import as_written
from pipeline.errors import UserError
from pipeline.store.spreadsheets import csv_text

Rows = Iterable[Mapping[str, Any]]
XLSX_ROWS = 2**20 - 1
XLSX_CELL_CHARS = 2**15 - 1
XLSX_DIGITS = 15
# What XML cannot hold is written as _x0007_, and so must text that already looks like that.
_NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff\ud800-\udfff]|_(?=x[0-9A-Fa-f]{4}_)")


def _spelled(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else as_written(value)


def _write_csv(path: Path, columns: Sequence[str], rows: Rows) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        table = csv.writer(file)
        table.writerow(map(csv_text, columns))
        table.writerows([csv_text(_spelled(row.get(column))) for column in columns] for row in rows)


def _write_jsonl(path: Path, columns: Sequence[str], rows: Rows) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(as_written(row) + "\n" for row in rows)


def _write_xlsx(path: Path, columns: Sequence[str], rows: Rows) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    book = Workbook(write_only=True)
    sheet = book.create_sheet()

    def cell(value: Any) -> Any:
        if value in (None, "") or (isinstance(value, int | float) and abs(value) < 10**XLSX_DIGITS):
            return None if value == "" else value
        text = WriteOnlyCell(sheet, _NEEDS_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", _spelled(value)))
        text.data_type = "s"
        return text

    sheet.append(list(map(cell, columns)))
    for row in rows:
        sheet.append([cell(row.get(column)) for column in columns])
    book.save(path)


WRITERS: dict[str, Callable[[Path, Sequence[str], Rows], None]] = {
    ".csv": _write_csv,
    ".jsonl": _write_jsonl,
    ".xlsx": _write_xlsx,
}


def check_fits(path: Path, number: int, row: Mapping[str, Any]) -> None:
    """Raises `UserError` if the file's format cannot hold this row, which is counted from 1."""
    if path.suffix.lower() != ".xlsx":
        return
    if number > XLSX_ROWS:
        raise UserError(f"{path}: a sheet holds {XLSX_ROWS:,} rows, and there are more. Write .csv or .jsonl.")
    for column, value in row.items():
        if len(_spelled(value)) > XLSX_CELL_CHARS:
            problem = f"a cell holds {XLSX_CELL_CHARS:,} characters, and '{column}' has more in row {number:,}"
            raise UserError(f"{path}: {problem}. Write .csv or .jsonl.")
