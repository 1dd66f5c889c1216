"""What training minimises. A loss is a plain function of PyTorch operations, which every back end can run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.config.own_code import load_object
from pipeline.devices.transfer import to_device
from pipeline.errors import UserError
from pipeline.models.base import IGNORE, ForwardOptions, LanguageModel, Losses
from pipeline.models.flat_packing import FlatPacking


@dataclass(frozen=True)
class Inputs:
    """One micro-batch, and how the back end wants the model to run on it."""

    tokens: Tensor
    targets: Tensor
    """The token after each input, or `IGNORE`."""
    documents: Tensor | None
    options: ForwardOptions
    extras: Mapping[str, Tensor]
    """The `extras` of the `Batch`, on the device."""

    @property
    def reference(self) -> Tensor | None:
        """In DPO, each row's log-probability under the starting model. A chosen row comes before its rejected one."""
        return self.extras.get("reference")

    @property
    def advantages(self) -> Tensor | None:
        """In reinforcement learning, the advantage of each target."""
        return self.extras.get("advantages")

    @property
    def start_nll(self) -> Tensor | None:
        """Under `rl.kl`, each target's negative log-likelihood under the starting model."""
        return self.extras.get("start_nll")

    @property
    def places(self) -> Tensor | None:
        """Where each token went, if the back end has packed the rows of pairs. It never does for a user's loss."""
        return self.extras.get("places")

    def run(self, model: LanguageModel) -> Losses:
        options = replace(self.options, early_exits_BT=self.extras.get("early_exits"))
        if isinstance(options.packing, FlatPacking):
            return options.packing.run(model, self.tokens, self.targets, options)
        return model(self.tokens, self.documents, self.targets, options)

    def row_sums(self, values_BT: Tensor) -> Tensor:
        """Sums per-token values over each row of the batch, as the rows were before any packing."""
        return (values_BT if self.places is None else F.pad(values_BT.flatten(), (0, 1))[self.places]).sum(1)


Sums = dict[str, Tensor]
"""Sums over a micro-batch, which the back end divides by the global batch's `Batch.count`.

`total` is minimised, and includes any auxiliary losses. `loss` and all other entries are only logged.
"""


@dataclass(frozen=True)
class Objective:
    """A loss function, and how the model must be run for it."""

    sums: Callable[[LanguageModel, Inputs], Sums]
    loss_form: Literal["plain", "fused", "recomputed"] = "plain"
    """How the model computes the per-token losses. `ForwardOptions` says what each form allows."""
    has_reference: bool = False
    """True in DPO and RL, which compare with earlier outputs. The model then runs without dropout or random depth."""
    is_cross_entropy: bool = False
    """Whether the native step can compute the gradient by itself, from the batch's targets or its soft targets."""
    soft_temperature: float = 1.0
    """Divides the logits of a batch with soft targets."""


def _cross_entropy(model: LanguageModel, inputs: Inputs) -> Sums:
    losses = inputs.run(model)
    return {"total": losses.total, "loss": losses.nll_BT.sum(), **losses.extras}


def _row_nlls(model: LanguageModel, inputs: Inputs) -> Sums:
    nll_B = inputs.row_sums(inputs.run(model).nll_BT)
    return {"total": nll_B.sum(), "nll_B": nll_B}


CROSS_ENTROPY = Objective(_cross_entropy, "fused", is_cross_entropy=True)
ROW_NLLS = Objective(_row_nlls, "recomputed", has_reference=True)
"""Scores DPO's reference model in exactly the way that `preference` scores the policy."""


def distillation(temperature: float) -> Objective:
    """The cross-entropy with a batch's soft targets, which a teacher gave at this temperature (Hinton et al., 2015).

    `loss` stays that of the targets. A batch for validation has no soft targets, and is scored as usual.
    """

    def sums(model: LanguageModel, inputs: Inputs) -> Sums:
        if "soft_ids" not in inputs.extras:
            return _cross_entropy(model, inputs)
        losses = replace(inputs, options=replace(inputs.options, temperature=temperature)).run(model)
        total = losses.total
        if losses.logits_BTV is not None:  # The native step only scores here.
            log_probs_BTK = F.log_softmax(losses.logits_BTV, dim=-1).gather(-1, inputs.extras["soft_ids"])
            total = total - losses.nll_BT.sum() - (inputs.extras["soft_probabilities"] * log_probs_BTK).sum()
        return {"total": total, "loss": losses.nll_BT.sum(), **losses.extras}

    return Objective(sums, is_cross_entropy=True, soft_temperature=temperature)


def wins(margins: Tensor) -> Tensor:
    """1 for a positive margin, 0 for a negative one, and ½ for one that is 0 but for rounding, as all are at first."""
    return ((margins > 1e-3).float() + (margins > -1e-3).float()) / 2


def preference(beta: float) -> Objective:
    """DPO: −log σ(β·margin), where the margin is how much more the chosen answer has gained than the rejected one."""

    def sums(model: LanguageModel, inputs: Inputs) -> Sums:
        assert inputs.reference is not None, "pairs come with their reference"
        chosen, rejected = (-_row_nlls(model, inputs)["nll_B"] - inputs.reference).view(-1, 2).unbind(1)
        is_target_BT = (inputs.targets != IGNORE).reshape(*inputs.tokens.shape[:2], -1)[..., 0]
        real = inputs.row_sums(to_device(is_target_BT.float(), chosen.device))[::2] > 0
        margins = chosen - rejected
        each = {"loss": F.softplus(-beta * margins), "accuracy": wins(margins), "margin": beta * margins}
        figures = {name: torch.sum(values * real) for name, values in each.items()}
        return {"total": figures["loss"], **figures}

    return Objective(sums, "recomputed", has_reference=True)


def own_objective(name: str, *, has_reference: bool) -> Objective:
    """The user's function. It returns the sum to minimise, or `Sums`, in which `loss` may be left out."""
    try:
        function = load_object(name)
    except LookupError as error:
        raise UserError(f"objective: {error}") from None

    def sums(model: LanguageModel, inputs: Inputs) -> Sums:
        result = function(model, replace(inputs, targets=to_device(inputs.targets, inputs.tokens.device)))
        figures = dict(result) if isinstance(result, Mapping) else {"total": result}
        if "total" not in figures or not all(torch.is_tensor(value) and not value.ndim for value in figures.values()):
            raise UserError(
                f"objective: {name} must return a sum over the batch as a tensor without axes, or a dictionary of "
                "such sums in which 'total' is the one to minimise"
            )
        return {"loss": figures["total"]} | figures

    return Objective(sums, has_reference=has_reference)


class ModelWithLoss(nn.Module):
    """The model and its objective as one module, for the wrappers that need a `forward`."""

    def __init__(self, model: Callable[..., Losses], objective: Objective) -> None:
        """`model` is a `LanguageModel`. For the objectives in this package, anything with its `forward` will do."""
        super().__init__()
        self.model: Any = model
        self._objective = objective

    def forward(self, tensors: Mapping[str, Tensor], options: ForwardOptions) -> Sums:
        """`tensors` are the `arrays` of a `Batch`."""
        extras = dict(tensors)
        inputs = Inputs(extras.pop("inputs"), extras.pop("targets"), extras.pop("documents", None), options, extras)
        return self._objective.sums(self.model, inputs)
