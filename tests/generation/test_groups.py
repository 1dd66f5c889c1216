import functools
from collections import Counter

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from pipeline.generation.batching import continuations
from pipeline.generation.groups import PromptGroup, sample_groups
from pipeline.generation.sampling import Sampling
from pipeline.models.base import build_model
from tests.models.families import ARCHS, tiny, tokens


@functools.cache
def generating(arch):
    model, tokenizer = tiny(arch)
    if model.settings.portable() != model.settings:
        saved = model.export_weights(model.state_dict())
        model = build_model(model.settings.portable(), tokenizer)
        model.load_state_dict(model.import_weights(saved))
    return model.eval(), [tokens(tokenizer, length, story)[0].numpy() for story, length in enumerate((9, 4, 6))]


@pytest.mark.parametrize("arch", ARCHS)
def test_greedy_answers_are_those_of_ordinary_generation(arch):
    model, prompts = generating(arch)
    found = sample_groups(model, [PromptGroup(prompt, 6, 0) for prompt in prompts], 1, 0.0, ())
    assert [one.tokens.tolist() for (one,) in found] == [
        one.tolist() for one in continuations(model, prompts, Sampling(6))
    ]


@pytest.mark.parametrize("arch", ARCHS)
def test_an_answer_that_shared_its_rows_is_the_one_that_it_would_be_alone(arch, monkeypatch):
    """At a low temperature the answers part at different tokens, and many ids stop them at different ones too."""
    model, prompts = generating(arch)
    groups = [PromptGroup(prompt, 3 + index, index) for index, prompt in enumerate(prompts)]
    stops = range(0, 10_000, 7)
    together = sample_groups(model, groups, 3, 0.3, stops)
    if hasattr(model, "padded_cache"):
        monkeypatch.setattr(model, "padded_cache", lambda padding: None)
    for group, answers in zip(groups, together, strict=True):
        (alone,) = sample_groups(model, [group], 3, 0.3, stops)
        assert [one.tokens.tolist() for one in answers] == [one.tokens.tolist() for one in alone]
        assert [one.entropy for one in answers] == pytest.approx([one.entropy for one in alone], rel=1e-2, abs=1e-3)
        for one in answers:
            ids = one.tokens.reshape(len(one.tokens), -1)[:, 0]
            assert not np.isin(ids[:-1], stops).any()
            assert ids[-1] in stops or len(ids) == group.max_tokens
    assert len({one.tokens.tobytes() for answers in together for one in answers}) > len(groups)


def test_pairs_of_tokens_come_with_the_chances_that_the_logits_give():
    model, (prompt, *_) = generating("qwen3")
    temperature = 0.25
    groups = sample_groups(model, [PromptGroup(prompt, 2, seed) for seed in range(40)], 100, temperature, ())
    counts = Counter(tuple(one.tokens.tolist()) for answers in groups for one in answers)
    common = [pair for pair, _ in counts.most_common(12)]
    with torch.no_grad():
        logs = (model.logits(torch.tensor([[*prompt, pair[0]] for pair in common])) / temperature).log_softmax(-1)
    chances = [float((logs[row, -2, a] + logs[row, -1, b]).exp()) for row, (a, b) in enumerate(common)]
    found = [counts[pair] for pair in common]
    assert chisquare([*found, 4000 - sum(found)], 4000 * np.array([*chances, 1 - sum(chances)])).pvalue > 1e-3
    first = next(one for answers in groups for one in answers if tuple(one.tokens.tolist()) == common[0])
    assert first.entropy == pytest.approx(float(-(logs[0, -2:].exp() * logs[0, -2:]).sum()), rel=1e-3)
