"""Fine-tuning a Hub model: LoRA on a half-precision base, and special tokens that the base never learnt."""

import shutil
from contextlib import chdir
from dataclasses import replace

import peft
import pytest
import torch
import torch.nn.functional as F
from huggingface_hub import ModelCard
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from pipeline.config.training import LoraSettings
from pipeline.engine.planning.pruning import prunable
from pipeline.engine.snakemake import cluster
from pipeline.errors import UserError
from pipeline.models.base import ForwardOptions
from pipeline.models.card import model_card
from pipeline.models.folders import load_model, save_model
from pipeline.models.hub.adopting import adopt, adopt_tokenizer
from pipeline.models.hub.lora import load_with_lora
from pipeline.models.hub.markers import ANSWER, QUESTION, prepare_markers
from pipeline.models.hub.precision import round_stochastically
from pipeline.tokenization.chat import render_parts
from tests.models.standins import STAND_INS, TEMPLATES, stand_in
from tests.projects import write_jsonl

pytestmark = pytest.mark.skipif(TEMPLATES is None, reason="TRL is not installed")

CLOSE = {"atol": 2e-4, "rtol": 2e-4}
ROW = torch.arange(300, 331)[None]
EMBEDDING = "model.embed_tokens.weight"


def adopted(folder, name, **options):
    saved, _ = adopt(str(stand_in(folder / "theirs", name, **options)), chats=True)
    save_model(folder / "start", saved.model, saved.model.trained_state(), saved.tokenizer, saved.training)
    return folder / "start"


def after_a_step(start, lora):
    saved = load_with_lora(start, {}, lora, 0, None)
    model = saved.model
    targets = ROW[:, 1:].clone()
    targets[0, -1] = saved.tokenizer.stop_ids(chat=True)[0]
    model(ROW[:, :-1], None, targets, ForwardOptions("fused")).total.backward()
    with torch.no_grad():
        for weight in model.trained_parameters().values():
            weight.sub_(0.02 * weight.grad.sign())
    return saved


def fine_tuning(project, name, sft, **options):
    stand_in(project.folder / "base", name, **options)
    return project.configure(
        data={"text": None}, model=None, tokenizer=None, sft={"init": "base", "seq_len": "auto"} | sft
    )


@pytest.mark.parametrize("name", STAND_INS)
def test_a_bf16_model_stays_bf16_under_lora_and_computes_as_in_float32(tmp_path, name):
    start = adopted(tmp_path, name, dtype=torch.bfloat16)
    original = load_file(tmp_path / "theirs" / "model.safetensors")
    assert_close(load_file(start / "model.safetensors"), original, atol=0, rtol=0)
    model = load_with_lora(start, {}, LoraSettings(), 0, None).model
    frozen = [weight for key, weight in model.named_parameters() if key.endswith("o_proj.base_layer.weight")]
    assert {weight.dtype for weight in frozen} == {torch.bfloat16}
    full = AutoModelForCausalLM.from_pretrained(start, dtype=torch.float32)
    # Gemma rounds the scale of its embedding to the precision that it is loaded in.
    assert_close(model.logits(ROW), full(ROW).logits, atol=2e-3 if name == "gemma3" else 2e-4, rtol=0)


def test_the_gradients_through_a_bf16_base_are_those_through_its_float32_copy(tmp_path):
    start = adopted(tmp_path, "qwen2.5", dtype=torch.bfloat16)
    half, full = (load_with_lora(start, {}, LoraSettings(), 0, None).model for _ in range(2))
    for model in (half, full.float()):
        model(ROW[:, :-1], None, ROW[:, 1:]).total.backward()
    assert_close(*([weight.grad for weight in model.trained_parameters().values()] for model in (half, full)))


def test_lora_on_a_bf16_base_trains_alike_under_autocast_and_recomputation(project):
    sft = {"lora": True, "steps": 4, "lr": 0.003, "precision": "fp32", "snapshots": []}
    plain = fine_tuning(project, "qwen3", sft, dtype=torch.bfloat16).build("sft").metrics("sft")
    assert plain[-1]["val_loss"] < plain[0]["val_loss"] - 0.3
    for way in ({"grad_checkpoint": True}, {"grad_checkpoint": False, "precision": "bf16"}):
        shutil.rmtree(project.results / ".store" / "sft")
        other = project.configure(sft=way).build("sft").metrics("sft")
        assert other[-1]["val_loss"] == pytest.approx(plain[-1]["val_loss"], abs=0.05)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_keeps_a_change_far_below_one_step_and_moves_no_unchanged_weight(dtype):
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(200_000, generator=generator).to(dtype)
    change = torch.finfo(dtype).eps / 20
    assert torch.equal(round_stochastically(weight.float(), dtype, generator), weight)
    moved = round_stochastically(weight.float() + change, dtype, generator).float() - weight.float()
    assert float(moved.mean()) == pytest.approx(change, rel=0.05)


@pytest.mark.parametrize("name", ["qwen2.5", "qwen3"], ids=["tied", "untied"])
@pytest.mark.parametrize("targets", [(), ("lm_head",), ("embed_tokens", "q_proj")])
def test_lora_moves_the_end_of_a_turn_and_any_target_and_merges_to_the_same_logits(tmp_path, name, targets):
    start = adopted(tmp_path, name)
    saved = after_a_step(start, LoraSettings(rank=2, targets=targets))
    model = saved.model
    weights = saved.model.trained_state()
    save_model(tmp_path / "model", model, weights, saved.tokenizer, saved.training)
    model.write_extras(tmp_path, weights)
    before, after = (AutoModelForCausalLM.from_pretrained(folder) for folder in (start, tmp_path / "model"))
    end = saved.tokenizer.stop_ids(chat=True)[0]
    if name == "qwen3" or "embed_tokens" not in targets:
        assert not torch.equal(after.lm_head.weight[end], before.lm_head.weight[end])
    assert torch.equal(after.lm_head.weight[:300], before.lm_head.weight[:300]) == ("lm_head" not in targets)
    assert_close(after(ROW).logits, model.logits(ROW), **CLOSE)
    assert_close(peft.PeftModel.from_pretrained(before, tmp_path / "adapter")(ROW).logits, model.logits(ROW), **CLOSE)


@pytest.mark.parametrize("base", [True, False], ids=["our layout", "its own template"])
@pytest.mark.parametrize("fault", ["alike", "empty"])
def test_untrained_special_tokens_are_reinitialised_and_no_other_row_moves(tmp_path, base, fault):
    folder = stand_in(tmp_path, "qwen2.5", base=base)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    text_end, start, end = tokenizer.convert_tokens_to_ids(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    weights = load_file(folder / "model.safetensors")
    before = weights[EMBEDDING]
    unused = [start, end, *range(500, 510)]
    before[unused] = 0.0 if fault == "empty" else before[end] + 0.001 * before[unused]
    save_file(weights, folder / "model.safetensors")
    after = adopt(str(folder), chats=True)[0].model.inner.get_input_embeddings().weight.detach()
    assert (after != before).any(1).nonzero().flatten().tolist() == [start, end]
    cosines = F.cosine_similarity(after, after[end][None])
    assert set(cosines.topk(3).indices.tolist()) == {end, text_end, tokenizer.encode("\n")[0]}
    assert (cosines > 0.99).sum() == 1
    assert torch.equal(adopt(str(folder), chats=False)[0].model.inner.get_input_embeddings().weight, before)


def duplicate_row(folder, matrix, marker):
    """Makes the marker's row of the matrix like three others, and returns its id and all weights."""
    index = AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(marker)
    weights = load_file(folder / "model.safetensors")
    weights[matrix][[100, 101, 102]] = weights[matrix][index].clone()
    save_file(weights, folder / "model.safetensors")
    return index, weights


def test_a_special_token_that_occurs_only_in_prompts_keeps_its_embedding(tmp_path):
    _, before = duplicate_row(stand_in(tmp_path, "qwen3"), "lm_head.weight", "<|im_start|>")
    assert torch.equal(adopt(str(tmp_path), chats=True)[0].model.inner.get_input_embeddings().weight, before[EMBEDDING])


@pytest.mark.parametrize("lora", [False, True])
def test_special_tokens_of_a_model_imported_without_chats_are_initialised_by_sft(project, lora):
    folder = stand_in(project.folder / "theirs", "qwen2.5", base=True)
    end, _ = duplicate_row(folder, EMBEDDING, "<|im_end|>")
    saved, _ = adopt(str(folder), chats=False)
    save_model(project.folder / "ours", saved.model, saved.model.trained_state(), saved.tokenizer, saved.training)
    sft = {"init": "ours", "seq_len": "auto", "steps": 1, "lr": 1e-5, "lora": lora, "snapshots": [1.0]}
    project.configure(data={"text": None}, model=None, tokenizer=None, sft=sft).build("sft")
    rows = load_model(project.results / "sft/ckpt_100").model.inner.get_input_embeddings().weight
    assert F.cosine_similarity(rows[end], rows[100], 0) < 0.9


def test_a_bf16_model_that_reads_a_matrix_without_its_layer_runs_too(tmp_path):
    stand_in(tmp_path, "mistral", base=True)
    config = AutoConfig.for_model("mamba", vocab_size=500, hidden_size=16, num_hidden_layers=1)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path)
    saved, _ = adopt(str(tmp_path), chats=False)
    assert saved.training.precision == "bf16"
    assert_close(saved.model.logits(ROW), AutoModelForCausalLM.from_pretrained(tmp_path).float()(ROW).logits, **CLOSE)


def test_the_reported_eos_probability_is_that_of_the_saved_weights(project):
    fine_tuning(project, "qwen2.5", {"steps": 4, "lr": 30.0, "snapshots": [], "precision": "fp32"}).build("sft")
    manifest = project.json("sft/manifest.json")
    rows = load_file(project.results / "chats/val.safetensors")
    saved = load_model(project.results / "sft/model")
    ends = rows["targets"] == saved.tokenizer.stop_ids(chat=True)[0]
    logits = saved.model.logits(rows["inputs"].long(), rows["documents"].long())[ends].detach()
    assert manifest["best_step"] < 4
    assert manifest["chance_to_end"] == pytest.approx(
        float((-F.cross_entropy(logits, rows["targets"][ends].long())).exp()), rel=1e-3
    )


@pytest.mark.parametrize("name", ["qwen3", "gpt-oss"])
@pytest.mark.slow
def test_an_answer_in_a_frame_is_compared_without_it(project, name, caplog):
    chats = [{"prompt": f"Who is number {n}?", "completion": "A fox."} for n in range(40)]
    write_jsonl(project.folder / "chats.jsonl", chats)
    fine_tuning(project, name, {"steps": 40, "lr": 0.02, "batch_size": 2, "snapshots": []}).build("eval")
    assert project.json("eval/metrics.json")["sft"]["exact_match"] == 1
    assert "will often not end" not in caplog.text


def test_lora_stores_its_base_once_and_a_snapshot_finds_it_again(project, caplog):
    sft = {"lora": {"rank": 2}, "steps": 3, "lr": 0.003, "snapshots": [1.0]}
    fine_tuning(project, "llama3.2", sft, base=True, dtype=torch.bfloat16)
    (project.folder / "base" / "README.md").write_text("---\nlicense: other\nlicense_name: 'a: b'\n---\n")
    results = project.build("sft").results
    assert "the model's answers will often not end" in caplog.text
    assert {one.dtype for one in load_file(results / "sft/model/model.safetensors").values()} == {torch.bfloat16}
    card = ModelCard.load(results / "sft/model/README.md").data
    assert (card.license, card.license_name, card.base_model) == ("other", "a: b", None)
    snapshot = results / "sft" / "ckpt_100"
    assert [path.name for path in snapshot.glob("*.safetensors")] == ["adapter_model.safetensors"]
    base = AutoModelForCausalLM.from_pretrained(results / "start/model", dtype=torch.float32)
    untrained = base(ROW).logits
    expected = peft.PeftModel.from_pretrained(base, snapshot)(ROW).logits
    assert not torch.allclose(untrained, expected, atol=0.01)
    assert_close(load_model(snapshot).model.logits(ROW), expected, **CLOSE)
    assert_close(load_with_lora(snapshot, {}, LoraSettings(), 0, None).model.logits(ROW), expected, **CLOSE)

    shutil.copytree(snapshot, project.folder / "copy")
    base_entry = project.entry("adopt").folder.name
    later = project.configure(sft={"init": "copy"}).plan()
    for record in (results / ".store").glob("published/*"):
        record.unlink()
    with chdir(project.folder):
        freed = {item.entry.folder.parent.name for item in prunable(later, documents=False)}
    assert "sft" in freed
    assert "adopt" not in freed

    shutil.rmtree(results / "start")
    shutil.copytree(results / "sft/model", results / "start/model")
    assert_close(load_model(snapshot).model.logits(ROW), expected, **CLOSE)
    shutil.rmtree(results / ".store" / "adopt" / base_entry)
    with pytest.raises(UserError, match=r"ckpt_100: holds only a LoRA adapter, .* no longer in results/start/model"):
        load_model(snapshot)


@pytest.mark.slow
def test_a_real_base_model_can_end_an_answer_and_its_card_names_what_it_was_made_from(project, monkeypatch):
    monkeypatch.setattr("pipeline.models.hub.adopting.probe_capabilities", lambda model: {})  # Slow at this size.
    name = "HuggingFaceTB/SmolLM2-135M"
    saved, _ = adopt(name, chats=True)
    [rendered] = render_parts(saved.tokenizer, {"messages": [QUESTION, ANSWER]})
    logits_V = saved.model.logits(torch.tensor(rendered.tokens[None, : rendered.ends[0] - 1]))[0, -1]
    assert logits_V.softmax(0)[saved.tokenizer.stop_ids(chat=True)[0]] > 0.05

    instruct = AutoModelForCausalLM.from_pretrained(f"{name}-Instruct", dtype=torch.float32)
    original = instruct.get_input_embeddings().weight.clone()
    assert prepare_markers(instruct, adopt_tokenizer(f"{name}-Instruct")) == ()
    assert torch.equal(instruct.get_input_embeddings().weight, original)

    chats = [{"hub": "owner/chats"}, "chats.jsonl"]
    plan = project.configure(data={"chats": chats}).plan()
    lineage = saved.training.lineage.trained_on(plan.slots["sft"].options["datasets"])
    card = ModelCard(model_card(saved.model, replace(saved.training, lineage=lineage), stock=True, has_text=True)).data
    assert (card.base_model, card.license, card.datasets) == (name, "apache-2.0", ["owner/chats"])


def test_a_cluster_is_asked_for_the_size_that_the_model_turns_out_to_have(project):
    """The plan is made before the model is imported, as in a run."""
    plan = fine_tuning(project, "qwen3", {}, hidden_size=128, intermediate_size=1024).configure(device="cuda").plan()
    project.prepare("sft")
    with chdir(project.folder):
        asked = cluster.request(plan, plan.slots["sft"], 1, on_slurm=False)
    weights = AutoModelForCausalLM.from_pretrained(project.folder / "base").num_parameters()
    assert asked["mem_mb"] == pytest.approx(2500 + 24 * weights / 1e6, abs=1)
