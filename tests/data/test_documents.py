"""PDFs, Office files, e-books, web pages, code, and archives of them."""

import io
import re
import tarfile
from collections import Counter

import openpyxl
import pytest

from benchmarks.documents import docx, epub, pdf, zipped
from pipeline.config.data import Source
from pipeline.data.ingest import Ingest
from pipeline.data.reader import SourceReader
from pipeline.data.sources import files
from pipeline.data.sources.listing import list_files
from pipeline.errors import UserError
from tests.data.sources import chats, ingest, read, save, texts

CODE = "    def f():\n\tif x:\n\n            return '<|endoftext|>'"


def test_the_lines_of_a_pdf_are_joined_over_hyphens_and_pages(tmp_path):
    first = [
        "A title",
        "The first line of a paragraph goes on to the mar-",
        "gin, and its second line fills the page as well",
        "1",
    ]
    second = [
        "until it ends on the next page, which is here now",
        "at last.",
        "Another paragraph starts, and fills its one line.",
        "2",
    ]
    assert texts(save(tmp_path, "a.pdf", pdf([first, second]))) == [
        "A title\n\nThe first line of a paragraph goes on to the margin, and its second line fills the page as well "
        "until it ends on the next page, which is here now at last.\n\n"
        "Another paragraph starts, and fills its one line."
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_a_web_page_loses_its_scripts_and_navigation_and_keeps_its_code(tmp_path, encoding):
    page = f"""<html><head><meta charset="{encoding}"><title>Site</title><style>p {{}}</style></head><body>
        <header>Logo</header><nav><a href="/">Home</a></nav>
        <div class="top-menu"><a href="/a">About</a> | <a>Shop</a></div>
        <h1>Café</h1><p>Some <b>bold</b>
        text &amp; <a href="/x">a link</a>.<script>var a</script><!-- no --></p>
        <pre>def f():\n    if x:\n\n        return 1</pre>
        <table><tr><td>a</td><td>b</td></tr><tr><td>c</td></tr></table>
        <footer>Copyright</footer></body></html>"""
    assert texts(save(tmp_path, "a.HTML", page.encode(encoding))) == [
        "Café\n\nSome bold text & a link.\n\ndef f():\n    if x:\n\n        return 1\n\na | b\nc"
    ]


def test_word_files_e_books_code_and_lists_of_strings(tmp_path):
    assert texts(save(tmp_path, "a.docx", docx(["One <b> é", "Two"]))) == ["One <b> é\n\nTwo"]
    assert texts(save(tmp_path, "a.epub", epub([f"Chapter {n}" for n in range(12)]))) == [
        "\n\n".join(f"Chapter {n}" for n in range(12))
    ]
    assert texts(save(tmp_path, "a.py", f"{CODE}\n"), separator="") == [CODE]
    assert texts(save(tmp_path, "a.jsonl", '{"text": ["a", "b"]}\n{"text": "c"}')) == ["a", "b", "c"]
    assert texts(save(tmp_path, "b.jsonl", '["a", "b"]\n["c"]')) == ["a", "b", "c"]


def test_a_workbook_gives_records_where_its_columns_are_known_and_else_text(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Stock", 3])
    faq = book.create_sheet("FAQ")
    for row in (["Our questions"], [], ["Question", "Answer"], ['Two, "quoted"\nlines?', 42]):
        faq.append(row)
    book.save(tmp_path / "a.xlsx")
    (document,), counts = ingest(tmp_path / "a.xlsx", role="chats")
    assert (document.origin, counts["skipped_files"]) == ("a.xlsx [FAQ]:4", {"sheet without known columns": 1})
    assert [message["content"] for message in chats(tmp_path)[0]["messages"]] == ['Two, "quoted"\nlines?', "42"]
    assert texts(tmp_path)[0] == "Stock\t3"


def tarred(members, mode="w:gz"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            if content is None:
                member.type, member.linkname = tarfile.SYMTYPE, "../secret.txt"
            member.size = len(content or b"")
            archive.addfile(member, io.BytesIO(content or b""))
    return buffer.getvalue()


MIXED = {
    ".git/HEAD.txt": b"ref",
    "a.txt": b"one",
    "b/blank.pdf": pdf([[]]),
    "b/c.docx": docx(["two"]),
    "b/d.jsonl": b'{"text": "three"}',
    "b/e.pdf": pdf([["four"]]),
    "b/~$c.docx": b"lock",
    "clip.ts": bytes(range(8)) * 40,
    "package.json": b'{"name": "x"}',
    "pic.png": b"\x89PNG",
}


@pytest.mark.parametrize("in_memory", [0, 2**20])
@pytest.mark.parametrize("name", ["a.zip", "a.tar.gz", "a.tgz", "nested.zip"])
def test_an_archive_reads_like_its_folder_and_names_what_it_skips(tmp_path, monkeypatch, name, in_memory):
    monkeypatch.setattr(files, "HELD_IN_MEMORY", in_memory)
    content = zipped(MIXED) if name == "a.zip" else tarred(MIXED)
    path = save(tmp_path, name, zipped({"in.tgz": content}) if name == "nested.zip" else content)
    documents, counts, stats = read(path)
    assert [document.text for document in documents] == ["one", "two", "three", "four"]
    reasons = ["with only pictures, which need OCR", "binary", "JSON object without known keys", "unsupported .png"]
    assert counts["skipped_files"] == {"hidden": 2} | dict.fromkeys(reasons, 1)
    assert "b/blank.pdf" in stats.warnings("text")[0]


def test_no_name_or_link_in_an_archive_reaches_outside(tmp_path):
    save(tmp_path, "secret.txt", "secret")
    (tmp_path / "in").mkdir()
    members = {"../up.txt": b"up", f"{tmp_path}/absolute.txt": b"absolute", "link.txt": None}
    documents, counts = ingest(save(tmp_path / "in", "a.tgz", tarred(members)))
    assert ([document.text for document in documents], counts["skipped_files"]) == (["up", "absolute"], {"link": 1})
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a.tgz", "in", "secret.txt"]


def nested(depth):
    return zipped({"in.zip": nested(depth - 1)} if depth > 1 else {"a.txt": b"deep"})


def test_archives_past_a_limit_or_damaged_are_refused(tmp_path):
    assert texts(save(tmp_path, "a.zip", nested(3))) == ["deep"]
    bomb = zipped({"a.txt": b" " * 2**27})
    two = tarred({"a.txt": b"a", "b.txt": b"b"}, "w")
    for name, content, message in (
        ("a.zip", nested(4), "only 3 deep"),
        ("a.zip", bomb, "unpacks to over 300 times"),
        ("a.docx", bomb, "unpacks to over 300 times"),
        ("a.zip", zipped(MIXED)[:-30], "damaged or cut off"),
        ("a.tar", two[:1024], "damaged or cut off"),
        ("a.tar", two[:1100], "damaged or cut off"),
        ("a.pdf", b"%PDF-1.4 broken", "a.pdf: cannot be read as PDF.* on_error: skip"),
        ("a.xlsx", b"no workbook", "a.xlsx: cannot be read as XLSX"),
    ):
        with pytest.raises(UserError, match=message):
            texts(save(tmp_path, name, content))


def test_many_files_are_converted_side_by_side_in_order_and_only_once(tmp_path):
    def run():
        source = Source(path=str(tmp_path / "in"))
        reader = SourceReader(source, "text", tmp_path, threads=2, cache=tmp_path / "cache")
        found = [document.text for document in Ingest(reader).documents(list_files(source, "text").files)]
        return found, reader.conversion.converted

    (tmp_path / "in").mkdir()
    said = [f"Page {number:02}" for number in range(30)]
    for text in said[1:]:
        save(tmp_path / "in", f"{text}.pdf", pdf([[text]]))
    assert run() == (said[1:], 29)
    save(tmp_path / "in", f"{said[0]}.html", said[0])
    save(tmp_path / "in", f"{said[1]}.pdf", pdf([["Edited"]]))
    assert run() == ([said[0], "Edited", *said[2:]], 2)


def words(text):
    return Counter(re.findall(r"\w+", text.casefold()))


def test_real_documents_match_their_expected_text_by_words(real_data):
    expected = sorted((real_data / "documents-expected").glob("*.md"))
    assert len(expected) == 8
    for path in expected:
        ours = words(texts(real_data / "documents" / path.stem)[0])
        theirs = words(re.sub(r"\]\((?:[^()]|\([^()]*\))*\)", "]", path.read_text()))  # Without the links' targets.
        assert (ours & theirs).total() >= max(0.97 * ours.total(), 0.8 * theirs.total()), path.name


def test_real_pdfs_give_their_text_or_are_named(real_data):
    documents, _, stats = read(real_data / "documents" / "*.pdf")
    assert stats.skipped.examples == {
        "with a password": ["password-protected.pdf"],
        "with only pictures, which need OCR": ["pictures-only.pdf"],
    }
    text = next(document.text for document in documents if document.origin == "multicolumn.pdf")
    assert not re.search(r"[\x02\ufffe]|[a-z]- [a-z]", text)
