"""Small random models of every kind that the native kernels run, and random batches for them."""

import copy
import math

import numpy as np
import peft
import torch
import transformers

from pipeline.config.families import model_settings
from pipeline.models.base import ForwardOptions
from pipeline.models.chimera.network import Chimera
from pipeline.models.dense.network import Dense
from pipeline.models.hub.lora import LoraModel
from pipeline.models.hub.network import HubModel
from pipeline.models.hub.precision import upcast_all_but_matrices
from pipeline.models.hub.settings import HubSettings
from pipeline.models.lfm2.network import Lfm2
from pipeline.models.luna.network import Luna
from pipeline.models.moth.network import Moth
from pipeline.models.native.step import NativeStep, Rows
from pipeline.models.native.trial import allocate_gradients
from pipeline.models.native.weights import Matmul
from tests.models.families import tokenizer_for
from tests.native.cpus import library_for

KINDS = ("dense", "hub", "lora")
FAMILIES = ("lfm2", "moth", "luna", "chimera")
ROPE_SCALINGS = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 2.0},
    {"rope_type": "dynamic", "factor": 2.0},
    {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256},
    {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    },
]
LAYERS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def random_shape(rng):
    groups = int(rng.integers(1, 4))
    heads = groups * int(rng.integers(1, 3))
    return {
        "layers": int(rng.integers(1, 4)),
        "width": heads * int(rng.integers(3, 24)),
        "heads": heads,
        "kv_heads": groups,
        "head_dim": int(rng.choice([4, 6, 16, 32, 34, 64])),  # A norm of 2 numbers magnifies any rounding.
        "intermediate_size": int(rng.choice([1, 17, 64, 150, 290, 800])),
        "tie_embeddings": bool(rng.integers(2)),
        "vocab_size": int(rng.choice([33, 64, 259, 1100])),
    }


def randomised(model):
    for weight in model.parameters():
        if weight.is_floating_point() and weight.requires_grad:
            weight.data.normal_(weight.ndim == 1, 0.2 if weight.ndim == 1 else weight.shape[1] ** -0.5)
    return model.eval()


def dense_model(rng, **keys):
    shape = random_shape(rng) | {"arch": str(rng.choice(["qwen3", "llama"])), "rope_base": 300.0} | keys
    vocab_size = shape.pop("vocab_size")
    return randomised(Dense(model_settings(shape), vocab_size))


def lfm2_model(rng, **keys):
    shape = random_shape(rng)
    shape |= {"arch": "lfm2", "layers": max(2, shape["layers"]), "head_dim": int(rng.choice([16, 34]))}
    shape["width"] = shape["heads"] * shape["head_dim"]
    layers = rng.choice(shape["layers"], rng.integers(1, shape["layers"]), replace=False)
    shape |= {"attention_layers": layers.tolist(), "conv_size": int(rng.integers(2, 6))} | keys
    vocab_size = shape.pop("vocab_size")
    return randomised(Lfm2(model_settings(shape), vocab_size))


def moth_model(rng, **keys):
    shape = random_shape(rng)
    own = {name: shape[name] for name in ("layers", "width", "heads", "head_dim")} | {
        "arch": "moth",
        "n_kv_heads": shape["kv_heads"],
        "ffn_mult": 100 / shape["width"],
        "kv_group": int(rng.integers(1, 4)),
        "swa_window": int(rng.choice([1, 5, 40])),
        "logit_softcap": float(rng.choice([2, 15])),
        "engram_layers": [layer for layer in range(shape["layers"]) if rng.integers(2)],
        "engram_heads": 2,
        "engram_head_dim": int(rng.choice([5, 16, 40])),
        "engram_rows_per_head": int(rng.choice([10, 1000])),
        "engram_boundaries": str(rng.choice(["rows", "documents"])),
    }
    model = randomised(Moth(model_settings(own | keys), torch.arange(shape["vocab_size"]) // 2))
    # The slope of Engram's gate is infinite at an agreement of 0, and would magnify any rounding near it.
    model.embed.weight.data += 4 * torch.randn(shape["vocab_size"], 1).sign()
    for name, weight in model.named_parameters():
        weight.data += 0.5 * name.endswith(("table.weight", "w_k.weight"))
    return model


def luna_model(rng, **keys):
    shape = {"layers": int(rng.integers(1, 3)), "width": int(rng.choice([12, 40, 64])), "heads": 2}
    settings = model_settings({"arch": "luna", "fuse_output_heads": bool(rng.integers(2))} | shape | keys)
    return randomised(Luna(settings, tokenizer_for("luna")))


def chimera_model(rng, **keys):
    sizes = [6, 16, 34]
    shape = {
        "arch": "chimera",
        "layers": 4,
        "layer_pattern": rng.permutation(["GD", "XM", "TM", "SK"]).tolist(),
        "rms_norm_eps": 1e-3,  # A head's first output may be nearly 0, and its norm would magnify any rounding.
        "width": int(rng.choice([20, 48])),
        "heads": int(rng.integers(1, 4)),
        "head_dim": int(rng.choice(sizes)),
        "intermediate_size": int(rng.choice([17, 300])),
        "tie_word_embeddings": bool(rng.integers(2)),
        "moe": {"n_routed_experts": int(rng.choice([2, 5])), "n_shared_experts": int(rng.integers(2))},
        "xlstm": {"memory_size_per_head": rng.choice(sizes, 2).tolist()},
        "titans": {
            "memory_depth": int(rng.integers(1, 3)),
            "persistent_memory_slots": int(rng.choice([1, 16, 40])),
            "local_window_size": int(rng.choice([16, 48])),
        },
        "looping": {"loop_range": (1, 4), "loop_default": int(rng.choice([1, 2, 4]))},
    }
    return randomised(Chimera(model_settings(shape | keys), int(rng.choice([33, 259]))))


def transformers_model(rng, **keys):
    shape = random_shape(rng) | keys
    config = transformers.AutoConfig.for_model(
        str(rng.choice(["llama", "qwen2", "qwen3"])),
        vocab_size=shape["vocab_size"],
        hidden_size=shape["width"],
        intermediate_size=shape["intermediate_size"],
        num_hidden_layers=shape["layers"],
        num_attention_heads=shape["heads"],
        num_key_value_heads=shape["kv_heads"],
        head_dim=shape["head_dim"],
        tie_word_embeddings=shape["tie_embeddings"],
        attention_bias=bool(rng.integers(2)),
        mlp_bias=bool(rng.integers(2)),
        rms_norm_eps=float(rng.choice([1e-6, 1e-2])),
        pad_token_id=[None, 2][rng.integers(2)],
        max_position_embeddings=1024,
        rope_parameters={"rope_theta": 500.0} | ROPE_SCALINGS[rng.integers(len(ROPE_SCALINGS))],
    )
    settings = HubSettings(layers=shape["layers"], width=shape["width"], max_seq_len=1024)
    return settings, randomised(transformers.AutoModelForCausalLM.from_config(config))


def lora_model(rng, dropout=0.0, prepare=lambda base: None, **keys):
    settings, base = transformers_model(rng, **keys)
    base.to([torch.float32, torch.bfloat16, torch.float16][rng.integers(3)])
    upcast_all_but_matrices(base)
    prepare(base)
    tables = ["embed_tokens"] if base.config.tie_word_embeddings else ["embed_tokens", "lm_head"]
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=int(rng.choice([1, 8, 20])),
        lora_alpha=0.7,
        lora_dropout=dropout,
        target_modules=[str(name) for name in rng.choice(LAYERS, rng.integers(2, 8), replace=False)],
        trainable_token_indices={name: [1, 2, 30] for name in tables} if rng.integers(2) else None,
    )
    return randomised(LoraModel(settings, peft.get_peft_model(base, config), None, None))


def random_model(rng, kind="dense", **keys):
    torch.manual_seed(int(rng.integers(2**31)))
    if kind == "hub":
        return HubModel(*transformers_model(rng, **keys), plain_head=True).eval()
    return globals()[f"{kind}_model"](rng, **keys)


def vocab_size_of(model):
    return model.native_network().heads[0].table.weight.rows


def random_rows(rng, model):
    """Plain text, or chats whose prompts form a random tree."""
    shape = (int(rng.integers(1, 5)), int(rng.choice([1, 2, 31, 32, 33, 100, 256, 300])))
    tokens, targets = rng.integers(vocab_size_of(model), size=(2, *shape))
    targets[rng.random(shape) < rng.choice([0, 0.3, 0.95])] = -100
    begins = rng.random(shape) < rng.choice([0, 0.01, 0.05, 0.5])
    documents = begins.cumsum(1) if begins.any() and model.settings.packs else None
    if rng.integers(3):
        begins[:, 0] = True
        prompts = [np.array([], np.int64)]
        for own, trained in zip(
            *(np.split(x.reshape(-1), np.flatnonzero(begins)[1:]) for x in (tokens, targets)), strict=True
        ):
            earlier = prompts[rng.integers(len(prompts))]
            copied = min(len(own), len(earlier), rng.integers(2 * len(earlier) + 1))
            own[:copied] = earlier[:copied]
            trained[: rng.integers(len(own))] = -100
            prompts.append(own)
    targets[0, -1] = 1
    if sizes := model.native_network().token_sizes:
        tokens, targets = (
            np.where(ids[..., None] < 0, -100, ids[..., None] * np.arange(1, 10) % sizes) for ids in (tokens, targets)
        )
    return Rows(tokens, documents, targets)


def native_step(model, cpu="own", bf16=False, int16=False, int8=False, **options):
    allocate_gradients(model)
    return NativeStep(model.native_network(), library_for(cpu), Matmul(bf16, int16, int8), **options)


def gradients(model):
    return {name: weight.grad.to_dense().clone() for name, weight in model.trained_parameters().items()}


def autograd(model, rows, weights, temperature=1.0):
    """The losses, and the gradients of their weighted sum, through the plain loss. Our own models run in float64.

    One weight for all is that of the total, with any auxiliary losses.
    """
    twin = copy.deepcopy(model).to(torch.float32 if isinstance(model, HubModel) else torch.float64)
    twin.zero_grad()
    tensors = (None if array is None else torch.from_numpy(array) for array in rows)
    losses = twin(*tensors, ForwardOptions(temperature=temperature))
    total = losses.total * weights if np.isscalar(weights) else (losses.nll_BT * torch.as_tensor(weights)).sum()
    for weight in twin.trained_parameters().values():
        total = total + 0 * weight.sum()  # A weight may go unused.
    total.backward()
    return losses.nll_BT.detach().numpy(), gradients(twin)


def worst_error(found, expected):
    """The largest error of any weight's gradient, relative to that gradient's largest entry.

    A gradient that is 0 but for rounding is measured against the other weights' gradients instead.
    """
    floor = 0.01 * max(one.abs().max() for one in expected.values())
    return max(float((found[name] - one).abs().max() / max(one.abs().max(), floor)) for name, one in expected.items())


def joint_error(found, expected):
    return math.hypot(*((found[name] - one).norm() for name, one in expected.items())) / math.hypot(
        *(one.norm() for one in expected.values())
    )
