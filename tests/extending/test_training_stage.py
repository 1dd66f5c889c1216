"""The training stage that docs/development.md adds, with one module, one entry and one rule."""

import json

import pytest
import yaml

from tests.extending.manual import Checkout, code_blocks
from tests.projects import pairs, write_jsonl


@pytest.mark.slow
@pytest.mark.end_to_end
def test_a_new_training_stage_trains_and_everything_after_it_follows(finished):
    module, entry, rule, section = code_blocks("Adding a training stage")
    checkout = Checkout(finished)
    checkout.write("pipeline/stages/train/focal.py", module)
    checkout.insert_before("pipeline/config/training_stages.py", r'^ +TrainingStage\(\n +name="dpo"', entry)
    checkout.append("rules/train.smk", rule)
    finished.configure(**yaml.safe_load(section))

    write_jsonl(finished.folder / "pairs.jsonl", pairs(10))
    dpo_only = finished.dry_run("results/dpo/model/config.json", "--config", "data={preferences: pairs.jsonl}")
    assert {"focal", "reference", "dpo"} <= dpo_only.stages

    result = finished.snakemake()
    assert result.stages == {"focal", "evaluate", "report"}
    first, *_, last = finished.metrics("focal")
    assert last["step"] == 10
    assert last["val_focal"] < first["val_focal"] < first["val_loss"]
    scores = finished.json("eval/metrics.json")
    assert first["val_loss"] == pytest.approx(scores["sft"]["chat_loss"], rel=0.02)
    assert scores["focal"]["chat_loss"] < scores["sft"]["chat_loss"]

    summary = result.output.partition("Run focal-")[2]
    assert f"chat loss {scores['focal']['chat_loss']:.3f}" in summary
    assert "chat results/focal/model" in summary
    assert "Focal fine-tuning took the chat loss from" in (finished.results / "report.html").read_text()
    assert json.loads((finished.results / "focal/model/config.json").read_text())["snakelm"]["training"]["chat"]
