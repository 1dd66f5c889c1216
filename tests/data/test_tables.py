"""Finding the header and the delimiter of a CSV file."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.sources import chats, example, ingest, save, texts


def answers(path, **settings):
    return [chat["messages"][-1]["content"] for chat in chats(path, **settings)]


def test_a_line_break_in_the_header_starts_no_record(tmp_path):
    documents, _ = ingest(save(tmp_path, "a.csv", 'text,"notes\n(internal)"\nThe fox.,first\nThe owl.,second\n'))
    assert [(one.text, one.origin) for one in documents] == [("The fox.", "a.csv:3"), ("The owl.", "a.csv:4")]


@pytest.mark.parametrize(
    ("content", "answer"),
    [
        ('question,answer,"notes, internal"\nIndent.,    pass,easy', "    pass"),
        ("question,answer, notes\nIndent.,    pass,easy", "    pass"),
        ('question," answer"\nIndent.,"    pass"', "    pass"),
        ('question, answer, notes\nWho?, "Me, or you", easy', "Me, or you"),
    ],
)
def test_spaces_after_a_delimiter_are_padding_only_where_the_whole_header_has_them(tmp_path, content, answer):
    assert answers(save(tmp_path, "a.csv", content)) == [answer]


@pytest.mark.parametrize("again", ["question,answer", "\ufeffQuestion,Answer,"])
def test_a_repeated_header_is_counted(tmp_path, again):
    path = save(tmp_path, "a.csv", f"question,answer\n1 + 1?,Two.\n{again}\n2 + 2?,Four.\n")
    assert answers(path) == ["Two.", "Four."]
    assert ingest(path, role="chats")[1]["dropped"] == {"repeated header": 1}


def test_errors_and_totals_that_a_spreadsheet_saved_are_counted(tmp_path):
    path = save(tmp_path, "a.csv", "question,answer,notes\nTotal,1,\nb,#N/A,\nc,2,#REF!\nTotal:,$3.00,\n,,\n")
    assert answers(path) == ["1", "2"]
    assert ingest(path, role="chats")[1]["dropped"] == {"with an error cell": 1, "row of totals": 1}
    assert answers(save(tmp_path, "a.csv", "question,answer\nSum,What adding gives.")) == ["What adding gives."]


@pytest.mark.parametrize(
    ("below", "kept", "dropped"),
    [
        ("Total,3\nExported from the shop", "", {"row of totals": 1, "footer": 1}),
        ("Total,3\n\nGenerated,2024-03-01\nPage 1,\nAuthor:,Kim", "", {"row of totals": 1, "footer": 3}),
        ("Summe,3 €\n*Schätzung,\nQuelle:,Amt", "", {"row of totals": 1, "footer": 2}),
        ("Subtotal,3\nc,4\nd,5\nSubtotal,9\nGrand total,USD 12", "45", {"row of totals": 3}),
        ("合計,3\n\nc,4\nd,5", "45", {"row of totals": 1}),
        ("total,0\nc,4\nSource of the Nile?,5", "045", {}),
    ],
)
def test_a_total_and_its_footer_are_counted_and_the_rows_around_them_kept(tmp_path, below, kept, dropped):
    path = save(tmp_path, "a.csv", f"question,answer\na,1\nb,2\n{below}\n")
    assert answers(path) == ["1", "2", *kept]
    assert ingest(path, role="chats")[1]["dropped"] == dropped


CELLS = st.text(alphabet='ab,;|"\n\t ', min_size=1).filter(str.strip)


@given(CELLS, CELLS, st.lists(CELLS, min_size=1, max_size=3), st.sampled_from(",;\t|"), st.booleans())
def test_any_title_and_any_further_column_leave_the_cells_as_written(
    tmp_path_factory, title, column, cells, delimiter, has_title
):
    content = io.StringIO()
    rows = [[column, "text"], *(["x", cell] for cell in cells)]
    csv.writer(content, delimiter=delimiter).writerows([[title], []] * has_title + rows)
    assert texts(save(tmp_path_factory.getbasetemp(), "titled.csv", content.getvalue())) == cells


@pytest.mark.parametrize(("header", "columns"), [("Question,Answer", {}), ("Q1,A1", {"prompt": "Q1", "answer": "A1"})])
def test_a_line_of_two_cells_above_the_header_is_no_data(tmp_path, header, columns):
    path = save(tmp_path, "a.csv", f'Last updated,March 2024\n{header}\nZip?,="01067"\nLost?,#NV\n')
    assert answers(path, columns=columns) == ["01067"]


def test_several_numbers_under_answer_are_one_answer():
    problem = example({"question": "Sort 3 1 2", "answer": [1, 2, 3]}, "problems")
    assert problem["messages"][-1]["content"] == "[1, 2, 3]" and "also_right" not in problem
