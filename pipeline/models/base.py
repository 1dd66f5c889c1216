"""`LanguageModel`, the interface that every model family implements.

Tensor names end in their shape: B batch rows, T positions, D model width, V vocabulary, H heads, E head size.
"""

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
    """The kind of a parameter, which decides its optimiser, learning rate and weight decay."""

    EMBEDDING = "embedding"
    HEAD = "head"
    """The output matrix (`lm_head`), also when it is tied to the embedding."""
    TABLE = "table"
    """A large table of which a step reads few rows. Its gradient may be sparse."""
    HIDDEN = "hidden"
    """A weight matrix inside a block."""
    GAIN = "gain"
    """Norm weights, biases and anything else that is not a weight matrix. These get no weight decay."""


@dataclass(frozen=True)
class ForwardOptions:
    """How the caller wants a forward pass to be run.

    A model need not read the fields: it runs each block through `run_block`, and its head through `head_loss`.
    """

    loss_form: Literal["plain", "one_hot", "fused", "recomputed"] = "plain"
    """How the cross-entropy is computed. `fused` and `recomputed` never materialise all logits.

    `fused` is the fastest, but only its total has a gradient, and not the loss of each token.
    """
    draw_rates_V: Tensor | None = None
    """Turns the fused loss into a sampled softmax, in which each token id is sampled with this probability."""
    recompute: Callable[..., Any] | None = None
    """For gradient checkpointing: it runs a block so that the backward pass recomputes its activations."""
    seed: int | None = None
    """The seed for a model's random choices per micro-batch, such as its depth. With None it makes none."""
    tally: bool = False
    """Whether this pass counts towards the model's `tallies`, such as the load of its experts."""
    few_shapes: bool = False
    """Whether to keep tensor shapes constant, because each new shape has a cost on an accelerator."""
    compiled: bool = False
    """Whether the blocks run compiled, so that kernels which need the compiler can be used."""
    packing: Packing | None = None
    """The batch's `Packing`, if the back end has already computed it on the host."""
    reach: int | None = None
    """The length of the longest document. A back end that traces the pass sets it, as it hides the document ids."""
    temperature: float = 1.0
    """Divides the logits before the loss, so that log-probabilities match those of sampling."""
    early_exits_BT: Tensor | None = None
    """The positions whose target is predicted without the last block. A model may ignore it."""

    def packing_of(self, documents_BT: Tensor) -> Packing:
        return self.packing if self.packing and self.packing.documents_BT is documents_BT else Packing(documents_BT)

    def run_block(self, block: nn.Module, *arguments: Any) -> Any:
        return self.recompute(block, *arguments) if self.recompute else block(*arguments)

    def head_loss(
        self, hidden_BTD: Tensor, weight_VD: Tensor, targets_BT: Tensor, cap: float = 0.0, *, ids: bool = True
    ) -> Losses:
        """The cross-entropy of the output head `weight_VD`. A soft `cap` c makes the logits c·tanh(z/c).

        Pass `ids=False` for a head that predicts anything but token ids, so that it gets no sampled softmax.
        """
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
        """The cross-entropy, for a model that computes its logits itself."""
        compiled = self.compiled and self.few_shapes
        if self.temperature != 1:
            logits_BTV = logits_BTV / self.temperature
        return logit_loss(logits_BTV, targets_BT, one_hot=self.loss_form == "one_hot", compiled=compiled)


PLAIN = ForwardOptions()


class Chooser(Protocol):
    def __call__(self, logits_V: Tensor, *, ids: bool = True) -> int:
        """Samples an index from the logits. `ids` is false if the choice is not among token ids."""


def tied_std(usual: float, width: int) -> float:
    """The initial standard deviation of a tied embedding.

    It is capped because a new model gives its own input token a logit of up to width × std.
    """
    return min(usual, 2 / width)


def in_dtype(tensors: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    return {name: tensor.to(dtype) if tensor.is_floating_point() else tensor for name, tensor in tensors.items()}


def write_tensors(folder: Path, tensors: Mapping[str, Tensor], dtype: torch.dtype = torch.float32) -> None:
    contiguous = {name: tensor.contiguous() for name, tensor in in_dtype(tensors, dtype).items()}
    save_file(contiguous, folder / "model.safetensors", metadata={"format": "pt"})


class LanguageModel(nn.Module, ABC):
    """A causal language model. A family defines the four abstract methods, and may override the others."""

    settings: ModelSettings
    blocks: nn.ModuleList
    """The transformer blocks. `torch.compile` is applied to each, and compiles once for all of them."""
    skips_weights = False
    """Whether a forward pass may leave some parameters unused, and so without a gradient."""
    runs_documents_apart = False
    """Whether a document in a packed row has exactly the cost and the result that it has alone."""
    holds_logits = False
    """Whether the model materialises all logits even when it is asked for the fused loss."""

    @abstractmethod
    def forward(
        self, tokens_BT: Tensor, documents_BT: Tensor | None, targets_BT: Tensor, options: ForwardOptions = PLAIN
    ) -> Losses:
        """The losses of a batch. `documents_BT` numbers the documents of packed rows.

        The targets are already shifted. They may be on the CPU, where finding the ignored ones doesn't stall a GPU.
        """

    @abstractmethod
    def logits(self, tokens_BT: Tensor, documents_BT: Tensor | None = None, cache: Any = None) -> Tensor:
        """The float32 logits of every position. With a cache, the tokens follow the cached ones and are added to it."""

    @abstractmethod
    def new_cache(self) -> Any:
        """An empty cache. `copy.deepcopy` forks one."""

    @abstractmethod
    def roles(self) -> dict[str, Role]:
        """The role of each parameter, under its name in `named_parameters`."""

    # Generation

    def prefill(self, prompt_BT: Tensor) -> tuple[Any, Tensor, dict[str, float]]:
        """Starts decoding one prompt. Returns a cache, the tokens that are not yet in it, and metrics to report."""
        return self.new_cache(), prompt_BT, {}

    def states(self, tokens_BT: Tensor, cache: Any) -> Tensor:
        """The hidden state at each position, from which `next_tokens` samples. By default that is the logits."""
        return self.logits(tokens_BT, cache=cache)

    def state_logits(self, states_BD: Tensor) -> Tensor:
        """The logits for some of the states that `states` returned."""
        return states_BD

    def next_tokens(self, states_BD: Tensor, last_B: Tensor, choosers: Sequence[Chooser]) -> Tensor:
        """Samples each row's next token from its last state. `last_B` and the result are on the CPU."""
        logits_BV = self.state_logits(states_BD).float().cpu()
        return torch.tensor([choose(logits_V) for choose, logits_V in zip(choosers, logits_BV, strict=True)])

    # Training

    def prepare_for_chats(self, tokenizer: Tokenizer) -> None:
        """Called once before fine-tuning on chats, to initialise the embeddings of the chat's special tokens."""

    def prepare_words(self, tokenizer: Tokenizer, ids: Sequence[int]) -> None:
        """Called after `prepare_for_chats`, with the ids of the user's added tokens that occur in the chats."""

    def query_heads(self) -> dict[str, int]:
        """The number of heads of each query matrix, for an optimiser that updates each head separately."""
        return {}

    def set_dropout(self, rate: float) -> None:
        """Applies `pretrain.dropout`, if the family's settings have `takes_dropout`. The rate is not saved."""
        raise NotImplementedError

    def without_dropout(self) -> Self:
        """Turns dropout off for DPO and RL, where the policy must start with the reference's log-probabilities."""
        return self.eval()

    def trained_parameters(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    def trained_state(self) -> dict[str, Tensor]:
        """The state dict without frozen weights. A tied weight appears only once."""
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
        """Like `write`, but may leave out frozen weights. A returned `snakelm` field is merged into that section."""
        return self.write(folder, weights, dtype)

    def write_extras(self, stage_folder: Path, weights: Mapping[str, Tensor]) -> None:
        """Writes any files that belong beside a stage's `model` folder, such as a LoRA adapter."""

    def saved_config(self) -> dict[str, Any]:
        """The fields of `config.json` that `transformers` reads. Empty for a family that it cannot load."""
        return {}

    def export_weights(self, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Converts a state dict to the tensors of `model.safetensors`."""
        return dict(state)

    def import_weights(self, saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Converts the tensors of `model.safetensors` to a state dict."""
        return dict(saved)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device


def build_model(settings: ModelSettings, tokenizer: Tokenizer) -> LanguageModel:
    """A new model of the family that `settings` names. Its weights are drawn from torch's global generator."""
    if is_own(settings.arch):
        own_sources(tuple(settings.modules()))
    model: LanguageModel = importlib.import_module(settings.network_module()).build(settings, tokenizer)
    return model
