"""A tiny model of every registered family."""

import numpy as np
import torch

from pipeline.config.models import FAMILIES, model_settings
from pipeline.config.tokenizers import TOKENIZERS, tokenizer_settings
from pipeline.config.training import PretrainSettings
from pipeline.data.batches import Batch
from pipeline.models.base import build_model
from pipeline.runtime import Runtime
from pipeline.tokenization.base import Corpus, build_tokenizer
from pipeline.training.rules import optimizer_rules
from pipeline.training.torch_backend import TorchBackend
from tests.projects import stories

ARCHS = list(FAMILIES)
CPU = Runtime(torch.device("cpu"), "fp32", 1)


def tokenizer_for(arch):
    kind = FAMILIES[arch].tokenizers[0]
    settings = tokenizer_settings({"kind": kind} | ({"vocab_size": 320} if TOKENIZERS[kind].learns else {}))
    return build_tokenizer(settings, Corpus(1, lambda _: iter([stories(50)])))


def tiny(arch, *, randomised=True, **keys):
    """Matrices that start at zero would let a causality or cache test pass without testing anything."""
    torch.manual_seed(0)
    tokenizer = tokenizer_for(arch)
    model = build_model(model_settings({"arch": arch, "size": "micro", **keys}), tokenizer)
    with torch.no_grad():
        for weight in model.parameters() if randomised else ():
            weight.add_(0.05 * torch.randn_like(weight))
    return model.eval(), tokenizer


def tokens(tokenizer, length, story=0):
    """One row of real tokens."""
    text = " ".join(stories(story + 5)[story:])
    return torch.from_numpy(tokenizer.encode(text)[:length].astype(np.int64))[None]


def backend_for(model, optimizer="sgd", *, kind=TorchBackend, runtime=CPU, keys=None, lr="auto", **options):
    rules = optimizer_rules(PretrainSettings(optimizer=optimizer, lr=lr, **keys or {}), 64, 2048, 10, "random")
    return kind(model, rules, runtime, **{"micro_tokens": 64, "grad_clip": 0.0, "seed": 0} | options)


def uneven_batch(seed=0):
    rows = np.random.default_rng(seed).integers(300, size=(4, 17))
    targets = rows[:, 1:].copy()
    targets[0], targets[1, 2:], targets[2, :5] = -100, -100, -100
    return Batch(rows[:, :-1].copy(), targets)
