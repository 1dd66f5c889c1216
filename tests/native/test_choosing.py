"""Which code runs a stage's steps, and what the stage says of it."""

import logging
import shutil

import pytest
import torch.nn.functional as F
from safetensors.torch import load_file

from pipeline.devices.native import library
from pipeline.errors import UserError
from pipeline.models.dense import network
from pipeline.training.backends import native
from tests.models.families import SMALLEST
from tests.native.models import FAMILIES
from tests.projects import ROOT, edit
from tests.training.interruptions import at_step, crash, resumable


@pytest.fixture(autouse=True)
def verbose(caplog):
    caplog.set_level(logging.INFO, "pipeline")


def kernels(project, stage="pretrain"):
    return project.json(f"{stage}/manifest.json")["kernels"]


def losses(project, stage="pretrain"):
    records = project.metrics(stage)
    return {(one["step"], name): one[name] for one in records for name in one if "loss" in name}


@pytest.mark.parametrize(
    "model",
    [
        {"arch": "qwen3"},
        {"arch": "llama", "kv_heads": 1, "tie_embeddings": True},
        *({"arch": arch, "size": "micro"} | SMALLEST.get(arch, {}) for arch in FAMILIES),
    ],
    ids=lambda model: model["arch"],
)
def test_both_stages_take_the_native_step_and_train_as_pytorch_does(project, model):
    exact = {"precision": "fp32", "log_every": 1}
    pretrain = exact | {"steps": 8, "mask_documents": model["arch"] != "chimera", "batch_size": 2, "grad_accum": 2}
    project.configure(model=model, pretrain=pretrain, sft=exact).build("sft")
    found = {stage: losses(project, stage) for stage in ("pretrain", "sft")}
    assert (kernels(project), kernels(project, "sft")) == ("native", "native")
    for stage in found:
        shutil.rmtree(project.results / ".store" / stage)
    project.configure(pretrain={"kernels": "torch"}, sft={"kernels": "torch"}).build("sft")
    for stage, own in found.items():
        assert kernels(project, stage) == "torch"
        # Rounding may flip a ternary weight.
        assert own == pytest.approx(losses(project, stage), rel=1e-2 if model["arch"] == "chimera" else 1e-3)


@pytest.mark.parametrize(("first", "then"), [("native", "torch"), ("torch", "native")])
def test_a_checkpoint_moves_between_the_two_kinds_of_step(tmp_path, monkeypatch, caplog, first, then):
    straight, moved = (resumable(tmp_path / name, kernels=first, precision="fp32", dropout=0) for name in "ab")
    straight.build("pretrain")
    at_step(monkeypatch, 7, crash)
    with pytest.raises(RuntimeError, match="power cut"):
        moved.build("pretrain")
    moved.configure(pretrain={"kernels": then}).build("pretrain")
    assert "resuming from the checkpoint at step 6" in caplog.text
    assert "which rounds differently" in caplog.text
    assert kernels(moved) == then
    found, expected = (load_file(one.results / "pretrain/ckpt_100/model.safetensors") for one in (moved, straight))
    for name, weight in expected.items():
        assert (found[name] - weight).norm() < 0.01 * weight.norm(), name


def test_without_a_compiler_it_trains_in_pytorch_and_says_so_once(project, monkeypatch, caplog):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(library, "_load", library._load.__wrapped__)
    project.configure(pretrain={"steps": None, "minutes": 0.02}).build("pretrain")
    assert kernels(project) == "torch"
    (notice,) = [message for message in caplog.messages if "compiler" in message]
    assert "training runs in PyTorch, because there is no C++ compiler 'no-such-compiler'" in notice


def test_a_changed_block_trains_in_pytorch(project, monkeypatch, caplog):
    def forward(self, x, norm):
        gate, up = norm.project(x, (self.gate_proj, self.up_proj))
        return self.down_proj(F.gelu(gate) * up)

    monkeypatch.setattr(network.SwiGLU, "forward", forward)
    assert kernels(project.build("pretrain")) == "torch"
    assert "the model's code was changed" in caplog.text


def test_a_large_model_has_one_copy_of_its_gradient_however_many_threads_there_are():
    assert [native.workers_for(5_000_000, threads) for threads in (2, 16, 128)] == [2, 16, 1]
    assert [native.workers_for(135_000_000, threads) for threads in (2, 16)] == [1, 1]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model": {"arch": "torchtitan"}}, "torchtitan models have no native step"),
        ({"device": "cuda"}, "the device is cuda"),
        ({"sft": {"precision": "fp16"}}, "has no fp16"),
        ({"sft": {"compile": True}}, "compile: true"),
    ],
)
def test_asking_for_a_native_step_that_cannot_run_is_refused_before_any_job(project, changes, reason):
    with pytest.raises(UserError, match=f"sft.kernels.*{reason}"):
        project.configure(sft={"kernels": "native"}).configure(**changes).plan()


def test_its_source_is_in_the_key_of_training_but_not_its_comments(project, tmp_path, monkeypatch):
    def keys():
        main = project.plan().main
        return [job.key for job in main.jobs("tokens")], main.job("pretrain").key

    copy = shutil.copytree(ROOT / "pipeline", tmp_path / "pipeline", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr("pipeline.store.code.ROOT", tmp_path)
    header = copy / "devices" / "native" / "products.h"
    before = keys()
    edit(header, "// Matrix products", "// Products")
    assert keys() == before
    edit(header, "HEIGHT = 96", "HEIGHT = 48")
    tokens, pretrain = keys()
    assert tokens == before[0]
    assert pretrain != before[1]


def test_int16_is_the_default_only_in_place_of_an_unnamed_float32_and_trains_alike(project):
    def run(**keys):
        project.configure(pretrain={"steps": 8, "log_every": 1} | keys).build("pretrain")
        return project.json("pretrain/manifest.json"), losses(project)

    default, _ = run()
    assert (default["matmul"] == "int16") == (default["precision"] == "fp32" and native.NativeBackend.int16_pays())
    exact, expected = run(precision="fp32")
    rounded, found = run(precision="fp32", matmul="int16")
    assert (exact["matmul"], rounded["matmul"]) == ("float", "int16")
    assert found != expected
    assert found == pytest.approx(expected, abs=5e-3)
