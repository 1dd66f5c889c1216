"""A workbook is read as its sheets show it. The expected texts are what Excel's rules give, worked out on paper."""

import re
import zipfile
from datetime import datetime

import openpyxl
import pytest
from openpyxl.utils.datetime import MAC_EPOCH

from pipeline.data.formats.number_formats import BUILT_IN, as_shown, text_as_shown
from pipeline.errors import UserError
from tests.data.sources import chats, ingest, read, texts

MARCH_1_2024 = 45352
MAY_1_2019 = 43586
HEADER = ["question", "answer"]


def workbook(*rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book, book.active


def saved(book, folder, replacements=None):
    """`replacements` rewrite the XML, for what only other programs write."""
    book.save(folder / "plain.xlsx")
    with zipfile.ZipFile(folder / "plain.xlsx") as plain, zipfile.ZipFile(folder / "a.xlsx", "w") as changed:
        for name in plain.namelist():
            xml = plain.read(name).decode()
            for pattern, replacement in (replacements or {}).items():
                xml = re.sub(pattern, replacement, xml)
            changed.writestr(name, xml)
    return folder / "a.xlsx"


def pairs(path, **settings):
    return [tuple(message["content"] for message in chat["messages"]) for chat in chats(path, **settings)]


@pytest.mark.parametrize(
    ("number", "code", "shown"),
    [
        (0.15, "0%", "15%"),
        (1067, "00000", "01067"),
        (4.5, '"$"#,##0.00', "$4.50"),
        (1234567.891, "#,##0.00\\ [$€-407]", "1,234,567.89 €"),
        (-1234, "#,##0_);[Red](#,##0)", "(1,234)"),
        (2.675, "0.00", "2.68"),
        (1.005 * 1000, "0.00E+00", "1.01E+03"),
        (4.5, "[$-409]0.00", "4.50"),
        (3, '0" days"', "3 days"),
        (5551234567, "[<=9999999]###-####;(###) ###-####", "(555) 123-4567"),
        (4.5, "# ?/?", "4 1/2"),
        (0.1 + 0.2, "General", "0.3"),
        (145.0, "General", "145"),
        (0.00001, "General", "0.00001"),
        (4915112345678, "General", "4915112345678"),
        (MARCH_1_2024, "dd.mm.yyyy", "01.03.2024"),
        (MARCH_1_2024, "mmm d, yyyy", "Mar 1, 2024"),
        (MARCH_1_2024, "[$-407]dddd, d. mmmm yyyy;@", "Freitag, 1. März 2024"),
        (MARCH_1_2024, "[$-F800]dddd, mmmm d", "Friday, March 1"),
        (MARCH_1_2024 + (9 * 3600 + 30 * 60 + 50) / 86400, "h:mm AM/PM", "9:30 AM"),
        (0.395833333333333, "hh:mm", "09:30"),
        (90.5 / 86400, "mm:ss.0", "01:30.5"),
        (1.25, "[h]:mm", "30:00"),
        # LibreOffice shows the same for these.
        (MARCH_1_2024, '[$-411]ggge"年"m"月"d"日"', "令和6年3月1日"),
        (MARCH_1_2024, '[$-411]gggee"年"mm"月"dd"日"(aaa)', "令和06年03月01日(金)"),
        (MARCH_1_2024, '[$-411]gge"年"', "令6年"),
        (32515, "[$-411]ge.m.d", "S64.1.7"),
        (MAY_1_2019, "[$-411]ge.m.d", "R1.5.1"),
        (MARCH_1_2024, '[$-404]gge"年"m"月"d"日"', "民國113年3月1日"),
        (MARCH_1_2024, "[$-107041E]d mmmm yyyy", "1 มีนาคม 2567"),
        # It does not know these codes.
        (MAY_1_2019 - 1, "[$-411]ge-m-d;@", "H31-4-30"),
        (MARCH_1_2024, "d/m/bbbb", "1/3/2567"),
        (MARCH_1_2024, "[$-409]e-mm-dd", "2024-03-01"),
        # A date of a lunar calendar becomes the same day in ISO 8601.
        (MARCH_1_2024, "[$-1060401]yyyy/mm/dd", "2024-03-01"),
        (MARCH_1_2024, BUILT_IN[34], "2024-03-01"),
        (0.5, BUILT_IN[55], "12:00:00"),
    ],
)
def test_a_number_is_shown_by_its_format(number, code, shown):
    assert as_shown(number, code) == shown


@pytest.mark.parametrize("setting", [{}, {"epoch": MAC_EPOCH}, {"iso_dates": True}])
def test_cells_of_each_type_are_trained_as_shown(tmp_path, setting):
    day = datetime(2024, 3, 1)
    cells = [(0.15, "0%"), (True, "General"), (day, "dddd d/m/yy"), (day, "mm-dd-yy"), ("007", "0.00"), (0, "General")]
    book, sheet = workbook(HEADER, *(["Q", value] for value, _ in cells))
    for row, (_, code) in enumerate(cells, 2):
        sheet.cell(row, 2).number_format = code
    for name, value in setting.items():
        setattr(book, name, value)
    shown = [answer for _, answer in pairs(saved(book, tmp_path))]
    assert shown == ["15%", "TRUE", "Friday 1/3/24", "2024-03-01", "007", "0"]


def test_escapes_and_runs_give_their_text_and_reading_aids_do_not(tmp_path):
    book, _ = workbook(HEADER, ["a_x000D_\nb_x0009_c", "_x005F_x000D_ _xD83D__xDE00_"], ["Q", "RUNS"])
    runs = '<r><t xml:space="preserve">To </t></r><r><rPr><b/></rPr><t>東京</t></r><rPh sb="0" eb="2"><t>とう</t></rPh>'
    path = saved(book, tmp_path, {"<t>RUNS</t>": runs})
    assert pairs(path) == [("a\nb\tc", "_x000D_ 😀"), ("Q", "To 東京")]


def test_shared_strings_are_read(tmp_path):
    book, _ = workbook(["text"], ["SHARED"])
    link = '<Relationship Id="s" Type="http://x/sharedStrings" Target="strings.xml"/></Relationships>'
    path = saved(book, tmp_path, {'t="inlineStr"><is><t>SHARED</t></is>': 't="s"><v>1</v>', "</Relationships>": link})
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("xl/strings.xml", '<sst xmlns="x"><si><t/></si><si><t>a_x005F_x000D_</t></si></sst>')
    assert texts(path) == ["a_x000D_"]


def test_a_row_is_dropped_for_an_error_or_an_uncalculated_formula_only_in_a_column_that_is_used(tmp_path):
    rows = [["a", "#N/A"], ["b", "=1+1"], ["c", "Kept", "#REF!"], ["d", "=2+2"], ["e", "=3+3"], ["f", "TEXT"]]
    book, _ = workbook([*HEADER, "notes"], *rows)
    stored = {r"(2\+2</f>)<v ?/?>(</v>)?": r"\1<v>4</v>", r"(3\+3</f>)<v ?/?>(</v>)?": r"\1<v>0</v>", "TEXT": "#N/A"}
    path = saved(book, tmp_path, stored)
    assert pairs(path) == [("c", "Kept"), ("d", "4"), ("f", "#N/A")]
    dropped = ingest(path, role="chats")[1]["dropped"]
    assert dropped == {"with an error cell": 1, "with a formula that was never calculated": 2}
    assert ("e", "0") in pairs(saved(book, tmp_path, stored | {' fullCalcOnLoad="1"': ""}))


def test_a_merged_cell_belongs_to_each_of_its_rows(tmp_path):
    book, sheet = workbook(["Our FAQ"], HEADER, [], ["a", "Yes"], ["b"], ["c"], ["Shipping"], ["d", "No"], [], ["e"])
    for cells in ("A1:B1", "A2:A3", "B2:B3", "B4:B6", "A7:B7", "A8:A9", "B8:B9"):
        sheet.merge_cells(cells)
    sheet.row_dimensions[4].hidden = True
    assert pairs(saved(book, tmp_path)) == [("b", "Yes"), ("c", "Yes"), ("Shipping", ""), ("d", "No"), ("e", "")]


def test_what_is_hidden_is_left_out_and_counted(tmp_path):
    book, sheet = workbook(["question", "system", "answer"], ["a", "Old", "A"], ["b", "Old", "B"], ["c", "Old", "C"])
    sheet.row_dimensions[3].hidden = True
    sheet.column_dimensions["B"].hidden = True
    for state in ("hidden", "veryHidden"):
        book.copy_worksheet(sheet).sheet_state = state
    path = saved(book, tmp_path)
    assert pairs(path) == [("a", "A"), ("c", "C")]
    _, counts, stats = read(path, role="chats")
    assert (counts["dropped"], counts["skipped_files"]) == ({"hidden": 1}, {"hidden sheet": 2, "hidden column": 1})
    assert "1 hidden column (a.xlsx [Sheet]: system)" in stats.warnings("chats")[0]
    assert pairs(path, columns={"system": "system"})[0] == ("Old", "a", "A")


def test_a_hidden_column_that_is_needed_is_named(tmp_path):
    book, sheet = workbook(HEADER, ["a", "A"])
    sheet.column_dimensions["B"].hidden = True
    with pytest.raises(UserError, match=r"needs a column that is hidden \(answer\)"):
        chats(saved(book, tmp_path))


def test_a_sheet_as_text_leaves_out_the_same_rows(tmp_path):
    book, sheet = workbook(["Tax", 0.19], ["Secret", 1], ["Fee", "#DIV/0!"], [], ["End"])
    sheet["B1"].number_format = "0%"
    sheet.row_dimensions[2].hidden = True
    (document,), counts = ingest(saved(book, tmp_path))
    assert (document.text, counts["dropped"]) == ("Tax\t19%\n\nEnd", {"hidden": 1, "with an error cell": 1})


def test_a_sheet_of_notes_beside_a_table_of_documents_is_named_and_not_trained(tmp_path):
    book, _ = workbook(["text"], ["A story."])
    book.create_sheet("About").append(["Exported in March"])
    (document,), counts = ingest(saved(book, tmp_path))
    assert (document.text, counts["skipped_files"]) == ("A story.", {"sheet without known columns": 1})


def test_rows_are_read_only_as_far_as_they_are_needed(tmp_path):
    book, _ = workbook(["text"], *([f"Row {number}"] for number in range(2000)))
    path = saved(book, tmp_path, {"Row 1999": "<unclosed>"})
    assert texts(path, max_documents=2) == ["Row 0", "Row 1"]
    with pytest.raises(UserError, match=r"a.xlsx: is damaged"):
        texts(path)


def test_a_format_can_add_to_a_text_or_hide_it():
    codes = ['"Dept "@', ";;;", "@", "0.00", r'_("$"* #,##0.00_);_("$"* \(#,##0.00\);_("$"* "-"??_);_(@_)']
    assert [text_as_shown("A", code) for code in codes] == ["Dept A", "", "A", "A", "A"]


def test_the_first_year_of_an_era_follows_the_format_that_newer_excel_stores(tmp_path):
    book, sheet = workbook(HEADER, ["Q", MAY_1_2019])
    sheet["B2"].number_format = "[$]ggge年m月"
    newer = 'xmlns:x="x" x:formatCode16="[$-ja-JP-x-gannen]ggge年m月" formatCode='
    assert pairs(saved(book, tmp_path)) == [("Q", "令和1年5月")]
    assert pairs(saved(book, tmp_path, {"formatCode=": newer})) == [("Q", "令和元年5月")]


def test_a_total_above_a_footer_is_counted_and_not_trained(tmp_path):
    book, _ = workbook(["text", "words"], ["A story.", 2], ["Total", "=SUM(B2:B2)"], [], ["Exported in March"])
    (document,), counts = ingest(saved(book, tmp_path))
    assert (document.text, counts["dropped"]) == ("A story.", {"row of totals": 1, "footer": 1})
