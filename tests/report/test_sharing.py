"""A report may be handed on: it holds no secret of a URL and no absolute path."""

import shutil
from pathlib import Path

import pytest

from pipeline.report.sharing import shareable_config, shareable_text
from tests.data.test_remote import server  # noqa: F401


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("failed in ingest: /home/ann/data/a.jsonl:3: not valid", "failed in ingest: …/a.jsonl:3: not valid"),
        ("No such file: '/home/Ann Lee/My Data/a.txt'", "No such file: '…/a.txt'"),
        ("copy /srv/one/a.txt and /srv/two/b.txt", "copy …/a.txt and …/b.txt"),
        ("init=/home/ann/models/base/ is damaged", "init=…/base/ is damaged"),
        ("file:///home/ann/a.txt", "…/a.txt"),
        ("cannot get https://a@b.example:PW@c.example/d/e.txt#token=T now", "cannot get https://c.example/d/e.txt now"),
        ("1 / 2 of corpus/a.txt, and/or ../b/c.txt at 3 MB/s", "1 / 2 of corpus/a.txt, and/or ../b/c.txt at 3 MB/s"),
    ],
)
def test_a_message_loses_folders_and_secrets_and_nothing_else(text, expected):
    assert shareable_text(text) == expected


def test_a_path_in_the_working_directory_stays_usable_and_a_prompt_is_no_path():
    inside = str(Path.cwd() / "corpus" / "*.txt")
    config = {"data": {"text": [inside, "/home/ann/it's, odd/a.txt"]}, "eval.prompts": ["/no_think /a/b"]}
    assert shareable_config(config, text=True) == config | {"data": {"text": ["corpus/*.txt", "…/a.txt"]}}
    assert shareable_text(f"{inside}: is empty") == "corpus/*.txt: is empty"


@pytest.mark.slow
def test_the_report_and_its_tables_hold_no_secret_and_no_absolute_path(project, server, tmp_path_factory):  # noqa: F811
    elsewhere = tmp_path_factory.mktemp("PRIVATE folder")
    chats = str(shutil.copy(project.folder / "chats.jsonl", elsewhere))
    url = server.url.replace("//", "//alice@corp.example:PRIVATE@") + "/a.jsonl#token=PRIVATE"
    project.configure(
        data={"text": url, "chats": chats}, pretrain={"steps": 1}, sft={"steps": 1}, eval={"max_documents": 2}
    )
    project.build("sft")
    start = str(shutil.copytree(project.results / "pretrain" / "model", elsewhere / "base"))
    experiments = {"other": {"data": {"validation": str(project.folder / "corpus" / "a.jsonl")}}}
    experiments["broken"] = {"data": {"chats": str(shutil.copy(project.folder / "my.yaml", elsewhere / "bad.jsonl"))}}
    changes = {"model": None, "tokenizer": None, "pretrain": None, "experiments": experiments}
    project.configure(data={"text": None, "validation": url}, sft={"init": start}, **changes)
    project.build(keep_going=True).snakelm("report")
    page = (project.results / "report.html").read_text()
    assert all(words in page for words in ("Earlier runs", "broken failed in ingest", "init: …/base", "corpus/a.jsonl"))
    for text in (page, *map(Path.read_text, project.results.glob("tables/*"))):
        assert [word for word in ("PRIVATE", "alice", str(project.folder.parent)) if word in text] == []
