"""A tiny model of every registered family."""

import numpy as np
import torch

from pipeline.config.models import FAMILIES, model_settings
from pipeline.config.tokenizers import TOKENIZERS, tokenizer_settings
from pipeline.models.base import build_model
from pipeline.tokenization.base import Corpus, build_tokenizer
from tests.projects import stories

ARCHS = list(FAMILIES)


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
