"""What llama.cpp would compute or split otherwise is refused, and before any training."""

import json
import os
import re
from contextlib import chdir
from pathlib import Path

import pytest
import transformers

from pipeline.engine.jobs.runner import execute
from pipeline.errors import UserError
from pipeline.export.gguf_model import GgufModel
from pipeline.export.gguf_vocabulary import GgufVocabulary
from pipeline.stages.evaluate import export, exportable
from tests.models.foreign import foreign_folder
from tests.models.standins import RECENT, STAND_INS
from tests.projects import ROOT

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 8192}
LLAMA3 = STAND_INS["llama3.2"].shape["rope_parameters"]
MINISTRAL = RECENT["ministral3"].shape["rope_parameters"]
UPLOADING = f"""
rule both:
    input: "results/report.html", "uploaded/model.gguf"

include: "{ROOT / "Snakefile"}"

rule upload:
    input: lambda wildcards: f"results/export/{{wildcards.name}}"
    output: "uploaded/{{name}}"
    shell: "cp {{input}} {{output}}"
"""


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("gpt_oss", {}, "this is a gpt_oss model"),
        ("llama", {"hidden_act": "relu"}, "the activation relu"),
        ("qwen2", {"rope_parameters": LLAMA3}, "the rope_type llama3"),
        ("qwen2", {"rope_parameters": YARN | {"beta_fast": 16.0}}, "beta_fast: 16"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("gemma2", {"tie_word_embeddings": False}, "tie_word_embeddings"),
        ("gemma2", {"num_hidden_layers": 2, "layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("gemma3_text", {"num_hidden_layers": 2}, "layer_types"),
        ("smollm3", {"no_rope_layer_interval": 2}, "no_rope_layers"),
        ("qwen2", {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}, "mscale: 1"),
        ("ministral3", {"rope_parameters": MINISTRAL | {"mscale_all_dim": 0.5}}, "mscale_all_dim: 0.5"),
        ("mistral3", {"text_config": {"model_type": "mixtral"}}, "a text model of the type mixtral"),
        ("qwen3_5_moe", {}, "this is a qwen3_5_moe model"),
        ("qwen3_5", {"text_config": {"linear_value_head_dim": 64}}, "linear_key_head_dim other than"),
        ("qwen3_5_text", {"num_hidden_layers": 3}, "layer_types"),
        ("gemma4_text", {"num_kv_shared_layers": 8}, "shared keys and values"),
        ("gemma4_text", {"vocab_size": 262150}, "vocab_size_per_layer_input"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("lfm2", {"conv_bias": True}, "conv_bias"),
    ],
)
def test_a_network_that_llama_cpp_lacks_is_refused(tmp_path, kind, changes, message):
    transformers.AutoConfig.for_model(kind, **changes).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=message):
        GgufModel(tmp_path)


def test_lora_on_a_head_that_llama_cpp_ties_is_refused_by_the_check(project):
    foreign_folder(project.folder / "base", "gemma2")
    sft = {"init": "base", "lora": {"targets": ["lm_head"]}}
    plan = project.configure(data={"text": None}, model=None, tokenizer=None, sft=sft).plan()
    with pytest.raises(UserError, match=r"a gemma2 model with lm_head in lora.targets"):
        GgufModel(project.folder / "base").check_lora(plan.slots["exportable"].settings["lora_targets"])


def test_a_window_that_llama_cpp_lacks_ends_the_context(tmp_path):
    transformers.MistralConfig(sliding_window=4096, max_position_embeddings=32768).save_pretrained(tmp_path)
    assert GgufModel(tmp_path).context == 4096


@pytest.mark.parametrize(
    ("name", "part", "changes"),
    [
        ("qwen3", "pre_tokenizer", {"type": "ByteLevel", "add_prefix_space": True}),
        ("qwen3", "normalizer", {"type": "Lowercase"}),
        ("gemma3", "normalizer", {"type": "NFKC"}),
        ("gemma3", "pre_tokenizer", {"pattern": {"Regex": r"\d"}}),
        ("mistral", "model", {"byte_fallback": False}),
        ("mistral", "model", {"type": "Unigram"}),
    ],
)
def test_a_tokenizer_that_llama_cpp_lacks_is_refused(name, part, changes):
    description = json.loads(STAND_INS[name].tokenizer().backend_tokenizer.to_str())
    GgufVocabulary(description, 1000)
    with pytest.raises(UserError, match="would split text differently"):
        GgufVocabulary(description | {part: description[part] | changes}, 1000)


def test_another_family_has_no_gguf_file_and_no_modelfile(project):
    reasons = export.STAGE.publishes.lacks(project.configure(model={"arch": "moth"}).plan().main.setup)
    assert "llama.cpp cannot run moth models" in reasons["model.gguf"]
    assert reasons["Modelfile"] == reasons["model.gguf"]


def test_the_preflight_check_refuses_a_starting_model_and_is_in_no_key_of_training(project):
    foreign_folder(project.folder / "base", "gpt2")
    key = project.configure(model=None, data={"text": None}, sft={"init": "base"}).plan().slots["sft"].key
    plan = project.configure(export={"type": "q8_0"}).prepare("exportable").plan()
    assert plan.slots["sft"].key == key
    with chdir(project.folder), pytest.raises(UserError, match="export: GGUF is written for llama"):
        execute(exportable.STAGE, plan.slots["exportable"], project.entry("exportable"), 1)


@pytest.mark.slow
def test_training_waits_for_the_preflight_check_when_a_rule_of_the_user_s_needs_the_export(project):
    (project.folder / "Snakefile").write_text(UPLOADING)
    project.code = project.folder
    output = project.dry_run("both").output
    assert re.search(r"rule pretrain:\n +input: .*/exportable/\w+/done", output)


@pytest.mark.slow
def test_a_missing_quantizer_is_named_before_any_job(project):
    """The target is only the report. An `export` section in the config is enough to ask for the checks."""
    folders = [folder for folder in os.get_exec_path() if not (Path(folder) / "llama-quantize").exists()]
    environment = os.environ | {"PATH": os.pathsep.join(folders)}
    result = project.configure(export={"type": "q4_k_m"}).snakemake(check=False, env=environment)
    assert "export.type: q4_k_m needs the program llama-quantize" in result.output
    assert not project.results.exists()
