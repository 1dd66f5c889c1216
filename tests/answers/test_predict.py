"""`snakelm predict`: every row and column of the user's file comes back."""

import json
import unicodedata

import openpyxl
import pandas as pd
import pytest

import snakelm
from tests.answers.jobs import read_csv, requests, write_csv
from tests.projects import Project, write_jsonl

pytestmark = pytest.mark.slow

(FIRST, FIRST_LABEL), (SECOND, SECOND_LABEL) = [row for row in requests()[:80] if row[1].isascii()][:2]


@pytest.fixture
def predict(router, tmp_path):
    def run(source, output, *options, check=True):
        arguments = ["predict", router.results / "sft/model", source, "--output", output, *options]
        return Project(tmp_path).snakelm(*arguments, check=check).output

    return run


def test_rows_and_columns_keep_their_order_and_rows_without_an_answer_are_marked(predict, tmp_path):
    rows = [("007", FIRST, "é"), ("2", "", "empty"), ("3", "x " * 9000, "long"), ("1.50", SECOND, ""), ("5", FIRST, "")]
    write_csv(tmp_path / "new.csv", [("Id", "Message", "prediction"), *rows], encoding="utf-16")
    output = predict("new.csv", "out.csv")
    found = read_csv(tmp_path / "out.csv")
    assert list(found[0]) == ["Id", "Message", "prediction", "prediction_2", "confidence", "error"]
    assert [tuple(row.values())[:3] for row in found] == rows
    assert [row["prediction_2"] for row in found] == [FIRST_LABEL, "", "", SECOND_LABEL, FIRST_LABEL]
    assert ("empty" in found[1]["error"], "tokens" in found[2]["error"], found[0]["error"]) == (True, True, "")
    assert "Wrote 5 rows to out.csv.\n2 got no prediction." in output


def test_jsonl_keeps_nested_values_and_the_spelling_of_numbers_and_marks_a_broken_line(predict, tmp_path):
    line = f'{{"Message": "{FIRST}", "price": 3.10, "tags": [1, {{"a": null}}]}}'
    (tmp_path / "new.jsonl").write_text(f"{line}\n{{broken\n{line}\n")
    predict("new.jsonl", "out.jsonl")
    first, broken, last = (tmp_path / "out.jsonl").read_text().splitlines()
    assert first == last
    assert first.startswith(f'{line[:-1]}, "prediction": "{FIRST_LABEL}", "confidence": ')
    assert json.loads(broken)["error"].startswith("new.jsonl:2")


def test_text_never_becomes_a_formula(predict, tmp_path):
    write_jsonl(tmp_path / "new.jsonl", [{"Message": FIRST, "note": "=1+1", "count": -3, "bell": "a\x07b"}])
    predict("new.jsonl", "out.xlsx")
    predict("new.jsonl", "out.csv")
    note, count = openpyxl.load_workbook(tmp_path / "out.xlsx").active[2][1:3]
    assert (note.value, note.data_type, count.value) == ("=1+1", "s", -3)
    [row] = read_csv(tmp_path / "out.csv")
    assert (row["note"], row["count"]) == ("'=1+1", "-3")


@pytest.mark.parametrize("name", ["new.xlsx", "new.parquet", "new.json", "new.txt", "messages.jsonl"])
def test_every_format_gives_the_same_predictions(predict, tmp_path, name):
    table = pd.DataFrame({"Message": [FIRST, SECOND]})
    table.to_excel(tmp_path / "new.xlsx", index=False)
    table.to_parquet(tmp_path / "new.parquet")
    table.rename(columns={"Message": "text"}).to_json(tmp_path / "new.json", orient="records")
    (tmp_path / "new.txt").write_text(f"{FIRST}\r\n{SECOND}\r\n")
    write_jsonl(
        tmp_path / "messages.jsonl", [{"messages": [{"role": "user", "content": one}]} for one in table.Message]
    )
    predict(name, "out.csv")
    assert [row["prediction"] for row in read_csv(tmp_path / "out.csv")] == [FIRST_LABEL, SECOND_LABEL]


def test_another_column_can_be_named_and_is_asked_for(predict, tmp_path):
    write_csv(tmp_path / "new.csv", [("Id", "Betreff"), ("1", FIRST)])
    assert "Name the input with --column" in predict("new.csv", "out.csv", check=False)
    assert [path.name for path in tmp_path.iterdir()] == ["new.csv"]
    predict("new.csv", "out.csv", "--column", "Betreff")
    assert read_csv(tmp_path / "out.csv")[0]["prediction"] == FIRST_LABEL


def test_nothing_is_overwritten_unasked(predict, tmp_path):
    source = write_csv(tmp_path / "new.csv", [("Message",), (FIRST,)]).read_bytes()
    (tmp_path / "out.csv").write_text("mine")
    assert "out.csv exists" in predict("new.csv", "out.csv", check=False)
    assert "is the input" in predict("new.csv", "new.csv", "--overwrite", check=False)
    assert ((tmp_path / "out.csv").read_text(), (tmp_path / "new.csv").read_bytes()) == ("mine", source)
    predict("new.csv", "out.csv", "--overwrite")
    assert len(read_csv(tmp_path / "out.csv")) == 1


def test_python_takes_a_column_with_gaps(router):
    first, gap = snakelm.load(router.results / "sft/model").predict(pd.Series([FIRST, None]))
    assert (first["prediction"], gap["prediction"], gap["error"]) == (FIRST_LABEL, None, "the input is not text")
    assert 0.5 < first["confidence"] <= 1


def test_accents_and_spaces_give_the_same_prediction_however_they_are_encoded(router):
    texts = [unicodedata.normalize(form, "Où est ma carte volée, 한국?") for form in ("NFC", "NFD")]
    texts += [texts[0].replace(" ", space) for space in "\u00a0\u202f\u3000"]
    model = snakelm.load(router.results / "sft/model")
    first, *others = (model.predict([text])[0] for text in texts)
    assert others == [first] * 4
