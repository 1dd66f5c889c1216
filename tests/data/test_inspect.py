"""`snakelm inspect`, and what a run says of the same files."""

import shutil
from types import SimpleNamespace

import pytest

from benchmarks.documents import docx, pdf
from pipeline import cli
from pipeline.data.ingest import Ingest
from tests.data.test_schemas import FILES
from tests.models.foreign import HEADERS, foreign_folder
from tests.projects import ROOT, stories, write_jsonl


@pytest.fixture
def inspect(project, monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["snakelm", "inspect", *map(str, arguments)])
        cli.main()
        return capsys.readouterr().out

    monkeypatch.chdir(project.folder)
    return run


def test_it_finds_the_role_and_marks_what_is_trained(inspect):
    output = inspect(FILES / "turn-loss.jsonl", "--examples", "1")
    assert "Format:   jsonl\nEncoding: ascii\nShape:    messages, as chats\nRead:     all 6 records\n" in output
    assert "assistant\nWRONG ANSWER<|im_end|>" in output
    assert output.endswith("assistant\n⟦It is 2.<|im_end|>⟧\n")
    assert "rejected:\n<|im_start|>user" in inspect(FILES / "hh.jsonl")
    assert "Encoding: cp1250" in inspect(FILES / "czech-cp1250.txt")
    assert "wrong: Rome\nright: Paris" in inspect(FILES / "abcd.csv", "--as", "benchmark")
    assert "Skipped:  1 .md without records (README.md)" in inspect(FILES / "folder-with-readme", "--as", "chats")


def test_it_reads_only_the_start_and_keeps_control_characters_from_the_terminal(inspect, project):
    path = write_jsonl(project.folder / "big.jsonl", [{"text": "a\x1b[2Jb", "url": "x"}] * 600)
    path.write_text(path.read_text() + "not JSON")
    output = inspect(path)
    assert "the first " in output
    assert "not used: url" in output
    assert "⟦a\\x1b[2Jb⟧" in output


def test_the_time_that_a_reader_takes_to_start_does_not_shorten_the_sample(inspect, project, monkeypatch):
    documents = Ingest.documents

    def starting_slowly(*arguments, **options):
        monkeypatch.setattr("pipeline.data.inspecting.time", SimpleNamespace(monotonic=lambda: 100.0))
        yield from documents(*arguments, **options)

    monkeypatch.setattr("pipeline.data.inspecting.time", SimpleNamespace(monotonic=lambda: 0.0))
    monkeypatch.setattr(Ingest, "documents", starting_slowly)
    output = inspect("corpus/b.jsonl", "--examples", "1")
    assert "Read:     all 50 records" in output
    assert output.count("\n--- ") == 1
    assert "Read:     the only record" in inspect(write_jsonl(project.folder / "one.jsonl", [{"text": "a"}]))


def test_own_columns_can_be_tried_or_come_from_the_config(inspect, project):
    shutil.copy(FILES / "own-columns.csv", project.folder)
    with pytest.raises(SystemExit, match=r"as chats: .*\n  columns: \{prompt: Context, answer: Response\}"):
        inspect("own-columns.csv")
    tried = inspect("own-columns.csv", "--set", "columns={prompt: Context, answer: Response}")
    assert "⟦It is 2.<|im_end|>⟧" in tried
    project.configure(data={"chats": {"path": "own-columns.csv", "columns": {"prompt": "Context"}}})
    assert inspect("own-columns.csv", "--configfile", "my.yaml") == tried


@pytest.mark.slow
def test_with_a_config_it_uses_the_template_of_that_run_s_model(inspect, project):
    foreign_folder(project.folder / "base", template=HEADERS)
    for init in ("base", str(ROOT / "tests/models/tiny-agent/base")):
        project.configure(model=None, sft={"init": init})
        output = inspect(FILES / "prompt-output.jsonl", "--configfile", "my.yaml")
        assert "It is 2." in output.split("⟦")[2].partition("⟧")[0]
        assert init != "base" or "<|im_start|>" not in output


@pytest.mark.slow
def test_a_run_names_what_it_skips_and_holds_out_and_prune_frees_the_converted_texts(project):
    folder = project.folder / "papers"
    folder.mkdir()
    for number, story in enumerate(stories(4)):
        (folder / f"{number}.docx").write_bytes(docx([story]))
    (folder / "scan.pdf").write_bytes(pdf([[]]))
    (folder / "old.doc").write_bytes(b"x")
    project.configure(data={"text": "papers", "chats": None}, sft=None)
    assert "skips 1 unsupported .doc (old.doc)" in project.notices()
    output = project.build("data").output
    assert "skipped 1 with only pictures, which need OCR (scan.pdf)" in output
    assert ".docx" in output.partition("held out for validation")[2].partition("\n")[0]
    assert sum(project.json("data/manifest.json")["counts"]["skipped_files"].values()) == 2
    assert (project.results / ".store" / "converted").exists()
    project.snakelm("prune", "--yes", "--documents")
    assert not (project.results / ".store" / "converted").exists()
