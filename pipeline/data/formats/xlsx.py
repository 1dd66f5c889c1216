"""Streams the rows of an XLSX workbook, with each cell as the sheet shows it.

openpyxl's streaming mode tells neither what is hidden nor what is merged, and its other mode holds every cell in
memory. So the sheets' XML (ECMA-376, part 1, chapter 18) is read here.
"""

import posixpath
import re
import zipfile
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple

from lxml import etree
from openpyxl.utils.cell import column_index_from_string, range_boundaries
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH, from_ISO8601, to_excel
from openpyxl.utils.escape import unescape

from pipeline.data.formats.number_formats import BUILT_IN, as_shown, text_as_shown
from pipeline.data.formats.tables import ERROR_CELL, TableRow
from pipeline.data.records import DroppedError

UNCALCULATED = "with a formula that was never calculated"
MAX_COLUMNS = 16_384
_TRUE = ("1", "true")
_MERGED_RANGE = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)["']""")


class Cell(NamedTuple):
    text: str
    fault: str | None = None
    """Why the cell has no value to train on."""


class Merge(NamedTuple):
    """A merged range. Columns count from 0."""

    top: int
    bottom: int
    columns: range


@dataclass(frozen=True)
class Sheet:
    title: str
    part: str
    """The name of its XML file in the archive."""
    hidden: bool


def _unescaped(text: str) -> str:
    """XLSX spells a control character as `_x000D_`, and some programs spell an emoji as two such escapes."""
    if "_x" in text:
        text = unescape(text).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _string(element: Any) -> str:
    """The text of a string element, without the phonetic guides that Japanese Excel stores inside it."""
    texts = (one.text or "" for one in element.iter("{*}t") if not one.getparent().tag.endswith("}rPh"))
    return _unescaped("".join(texts))


def _format_code(number_format: Any) -> str:
    """Excel 2016 and later store a format that older versions don't know in an attribute of its own."""
    return str(number_format.xpath("string(@*[local-name() = 'formatCode16'])") or number_format.get("formatCode", ""))


def _is_hidden(row_or_column: Any) -> bool:
    size = row_or_column.get("ht") or row_or_column.get("width")
    return row_or_column.get("hidden") in _TRUE or (size is not None and float(size) == 0)


class Workbook:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        main = next(part for kind, part in self._links("").values() if kind == "officeDocument")
        links = self._links(main)
        parts = dict(links.values())
        book = self._xml(main)
        self._date1904 = any(one.get("date1904") in _TRUE for one in book.iterfind("{*}workbookPr"))
        # Programs that write formulas without calculating them set this, and may store 0 as every result.
        self._is_uncalculated = any(one.get("fullCalcOnLoad") in _TRUE for one in book.iterfind("{*}calcPr"))
        self._formats = self._number_formats(parts["styles"]) if "styles" in parts else {}
        self._strings: list[str] = []
        if "sharedStrings" in parts:
            self._strings += map(_string, self._elements(parts["sharedStrings"], "si"))
        self.sheets: list[Sheet] = []
        for sheet in book.iterfind("{*}sheets/{*}sheet"):
            kind, part = links.get(sheet.xpath("string(@*[local-name() = 'id'])"), ("", ""))
            if kind == "worksheet":
                self.sheets.append(Sheet(sheet.get("name"), part, sheet.get("state", "visible") != "visible"))

    def _xml(self, part: str) -> Any:
        return etree.fromstring(self._archive.read(part), etree.XMLParser(resolve_entities=False))

    def _elements(self, part: str, *names: str) -> Iterator[Any]:
        """Streams the XML elements with these names. Each is freed when the next is read."""
        with self._archive.open(part) as stream:
            for _, element in etree.iterparse(stream, tag=[f"{{*}}{name}" for name in names], resolve_entities=False):
                yield element
                element.clear()
                while element.getprevious() is not None:
                    del element.getparent()[0]

    def _links(self, part: str) -> dict[str, tuple[str, str]]:
        """The parts that `part` refers to: for each relationship id, the kind and the name of the part."""
        folder, name = posixpath.split(part)
        return {
            link.get("Id"): (
                posixpath.basename(link.get("Type")),
                posixpath.normpath(posixpath.join("/", folder, link.get("Target"))).lstrip("/"),
            )
            for link in self._xml(posixpath.join(folder, "_rels", f"{name}.rels")).iterfind("{*}Relationship")
        }

    def _number_formats(self, part: str) -> dict[int, str]:
        """The number format of each cell style, by the style's index."""
        styles = self._xml(part)
        own = {int(one.get("numFmtId")): _format_code(one) for one in styles.iterfind("{*}numFmts/{*}numFmt")}
        codes = BUILT_IN | own
        used = (int(style.get("numFmtId", 0)) for style in styles.iterfind("{*}cellXfs/{*}xf"))
        return dict(enumerate(codes.get(number, "General") for number in used))

    def _merges(self, sheet: Sheet) -> list[Merge]:
        """The sheet's merged ranges. They follow the rows, and searching for them is much faster than parsing twice."""
        found: set[bytes] = set()
        with self._archive.open(sheet.part) as stream:
            window = b""
            while block := stream.read(2**20):
                window = window[-200:] + block
                if b"mergeCell" in window:
                    found.update(_MERGED_RANGE.findall(window))
        bounds = sorted((range_boundaries(one.decode()) for one in found), key=lambda bound: bound[1])
        return [Merge(top, bottom, range(left - 1, right)) for left, top, right, bottom in bounds]

    def hidden_columns(self, sheet: Sheet) -> set[int]:
        hidden: set[int] = set()
        for element in self._elements(sheet.part, "col", "row"):
            if element.tag.endswith("row"):
                break
            if _is_hidden(element):
                hidden.update(range(int(element.get("min")) - 1, min(int(element.get("max")), MAX_COLUMNS)))
        return hidden

    def _number(self, value: str, kind: str, style: int) -> Cell:
        code = self._formats.get(style, "General")
        if kind == "d":
            moment = from_ISO8601(value)
            if code == "General":
                return Cell(moment.isoformat(" ") if isinstance(moment, datetime) else str(moment))
            number = to_excel(moment, MAC_EPOCH if self._date1904 else WINDOWS_EPOCH)
        else:
            number = float(value)
        try:
            return Cell(as_shown(number, code, date1904=self._date1904))
        except (ValueError, ArithmeticError):
            return Cell("####", ERROR_CELL)

    def _text(self, text: str, element: Any) -> Cell:
        return Cell(text_as_shown(text, self._formats.get(int(element.get("s", 0)), "General")))

    def _cell(self, element: Any) -> Cell:
        kind = element.get("t", "n")
        children = {child.tag.rpartition("}")[2]: child for child in element.iterchildren("{*}*")}
        value = children["v"].text if "v" in children else None
        if "is" in children:
            return self._text(_string(children["is"]), element)
        if "f" in children:
            is_empty_text = kind == "str" and "v" in children
            if (value is None and not is_empty_text) or (value == "0" and self._is_uncalculated):
                return Cell(f"={children['f'].text or ''}", UNCALCULATED)
        if value is None:
            return Cell("")
        if kind == "s":
            return self._text(self._strings[int(value)], element)
        if kind == "b":
            return Cell("TRUE" if value in _TRUE else "FALSE")
        if kind == "e":
            return Cell(value, ERROR_CELL)
        if kind in ("n", "d"):
            return self._number(value, kind, int(element.get("s", 0)))
        return Cell(_unescaped(value))

    def _cells(self, row: Any) -> dict[int, Cell]:
        """The cells of a row that have content, by their column."""
        cells = {}
        column = -1
        for element in row.iterchildren("{*}c"):
            letters = element.get("r", "").rstrip("0123456789")
            column = column_index_from_string(letters) - 1 if letters else column + 1
            if len(element) and (cell := self._cell(element)).text:
                cells[column] = cell
        return cells

    def rows(self, sheet: Sheet, left_out: set[int]) -> Iterator[TableRow]:
        """Yields the rows that have content, with the columns in `left_out` blank.

        A merged range gives its value to each of its rows, in its first column that is not left out.
        """
        upcoming = deque(self._merges(sheet))
        merged: dict[Merge, Cell | None] = {}
        number = 0
        for element in self._elements(sheet.part, "row"):
            number = int(float(element.get("r", number + 1)))
            cells = self._cells(element)
            while upcoming and upcoming[0].top <= number:
                merge = upcoming.popleft()
                merged[merge] = cells.get(merge.columns[0]) if merge.top == number else None
            merged = {merge: cell for merge, cell in merged.items() if merge.bottom >= number}
            if shown := _with_merges(cells, merged, number, left_out):
                texts = [shown[column].text if column in shown else "" for column in range(max(shown) + 1)]
                bad_cells = {column: cell.fault for column, cell in shown.items() if cell.fault}
                yield TableRow(number, texts, DroppedError("hidden") if _is_hidden(element) else None, bad_cells)


def _with_merges(
    cells: dict[int, Cell], merged: dict[Merge, Cell | None], number: int, left_out: set[int]
) -> dict[int, Cell]:
    """A row's visible cells, with merged ranges filled in. A row that only continues cells from above has none."""
    shown = {
        column: cell
        for column, cell in cells.items()
        if column not in left_out and not any(column in merge.columns for merge in merged)
    }
    has_own_content = bool(shown)
    for merge, cell in merged.items():
        column = next((column for column in merge.columns if column not in left_out), None)
        if cell and column is not None:
            shown[column] = cell
            has_own_content |= merge.top == number
    return shown if has_own_content else {}
