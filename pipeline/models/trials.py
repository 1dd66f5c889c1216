"""Prepares a model for a trial, in which a faster way to run it is compared with its own forward pass."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from pipeline.models.base import LanguageModel

TRIAL_IDS = 32
"""A trial uses the token ids below this, which every tokenizer has."""


@contextmanager
def on_trial(model: LanguageModel, generator: torch.Generator, *, without_dropout: bool = False) -> Iterator[None]:
    """Randomises the model's zero matrices, which would hide a difference. Afterwards all is as it was.

    `without_dropout` puts it in training mode, but for its dropout.
    """
    modes = {module: module.training for module in model.modules()}
    zeros = [weight.data for weight in model.trained_parameters().values() if weight.ndim == 2 and not weight.any()]
    try:
        if without_dropout:
            for module in modes:
                module.training = not isinstance(module, nn.Dropout)
        for weight in zeros:
            weight.normal_(0, 0.3 * weight.shape[1] ** -0.5, generator=generator)
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        for weight in zeros:
            weight.zero_()
        for module, was_training in modes.items():
            module.training = was_training
        model.zero_grad()
