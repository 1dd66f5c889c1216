"""What training minimises. An objective is a plain function of PyTorch operations, which every back end can run."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.models.base import IGNORE, LanguageModel, Losses


class Inputs(NamedTuple):
    """The arrays of a `Batch`, as tensors."""

    tokens: Tensor
    targets: Tensor
    documents: Tensor | None
    reference: Tensor | None


Sums = dict[str, Tensor]
"""`total`, which is minimised, and the figures to log, `loss` among them. A back end divides by `Batch.count`."""
Objective = Callable[[LanguageModel, Inputs], Sums]


def cross_entropy(model: LanguageModel, inputs: Inputs) -> Sums:
    losses: Losses = model(inputs.tokens, inputs.documents, inputs.targets)
    return {"total": losses.total, "loss": losses.nll_BT.sum(), **losses.extras}


def wins(margins: Tensor) -> Tensor:
    """A tie counts half. Before the first update every margin is 0, but for rounding."""
    return ((margins > 1e-3).float() + (margins > -1e-3).float()) / 2


def preference(beta: float) -> Objective:
    """DPO: −log σ(β·margin), where the margin is how much more the chosen answer has gained than the rejected one."""

    def objective(model: LanguageModel, inputs: Inputs) -> Sums:
        if model.loss_form == "fused":  # That has one gradient for the sum, and each row needs its own weight.
            model.loss_form = "plain"
        nll_B = model(inputs.tokens, None, inputs.targets).nll_BT.sum(1)
        chosen, rejected = (-nll_B - inputs.reference).view(-1, 2).unbind(1)
        real = (inputs.targets[::2] != IGNORE).flatten(1).any(1).to(chosen.device)
        margins = chosen - rejected
        each = {"loss": F.softplus(-beta * margins), "accuracy": wins(margins), "margin": beta * margins}
        sums = {name: torch.sum(values * real) for name, values in each.items()}
        return {"total": sums["loss"], **sums}

    return objective


class Scorer(nn.Module):
    """The model and its objective as one module, for the wrappers that need a `forward`."""

    def __init__(self, model: LanguageModel, objective: Objective) -> None:
        super().__init__()
        self.model, self._objective = model, objective

    def forward(self, inputs: Inputs) -> Sums:
        return self._objective(self.model, inputs)
