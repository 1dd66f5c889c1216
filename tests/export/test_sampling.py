"""llama-server and Ollama draw from the tokens that `transformers` draws from, given the same folder."""

import json

import pytest
import torch
import transformers

from pipeline.export.sampling import ServedSampling
from pipeline.export.serving import write_served
from tests.export.exported import QUESTION, Exported, load, make_sensitive
from tests.export.servers import llama_server
from tests.models.standins import stand_in

CUTTING = {"do_sample": True, "temperature": 2.0, "top_k": 30, "top_p": 0.8, "min_p": 0.2, "repetition_penalty": 1.5}


def with_sampling(tmp_path, settings):
    exported = Exported(make_sensitive(stand_in(tmp_path / "original", "qwen3")))
    path = exported.folder / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    write_served(exported.folder, exported.gguf, exported.modelfile, "f16")
    return exported


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folder_says", "meaning"),
    [
        ({}, {"do_sample": True, "temperature": 0.7, "top_k": 0}),
        ({"do_sample": True}, {}),
        (CUTTING, {}),
    ],
)
def test_llama_server_gives_each_token_the_chance_that_transformers_does(tmp_path, folder_says, meaning):
    exported = with_sampling(tmp_path, folder_says)
    prompt = exported.prompt(QUESTION)
    options = {"max_new_tokens": 1, "output_scores": True, "return_dict_in_generate": True}
    expected = load(exported.folder).generate(torch.tensor([prompt]), **options, **meaning).scores[0][0].softmax(-1)
    with llama_server(exported.gguf) as ask:
        reply = ask("completion", prompt=prompt, n_predict=1, n_probs=len(expected), post_sampling_probs=True, seed=0)
    found = torch.zeros_like(expected)
    for one in reply["completion_probabilities"][0]["top_probs"]:
        found[one["id"]] = one["prob"]
    assert (found > 0).tolist() == (expected > 0).tolist()
    assert found.tolist() == pytest.approx(expected.tolist(), abs=0.003)


@pytest.mark.slow
def test_ollama_draws_from_all_tokens_unless_the_folder_says_otherwise(tmp_path, ollama):
    """Its own `top_k` is 40. At this temperature, all tokens are equally likely."""

    def drawn(exported):
        ollama.create("sampler", exported.modelfile)
        body = {"model": "sampler", "messages": QUESTION, "stream": False}
        replies = (
            ollama("api/chat", options={"num_predict": 1, "num_thread": 1, "seed": n}, **body) for n in range(70)
        )
        return {reply["message"]["content"] for reply in replies}

    assert len(drawn(with_sampling(tmp_path / "all", {"temperature": 100.0}))) > 40
    shown = [line.split() for line in ollama("api/show", model="sampler")["parameters"].splitlines()]
    assert ["top_p", "1"] in shown
    assert len(drawn(with_sampling(tmp_path / "three", {"temperature": 100.0, "top_k": 3}))) == 3


def test_a_folder_that_does_not_sample_is_served_greedily(tmp_path):
    transformers.GenerationConfig(do_sample=False).save_pretrained(tmp_path)
    assert ServedSampling.read(tmp_path).temperature == 0
