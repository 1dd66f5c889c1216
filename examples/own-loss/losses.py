"""A loss is a function of the model and one micro-batch. It returns sums, and snakelm divides them."""

from torch import Tensor

from snakelm.modeling import IGNORE, Inputs, LanguageModel

WEIGHT = 0.01


def with_z_loss(model: LanguageModel, inputs: Inputs) -> dict[str, Tensor]:
    """Cross-entropy, plus a pull of the softmax's normaliser towards 1 (PaLM; Chowdhery et al., 2022)."""
    losses = inputs.run(model)
    is_target_BT = inputs.targets != IGNORE
    z_loss = (losses.logits_BTV.logsumexp(-1).square() * is_target_BT).sum()
    return {"total": losses.total + WEIGHT * z_loss, "loss": losses.nll_BT.sum(), "loss_z": z_loss}
