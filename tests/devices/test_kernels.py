"""What is chosen for devices that the tests' machine lacks."""

import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from pipeline.config.training import SftSettings
from pipeline.devices.runtime import Runtime
from pipeline.generation import batching
from pipeline.generation.batching import continuations
from pipeline.generation.groups import PromptGroup, sample_groups
from pipeline.generation.sampling import Sampling
from pipeline.models import kernels
from pipeline.models.native.decoding import decode_in
from pipeline.training.plan.kernels import choose_kernels
from pipeline.training.spec import TrainingSpec
from tests.devices.simulated import PeakMemory, cuda_cards
from tests.models.families import smallest, tiny, tokens


def test_cudnn_s_attention_is_off_on_cuda(monkeypatch):
    cuda_cards(monkeypatch.setattr)
    torch.backends.cuda.enable_cudnn_sdp(True)
    Runtime.start("cuda", threads=torch.get_num_threads())
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.flash_sdp_enabled()


@pytest.mark.parametrize(
    ("capability", "stored", "compiles"),
    [((7, 5), torch.bfloat16, False), ((7, 5), torch.float32, True), ((8, 0), torch.bfloat16, True)],
)
def test_a_t4_does_not_compile_a_model_with_bf16_weights(monkeypatch, capability, stored, compiles):
    cuda_cards(monkeypatch.setattr, capability=capability)
    model, tokenizer = tiny("qwen3")
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name)  # Triton
    spec = TrainingSpec("sft", SftSettings(), model.settings, tokenizer, None, None, 0, device="cuda")
    runtime = Runtime(torch.device("cuda"), "fp16", 1)
    assert choose_kernels(spec, SimpleNamespace(compile=True), model.to(stored), runtime).compiled == compiles


@pytest.mark.parametrize(
    ("arch", "prompts"), [("qwen3", 1), ("qwen3", 3), ("moth", 1), ("moth", 3), ("hub", 1), ("hub", 3)]
)
def test_with_a_mac_s_few_key_lengths_the_tokens_are_the_same(monkeypatch, arch, prompts):
    model, tokenizer = smallest(arch, max_seq_len=128)
    decode_in(model, None)  # The native kernels are for a CPU alone.
    given = [tokens(tokenizer, 50 + length, length)[0].numpy() for length in range(prompts)]
    expected = continuations(model, given, Sampling(30))
    lengths = set()
    attention = F.scaled_dot_product_attention

    def noting(q, k, *others, **options):
        if q.shape[2] < 16:  # Not the prompts.
            lengths.add(k.shape[2])
        return attention(q, k, *others, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", noting)
    monkeypatch.setattr(kernels, "compiles_each_shape", lambda q: True)
    found = continuations(model, given, Sampling(30))
    assert [one.tolist() for one in found] == [one.tolist() for one in expected]
    assert lengths and lengths <= {64, 128, 256}


@pytest.mark.parametrize("arch", ["qwen3", "hub"])
def test_rollouts_share_a_batch_as_far_as_the_free_memory_allows(monkeypatch, arch):
    model, tokenizer = smallest(arch, max_seq_len=128)
    groups = [PromptGroup(tokens(tokenizer, 40, story)[0].numpy(), 12, story) for story in range(8)]
    decode_in(model, None)
    caches = []
    real = model.padded_cache
    monkeypatch.setattr(model, "padded_cache", lambda padding: caches.append(len(padding)) or real(padding))
    answers = []
    for free, batches in ((10**9, [8]), (6 * 10**6, [2, 2, 2, 2])):
        monkeypatch.setattr(batching, "free_memory", lambda device, free=free: free)
        caches.clear()
        with PeakMemory(model) as memory:
            weights = memory.peak
            found = sample_groups(model, groups, 4, 1.0, ())
        assert caches == batches
        assert memory.peak - weights < free
        answers.append([one.tokens.tolist() for one in itertools.chain(*found)])
    assert answers[0] == answers[1]
