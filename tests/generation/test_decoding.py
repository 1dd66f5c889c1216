import json
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.generation import logits_process

from pipeline.config.generation import DebtLedgerSettings, SpanInferenceSettings
from pipeline.config.loading import changed_model
from pipeline.generation.batching import generate_together
from pipeline.generation.constraints import BalancedBrackets
from pipeline.generation.decoding import generate
from pipeline.generation.grammar import SyntaxState, scan
from pipeline.generation.requests import Request
from pipeline.generation.sampling import Constraint, Sampler, Sampling, sample
from pipeline.generation.spans import SpanBank
from pipeline.generation.text import Completion, summary, text_prompt
from pipeline.models.folders import SavedModel, TrainingInfo
from tests.models.families import ARCHS, tiny, tokens


def saved(arch="qwen3", **keys):
    return SavedModel(*tiny(arch, **keys), TrainingInfo("pretrain", 0, 0, 1.0, 32, None))


class OnlyThese(Constraint):
    """A constraint that allows only some token ids."""

    def __init__(self, vocab_size, token_ids):
        self.bias = torch.full((vocab_size,), -torch.inf).index_fill(0, torch.tensor(token_ids), 0).numpy()

    def logit_bias(self, remaining):
        return self.bias

    def advance(self, tokens):
        pass


@pytest.mark.parametrize("arch", ARCHS)
def test_speculative_decoding_gives_the_same_tokens_in_fewer_passes(arch):
    def decoded(drafts):
        model, tokenizer = tiny(arch, span_inference={"enabled": drafts})
        prompt = tokens(tokenizer, 9).numpy()[0]
        # With three tokens to choose from, spans repeat, and drafts are both accepted and rejected.
        constraint = OnlyThese(tokenizer.vocab_size, prompt.reshape(9, -1)[:3, 0])
        counts = Counter()
        samplings = [Sampling(22, temperature, seed=3) for temperature in (0, 0.15, 5)]
        outputs = [np.concatenate(list(generate(model, prompt, (), one, constraint, counts))) for one in samplings]
        return [output.tolist() for output in outputs], counts

    expected, plain_counts = decoded(drafts=False)
    found, counts = decoded(drafts=True)
    assert found == expected
    assert 0 < counts["accepted"] < counts["drafted"]
    assert counts["passes"] < plain_counts["passes"] == 66


@pytest.mark.parametrize("arch", ["qwen3", "luna"])
def test_requests_with_different_settings_get_in_one_batch_what_each_gets_alone(arch):
    model, tokenizer = tiny(arch)
    shared_prompt = tokens(tokenizer, 5).numpy()[0]
    other_prompt = tokens(tokenizer, 9, 1).numpy()[0]
    allowed = other_prompt.reshape(9, -1)[:3, 0]
    cases = [
        (shared_prompt, Sampling(8), None),
        (shared_prompt, Sampling(8, repetition_penalty=5.0), None),
        (shared_prompt, Sampling(6, 1.0, seed=1), OnlyThese(tokenizer.vocab_size, allowed)),
        (other_prompt, Sampling(3, 1.0, seed=2), None),
        (other_prompt, Sampling(0), None),
        (other_prompt, Sampling(9, 0.7, seed=3, top_k=5, top_p=0.9), None),
    ]
    requests = [Request(prompt, (), sampling, constraint=constraint) for prompt, sampling, constraint in cases]
    together = [sequence.output for sequence in generate_together(model, requests)]
    for (prompt, sampling, constraint), found in zip(cases, together, strict=True):
        alone = [token[0].tolist() for token in generate(model, prompt, (), sampling, constraint)]
        assert found.tolist() == alone
        assert len(found) == sampling.max_tokens
    assert np.isin(together[2].reshape(6, -1)[:, 0], allowed).all()


@pytest.mark.parametrize(("temperature", "expected"), [(1e-40, {1}), (1e300, {0, 1, 3})])
def test_an_extreme_temperature_overflows_nothing(temperature, expected):
    logits = torch.tensor([[1.0, 30.0, -torch.inf, -30.0]])
    samplers = [Sampler(Sampling(temperature=temperature, seed=seed), np.array([0]), 1) for seed in range(50)]
    assert set(sample(logits, [0] * 50, samplers)) == expected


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
    first = scan(SyntaxState(), text[:cut])
    second = scan(first.after, text[cut:])
    assert first.after.open
    assert (first.mismatched, second.mismatched, second.after) == (False, False, SyntaxState())


@pytest.mark.parametrize(
    ("text", "still_open", "wrong"),
    [("(]", b"(", True), (")", b"", True), ('("])', b'("', False), ('"\\"', b'"', False), ("```x", b"`", False),
     ("```()``````", b"`", False), ("```(```", b"`(", True), ("` `` x", b"", False)],
)  # fmt: skip
def test_the_machine_tracks_brackets_strings_and_fences(text, still_open, wrong):
    result = scan(SyntaxState(), text.encode())
    assert (result.after.open, result.mismatched) == (still_open, wrong)


def biases(tokenizer, prompt, remaining=50, **ledger):
    values = BalancedBrackets(
        tokenizer, DebtLedgerSettings(**ledger), [tokenizer.end_of_text], tokenizer.encode(prompt)
    ).logit_bias(remaining)
    found = {text: float(values[tokenizer.encode(text)[0]]) for text in ("]", ")", "(", "a")}
    return list((found | {"end": float(values[tokenizer.end_of_text])}).values())


def test_balanced_brackets_favour_closing_forbid_mismatches_and_close_in_time(tokenizer):
    never = -np.inf
    assert biases(tokenizer, "}([") == pytest.approx([0.6, never, 0, 0, never])
    assert biases(tokenizer, "([", enabled=False) == [0, never, 0, 0, 0]
    assert biases(tokenizer, "([", max_outstanding=2, pressure_weight=1) == [2, never, never, 0, never]
    assert biases(tokenizer, "([", remaining=2, pressure_weight=0) == [0, never, never, never, never]
    assert biases(tokenizer, "()", remaining=1) == [never, never, never, 0, 0]


@pytest.mark.parametrize("arch", ["qwen3", "luna", "chimera"])
def test_each_flag_changes_the_share_of_unbalanced_outputs(arch):
    model = saved(arch)
    settings = model.model.settings

    def unbalanced(**keys):
        model.model.settings = changed_model(settings, keys)
        return summary(
            Completion(model, text_prompt(model, 'f([{"'), Sampling(6, 1.0, seed)).complete() for seed in range(2)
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
    samplers = [Sampler(Sampling(temperature=1.3, seed=seed, **keys), seen[0].numpy(), 1) for seed in range(2000)]
    draws = sample(logits, [0] * 2000, samplers)
    shares, chances = np.bincount(draws, minlength=7) / 2000, expected.softmax(-1)[0].numpy()
    np.testing.assert_array_equal(shares == 0, chances == 0)
    np.testing.assert_allclose(shares, chances, atol=0.035)
