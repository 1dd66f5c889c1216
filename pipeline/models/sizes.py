"""Sizes that can be read from any model, for estimates of its memory."""

from torch import nn


def vocab_size_of(model: nn.Module) -> int:
    """An upper bound: the rows of its largest embedding."""
    return max((layer.num_embeddings for layer in model.modules() if isinstance(layer, nn.Embedding)), default=0)
