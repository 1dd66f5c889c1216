"""What enters the key of a job."""

import json
from pathlib import Path

import pytest

from pipeline.store.entries import Entry
from pipeline.store.jobs import STORE
from tests.projects import ROOT, edit


def stages_with_new_keys(project, **changes):
    before = project.plan().slots
    after = project.configure(**changes).plan().slots
    return {job.stage for slot, job in after.items() if slot not in before or before[slot].key != job.key}


FROM_SFT_ON = {"sft", "evaluate", "report", "export"}


@pytest.mark.parametrize(
    ("changes", "stages"),
    [
        ({"pretrain": {"batch_size": 2, "grad_accum": 2, "compile": True, "grad_checkpoint": True}}, set()),
        ({"device": "auto", "model": {"layers": 2}}, set()),
        ({"pretrain": {"batch_size": 2}}, {"pretrain"} | FROM_SFT_ON),
        ({"pretrain": {"eval_every": 3}}, {"pretrain"} | FROM_SFT_ON),
        ({"seed": 1}, {"pretrain"} | FROM_SFT_ON),
        ({"data": {"text": {"path": "corpus/*.jsonl", "weight": 2}}}, {"pretrain"} | FROM_SFT_ON),
        ({"data": {"chat_validation_fraction": 0.1}}, {"holdout", "scan", "chats"} | FROM_SFT_ON),
        ({"sft": {"seq_len": 128}}, {"chats"} | FROM_SFT_ON),
        ({"eval": {"max_chats": 1}}, {"evaluate", "report"}),
        ({"model": {"grammar": {"mode": "balanced"}}}, {"evaluate", "report"}),
        ({"pretrain": {"muon_sinkhorn": {"momentum": 0.5}}, "custom": {"mine": [1]}}, set()),
    ],
)
def test_a_setting_changes_the_keys_of_the_stages_that_read_it(project, changes, stages):
    assert stages_with_new_keys(project, **changes) == stages


def test_adding_a_source_reads_only_that_source(project):
    project.configure(data={"text": ["http://127.0.0.1:9/a.jsonl", "corpus"]})
    before = set(project.plan().graph.jobs)
    jobs = project.configure(data={"text": ["chats.jsonl", "http://127.0.0.1:9/a.jsonl", "corpus"]}).plan().graph.jobs
    new = [job for key, job in jobs.items() if key not in before and job.stage in ("ingest", "download", "fingerprint")]
    assert [(job.stage, list(job.files)) for job in new] == [("ingest", ["chats.jsonl"]), ("fingerprint", [])]


TRACE = """
import gc, inspect, json, sys
from pathlib import Path
from pipeline.stages.planning.registry import the_pipeline
from pipeline.store.entries import Entry
from pipeline.engine.jobs.runner import task_of

def note(frame, event, _):
    if event == "call" and frame.f_code.co_flags & inspect.CO_OPTIMIZED:  # A function, and no module or class body.
        called.add(frame.f_code.co_filename)

files_by_job = []
for folder in sys.argv[1:]:
    entry = Entry(Path(folder))
    job = entry.job()
    entry.out.rename(entry.folder / "first out")
    entry.out.mkdir()
    entry.work.mkdir()
    stage = the_pipeline().stages[job.stage]
    task = task_of(stage, job, entry, 1)
    gc.collect()  # Or a finaliser of the job before would count for this one.
    called = set()
    sys.setprofile(note)
    stage.run(task)
    sys.setprofile(None)
    files_by_job.append(sorted(called))
print(json.dumps(files_by_job))
"""


def is_unkeyed(name):
    """The module says so, or a package around it."""
    packages = [ROOT / folder / "__init__.py" for folder in Path(name).parents[:-1]]
    return any("KEYED = False" in path.read_text() for path in (ROOT / name, *packages))


def test_a_key_covers_every_file_whose_functions_really_run_unless_it_says_that_it_is_unkeyed(finished):
    """A new process runs the jobs, because this one has cached the results of some functions."""
    planned = finished.plan().slots
    jobs = [planned[slot] for slot in ("ingest text: corpus/*.jsonl", "clean 0", "chats", "sft", "evaluate", "report")]
    output = finished.python(TRACE, *(Entry.of(finished.folder / STORE, job).folder for job in jobs)).output
    for job, files in zip(jobs, json.loads(output.splitlines()[-1]), strict=True):
        ran = {file.removeprefix(f"{ROOT}/") for file in files if file.startswith(f"{ROOT}/pipeline/")}
        assert len(ran & set(job.code)) > 3, job.stage
        assert [name for name in ran - set(job.code) if not is_unkeyed(name)] == [], job.stage


def test_keep_holds_on_to_a_model_when_a_setting_is_added(finished):
    code = finished.copy_code()
    edit(code / "pipeline/config/training.py", "    must_improve: bool", "    added: int = 1\n    must_improve: bool")
    result = finished.dry_run()
    assert {"pretrain", "sft"} <= result.stages and "--config keep=sft" in result.output
    assert " changed from " not in result.output
    assert not {"pretrain", "sft"} & finished.dry_run("--config", "keep=sft").stages
