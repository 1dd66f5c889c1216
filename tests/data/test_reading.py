import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from pipeline.data.formats import json_records, json_values, plain_text, text_encoding
from pipeline.data.pieces import cut_text
from pipeline.errors import UserError
from tests.data.sources import ingest, read, save, texts

TEXTS = ['Un café, s\'il vous plaît; "très" chaud.', "Zwei Zeilen:\nGrüße aus Köln", "Plain, and last"]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]


@pytest.fixture
def small_blocks(monkeypatch):
    """Makes a file of 20 kB span several blocks, as one of several MB does."""
    for module in (text_encoding, plain_text):
        monkeypatch.setattr(module, "BLOCK", 4096)


def table(delimiter=",", rows=RECORDS, **options):
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, list(rows[0]), delimiter=delimiter, lineterminator="\n", **options)
    writer.writeheader()
    writer.writerows(rows)
    return buffer.getvalue()


CLEAN = {
    "txt": "\n<|endoftext|>\n".join(TEXTS) + "\n",
    "jsonl": "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS),
    "json": json.dumps(RECORDS, ensure_ascii=False, indent=2) + "\n",
    "csv": table(),
    "tsv": table("\t"),
}
SAVED_AS = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a bom": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "latin-1": lambda text: text.encode("latin-1"),
    "no final newline": lambda text: text.rstrip().encode(),
    "blank lines": lambda text: f"\n\n{text}\n \n".encode(),
}
PACKERS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstandard.compress}


@pytest.mark.parametrize("kind", CLEAN)
@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, kind, form):
    assert texts(save(tmp_path, f"A b.{kind.upper()}", SAVED_AS[form](CLEAN[kind]))) == TEXTS


@pytest.mark.parametrize("kind", [*CLEAN, "parquet"])
@pytest.mark.parametrize("packer", PACKERS)
def test_compressed_files_read_whole_and_a_cut_off_one_is_refused(tmp_path, kind, packer):
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "a.parquet")
    plain = CLEAN[kind].encode() if kind in CLEAN else (tmp_path / "a.parquet").read_bytes()
    packed = PACKERS[packer](plain[:20]) + PACKERS[packer](plain[20:])
    assert texts(save(tmp_path, f"a.{kind}.{packer}", packed)) == TEXTS
    with pytest.raises(UserError, match="damaged or cut off"):
        texts(save(tmp_path, f"a.{kind}.{packer}", packed[:-9]))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", table(";")),
        ("a.csv", "sep=;\n" + table(";")),
        ("a.csv", "My export, 2024\n\n" + table(quoting=csv.QUOTE_ALL)),
        ("a.csv", "Text\n" + table(";") + ";\n"),
        ("a.csv", table(rows=[{" TEXT ": text} for text in TEXTS])),
        *((f"a.{kind}", f"```{kind}\n{CLEAN[kind]}```\n\n") for kind in ("csv", "json", "jsonl")),
        ("a.json", CLEAN["jsonl"]),
        ("a.jsonl", CLEAN["json"]),
        ("a.jsonl", json.dumps(RECORDS)),
        ("a.jsonl", "\n".join(json.dumps(record, indent=1) for record in RECORDS)),
        ("a.json", json.dumps({"version": 1, "data": RECORDS})),
        ("a.json", json.dumps(TEXTS)),
        ("a.jsonl", CLEAN["jsonl"].replace("\n{", "\n\ufeff{").replace('"text"', '"Content"')),
    ],
)
def test_other_ordinary_layouts_give_the_same_documents(tmp_path, name, content):
    assert texts(save(tmp_path, name, content)) == TEXTS


def test_a_line_separator_inside_a_json_string_ends_no_record(tmp_path):
    assert texts(save(tmp_path, "a.jsonl", '{"text": "a\u2028b\x85c"}\n{"text": "d"}')) == ["a\u2028b\x85c", "d"]


def test_tab_separated_text_may_start_with_a_quotation_mark(tmp_path):
    assert texts(save(tmp_path, "a.tsv", 'id\ttext\n1\t"Hi," she said.\n2\tBye\n')) == ['"Hi," she said.', "Bye"]


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", "She said “no” – twice… for €5."),
        (
            "cp1251",
            "Жили-были старик со старухой у самого синего моря. Они жили в ветхой землянке тридцать лет и три года.",
        ),
        (
            "shift_jis",
            "むかしむかし、あるところに、おじいさんとおばあさんが住んでいました。おじいさんは山へしばかりに行きました。",
        ),
    ],
)
def test_an_encoding_is_guessed_and_named_even_after_a_long_ascii_start(tmp_path, small_blocks, encoding, text):
    whole = "plain line\n" * 2000 + text
    documents, _, stats = read(save(tmp_path, "a.txt", whole.encode(encoding)))
    assert [document.text for document in documents] == [whole]
    assert text.encode(encoding).decode(stats.guessed_encodings().removeprefix("a.txt as ")) == text


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.json", "a.csv"])
@pytest.mark.parametrize("bad", [7, 390])
def test_one_bad_byte_in_a_utf8_file_costs_one_record_and_names_its_line(tmp_path, small_blocks, name, bad):
    said = [f"Строка номер {number} из файла" for number in range(2, 400)]
    spelled = {"a.txt": "{}", "a.jsonl": '{{"text": "{}"}}', "a.json": ',"{}"', "a.csv": "{}"}[name]
    first = {"a.txt": "text", "a.jsonl": '{"text": "text"}', "a.json": '["text"', "a.csv": "text"}[name]
    lines = [line.encode() for line in [first, *map(spelled.format, said)]]
    lines[bad - 1] = lines[bad - 1].replace(b" ", b" \xff")
    path = save(tmp_path, name, b"\n".join(lines).replace(b': \xff"', b': "') + b"]" * (name == "a.json"))
    with pytest.raises(UserError, match=f"{name}:{bad}: has bytes of another encoding"):
        texts(path)
    documents, counts = ingest(path, on_error="skip")
    kept = "\n".join(document.text for document in documents).removeprefix("text\n").splitlines()
    assert (kept, counts["dropped"]) == (said[: bad - 2] + said[bad - 1 :], {"malformed": 1})


def test_json_has_nan_and_broken_characters_as_json_lines_do(tmp_path):
    records = ['{"text": "a NaN, Infinity", "x": -Infinity}', '{"text": NaN}', r'{"text": "\ud83d"}', '{"text": "c"}']
    for name, content in (("a.json", f"[{','.join(records)}]"), ("a.jsonl", "\n".join(records))):
        documents, counts = ingest(save(tmp_path, name, content), on_error="skip")
        assert [document.text for document in documents] == ["a NaN, Infinity", "c"]
        assert (counts["dropped"], counts.get("unused_keys")) == ({"empty": 1, "malformed": 1}, None)


def test_thai_with_a_latin_word_is_not_taken_for_utf8(tmp_path):
    text = "พ่อของฉันขับ Toyotaรถคันเก่าสีขาวไปทำงานทุกวัน\nพรุ่งนี้เราจะไปตลาดเพื่อซื้อผักและผลไม้สดมาทำอาหาร"
    assert texts(save(tmp_path, "a.txt", text.encode("cp874"))) == [text]


def test_a_damaged_byte_in_english_utf8_garbles_no_other_line(tmp_path):
    line = "“It’s late,” said the swallow, and he flew over the river to the house of the poor woman.\n"
    path = save(tmp_path, "a.txt", line.encode() * 5 + b"a \xff byte\n")
    assert texts(path, on_error="skip") == [(line * 5).strip()]


@pytest.mark.parametrize(("name", "layout"), [("a.json", "[\n\t{},\n\t{}\n]"), ("a.jsonl", "{}\n{}")])
def test_a_raw_tab_in_a_json_string_is_text(tmp_path, name, layout):
    content = layout.format('{"text":\t"one\t\\"two\\"\t\\\\"\t}', '{"text": "a\x0cb"}')
    assert texts(save(tmp_path, name, content)) == ['one\t"two"\t\\', "a\x0cb"]


def test_a_named_encoding_overrides_the_guess(tmp_path):
    assert texts(save(tmp_path, "a.txt", "teď".encode("cp1250")), encoding="cp1250") == ["teď"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n{"text": "c"}', r"a.jsonl:3: not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"txt": "b"}\n{"text": "c"}', r"a.jsonl:2: has no 'text'"),
        ("a.jsonl", '{"text": "a"}\n{"text": {"x": 1}}\n{"text": "c"}', r"a.jsonl:2: .*dict, not text"),
        ("a.jsonl", '{"text": "a"}\n{"text": "b", "text": "x"}\n{"text": "c"}', r"a.jsonl:2: .*twice"),
        ("a.jsonl", '{"text": "a"}\n{"text": "\\ud83d"}\n{"text": "c"}', r"a.jsonl:2: .*surrogate"),
        ("a.jsonl", '{"text": "a"}\n{"text": ' + "[" * 99_999 + '\n{"text": "c"}', r"a.jsonl:2: .*nested"),
        ("a.jsonl", 'oops\n{"text": "a"}\n{"text": "c"}', r"a.jsonl:1: not valid JSON"),
        (
            "a.jsonl",
            b'{"text": "a", "x": "\xc3\xa9\xc3\xa9"}\n{"text": "\xe9"}\n{"text": "c"}',
            r"a.jsonl:2: .*encoding",
        ),
        ("a.csv", "id,text\n1,a\n2,b, and more\n3,c", r"a.csv:3: has 3 cells, but the header has 2"),
        (
            "a.txt",
            "a\n<|endoftext|>\nb\0\0 but the rest of this is an ordinary line\n<|endoftext|>\nc",
            r"a.txt:3: has zero bytes",
        ),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_malformed_record_names_its_line_or_is_counted(tmp_path, name, content, message):
    path = save(tmp_path, name, content)
    with pytest.raises(UserError, match=message):
        texts(path)
    documents, counts = ingest(path, on_error="skip")
    assert [document.text for document in documents] == ["a", "c"]
    assert (counts["read"], counts["dropped"]) == (3, {"malformed": 1})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a", "content": "b"}', "more than one column .* text, content"),
        ("a.jsonl", '{"text": "a", "Text": "b"}', "more than one column .* text, Text"),
        ("a.csv", "title,summary\na,b", "cannot tell which column .* title, summary"),
        ("a.csv", "kind,summary\npoem,a\nstory,b\npoem,c", "cannot tell which column .* kind, summary"),
        ("a.csv", 'id,text\n1,"never closed\n2,b', "a.csv:2: a quotation mark is never closed"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b" "c"}]', "a.json:3: not valid JSON"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}\n', "cut off"),
        ("a.json", '[\n{"text": "a"},\n]', "a.json:3: not valid JSON.* a comma after the last item"),
        ("a.json", '[\n{"text": "a",}\n]', "a.json:2: not valid JSON.* a comma after the last item"),
        ("a.txt", " \n\n", "holds no documents"),
        ("a.txt", b"PK\x03\x04 zipped", "ZIP"),
        (
            "a.txt",
            ("Строка номер 5 из файла\n".encode() + b"\xff" * 12) * 9,
            "a.txt: cannot tell its encoding.* encoding: ",
        ),
        ("a.csv", "My export\n\ntitle;summary\na;b\nc;d", "cannot tell which column .* title, summary"),
        ("a.parquet", "not parquet", "not a readable Parquet file"),
    ],
)
def test_an_ambiguous_or_broken_file_stops_even_with_skip(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        texts(save(tmp_path, name, content), on_error="skip")


def test_a_decompression_bomb_is_refused(tmp_path):
    path = save(tmp_path, "a.txt.zst", zstandard.compress((b" " * 2**16 + b"\n") * 2**8) * 400)
    with pytest.raises(UserError, match="unpacks to over"):
        texts(path)


def test_a_record_beyond_the_limit_is_malformed(tmp_path, monkeypatch):
    monkeypatch.setattr(json_records, "MAX_RECORD_CHARS", 50)
    with pytest.raises(UserError, match=r"a.jsonl:2: the record exceeds the limit"):
        texts(save(tmp_path, "a.jsonl", '{"text": "a"}\n' + json.dumps({"text": "b" * 50})))


def test_a_named_column_and_separator_are_used(tmp_path):
    assert texts(save(tmp_path, "a.csv", "title,summary\na,b"), text_column="Summary") == ["b"]
    assert texts(save(tmp_path, "a.txt", "a\n\nb\n---\nc"), separator="---") == ["a\n\nb", "c"]
    assert texts(save(tmp_path, "a.txt", "a\n\nb\nc"), separator="") == ["a", "b\nc"]


def test_filters_and_caps_are_counted(tmp_path):
    categories = ["Science Fiction", "poetry", ["old", "MATHS"], None, "science", "science"]
    path = save(
        tmp_path, "a.json", json.dumps([{"text": f"text {i}.", "Category": c} for i, c in enumerate(categories)])
    )
    documents, counts = ingest(path, category_filter="science, math", max_documents=3)
    assert [document.text for document in documents] == ["text 0.", "text 2.", "text 4."]
    assert (counts["read"], counts["dropped"]) == (5, {"other category": 2})
    assert texts(path, max_tokens=3) == ["text 0.", "text 1."]


def test_a_huge_document_is_cut_at_paragraph_ends_and_loses_nothing(tmp_path, small_blocks):
    text = "\n\n".join(f"Paragraph {number} has\ntwo lines." for number in range(3000))
    documents, counts = ingest(save(tmp_path, "a.txt", text), role="text")
    assert "".join(document.text for document in documents) == text
    assert all(document.text.endswith("\n\n") and not document.ends for document in documents[:-1])
    assert documents[-1].ends
    assert (counts["records"], counts["read"]) == (1, len(documents))
    assert max(document.size for document in documents) <= 12_000


@given(st.text(alphabet="ab \n.", max_size=400), st.integers(2, 40))
def test_pieces_join_to_their_text(text, size):
    pieces = cut_text(text, size)
    assert "".join(pieces) == text
    assert max(map(len, pieces)) <= 2 * size


VALUES = st.recursive(
    st.none()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text()
    | st.just("[NaN, \\ud800, 1e5, 2.5E-3]"),
    lambda inner: st.lists(inner) | st.fixed_dictionaries({"k": inner}),
    max_leaves=4,
)


@given(st.lists(st.fixed_dictionaries({"x": VALUES}), max_size=5), st.sampled_from([None, 1]), st.integers(1, 30))
def test_streamed_json_equals_the_standard_parser(records, indent, window):
    lines = io.StringIO(json.dumps(records, indent=indent), newline="\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_values, "SLICE", window)
        assert [record.value for record in json_values.read_values(lines, "a", None, None)] == records


@given(st.lists(st.text(alphabet='ab,;"\n\t é', min_size=1).filter(str.strip), min_size=1), st.sampled_from(",;\t"))
def test_any_cell_that_the_csv_module_wrote_is_read_back(tmp_path_factory, cells, delimiter):
    content = table(delimiter, [{"id": number, "text": cell} for number, cell in enumerate(cells)])
    assert texts(save(tmp_path_factory.getbasetemp(), "property.csv", content)) == cells


@pytest.mark.parametrize(
    ("name", "records", "size"),
    [
        ("books/train.jsonl", 4562, 19_768_982),
        ("books/val.jsonl", 124, 531_322),
        ("as-saved/grimm-latin1-crlf.txt", 1, None),
        ("as-saved/happy-prince-bom-crlf.txt", 1, None),
        ("as-saved/tinyshakespeare.txt", 1, None),
        ("as-saved/tinystories_sample.txt", 2317, None),
        ("chats/alpaca-instructions.json", 1100, None),
        ("chats/alpaca-preferences.json", 1100, None),
        ("chats/sharegpt-identity.json", 500, None),
        ("chats/messages-maths.jsonl", 449, None),
        ("chats/messages-tool-calls.jsonl", 86, None),
        ("benchmarks/gsm8k-test.jsonl", 1319, None),
    ],
)
def test_real_files_give_their_documented_counts(real_data, name, records, size):
    for role in ("text",) if name.startswith(("books", "as-saved")) else ("text", "chats"):
        _, counts = ingest(real_data / name, role=role)
        assert (counts["records"], counts["dropped"]) == (records, {})
        assert size in (None, counts["bytes_read"])


@pytest.mark.parametrize(
    ("name", "encoding"), [("grimm-latin1-crlf.txt", "latin-1"), ("happy-prince-bom-crlf.txt", "utf-8-sig")]
)
def test_real_files_decode_as_their_true_encoding(real_data, name, encoding):
    path = real_data / "as-saved" / name
    assert texts(path)[0].strip() == path.read_text(encoding).strip()
