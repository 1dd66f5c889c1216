"""Models with towers, convolutions or recurrent layers, against `transformers` and peft."""

import json
import sys
import types
from dataclasses import replace

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer, GenerationConfig
from transformers.integrations import use_kernel_func_from_hub_with_fallback

import snakelm
from pipeline.config.training import LoraSettings
from pipeline.errors import UserError
from pipeline.models.base import ForwardOptions
from pipeline.models.folders import load_model, save_model
from pipeline.models.hub.adopting import adopt
from pipeline.models.hub.fast_kernels import _choice
from pipeline.models.hub.lora import load_with_lora
from pipeline.tokenization.chat import render_parts
from pipeline.training.backends.torch_backend import run_checkpointed
from tests.models.standins import RECENT, TEMPLATES, stand_in
from tests.models.test_fine_tuning import CLOSE, ROW, adopted, after_a_step, fine_tuning
from tests.projects import pairs, questions, write_jsonl

pytestmark = pytest.mark.skipif(TEMPLATES is None, reason="TRL is not installed")

HYBRIDS = ("qwen3.5", "lfm2", "lfm2-vl")
CHAT = [{"role": "user", "content": "Who is Mia?"}, {"role": "assistant", "content": "A fox."}]


def reference_model(name, folder):
    loader = AutoModelForImageTextToText if RECENT[name].towers else AutoModelForCausalLM
    return loader.from_pretrained(folder, dtype=torch.float32)


def changed(before, after):
    """The names of the tensors that differ between two folders, which must hold the same ones."""
    old, new = (load_file(folder / "model.safetensors") for folder in (before, after))
    assert old.keys() == new.keys()
    return {key for key in old if not torch.equal(old[key], new[key].to(old[key].dtype))}


def is_text(name, key):
    return not RECENT[name].towers or "language_model" in key


@pytest.fixture(scope="module", params=RECENT)
def start(request, tmp_path_factory):
    return request.param, adopted(tmp_path_factory.mktemp("recent"), request.param, dtype=torch.bfloat16)


def test_the_saved_folder_has_the_towers_the_processor_and_the_sampling_defaults(start):
    name, folder = start
    original = folder.with_name("theirs")
    assert not changed(original, folder)
    sampling = GenerationConfig.from_pretrained(folder)
    assert {key: getattr(sampling, key) for key in RECENT[name].sampling} == RECENT[name].sampling
    before, after = (AutoTokenizer.from_pretrained(one) for one in (original, folder))
    assert before.special_tokens_map.items() <= after.special_tokens_map.items()
    [rendered] = render_parts(load_model(folder).tokenizer, {"messages": CHAT})
    assert rendered.tokens.tolist() == before.apply_chat_template(CHAT)["input_ids"]
    assert sampling.pad_token_id != rendered.tokens[0]
    if RECENT[name].towers:
        assert json.loads((folder / "processor_config.json").read_text()) == RECENT[name].towers.processor


def test_lora_keeps_the_embeddings_in_bf16_and_changes_only_the_text_layers(start, tmp_path):
    name, folder = start
    saved = after_a_step(folder, LoraSettings(rank=2))
    model = saved.model
    tables = [layer.weight for layer in model.modules() if isinstance(layer, torch.nn.Embedding)]
    assert {weight.dtype for weight in tables} == {torch.bfloat16}
    assert all(is_text(name, key) for key in model.trained_parameters())
    assert {weight.dtype for weight in model.trained_parameters().values()} == {torch.float32}
    expected = model.logits(ROW)
    weights = model.trained_state()
    save_model(tmp_path / "model", model, weights, saved.tokenizer, replace(saved.training, precision="fp32"))
    save_model(tmp_path / "narrow", model, weights, saved.tokenizer, saved.training)
    model.write_extras(tmp_path, weights)
    assert torch.equal(model.logits(ROW), expected)
    moved = changed(folder, tmp_path / "narrow")
    assert len(moved) > 10
    assert all(is_text(name, key) for key in moved)
    # Gemma rounds the scales of its embeddings to the precision that it is loaded in.
    close = {"atol": 0.02, "rtol": 0} if name == "gemma4" else CLOSE
    assert_close(reference_model(name, tmp_path / "model")(ROW).logits, expected, **close)
    adapted = peft.PeftModel.from_pretrained(reference_model(name, folder), tmp_path / "adapter")
    assert all(is_text(name, key) for key, _ in adapted.named_parameters() if "lora_" in key)
    assert_close(adapted(ROW).logits, expected, **close)


@pytest.mark.parametrize("recompute", [None, run_checkpointed])
def test_the_fused_loss_and_its_gradients_are_those_of_transformers(start, recompute):
    name, folder = start
    ours = load_model(folder, to_train=True).model
    theirs = reference_model(name, folder)
    assert not ours.holds_logits
    (ours(ROW[:, :-1], None, ROW[:, 1:], ForwardOptions("fused", recompute=recompute)).total / 30).backward()
    theirs(ROW, labels=ROW).loss.backward()
    expected = {f"inner.{key}": weight.grad for key, weight in theirs.named_parameters() if weight.grad is not None}
    assert_close({key: weight.grad for key, weight in ours.trained_parameters().items()}, expected, **CLOSE)


def test_chats_are_packed_only_where_none_can_see_another(start):
    name, folder = start
    model = load_model(folder).model
    assert model.settings.packs == model.runs_documents_apart == (name not in HYBRIDS)
    if model.settings.packs:
        documents = torch.tensor([[1] * 12 + [2] * 18])
        packed = model(ROW[:, :-1], documents, ROW[:, 1:]).logits_BTV[:, 12:]
        assert_close(packed, reference_model(name, folder)(ROW[:, 12:-1]).logits, **CLOSE)


def test_a_convolution_that_is_still_too_weak_to_show_is_not_packed_over(tmp_path):
    assert not adopt(str(stand_in(tmp_path, "lfm2", initializer_range=0.002)), chats=True)[0].model.settings.packs


def test_prompts_are_continued_together_as_transformers_continues_each(start):
    name, folder = start
    ours = snakelm.load(folder)
    theirs = reference_model(name, folder)
    saved = load_model(folder)
    assert saved.model.padded_cache(torch.tensor([0, 1])) is not None
    prompts = ["Mia was", "One cold day, Mia went to the park. There", "A"]
    plainly = {"max_tokens": 10, "chat": False}
    assert ours.generate(prompts, **plainly) == [ours.generate(one, **plainly) for one in prompts]
    prompt = [saved.tokenizer.end_of_text, *saved.tokenizer.encode(prompts[1])]
    written = theirs.generate(torch.tensor([prompt]), max_new_tokens=10, do_sample=False)[0, len(prompt) :]
    text = saved.tokenizer.decode([one for one in written.tolist() if one not in saved.tokenizer.stop_ids(chat=True)])
    assert ours.completion(prompts[1], **plainly).complete().text == text


def test_a_base_model_with_an_embedding_for_each_layer_takes_our_markers(tmp_path):
    start = adopted(tmp_path, "gemma4", base=True, dtype=torch.bfloat16)
    [rendered] = render_parts(load_model(start).tokenizer, {"messages": CHAT})
    assert reference_model("gemma4", start)(torch.tensor(rendered.tokens[None])).logits.isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "lora"), [("qwen3.5", False), ("gemma4", True), ("lfm2-vl", True), ("ministral3", False)]
)
def test_fine_tuning_dpo_and_rl_leave_the_towers_as_they_came(project, name, lora):
    write_jsonl(project.folder / "chats.jsonl", questions(20))
    write_jsonl(project.folder / "pairs.jsonl", pairs(20))
    (project.folder / "lengths.py").write_text("def by_length(prompt, answer):\n    return len(answer)\n")
    brief = {"steps": 2, "batch_size": 2, "lr": 1e-3, "lora": lora, "snapshots": []}
    fine_tuning(project, name, brief, dtype=torch.bfloat16)
    answering = {"group_size": 2, "max_tokens": 4, "reward": "lengths:by_length"}
    project.configure(data={"preferences": "pairs.jsonl", "problems": "chats.jsonl"}, dpo=brief, rl=brief | answering)
    results = project.build("rl").results
    assert project.metrics("dpo")[0]["val_loss"] == pytest.approx(0.6931, abs=1e-3)
    moved = changed(project.folder / "base", results / "rl/model")
    assert moved
    assert all(is_text(name, key) for key in moved)
    assert (results / "rl/model/processor_config.json").is_file()
    assert GenerationConfig.from_pretrained(results / "rl/model").temperature == RECENT[name].sampling.get(
        "temperature"
    )


def test_lora_on_gemma4_can_be_traced_by_the_compiler(tmp_path):
    model = load_with_lora(adopted(tmp_path, "gemma4", dtype=torch.bfloat16), {}, LoraSettings(), 0, None).model
    expected = model(ROW[:, :-1], None, ROW[:, 1:]).total
    model.blocks[0].compile(backend="eager", dynamic=False)
    assert_close(model(ROW[:, :-1], None, ROW[:, 1:], ForwardOptions(recompute=run_checkpointed)).total, expected)


def quantised(folder, method):
    """Stores the matrices of attention as 8-bit codes with a scale, and returns the weights that they stand for."""
    weights = load_file(folder / "model.safetensors")
    meant = dict(weights)
    for key in [key for key in weights if "language_model" in key and key.endswith("_proj.weight")]:
        scale = (weights[key].abs().max() / 448).float()
        weights[key] = (weights[key] / scale).to(torch.float8_e4m3fn)
        weights[f"{key}_scale_inv"] = scale
        meant[key] = (weights[key].float() * scale).bfloat16()
    save_file(weights, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    towers = ["model.vision_tower", "model.multi_modal_projector", "lm_head"]
    config["quantization_config"] = {
        "quant_method": method,
        "weight_block_size": None,
        "modules_to_not_convert": towers,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return meant


def test_an_fp8_checkpoint_keeps_its_scales_on_a_card_that_has_fp8(tmp_path, monkeypatch):
    meant = quantised(stand_in(tmp_path / "fp8", "ministral3", dtype=torch.bfloat16), "fp8")
    with monkeypatch.context() as card:
        card.setattr(torch.cuda, "is_available", lambda: True)
        card.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
        saved, _ = adopt(str(tmp_path / "fp8"), chats=False)
    save_model(tmp_path / "ours", saved.model, saved.model.trained_state(), saved.tokenizer, saved.training)
    assert_close(load_file(tmp_path / "ours/model.safetensors"), meant)
    assert "quantization_config" not in json.loads((tmp_path / "ours/config.json").read_text())


def test_codes_that_nothing_turns_back_into_weights_are_refused(tmp_path):
    quantised(stand_in(tmp_path, "ministral3", dtype=torch.bfloat16), "home-made")
    with pytest.raises(UserError, match="quantised with home-made"):
        adopt(str(tmp_path), chats=False)


class OnAGpu(torch.Tensor):
    device = torch.device("cuda")


def test_gpu_kernels_are_advised_if_missing_and_never_given_the_hosts_tensors(tmp_path, monkeypatch, caplog):
    folder = stand_in(tmp_path, "qwen3.5")
    caplog.set_level("INFO", "pipeline")
    expected = adopt(str(folder), chats=True)[0].model.logits(ROW)
    assert "pip install causal-conv1d flash-linear-attention" in caplog.text

    def triton_kernel(q, *_):
        if q.device.type == "cpu":
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        return "fast"

    rules = types.SimpleNamespace(chunk_gated_delta_rule=triton_kernel)
    monkeypatch.setitem(sys.modules, "fla", types.SimpleNamespace(ops=types.SimpleNamespace(gated_delta_rule=rules)))
    code = transformers.models.qwen3_5.modeling_qwen3_5
    choosing = use_kernel_func_from_hub_with_fallback("chunk_gated_delta_rule", "fla")
    reference = _choice(code.torch_chunk_gated_delta_rule).reference
    monkeypatch.setattr(code, "torch_chunk_gated_delta_rule", choosing(reference))
    assert_close(adopt(str(folder), chats=True)[0].model.logits(ROW), expected)
    assert code.torch_chunk_gated_delta_rule(torch.empty(1).as_subclass(OnAGpu)) == "fast"


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5"])
def test_an_unpacked_pass_on_a_gpu_gives_each_query_head_its_own_keys(tmp_path, monkeypatch, name):
    model = load_model(adopted(tmp_path, name)).model.to("meta")
    heads = []

    def attention(q, k, *_, **options):
        heads.append((q.shape[1], k.shape[1], options.get("enable_gqa", False)))
        return q

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attention)
    layer = model.blocks[-1].self_attn
    rotation = torch.empty(1, 9, layer.head_dim, device="meta")
    layer(torch.empty(1, 9, 32, device="meta"), (rotation, rotation), None)
    assert heads == [(2, 2, False)]
