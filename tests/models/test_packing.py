"""Attention per document, against one dense mask."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pipeline.models import kernels, packing
from pipeline.models.base import ForwardOptions
from pipeline.models.packing import BandedAttention, Packing, document_lengths
from tests.models.families import smallest, tiny, tokens


@st.composite
def documents(draw):
    length = draw(st.integers(1, 90))
    begins = st.lists(st.integers(0, length), max_size=8)
    rows = draw(st.lists(begins, min_size=1, max_size=3))
    return torch.tensor([[sum(begin <= at for begin in row) for at in range(length)] for row in rows])


def with_dense_mask(q, k, v, ids, window=None):
    distances = torch.arange(ids.shape[1])[:, None] - torch.arange(ids.shape[1])
    mask = (ids[:, :, None] == ids[:, None]) & (distances >= 0) & (distances < (window or ids.shape[1]))
    k, v = (x.repeat_interleave(2, 1) for x in (k, v))
    return (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(~mask[:, None], -torch.inf).softmax(-1) @ v


def heads(ids):
    torch.manual_seed(0)
    return [torch.randn(len(ids), count, ids.shape[1], 8, requires_grad=True) for count in (4, 2, 2)]


def assert_same(found, expected, inputs):
    assert_close(found, expected)
    upstream = torch.randn_like(found)
    assert_close(*(torch.autograd.grad(result, inputs, upstream) for result in (found, expected)), atol=1e-4, rtol=1e-4)


@settings(max_examples=60)
@given(documents(), st.none() | st.integers(1, 40))
def test_buckets_and_bands_give_the_values_and_gradients_of_a_dense_mask(ids, window):
    qkv = heads(ids)
    assert_same(Packing(ids).attend(*qkv, window=window), with_dense_mask(*qkv, ids, window), qkv)
    reach = int(document_lengths(ids.numpy()).max())
    assert_same(BandedAttention(ids, reach).attend(*qkv), with_dense_mask(*qkv, ids), qkv)


@pytest.mark.parametrize("window", [None, 3])
def test_the_variable_length_kernel_is_given_the_borders_and_the_window_that_it_documents(monkeypatch, window):
    def as_documented(q, k, v, borders, _, longest, *rest, scale, window_size):
        assert (borders.dtype, longest, window_size[1]) == (torch.int32, 7, 0)
        ids = torch.bucketize(torch.arange(len(q)), borders, right=True)
        distances = torch.arange(len(q))[:, None] - torch.arange(len(q))
        mask = (ids[:, None] == ids) & (distances >= 0) & ((distances <= window_size[0]) | (window_size[0] < 0))
        return F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in (q, k, v)), mask).transpose(0, 1)

    monkeypatch.setattr(packing, "has_varlen", lambda q: True)
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", as_documented)
    ids = torch.tensor([[1] * 7 + [2] * 3, [2] * 4 + [3] * 6])
    qkv = heads(ids)
    assert_same(Packing(ids).attend(*qkv, window=window), with_dense_mask(*qkv, ids, window), qkv)


def test_torch_s_own_variable_length_attention_takes_our_arguments():
    with FakeTensorMode():
        q, k = (torch.empty(20, count, 16, dtype=torch.bfloat16) for count in (4, 2))
        assert kernels.varlen_attention(q, k, k, torch.empty(5, dtype=torch.int32), 7, 0.3, 5).shape == q.shape


class Largest(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.elements = self.attention_work = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        self.elements = max([self.elements, *(leaf.numel() for leaf in tree_leaves(result) if torch.is_tensor(leaf))])
        if "attention" in str(operation) and "backward" not in str(operation):
            self.attention_work += arguments[0].numel() * arguments[1].shape[2]
        return result


@pytest.mark.parametrize("arch", ["qwen3", "luna", "moth", "hub"])
def test_long_rows_cost_what_their_chats_cost_and_give_each_the_same_loss(arch):
    model, tokenizer = smallest(arch, max_seq_len=2048)
    row = tokens(tokenizer, 65)
    inputs, targets = (torch.cat([part] * 32, dim=1) for part in (row[:, :-1], row[:, 1:]))
    ids = torch.from_numpy(np.repeat(np.arange(48), [100, 19, 9] * 16))[None]
    costs = []
    losses = []
    for length in (256, 2048):
        with Largest() as cost:
            batch = (x.reshape(-1, length, *x.shape[2:]) for x in (inputs, ids, targets))
            result = model(*batch, ForwardOptions("fused"))
            result.total.backward()
        costs.append((cost.elements, cost.attention_work))
        losses.append(result.nll_BT.flatten())
    assert costs[0] == costs[1]
    assert costs[1][1] > 0 and costs[1][0] < 2048**2 / 2
    assert_close(*losses)


@pytest.mark.parametrize("arch", ["qwen3", "moth"])
@pytest.mark.slow
def test_compiled_blocks_take_other_documents_without_compiling_again(arch):
    model, tokenizer = tiny(arch)
    row = tokens(tokenizer, 65)
    graphs = []
    expected = [model.logits(row, (torch.arange(65) // size)[None]) for size in (9, 20, 40)]
    for block in model.blocks:
        block.compile(backend=lambda graph, _: graphs.append(graph) or graph, dynamic=False)
    counts = []
    for size, logits in zip((9, 20, 40), expected, strict=True):
        assert_close(model.logits(row, (torch.arange(65) // size)[None]), logits)
        counts.append(len(graphs))
    torch.compiler.reset()
    assert 0 < counts[0] == counts[-1]


def test_off_the_cpu_grouped_heads_are_spelled_out_for_the_kernels_that_know_none(monkeypatch):
    seen = []
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda q, k, *_, **keys: seen.append((k.shape[1], keys)))
    q, k = (torch.empty(1, count, 5, 8, device="meta") for count in (4, 2))
    kernels.masked_attention(q, k, k, None)
    assert (seen[0][0], seen[0][1]["enable_gqa"]) == (4, False)
