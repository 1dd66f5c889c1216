"""What a preset starts as, and what a saved folder keeps of it."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import snakelm
from pipeline.config.families import FAMILIES, family, model_settings
from pipeline.models.base import build_model
from pipeline.models.folders import TrainingInfo, load_model, save_model
from tests.models.families import ARCHS, smallest, tokenizer_for, tokens
from tests.models.foreign import foreign_folder

PRESETS = [{"arch": arch, "size": size} for arch in FAMILIES for size in family(arch).presets]
PRESETS += [{"arch": "torchtitan", "flavor": flavor} for flavor in ("0.6B", "4B", "8B")]  # The last is untied.
PRESETS += [{"arch": "qwen3", "width": width, "tie_embeddings": True} for width in (128, 2048)]
# The width decides the size of the first logits, so it stays.
SHRUNK = {
    "moth": {"layers": 2, "engram_rows_per_head": 100},
    "chimera": {"layers": 3, "heads": 2, "intermediate_size": 64},
    "torchtitan": {"layers": 1},
}


def case(keys):
    marks = [pytest.mark.slow] if model_settings(keys).width > 768 else []
    return pytest.param(keys, id="-".join(map(str, keys.values())), marks=marks)


@torch.no_grad()
@pytest.mark.parametrize("keys", [case(keys) for keys in PRESETS if keys["arch"] in ARCHS])
def test_every_preset_starts_near_a_uniform_guess(keys):
    tokenizer = tokenizer_for(keys["arch"])
    torch.manual_seed(0)
    model = build_model(model_settings(keys | SHRUNK.get(keys["arch"], {"layers": 1})), tokenizer).eval()
    row = tokens(tokenizer, 65)
    losses = model(row[:, :-1], None, row[:, 1:])
    of_ids = losses.extras.get("loss_syllable", losses.total) / 64
    assert float(of_ids) == pytest.approx(math.log(tokenizer.vocab_size), abs=0.3)


@pytest.mark.slow
def test_a_saved_folder_brings_the_recipe_of_its_preset(project):
    shape = {"arch": "moth", "size": "112m", "layers": 2, "width": 64, "engram_rows_per_head": 100, "max_seq_len": 512}
    project.configure(model=shape, pretrain={"steps": 2, "grad_accum": 1}).build("pretrain")
    start = shutil.copytree(project.results / "pretrain" / "model", project.folder / "start")
    (project.folder / "my.yaml").write_text("data: {chats: chats.jsonl}\nsft: {init: start}")

    def recipe():
        sft = project.plan().config.sft
        return sft.optimizer, sft.lr, sft.warmup, sft.decay_fraction, sft.epochs, sft.rows, sft.seq_len

    assert recipe() == ("muon_sinkhorn", 3e-4, 20, 0.25, 1, 16, 512)
    # A folder of the first release names no preset, and is known by its shape.
    config = json.loads((start / "config.json").read_text())
    config["snakelm"]["model"] = model_settings({"arch": "moth", "size": "112m"}).dump(without={"size"})
    (start / "config.json").write_text(json.dumps(config))
    assert recipe() == ("muon_sinkhorn", 3e-4, 20, 0.25, 1, 16, 2048)
    assert project.configure(sft={"lr": 1e-5}).plan().config.sft.lr == 1e-5


@pytest.mark.parametrize("arch", [arch for arch in ARCHS if arch != "llama"])
def test_every_family_can_be_saved_in_bf16_at_half_the_size_and_is_loaded_in_float32(tmp_path, arch):
    model, tokenizer = smallest(arch)
    for precision in ("fp32", "bf16"):
        training = TrainingInfo("pretrain", 1, 1, 1.0, 32, None, precision)
        save_model(tmp_path / precision, model, model.trained_state(), tokenizer, training)
    whole, half = (tmp_path / precision / "model.safetensors" for precision in ("fp32", "bf16"))
    rounded = {name: one.bfloat16() if one.is_floating_point() else one for name, one in load_file(whole).items()}
    torch.testing.assert_close(load_file(half), rounded, atol=0, rtol=0)
    assert half.stat().st_size == pytest.approx(whole.stat().st_size / 2, rel=0.03)
    assert {weight.dtype for weight in load_model(half.parent, to_train=True).model.parameters()} == {torch.float32}
    assert snakelm.load(half.parent).score("Mia was a fox.")["bits_per_byte"] > 0
    if family(arch).stock:
        assert AutoModelForCausalLM.from_pretrained(half.parent).dtype == torch.bfloat16


def test_save_precision_rounds_the_weights_of_its_own_stage_only(finished):
    weights = finished.results / "pretrain" / "ckpt_100" / "model.safetensors"
    rounded = {name: tensor.bfloat16() for name, tensor in load_file(weights).items()}
    size = len(finished.weights("pretrain"))
    finished.configure(pretrain={"save_precision": "bf16"}).build("sft")
    torch.testing.assert_close(load_file(weights), rounded, atol=0, rtol=0)
    assert len(finished.weights("pretrain")) == pytest.approx(size / 2, rel=0.03)
    assert len(finished.weights("sft")) == size


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
def test_a_model_of_transformers_is_saved_in_bf16_too(project, lora):
    foreign_folder(project.folder / "start")
    project.configure(model=None, sft={"init": "start", "steps": 1, "lora": lora, "save_precision": "bf16"}).build(
        "sft"
    )
    folder = project.results / "sft" / "model"
    assert {tensor.dtype for tensor in load_file(folder / "model.safetensors").values()} == {torch.bfloat16}
    assert AutoModelForCausalLM.from_pretrained(folder).dtype == torch.bfloat16
