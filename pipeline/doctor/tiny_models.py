"""Tiny models and real token ids, for the doctor's checks and for the tests of a model family."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.config.families import model_settings
from pipeline.config.own_code import admit_modules
from pipeline.config.tokenizers import TOKENIZERS, tokenizer_settings
from pipeline.data.sources.synthetic import generate
from pipeline.models.base import LanguageModel, build_model
from pipeline.tokenization.base import Corpus, Tokenizer, build_tokenizer


def _stories(count: int) -> list[str]:
    return [record.value["text"] for record in generate("stories", count)]


def tiny_model(keys: Mapping[str, Any], *, randomised: bool = True) -> tuple[LanguageModel, Tokenizer]:
    """A model with these `model:` keys, and a small tokenizer for it.

    `randomised` adds noise to all weights. Matrices that start at zero would let any test of causality or caching pass.
    """
    settings = model_settings(keys)
    admit_modules(settings.modules())
    kind = settings.tokenizers[0]
    size = {"vocab_size": 320} if TOKENIZERS[kind].learns else {}
    tokenizer = build_tokenizer(tokenizer_settings({"kind": kind} | size), Corpus(1, lambda _: iter([_stories(50)])))
    torch.manual_seed(0)
    model = build_model(settings, tokenizer)
    if randomised:
        with torch.no_grad():
            for weight in model.parameters():
                weight.add_(0.05 * torch.randn_like(weight))
    return model.eval(), tokenizer


def tiny_hub_model() -> tuple[LanguageModel, Tokenizer]:
    """A tiny `transformers` Llama with grouped-query attention, wrapped as `init` would wrap it."""
    from transformers import AutoConfig, AutoModelForCausalLM

    from pipeline.models.hub.network import HubModel
    from pipeline.models.hub.settings import HubSettings

    _, tokenizer = tiny_model({"size": "micro"})
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "initializer_range": 0.1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    inner = AutoModelForCausalLM.from_config(
        AutoConfig.for_model("llama", vocab_size=tokenizer.vocab_size, **shape, **heads)
    )
    return HubModel(HubSettings(layers=2, width=64, max_seq_len=2048), inner, plain_head=True).eval(), tokenizer


def sample_tokens(tokenizer: Tokenizer, length: int, story: int = 0) -> Tensor:
    """A batch of one row, with the first `length` token ids of some synthetic stories."""
    text = " ".join(_stories(story + 5)[story:])
    return torch.from_numpy(tokenizer.encode(text)[:length].astype(np.int64))[None]
