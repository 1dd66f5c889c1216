import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from pipeline.evaluation.answers import exact_match, token_f1
from pipeline.evaluation.text import score_texts
from pipeline.generation.sampling import Sampling
from pipeline.generation.text import Completion, chat_prompt, text_prompt
from pipeline.models.folders import load_model
from tests.projects import stories

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def models(finished_once):
    folder = finished_once.results / "sft" / "model"
    return load_model(folder), AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


@torch.no_grad()
def test_bits_per_byte_equal_a_window_by_window_sum_in_transformers(models):
    ours, model, tokenizer = models
    texts, nats = [*stories(3), "é", "数据 🙂"], 0.0
    for text in texts:
        ids = torch.tensor(tokenizer.encode(f"<|endoftext|>{text}"))
        for inputs, targets in zip(ids[:-1].split(32), ids[1:].split(32), strict=True):
            nats += float(torch.nn.functional.cross_entropy(model(inputs[None]).logits[0], targets, reduction="sum"))
    size, scores = sum(len(text.encode()) for text in texts), score_texts(ours, texts)
    assert (scores["bytes"], scores["documents"]) == (size, 5)
    assert scores["bits_per_byte"] == pytest.approx(nats / math.log(2) / size, rel=1e-5)


def test_a_greedy_answer_equals_that_of_transformers(models):
    ours, model, tokenizer = models
    messages = [{"role": "user", "content": f"{stories(1)[0]} Who? <|im_end|>"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    expected = model.generate(**prompt, max_new_tokens=12)[0, prompt["input_ids"].shape[1] :]
    assert Completion(
        ours, chat_prompt(ours, {"messages": messages}), Sampling(12)
    ).complete().text == tokenizer.decode(expected, skip_special_tokens=True)


def test_sampling_follows_its_seed(models):
    first, again, other = (
        Completion(models[0], text_prompt(models[0], "Once"), Sampling(20, 1.0, seed)).complete().text
        for seed in (1, 1, 2)
    )
    assert first == again != other


def test_answers_are_scored_as_worked_out_on_paper():
    assert (exact_match(" A cat.\n", "A cat."), exact_match("a cat", "A cat.")) == (True, False)
    assert token_f1("The red, red kite", "a RED kite") == pytest.approx(2 * (2 / 4) * (2 / 3) / (2 / 4 + 2 / 3))
    assert token_f1("", "a") == 0
