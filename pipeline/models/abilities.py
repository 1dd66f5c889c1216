"""Optional protocols that only some model families implement. Shared code checks for them with `isinstance`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol, Self, runtime_checkable

from torch import Tensor

from pipeline.config.model import ModelSettings

Figures = dict[str, dict[str, dict[str, float]]]
"""Small tables for the report, as `{title: {row: {column: value}}}`."""


@runtime_checkable
class SupportsTallies(Protocol):
    """A model that counts something during a step, such as the load of its experts, and acts on it afterwards."""

    def tallies(self) -> list[Tensor]:
        """The counters. The back end sums them over its processes before `after_update`."""

    def after_update(self) -> dict[str, Tensor]:
        """Called once per optimiser step. Returns metrics to log."""


@runtime_checkable
class Looped(Protocol):
    """A model that runs some of its layers several times, and varies how often."""

    def loops_for(self, seed: int | None) -> int:
        """In a pass with this `ForwardOptions.seed`."""

    def loops_for_prompt(self, next_logits: Callable[[int], Tensor]) -> int:
        """In generation. `next_logits` gives the logits that follow the prompt, under any number of loops."""

    def with_loops(self, loops: int) -> Self:
        """A view of the model that decodes with so many."""

    def tally_loss(self, loops: int, total: Tensor, count: int) -> None:
        """Counts a pass's summed loss and its number of targets."""


@runtime_checkable
class SupportsBatchedDecoding(Protocol):
    """A model that can decode prompts of different lengths in one left-padded batch."""

    def padded_cache(self, padding_B: Tensor) -> Any:
        """An empty cache for rows with `padding_B` padding tokens each. None if this model cannot be padded."""

    def keep_rows(self, cache: Any, rows: Tensor) -> None:
        """Keeps only these rows of the cache, in this order. A row may be listed several times."""


@runtime_checkable
class SupportsInductionHead(Protocol):
    """A model that can start with a head that copies from earlier in its context."""

    def add_induction_head(self, weights: Mapping[str, Tensor], rarity_V: Tensor) -> None:
        """Changes these initial weights in place. A token id's rarity is from 0, for a common one, to 1."""


@runtime_checkable
class Ternary(Protocol):
    """A model with matrices that are quantised to −1, 0 and +1 in the forward pass."""

    def nonzero_codes(self) -> dict[str, Tensor]:
        """For each ternary matrix, a mask of the weights that don't round to 0."""

    def packed_weights(self) -> dict[str, Tensor]:
        """The tensors of the `packed` export. `import_weights` reads them."""


@runtime_checkable
class SupportsCalibration(Protocol):
    """A model with settings that are fitted to the validation data when it is saved."""

    def calibrated(self, weights: Mapping[str, Tensor], rows: Iterable[tuple[Tensor, Tensor]]) -> ModelSettings:
        """The settings to save with these weights. `rows` are tokens and targets of the validation data."""


@runtime_checkable
class SupportsDiagnostics(Protocol):
    """A model that adds tables of its own to the report."""

    def diagnose(self, loss: Callable[[], float]) -> Figures:
        """Returns the tables. `loss` scores some held-out data with the model in its present state."""
