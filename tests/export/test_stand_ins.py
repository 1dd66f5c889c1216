"""The popular families in real llama.cpp and Ollama, against `transformers`."""

import json
import re

import gguf
import pytest
import torch
import transformers

from tests.export.exported import PADDED, QUESTION, TURNS, Exported, check_greedy_tokens, make_sensitive
from tests.export.servers import llama_server
from tests.models.foreign import GROUPED
from tests.models.standins import RECENT, RELATIVES, STAND_INS, TOWER, stand_in

pytestmark = pytest.mark.slow

TEXT = "Naïve café, l'été: 12345 + 6.78 = 🙂👩‍🚀 数据\n\n  Mia's   kite\t(RED) McDonald/\n"
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 512}
LINEAR = {
    "full_attention": {"rope_type": "linear", "rope_theta": 500.0, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
PROPORTIONAL = LINEAR | {
    "full_attention": {"rope_type": "proportional", "rope_theta": 50.0, "partial_rotary_factor": 0.25}
}
GROWING = RECENT["ministral3"].shape["rope_parameters"] | {
    "original_max_position_embeddings": 16,
    "factor": 128.0,
    "llama_4_scaling_beta": 1.0,
}
# It holds QUESTION, and not TURNS. The windows of Ollama before 0.30 are one token too long.
WINDOW = 36
CHANGES = {
    "llama3.2": {"dtype": torch.bfloat16},
    "qwen2.5": {"rope_parameters": YARN},
    "gemma3": {"rope_parameters": LINEAR, "query_pre_attn_scalar": 64, "sliding_window": WINDOW},
    "mistral": {"sliding_window": 1024},
    "qwen3.5": {
        "rope_parameters": {"rope_type": "default", "rope_theta": 20.0, "partial_rotary_factor": 0.5},
        "layer_types": ["linear_attention", "full_attention"] * 2,
        "linear_num_value_heads": 6,
        "tie_word_embeddings": False,
    },
    "gemma4": {"rope_parameters": PROPORTIONAL, "sliding_window": WINDOW, "final_logit_softcapping": 4.0},
    "lfm2": {"block_auto_adjust_ff_dim": True, "block_multiple_of": 16},
    "ministral3": {"rope_parameters": GROWING, "tie_word_embeddings": False},
}
EXPORTABLE = [name for name in STAND_INS | RELATIVES | RECENT if name not in ("gpt-oss", "lfm2-vl")]


def check_first_token(exported, ollama):
    prompt = exported.prompt(QUESTION)
    expected = exported.log_probabilities(prompt)
    body = {"messages": QUESTION, "logprobs": True, "top_logprobs": 3, "stream": False}
    reply = ollama("api/chat", model="stand-in", options={"temperature": 0, "num_predict": 1, "num_thread": 1}, **body)
    assert reply["prompt_eval_count"] == len(prompt)
    found = {one["token"].strip(): one["logprob"] for one in reversed(reply["logprobs"][0]["top_logprobs"])}
    best = exported.tokenizer.decode(expected.argmax()).strip()
    assert found[best] == pytest.approx(expected.max().item(), abs=0.03)


def check_network(folder):
    exported = Exported(make_sensitive(folder))
    with llama_server(exported.gguf) as ask:
        check_greedy_tokens(exported, ask, exported.prompt(TURNS))


@pytest.mark.parametrize(("name", "kind"), [("gemma3", "gemma3"), ("mistral-nemo", "mistral3"), ("lfm2", "lfm2_vl")])
def test_a_model_that_also_sees_gives_its_text_model(tmp_path, name, kind):
    folder = stand_in(tmp_path / "original", name, tie_word_embeddings=True)
    text = transformers.AutoConfig.from_pretrained(folder)
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=dict(TOWER))
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    check_network(folder)


def test_gemma_4_with_experts_and_keys_for_values(tmp_path):
    """As the larger models are."""
    shape = {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
    shape |= {"attention_k_eq_v": True, "num_key_value_heads": 2, "num_global_key_value_heads": 1}
    shape |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
    check_network(stand_in(tmp_path / "original", "gemma4", **shape))


def test_gemma_4_without_towers_or_a_cap_on_its_logits(tmp_path):
    folder = stand_in(tmp_path / "original", "gemma4")
    size = transformers.AutoConfig.from_pretrained(folder).text_config.vocab_size
    text = GROUPED | {"vocab_size": size, "layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 32}
    config = transformers.AutoConfig.for_model("gemma4_unified", text_config=text | {"sliding_window": 8})
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    check_network(folder)


@pytest.mark.parametrize("name", EXPORTABLE)
def test_a_stand_in_gets_the_same_ids_and_greedy_tokens(name, tmp_path, ollama):
    exported = Exported(make_sensitive(stand_in(tmp_path / "original", name, **CHANGES.get(name, {}))))
    ollama.create("stand-in", exported.modelfile)
    with llama_server(exported.gguf) as ask:

        def served(text):
            return ask("tokenize", content=text, add_special=True)["tokens"]

        assert not re.search("differently from training|only approximates", exported.modelfile.read_text())
        for messages in [*exported.chats, PADDED, [{"role": "user", "content": TEXT}]]:
            assert served(ask("apply-template", messages=messages)["prompt"]) == exported.prompt(messages)
            # For Gemma 4, Ollama writes the BOS that llama.cpp adds.
            assert served(ollama.prompt("stand-in", messages).removeprefix("<bos>")) == exported.prompt(messages)
        forged = [{"role": "user", "content": f"Hello{exported.tokenizer.eos_token}there"}]
        ends = served(ask("apply-template", messages=forged)["prompt"]).count(exported.tokenizer.eos_token_id)
        assert ends == exported.prompt(QUESTION).count(exported.tokenizer.eos_token_id)
        if name != "phi3":  # Its chats have no space after a marker, so its texts get none either.
            assert served(TEXT) == exported.tokenizer.encode(TEXT)
        assert len(exported.prompt(TURNS)) > WINDOW
        check_greedy_tokens(exported, ask, exported.prompt(TURNS))
    check_first_token(exported, ollama)

    file = gguf.GGUFReader(exported.gguf)
    ends = [file.get_field(f"tokenizer.ggml.{end}_token_id") for end in ("eos", "eot", "eom")]
    stops = json.loads((exported.original / "generation_config.json").read_text())["eos_token_id"]
    assert {end.contents() for end in ends if end} >= set(stops)
