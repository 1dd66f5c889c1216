"""The popular families in real llama.cpp and Ollama, against `transformers`."""

import json

import gguf
import pytest
import torch
import transformers

from tests.export.exported import PADDED, TURNS, Exported, check_greedy_tokens
from tests.export.servers import llama_server
from tests.models.standins import RELATIVES, STAND_INS, stand_in

pytestmark = pytest.mark.slow

TEXT = "Naïve café, l'été: 12345 + 6.78 = 🙂👩‍🚀 数据\n\n  Mia's   kite\t(RED) McDonald/\n"
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 512}
LINEAR = {
    "full_attention": {"rope_type": "linear", "rope_theta": 500.0, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
CHANGES = {
    "llama3.2": {"dtype": torch.bfloat16},
    "qwen2.5": {"rope_parameters": YARN},
    "gemma3": {"rope_parameters": LINEAR, "query_pre_attn_scalar": 64, "sliding_window": 24},
    "mistral": {"sliding_window": 1024},
}
EXPORTABLE = [name for name in STAND_INS | RELATIVES if name != "gpt-oss"]


def telling(folder):
    """Gains start equal and biases at zero, which would hide a mix-up. And Ollama shows no broken character."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    torch.manual_seed(0)
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += 0.3 * torch.randn_like(weight)
    for index, row in enumerate(model.get_output_embeddings().weight.data):
        if not tokenizer.decode(index).strip().isalpha():
            row.mul_(0.2)
    model.save_pretrained(folder)
    return folder


def check_first_token(exported, ollama, tolerance):
    prompt = exported.prompt(TURNS)
    expected = exported.log_probabilities(prompt)
    body = {"messages": TURNS, "logprobs": True, "top_logprobs": 3, "stream": False}
    reply = ollama("api/chat", model="stand-in", options={"temperature": 0, "num_predict": 1, "num_thread": 1}, **body)
    assert reply["prompt_eval_count"] == len(prompt)
    found = {one["token"].strip(): one["logprob"] for one in reversed(reply["logprobs"][0]["top_logprobs"])}
    best = exported.tokenizer.decode(expected.argmax()).strip()
    assert found[best] == pytest.approx(expected.max().item(), abs=tolerance)


def test_a_model_that_also_sees_gives_its_text_model(tmp_path):
    folder = stand_in(tmp_path / "original", "gemma3")
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=transformers.AutoConfig.from_pretrained(folder), vision_config=vision
    )
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(folder)
    exported = Exported(telling(folder))
    with llama_server(exported.gguf) as ask:
        check_greedy_tokens(exported, ask, exported.prompt(TURNS))


@pytest.mark.parametrize("name", EXPORTABLE)
def test_a_stand_in_gets_the_same_ids_and_greedy_tokens(name, tmp_path, ollama):
    exported = Exported(telling(stand_in(tmp_path / "original", name, **CHANGES.get(name, {}))))
    ollama.create("stand-in", exported.modelfile)
    with llama_server(exported.gguf, "--ctx-size", "512", "--parallel", "1") as ask:

        def served(text):
            return ask("tokenize", content=text, add_special=True)["tokens"]

        padded = [] if name == "phi4-mini" else [PADDED]  # Its markers swallow white space, and llama.cpp's don't.
        assert ("white space" in exported.modelfile.read_text()) == (not padded)
        for messages in [*exported.chats, *padded, [{"role": "user", "content": TEXT}]]:
            assert served(ask("apply-template", messages=messages)["prompt"]) == exported.prompt(messages)
            assert served(ollama.prompt("stand-in", messages)) == exported.prompt(messages)
        if name != "phi3":  # Its chats have no space after a marker, so its texts get none either.
            assert served(TEXT) == exported.tokenizer.encode(TEXT)
        check_greedy_tokens(exported, ask, exported.prompt(TURNS))
    # The sliding windows of Ollama's own engine are one token too long.
    check_first_token(exported, ollama, 0.15 if name == "gemma3" else 0.03)

    file = gguf.GGUFReader(exported.gguf)
    ends = [file.get_field(f"tokenizer.ggml.{end}_token_id") for end in ("eos", "eot", "eom")]
    stops = json.loads((exported.original / "generation_config.json").read_text())["eos_token_id"]
    assert {end.contents() for end in ends if end} >= set(stops)
