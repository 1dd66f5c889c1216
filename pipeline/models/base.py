"""The model seam. Shapes in names: B rows, T positions, D width, V ids, H heads, E head size."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.config.models import ModelSettings
from pipeline.tokenization.base import Tokenizer

IGNORE = -100


class Role(StrEnum):
    """What a parameter is, by which an optimiser treats it."""

    EMBEDDING = "embedding"
    HEAD = "head"
    """The output matrix, also where the embedding shares it."""
    TABLE = "table"
    """A large table of which a step reads few rows. Its gradient may be sparse."""
    HIDDEN = "hidden"
    GAIN = "gain"
    """Anything that is no matrix product's weight. It never decays."""


@dataclass(frozen=True)
class Losses:
    total: Tensor
    """What training minimises: a sum over the targets, so that the caller can divide by the global count."""
    nll_BT: Tensor
    """The negative log-likelihood of each target, and 0 where there is none. It carries no gradient."""
    extras: dict[str, Tensor] = field(default_factory=dict)
    """Named sums over the targets, which are logged."""


class LanguageModel(nn.Module, ABC):
    settings: ModelSettings
    blocks: nn.ModuleList
    """The repeated parts. They are what is compiled, once for all of them."""
    grad_checkpoint = False
    can_sample = False
    """Whether its loss honours `draw_rates_V`."""
    draw_rates_V: Tensor | None = None
    """While set, the loss is a softmax over the targets and ids drawn at these rates."""

    @abstractmethod
    def forward(self, tokens_BT: Tensor, documents_BT: Tensor | None, targets_BT: Tensor) -> Losses:
        """Targets arrive shifted. They may stay on the host, where finding the ignored ones stalls no device."""

    @abstractmethod
    def logits(self, tokens_BT: Tensor, documents_BT: Tensor | None = None, cache: Any = None) -> Tensor:
        """Float32, for every position. With a cache, the tokens continue those in it, and join them."""

    @abstractmethod
    def new_cache(self) -> Any:
        """An empty cache. `copy.deepcopy` forks one."""

    @abstractmethod
    def roles(self) -> dict[str, Role]:
        """By the names of `named_parameters`."""

    def next_token(self, tokens_BT: Tensor, cache: Any, choose: Callable[[Tensor], Tensor]) -> Tensor:
        """`choose` turns logits into choices."""
        return choose(self.logits(tokens_BT, cache=cache)[:, -1])

    def query_heads(self) -> dict[str, int]:
        """The query matrices and their head counts, for an optimiser that treats each head alone."""
        return {}

    def after_update(self) -> dict[str, Tensor]:
        """Called once per optimiser step. Returns figures to log."""
        return {}

    def saved_config(self) -> dict[str, Any]:
        """The fields of `config.json` that other tools read."""
        return {}

    def export_weights(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """From a state dict to the tensors of `model.safetensors`."""
        return dict(state)

    def import_weights(self, saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return dict(saved)

    def run_block(self, block: nn.Module, *arguments: Any) -> Any:
        if self.grad_checkpoint and torch.is_grad_enabled():
            from torch.utils.checkpoint import checkpoint

            return checkpoint(block, *arguments, use_reentrant=False)
        return block(*arguments)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device


def build_model(settings: ModelSettings, tokenizer: Tokenizer) -> LanguageModel:
    """Draws the initial weights from torch's global generator."""
    model: LanguageModel = importlib.import_module(settings.module).build(settings, tokenizer)
    return model
