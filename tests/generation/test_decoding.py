import json
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.generation import logits_process

from pipeline.config.generation import DebtLedgerSettings, SpanInferenceSettings
from pipeline.generation.constraints import Constraints
from pipeline.generation.decoding import generate
from pipeline.generation.grammar import Syntax, read
from pipeline.generation.sampling import Sampler, Sampling
from pipeline.generation.spans import SpanBank
from pipeline.generation.text import Completion, summary, text_prompt
from pipeline.models.folders import SavedModel, TrainingInfo
from tests.models.families import ARCHS, tiny, tokens


def saved(arch="qwen3", **keys):
    return SavedModel(*tiny(arch, **keys), TrainingInfo("pretrain", 0, 0, 1.0, 32, None))


@pytest.mark.parametrize("arch", ARCHS)
def test_span_inference_gives_the_same_tokens_in_fewer_passes(arch):
    outputs, counts = [], [Counter(), Counter()]
    for enabled in (False, True):
        model, tokenizer = tiny(arch, span_inference={"enabled": enabled})
        prompt = tokens(tokenizer, 9).numpy()[0]
        ids = prompt.reshape(9, -1)[:3, 0]
        # Three tokens to choose from, so that spans come again and drafts both hold and fail.
        constraints = Constraints(tokenizer, DebtLedgerSettings(), (), prompt)
        constraints.shifts = lambda _, size=tokenizer.vocab_size, ids=ids: torch.full((size,), -torch.inf).index_fill(
            0, torch.tensor(ids), 0
        )
        samplings = [Sampling(25, temperature, seed=3) for temperature in (0, 0.1, 0.5, 5)]
        outputs.append(
            [
                np.concatenate(list(generate(model, prompt, (), one, constraints, counts[enabled]))).tolist()
                for one in samplings
            ]
        )
    assert outputs[0] == outputs[1]
    assert 0 < counts[1]["accepted"] < counts[1]["drafted"]
    assert counts[0]["passes"] == 100 > counts[1]["passes"]


def test_the_bank_prefers_the_longer_context_and_keeps_its_limits():
    text = list("abcXY.zbcQR.abc")
    assert SpanBank(SpanInferenceSettings(bank_max_tokens=2)).draft(text) == ["X", "Y"]
    assert SpanBank(SpanInferenceSettings(bank_max_tokens=2)).draft([*text, *"wbc"]) == ["w", "b"]
    assert SpanBank(SpanInferenceSettings(bank_entries=2)).draft(text) == []


JSON = st.recursive(
    st.text() | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=6
)


@given(JSON, st.data())
def test_any_json_is_balanced_however_it_is_cut(value, data):
    text = json.dumps([value], ensure_ascii=False).encode()
    cut = data.draw(st.integers(1, len(text) - 1))
    first = read(Syntax(), text[:cut])
    second = read(first.after, text[cut:])
    assert first.after.open
    assert (first.wrong, second.wrong, second.after) == (False, False, Syntax())


@pytest.mark.parametrize(
    ("text", "still_open", "wrong"),
    [("(]", b"(", True), (")", b"", True), ('("])', b'("', False), ('"\\"', b'"', False), ("```x", b"`", False),
     ("```()``````", b"`", False), ("```(```", b"`(", True), ("` `` x", b"", False)],
)  # fmt: skip
def test_the_machine_tracks_brackets_strings_and_fences(text, still_open, wrong):
    reading = read(Syntax(), text.encode())
    assert (reading.after.open, reading.wrong) == (still_open, wrong)


def shifts(tokenizer, prompt, remaining=50, **ledger):
    values = Constraints(
        tokenizer, DebtLedgerSettings(**ledger), [tokenizer.end_of_text], tokenizer.encode(prompt)
    ).shifts(remaining)
    found = {text: float(values[tokenizer.encode(text)[0]]) for text in ("]", ")", "(", "a")}
    return list((found | {"end": float(values[tokenizer.end_of_text])}).values())


def test_the_ledger_presses_blocks_and_keeps_the_budget(tokenizer):
    never = -np.inf
    assert shifts(tokenizer, "}([") == pytest.approx([0.6, never, 0, 0, never])
    assert shifts(tokenizer, "([", enabled=False) == [0, never, 0, 0, 0]
    assert shifts(tokenizer, "([", max_outstanding=2, pressure_weight=1) == [2, never, never, 0, never]
    assert shifts(tokenizer, "([", remaining=2, pressure_weight=0) == [0, never, never, never, never]
    assert shifts(tokenizer, "()", remaining=1) == [never, never, never, 0, 0]


@pytest.mark.parametrize("arch", ["qwen3", "luna", "chimera"])
def test_each_flag_changes_the_share_of_unbalanced_outputs(arch):
    def unbalanced(**keys):
        model = saved(arch, **keys)
        return summary(
            Completion(model, text_prompt(model, 'f([{"'), Sampling(10, 1.0, seed)).complete() for seed in range(4)
        )["unbalanced_share"]

    assert unbalanced(grammar={"mode": "balanced"}) == 0
    assert unbalanced(grammar={"mode": "balanced"}, debt_ledger={"enabled": False}) == 1
    assert unbalanced(grammar={"mode": "balanced", "enabled": False}) == unbalanced() == 1


@pytest.mark.parametrize(
    "keys", [{"top_k": 3}, {"top_p": 0.6}, {"repetition_penalty": 3.0}, {"top_k": 5, "top_p": 0.8}]
)
def test_sampling_draws_from_the_distribution_of_transformers(keys):
    logits, seen = torch.tensor([[2.0, 1.5, 1.0, 0.5, 0.0, -0.5, -1.0]]), torch.tensor([[0, 5]])
    sampling, expected = Sampling(temperature=1.3, **keys), logits
    for processor in (
        logits_process.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty),
        logits_process.TemperatureLogitsWarper(1.3),
        logits_process.TopKLogitsWarper(sampling.top_k or 7),
        logits_process.TopPLogitsWarper(sampling.top_p),
    ):
        expected = processor(seen, expected)
    draws = [Sampler(Sampling(temperature=1.3, seed=seed, **keys), [0, 5])(logits[0]) for seed in range(2000)]
    shares, chances = np.bincount(draws, minlength=7) / 2000, expected.softmax(-1)[0].numpy()
    np.testing.assert_array_equal(shares == 0, chances == 0)
    np.testing.assert_allclose(shares, chances, atol=0.035)
