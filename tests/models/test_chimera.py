"""The checks of Chimera's specification that the shared contract doesn't cover."""

import copy
import math
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from pipeline.config.families import model_settings
from pipeline.config.loading import RawConfig
from pipeline.config.training import PretrainSettings
from pipeline.data.batch import Batch
from pipeline.errors import UserError
from pipeline.export.packed import write_packed
from pipeline.generation.decoding import generate
from pipeline.generation.sampling import Sampling
from pipeline.models.base import ForwardOptions, Role
from pipeline.models.chimera import valve
from pipeline.models.chimera.bitlinear import BitLinear, pack, ternarize, unpack
from pipeline.models.chimera.memory import Memory, gradient_factors, recall
from pipeline.models.chimera.mlstm import mlstm_steps
from pipeline.models.chimera.network import MIXERS, Chimera
from pipeline.models.folders import TrainingInfo, load_model, save_model
from pipeline.models.native.decoding import decode_in
from pipeline.models.native.weights import Matmul
from pipeline.training.backends.torch_backend import run_checkpointed
from pipeline.training.optim.param_groups import param_group_configs
from tests.models.families import SMALLEST, backend_for, tiny, tokens


def shape(**keys):
    return model_settings({"arch": "chimera", "size": "micro", **keys})


def config(**sections):
    return RawConfig({"data": {"text": "x"}, **sections}, {}).validate()


def mixer(kind, depth=2):
    torch.manual_seed(0)
    titans = {"local_window_size": 32, "memory_depth": depth}
    module = MIXERS[kind](shape(gated_deltanet={"chunk_size": 16}, titans=titans)).double()
    with torch.no_grad():
        for name, weight in module.named_parameters():
            weight.add_(10 * (name == "b_i") + 0.2 * torch.randn_like(weight))
    return module


@pytest.mark.parametrize(("kind", "depth"), [*((kind, 2) for kind in MIXERS), ("TM", 1)])
@pytest.mark.parametrize("length", [1, 15, 16, 17, 70])
def test_chunked_equals_recurrent_equals_cached_decoding(kind, depth, length):
    module = mixer(kind, depth)
    x = torch.randn(2, length, 64, dtype=torch.float64, requires_grad=True)
    close = {"atol": 1e-11, "rtol": 1e-10}
    reference, chunked = (module(x, {}, recurrent=recurrent) for recurrent in (True, False))
    assert_close(chunked, reference, **close)
    assert_close(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (chunked, reference)), atol=1e-8, rtol=1e-8)
    for size in (1, 7, 37):
        state = {}
        assert_close(
            torch.cat([module(part, state, recurrent=size == 1) for part in x.split(size, 1)], 1), reference, **close
        )


@pytest.mark.parametrize("kind", MIXERS)
@pytest.mark.parametrize("training", [True, False])
def test_no_mixer_sees_later_tokens_or_other_rows(kind, training):
    module = mixer(kind).train(training)
    x = torch.randn(2, 50, 64, dtype=torch.float64)
    changed = torch.randn_like(x)
    changed[0, :21] = x[0, :21]
    before, after = (module(rows, {}, recurrent=False)[0] for rows in (x, changed))
    assert_close(after[:21], before[:21], atol=1e-12, rtol=0)
    assert not torch.allclose(after[21], before[21])


def test_the_mlstm_equals_its_form_without_a_stabiliser():
    torch.manual_seed(0)
    q, k, v, gates = torch.randn(4, 1, 1, 9, 3, dtype=torch.float64)
    i = gates[..., 0]
    f = F.logsigmoid(gates[..., 1])
    ours = mlstm_steps(q, k, v, i, f, torch.zeros(1, 1, 3, 4).double(), torch.zeros(1, 1, 1, 1).double())[0]
    M = torch.zeros(3, 3).double()
    n = torch.zeros(3).double()
    for t in range(9):
        M = f[0, 0, t].exp() * M + i[0, 0, t].exp() * torch.outer(k[0, 0, t], v[0, 0, t])
        n = f[0, 0, t].exp() * n + i[0, 0, t].exp() * k[0, 0, t]
        assert_close(ours[0, 0, t], M.T @ q[0, 0, t] / max(abs(n @ q[0, 0, t]), 1), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("depth", [1, 2])
def test_the_memory_s_written_out_gradients_are_autograd_s(depth):
    weights = [(torch.randn(5, 5, dtype=torch.float64) / 5**0.5).requires_grad_() for _ in range(depth)]
    k, v = F.normalize(torch.randn(2, 1, 5, dtype=torch.float64), dim=-1)
    expected = torch.autograd.grad((recall(weights, k) - v).square().sum() / 2, weights)
    assert_close([delta.T @ a for delta, a in gradient_factors(weights, k, v)], list(expected))


@pytest.mark.parametrize("eta", [0.01, 0.5, 0.9, 0.99])
def test_the_memory_stays_finite_on_one_token_repeated(eta):
    torch.manual_seed(0)
    start = [torch.randn(2, 32, 32) * 32**-0.5 for _ in range(2)]
    q, k, v = F.normalize(torch.randn(3, 1, 2, 1, 32), dim=-1).expand(-1, -1, -1, 512, -1)
    gates = (torch.full((1, 2, 512), value) for value in (-1e-4, math.log(eta), 0.5 * (1 - eta) / 16))
    assert Memory.empty(start, 1).write_chunks(start, q, k, v, *gates).abs().max() < 10


def test_a_memory_whose_weights_have_grown_large_stays_finite():
    module = mixer("TM").float()
    x = torch.randn(2, 1, 64).expand(2, 512, 64)
    for weight in module.start:
        weight.data *= 6
    module(x, {}, recurrent=False).square().sum().backward()
    assert all(weight.grad.isfinite().all() for weight in module.parameters())


def test_the_mixer_cores_stay_in_float32_under_autocast():
    model, tokenizer = tiny("chimera")
    cache = model.new_cache()
    with torch.autocast("cpu", torch.bfloat16):
        model.logits(tokens(tokenizer, 20), cache=cache)
    held = [value for state in cache.states.values() for value in state.values()]
    tensors = [
        part
        for value in held
        for part in (value.fast if isinstance(value, Memory) else [value])
        if torch.is_tensor(part)
    ]
    assert {tensor.dtype for tensor in tensors} == {torch.float32}


def test_bitlinear_acts_through_its_codes_and_passes_the_gradient_straight():
    layer = BitLinear(4, 1, 1.0, quantize_activations=False)
    layer.weight.data = torch.tensor([[0.9, -0.5, 0.1, 0.5]])
    x = torch.tensor([[1.0, 2.0, 3.0, 254.0]])
    layer(x).backward()
    assert float(layer(x).detach()) == 0.5 * (1 - 2 + 0 + 254)
    assert torch.equal(layer.weight.grad, x)
    layer.quantize_activations = True
    assert float(layer(x).detach()) == 0.5 * (0 - 2 + 0 + 254)  # In steps of 2, with halves rounded to even.


def test_inference_never_keeps_the_codes_of_older_weights():
    layer = BitLinear(8, 8, 1.0, quantize_activations=False)
    x = torch.ones(1, 8)
    before = torch.inference_mode()(layer)(x)
    layer.load_state_dict({"weight": -layer.weight.detach()})
    assert torch.equal(torch.inference_mode()(layer)(x), -before)
    with torch.inference_mode():  # Weights made here have no version to tell a change by.
        layer = copy.deepcopy(layer)
        layer(x)
        layer.weight.neg_()
        assert torch.equal(layer(x), before)


def test_packing_follows_the_specified_bits():
    assert pack(torch.tensor([[1.0, -1.0, 0.0, 1.0]])).tolist() == [[0x61]]
    for columns in range(1, 10):
        codes = torch.randint(-1, 2, (3, columns)).float()
        assert torch.equal(unpack(pack(codes), columns), codes)
    assert float((ternarize(torch.randn(300, 1000))[0] == 0).float().mean()) == pytest.approx(0.31, abs=0.01)


def test_the_packed_export_gives_the_same_logits_and_refuses_code_11(tmp_path):
    model, tokenizer = tiny("chimera", intermediate_size=130)
    save_model(tmp_path / "model", model, model.state_dict(), tokenizer, TrainingInfo("pretrain", 1, 1, 1.0, 32, None))
    write_packed(tmp_path / "model", tmp_path / "packed")
    row = tokens(tokenizer, 80)
    file = tmp_path / "packed" / "model.safetensors"
    assert_close(load_model(tmp_path / "packed").model.logits(row), model.logits(row), atol=2e-5, rtol=1e-5)
    stored = {key: value.clone() for key, value in load_file(file).items()}
    name = "blocks.0.ffn.1.down_proj.weight"
    assert (stored[f"{name}.codes"].shape, int(stored[f"{name}.in_features"])) == ((64, 33), 130)
    stored[f"{name}.codes"][0, 0] = 255
    save_file(stored, file)
    with pytest.raises(UserError, match="code 11"):
        load_model(tmp_path / "packed")


def test_the_special_initial_values_survive_and_never_decay():
    model = tiny("chimera", randomised=False)[0].requires_grad_(False)
    delta, mlstm, titans, knot = (model.blocks[index].mixer for index in (0, 1, 3, 7))
    assert mlstm.b_i.tolist() == [-10, -10]
    assert mlstm.b_f.tolist() == [3, 6]
    assert titans.gate_bias.tolist() == [-4, -4, 0, 0, 0, 0]
    assert all(1 < rate < 16 for rate in delta.A_log.exp())
    assert all(1e-3 <= step <= 0.1 for step in F.softplus(delta.dt_bias))
    assert_close(knot.span_gain, torch.full((64,), 0.1))
    assert_close(torch.exp(-F.softplus(model.loop.dt_bias) * model.loop.A_log.exp()), torch.full((64,), 0.2**0.5))
    assert torch.equal(model.loop.B, torch.eye(64))
    assert torch.equal(model.loop.exit, torch.eye(64))
    rules = param_group_configs(PretrainSettings(optimizer="adamw"), 64, 256, 10, "random")
    assert {rules[model.roles()[f"loop.{name}"]].weight_decay for name in ("dt_bias", "A_log", "B")} == {0}
    assert rules[Role.HIDDEN].weight_decay == 0.1


def test_the_experts_equal_a_dense_sum_weighted_without_the_bias():
    layer = tiny("chimera")[0].experts["3"]
    x = torch.randn(2, 9, 64)
    layer.bias[5] = 10
    scores = torch.sigmoid(layer.norm(x) @ layer.router.T)
    chosen = torch.zeros_like(scores).scatter(-1, (scores + layer.bias).topk(2).indices, 1) * scores
    each = torch.stack([expert(layer.norm(x)) for expert in layer.routed], dim=-2)
    assert chosen[..., 5].all()
    assert_close(
        layer(x)[0], x + layer.shared(layer.norm(x)) + (chosen[..., None] * each).sum(-2) / chosen.sum(-1, keepdim=True)
    )


def test_loads_count_each_real_token_once_per_pass_and_move_the_bias():
    loads = []
    for recomputes in (False, True):
        model, tokenizer = tiny("chimera")
        row = tokens(tokenizer, 41)
        targets = row[:, 1:].clone()
        targets[:, :5] = -100
        targets[:, 30:] = -100
        model(row[:, :-1], None, targets)  # Evaluation.
        options = ForwardOptions(recompute=run_checkpointed if recomputes else None, seed=2, tally=True)
        model.train()(row[:, :-1], None, targets, options).total.backward()
        loads.append({index: layer.load.clone() for index, layer in model.experts.items()})
    assert_close(*loads)
    assert {index: int(load.sum()) for index, load in loads[0].items()} == {"3": 3 * 2 * 30, "7": 2 * 30}
    figures = model.after_update()
    load = loads[0]["7"]
    assert_close(model.experts["7"].bias, 1e-3 * torch.sign(60 / 8 - load))
    assert float(figures["expert_load_max_over_mean"]) >= load.max() / (60 / 8)
    assert set(figures) == {"expert_load_max_over_mean", "loss_loops_3"}


def batch_of(tokenizer, rows=4, length=24):
    joined = torch.cat([tokens(tokenizer, length + 1, story) for story in range(rows)]).numpy()
    return Batch(joined[:, :-1], joined[:, 1:])


def test_accumulation_equals_one_batch_at_a_fixed_depth():
    weights = []
    for micro_rows in (2, 4):
        model, tokenizer = tiny("chimera", looping={"loop_range": [2, 2]})
        backend = backend_for(model, micro_tokens=24 * micro_rows, lr=0.1)
        backend.update(0, batch_of(tokenizer), 1.0)
        weights.append(backend.weights())
    assert_close(*weights)


def test_each_micro_batch_draws_its_own_depth():
    model, tokenizer = tiny("chimera")
    figures = backend_for(model, micro_tokens=4).update(0, batch_of(tokenizer, 12, 4), 1.0)
    assert {name for name in figures if "loops" in name} == {"loss_loops_1", "loss_loops_2", "loss_loops_3"}


def calls_of(block):
    calls = []
    block.register_forward_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    return calls


@pytest.mark.parametrize(("loops", "trained"), [(3, 3), (4, 2), (5, 2), (6, 3)])
def test_deep_loops_train_only_their_last_passes_also_under_autocast(loops, trained):
    model, tokenizer = tiny("chimera", looping={"loop_range": [loops, loops]})
    row = tokens(tokenizer, 6)
    calls = calls_of(model.blocks[2])
    with torch.autocast("cpu", torch.bfloat16):
        total = model(row[:, :-1], None, row[:, 1:]).total
    total.backward()
    assert calls == [False] * (loops - trained) + [True] * trained
    assert all(weight.grad.any() for weight in model.blocks[2].parameters())


def test_the_valve_chooses_the_depth_of_generation_and_of_no_scored_position():
    assert [valve.loops_for(bits, shape()) for bits in (0.9, 1.0, 1.9, 2.0)] == [1, 2, 2, 3]
    assert valve.loops_for(0.0, shape(looping={"loop_range": [2, 6]})) == 2
    assert float(valve.entropy_bits(torch.zeros(8))) == pytest.approx(3)
    losses = []
    for keys, loops in (({"enabled": False}, 2), ({"threshold_bits": 100}, 1), ({}, 3)):
        model, tokenizer = tiny("chimera", entropy_valve=keys)
        row = tokens(tokenizer, 12)
        with torch.no_grad():
            fixed = copy.deepcopy(model)
            fixed.loops = loops
            for matmul in (Matmul(), None):
                decode_in(model, matmul)
                counts = Counter()
                new = np.concatenate([*generate(model, row[0].numpy(), (), Sampling(6), counts=counts)])
                assert counts["loops"] == loops
                whole = torch.cat([row, torch.from_numpy(new)[None]], dim=1)
                assert fixed.logits(whole)[0, 11:-1].argmax(-1).tolist() == new.tolist()
            losses.append(float(model(row[:, :-1], None, row[:, 1:]).total))
    assert len(set(losses)) == 1


def test_terciles_send_a_third_of_the_positions_to_each_depth():
    model, tokenizer = tiny("chimera", entropy_valve={"cutoffs": "terciles"})
    row = tokens(tokenizer, 90)
    settings = model.calibrated(model.state_dict(), [(row, row)])
    model.loops = 1
    chosen = [valve.loops_for(bits, settings) for bits in valve.entropy_bits(model.logits(row))[0].tolist()]
    assert np.bincount(chosen)[1:].tolist() == pytest.approx([30, 30, 30], abs=2)


def test_presets_scale_the_experts_and_never_overwrite_a_key():
    with torch.device("meta"):
        sizes = {size: Chimera(shape(size=size), 100) for size in ("micro", "tiny", "full")}
    for model in sizes.values():
        assert model.parameter_counts()["parameters"] == model.settings.parameters(100)
    assert 21e6 < sizes["tiny"].parameter_counts()["ternary_parameters"] < 23e6
    assert [sizes["tiny"].settings.mixers.count(kind) for kind in MIXERS] == [14, 7, 4, 3]
    assert (sizes["tiny"].settings.looping.loop, sizes["tiny"].settings.moe.layers) == ((4, 23), tuple(range(3, 28, 4)))
    assert (set(shape().mixers), shape().looping.loop, shape().moe.layers) == (set(MIXERS), (2, 5), (3, 7))
    own = shape(size="full", moe={"num_experts_per_tok": 4}, titans={"persistent_memory_slots": 3})
    assert (own.moe.n_routed_experts, own.moe.num_experts_per_tok, own.moe.moe_intermediate_size) == (16, 4, 1728)
    assert own.titans.persistent_memory_slots == 3


def test_training_defaults_give_way_to_the_user_s_keys():
    usual = config(model={"arch": "chimera"})
    assert (usual.pretrain.steps, usual.pretrain.rows, usual.pretrain.lr) == (5000 // 8, 16, 1e-3)
    assert usual.model.warmup(625, 16) == 200 // 8
    mezo = config(model={"arch": "chimera"}, pretrain={"optimizer": "mezo"})
    assert (mezo.pretrain.steps, mezo.pretrain.rows, mezo.model.warmup(5000, 2)) == (5000, 2, 200)
    own = config(model={"arch": "chimera"}, pretrain={"epochs": 1, "optimizer": "mezo", "seq_len": 200})
    assert (own.pretrain.steps, own.pretrain.lr, own.model.titans.local_window_size) == (None, "auto", 48)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"multimodal": {"enabled": True}}, "model.multimodal.enabled: Chimera is text-only"),
        ({"looping": {"loop": [2, 4]}}, "model.looping: .* must partition the layers 0 to 7"),
        ({"titans": {"local_window_size": 40}}, "local_window_size: must be a multiple of 16"),
        ({"moe": {"layers": [8]}}, "model.moe.layers"),
        ({"layer_pattern": "GD QQ"}, "model.layer_pattern"),
        ({"looping": 3}, "model.looping"),
    ],
)
def test_an_impossible_shape_is_refused(keys, message):
    with pytest.raises(UserError, match=message):
        config(model={"arch": "chimera", "size": "micro", **keys})


@pytest.mark.slow
def test_the_workflow_gives_one_chat_per_row_a_packed_model_and_its_tables(project):
    model = {"arch": "chimera", "size": "micro"} | SMALLEST["chimera"]
    short = {"grad_accum": 1, "steps": 2, "eval_tokens": 64}
    scoring = {"max_chats": 1, "max_tokens": 2, "max_documents": 2}
    project.configure(model=model, pretrain=short, sft=short, eval=scoring).build("report", "export")
    counts = project.json("chats/manifest.json")["counts"]
    page = (project.results / "report.html").read_text()
    assert counts["rows"] == counts["train_chats"]
    assert all(words in page for words in ("loss at each loop depth", "3 loops", "Expert load", "Mean loops"))
    packed, whole = (load_model(project.results / name) for name in ("export/packed", "sft/model"))
    assert_close(*(saved.model.logits(tokens(whole.tokenizer, 30)) for saved in (packed, whole)), atol=1e-4, rtol=1e-4)
    with pytest.raises(UserError, match="mask_documents"):
        project.configure(pretrain={"mask_documents": True}).plan()
