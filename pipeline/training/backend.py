"""The back-end seam: all that the loop knows of a device and its library."""

from collections.abc import Callable, Iterable, Mapping
from typing import Protocol, SupportsFloat

from torch import Tensor

from pipeline.data.batches import Batch
from pipeline.models.base import LanguageModel, Losses

Objective = Callable[[LanguageModel, Tensor, Tensor | None, Tensor], Losses]
"""From a model, tokens, document ids and targets to the loss."""


def cross_entropy(model: LanguageModel, tokens: Tensor, documents: Tensor | None, targets: Tensor) -> Losses:
    losses: Losses = model(tokens, documents, targets)
    return losses


class Backend(Protocol):
    def update(self, step: int, batch: Batch, scale: float) -> Mapping[str, SupportsFloat]:
        """One optimiser step at `scale` times the peak rates. Returns `loss`, `grad_norm` and the model's own figures.

        Its randomness depends on the seed and `step` alone. Only reading a figure waits for the device.
        """

    def evaluate(self, batches: Iterable[Batch]) -> float:
        """The mean negative log-likelihood over all targets."""

    def weights(self) -> dict[str, Tensor]:
        """A copy of the model's state dict, on the host."""

    def save(self) -> dict[str, Tensor]:
        """The weights and the optimiser state, on the host."""

    def restore(self, state: Mapping[str, Tensor]) -> None: ...
