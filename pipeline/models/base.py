"""The model seam. Shapes in names: B rows, T positions, D width, V ids, H heads, E head size."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, Literal, Protocol, Self

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn

from pipeline.config.model import ModelSettings
from pipeline.config.own_code import is_own, own_sources
from pipeline.models.loss import IGNORE, Losses, head_loss, logit_loss
from pipeline.models.packing import Packing
from pipeline.tokenization.base import Tokenizer

__all__ = ["IGNORE", "PLAIN", "Chooser", "ForwardOptions", "LanguageModel", "Losses", "Role", "build_model"]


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
class ForwardOptions:
    """What the caller of a forward pass wants. A model runs its blocks and its head through the two methods."""

    loss_form: Literal["plain", "one_hot", "fused", "recomputed"] = "plain"
    """The last two hold no logits. `fused` is the fastest, but has a gradient only for the total."""
    draw_rates_V: Tensor | None = None
    """Makes the fused loss a softmax over the targets and ids drawn at these rates."""
    recompute: Callable[..., Any] | None = None
    """Runs a block so that the backward pass computes it again."""
    seed: int | None = None
    """For what a model draws once per micro-batch of training. None draws nothing."""
    tally: bool = False
    """Whether the pass adds to the model's tallies."""
    few_shapes: bool = False
    """Whether each new shape of a tensor has a cost, as on an accelerator."""
    compiled: bool = False
    """Whether the blocks run compiled, so that kernels which need the compiler can be used."""
    packing: Packing | None = None
    """That of the batch's documents, where the back end has worked it out."""
    reach: int | None = None
    """Given by a back end that traces the pass, and so hides the documents' ids: no document is longer."""
    temperature: float = 1.0
    """Divides the logits of the loss, as it does those of sampling."""

    def packing_of(self, documents_BT: Tensor) -> Packing:
        return self.packing if self.packing and self.packing.documents_BT is documents_BT else Packing(documents_BT)

    def run_block(self, block: nn.Module, *arguments: Any) -> Any:
        return self.recompute(block, *arguments) if self.recompute else block(*arguments)

    def head_loss(
        self, hidden_BTD: Tensor, weight_VD: Tensor, targets_BT: Tensor, cap: float = 0.0, *, ids: bool = True
    ) -> Losses:
        """A `cap` c makes the logits c·tanh(z/c). `ids` is false for a head over anything but the tokenizer's ids."""
        if self.loss_form in ("fused", "recomputed"):
            if self.temperature != 1:
                hidden_BTD = hidden_BTD / self.temperature
                cap /= self.temperature
            form = {"recomputed": self.loss_form != "fused", "few_shapes": self.few_shapes, "compiled": self.compiled}
            return head_loss(hidden_BTD, weight_VD, targets_BT, self.draw_rates_V if ids else None, cap, **form)
        logits = F.linear(hidden_BTD, weight_VD.to(hidden_BTD.dtype)).float()
        logits = cap * torch.tanh(logits / cap) if cap else logits
        return self.logit_loss(logits, targets_BT)

    def logit_loss(self, logits_BTV: Tensor, targets_BT: Tensor) -> Losses:
        compiled = self.compiled and self.few_shapes
        if self.temperature != 1:
            logits_BTV = logits_BTV / self.temperature
        return logit_loss(logits_BTV, targets_BT, one_hot=self.loss_form == "one_hot", compiled=compiled)


PLAIN = ForwardOptions()


class Chooser(Protocol):
    def __call__(self, logits_V: Tensor, *, ids: bool = True) -> int:
        """`ids` is false for a choice among anything but the tokenizer's ids."""


def tied_std(usual: float, width: int) -> float:
    """Of an embedding that is the head too. A new model gives its input token a logit of up to width × std."""
    return min(usual, 2 / width)


def in_dtype(tensors: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    return {name: tensor.to(dtype) if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}


def write_tensors(folder: Path, tensors: Mapping[str, Tensor], dtype: torch.dtype = torch.float32) -> None:
    contiguous = {name: tensor.contiguous() for name, tensor in in_dtype(tensors, dtype).items()}
    save_file(contiguous, folder / "model.safetensors", metadata={"format": "pt"})


class LanguageModel(nn.Module, ABC):
    settings: ModelSettings
    blocks: nn.ModuleList
    """The repeated parts. They are what is compiled, once for all of them."""
    skips_weights = False
    """Whether a pass may leave a weight out of its graph."""
    runs_documents_apart = False
    """Whether a document costs and computes in a packed row exactly what it does alone."""
    holds_logits = False
    """Whether even its fused loss holds all logits."""

    @abstractmethod
    def forward(
        self, tokens_BT: Tensor, documents_BT: Tensor | None, targets_BT: Tensor, options: ForwardOptions = PLAIN
    ) -> Losses:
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

    # Generation

    def prefill(self, prompt_BT: Tensor) -> tuple[Any, Tensor, dict[str, float]]:
        """A cache for one prompt, the tokens that it has yet to take, and figures on what the model chose for it."""
        return self.new_cache(), prompt_BT, {}

    def states(self, tokens_BT: Tensor, cache: Any) -> Tensor:
        """After `prefill`: for each position, all that `next_tokens` needs."""
        return self.logits(tokens_BT, cache=cache)

    def state_logits(self, states_BD: Tensor) -> Tensor:
        return states_BD

    def next_tokens(self, states_BD: Tensor, last_B: Tensor, choosers: Sequence[Chooser]) -> Tensor:
        """From each row's state at one position, and its token there. The tokens, old and new, are on the host."""
        logits_BV = self.state_logits(states_BD).float().cpu()
        return torch.tensor([choose(logits_V) for choose, logits_V in zip(choosers, logits_BV, strict=True)])

    # Training

    def prepare_for_chats(self, tokenizer: Tokenizer) -> None:
        """Called on the model that fine-tuning starts from."""

    def prepare_words(self, tokenizer: Tokenizer, ids: Sequence[int]) -> None:
        """Called after that, with those of the tokenizer's `added_words` that the chats hold."""

    def query_heads(self) -> dict[str, int]:
        """The query matrices and their head counts, for an optimiser that treats each head alone."""
        return {}

    def set_dropout(self, rate: float) -> None:
        """For `pretrain.dropout`, in a family whose settings say `takes_dropout`. It isn't saved with the model."""
        raise NotImplementedError

    def without_dropout(self) -> Self:
        """The mode for training against a reference, which has to compute what the reference did."""
        return self.eval()

    def trained_parameters(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    def trained_state(self) -> dict[str, Tensor]:
        """The state dict without frozen weights, and with a shared one once."""
        others = dict(self.named_parameters(remove_duplicate=False)).keys() - self.trained_parameters().keys()
        return {name: tensor for name, tensor in self.state_dict().items() if name not in others}

    def parameter_counts(self) -> dict[str, int]:
        return {"parameters": sum(weight.numel() for weight in self.parameters())}

    # Saving

    def write(self, folder: Path, weights: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Any]:
        """Writes `model.safetensors`, and returns the fields of `config.json` that other tools read."""
        write_tensors(folder, self.export_weights(weights), dtype)
        return self.saved_config()

    def write_trained(self, folder: Path, weights: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Any]:
        """As `write`, but it may leave frozen weights out. What it returns under `snakelm` joins our own section."""
        return self.write(folder, weights, dtype)

    def write_extras(self, stage_folder: Path, weights: Mapping[str, Tensor]) -> None:
        """What a stage leaves beside its `model` folder."""

    def saved_config(self) -> dict[str, Any]:
        return {}

    def export_weights(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """From a state dict to the tensors of `model.safetensors`."""
        return dict(state)

    def import_weights(self, saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return dict(saved)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device


def build_model(settings: ModelSettings, tokenizer: Tokenizer) -> LanguageModel:
    """Draws the initial weights from torch's global generator."""
    if is_own(settings.arch):
        own_sources(tuple(settings.modules()))
    model: LanguageModel = importlib.import_module(settings.network_module()).build(settings, tokenizer)
    return model
