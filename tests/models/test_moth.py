import math

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from pipeline.config.families import model_settings
from pipeline.config.training import PretrainSettings
from pipeline.data.batch import Batch
from pipeline.devices.runtime import Runtime
from pipeline.models.base import ForwardOptions
from pipeline.models.folders import TrainingInfo, save_model
from pipeline.models.moth import attention, flex
from pipeline.models.moth.engram import compressed_ids
from pipeline.models.moth.network import Moth
from pipeline.models.packing import Packing
from pipeline.tokenization.ranks import RankTokenizer
from pipeline.training.backends.torch_backend import TorchBackend
from pipeline.training.optim.param_groups import param_group_configs
from tests.models.families import tiny, tokens


def norm(x):
    return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()


def reference_logits(saved, settings, ids, documents):
    """The equations, one position at a time, on the saved tensors."""
    size = settings.head_dim
    half = settings.head_dim // 2
    length = len(ids)
    angles = torch.arange(length)[:, None, None] * settings.rope_base ** (-torch.arange(half) / half)

    def rope(x):
        u, v = norm(x).chunk(2, -1)
        return torch.cat([u * angles.cos() - v * angles.sin(), u * angles.sin() + v * angles.cos()], -1)

    def keys_values(h, weight):
        keys, values = (h @ weight.T).view(length, 2, -1, size).unbind(1)
        return rope(keys), values

    x = saved["embed.weight"][ids]
    compressed = saved["cid_map"][ids].tolist()
    primes = settings.table_sizes()
    for layer in range(settings.layers):
        w = {name.removeprefix(f"blocks.{layer}.").removesuffix(".weight"): value for name, value in saved.items()}
        if layer in settings.engram_layers:
            rows = []
            for t in range(length):
                for slot, prime in enumerate(primes):
                    mixed = 0
                    for k in range(settings.engram_orders[slot // settings.engram_heads]):
                        inside = t - k >= 0 and documents[t - k] == documents[t]
                        token = compressed[t - k] if inside else int(saved["cid_map"].max()) + 1
                        mixed ^= token * int(w["engram.multipliers"][slot, k])
                    rows.append(mixed % prime + sum(primes[:slot]))
            found = w["engram.table"][rows].view(length, -1)
            u = (norm(x) * norm(found @ w["engram.w_k"].T)).sum(-1, keepdim=True) / math.sqrt(settings.width)
            x = x + torch.sigmoid(u.sign() * u.abs().clamp(min=1e-6).sqrt()) * (found @ w["engram.w_v"].T)
        h = norm(x)
        queries = rope((h @ w["attn.w_q"].T).view(length, -1, size))
        local = keys_values(h, w["attn.w_kv_local"])
        if layer % settings.kv_group == 0:
            shared = keys_values(h, w["attn.w_kv_global"])
        heads = []
        for t in range(length):
            far = [j for j in range(t + 1) if documents[j] == documents[t]]
            near = [j for j in far if t - j < settings.swa_window]
            for head in range(settings.heads):
                own = head // (settings.heads // settings.n_kv_heads)
                keys, values = (torch.cat([shared[part][far, own], local[part][near, own]]) for part in (0, 1))
                heads.append((keys @ queries[t, head] / math.sqrt(size)).softmax(0) @ values)
        x = x + torch.cat(heads).view(length, -1) @ w["attn.w_o"].T
        x = x + (norm(x) @ w["mlp.up"].T).relu().square() @ w["mlp.down"].T
    return 15 * torch.tanh(norm(x) @ saved["head.weight"].T / 15)


@pytest.fixture
def packed():
    model, tokenizer = tiny("moth", layers=3, heads=4, swa_window=5)
    return model, tokenizer, tokens(tokenizer, 24), torch.tensor([[1] * 15 + [2] * 9])


def test_the_saved_tensors_follow_the_equations(packed, tmp_path):
    model, tokenizer, row, documents = packed
    save_model(tmp_path / "model", model, model.state_dict(), tokenizer, TrainingInfo("pretrain", 1, 1, 1.0, 32, None))
    saved = load_file(tmp_path / "model" / "model.safetensors")
    expected = reference_logits(saved, model.settings, row[0], documents[0])
    assert_close(model.logits(row, documents)[0], expected, atol=5e-5, rtol=1e-4)
    assert saved["blocks.1.engram.multipliers"].dtype == torch.int64
    assert "blocks.1.attn.w_kv_global.weight" not in saved


def test_the_fused_loss_applies_the_cap_to_the_gradient_too():
    model, tokenizer = tiny("moth", logit_softcap=0.5)
    row = tokens(tokenizer, 21)
    expected = torch.nn.functional.cross_entropy(model.logits(row[:, :-1])[0], row[0, 1:], reduction="sum")
    ours = model(row[:, :-1], None, row[:, 1:]).total
    weights = (model.head.weight, model.embed.weight)
    assert_close(ours, expected)
    assert_close(torch.autograd.grad(ours, weights), torch.autograd.grad(expected, weights))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@torch.no_grad()
def test_flex_attention_equals_sdpa_and_is_used_only_in_compiled_blocks(packed, monkeypatch):
    model, _, row, documents = packed
    made = []
    monkeypatch.setattr(flex, "is_supported", lambda *_: made.append(True) or True)
    for ids in (documents, None):
        expected = model.hidden(row, ids, None)
        assert_close(model.hidden(row, ids, None, ForwardOptions(compiled=True)), expected, atol=2e-5, rtol=1e-4)
    assert len(made) == 2
    assert flex.block_mask(row, None, 5) is flex.block_mask(row + 1, None, 5)


@pytest.mark.parametrize(("length", "window", "chat"), [(512, 5, 600), (640, 130, 300), (300, 64, 70), (900, 200, 520)])
def test_the_blocks_that_flex_attention_skips_or_takes_whole_are_those_that_torch_finds(length, window, chat):
    from torch.nn.attention.flex_attention import BlockMask, create_block_mask

    ids = torch.stack([torch.arange(length) // chat, (torch.arange(length) + 200) // chat])
    ours = flex.block_mask(ids, Packing(ids), window)
    theirs = create_block_mask(ours.mask_mod, 2, None, length, 2 * length, "cpu")
    assert_close(ours.to_dense(), theirs.to_dense())
    found, full = (BlockMask.from_kv_blocks(one.full_kv_num_blocks, one.full_kv_indices) for one in (ours, theirs))
    assert (found.to_dense() <= full.to_dense()).all()
    assert found.to_dense().any() == (chat >= 256)


def test_blocks_of_queries_give_the_logits_and_gradients_of_one_also_with_a_cache(packed, monkeypatch):
    model, _, row, documents = packed
    results = []
    for size in (512, 7):
        monkeypatch.setattr(attention, "QUERY_BLOCK_SIZE", size)
        logits = [model.logits(row, ids) for ids in (documents, None)]
        gradient = torch.autograd.grad(sum(one.square().sum() for one in logits), model.embed.weight)
        with torch.no_grad():
            cache = model.new_cache()
            results.append((logits, gradient, [model.logits(part, cache=cache) for part in row.split([3, 12, 9], 1)]))
    assert_close(*results, atol=1e-4, rtol=1e-4)


def test_a_fresh_model_has_loss_ln_v_and_gradients_spread_one_layer_per_step():
    model, tokenizer = tiny("moth", randomised=False)
    row = tokens(tokenizer, 33).numpy()
    start = {name: w.clone() for name, w in model.named_parameters()}
    rules = param_group_configs(PretrainSettings(optimizer="muon_sinkhorn"), 64, 32, 3, "random")
    backend = TorchBackend(model, rules, Runtime(torch.device("cpu"), "fp32", 1), micro_tokens=32, grad_clip=1, seed=0)
    losses = []
    moved = []
    for step in range(3):
        losses.append(float(backend.update(step, Batch(row[:, :-1], row[:, 1:]), 1.0)["loss"]))
        moved.append({name.split(".")[-2] for name, w in model.named_parameters() if not torch.equal(w, start[name])})
    assert losses[0] == pytest.approx(math.log(tokenizer.vocab_size))
    assert moved[0] == {"head"}
    assert moved[1] == {"head", "embed", "w_o", "down", "w_v"}
    assert {"table", "w_q", "up"} <= moved[2]


def test_the_primes_and_the_full_size_are_the_published_ones():
    settings = model_settings({"arch": "moth", "size": "112m"})
    primes = settings.table_sizes()
    assert (primes[:3], primes[-1], sum(primes)) == ([262_147, 262_151, 262_153], 262_337, 4_195_906)
    assert model_settings({"arch": "moth", "size": "micro"}).table_sizes() == [1009, 1013, 1019, 1021]
    with torch.device("meta"):
        state = Moth(settings, torch.arange(32_768)).state_dict()
    assert sum(value.numel() for name, value in state.items() if "multipliers" not in name) == 431_165_568
    assert settings.parameters(32_768) == 431_165_568 - 32_768


def test_tokens_that_differ_in_case_accents_or_spacing_share_a_compressed_id():
    words = [word.encode() for word in ("Café", " cafe", "CAFE\n", "cafes", "  ")]
    ranks = {token: rank for rank, token in enumerate([*(bytes([byte]) for byte in range(256)), *words])}
    ids = compressed_ids(RankTokenizer("bpe", ranks, r"[\s\S]")).tolist()
    assert ids[256] == ids[257] == ids[258] != ids[259]
    assert ids[260] == ids[ord(" ")] == ids[ord("\n")]
    assert ids[0xC3] != ids[0xC4]
    assert sorted(set(ids)) == list(dict.fromkeys(ids)) == list(range(max(ids) + 1))


@pytest.mark.parametrize("keys", [{"head_dim": 33}, {"heads": 3}, {"ffn_mult": 0.5}, {"engram_layers": [2]}])
def test_an_impossible_shape_is_refused(keys):
    with pytest.raises(ValueError, match=r"even head size|must divide|at least 64|below layers"):
        model_settings({"arch": "moth", "size": "micro", **keys})
