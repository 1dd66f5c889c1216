"""Working directories that an earlier release really made, under today's code."""

import socket
import tarfile

import pytest
import torch

import snakelm
from pipeline.store.verifying import verify
from tests.projects import ROOT, Project, edit

pytestmark = pytest.mark.slow
every_release = pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])


def unpacked(release, name, folder):
    with tarfile.open(ROOT / "tests" / "formats" / f"release-{release}" / f"{name}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    (folder / ".snakemake").mkdir(exist_ok=True)
    (folder / ".snakemake" / "snakelm-owner").write_text(socket.gethostname())
    return Project(folder)


@pytest.mark.parametrize("release", ["0.1.0", pytest.param("0.2.0", marks=pytest.mark.end_to_end)])
def test_keep_goes_on_to_the_report_without_training(release, tmp_path):
    project = unpacked(release, "finished", tmp_path)
    models = ("pretrain", "sft", "dpo", "experiments/slow/dpo")
    before = [project.weights(name) for name in models]
    scores = project.json("eval/metrics.json")
    project.configure(keep="dpo")
    ran = project.snakemake().stages if release == "0.2.0" else project.build().computed
    assert ran == {"evaluate", "report"}
    assert [project.weights(name) for name in models] == before
    assert project.json("eval/metrics.json")["dpo"]["chat_loss"] == pytest.approx(scores["dpo"]["chat_loss"], rel=1e-4)
    assert project.pending() == set()
    project.snakelm("prune", "--yes")
    assert verify(project.results).problems == []
    assert project.configure(dpo={"beta": 0.3}).build("dpo").computed & {"pretrain", "sft", "dpo"} == {"dpo"}


@every_release
def test_without_keep_it_says_what_it_will_retrain_and_how_to_avoid_that(release, tmp_path):
    project = unpacked(release, "finished", tmp_path)
    notices = project.notices()
    assert f"snakelm changed from {release} to" in notices
    assert notices.count(" changed from ") == notices.count("snakelm changed from ")  # No setting is blamed.
    for stage in ("pretrain", "sft", "dpo"):
        assert (
            f"{stage}: will restart from step 0. Its settings and data are the same, so `--config keep={stage}`"
            in notices
        )
    assert not {"pretrain", "sft"} & project.configure(keep="sft").pending()


@pytest.mark.parametrize(
    ("release", "stage", "keep"),
    [
        ("0.1.0", "pretrain", "pretrain"),
        ("0.1.0", "sft", "sft"),
        ("0.2.0", "pretrain", None),
        ("0.2.0", "sft", "sft"),
        ("0.2.0", "rl", "rl"),
    ],
)
def test_an_unfinished_run_resumes(release, tmp_path, caplog, stage, keep):
    caplog.set_level("INFO", "pipeline")
    project = unpacked(release, f"killed-in-{stage}", tmp_path).configure(keep=keep).build(stage)
    assert "resuming from the checkpoint at step 50" in caplog.text
    assert project.computed & {"pretrain", "sft", "rl"} == {stage}
    assert project.metrics(stage)[-1]["step"] == 150


@every_release
def test_keep_recognises_every_kind_of_stored_run(release, tmp_path):
    """This folder has the job files and the manifests of many variants, and none of their outputs."""
    plan = unpacked(release, "variants", tmp_path).configure(keep="sft").plan()
    assert len(plan.runs) > 10
    assert [job.slot for run in plan.runs.values() for job in run.training.values() if not job.kept] == []


def test_keep_finds_a_run_whose_size_auto_left_the_vocabulary_alone(tmp_path):
    project = unpacked("0.1.0", "variants", tmp_path)
    for path in project.results.glob(".store/tokenizer/*/job.json"):
        path.write_text(path.read_text().replace('"vocab_size": 400', '"vocab_size": "auto"'))
    edit(project.folder / "my.yaml", "\ntokenizer:\n  vocab_size: 400", "")
    run = project.configure(keep="sft").plan().runs["auto"]
    assert all(job.kept for job in run.training.values())


@pytest.mark.parametrize(("name", "stage"), [("hub-lora", "sft"), ("rl", "rl")])
def test_keep_scores_a_lora_or_rl_model_as_its_release_did(tmp_path, name, stage):
    project = unpacked("0.2.0", name, tmp_path)
    weights = project.weights(stage)
    before = project.json("eval/metrics.json")[stage]
    assert project.configure(keep=stage).build().computed == {"evaluate", "report"}
    assert project.weights(stage) == weights
    after = project.json("eval/metrics.json")[stage]
    assert after["chat_loss"] == pytest.approx(before["chat_loss"], rel=1e-4)
    assert after.get("reward") == before.get("reward")
    assert verify(project.results).problems == []


def test_a_lora_snapshot_of_a_release_loads_on_its_base(tmp_path, monkeypatch):
    project = unpacked("0.2.0", "hub-lora", tmp_path)
    monkeypatch.chdir(project.folder)
    tokens = torch.arange(20, 30)[None]
    base, snapshot = (snakelm.load(name).saved.model.logits(tokens) for name in ("base", "results/sft/ckpt_50"))
    assert 0 < (snapshot - base).abs().max() < 0.1 * base.abs().max()


def test_a_run_of_a_release_can_be_continued(tmp_path):
    project = unpacked("0.2.0", "finished", tmp_path)
    run = "pretrain-" + project.json("pretrain/manifest.json")["key"][:8]
    project.configure(pretrain={"steps": 20, "continue_from": run}).build("pretrain")
    assert project.json("pretrain/manifest.json")["continued_from"] == {"id": run, "step": 5}
