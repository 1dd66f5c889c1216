"""Which stored result a job reuses."""

from contextlib import chdir

import pytest

from pipeline.config.base import Settings
from pipeline.config.own_code import load_object
from pipeline.engine.jobs.runner import execute
from pipeline.engine.planning.declarations import Stage
from pipeline.engine.planning.graph import Graph, JobType
from pipeline.store.code import CodeIndex
from pipeline.store.entries import Entry
from pipeline.store.hashing import HashCache
from pipeline.store.jobs import SCRATCH, STORE

WORD_READER = """
from pathlib import Path

def read():
    return Path("words.txt").read_text()
"""


@pytest.mark.parametrize("folder", ["project", "site-packages"])
def test_undoing_an_edit_to_a_file_that_own_code_reads_restores_the_result(tmp_path, monkeypatch, own_modules, folder):
    for name in ("project", "site-packages"):
        (tmp_path / name).mkdir()
    (tmp_path / folder / "word_reader.py").write_text(WORD_READER)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    computed = []

    def run(task):
        computed.append(load_object("word_reader:read")())
        (task.out / "result.txt").write_text(computed[-1])
        return {}

    stage = Stage(name="copy", title="Copy", settings=Settings, run=run)
    job_types = {"copy": JobType("pipeline.version", Settings, (), (), False)}
    with chdir(tmp_path / "project"):
        graph = Graph(job_types, None, HashCache(SCRATCH), CodeIndex(), {})
        job = graph.add("copy", Settings(), {}, {}, ["word_reader"], {}, {})
        entry = Entry.of(STORE, job)
        for words in ("first", "second", "first", "second"):
            (tmp_path / "project" / "words.txt").write_text(words)
            execute(stage, job, entry, 1)
            assert (entry.out / "result.txt").read_text() == words
    assert computed == ["first", "second"]
