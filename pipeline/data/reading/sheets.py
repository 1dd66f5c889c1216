"""The sheets of an Excel workbook: as tables, or as text where no column is known."""

import csv
import io
import itertools
import warnings
from collections.abc import Callable, Iterator
from datetime import datetime, time
from typing import Any

from pipeline.data.reading.converters import opened_zip
from pipeline.data.reading.files import File, with_random_access
from pipeline.data.reading.plain_text import read_text
from pipeline.data.reading.records import Origin, Record, SkippedError
from pipeline.data.reading.remarks import FileTally
from pipeline.data.reading.tables import HEADER_WITHIN, read_delimited
from pipeline.errors import MalformedError, UserError


def _cell(value: Any) -> str:
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    return "" if value is None else str(value)


def _rows(sheet: Any, shown: str) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # Some programs declare too few rows.
    try:
        yield from ([_cell(value) for value in row] for row in sheet.iter_rows(values_only=True))
    except Exception as error:  # The library raises many types for a damaged file.
        raise UserError(f"{shown}: is damaged: {error}") from None


def _as_csv(row: list[str]) -> str:
    line = io.StringIO()
    csv.writer(line).writerow(row)
    return line.getvalue()


def _origins(
    book: Any, file: File, is_header: Callable[[list[str]], bool], skipped: FileTally, *, as_text: bool
) -> Iterator[Origin]:
    heads = {sheet: list(itertools.islice(_rows(sheet, file.shown), HEADER_WITHIN)) for sheet in book.worksheets}
    tables = [sheet for sheet, head in heads.items() if any(map(is_header, head))]
    for sheet in book.worksheets:
        place = f" [{sheet.title}]" if len(heads) > 1 else ""
        name = file.name + place
        shown = file.shown + place
        rows = _rows(sheet, shown)
        if sheet in tables or not (tables or as_text):
            records = read_delimited(map(_as_csv, rows), shown, delimiters=",", is_header=is_header)
            yield Origin(name, shown, records, "xlsx")
        elif as_text:
            lines = ("\t".join(row).rstrip() + "\n" for row in rows)
            yield Origin(name, shown, read_text(lines, None), "xlsx", plain=True)
        elif heads[sheet]:
            skipped.add("sheet without known columns", name)


def read_workbook(
    file: File, is_header: Callable[[list[str]], bool], skipped: FileTally, *, as_text: bool
) -> Iterator[Origin]:
    import openpyxl

    warnings.filterwarnings("ignore", module="openpyxl")  # About styles and charts.
    with with_random_access(file) as stream:
        try:
            opened_zip(stream)
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
        except SkippedError as reason:
            skipped.add(str(reason), file.name)
        except Exception as error:
            damage = Record("", MalformedError(f"cannot be read as XLSX: {error}"))
            yield Origin(file.name, file.shown, iter([damage]), "xlsx")
        else:
            yield from _origins(book, file, is_header, skipped, as_text=as_text)
