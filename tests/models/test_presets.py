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
from pipeline.models.titan.settings import FLAVORS
from tests.models.families import ARCHS, tokenizer_for, tokens
from tests.models.foreign import foreign_folder

PRESETS = [{"arch": arch, "size": size} for arch in FAMILIES for size in family(arch).presets]
PRESETS += [{"arch": "torchtitan", "flavor": flavor} for flavor in FLAVORS if flavor != "14B"]  # As wide as 32B.
PRESETS += [{"arch": "qwen3", "width": width, "tie_embeddings": True} for width in (128, 2048)]
# The width decides the size of the first logits, so it stays.
SHRUNK = {
    "moth": {"layers": 2, "engram_rows_per_head": 100},
    "chimera": {"layers": 3},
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
    model = build_model(model_settings(keys | SHRUNK.get(keys["arch"], {"layers": 2})), tokenizer).eval()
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


@pytest.mark.slow
@pytest.mark.parametrize("arch", [arch for arch in ARCHS if arch != "llama"])
def test_a_stage_can_save_in_bf16_at_half_the_size(project, arch):
    short = {"steps": 2, "grad_accum": 1, "eval_tokens": 64}
    project.configure(model={"arch": arch, "size": "micro"}, pretrain=short, sft=short).build("pretrain")
    folder = project.results / "pretrain" / "ckpt_100"
    whole = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    size = len(project.weights("pretrain"))
    project.configure(pretrain={"save_precision": "bf16"}).build("sft")
    rounded = {name: tensor.bfloat16() if tensor.is_floating_point() else tensor for name, tensor in whole.items()}
    torch.testing.assert_close(load_file(folder / "model.safetensors"), rounded, atol=0, rtol=0)
    assert len(project.weights("pretrain")) == pytest.approx(size / 2, rel=0.03)
    assert len(project.weights("sft")) == size
    assert snakelm.load(folder).score("Mia was a fox.")["bits_per_byte"] > 0
    if family(arch).stock:
        assert AutoModelForCausalLM.from_pretrained(folder).dtype == torch.bfloat16


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
def test_a_model_of_transformers_is_saved_in_bf16_too(project, lora):
    foreign_folder(project.folder / "start")
    project.configure(model=None, sft={"init": "start", "lora": lora, "save_precision": "bf16"}).build("sft")
    folder = project.results / "sft" / "model"
    assert {tensor.dtype for tensor in load_file(folder / "model.safetensors").values()} == {torch.bfloat16}
    assert AutoModelForCausalLM.from_pretrained(folder).dtype == torch.bfloat16
