"""The JAX back end, for real, on two host devices."""

import copy
import dataclasses
import shutil

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import yaml
from safetensors.torch import load_file
from torch.testing import assert_close
from torchtitan.models.qwen3 import qwen3_configs
from transformers import AutoModelForCausalLM

from pipeline.data.batch import Batch
from pipeline.devices.jax_devices import start_jax
from pipeline.errors import UserError
from pipeline.models.folders import load_model
from pipeline.models.loss import logit_loss
from pipeline.training.backends.jax_backend import JaxBackend, _reach
from pipeline.training.backends.shapes import Shapes
from pipeline.training.objectives import distillation, preference
from tests.models.families import backend_for, tiny, uneven_batch
from tests.projects import ROOT, Project, pairs, write_jsonl
from tests.rl.projects import with_problems
from tests.training.interruptions import at_step, crash, resumable, untimed


@pytest.fixture(scope="module", autouse=True)
def compile_cache(tmp_path_factory):
    """A resumed run compiles the same programs again."""
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("compiled")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def on_jax(model, optimizer="sgd", *, devices=2, precision="fp32", platform="cpu", **options):
    runtime = start_jax("jax:cpu", precision, 1)
    runtime = dataclasses.replace(runtime, devices=runtime.devices[:devices], platform=platform)
    assert len(runtime.devices) == devices
    return backend_for(model, optimizer, kind=JaxBackend, runtime=runtime, **options)


def packed(step):
    return dataclasses.replace(uneven_batch(step % 3), documents=np.arange(16)[None].repeat(4, 0) // (5 + step % 4))


def losses(backend, steps=20, batches=packed):
    figures = [backend.update(step, batches(step), 1 - step / 40) for step in range(steps)]
    return [float(one[name]) for one in figures for name in ("loss", "grad_norm")] + [
        backend.evaluate([batches(7)])["loss"]
    ]


@pytest.mark.parametrize(
    ("arch", "keys", "optimizer"),
    [("qwen3", {"kv_heads": 1}, "sgd"), ("llama", {"tie_embeddings": True}, "adamw"), ("torchtitan", {}, "sgd")],
)
def test_pytorch_and_one_and_two_jax_devices_agree_over_20_steps(arch, keys, optimizer):
    options = {"micro_tokens": 32, "grad_clip": 1.0}
    expected = losses(backend_for(tiny(arch, **keys)[0], optimizer, **options))
    assert expected[-3] < expected[0]
    for devices in (1, 2):
        backend = on_jax(tiny(arch, **keys)[0], optimizer, devices=devices, **options)
        assert losses(backend) == pytest.approx(expected, abs=1e-3, rel=1e-3)
        assert backend._step._cache_size() == 1


def test_pytorch_and_jax_agree_on_soft_targets_and_early_exits():
    def soft(step):
        batch = packed(step).with_soft_targets(3)
        batch.extras["soft_ids"][..., 1:] = np.random.default_rng(step).integers(300, size=(4, 16, 2))
        batch.extras["soft_probabilities"][:] = batch.extras["soft_probabilities"][..., :1] * [0.5, 0.3, 0.2]
        return batch.with_extras(early_exits=batch.inputs % 2 == 0)

    options = {"micro_tokens": 32, "objective": distillation(1.5)}
    expected = losses(backend_for(tiny("qwen3")[0], **options), 6, soft)
    assert losses(on_jax(tiny("qwen3")[0], **options), 6, soft) == pytest.approx(expected, abs=1e-3, rel=1e-3)


@pytest.mark.parametrize("arch", ["qwen3", "lfm2"])
def test_long_packed_rows_attend_in_bands_and_cut_rows_keep_their_loss(arch):
    rows = np.random.default_rng(0).integers(300, size=(2, 401))
    batch = Batch(rows[:, :-1], rows[:, 1:].copy(), np.arange(400)[None].repeat(2, 0) // [[110], [37]])
    batch.targets[:, 350:] = -100
    expected = losses(backend_for(tiny(arch)[0], micro_tokens=800), 2, lambda _: batch)
    backend = on_jax(tiny(arch)[0], micro_tokens=800, shapes=Shapes("cut", [64, 360]))
    assert (_reach(batch), backend._stacked(batch)["inputs"].shape) == (128, (1, 2, 360))
    assert losses(backend, 2, lambda _: batch) == pytest.approx(expected, rel=1e-4)


def test_a_step_shards_the_batch_and_donates_the_old_state():
    backend = on_jax(tiny("qwen3")[0], "adamw")
    assert {shard.data.shape for shard in backend._stacked(packed(0))["inputs"].addressable_shards} == {(1, 2, 16)}
    old = jax.tree.leaves((backend._weights, backend._moments))
    backend.update(0, packed(0), 1.0)
    assert all(array.is_deleted() for array in old)


def test_optax_s_muon_moves_each_matrix_as_ours_does():
    moves = []
    for make in (backend_for, on_jax):
        backend = make(tiny("qwen3")[0], "muon")
        before, rows = copy.deepcopy(backend.weights()), np.random.default_rng(0).integers(300, size=(16, 17))
        backend.update(0, Batch(rows[:, :-1], rows[:, 1:]), 1.0)
        moves.append({name: (weight - before[name]).flatten() for name, weight in backend.weights().items()})
    for name, ours in moves[0].items():
        assert float(F.cosine_similarity(ours, moves[1][name], dim=0)) > 0.9, name
        assert float(moves[1][name].norm() / ours.norm()) == pytest.approx(1, abs=0.25), name


def test_bf16_recomputation_and_the_form_for_tenstorrent_follow_the_plain_step():
    expected = losses(on_jax(tiny("qwen3")[0]), 2)
    backend = on_jax(tiny("qwen3")[0], platform="tt", grad_checkpoint=True)
    assert losses(backend, 2) == pytest.approx(expected, rel=1e-5)
    assert backend._options.loss_form == "one_hot"
    rough = on_jax(tiny("qwen3")[0], precision="bf16")
    text = rough._score.lower(rough._weights, rough._buffers, rough._stacked(packed(0)), reach=16).as_text()
    assert all("xf32>" not in line for line in text.splitlines() if "dot_general" in line and "batching" not in line)
    assert 0 < np.abs(np.divide(losses(rough, 2), expected) - 1).max() < 0.03


@pytest.mark.parametrize("one_hot", [False, True])
def test_the_plain_losses_equal_cross_entropy(one_hot):
    logits, targets = (30 * torch.randn(4, 16, 300)).requires_grad_(), torch.from_numpy(uneven_batch().targets)
    expected, ours = F.cross_entropy(logits.mT, targets, reduction="none"), logit_loss(logits, targets, one_hot=one_hot)
    assert_close(ours.nll_BT, expected)
    assert_close(*(torch.autograd.grad(loss, logits)[0] for loss in (ours.total, expected.sum())))


def test_dropout_follows_the_step_and_dpo_runs_too():
    backend = on_jax(tiny("qwen3", dropout=0.5)[0])
    first, again, other = (float(backend.update(step, packed(0), 0.0)["loss"]) for step in (0, 0, 1))
    assert first == again != other

    def scored(step):
        return (
            dataclasses.replace(
                uneven_batch(step)[1:], extras={"reference": np.float32([-12, -65, -90])}, rows_per_example=2
            )
            .padded(4)[:2]
            .padded(4)
        )

    ours, theirs = (make(tiny("qwen3")[0], objective=preference(0.1)) for make in (backend_for, on_jax))
    assert losses(theirs, 3, scored) == pytest.approx(losses(ours, 3, scored), rel=1e-3)


def test_both_stages_resume_exactly_and_keep_a_tied_matrix_tied(tmp_path, monkeypatch):
    straight, broken = (
        resumable(tmp_path / name).configure(
            device="jax:cpu", model={"tie_embeddings": True}, sft={"precision": "fp32"}
        )
        for name in "ab"
    )
    for stage in ("pretrain", "sft"):
        at_step(monkeypatch, 4, crash, [JaxBackend])
        with pytest.raises(RuntimeError, match="power cut"):
            broken.build(stage)
    for project in (straight, broken):
        project.build("sft")
    assert broken.weights("sft", "ckpt_100") == straight.weights("sft", "ckpt_100")
    assert untimed(broken.metrics("pretrain")) == untimed(straight.metrics("pretrain"))
    assert straight.json("sft/manifest.json")["device"] == "jax:cpu × 2"
    assert "lm_head.weight" not in load_file(straight.results / "sft" / "model" / "model.safetensors")
    theirs, row = AutoModelForCausalLM.from_pretrained(straight.results / "sft" / "model"), torch.arange(20)[None]
    assert theirs.lm_head.weight is theirs.model.embed_tokens.weight
    assert_close(
        theirs(row).logits, load_model(straight.results / "sft" / "model").model.logits(row), atol=1e-4, rtol=1e-4
    )

    # Each back end goes on from the other's model, and starts at the loss that the other measured.
    for number, (device, parent) in enumerate((("cpu", straight), ("jax:cpu", None))):
        folder = (parent.results if parent else tmp_path / "0" / "results") / "sft" / "model"
        best = yaml.safe_load((folder / "config.json").read_text())["snakelm"]["training"]["val_loss"]
        other = resumable(tmp_path / str(number)).configure(
            device=device, sft={"init": str(folder), "steps": 2, "precision": "fp32"}
        )
        assert other.build("sft").metrics("sft")[0]["val_loss"] == pytest.approx(best, abs=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": {"arch": "chimera"}}, "chimera models cannot run on JAX"),
        ({"processes": 2}, "JAX takes all its devices in one process"),
        ({"sft": {"optimizer": "mezo"}}, "sft.optimizer: JAX has muon, adamw and sgd"),
        ({"pretrain": {"sampled_softmax": 0.5}}, "doesn't work with jax"),
    ],
)
def test_what_jax_cannot_do_is_refused_before_any_job(project, changes, message):
    with pytest.raises(UserError, match=message):
        project.configure(device="jax:cpu", **changes).plan()


@pytest.mark.parametrize(
    ("device", "remedy"), [("tt", "PJRT_NAMES_AND_LIBRARY_PATHS"), ("tpu", "jax.tpu"), ("gpu", "cuda")]
)
def test_an_absent_platform_names_the_remedy(device, remedy):
    with pytest.raises(UserError, match=f"finds no '{device}' platform.*{remedy}"):
        start_jax(f"jax:{device}", "auto", 1)


def test_dpo_s_reference_is_scored_on_jax_too(project):
    write_jsonl(project.folder / "pairs.jsonl", pairs(12))
    dpo = {"steps": 1, "batch_size": 3, "precision": "bf16"}
    project.configure(device="jax:cpu", data={"preferences": "pairs.jsonl"}, dpo=dpo).build("dpo")
    assert project.metrics("dpo")[0]["val_loss"] == pytest.approx(np.log(2), abs=1e-4)


def test_rl_on_jax_samples_rollouts_with_the_weights_of_each_step(project, tmp_path):
    with_problems(project, steps=3, optimizer="sgd", lr=0.5, precision="fp32", kl=0.1).build("sft")
    shutil.copytree(project.results / "sft/model", tmp_path / "start")
    expected = project.configure(rl={"init": str(tmp_path / "start")}).build("rl").metrics("rl")[1:]
    found = project.configure(device="jax:cpu").build("rl").metrics("rl")[1:]
    for key in ("reward", "entropy", "kl"):
        assert [record[key] for record in found] == pytest.approx([record[key] for record in expected], abs=1e-4)
    assert found[-1]["kl"] > 5e-4


@pytest.mark.slow
def test_the_acceptance_run_passes_and_can_fail(tmp_path):
    project = Project.create(tmp_path)
    (tmp_path / "my.yaml").write_text((ROOT / "config" / "torchtitan-jax.yaml").read_text())
    project.snakemake("results/pretrain/model")
    records = project.metrics("pretrain")
    assert records[-1]["step"] == 20
    assert project.json("pretrain/model/config.json")["vocab_size"] == qwen3_configs["debugmodel"]("flex").vocab_size
    assert project.json("pretrain/manifest.json")["settings"]["pretrain"]["grad_clip"] == 0
    assert {(record["lr"]) for record in records[1:]} == {0.05}
    assert records[-1]["val_loss"] < records[0]["val_loss"] - 0.5
    with pytest.raises(UserError, match="must_improve: the validation loss did not fall"):
        project.configure(model={"layers": 1}, pretrain={"lr": 100, "steps": 1}).build("pretrain")


def test_tenstorrent_runs_without_the_shardy_partitioner(monkeypatch):
    hosts = jax.devices("cpu")
    monkeypatch.setattr(jax, "devices", lambda _: hosts)
    runtime = start_jax("jax:tt", "auto", 1)
    assert (runtime.precision, jax.config.jax_use_shardy_partitioner) == ("bf16", False)
    start_jax("jax:cpu", "auto", 1)
    assert jax.config.jax_use_shardy_partitioner
