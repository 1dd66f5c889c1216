import subprocess
import sys

import pytest

from tests.projects import ROOT


def changed(project, **changes):
    before = project.plan().slots
    after = project.configure(**changes).plan().slots
    return {job.stage for slot, job in after.items() if slot not in before or before[slot].key != job.key}


AFTER_SFT = {"sft", "evaluate", "report", "export"}


@pytest.mark.parametrize(
    ("changes", "stages"),
    [
        ({"pretrain": {"batch_size": 2, "grad_accum": 2, "compile": True, "grad_checkpoint": True}}, set()),
        ({"device": "auto", "model": {"layers": 2}}, set()),
        ({"pretrain": {"batch_size": 2}}, {"pretrain"} | AFTER_SFT),
        ({"pretrain": {"eval_every": 3}}, {"pretrain"} | AFTER_SFT),
        ({"seed": 1}, {"pretrain"} | AFTER_SFT),
        ({"data": {"text": {"path": "corpus/*.jsonl", "weight": 2}}}, {"pretrain"} | AFTER_SFT),
        ({"data": {"include_reasoning": True}}, {"chats"} | AFTER_SFT),
        ({"sft": {"seq_len": 128}}, {"chats"} | AFTER_SFT),
        ({"eval": {"max_chats": 1}}, {"evaluate", "report"}),
    ],
)
def test_a_setting_changes_the_keys_of_the_stages_that_read_it(project, changes, stages):
    assert changed(project, **changes) == stages


def test_adding_a_source_reads_only_that_source(project):
    project.configure(data={"text": ["http://127.0.0.1:9/a.jsonl", "corpus"]})
    before = set(project.plan().graph.jobs)
    jobs = project.configure(data={"text": ["chats.jsonl", "http://127.0.0.1:9/a.jsonl", "corpus"]}).plan().graph.jobs
    new = [job for key, job in jobs.items() if key not in before and job.stage in ("ingest", "download", "fingerprint")]
    assert [(job.stage, list(job.files)) for job in new] == [("ingest", ["chats.jsonl"]), ("fingerprint", [])]


@pytest.mark.parametrize(
    "slot", ["ingest text: corpus/*.jsonl", "clean 0", "tokens 0", "pretrain", "evaluate", "report"]
)
def test_a_key_covers_every_module_that_python_really_imports(project, slot):
    plan = project.plan()
    job = plan.slots[slot]
    members = [plan.config.model.module] if slot in ("pretrain", "evaluate") else []
    script = (
        f"import sys, {', '.join([f'pipeline.stages.{job.stage}', *members])}\n"
        "print(*(module.__file__ for name, module in sys.modules.items() if name.startswith('pipeline')))"
    )
    files = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True
    ).stdout.split()
    imported = {file.removeprefix(f"{ROOT}/") for file in files if "/config/" not in file}
    assert len(imported) > 5
    assert imported <= set(job.code)
