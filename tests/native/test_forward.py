"""The native forward pass with a cache, against the model's own logits."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pipeline.generation.batching import continuations
from pipeline.generation.decoders import left_padded
from pipeline.generation.sampling import Sampling
from pipeline.models.dense import network
from pipeline.models.native.decoding import NativeForward, decode_in, native_forward
from pipeline.models.native.weights import Matmul
from tests.native.cpus import CPUS, library_for
from tests.native.models import KINDS, random_model, vocab_size_of


def random_prompts(rng, model):
    """Most begin like an earlier one, and some are the same."""
    prompts = [rng.integers(vocab_size_of(model), size=rng.choice([1, 2, 17, 40, 300]))]
    for _ in range(rng.choice([0, 1, 4, 20])):
        earlier = prompts[rng.integers(len(prompts))]
        own = rng.integers(vocab_size_of(model), size=rng.choice([0, 1, 9]))
        prompts.append(np.concatenate([earlier[: rng.integers(1, len(earlier) + 1)], own]))
    return prompts


@pytest.mark.parametrize("kind", [*KINDS, "lfm2", "moth", "chimera"])
@pytest.mark.parametrize("cpu", CPUS)
@torch.no_grad()
def test_logits_are_the_model_s_for_any_shape_prefix_and_fork(cpu, kind):
    for seed in range((12 if kind in KINDS else 5) if cpu == "own" else 3):
        rng = np.random.default_rng([seed, len(cpu)])
        model = random_model(rng, kind, **{"engram_layers": []} if kind == "moth" else {}).requires_grad_(False)
        prompts = random_prompts(rng, model)
        rows = rng.integers(len(prompts), size=rng.choice([1, 3, 14]))
        following = torch.from_numpy(rng.integers(vocab_size_of(model), size=(len(rows), 4)))
        whole = [torch.cat([torch.from_numpy(prompts[row]), own]) for row, own in zip(rows, following, strict=True)]
        expected = torch.stack([model.logits(tokens[None])[0, -5:] for tokens in whole])
        tolerances = {Matmul(): 1e-5, Matmul(int16=True): 1e-3, Matmul(bf16=True): 0.03, Matmul(int8=True): 0.08}
        for matmul, tolerance in ({Matmul(): 1e-3} if kind == "chimera" else tolerances).items():
            forward = NativeForward(model.native_network(), model.settings, library_for(cpu, decoding=True), matmul)
            prompts_BT, padding_B = left_padded(prompts)
            cache = forward.padded_cache(padding_B)
            states = [forward.states(prompts_BT, cache)[rows, -1:]]
            forward.keep_rows(cache, torch.from_numpy(rows))
            forward.states(following.flip(1), copy.deepcopy(cache))
            states += [forward.states(part, cache) for part in following.split([1, 2, 1], dim=1)]
            found = torch.stack([forward.state_logits(one) for one in torch.cat(states, dim=1).unbind(1)], dim=1)
            assert (found - expected).norm() < tolerance * expected.norm(), (seed, matmul)
            assert not matmul.int8 or (found - expected).norm() > 1e-4 * expected.norm()


def test_prompts_read_their_shared_prefix_once():
    model = random_model(np.random.default_rng(0))
    forward = native_forward(model)
    prompts_BT, padding_B = left_padded([np.array(one) for one in ([1, 2, 3, 4], [5], [1, 2, 6], [1, 2, 3], [5])])
    cache = forward.padded_cache(padding_B)
    forward.states(prompts_BT, cache)
    assert cache.slots.count == 6


def test_a_final_model_reads_only_what_a_prompt_adds_to_the_last_sequence(monkeypatch):
    model = random_model(np.random.default_rng(0))
    decode_in(model, Matmul(), is_final=True)
    read = []
    real = NativeForward.states
    prompt = np.arange(20)
    native_forward(model)
    monkeypatch.setattr(NativeForward, "states", lambda *given: read.append(given[1].numel()) or real(*given))
    for turn, expected in enumerate((20, 4, 4, 1, 26)):
        if turn == 4:
            prompt[5] = 0
        read.clear()
        (answer,) = continuations(model, [prompt], Sampling(12))
        np.testing.assert_array_equal(answer, in_pytorch(model, [prompt])[0])
        assert read[0] == expected
        prompt = np.concatenate([prompt, answer, [1, 2, 3]]) if turn < 2 else prompt[:31].copy()


def in_pytorch(model, prompts):
    twin = copy.deepcopy(model)
    decode_in(twin, None)
    return np.stack(continuations(twin, prompts, Sampling(12)))


@pytest.mark.parametrize("kind", [*KINDS, "chimera"])
def test_decoding_follows_weights_that_are_trained_or_replaced(kind):
    rng = np.random.default_rng(1)
    model = random_model(rng, kind)
    prompts = random_prompts(rng, model)
    seen = []
    for change in (
        lambda weight: None,
        lambda weight: weight.data.mul_(-3),
        lambda weight: setattr(weight, "data", weight.roll(1)),
    ):
        for weight in list(model.trained_parameters().values())[:: 3 if kind != "lora" else 1]:
            change(weight)
        seen.append(np.stack(continuations(model, prompts, Sampling(12))))
        assert native_forward(model)
        np.testing.assert_array_equal(seen[-1], in_pytorch(model, prompts))
    assert len({tokens.tobytes() for tokens in seen}) == 3


def test_a_changed_block_decodes_in_pytorch(monkeypatch):
    def forward(self, x, norm):
        gate, up = norm.project(x, (self.gate_proj, self.up_proj))
        return self.down_proj(F.gelu(gate) * up)

    monkeypatch.setattr(network.SwiGLU, "forward", forward)
    assert native_forward(random_model(np.random.default_rng(2))) is None
