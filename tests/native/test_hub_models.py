"""Hub models in the native kernels: through every stage, with quantised weights, and from the Python API."""

import logging
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import snakelm
from pipeline.config.training import SftSettings
from pipeline.errors import UserError
from pipeline.models.folders import load_model
from pipeline.models.hub import quantized
from pipeline.models.hub.mapped import MappedModel
from pipeline.models.hub.quantized import QuantizedLinear, quantize_layers
from pipeline.models.native.decoding import native_forward
from pipeline.training.start_model import load_start
from tests.models.standins import TEMPLATES
from tests.models.test_fine_tuning import adopted, fine_tuning
from tests.native.models import autograd, gradients, native_step, random_model, random_rows, worst_error
from tests.projects import pairs, write_jsonl
from tests.rl.projects import with_problems
from tests.training.interruptions import at_step, crash

pytestmark = pytest.mark.skipif(TEMPLATES is None, reason="TRL is not installed")
STAGES = ("sft", "dpo", "rl")


def through_all_stages(project, name, **keys):
    write_jsonl(project.folder / "pairs.jsonl", pairs(20))
    stage = {"steps": 3, "precision": "fp32", "log_every": 1, "snapshots": [], "lr": 1e-3} | keys
    with_problems(fine_tuning(project, name, stage))
    return project.configure(data={"preferences": "pairs.jsonl"}, dpo=stage, rl=stage | {"max_tokens": 2, "kl": 0.05})


@pytest.mark.slow
@pytest.mark.parametrize(("name", "lora"), [("qwen2.5", True), ("llama3.2", False)])
def test_every_objective_trains_as_it_does_in_pytorch(project, name, lora):
    through_all_stages(project, name, lora=lora)
    found = {}
    for kernels in ("native", "torch"):
        project.configure(**{stage: {"kernels": kernels} for stage in STAGES}).build("rl")
        assert {project.json(f"{stage}/manifest.json")["kernels"] for stage in STAGES} == {kernels}
        records = [record for stage in STAGES for record in project.metrics(stage)]
        found[kernels] = [one[key] for one in records for key in ("loss", "grad_norm", "margin", "kl") if key in one]
        for stage in (*STAGES, "reference"):
            shutil.rmtree(project.results / ".store" / stage)
    assert found["native"] == pytest.approx(found["torch"], rel=2e-3, abs=1e-4)


@pytest.mark.slow
def test_in_8_bits_dpo_starts_at_a_margin_of_0_and_a_run_resumes_to_the_same_bits(project, monkeypatch):
    through_all_stages(project, "qwen3", lora=True, matmul="int8", checkpoint_every=1).build("rl")
    assert {project.json(f"{stage}/manifest.json")["matmul"] for stage in STAGES} == {"int8"}
    assert project.metrics("dpo")[0]["val_margin"] == pytest.approx(0, abs=1e-3)
    expected = load_file(project.results / "sft/adapter/adapter_model.safetensors")
    shutil.rmtree(project.results / ".store" / "sft")
    at_step(monkeypatch, 2, crash)
    with pytest.raises(RuntimeError, match="power cut"):
        project.build("sft")
    found = load_file(project.build("sft").results / "sft/adapter/adapter_model.safetensors")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.slow
def test_another_architecture_trains_in_pytorch_and_says_so(project, caplog):
    caplog.set_level(logging.INFO, "pipeline")
    fine_tuning(project, "gemma3", {"steps": 1, "snapshots": []}).build("sft")
    assert project.json("sft/manifest.json")["kernels"] == "torch"
    assert "knows the architectures llama, qwen2 and qwen3, and this is gemma3" in caplog.text


def test_8_bit_products_that_cannot_run_are_refused(project):
    with pytest.raises(UserError, match=r"sft\.matmul.*kernels: torch"):
        project.configure(sft={"matmul": "int8", "lora": True, "kernels": "torch"}).plan()


def quantized_layer(kind):
    layer = torch.nn.Linear(128, 24).requires_grad_(False)
    layer.weight.normal_(generator=torch.Generator().manual_seed(0))
    layer.weight[0, :64] = 0
    original = layer.weight.clone()
    quantize_layers(layer, kind)
    return layer, original


def test_nf4_takes_the_nearest_of_qlora_s_values():
    published = [-1, -0.6962, -0.5251, -0.3949, -0.2844, -0.1848, -0.0911, 0, 0.0796, 0.1609, 0.2461, 0.3379, 0.4407]
    values = torch.tensor([*published, 0.5626, 0.7230, 1])
    layer, original = quantized_layer("nf4")
    blocks = original.view(-1, 64, 1)
    candidates = blocks.abs().amax(1, keepdim=True) * values
    errors = (layer.dequantized(torch.float32) - original).abs()
    torch.testing.assert_close(errors, (candidates - blocks).abs().amin(2).view_as(errors), atol=5e-4, rtol=0)


def test_nf4_has_the_codes_of_bitsandbytes():
    functional = pytest.importorskip("bitsandbytes.functional")
    layer, original = quantized_layer("nf4")
    expected = functional.dequantize_4bit(*functional.quantize_4bit(original, blocksize=64, quant_type="nf4"))
    torch.testing.assert_close(layer.dequantized(torch.float32), expected)
    unpacked = quantized._unpack_with_bitsandbytes(layer.weight, layer.scales, torch.float32)
    torch.testing.assert_close(unpacked.view_as(expected), expected)


def test_int8_is_within_half_a_step_of_each_weight():
    layer, original = quantized_layer("int8")
    errors = (layer.dequantized(torch.float32) - original).view(-1, 64).abs().amax(1)
    assert layer.weight.dtype == torch.int8
    assert (errors <= original.view(-1, 64).abs().amax(1) / 253).all()


@pytest.mark.parametrize("kind", ["int8", "nf4"])
def test_the_kernels_read_quantised_weights_as_pytorch_does(kind):
    rng = np.random.default_rng(5)
    model = random_model(rng, "lora", width=128, heads=2, kv_heads=1, head_dim=32, intermediate_size=832)
    quantize_layers(model.blocks, kind)
    rows = random_rows(rng, model)
    losses, expected = autograd(model, rows, 1)
    step = native_step(model, threads=2)
    np.testing.assert_allclose(step.train(rows, 1).nll_BT, losses, atol=1e-4)
    step.collect_gradients()
    assert worst_error(gradients(model), expected) < 1e-4
    assert native_forward(model)  # It has passed the comparison with the model.


@pytest.mark.slow
def test_a_run_with_a_quantised_base_saves_the_original_base_with_its_adapter(project, monkeypatch):
    import peft

    kinds = set()
    real = QuantizedLinear.stored
    monkeypatch.setattr(QuantizedLinear, "stored", lambda layer: kinds.add(layer.weight.dtype) or real(layer))
    sft = {"lora": {"quantize": "nf4"}, "steps": 4, "lr": 0.003, "snapshots": []}
    losses = fine_tuning(project, "qwen3", sft).build("sft").metrics("sft")
    assert kinds == {torch.uint8} and losses[-1]["val_loss"] < losses[0]["val_loss"] - 0.3
    merged, base = (AutoModelForCausalLM.from_pretrained(project.results / name / "model") for name in ("sft", "start"))
    assert project.json("sft/manifest.json")["parameters"] == base.num_parameters()
    adapted = peft.PeftModel.from_pretrained(base, project.results / "sft/adapter")
    row = torch.arange(300, 331)[None]
    torch.testing.assert_close(merged(row).logits, adapted(row).logits, atol=2e-4, rtol=2e-4)


def test_a_model_that_is_large_for_the_memory_scores_the_same_in_16_bits_and_trains_in_32(tmp_path, monkeypatch):
    folder = adopted(tmp_path, "qwen3", dtype=torch.bfloat16)
    row = torch.arange(300, 331)[None]
    expected = load_model(folder).model.logits(row)
    monkeypatch.setattr("pipeline.models.hub.network.host_memory", lambda: 1000)
    model = load_model(folder).model
    assert {weight.dtype for weight in model.parameters() if weight.ndim == 2} == {torch.bfloat16}
    torch.testing.assert_close(model.logits(row), expected)
    trained = load_start(folder, {}, SftSettings()).model
    trained.logits(row).sum().backward()
    assert {weight.grad.dtype for weight in trained.parameters()} == {torch.float32}


@pytest.mark.parametrize("name", ["qwen2.5", "qwen3", "llama3.2"])
def test_a_loaded_folder_generates_and_scores_as_transformers_does(tmp_path, name):
    folder = adopted(tmp_path, name, dtype=torch.bfloat16)
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    row = torch.arange(300, 331)[None]
    with torch.no_grad():
        expected = theirs(row).logits
    models = [snakelm.load(folder, "cpu", quantize=quantize) for quantize in (None, "int8")]
    shutil.rmtree(folder)
    errors = []
    for model in models:
        forward = native_forward(model.saved.model)
        errors.append(
            (forward.state_logits(forward.states(row, forward.new_cache())[0]) - expected).norm() / expected.norm()
        )
        torch.testing.assert_close(model.saved.model.logits(row), expected, atol=1e-4, rtol=1e-4)
    assert isinstance(models[0].saved.model, MappedModel) == (name != "llama3.2")  # That one scales its RoPE.
    assert errors[0] < 1e-5 and 1e-4 < errors[1] < 0.08  # Without VNNI, an activation has only 7 bits.
    assert models[0].score("Mia was a fox.") == models[1].score("Mia was a fox.")


@pytest.mark.slow
def test_generating_from_a_folder_imports_no_model_code_of_transformers(tmp_path):
    script = (
        "import sys; from pipeline.cli import main; main(); "
        "print('transformers.modeling_utils' in sys.modules, 'pipeline.models.native.decoding' in sys.modules)"
    )
    arguments = ["generate", adopted(tmp_path, "qwen3"), "--prompt", "Hi", "--chat", "--quantize", "int8"]
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True)
    assert done.stdout.endswith("False True\n")
