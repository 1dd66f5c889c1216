"""Training stages, run in this process."""

import logging
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file

from pipeline.errors import UserError
from pipeline.training.plan import shortcuts
from tests.models.families import ARCHS
from tests.projects import needs_program
from tests.training.interruptions import at_step, crash, resumable, stop, untimed

pytestmark = pytest.mark.usefixtures("precision")
in_one_precision = pytest.mark.parametrize("precision", ["fp32"], indirect=True)
"""For a behaviour that the precision has no part in. The other tests run in both."""
SHORTCUTS = {"count_init": True, "short_rows": 0.5, "sampled_softmax": 0.8, "mask_documents": True}


@pytest.fixture(autouse=True)
def verbose(caplog):
    caplog.set_level(logging.INFO, "pipeline")


def families(archs):
    """Emulated bf16 takes minutes for the two largest families. The contract tests cover those in bf16."""
    cases = [(arch, "fp32") for arch in archs] + [(arch, "bf16") for arch in archs if arch in ("qwen3", "moth", "luna")]
    return pytest.mark.parametrize(("arch", "precision"), cases, indirect=["precision"])


@families(ARCHS)
def test_a_resumed_run_is_bit_identical(tmp_path, monkeypatch, caplog, arch):
    straight, broken = resumable(tmp_path / "a", arch).build("sft"), resumable(tmp_path / "b", arch)
    for result, step, action in (("pretrain", 4, stop), ("pretrain", 10, crash), ("sft", 4, crash)):
        at_step(monkeypatch, step, action)
        with pytest.raises((UserError, RuntimeError), match=r"stopped by SIGUSR1, and saved step 5|power cut"):
            broken.build(result)
        assert len(list(broken.results.glob(f".store/{result}/*/work/checkpoints/*"))) <= 2
        if step == 10:
            broken.build("pretrain")
    broken.build("sft")
    assert [line.split()[-1] for line in caplog.messages if "resuming" in line] == ["5", "9", "3"]
    for stage, snapshot in (("pretrain", "ckpt_30"), ("sft", "ckpt_60")):
        assert broken.metrics(stage)[-1]["epoch"] > 1
        assert untimed(broken.metrics(stage)) == untimed(straight.metrics(stage))
        for folder in ("model", snapshot, "ckpt_100"):
            assert broken.weights(stage, folder) == straight.weights(stage, folder)


@pytest.mark.parametrize(
    ("keys", "precision"),
    [
        pytest.param(SHORTCUTS, "fp32", id="shortcuts-fp32"),
        pytest.param(SHORTCUTS, "bf16", id="shortcuts-bf16"),
        pytest.param(SHORTCUTS | {"kernels": "torch"}, "fp32", id="shortcuts-torch"),
        pytest.param({"compile": True}, "bf16", id="compiled-bf16"),
    ],
    indirect=["precision"],
)
def test_resuming_is_bit_identical_on_the_fast_paths_too(tmp_path, monkeypatch, keys):
    if "compile" in keys:
        needs_program("g++")
    straight, broken = resumable(tmp_path / "a", **keys).build("pretrain"), resumable(tmp_path / "b", **keys)
    at_step(monkeypatch, 4, crash)
    with pytest.raises(RuntimeError, match="power cut"):
        broken.build("pretrain")
    assert broken.build("pretrain").weights("pretrain", "ckpt_100") == straight.weights("pretrain", "ckpt_100")
    assert straight.json("pretrain/manifest.json")["compiled"] == ("compile" in keys)


@in_one_precision
def test_a_damaged_checkpoint_is_reported_and_the_one_before_is_used(tmp_path, monkeypatch, caplog):
    straight, broken = resumable(tmp_path / "a").build("pretrain"), resumable(tmp_path / "b")
    at_step(monkeypatch, 10, crash)
    with pytest.raises(RuntimeError):
        broken.build("pretrain")
    newest = max(broken.results.glob(".store/pretrain/*/work/checkpoints/*"))
    newest.write_bytes(newest.read_bytes()[:-1] + b"?")
    assert broken.build("pretrain").weights("pretrain") == straight.weights("pretrain")
    assert f"{newest.name} is damaged" in caplog.text
    assert "resuming from the checkpoint at step 6" in caplog.text


@pytest.mark.parametrize(("length", "steps"), [({"steps": 7}, 7), ({"tokens": 1000}, 8)])
def test_the_length_is_set_in_steps_or_tokens(project, precision, length, steps):
    records = project.configure(pretrain=length).build("pretrain").metrics("pretrain")
    assert [(record["step"], record["tokens"]) for record in records] == [(0, 0), (5, 640), (steps, steps * 128)]
    assert records[0]["val_loss"] == pytest.approx(math.log(400), abs=0.01)
    assert project.json("pretrain/manifest.json")["precision"] == precision
    assert records[-1]["val_ppl"] == pytest.approx(math.exp(records[-1]["val_loss"]))


@in_one_precision
def test_with_no_length_a_small_corpus_gets_four_epochs(project, caplog):
    project.configure(pretrain={"steps": None, "batch_size": 64}).build("pretrain")
    assert project.metrics("pretrain")[-1]["epoch"] == 4
    assert "4 epochs over the data. Expected time" in caplog.text
    assert "Warning" not in caplog.text


@in_one_precision
def test_the_best_weights_are_kept_and_many_epochs_are_warned_of(project, caplog):
    text = {"path": "corpus", "max_documents": 4}
    unguarded = {"steps": 200, "eval_every": 10, "dropout": 0, "weight_decay": 0}
    project.configure(data={"text": text}, pretrain=unguarded).build("pretrain")
    best = min((record for record in project.metrics("pretrain") if "val_loss" in record), key=lambda r: r["val_loss"])
    assert 0 < best["step"] < 200
    assert project.json("pretrain/model/config.json")["snakelm"]["training"]["step"] == best["step"]
    assert project.weights("pretrain") != project.weights("pretrain", "ckpt_100")
    assert "epochs over the same data will memorise it" in caplog.text


@in_one_precision
def test_a_run_that_never_beats_step_0_is_warned_of(project, caplog):
    project.configure(pretrain={"lr": 30.0, "steps": 3}).build("pretrain")
    assert "never beat step 0" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pretrain": {"batch_size": 4096}}, "too small for one batch of 4096"),
        ({"pretrain": {"lr": 1e30, "optimizer": "sgd", "grad_clip": 0, "weight_decay": 1}}, "not finite by step"),
        ({"device": "cuda:99"}, "finds no 'cuda:99'"),
    ],
)
def test_a_run_that_cannot_work_stops_and_leaves_no_model(project, changes, message):
    with pytest.raises(UserError, match=message):
        project.configure(**changes).build("pretrain")
    assert not list(project.results.rglob("model.safetensors"))


@in_one_precision
def test_running_out_of_memory_names_a_split_that_keeps_the_batch(project, monkeypatch):
    at_step(monkeypatch, 0, lambda: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(UserError, match=r"pretrain.batch_size: 3 and pretrain.grad_accum: 6"):
        project.configure(pretrain={"batch_size": 9, "grad_accum": 2}).build("pretrain")


@in_one_precision
def test_without_a_compiler_training_is_eager_with_a_notice(project, monkeypatch, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert (
        not project.configure(pretrain={"compile": True}).build("pretrain").json("pretrain/manifest.json")["compiled"]
    )
    assert "lacks a C++ compiler" in caplog.text


def test_count_init_starts_a_run_near_the_bigram_entropy(project, monkeypatch):
    monkeypatch.setattr(shortcuts, "SHORTCUT_TOKENS", (0, math.inf))
    project.configure(pretrain={"steps": 60, "lr": 1e-9}).build("pretrain")
    records = project.metrics("pretrain")
    assert records[0]["val_loss"] > 5.9
    assert records[-1]["val_loss"] < 3.5


def test_init_takes_the_weights_and_the_tokenizer_with_fresh_counters(project):
    finished = project.build("pretrain")
    best = finished.json("pretrain/manifest.json")["best_val_loss"]
    with pytest.raises(UserError, match="Copy it first"):
        finished.configure(pretrain={"init": "results/pretrain/model"}).plan()
    shutil.copytree(finished.results / "pretrain" / "model", finished.folder / "start")
    first = finished.configure(pretrain={"init": "start", "steps": 3}).build("pretrain").metrics("pretrain")[0]
    assert (first["step"], first["tokens"], first["val_loss"]) == (0, 0, pytest.approx(best))
    assert "model.safetensors" in finished.json("pretrain/manifest.json")["files"]
    with pytest.raises(UserError, match=r"has model.width = 64"):
        finished.configure(model={"width": 128}).plan()


@in_one_precision
def test_sft_init_needs_no_text_and_scores_the_starting_model(project):
    finished = project.build("sft")
    expected = load_file(finished.results / "sft" / "model" / "model.safetensors")
    shutil.copytree(finished.results / "pretrain" / "model", finished.folder / "start")
    finished.configure(data={"text": None}, sft={"init": "start"}).build()
    torch.testing.assert_close(load_file(finished.results / "sft" / "model" / "model.safetensors"), expected)
    assert list(finished.json("eval/metrics.json")) == ["start", "sft"]
    assert not (finished.results / "pretrain" / "model").exists()


@families([arch for arch in ARCHS if arch not in ("qwen3", "chimera")])
def test_each_family_runs_the_whole_workflow_by_a_change_of_config_alone(project, arch):
    project.configure(model={"arch": arch, "size": "micro"}, pretrain={"grad_accum": 1, "optimizer": "muon"})
    scores = project.build().json("eval/metrics.json")
    assert scores["pretrain"]["loss"] < 0.9 * project.metrics("pretrain")[0]["val_loss"]
    assert scores["sft"]["chat_loss"] < scores["pretrain"]["chat_loss"]
    assert scores["sft"]["chats_answered"] > 0
    assert f"A {arch} model" in (project.results / "report.html").read_text()
